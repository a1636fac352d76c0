"""The recipes in the docs, as they are written there."""

import re
import shutil

import numpy as np
import pytest
import torch
import xarray as xr

import evaluate
import forecast
import model
import train
from support.errors import UserError
from tests.helpers import GRID, HERE, MSL, TINY, area_mean, csv_scores, forked, log, run, small, weather


def recipe(title):
    """The blocks of Python under a heading of docs/hacking.md."""
    section = (HERE / "docs/hacking.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_the_recipe_for_a_backbone(store, monkeypatch):
    code, entry = recipe("Add a backbone")
    scope = dict(vars(model))
    exec(code + entry, scope)
    monkeypatch.setitem(model.BACKBONES, "convnet", scope["BACKBONES"]["convnet"])
    run(train, "--arch convnet --dim 16 --steps 30 --accum 1 --lr 1e-2 --scaled-head --out run --data", store.path)
    run(train, "--init-from run --rollout 2:2 --steps 1 --out child")
    run(evaluate, "child --lead-hours 6 --out scores")
    scores = csv_scores("scores")
    assert scores["child", MSL, "", "global", "6", "rmse"] < scores["persistence", MSL, "", "global", "6", "rmse"]


def test_the_recipe_for_a_metric(store):
    term, metric = recipe("Add a metric")
    fork = forked("evaluate", {"    return maps\n": term, "    mae=": metric})
    run(fork, "persistence --lead-hours 6 --test 2001-01-29T00 --metric too_high --data", store.path)
    assert {key[1] for key in csv_scores("scores") if key[-1] == "too_high"} == {MSL}
    before, after = weather(120)[MSL][112:114]
    expected = area_mean(before > after).item()
    assert csv_scores("scores")["persistence", MSL, "", "global", "6", "too_high"] == pytest.approx(expected, abs=0.005)


def test_the_recipe_for_a_variable_leaves_otters_as_they_are():
    (line,) = recipe("Add a variable")
    source, before = (HERE / "support/variables.py").read_text(), '    "land_sea_mask": '
    exec(source.replace(before, line + before), scope := dict(__name__="fork"))
    assert scope["named_channels"](["sp"]) == [("surface_pressure", None, "Pa")]
    assert (len(scope["named_channels"]()), len(scope["OTTER_STATICS"])) == (82, 5)


def test_the_recipe_for_a_loss(store, wet, monkeypatch):
    code, entry = recipe("Add a loss")
    monkeypatch.setattr(train, "LOSSES", dict(train.LOSSES))
    exec(code + entry, dict(vars(train)))
    for name, data in dict(dry=store.path, wet=wet / "store").items():
        run(train, TINY, "--loss spectral --steps 12 --val-every 6 --out", name, "--data", data)
        first, last = (float(row["val_loss"]) for row in log(name) if row["val_loss"])
        assert last < first and model.load(name).record.settings["loss"] == "spectral"
    loss, longitude = train.Loss(small(), "spectral", []), torch.tensor(np.deg2rad(GRID.lon)).float()
    wave, moved = ((3 * longitude + phase).cos().expand(1, 2, 17, 32) for phase in (0, np.pi / 3))
    assert loss(moved, wave).item() == pytest.approx(1 / 2)  # the mean squared error alone
    assert loss(0 * wave, wave).item() == pytest.approx(1 / 2 + 1 / 4)  # as much, and the amplitude is missing


def test_the_recipe_for_a_flag(store):
    fork = forked("train", {"    init_from: ": recipe("Add a flag")[0]})
    run(fork, TINY, "--tail-weight 2 --steps 1 --out run --data", store.path)
    assert repr(model.load("run").record.settings["tail_weight"]) == "2.0"


def test_the_recipe_for_attention(store, base_run, monkeypatch):
    exec("def attend(q, k, v, mask):\n" + recipe("Swap the attention")[0], scope := {})
    monkeypatch.setattr(model, "attend", scope["attend"])
    run(train, TINY, "--steps 3 --out run --data", store.path)
    run(evaluate, "run --lead-hours 6")
    for script, flags in (evaluate, []), (forecast, [store.path]):
        with pytest.raises(UserError, match=f"code has changed.*{base_run}/code/"):
            run(script, base_run, *flags)


@pytest.fixture
def on_tensors(trained, store):
    """What the recipe for tensors leaves."""
    shutil.copytree(trained, "runs/base")
    shutil.copytree(store.path, "datasets/era5")
    exec(recipe("Call a model on tensors")[0], scope := {})
    return scope


def test_the_recipe_for_tensors(on_tensors, trained, store):
    expected = forecast.forecast(trained, store.path, lead_hours=24, device="cpu")[MSL][0]
    assert np.allclose(torch.cat(on_tensors["frames"])[:, 3], expected, rtol=1e-5)


def test_the_recipe_for_a_gradient(on_tensors):
    exec(recipe("Get a forecast's gradient")[0], on_tensors)
    net, past, time, sensitivity, function = (
        on_tensors[x] for x in ("model", "past", "time", "sensitivity", "in_two_days")
    )
    nudge = 0.02 * net.scale * torch.randn_like(past)
    with torch.no_grad():
        difference = (function(past + nudge) - function(past - nudge)) / 2
    assert (sensitivity * nudge).sum().item() == pytest.approx(difference.item(), rel=0.03)
    *_, last = net.rollout(past.requires_grad_(), time, 8, recompute=True)
    torch.testing.assert_close(torch.autograd.grad(last[0, 0, 10, 20], past)[0], sensitivity)


def test_the_recipe_for_features(on_tensors):
    exec(recipe("Get a block's features")[0], on_tensors)
    assert len(on_tensors["features"]) == 11 and on_tensors["middle"].shape == (1, 2, 4, 16)
    with torch.no_grad():  # one block's output is the next one's input
        assert torch.equal(on_tensors["model"].blocks[2](on_tensors["features"][1], None), on_tensors["features"][2])


def test_the_recipe_for_scores_from_python(on_tensors):
    exec(re.findall(r"```python\n(.*?)```", (HERE / "docs/scores.md").read_text(), re.DOTALL)[0], scope := {})
    run(evaluate, "runs/base --test val --lead-hours 24")
    ours, written = scope["scores"], xr.load_dataset("runs/base/scores/scores.nc")
    xr.testing.assert_identical(ours.drop_vars("forecast_seconds"), written.drop_vars("forecast_seconds"))

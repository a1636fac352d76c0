"""train.py's flags and periods, and what it refuses."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import evaluate
import model
import train
from model import Forecaster
from support import hardware
from support.errors import UserError
from support.periods import Period, hours
from tests.helpers import (
    CPU,
    GRID,
    MSL,
    TINY,
    as_frames,
    convert,
    log,
    run,
    same_weights,
    spawn,
    store_of_times,
    weather,
    weights,
)

ABLATIONS = {
    "--dim 32": dict(dim=32),
    "--depths 1 2 3": dict(depths=(1, 2, 3, 2, 1)),
    "--window 3": dict(window=3),
    "--patch 1": dict(patch=1),
    "--ffn gelu": dict(ffn="gelu"),
    "--mask-poles": dict(mask_poles=True),
    "--position harmonics": dict(position="harmonics"),
    "--no-rope": dict(rope=False),
    "--dropout 0.2": dict(dropout=0.2),
    "--drop-path 0.2": dict(drop_path=0.2),
    "--clock solar": dict(clock="solar"),
    "--scaled-head": dict(scaled_head=True),
    "--tendencies": dict(tendencies=True),
    "--qk-norm": dict(qk_norm=True),
    "--mix": dict(mix=True),
    "--overlap": dict(overlap=True),
    "--bypass": dict(bypass=True),
    "--frames 3": dict(frames=3),
    "--momentum 0.5": {},
    "--loss-units change": {},
    "--weight-decay 0.15": {},
    "--optimizer adamw": {},
    "--optimizer muon-all": {},
}


@pytest.mark.parametrize("flag", ABLATIONS)
def test_ablation_flag_changes_the_result_and_only_its_part_of_the_design(flag, store, base_run):
    run(train, TINY, CPU, flag, "--steps 3 --out run --data", store.path)
    assert model.load("run").design == replace(model.load(base_run).design, **ABLATIONS[flag])
    loss, base_loss = (float(log(folder)[-1]["val_loss"]) for folder in ("run", base_run))
    assert math.isfinite(loss) and loss != base_loss


@pytest.mark.parametrize(
    "flags", [{}, dict(arch="fuxi", depths=(2,)), train.TUNED | dict(noise=4, ensemble=2, loss="crps")]
)
def test_a_step_runs_on_the_meta_device(flags, store, monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("meta"))
    settings = dict(dim=16, heads=2, depths=(1, 0, 1, 0, 1), mask_poles=True, accum=1, drop_path=0) | flags
    args = train.Settings(**settings, low_memory=True)
    net = Forecaster(args.design(), GRID, store.channels, store.statics)
    trainer = train.Trainer(net, args)
    loss, _ = trainer.gradient(store.batches([np.arange(12).reshape(2, 6)], torch.device("meta")), 0)
    assert loss.is_meta and all(weight.grad.is_meta for weight in net.parameters())
    trainer.update(1e-3, 1.0)
    assert all(buffer.is_meta for buffer in [*net.buffers(), trainer.loss.weights, trainer.loss.domain.area])


def test_no_test_date_reaches_a_statistic_a_weight_or_the_climatology():
    clean = weather(60)
    changed = clean.copy(deep=True)
    changed[MSL][54:] += 4000
    for name, dataset in dict(clean=clean, changed=changed).items():
        convert(dataset, name=name)
        run(train, TINY, CPU, "--recipe tuned --epochs 1 --batch-size 16 --data", name, "--out", f"{name}-run")
        run(evaluate, f"{name}-run --lead-hours 6")
    assert same_weights("clean-run", "changed-run")
    assert log("clean-run")[-1]["val_loss"] == log("changed-run")[-1]["val_loss"]
    bias = [
        xr.load_dataset(f"{n}-run/scores/scores.nc").bias.sel(model="climatology", channel="msl")
        for n in ("clean", "changed")
    ]
    assert np.allclose(bias[0] - bias[1], 4000, atol=0.1)
    past = as_frames(clean)[:48].astype(np.float64)
    assert np.allclose(weights("clean-run")["mean"][:4, 0, 0], past.mean((0, 2, 3)), rtol=1e-6)
    assert np.allclose(weights("clean-run")["std"][:4, 0, 0], past.std((0, 2, 3)), rtol=1e-5)
    changes = [np.sqrt(((past[k : 45 + k] - past[:45]) ** 2).mean((0, 2, 3))) for k in (1, 2, 3)]  # of each frame
    assert np.allclose(weights("clean-run")["change"].view(3, 4), changes, rtol=1e-4)


@pytest.mark.parametrize(
    ("years", "train_flag", "val_flag", "expected"),
    [
        ("1977:2022", None, None, ("1979:2019", "2021", "2020")),
        ("2015:2021", None, None, ("2015:2019", "2021", "2020")),
        ("2001:2010", None, None, ("2001:2008", "2009", "2010")),
        ("2015:2022", "2000:2017", None, ("2015:2017", "2021", "2020")),
        ("2015:2022", None, "2019", ("2015:2018", "2019", "2020")),
        ("2015:2022", "2015:2020", "2021", ("2015:2020", "2021", "2022")),
        ("2001:2010", "2001:2006", None, ("2001:2006", "2007:2008", "2009:2010")),
        ("2001:2010", "2001:2009", "2010", ("2001:2009", "2010", None)),
    ],
)
def test_default_periods(years, train_flag, val_flag, expected):
    store = store_of_times(hours(np.arange(years[:4], str(int(years[5:]) + 1), dtype="datetime64[Y]")))
    given = [text and store.period(text) for text in (train_flag, val_flag)]
    assert list(train.default_periods(store.times, *given)) == [text and store.period(text) for text in expected]


def test_periods_include_both_ends_whole():
    assert str(Period.parse("2020")) == "2020-01-01T00:2020-12-31T23"
    assert str(Period.parse("2019-12:2020-02-29")) == "2019-12-01T00:2020-02-29T23"
    for text in "2020:2019", "20", "2021-02-29", "2020:", "2019:2020:2021":
        with pytest.raises(UserError, match="period"):
            Period.parse(text)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--data nowhere", "no store at nowhere"),
        ("--train 1990", "holds nothing of 1990"),
        ("--train 2001-01-01:2001-01-20 --val 2001-01-20", "overlaps"),
        ("--train 2001-01-01", "no 5 consecutive frames"),
        ("--dim 20", "multiple of"),
        ("--depths 1 2", "3 or 5"),
        ("--loss-weights rain=1", "no rain"),
        ("--loss-weights msl", "loss-weights"),
        ("--loss huber", "no --loss huber; choose from rmse"),
        ("--rollout 5:2", "rollout"),
        ("--frames 0", "from 1 to 40"),
        ("--frames 4 --train 2001-01-01T00:2001-01-02T12", "no 8 consecutive frames"),
        ("--ensemble 2 --loss rmse", "no reason to differ"),
        ("--epochs 2", "not both"),
        ("--lr nan", "at least"),
        ("--device tpu", "no device"),
        ("--dim 65536", "GiB.*--low-memory"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(flags, cause, store):
    with pytest.raises(UserError, match=cause):
        run(train, TINY, "--steps 1 --out run --data", store.path, flags)
    assert not Path("run").exists()


def test_scripts_fail_in_one_line_and_training_never_imports_netcdf4(store):
    Path("netCDF4.py").write_text("raise SystemExit('imported netCDF4')")
    good = spawn("train.py", TINY, "--steps 1 --data", store.path, env=dict(PYTHONPATH=str(Path.cwd())))
    bad = spawn("data.py", "nowhere.nc")
    assert (bad.communicate()[0], bad.returncode) == ("error: there is no file or folder nowhere.nc\n", 1)
    assert "saved runs/" in good.communicate()[0]

"""--init-from: rollouts, a region, other variables, more frames and ensembles."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import data
import distill
import evaluate
import model
import train
from model import Design
from support.errors import UserError
from support.grids import Grid
from support.periods import dates, hours
from support.variables import Channel
from tests.helpers import (
    CPU,
    GRID,
    MSL,
    T2M,
    TINY,
    Z,
    convert,
    log,
    run,
    same_weights,
    small,
    step_once,
    weather,
    weights,
)


def year_ends(first, last, name="store"):
    """A store with the last 17 frames of each year."""
    starts = hours(np.arange(str(first + 1), str(last + 2), dtype="datetime64[Y]")) - 6 * 17
    return convert(xr.concat([weather(17, dates(start))[[MSL]] for start in starts], "time"), name=name)


def periods_of(folder):
    """The years of a run's training, validation and test periods."""
    periods = torch.load(Path(folder, "model.pt"))["info"]["periods"].values()
    return [period and f"{period[:4]}:{period.split(':')[-1][:4]}" for period in periods]


SMALLEST = "--dim 16 --heads 2 --depths 0 0 1 --steps 1 --device cpu"


def test_rollout_fine_tuning_has_the_papers_defaults_and_its_children_get_all_the_years_back():
    year_ends(2005, 2021)
    run(train, SMALLEST, "--data store --out parent")
    run(train, "--init-from parent --rollout 4:12 --out child", CPU)
    assert periods_of("child") == ["2007:2019", "2021:2021", "2020:2020"]
    rows = log("child")
    assert len(rows) == int(rows[-1]["samples"]) == 13 * 2  # one epoch at batch 1
    assert float(rows[0]["lr"]) == pytest.approx(2e-6) and float(rows[-1]["lr"]) < 2e-8
    assert sorted({int(row["horizon"]) for row in rows}) == list(range(4, 13))
    with pytest.raises(UserError, match="trained on 2005"):  # the parent's years count too
        run(evaluate, "child --test 2006 --lead-hours 6")
    run(distill, "--teacher child --student-blocks 1 --steps 1 --out student")
    assert periods_of("student") == ["2005:2019", "2021:2021", "2020:2020"]


def test_a_child_on_a_later_store_never_trains_on_an_ancestors_test_year():
    year_ends(2018, 2021), year_ends(2020, 2025, "later"), year_ends(2026, 2028, "latest")
    run(train, SMALLEST, "--data store --out parent")
    run(train, "--init-from parent --data later --steps 1 --out child")
    assert periods_of("child") == ["2021:2024", "2025:2025", "2020:2020"]
    run(train, "--init-from parent --data latest --steps 1 --out other")
    run(train, "--init-from other --data later --steps 1 --out grandchild")
    assert periods_of("grandchild")[0] == "2021:2024"


def test_children_keep_static_fields_that_their_store_lacks(trained):
    store = convert(weather(120).drop_vars(["land_sea_mask", "geopotential_at_surface"]))
    run(train, "--data store --steps 1 --lr 0 --out child --init-from", trained)
    run(distill, "--data store --student-blocks 11 --steps 1 --lr 0 --out student --teacher", trained)
    assert not store.statics and same_weights("child", trained) and same_weights("student", trained)


def test_a_region_has_half_of_the_loss(trained):
    truth = torch.zeros(1, 2, 17, 32)
    wrong = torch.tensor((GRID.lat[:, None] >= 45) & (GRID.lon <= 90)).float().expand_as(truth)
    share = (wrong[0, 0].numpy() * GRID.area()).mean()
    assert train.Loss(small(), "l1", [], ["45", "90", "0", "90"])(wrong, truth).item() == pytest.approx((1 + share) / 2)
    for name, flags in dict(plain="", boxed="--region -30 10 -80 -40").items():
        run(train, flags, "--steps 1 --out", name, "--init-from", trained)
    assert not same_weights("plain", "boxed")


def test_children_inherit_the_schedule(store):
    run(train, TINY, "--recipe tuned --steps 10 --warmup 4 --final-lr 0.5 --out parent --data", store.path)
    run(distill, "--teacher parent --student-blocks 1 --recipe scratch --out student")
    assert [row["lr"] for row in log("student")] == [row["lr"] for row in log("parent")]
    run(train, "--init-from parent --steps 10 --out child")
    assert [float(row["lr"]) for row in log("child")[:7]] == pytest.approx([3e-4] * 7)


def test_default_periods_that_are_short_or_touch_training_still_work():
    convert(xr.concat([weather(33, start)[[MSL]] for start in ("2019-12-20", "2020-12-24")], "time"))
    run(train, SMALLEST, "--data store --out run")  # the store ends at 2021-01-01T00
    assert periods_of("run") == ["2019:2019", None, "2020:2020"]
    convert(weather(40, "2021-01-01T06")[[MSL]])
    run(train, SMALLEST, "--data store --train 2021:2022 --out later")
    run(evaluate, "later --lead-hours 24")
    assert str(xr.load_dataset("later/scores/scores.nc").start.values[-1])[:13] == "2020-12-30T12"


@pytest.mark.parametrize("clock", ["fourier", "solar"])
def test_no_clock_feeds_a_wave_that_training_did_not_span(clock, store):
    run(train, TINY, "--steps 1 --out run --clock", clock, "--data", store.path)  # on 24 days
    maps = model.load("run").clock(torch.tensor(store.times[0] + 24 * np.array([0, 11, 100])))
    moving = [not torch.equal(wave[0], wave[1]) or not torch.equal(wave[0], wave[2]) for wave in maps.unbind(1)]
    if clock == "solar":  # at the same hour of the day
        assert not any(moving)
    else:
        assert moving[1:16] == [3 * 2920 ** (i / 15) < 24 * 24 for i in range(1, 16)]


def test_a_year_of_data_gets_the_whole_clock():
    times = np.delete(np.arange(hours("2003"), hours("2004"), 6), [100, 101])
    data.create_store(Path("year"), Grid.regular(8, 4), [Channel("x", None, "1")], {})
    data.append(Path("year"), [(times, np.random.default_rng(0).random((len(times), 1, 4, 8), np.float32))])
    run(train, SMALLEST, "--data year --train 2003 --out run")
    now = torch.tensor([400_000])
    assert torch.equal(model.load("run").clock(now), model.Clock(Design(), Grid.regular(8, 4))(now))


@pytest.mark.parametrize("parent", ["trained", "trained_fuxi"])
def test_an_added_variable_leaves_the_first_forecast_unchanged(parent, request):
    parent = request.getfixturevalue(parent)
    dataset = weather(60, seed=5)
    dataset["temperature"] = (dataset[Z] / 1000 + 220).assign_attrs(units="K")  # sorts between the old channels
    dataset["slor"] = dataset.land_sea_mask / 3
    wider = convert(dataset)
    run(train, CPU, "--data store --steps 1 --lr 0 --out child --init-from", parent)
    old, new, past = model.load(parent), model.load("child"), wider.read(np.arange(4)[None])
    columns, forecast = wider.columns(old.channels), step_once(new, past)
    assert torch.equal(new.mean[columns], old.mean[:4]) and torch.equal(new.std[columns], old.std[:4])
    assert ((forecast[:, columns] - step_once(old, past[:, :, columns])).abs() < 1e-4 * old.scale).all()
    assert torch.equal(forecast[:, 2:4], past[:, -1, 2:4])


def test_a_dropped_variable_leaves_the_others_their_weights(trained):
    convert(weather(60).drop_vars(T2M))
    run(train, CPU, "--data store --steps 1 --lr 0 --out child --init-from", trained)
    old, new = weights(trained), weights("child")
    inputs, outputs = np.delete(np.arange(31), [2, 8, 14, 20]), np.delete(np.arange(12), [2, 6, 10])  # of each frame
    assert torch.equal(new["backbone.head.weight"], old["backbone.head.weight"][:, outputs])
    assert torch.equal(new["backbone.embed.weight"], old["backbone.embed.weight"][:, inputs])
    assert torch.equal(new["backbone.bypass.weight"], old["backbone.bypass.weight"][outputs][:, inputs])
    with pytest.raises(UserError, match="--dim 16"):
        run(train, "--dim 32 --init-from", trained)


@pytest.mark.parametrize("parent", ["trained", "trained_fuxi", "base_run", "ensemble"])
@pytest.mark.parametrize("frames", [1, 4])
def test_a_model_converted_to_other_frames_keeps_those_that_it_had(parent, frames, store, request):
    parent = request.getfixturevalue(parent)
    run(train, CPU, f"--frames {frames} --steps 1 --lr 0 --out child --init-from", parent)
    past, now, old, new = store.read(np.arange(4)[None]), torch.tensor([600]), model.load(parent), model.load("child")
    before, after = (torch.cat(list(x.rollout(past, now, x.design.frames, [0]))) - past[0, -1] for x in (old, new))
    kept = min(frames, len(before))
    assert len(after) == frames and ((after[:kept] - before[:kept]).abs() < 1e-4 * old.scale).all()
    typical = new.change.view(frames, -1, 1, 1)  # an added frame starts as the parent's last, grown to its lead
    assert ((after[-1] - before[kept - 1] * typical[-1] / typical[kept - 1]).abs() < 1e-4 * old.scale).all()


def test_an_ensemble_starts_at_its_parent_and_combines_with_rollouts(trained, store):
    run(train, CPU, "--ensemble 2 --rollout 2:2 --steps 1 --lr 0 --out child --init-from", trained)
    parent, child, past = model.load(trained), model.load("child"), store.read(np.arange(4)[None].repeat(2, 0))
    members, single = step_once(child, past), step_once(parent, past)
    assert not torch.equal(members[0], members[1])
    assert ((members - single) / parent.change[:4]).square().mean().sqrt() < 0.05
    assert child.record.settings["loss"] == "crps"

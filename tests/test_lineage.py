"""What a model takes from its ancestors, and what its files say of where it came from."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import distill
import evaluate
import forecast
import model
import train
from support.errors import UserError
from support.periods import hours
from tests.helpers import CPU, TINY, csv_scores, run, seasonal_store

ONE_STEP = f"{CPU} --steps 1"


def assert_clear(folder):
    record = model.load(folder).record
    _, val, test = record.periods
    assert not any(seen.overlaps(part) for seen in record.trained_on for part in (val, test))
    assert not any(held.overlaps(part) for held in record.held_out for part in record.periods[:2])
    return record.periods


@pytest.mark.parametrize(
    ("first", "script", "expected"),
    [
        ("2018-11:2018-12", train, ["01-01:08-31", "09-01:10-01", "10-01:10-31"]),
        ("2018-11:2018-12", distill, ["01-01:08-31", "09-01:10-01", "10-01:10-31"]),
        ("2018-01:2018-02 --val 2018-03:2018-12", train, ["01-01:10-19", "10-20:11-25", "11-25:12-31"]),  # as ever
        ("2018-02:2018-12", train, ["01-01:12-31"]),  # too little is left to split
    ],
)
def test_a_grandchild_validates_and_tests_on_no_ancestors_training_dates(first, script, expected):
    seasonal_store("2018", "2018", "2019"), seasonal_store("later", "2019", "2021")
    run(train, TINY, ONE_STEP, "--data 2018 --out first --train", first)
    run(train, ONE_STEP, "--init-from first --data later --train 2019:2020 --out second")
    parent = (
        "--init-from second" if script is train else "--teacher second --student-blocks 1 --made-frames 0 --any-season"
    )
    run(script, ONE_STEP, parent, "--data 2018 --out third")
    assert [re.sub(r"2018-|T\d\d", "", str(period)) for period in assert_clear("third") if period] == expected


def test_default_periods_do_not_straddle_an_ancestors_dates():
    seasonal_store("store", "2016", "2019"), seasonal_store("other", "2010", "2010-02")
    run(train, TINY, ONE_STEP, "--data store --train 2017-06:2017-07 --val 2017-08:2018 --out first")
    run(train, ONE_STEP, "--init-from first --data other --out second")
    run(train, ONE_STEP, "--init-from second --data store --train 2016 --out third")
    assert all(assert_clear("third"))


def forecast_change(folder, month):
    """From one state, on the first of a month."""
    past = torch.randn(1, 4, 1, 4, 8, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return next(model.load(folder).rollout(past, torch.tensor(hours([month])), 1)) - past[:, -1]


@pytest.mark.parametrize("clock", ["fourier", "solar"])
def test_a_pilots_child_learns_the_season_from_whole_years_and_starts_as_the_pilot(clock):
    seasonal_store("store", "2018-11", "2021-03")
    run(train, TINY, CPU, "--steps 5 --data store --train 2018-11:2018-12 --val 2019 --out pilot --clock", clock)
    run(train, ONE_STEP, "--init-from pilot --train 2019:2020 --lr 0 --out still")
    run(train, CPU, "--init-from pilot --train 2019:2020 --steps 5 --out child")
    run(train, ONE_STEP, "--init-from pilot --train 2019-06 --out short")
    when = "2021-12-02"  # the sun is where it was in the middle of the pilot
    assert torch.allclose(forecast_change("still", when), forecast_change("pilot", when), atol=2e-3)
    assert not torch.equal(forecast_change("child", "2021-01"), forecast_change("child", "2021-07"))
    summer = torch.tensor(hours(["2021-07"]))
    whole = model.Clock(model.Design(clock=clock), model.load("pilot").grid)
    assert torch.equal(model.load("child").clock(summer), whole(summer))
    assert torch.equal(model.load("short").clock(summer), model.load("pilot").clock(summer))


@pytest.mark.parametrize("other", ["--train 2001-01-20:2001-01-30", "--seed 1"])
def test_a_folder_of_forecasts_by_two_models_of_one_name_is_refused(other, store):
    for name, flags, day in ("a", "", 28), ("b", other, 29):
        run(train, TINY, ONE_STEP, flags, "--out", f"{name}/run", "--data", store.path)
        run(forecast, f"{name}/run", store.path, f"--start 2001-01-{day}T00 --lead-hours 6")
    with pytest.raises(UserError, match="mixes models"):
        run(evaluate, "forecasts --data", store.path)
    run(evaluate, "a/run b/run --allow-seen --lead-hours 6")
    assert {key[0] for key in csv_scores("scores")} == {"a/run", "b/run", "persistence", "climatology"}


def test_a_folder_of_one_models_forecasts_is_scored_wherever_and_whenever_they_were_made(trained, store):
    shutil.copytree(trained, "copy/otter")
    for folder, start, precision in (trained, "28T00", "float32"), ("copy/otter", "28T12", "bfloat16"):
        run(forecast, folder, store.path, f"--start 2001-01-{start} --lead-hours 6 --precision", precision)
    earlier = forecast.forecast(trained, store.path, "2001-01-29T00", 6)
    earlier.attrs.pop("checkpoint", None)  # as 0.2.0 wrote them
    earlier.to_netcdf("forecasts/earlier.nc")
    run(evaluate, "forecasts --data", store.path)
    assert xr.load_dataset("scores/scores.nc").starts == 3


def test_a_model_names_none_of_its_makers_folders_and_still_finds_its_store(trained, store, monkeypatch):
    run(train, ONE_STEP, "--out child --init-from", trained)
    run(distill, ONE_STEP, "--student-blocks 1 --out student --teacher", Path("child").resolve())
    for folder in trained, "child", "student":
        assert os.fsencode(Path.cwd().parent) not in Path(folder, "model.pt").read_bytes()
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere")
    run(distill, "--resume --out ../student")
    run(evaluate, "../student --lead-hours 6")
    shutil.copy("../student/model.pt", "alone.pt")
    with pytest.raises(UserError, match="no store at store"):
        run(evaluate, "alone.pt")


def test_a_project_that_has_moved_finds_its_store(store, monkeypatch):
    shutil.copytree(store.path, "project/datasets/mine"), monkeypatch.chdir("project")
    run(train, TINY, ONE_STEP, "--data datasets/mine --out run")
    os.rename(Path.cwd(), "../moved")
    run(evaluate, "run --lead-hours 6")
    assert np.isfinite(list(csv_scores("run/scores").values())).all()

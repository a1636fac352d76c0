"""The climatology, and the scores that are measured from it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import evaluate
import train
from evaluate import Climatology
from support.periods import Period, dates, hours
from tests.helpers import (
    MSL,
    csv_scores,
    run,
    seasonal_store,
    store_of_times,
)


def test_smoothed_climatology_equals_a_plain_loop():
    times = np.arange(hours("2003"), hours("2006"), 6)
    values = np.random.default_rng(0).normal(size=(len(times), 1, 2, 2))
    store = store_of_times(times, values)
    moments = [time.timetuple() for time in dates(times).tolist()]
    for _ in "computed", "cached":
        climatology = Climatology(store, np.arange(len(times)), Period.parse("2003"), None)
        for when, day, hour in ("2020-01-03T06", 3, 6), ("2020-12-31T18", 366, 18), ("2021-07-01T00", 182, 0):
            apart = np.array([min(abs(m.tm_yday - day), 366 - abs(m.tm_yday - day)) for m in moments])
            window = np.maximum(0, 1 - apart / 30) * [m.tm_hour == hour for m in moments]
            assert np.allclose(climatology.at(hours([when]))[0], np.average(values, 0, window), atol=1e-4)


def seasons(missing=(), roll=0):
    """Two years and a January of a field that is mostly its seasons, as the store `dates`."""
    times = np.arange(hours("2018"), hours("2020-02"), 6)
    season = np.cos(2 * np.pi * times / 8766)[:, None, None, None] * np.array([[9.0, -3], [2, 5]])
    values = np.roll(season + np.random.default_rng(0).normal(size=season.shape), roll, -1)
    shutil.rmtree("dates", ignore_errors=True)
    return store_of_times(np.delete(times, missing), np.delete(values, missing, 0))


def persistence_acc():
    run(evaluate, "persistence --data dates --test 2020 --lead-hours 6")
    return csv_scores("scores")["persistence", "x", "", "global", "6", "acc"]


def test_the_climatology_stays_seasonal_with_a_gap_a_replaced_store_or_a_cut_cache():
    seasons(roll=1)
    persistence_acc()
    seasons()
    acc = persistence_acc()
    assert abs(acc) < 0.2 and xr.load_dataset("scores/scores.nc").climatology == "seasonal"
    (cache,) = Path("datasets/climatology").iterdir()
    cache.write_bytes(cache.read_bytes()[:1000])
    assert persistence_acc() == acc
    seasons(missing=[700])
    assert persistence_acc() == pytest.approx(acc, abs=0.01)


def test_the_climatology_does_not_follow_the_model(trained):
    run(train, "--train 2001-01-20:2001-01-24 --steps 1 --lr 0 --out child --init-from", trained)
    (
        run(evaluate, trained, "child --lead-hours 6 --out one"),
        run(evaluate, "child", trained, "--lead-hours 6 --out two"),
    )
    scores, key = csv_scores("one"), (MSL, "", "global", "6", "rmse")
    assert scores == csv_scores("two") and scores["child", *key] == scores["otter", *key]
    assert ("climatology", *key) in scores
    run(evaluate, trained, "child --train 2001 --lead-hours 6 --out given")  # so short a store has no ACC otherwise
    scores, key = csv_scores("given"), (MSL, "", "global", "6", "acc")
    assert scores["child", *key] == scores["otter", *key]


@pytest.mark.parametrize(
    ("end", "test", "defined"),
    [
        ("2011-04", "", False),
        ("2011-11", "", False),
        ("2012-02", "", False),
        ("2012-01", "--test 2011-06-10T00", False),  # the rest of the year lies around it
        ("2012-10", "", False),
        ("2013-04", "--test 2013-01:2013-02", True),
        ("2014-01", "", True),
        ("2014-01", "--test 2011-03", True),  # from the later years
    ],
)
def test_persistence_has_no_skill_at_white_noise_whatever_the_season(end, test, defined):
    seasonal_store("store", "2011", end)
    run(evaluate, "persistence --data store --lead-hours 24", test)
    scores = xr.load_dataset("scores/scores.nc").sel(region="global", model="persistence")
    if "acc" in scores:
        assert abs(scores.acc).max() < 0.07 and abs(scores.activity - 1).max() < 0.05
    assert ("acc" in scores, "activity" in scores) == (defined, defined)
    assert ("climatology", "x", "", "global", "24", "rmse") in csv_scores("scores")


def test_one_year_of_the_standard_period_gives_way_to_several_others():
    seasonal_store("store", "2019", "2023-02")
    run(evaluate, "persistence --data store --test 2023 --lead-hours 6")
    assert xr.load_dataset("scores/scores.nc").climatology_period == "2019-01-01T00:2022-12-31T18"


def test_a_climatology_of_a_few_days_equals_the_whole_years():
    seasonal_store("store", "2021", "2024-02")
    flags = "persistence --data store --test 2023-12-30:2023-12-31 --lead-hours 72 --out"
    run(evaluate, flags, "few")
    assert not list(Path("datasets").rglob("*.*"))
    run(evaluate, flags, "whole --train 2021:2023-12-29")
    assert csv_scores("few") == pytest.approx(csv_scores("whole"), rel=1e-6, abs=1e-6)

"""Anomalies from short stores, and skill in a box."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import evaluate
from support.errors import UserError
from support.testing import MSL, csv_scores, curve, drawn, run, seasonal_store

BOX = "--region 20 70 330 40"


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


@pytest.mark.parametrize("file", ["scores.nc", "scores.csv"])
@pytest.mark.parametrize(("theirs", "ours"), [(BOX, "--region 20 70 -30 40"), ("", "--region 35 75 347.5 42.5")])
def test_skill_is_that_of_the_box(theirs, ours, file, trained, base_run, capsys, monkeypatch):
    run(evaluate, base_run, "--lead-hours 6 --out base", theirs)
    run(evaluate, trained, f"--lead-hours 6 --out scores --reference base/{file}", ours)
    mine, reference = (
        xr.load_dataset(f"{folder}/scores.nc").rmse.sel(region=region, channel=["z500", "t2m", "msl"])[0]
        for folder, region in [("scores", "box"), ("base", "box" if theirs else "europe")]
    )
    skill = 1 - mine.values / reference.values
    assert xr.load_dataset("scores/scores.nc").skill[0].item() == pytest.approx(skill.mean())
    assert f"{skill.mean():+.2%}" in capsys.readouterr().out.partition("box skill against base")[2]
    figures = drawn(monkeypatch, "scores")
    assert curve(figures["skill"], "msl", "otter")[6] == pytest.approx(100 * skill[-1].item())
    assert curve(figures["rmse"], "msl", "base (reference)")[6] == pytest.approx(reference[-1].item())
    assert "against persistence, tropics" in drawn(monkeypatch, "scores --region tropics")["skill"].get_suptitle()


@pytest.mark.parametrize("file", ["scores.nc", "scores.csv"])
@pytest.mark.parametrize("theirs", ["", "--region 20 70 330 60"])
def test_a_reference_without_the_box_is_refused(theirs, file, trained, base_run):
    run(evaluate, base_run, "--lead-hours 6 --out base", theirs)
    with pytest.raises(UserError, match=r"same .*--region"):
        run(evaluate, trained, f"--lead-hours 6 --out scores --reference base/{file}", BOX)


def test_weatherbench_results_give_a_named_regions_skill(trained):
    coords = dict(region=["global", "tropics"], lead_time=[6])
    xr.Dataset({f"rmse.{MSL}": (list(coords), [[50.0], [20.0]])}, coords).to_netcdf("hres.nc")
    run(evaluate, trained, "--lead-hours 6 --out scores --reference hres.nc --region tropics")
    rmse = csv_scores("scores")["otter", MSL, "", "tropics", "6", "rmse"]
    assert xr.load_dataset("scores/scores.nc").skill[0].item() == pytest.approx(1 - rmse / 20)


@pytest.mark.parametrize(
    ("box", "again", "edges"), [("330 40", "-30 40", (-30, 40)), ("170 -170", "170 190", (170, 190))]
)
def test_a_box_across_greenwich_or_the_date_line_is_drawn(box, again, edges, trained, monkeypatch):
    run(evaluate, trained, "--lead-hours 6 --out scores --region 20 70", box)
    for flags in "", f"--region 20 70 {again}":
        figures = drawn(monkeypatch, "scores --vars msl", flags)
        rmse = csv_scores("scores")["otter", MSL, "", "box", "6", "rmse"]
        assert curve(figures["rmse"], "msl", "otter")[6] == pytest.approx(rmse)
        assert np.allclose(figures["bias"].axes[0].get_xlim(), edges)

"""Skill against a reference, over the globe or in a box."""

import math
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import evaluate
from formats.scores import read_reference
from support import tables
from support.errors import UserError
from support.variables import channel_coords
from tests.helpers import (
    MSL,
    T2M,
    Z,
    csv_scores,
    curve,
    drawn,
    run,
)

BOX = "--region 20 70 330 40"
MADE_UP = """model,truth,variable,level,lead_hours,rmse
HRES,era5,geopotential,500,24,1
HRES,hres_t0,geopotential,500,24,50
HRES,hres_t0,geopotential,500,72,100
HRES,hres_t0,geopotential,850,24,1
HRES,hres_t0,2m_temperature,,24,0.5
HRES,hres_t0,2m_temperature,,72,2.0
"""


def made_up_reference(form):
    if form in ("hours", "timedelta"):
        leads = np.array([24, 72]) * (1 if form == "hours" else np.timedelta64(3600 * 10**9, "ns"))
        z = np.array([[[9, 9], [9, 9]], [[50, 1], [100, 1]]], float)
        variables = {
            f"rmse.{Z}": (("region", "lead_time", "level"), z),
            f"rmse.{T2M}": (("region", "lead_time"), [[9, 9], [0.5, 2.0]]),
            f"acc.{T2M}": (("region", "lead_time"), np.ones((2, 2))),
        }
        path = Path("hres_vs_hres_t0_32x17_2001.nc")
        xr.Dataset(variables, dict(region=["tropics", "global"], lead_time=leads, level=[500, 850])).to_netcdf(path)
        return path
    spreadsheet = (
        "\ufeffMy table\r\n\r\n" + MADE_UP.replace(",", ";").replace(".", ",").replace("\n", "\r\n") + ";;;;;\r\n"
    )
    spreadsheet = spreadsheet.replace("HRES;hres_t0;2m_temperature;;72", "Hres;HRES_T0; T2M ;2;72")
    Path("reference.csv").write_text(spreadsheet if form == "spreadsheet" else MADE_UP, "utf-8")
    return Path("reference.csv")


@pytest.mark.parametrize("form", ["csv", "spreadsheet", "hours", "timedelta"])
def test_skill_score_equals_a_calculation_by_hand(form, store):
    ours = [[40, 60, 90], [7, 7, 7], [0.6, 1, 1], [7, 7, 7]]  # z500, z850, t2m and msl at 24, 48 and 72 h
    coords = dict(
        model=["run", "persistence"], channel=["z500", "z850", "t2m", "msl"], region=["global"], lead_hours=[24, 48, 72]
    )
    scores = xr.DataArray(np.reshape([ours, ours], (2, 4, 1, 3)), coords).to_dataset(name="rmse")
    scores = scores.assign_coords(channel_coords(store.channels) | dict(start=[0]))
    scores["starts_scored"] = xr.ones_like(scores.rmse[0].drop_vars("model"))
    reference = read_reference(made_up_reference(form), None)
    evaluate.add_skill(scores, reference, evaluate.reference_rmse(reference, store.channels, [24, 48, 72]))
    # At 24 h: (1 - 40/50 + 1 - 0.6/0.5) / 2 = 0. At 72 h: (1 - 90/100 + 1 - 1/2) / 2 = 0.3. z850 is no headline.
    assert scores.skill.values[0] == pytest.approx([0, math.nan, 0.3], nan_ok=True)
    table = tables.skill_table(scores)
    assert "averaged over z500 t2m" in table and table.split()[-2:] == ["+30.00%", "+15.00%"]


def test_skill_against_another_run_and_refusals(trained, trained_fuxi, capsys):
    run(evaluate, trained_fuxi, "--lead-hours 24 --out base")
    for reference in "base", "base/scores.csv":
        run(evaluate, trained, trained_fuxi, "--lead-hours 24 --reference", reference)
        assert "6-24 h is the mean over 6, 12, 18, 24 h" in capsys.readouterr().out
        assert np.allclose(xr.load_dataset("scores/scores.nc").skill.sel(model="fuxi"), 0)
    for name, cause in ("x_240x121_2001.nc", "240x121 grid"), ("x_32x17_2020.nc", "covers 2020-01-01"):
        with pytest.raises(UserError, match=cause):
            run(evaluate, trained, "--lead-hours 24 --reference", made_up_reference("hours").rename(name))
    for text, cause in (
        (MADE_UP + "HRES,hres_t0,z,500,24,51", "two RMSEs"),
        (MADE_UP + "HRES,hres_t0,z,500,48,1,5", "line 8"),
    ):
        Path("bad.csv").write_text(text)
        with pytest.raises(UserError, match=cause):
            read_reference(Path("bad.csv"), None)


def test_published_table_gives_hres_on_its_own_analysis(real):
    path = real / "scores/weatherbench2_rmse_240x121_2020.csv"
    reference = read_reference(path, None)
    assert (reference.name, reference.grid, len(reference.rmse)) == ("IFS-HRES:hres_t0", "240x121", 10)
    assert read_reference(path, "GraphCast").rmse[Z, 500, 24] == 39.769


@pytest.mark.parametrize("name", ["scores.csv", "scores.nc"])
def test_a_reference_from_other_dates_is_refused(name, trained):
    run(evaluate, trained, "--test 2001-01-26 --lead-hours 6 --out other")
    Path("other", name).rename(name)
    with pytest.raises(UserError, match="same --test"):
        run(evaluate, trained, "--lead-hours 6 --out scores --reference", name)


def test_a_references_units_are_converted():
    Path("table.csv").write_text("variable,level,lead_hours,rmse,units\nz,500,24,5,m\nmsl,,24,0.6,hPa\nt2m,,24,1,degC")
    assert list(read_reference(Path("table.csv"), None).rmse.values()) == pytest.approx([49.03325, 60, 1])
    Path("table.csv").write_text("variable;level;lead_hours;rmse\nt2m;;24;1,125")
    assert list(read_reference(Path("table.csv"), None).rmse.values()) == [1.125]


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

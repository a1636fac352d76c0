"""--event: probabilities in forecasts, their scores, and their pictures."""

import csv
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import evaluate
import forecast
from support.errors import UserError
from support.variables import Channel, named_channels, parse_events
from tests.helpers import MSL, SST, T2M, Z, area_mean, csv_scores, curve, drawn, everything, run
from workflow import drawing

LOW, HIGH = "msl<101000", "z850>14500.5"


@pytest.fixture(scope="session")
def wide(ensemble, store):
    """A forecast file whose five members differ enough to give every probability, and the truth at its times."""
    start = np.datetime64("2001-01-28T00")
    result = forecast.forecast(ensemble, store.path, str(start), lead_hours=12, members=5)
    rng, path = np.random.default_rng(0), store.path.parent / "wide.nc"
    for name in MSL, Z:
        result[name] += 300 * rng.standard_normal(result[name].shape).astype("f4")
    result.to_netcdf(path)
    truth = everything(store)[27 * 4 + 1 : 27 * 4 + 3, [c.name for c in store.channels].index(MSL)]
    members = result[MSL].isel(time=0)
    return path, members, members.isel(number=0, drop=True).copy(data=truth)


@pytest.mark.parametrize(
    ("text", "name", "level", "above", "threshold"),
    [
        ("msl<99000", MSL, None, False, 99000),
        (" t850 > 3e2 ", "temperature", 850, True, 300),
        ("2m_temperature>308.15", T2M, None, True, 308.15),
        ("u10<-.5", "10m_u_component_of_wind", None, False, -0.5),
    ],
)
def test_an_event_is_a_channel_a_side_and_a_threshold(text, name, level, above, threshold):
    (event,) = parse_events([text, text], named_channels(), "score")
    assert (event.text, *event.channel[:2], event.above, event.threshold) == (text, name, level, above, threshold)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t2m", "in quotes"),  # what a shell leaves of t2m>308
        ("msl<=99000", "< or >"),
        ("msl<99,000", "a number"),
        ("msl<nan", "a number"),
        ("msl<990", "give the value in Pa"),
        ("t2m>35", "give the value in K"),
        ("t>300", "needs one level"),
        ("t851>300", "there is no t851"),
    ],
)
def test_an_unclear_event_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        parse_events([text], named_channels(), "score")
    assert parse_events("cloud>1e5", [Channel("cloud", None, "")], "score")  # its range is not known


def test_a_probability_is_the_share_of_the_members_on_the_map_and_at_a_place(ensemble, store):
    whole = forecast.forecast(ensemble, store.path, lead_hours=12, members=5)
    town = forecast.at(whole[MSL], 10, 20).isel(time=0)
    event = f"msl<{town[0].sortby(town[0]).values[1:3].mean():.4f}"  # two of the five
    flags = "--lead-hours 12 --members 5 --vars t2m --region -40 40 -60 60 --at A=10,20 --out f.nc --out f.csv --event"
    run(forecast, ensemble, store.path, flags, event, HIGH)
    file = xr.load_dataset("f.nc", decode_timedelta=True)
    box = whole.sel(latitude=file.latitude, longitude=file.longitude % 360)
    assert set(file.data_vars) == {T2M, "probability"} and file.event.values.tolist() == [event, HIGH]
    assert np.allclose(file.probability.sel(event=event), (box[MSL] < float(event[4:])).mean("number"))
    assert np.allclose(file.probability.sel(event=HIGH), (box[Z].sel(level=850) > 14500.5).mean("number"))
    rows = pd.read_csv("f.csv").set_index("variable")
    assert np.allclose(rows.value[event], (town < float(event[4:])).mean("number")) and rows.value[event].iloc[0] == 0.4
    assert rows.q50[event].isna().all() and rows.q50[T2M].notna().all()
    in_python = forecast.forecast(ensemble, store.path, lead_hours=12, members=5, event=HIGH)
    xr.testing.assert_equal(in_python.drop_dims("event"), whole)
    assert np.allclose(in_python.probability.squeeze(), (whole[Z].sel(level=850) > 14500.5).mean("number").squeeze())


def test_one_forecast_gives_0_or_1_and_a_hole_gives_nothing(wet):
    result = forecast.forecast(wet / "run", wet / "store", lead_hours=6, event="sst>290")
    expected = (result[SST] > 290).where(result[SST].notnull())
    assert expected.isnull().any() and np.array_equal(result.probability[:, :, 0], expected, equal_nan=True)


def test_a_new_event_makes_the_morning_run_new_and_grib_alone_is_refused(ensemble, store, capsys):
    flags = ensemble, store.path, "--lead-hours 6 --members 2 --out {start}.nc"
    for events in "", f"--event {LOW}", f"--event {LOW}":
        run(forecast, *flags, events)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["wrote", "wrote", "nothing"]
    with pytest.raises(UserError, match="not written to GRIB"):
        run(forecast, ensemble, store.path, "--out f.grib2 --event", LOW)


def test_the_scores_of_a_file_equal_those_worked_out_directly(wide, store, trained, capsys):
    path, members, truth = wide
    run(evaluate, path, trained, "--data", store.path, "--event", LOW, HIGH)
    written, scores = csv_scores("scores"), xr.load_dataset("scores/scores.nc").sel(model="wide", region="global")
    p, o = (members < 101000).mean("number"), truth < 101000
    brier = area_mean((p - o) ** 2 - p * (1 - p) / 4)
    assert np.allclose([written["wide", LOW, "", "global", lead, "brier"] for lead in ("6", "12")], brier)
    for k in range(6):
        share, own = area_mean(np.isclose(p, k / 5) + 0 * p), scores.sel(event=LOW, bin=2 * k)
        assert np.allclose(own.bin_share, share) and share.min() > 0
        assert np.allclose(own.bin_frequency, area_mean(o * np.isclose(p, k / 5)) / share)
        ranks = area_mean((members < truth).sum("number") == k)
        assert np.allclose(scores.rank_histogram.sel(shown="msl", rank=k), ranks, atol=1e-3)
    for name in "otter", "persistence", "climatology":
        key = name, MSL, "", "europe", "12"
        assert written[*key, "crps"] == written[*key, "mae"] and (name, HIGH, "", "tropics", "6", "brier") in written
    assert f"{LOW} (truth: in {100 * area_mean(o)[0].item():.3g}% of cases)" in capsys.readouterr().out


def test_gaps_are_left_out_of_probabilities_and_a_blow_up_leaves_them_undefined(wide, store):
    path, members, truth = wide
    file = xr.load_dataset(path, decode_timedelta=True)
    file[MSL][0, 0, 3, :8] = np.nan
    file[MSL][0, 1, 3, 8, 0] = np.inf
    file.to_netcdf("odd.nc")
    scores = evaluate.score("odd.nc", data=store.path, event=LOW).sel(model="odd", region="global")
    p, o = (members[0] < 101000).mean("number"), truth[0] < 101000
    known = xr.ones_like(p).where(p.latitude >= p.latitude[8], 0)
    expected = area_mean(known * ((p - o) ** 2 - p * (1 - p) / 4)) / area_mean(known)
    assert np.allclose(scores.brier[0], [expected, math.nan], equal_nan=True)
    assert np.allclose(scores.rank_histogram.sel(shown="msl").sum("rank", skipna=False), [1, math.nan], equal_nan=True)


def test_without_an_ensemble_there_is_a_brier_score_but_no_crps(store):
    scores = evaluate.score("persistence", data=store.path, lead_hours=6, event=LOW)
    assert (scores.brier > 0).any() and "crps" not in scores and "rank_histogram" not in scores


@pytest.mark.parametrize("model", ["ensemble", "trained"])
def test_a_file_with_probabilities_is_scored_and_drawn(model, store, request, monkeypatch, capsys):
    flags = f"--start 2001-01-28T00 --lead-hours 12 --vars t2m --event {LOW} --at A=10,20 --out f.nc --out f.csv"
    run(forecast, request.getfixturevalue(model), store.path, flags)
    run(evaluate, "f.nc --data", store.path)
    assert "probability" not in capsys.readouterr().out
    shown = []
    monkeypatch.setattr("workflow.drawing.crop", lambda field, _: field)
    with monkeypatch.context() as patch:
        fill = drawing.fill
        patch.setattr("workflow.drawing.fill", lambda ax, field, *rest: shown.append(field) or fill(ax, field, *rest))
        figure = drawn(monkeypatch, "f.nc --lead-hours 12")["probability"]
    assert figure.axes[0].get_title().startswith(f"{LOW}, +12 h")
    assert any(np.array_equal(x, 100 * xr.load_dataset("f.nc").probability[0, 1, 0]) for x in shown)
    (axes,) = [x for x in drawn(monkeypatch, "f.csv")["meteogram-A"].axes if x.get_title() == LOW]
    with Path("f.csv").open() as file:
        values = [100 * float(row["value"]) for row in csv.DictReader(file) if row["variable"] == LOW]
    assert axes.lines[0].get_ydata().tolist() == values


def test_the_reliability_diagram_and_the_rank_histogram_show_the_scores(wide, store, ensemble, monkeypatch):
    run(evaluate, wide[0], ensemble, "--members 3 --data", store.path, "--event", LOW)
    figures, scores = drawn(monkeypatch, "scores --region tropics"), xr.load_dataset("scores/scores.nc")
    own = scores.sel(region="tropics", lead_hours=12, event=LOW, shown="msl")
    points = own.sel(model="wide")[["bin_probability", "bin_frequency"]].dropna("bin").to_dataarray().values
    assert curve(figures["reliability"], f"{LOW} at 12 h", "wide") == dict(points.T)
    for name, ranks in dict(wide=6, ensemble=4).items():
        heights = list(curve(figures["ranks"], "msl at 12 h", name).values())[1:]
        assert np.allclose(heights, ranks * own.rank_histogram.sel(model=name).dropna("rank"))

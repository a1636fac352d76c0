"""evaluate.py: what it scores and what it says of that, its files, and its intervals."""

import csv
import itertools
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import evaluate
import forecast
import model
import plot
import train
from evaluate import differences
from formats.scores import read_reference
from model import Forecaster
from support.errors import UserError
from support.periods import hours
from tests.helpers import (
    MSL,
    TINY,
    Z,
    area_mean,
    at_step,
    convert,
    csv_scores,
    drawn,
    run,
    weather,
    write_files,
)
from workflow import conversion


def test_persistence_on_real_era5_equals_weatherbench_x(real):
    run(conversion, real / "era5-winter", "--out winter")
    run(
        evaluate, "persistence --data winter --train 2025-12-01:2026-01-24 --test 2026-02-01:2026-02-14 --lead-hours 24"
    )
    ours = csv_scores("scores")
    with (real / "scores/persistence_msl_era5-winter.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 16
    for row, metric in itertools.product(rows, ("rmse", "mae", "bias", "acc")):
        scale = float(row["rmse" if metric == "bias" else metric])
        assert (
            abs(ours["persistence", MSL, "", row["region"], row["lead_hours"], metric] - float(row[metric]))
            < 1e-4 * scale
        )


def test_caveats_are_in_the_table_the_file_and_the_pictures(store, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        at_step(patch, [0], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        run(train, TINY, "--steps 3 --out run --data", store.path)
    convert(weather(120).roll(longitude=5))  # with the same moments
    run(evaluate, "run --data store --test 2001-01-10 --allow-seen --lead-hours 6")
    expected = "trained on these dates; unfinished, at step 1 of 3; trained on other data than this store holds"
    assert expected in capsys.readouterr().out and xr.load_dataset("run/scores/scores.nc").caveat[0] == expected
    assert expected in drawn(monkeypatch, "run")["rmse"].get_suptitle()


def test_wind_at_10_hpa_and_at_10_m_are_told_apart():
    wind = (weather(40)[Z].assign_coords(level=[10, 850]) / 1000).assign_attrs(units="m s-1")
    convert(xr.Dataset(dict(u=wind, u10=wind.isel(level=1, drop=True) / 2)))
    run(evaluate, "persistence --data store --lead-hours 6")
    rmse = xr.load_dataset("scores/scores.nc").rmse.sel(model="persistence", region="global", lead_hours=6)
    assert (
        rmse.sel(channel="u10").item() == pytest.approx(rmse.sel(channel="u850").item() / 2, rel=1e-3)
        and "u10hPa" in rmse.channel
    )


def test_other_scores_are_set_aside_and_an_input_is_never_replaced(trained):
    run(evaluate, trained, "--lead-hours 6 --out scores")
    Path("scores/plots").mkdir(), Path("scores/plots/rmse.png").touch()
    first = Path("scores/scores.csv").read_bytes()
    run(evaluate, trained, "--lead-hours 6 --out scores")
    assert sorted(os.listdir("scores")) == ["plots", "scores.csv", "scores.nc"]
    with pytest.raises(UserError, match="place of the reference"):
        run(evaluate, trained, "--lead-hours 6 --out scores --reference scores/scores.csv")
    Path("linked").mkdir(), Path("linked/scores.nc").symlink_to("../scores/scores.nc")
    with pytest.raises(UserError, match="place of the reference"):
        run(evaluate, trained, "--lead-hours 6 --out scores --reference linked")
    run(evaluate, trained, "--lead-hours 6 --out scores --test 2001-01-29T00")
    (earlier,) = Path("scores/earlier").iterdir()
    assert (earlier / "scores.csv").read_bytes() == first and (earlier / "plots/rmse.png").exists()
    assert not Path("scores/plots").exists()


def test_dates_that_a_model_trained_on_need_a_flag(trained):
    with pytest.raises(UserError, match="--allow-seen"):
        run(evaluate, trained, "--test 2001-01-10 --lead-hours 6 --out scores")
    run(evaluate, trained, "--test 2001-01-10 --lead-hours 6 --out scores --allow-seen")
    assert xr.load_dataset("scores/scores.nc").starts == 2


def test_models_side_by_side_keep_their_scores_and_their_names_stay_text(trained, trained_fuxi):
    names = "=1+1", "a$b^$,c"
    for name, folder in zip(names, (trained, trained_fuxi), strict=True):
        shutil.copytree(folder, name)
    run(evaluate, *names, "--train 2001 --test 2001-01-26:2001-01-30 --lead-hours 12 --out both")
    run(evaluate, names[1], "--train 2001 --test 2001-01-26:2001-01-30 --lead-hours 12 --out one")
    both, one = csv_scores("both"), csv_scores("one")
    assert {key[0] for key in both} == {"'=1+1", "a$b^$,c", "persistence", "climatology"}
    assert all(both[key] == value for key, value in one.items())
    assert read_reference(Path("both/scores.csv"), "=1+1").name == "=1+1"
    run(plot, "both --region europe")
    made = {file.stem for file in Path("both/plots").iterdir()}
    assert made >= {"activity", "bias", "cost", "daily", "rmse", "scorecard", "skill", "spectra", "training_time"}
    assert "variability" in made and len(made) == 10


def test_a_non_finite_forecast_is_reported_and_not_averaged_away(trained, monkeypatch, capsys):
    forward, bad = Forecaster.forward, int(hours("2001-01-30T06"))  # only the last start's second pass is from then

    def faulty(self, time, *rest):
        return forward(self, time, *rest).where(time.view(-1, 1, 1, 1, 1) != bad, math.inf)

    monkeypatch.setattr(Forecaster, "forward", faulty)
    run(evaluate, trained, "--lead-hours 24 --out scores")
    assert "NOT FINITE: 1 of 4 forecasts by otter, the first at 24 h" in capsys.readouterr().out
    assert {key[4] for key in csv_scores("scores") if key[0] == "otter"} == {"6", "12", "18"}


def test_a_box_equal_to_europe_gives_europes_scores(trained, capsys):
    run(evaluate, trained, "--train 2001 --lead-hours 12 --region 35 75 -12.5 42.5 --out scores")
    scores = xr.load_dataset("scores/scores.nc")[["rmse", "bias", "acc", "activity"]]
    xr.testing.assert_allclose(scores.sel(region="box", drop=True), scores.sel(region="europe", drop=True), rtol=1e-12)
    assert "box RMSE" in capsys.readouterr().out
    for region, cause in ("1 2 1 2", "no point"), ("75 35 0 10", "SOUTH NORTH"):
        with pytest.raises(UserError, match=cause):
            run(evaluate, trained, "--lead-hours 12 --region", region)


def test_the_validation_period_and_activity(trained):
    run(evaluate, trained, "--test val --train 2001 --lead-hours 6 --out scores")
    scores, field = xr.load_dataset("scores/scores.nc"), weather(120)[MSL].astype(float)
    assert scores.test_period == "2001-01-25T00:2001-01-27T18"
    before, after = (area_mean((field[i:108:2] - field[:96].mean("time")) ** 2).mean().item() ** 0.5 for i in (96, 97))
    ours = scores.sel(model="persistence", channel="msl", region="global", lead_hours=6)
    assert (ours.activity.item(), ours.relative_activity.item()) == pytest.approx((before, before / after), rel=1e-4)


@pytest.mark.parametrize("folder", ["trained", "ensemble"])
def test_a_forecast_file_scores_what_its_model_does(folder, store, request):
    folder = request.getfixturevalue(folder)
    run(forecast, folder, store.path, "--start 2001-01-28T12 --lead-hours 240 --out made.nc")
    run(evaluate, "made.nc --out file --data", store.path)
    run(evaluate, folder, "--test 2001-01-28T12 --lead-hours 54 --out model")
    expected = {("made" if key[0] == folder.name else key[0], *key[1:]): x for key, x in csv_scores("model").items()}
    assert csv_scores("file") == pytest.approx(expected, rel=1e-9)
    run(forecast, folder, store.path, "--start 2001-01-10T12 --lead-hours 6 --out seen.nc")
    with pytest.raises(UserError, match="--allow-seen"):
        run(evaluate, "seen.nc --data", store.path)


@pytest.mark.parametrize("form", ["zarr", "folder"])
def test_another_models_forecasts_are_scored_with_no_climatology(form):
    convert(weather(12))
    truth, leads = weather(20)[[Z, MSL]], np.array([0, 12, 24], "timedelta64[h]").astype("timedelta64[ns]")
    starts = truth.time[[1, 5]].rename(time="start").drop_vars("start", errors="ignore")
    theirs = truth.sel(time=starts + xr.DataArray(leads, dict(prediction_timedelta=leads))).drop_vars("time")
    theirs = theirs.assign_coords(start=starts.values).rename(start="time").transpose(..., "latitude")
    theirs[MSL] = ((theirs[MSL] + 30) / 100).assign_attrs(units="hPa")
    theirs = theirs.isel(latitude=slice(None, None, -1))
    if form == "zarr":
        theirs.to_zarr(path := "theirs.zarr", zarr_format=2)
    else:
        path = write_files([theirs.isel(time=0), theirs.isel(time=[1])], Path("theirs"))
    run(evaluate, path, "--data store")
    scores = csv_scores("scores")
    assert scores["theirs", MSL, "", "global", "24", "bias"] == pytest.approx(30, abs=0.02)
    assert {key[0] for key in scores} == {"theirs", "persistence"} and {key[4] for key in scores} == {"12", "24"}
    assert {key[5] for key in scores} == {"rmse", "mae", "bias"} and xr.load_dataset("scores/scores.nc").starts == 2


def simulated_errors(rng, starts, memory, gap=0.0):
    """Two models' mean squared errors: shared weather, and each one's own autocorrelated luck."""
    noise = rng.normal(size=(3, starts + 200)) * (1 - memory**2) ** 0.5
    for t in range(1, noise.shape[1]):
        noise[:, t] += memory * noise[:, t - 1]
    mse = np.exp(0.3 * noise[0, 200:] + 0.1 * noise[1:, 200:] + np.array([[0], [gap]]))
    return xr.DataArray(mse, dict(model=["a", "b"]), dims=("model", "start"))


@pytest.mark.parametrize("memory", [0.5, 0.9])
def test_the_interval_covers_zero_for_equal_models_and_finds_a_real_gap(memory):
    rng = np.random.default_rng(0)

    def covered(gap):
        intervals = [differences(simulated_errors(rng, 732, memory, gap)) for _ in range(200)]
        return np.mean([(x["difference_low"] < 0 < x["difference_high"]).item() for x in intervals])

    assert covered(0.0) >= 0.9 and covered(0.15) < 0.1


def test_differences_are_printed_with_an_interval_only_where_there_are_starts_enough(
    trained, base_run, monkeypatch, capsys
):
    run(evaluate, trained, base_run, "--lead-hours 6 --out few")
    scores = xr.load_dataset("few/scores.nc").sel(region="global", channel="msl", shown="msl", lead_hours=6)
    assert scores.difference.sel(model="base") == pytest.approx((scores.rmse[1] - scores.rmse[0]).item())
    assert "difference_low" not in scores and "±" not in capsys.readouterr().out
    monkeypatch.setattr("evaluate.FEWEST_STARTS", 8)
    run(evaluate, trained, base_run, "--lead-hours 6 --test 2001-01-25:2001-01-30 --out many")
    printed = capsys.readouterr().out
    assert "±" in printed and "does not cover the seed" in printed and "headline mean" in printed
    scores = xr.load_dataset("many/scores.nc").rmse.sel(region="global", channel="z500", lead_hours=6)
    cell = drawn(monkeypatch, "many")["scorecard"].axes[0].texts[0].get_text()
    assert cell == f"{100 * (scores[1] / scores[0] - 1).item():+.1f}•"


def test_score_takes_loaded_models_and_leaves_them_and_the_folder_as_they_are(trained, base_run):
    net, worse = model.load(base_run).train(), model.load(base_run)
    worse.backbone.head.bias.data += 1
    scores = evaluate.score(net, worse, trained, lead_hours=12, region=(35, 75, -12.5, 42.5), precision="bfloat16")
    assert scores.model.values.tolist() == ["base-1", "base-2", "otter", "persistence", "climatology"]
    assert net.training and net.precision == net.backbone.head.weight.dtype == torch.float32 and not os.listdir()
    alone = evaluate.score(base_run, lead_hours=12, region="europe", precision="bfloat16")
    assert np.array_equal(scores.rmse[0], alone.rmse[0]) and not np.array_equal(scores.rmse[0], scores.rmse[1])
    baselines = evaluate.score("persistence", data=trained.parent / "store", test=2001, lead_hours=6)
    assert baselines.model.values.tolist() == ["persistence"] and baselines.starts == 58
    with pytest.raises(UserError, match="multiple of 6"):
        evaluate.score(trained, lead_hours=5)

"""The ways to ask for a forecast, and what is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import evaluate
import forecast
import model
from support.errors import UserError
from support.grids import Grid
from tests.helpers import (
    GRID,
    MSL,
    T2M,
    Z,
    area_mean,
    convert,
    new_cds,
    run,
    store_bytes,
    weather,
    write_files,
)


@pytest.mark.parametrize(
    ("latitude", "longitude"), [(40.7, -74.0), (51.5, -0.1), (-17.0, 179.9), (-17, -179.9), (90, 3)]
)
def test_places_are_interpolated_all_round_the_globe(latitude, longitude):
    field = weather(grid=Grid.regular(32, 17))[MSL][0].astype(float)
    along = [np.interp(longitude, field.longitude, row, period=360) for row in field.values]
    assert forecast.at(field, latitude, longitude).item() == pytest.approx(np.interp(latitude, field.latitude, along))


@pytest.mark.parametrize("folder", ["trained", "trained_fuxi", "ensemble"])
def test_rmse_from_forecast_files_equals_evaluates(folder, request):
    folder, truth = request.getfixturevalue(folder), weather(120)
    members = "--members 3 --seed 7" if folder.name == "ensemble" else ""
    run(evaluate, folder, members, "--test 2001-01-28 --lead-hours 18 --out scores")
    squares = []
    for end in 109, 111:  # the files hold no future and no static field
        analysis = write_files(new_cds(truth.isel(time=slice(100, end))[[Z, T2M, MSL]]), Path(f"to-{end}"))
        run(forecast, folder, analysis, members, "--lead-hours 18 --out forecast.nc")
        made = xr.load_dataset("forecast.nc")
        assert made[Z].dims == (
            "time",
            "prediction_timedelta",
            *["number"] * bool(members),
            "level",
            "latitude",
            "longitude",
        )
        error = made[[Z, MSL]] - truth.sel(time=made.valid_time).drop_vars(["time", "land_sea_mask"])
        squares.append(area_mean((error.mean("number") if members else error) ** 2).isel(time=0))
    rmse, ours = (
        np.sqrt((squares[0] + squares[1]) / 2),
        xr.load_dataset("scores/scores.nc").rmse.sel(region="global")[0],
    )
    assert np.allclose(rmse[MSL], ours.sel(channel="msl"), rtol=1e-3)
    assert np.allclose(rmse[Z].sel(level=850), ours.sel(channel="z850"), rtol=1e-3)


def test_python_forecast_equals_the_file_and_members_follow_the_seed(ensemble):
    run(
        forecast,
        ensemble,
        write_files(weather(), Path("files")),
        "--start 2001-01-02T06:00 --lead-hours 12 --members 3",
    )

    def members(count, seed):
        return forecast.forecast(ensemble, weather(), "2001-01-02 06:00", 12, count, seed)

    xr.testing.assert_equal(members(3, 0), xr.load_dataset("forecasts/2001-01-02T06.nc"))
    xr.testing.assert_allclose(members(2, 0), members(3, 0).isel(number=[0, 1]), rtol=1e-6)
    assert not members(3, 1).equals(members(3, 0))


def test_python_forecast_takes_paths(trained):
    expected = forecast.forecast(trained, weather(), lead_hours=6)
    folder = write_files([weather()[[Z]], weather()[[T2M, MSL]]], Path("files"))
    for analysis in folder, "files", [folder / "0.nc", "files/1.nc"], convert(weather()).path:
        xr.testing.assert_allclose(forecast.forecast(model.load(trained), analysis, lead_hours=6), expected, rtol=1e-4)


def test_a_padded_zarr_store_starts_from_its_last_whole_time(trained):
    padded = weather(40)[[Z, T2M, MSL]]
    padded[MSL][9:], padded[Z][11:], padded[T2M][11:] = np.nan, np.nan, np.nan
    padded.to_zarr("padded.zarr", zarr_format=2)
    assert forecast.forecast(trained, "padded.zarr", lead_hours=6).time == padded.time[8].values


@pytest.mark.parametrize("start", ["2001-01-02T06:00:00+00:00", "2001-01-02T08+02:00", weather().time.values[5]])
def test_forms_of_the_start(start, trained):
    assert forecast.forecast(trained, weather(), start, 6).time == np.datetime64("2001-01-02T06")


@pytest.mark.parametrize("flags", ["--members 1000000000", "--lead-hours 6000000000"])
def test_a_forecast_that_cannot_fit_is_refused_with_its_size(flags, ensemble, store):
    with pytest.raises(UserError, match=r"[\d,.]{6,} GB"):
        run(forecast, ensemble, store.path, flags)
    with pytest.raises(UserError, match=r"GiB|no 00 or 12 UTC start"):
        run(evaluate, ensemble, flags)
    with pytest.raises(UserError, match="GiB"):
        forecast.forecast(ensemble, weather(), members=10**9)


def test_forecast_regrids_a_finer_analysis(trained):
    fine, coarse = (
        forecast.forecast(trained, weather(grid=grid), lead_hours=6) for grid in (Grid.regular(96, 49), GRID)
    )
    assert area_mean(abs(fine - coarse))[MSL].item() < 15  # of a wave of 1200 Pa


def test_forecast_refusals(trained):
    clean, unlabelled, holed = weather(), weather(), weather()
    unlabelled[Z].values[:, 0] *= 1.5
    holed[MSL][-2, 3, 3] = np.nan
    for analysis, cause in [
        (clean.drop_isel(time=6), "2001-01-02T12 is missing"),
        (clean.isel(time=[0, 1]), "needs every 6 hours"),
        (clean.drop_vars(T2M).isel(level=[0]), "geopotential 850 hPa .*2m_temperature"),
        (clean.assign({MSL: (clean[MSL] / 100).assign_attrs(units="Pa")}), "mean_sea_level_pressure runs from"),
        (unlabelled, "geopotential 500 hPa has mean"),
        (holed, "NaN at 2001-01-02T12"),
        (clean.assign({T2M: clean[T2M].where(clean.time != clean.time[-2], 280)}), "2m_temperature has mean"),
        (weather(grid=Grid.regular(16, 9)), "coarser"),
    ]:
        with pytest.raises(UserError, match=cause):
            forecast.forecast(trained, analysis)
    with pytest.raises(UserError, match="needs an ensemble model"):
        forecast.forecast(trained, clean, members=4)
    before = store_bytes(write_files(clean, Path("files")))
    with pytest.raises(UserError, match="exists already"):
        run(forecast, trained, "files --out files/0.nc")
    assert store_bytes("files") == before


def test_python_picks_a_device_and_a_precision_and_leaves_a_model_as_it_was(trained, store):
    run(forecast, trained, store.path, "--lead-hours 6 --precision bfloat16 --out half.nc")
    net = model.load(trained)
    for checkpoint, precision in (trained, "bfloat16"), (net, torch.bfloat16):
        made = forecast.forecast(checkpoint, store.path, lead_hours=6, device="cpu", precision=precision)
        xr.testing.assert_equal(made, xr.load_dataset("half.nc"))
    torch.testing.assert_close(net.state_dict(), model.load(trained).state_dict(), rtol=0, atol=0)
    for wrong, cause in (dict(device="tpu"), "no device"), (dict(precision="int4"), "no precision"):
        with pytest.raises(UserError, match=cause):
            forecast.forecast(net, store.path, **wrong)

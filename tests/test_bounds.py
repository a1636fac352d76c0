"""Forecasts that must be possible weather: constants, bounds, totals, the seam at Greenwich, and vapour."""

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
from support.grids import Grid
from tests.helpers import CPU, MSL, T2M, TINY, convert, csv_scores, run, small, step_once, weather


def clouds(frames=60):
    dataset = weather(frames)[[MSL]]
    wave = (dataset[MSL] - 101000) / 1200
    return dataset.assign(
        ciwc=(0 * wave).assign_attrs(units="kg kg-1"),
        clwc=(1e-4 * wave.clip(0)).assign_attrs(units="kg kg-1"),
        lcc=(0.5 + wave).clip(0, 1).assign_attrs(units="(0 - 1)"),
        siconc=(0.5 - wave).clip(0, 1).drop_attrs(),
        tcc=(50 + 100 * wave).clip(0, 100).assign_attrs(units="%"),
        roughness=(0 * wave + wave[0].drop_vars("time")).assign_attrs(units="m"),
        divergence=wave.assign_attrs(units="s-1"),
    )


@pytest.mark.parametrize("flags", ["", "--recipe tuned --frames 2", "--arch fuxi --depths 2"])
def test_constants_stay_and_bounds_hold(flags):
    convert(dataset := clouds())
    run(train, TINY, CPU, flags, "--steps 10 --lr 1e-2 --data store --out run")
    run(train, CPU, "--init-from run --ensemble 2 --steps 2 --out ensemble")
    run(distill, CPU, "--teacher run --student-blocks 2 --steps 2 --made-frames 12 --out student")
    for name in "run", "ensemble", "student":
        made = forecast.forecast(name, dataset, lead_hours=48)
        assert not made.ciwc.any() and np.allclose(made.roughness, dataset.roughness[0], atol=1e-6)
        for variable, highest in dict(clwc=np.inf, lcc=1, siconc=1, tcc=100).items():
            assert 0 <= made[variable].min() < made[variable].max() <= highest, variable
        assert made.divergence.min() < -0.5


def test_an_earlier_releases_constant_channel_stays_too():
    convert(clouds())
    run(train, TINY, CPU, "--steps 3 --data store --out run")
    saved = torch.load("run/model.pt")
    del saved["probe"], saved["design"]["unchanging"]
    assert saved["channels"][1]["name"] == "ciwc" and saved["weights"]["change"][1] == 1  # as 0.3.0 has it
    torch.save(saved, "run/model.pt")
    made = forecast.forecast("run", "store", lead_hours=12)
    assert not made.ciwc.any() and made.clwc.diff("prediction_timedelta").any()


def test_a_constant_channel_is_learnt_once_it_changes():
    convert(clouds())
    run(train, TINY, CPU, "--steps 3 --data store --out run")
    convert(icy := clouds().assign(ciwc=lambda x: x.clwc.copy(data=x.clwc / 10)), name="icy")
    run(train, CPU, "--init-from run --data icy --steps 10 --lr 1e-2 --out child")
    change = abs(forecast.forecast("child", icy, lead_hours=6).ciwc.squeeze() - icy.ciwc[-1])
    assert 0 < change.max() < 10 * icy.ciwc.max()


def test_a_total_with_a_daily_cycle_is_as_good_at_24_hours_as_at_6():
    dataset = weather(100)[[MSL]]
    hour = xr.DataArray(6 * np.arange(100), dims="time")
    sun = -np.cos(np.deg2rad(dataset.latitude)) * np.cos(np.deg2rad(dataset.longitude) + 2 * np.pi * hour / 24)
    dataset["sun_6hr"] = (2e7 * sun.clip(0) * (1 + hour / 5e4)).transpose("time", ...).assign_attrs(units="J m-2")
    convert(dataset)
    run(
        train,
        TINY,
        CPU,
        "--recipe tuned --frames 4 --steps 60 --lr 1e-2 --loss-weights sun_6hr=1 --data store --out run",
    )
    run(evaluate, "run --lead-hours 24 --out scores")
    early, late = (csv_scores("scores")["run", "sun_6hr", "", "global", lead, "rmse"] for lead in ("6", "24"))
    assert late < 1.5 * early < 0.5 * dataset.sun_6hr.std()


@pytest.mark.parametrize("columns", [32, 34])
def test_a_new_fuxi_has_no_seam(columns):
    convert(weather(20, grid=Grid.regular(columns, 17))[[MSL]])
    run(train, TINY, CPU, "--arch fuxi --depths 2 --window 2 --steps 2 --data store --out run")
    net = model.load("run").backbone
    maps = torch.randn(1, net.embed.in_channels, 17, columns)
    with torch.no_grad():
        if columns == 32:  # turning the globe by a whole window turns the forecast
            torch.testing.assert_close(net(maps.roll(16, -1)), net(maps).roll(16, -1), atol=1e-5, rtol=0)
        else:  # the columns that fill no whole patch are seen too
            assert not torch.equal(net(maps), net(torch.cat([maps[..., :-1], maps[..., :1]], -1)))


@torch.no_grad()
def test_the_authors_pole_mask_is_skipped_with_one_row_of_windows():
    masked, plain = (small(window=8, published=True, mask_poles=mask).eval() for mask in (True, False))
    for weight in masked.parameters():
        weight.normal_(0, 0.3)
    plain.load_state_dict(masked.state_dict())
    past = torch.randn(1, 4, 2, 17, 32)
    assert torch.equal(step_once(masked, past), step_once(plain, past))


@pytest.mark.parametrize("aloft", [218, 245])  # kelvin; at the second, every point has 0%
def test_relative_humidity_in_whole_percent_leaves_the_stratosphere_its_vapour(aloft):
    wave = (weather(40)[MSL].expand_dims(level=[50, 850], axis=1) - 101000) / 1200
    kelvin = (xr.DataArray([aloft, 285], dims="level") + 9 * wave).transpose(*wave.dims).assign_attrs(units="K")
    q = (xr.DataArray([2.8e-6, 3e-3], dims="level") * (1 + wave / 10)).transpose(*wave.dims).assign_attrs(units="kg/kg")
    over_ice = np.exp(9.550426 - 5723.265 / kelvin + 3.53068 * np.log(kelvin) - 0.00728332 * kelvin)  # Murphy and Koop
    over_water = 611.2 * np.exp(17.67 * (kelvin - 273.15) / (kelvin - 29.65))  # Bolton
    vapour = 100 * wave.level * q / (0.622 + 0.378 * q)
    percent = (100 * vapour / over_ice.where(wave.level == 50, over_water)).round().transpose(*wave.dims)
    assert (percent.sel(level=50) == 0).mean() > 0.1
    convert(xr.Dataset(dict(t=kelvin, q=q)))
    run(train, TINY, "--steps 1 --lr 0 --scaled-head --data store --out run")
    made = forecast.forecast("run", xr.Dataset(dict(t=kelvin, r=percent.assign_attrs(units="%"))), lead_hours=6)
    error = abs(made.specific_humidity.squeeze() / q[-1] - 1)
    assert error.sel(level=50).max() < 0.2 and error.sel(level=850).mean() < 0.015


# ---- What a forecast may start from


def test_a_fine_tuned_model_starts_from_its_own_training_frames():
    cold = weather(40)[[MSL, T2M]]
    cold[T2M] = (cold[T2M] / 15 + 230).assign_attrs(units="K")
    convert(cold), convert(warm := weather(40)[[MSL, T2M]], name="warm")
    run(train, TINY, CPU, "--steps 1 --data store --out parent")
    run(train, CPU, "--init-from parent --data warm --steps 1 --out child")
    for analysis in warm, cold:
        assert abs(forecast.forecast("child", analysis, lead_hours=6)[T2M].mean() - analysis[T2M].mean()) < 5
    with pytest.raises(UserError, match="check that field"):
        forecast.forecast("parent", warm)
    with pytest.raises(UserError, match="check that field"):
        forecast.forecast("child", warm.assign({T2M: 0 * warm[T2M] + 280}))


@pytest.mark.parametrize("start", ["2001-01-04", "2001-01-06"])  # with no cloud; with the only cloud
def test_a_level_that_is_zero_in_most_frames_starts_a_forecast(start):
    dataset = clouds(80)[[MSL, "clwc"]]
    dataset.clwc[np.arange(80) != 20] = 0
    convert(dataset)
    run(train, TINY, CPU, "--steps 1 --data store --out run")
    assert forecast.forecast("run", "store", start, lead_hours=6).clwc.min() >= 0

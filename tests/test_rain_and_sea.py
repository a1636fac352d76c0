"""Variables that are only outputs, that have holes, or that cannot be negative."""

import numpy as np
import pytest
import torch
import xarray as xr

import distill
import evaluate
import forecast
import model
import train
from data import Store
from tests.helpers import (
    RAIN,
    SST,
    TINY,
    area_mean,
    convert,
    csv_scores,
    everything,
    log,
    run,
    step_once,
    wet_weather,
)


def test_rain_and_sea_temperature_are_forecast_from_an_analysis_with_no_rain(wet):
    truth = wet_weather()
    made = forecast.forecast(wet / "run", truth.drop_vars(RAIN), "2001-01-28T00", 12).squeeze()
    xr.testing.assert_equal(made, forecast.forecast(wet / "run", truth, "2001-01-28T00", 12).squeeze())
    expected = truth.sel(time=made.valid_time)
    assert made[RAIN].min() == 0 and (made[RAIN] - expected[RAIN]).std() < 0.5 * expected[RAIN].std()
    assert np.array_equal(made[SST].isnull(), expected[SST].isnull())
    assert (made[SST] - expected[SST])[0].std() < truth[SST].diff("time").std()
    filled = forecast.forecast(wet / "run", truth.fillna(271.5), "2001-01-28T00", 12).squeeze()
    xr.testing.assert_equal(filled, made)


def test_rain_is_never_fed_back_and_fuxi_keeps_it_as_an_input(wet):
    run(train, TINY, "--arch fuxi --depths 1 --steps 1 --out fuxi --data", wet / "store")
    store = Store(wet / "store")
    past, rain = store.read(np.arange(4)[None]), [channel.name for channel in store.channels].index(RAIN)
    wetter = past.index_fill(2, torch.tensor(rain), 0.01)
    for folder, is_input in (wet / "run", False), ("fuxi", True):
        net = model.load(folder)
        assert torch.equal(*(step_once(net, x).nan_to_num() for x in (past, wetter))) != is_input


def test_holes_stay_out_of_the_statistics_the_loss_and_the_scores(wet):
    truth, store, net = wet_weather()[SST].astype(float), Store(wet / "store"), model.load(wet / "run")
    column = [channel.name for channel in store.channels].index(SST)
    assert np.allclose(everything(store)[:, column], truth, equal_nan=True, rtol=1e-5)
    assert [net.mean[column].item(), net.std[column].item()] == pytest.approx(
        [np.nanmean(truth[:96]), np.nanstd(truth[:96])]
    )
    frame = store.read(np.array([0]))
    wrong = frame.clone()
    wrong[:, column] += 2 * net.scale[column]
    assert train.Loss(net, "rmse", [])(wrong, frame).item() == pytest.approx(0.1 * 2, abs=1e-4)
    run(evaluate, wet / "run", "--lead-hours 6 --test 2001-01-28T00 --out scores")
    scores = csv_scores("scores")
    expected = area_mean((truth[109] - truth[108]) ** 2).item() ** 0.5
    assert scores["persistence", SST, "", "global", "6", "rmse"] == pytest.approx(expected, rel=1e-3)
    assert scores["run", SST, "", "global", "6", "rmse"] < expected
    assert not xr.load_dataset("scores/scores.nc").non_finite_starts.any()


def test_a_model_gains_rain_and_the_sea_by_fine_tuning_and_passes_them_on(trained, wet):
    run(train, "--rollout 2:2 --steps 2 --out child --data", wet / "store", "--init-from", trained)
    run(distill, "--teacher child --student-blocks 2 --steps 2 --out student")
    made = forecast.forecast("student", wet_weather().drop_vars(RAIN), lead_hours=6)
    assert log("child")[-1]["skipped"] == "0" and made[RAIN].notnull().all() and made[SST].isnull().any()


def test_humidity_is_never_written_or_scored_negative():
    humidity = (wet_weather()[RAIN].expand_dims(level=[850], axis=1)).assign_attrs(units="kg/kg")
    convert(humidity.to_dataset(name="q"))
    run(train, TINY, "--steps 1 --data store --out run")
    assert step_once(model.load("run"), Store("store").read(np.arange(4)[None])).min() < 0
    assert forecast.forecast("run", "store", lead_hours=6).specific_humidity.min() == 0
    run(evaluate, "run --lead-hours 6 --test 2001-01-28T00")
    scores = xr.load_dataset("run/scores/scores.nc")
    assert (scores.bias_map.sel(model="run") + scores.truth_map).min() > -1e-9

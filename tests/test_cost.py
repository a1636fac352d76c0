"""What a forecast costs, in evaluate.py's table and picture, at the end of distill.py, and in bench.py."""

import os
import re

import numpy as np
import pytest
import torch
import xarray as xr
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import bench
import distill
import evaluate
import model
import plot
import train
from support import hardware
from tests.helpers import CPU, TINY, run


def test_a_ten_day_forecasts_cost_is_that_of_running_one(trained, base_run, store, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "seconds", lambda *_: 0.25)
    run(evaluate, base_run, trained, "--lead-hours 24 --out scores")
    scores, printed = xr.load_dataset("scores/scores.nc"), capsys.readouterr().out
    for folder, seconds in (base_run, 10), (trained, 3.5):
        net, own = model.load(folder), scores.sel(model=folder.name)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.no_grad():
            list(net.rollout(store.read(np.arange(4)[None]), torch.tensor([0]), 40))
        assert own.forecast_tflop == pytest.approx(counter.get_total_flops() / 1e12)
        assert (own.forecast_seconds, own.parameters) == (seconds, sum(x.numel() for x in net.parameters()))
    assert re.search(rf"otter +{net.size():,} +\d\d:\d\d +[\d.]+ +3\.5 +[\d.]+ x +2\.86 x", printed)
    assert scores.parameters.sel(model="persistence").isnull()

    (forecasts,) = plot.ScorePictures(scores, (), None, None).cost().axes
    assert [line.get_xdata()[0] for line in forecasts.lines] == scores.forecast_tflop[:2].values.tolist()
    errors = scores.rmse.sel(region="global", lead_hours=24, channel=scores.shown.values)
    expected = (100 * errors / errors.sel(model="persistence")).mean("channel")[:2]
    assert [line.get_ydata()[0] for line in forecasts.lines] == pytest.approx(expected.values)
    older = scores.drop_vars(["forecast_tflop", "forecast_seconds", "parameters"])
    older = older.drop_vars(["seed_group", "series"]).drop_dims("group")
    names = [name for name, _ in plot.ScorePictures(older, (), None, None)]
    assert "training_time" in names and "cost" not in names


def test_distillation_ends_with_validation_errors_and_costs(store, capsys):
    run(train, TINY, "--val 2001-01-20:2001-01-24 --steps 2 --out teacher --data", store.path)
    run(distill, CPU, "--teacher teacher --student-blocks 2 --made-frames 12 --out student")
    printed = capsys.readouterr().out.partition("\nvalidation: ")[2]
    assert printed.startswith("2001-01-20T00:2001-01-24T18, 8 starts") and re.search("6 h +24 h +72 h", printed)
    rows = np.arange(76, 84)[:, None]  # their truth is all in that period, and is the store's own
    for name in "teacher", "student":
        net = model.load(name)
        with torch.no_grad():
            made = list(net.rollout(store.read(rows + np.arange(-3, 1)), torch.tensor(store.times[rows[:, 0]]), 12))
        errors = [(made[lead - 1] - store.read(rows[:, 0] + lead))[:, 0].numpy() for lead in (1, 4, 12)]
        z500 = re.search(rf"z500.*?{name}([^\n]*)", printed, re.DOTALL)[1].split()
        assert [float(x) for x in z500] == pytest.approx(
            [np.mean(e**2 * store.grid.area()) ** 0.5 for e in errors], 1e-3
        )
        assert re.search(rf"{name} +{net.size():,} ", printed)


def test_bench_alternates_and_reports_the_rates_of_a_known_clock(capsys, monkeypatch):
    monkeypatch.setattr(bench.int8, "NATIVE", ())
    steps = [4, 2, 4, 4, 4, 1]  # the baseline's, ours, the baseline's, ...
    timings = iter([x for step in steps for x in [9, 9, *[0.75 * step, 0.25 * step] * 2]])  # each turn's first warms up
    monkeypatch.setattr(bench, "seconds", lambda action, _: (action(), next(timings, 0.25))[1])
    monkeypatch.setattr(bench, "peak_flops", lambda *_: 1e12)
    monkeypatch.setattr(hardware, "seconds", lambda *_: 0.5)
    run(bench, "--dim 16 --heads 2 --depths 0 1 0 --grid 16x8 --batch-size 2 --accum 3 --frames 4 --no-compile")
    *lines, loader, forecast, training, last = capsys.readouterr().out.splitlines()
    rows = {line[:36].strip(): line[36:].split() for line in lines}
    assert (rows["samples/s"], rows["hours for the paper's 1.2M samples"]) == (["1.5", "3"], ["222.2", "111.1"])
    assert rows["ten-day forecast, s"] == ["20", "5"] and forecast.startswith("forecast: 4.00 x")
    assert training.endswith("from 1.00 to 4.00") and last == "speed-up: 2.00 x"
    assert loader.startswith("loader: 96 samples/s") and not os.listdir()
    baseline, ours = (int(count.replace(",", "")) for count in rows["parameters"])
    assert ours - baseline == 3 * 82 * (16 * 2 * 2 + 1)  # one network, but for the head's three more frames


def test_the_benchmark_takes_the_tuned_recipe(capsys):
    run(bench, "--recipe tuned --dim 16 --depths 0 1 0 --grid 16x8 --repeats 1 --no-compile --no-baseline")
    assert "steps of 4 x 1 samples" in capsys.readouterr().out

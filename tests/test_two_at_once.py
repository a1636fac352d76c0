"""Commands that run at once, or while their inputs change. Each race is forced: one side stops where it matters."""

import os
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
import plot
import train
from formats.files import open_inputs
from support import files, runs
from support.errors import UserError
from tests.helpers import (
    CPU,
    MSL,
    TINY,
    as_grib,
    convert,
    csv_scores,
    everything,
    run,
    same_weights,
    seasonal_store,
    spawn,
    weather,
)
from workflow.analysis import from_files

PAUSE = """
import os, pathlib, time
def pause():
    print("paused", flush=True)
    while not os.path.exists(f"go-{os.getpid()}"):
        time.sleep(0.01)
"""
WHILE_BUILDING = """
import tqdm
def bar(items, title, **_):
    return (title == "climatology" and i == {} and pause() or x for i, x in enumerate(items))
import torch, data, train
tqdm.tqdm = bar
"""
AFTER_WRITING = """
replace = pathlib.Path.replace
pathlib.Path.replace = lambda self, to: (replace(self, to), to.stem == "scores" and pause())
"""


@pytest.fixture
def start():
    """A function that starts a script, and returns when that has paused, has ended, or waits for another."""
    started = []

    def start(script, *words, hook=""):
        started.append(process := spawn(script, *words, prelude=PAUSE + hook))
        next((line for line in process.stdout if line.startswith(("paused", "waiting for another"))), None)
        return process

    yield start
    for process in started:
        process.kill(), process.communicate()


def finish(process):
    Path(f"go-{process.pid}").touch()
    output = process.stdout.read()
    assert process.wait() == 0, output


def hidden():
    return list(Path().rglob(".*"))


def test_two_that_build_one_climatology_get_what_they_would_alone(start):
    seasonal_store("store", "2018", "2020-02")
    flags = "persistence --data store --test 2020-01 --lead-hours 6 --out"
    first = start("evaluate.py", flags, "first", hook=WHILE_BUILDING.format(3))
    second = start("evaluate.py", flags, "second", hook=WHILE_BUILDING.format(0))
    finish(first)
    run(evaluate, flags, "cached")
    shutil.copytree("store", "copy")
    run(evaluate, flags, "alone --data copy")
    assert csv_scores("first") == csv_scores("cached") == csv_scores("alone")
    finish(second)
    assert csv_scores("second") == csv_scores("alone") and not hidden()


def test_a_killed_writers_files_are_cleared_away_and_the_users_are_not(start):
    seasonal_store("store", "2018", "2020-02")
    flags = "persistence --data store --test 2020-01 --lead-hours 6"
    killed = start("evaluate.py", flags, hook=WHILE_BUILDING.format(3))
    killed.kill(), killed.wait()
    Path("datasets/climatology/mine.bin").touch()
    assert hidden()
    run(evaluate, flags)
    assert not hidden() and [file.name for file in Path("datasets/climatology").glob("*.bin")] == ["mine.bin"]


def test_two_writers_of_one_file_each_publish_their_own():
    with files.atomic(path := Path("file")) as first:
        first.write_text("first")
        with files.atomic(path) as second:
            second.write_text("second")
            assert first.read_text() == "first"
        assert path.read_text() == "second"
    assert path.read_text() == "first" and not hidden()


@pytest.mark.parametrize("out", ["--out f.nc", ""])
def test_two_forecasts_to_one_name(out, trained, base_run, store, monkeypatch):
    write, file = forecast.write, out[6:] or "forecasts/2001-01-30T18.nc"

    def then_another(frames):
        yield from frames
        monkeypatch.setattr(forecast, "write", write)
        run(forecast, base_run, store.path, "--lead-hours 12", out)
        assert xr.load_dataset(file).model == "base"

    monkeypatch.setattr(forecast, "write", lambda frames, *rest: write(then_another(frames), *rest))
    if out:
        run(forecast, trained, store.path, "--lead-hours 6", out)
    else:  # the default name is never overwritten
        with pytest.raises(UserError, match="just written"):
            run(forecast, trained, store.path, "--lead-hours 6")
    folder, hours = (trained, 6) if out else (base_run, 12)
    xr.testing.assert_equal(xr.load_dataset(file), forecast.forecast(folder, store.path, lead_hours=hours))


def test_two_sets_of_scores_in_one_folder_are_both_kept_whole(store, start):
    flags = "persistence --data", store.path, "--lead-hours"
    first = start("evaluate.py", *flags, "6", hook=AFTER_WRITING)
    second = start("evaluate.py", *flags, "12")
    finish(first), finish(second)
    for folder, leads in zip([*Path("scores/earlier").iterdir(), "scores"], [{6}, {6, 12}], strict=True):
        assert {int(key[4]) for key in csv_scores(folder)} == leads
        assert set(xr.load_dataset(Path(folder, "scores.nc")).lead_hours.values) == leads


def test_pictures_stay_with_the_scores_that_they_show(store, start):
    flags = "persistence --data", store.path, "--lead-hours"
    run(evaluate, *flags, "6")
    hook = "import workflow.drawing as d; p = d.panels; d.panels = lambda *a, **k: pause() or p(*a, **k)"
    drawing = start("plot.py", "scores --vars msl", hook=hook)
    scoring = start("evaluate.py", *flags, "12")
    finish(drawing), finish(scoring)
    assert not Path("scores/plots").exists() and list(Path("scores/earlier").glob("*/plots/rmse.png"))


def test_an_interrupted_picture_leaves_the_earlier_one(base_run, monkeypatch):
    def interrupted(_, path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    run(plot, base_run, "--out pictures")
    before = Path("pictures/training.png").read_bytes()
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(plot, base_run, "--out pictures")
    assert Path("pictures/training.png").read_bytes() == before and not hidden()


def test_runs_that_start_in_one_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert [runs.new_folder() for _ in range(2)] == ["runs/now", "runs/now-1"]


# ---- A live run saves


def saved_anew(path, steps=1):
    net = model.load(path)
    for weight in net.parameters():
        weight.data = -weight.data
    net.record.step += steps
    model.save(net, Path(path, "model.pt"))


def test_a_large_model_placed_from_its_file_has_its_own_weights_even_after_another_save(store):
    flags = "--dim 1024 --depths 0 0 1 --optimizer adamw --steps 1 --batch-size 1 --accum 1 --out run --data"
    run(train, flags, store.path)
    plain, early, late = (model.load("run") for _ in range(3))
    plain.place(torch.device("cpu"), "bfloat16")
    for net in early, late:
        net.place(torch.device("cpu"), "bfloat16", from_file=True)
        torch.testing.assert_close(net.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert sum(weight.nbytes for weight in net.parameters()) < 2.01 * net.size()
        saved_anew("run")


def test_a_save_while_a_checkpoint_is_opened_gives_one_of_the_two(trained, monkeypatch):
    shutil.copytree(trained, "run"), shutil.copytree(trained, "next"), saved_anew("next")
    shutil.copytree("next", "expected")
    mapped = torch.UntypedStorage.from_file

    def late(*arguments):  # torch has read the record, and now maps the weights
        if Path("next/model.pt").exists():
            os.replace("next/model.pt", "run/model.pt")
        return mapped(*arguments)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", late)
    net, expected = model.load("run"), model.load("expected")
    assert net.record == expected.record
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_teacher_that_saves_during_distillation_is_not_read_again(trained, monkeypatch, capsys):
    def errors():
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("  teacher")][:4]

    shutil.copytree(trained, "teacher")
    flags = CPU, "--teacher teacher --student-blocks 2 --steps 2 --made-frames 12 --out"
    run(distill, *flags, "alone")
    expected, build = errors(), distill.new_student
    monkeypatch.setattr(distill, "new_student", lambda *arguments: (build(*arguments), saved_anew("teacher"))[0])
    run(distill, *flags, "raced")
    assert same_weights("raced", "alone") and errors() == expected != []


def test_a_student_does_not_resume_with_other_weights_under_its_teachers_record(trained):
    shutil.copytree(trained, "teacher")
    run(distill, CPU, "--teacher teacher --student-blocks 1 --steps 1 --out student")
    saved_anew("teacher", steps=0)  # as when another model is imported to that folder
    with pytest.raises(UserError, match="has changed since"):
        run(distill, "--resume --out student")


def test_a_live_run_does_not_block_its_scores_or_forecasts(store):
    run(train, TINY, "--steps 1 --out run --data", store.path)
    with files.locked(Path("run")):
        run(evaluate, "run --lead-hours 6 --out run")
        run(forecast, "run", store.path, "--lead-hours 6 --out run/f.nc")
    assert {"scores.nc", "f.nc"} < set(os.listdir("run")) and not hidden()


# ---- An input is replaced


def test_a_store_that_is_made_anew_is_not_read_with_the_old_index():
    store = convert(weather())
    before = everything(store)
    shutil.rmtree("store")
    convert(weather(seed=1))
    assert np.array_equal(everything(store), before)


@pytest.mark.parametrize("name", ["latest.nc", "latest.grib"])
def test_an_analysis_that_is_replaced_while_it_is_read_is_refused(name, trained):
    for dataset, path in (weather(), name), (weather(start="2001-01-02"), "next"):
        dataset.to_netcdf(path) if name.endswith(".nc") else Path(path).write_bytes(as_grib(dataset))
    with open_inputs([name]) as found:
        os.replace("next", name)
        with pytest.raises(UserError, match="changed while it was being read"):
            from_files(model.load(trained), found, None)


def test_a_forecast_that_is_replaced_while_it_is_scored_keeps_its_scores(trained, base_run, store, monkeypatch):
    for folder, name in (trained, "f.nc"), (base_run, "next.nc"):
        run(forecast, folder, store.path, "--start 2001-01-28T12 --lead-hours 12 --out", name)
    run(evaluate, "f.nc --out alone --data", store.path)
    score = evaluate.run_forecasts
    monkeypatch.setattr(evaluate, "run_forecasts", lambda *args: os.replace("next.nc", "f.nc") or score(*args))
    run(evaluate, "f.nc --out raced --data", store.path)
    assert csv_scores("raced") == csv_scores("alone") and ("f", MSL, "", "global", "12", "rmse") in csv_scores("raced")

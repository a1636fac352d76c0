"""The frames that a teacher generates for its student."""

import itertools
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import distill
import evaluate
import forecast
import model
import train
from support.errors import UserError
from support.record import read_record
from tests.helpers import CPU, convert, everything, log, run, same_weights, weather, without_probe

STUDENT = f"{CPU} --student-blocks 2 --steps 4"


def made_for(monkeypatch, *flags):
    """The trajectories that distill.py hands to the loop, which does not run."""

    def fit(*args):
        raise KeyboardInterrupt(args[-1])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:
        patch.setattr(train, "fit", fit)
        run(distill, STUDENT, *flags)
    return stop.value.args[0]


@torch.no_grad()
def test_trajectories_are_the_teachers_forecasts_and_no_sample_joins_two(wet, monkeypatch, capsys):
    made = made_for(monkeypatch, "--made-frames 30 --out student --teacher", wet / "run")
    assert re.search(r"generates 36 frames: about \d\d:\d\d, and 0.3 MB", capsys.readouterr().out)
    teacher = model.load(wet / "run")
    frames, times = made.read(made.trajectories), made.times[made.trajectories]
    assert teacher.record.periods.train.holds(times[:, :4]).all()
    expected = torch.cat(list(model.forecast_members(teacher, frames[:, :4], times[:, 3], 12, 1, 0)), 1)
    torch.testing.assert_close(
        frames[:, 4:] / teacher.scale, expected / teacher.scale, rtol=0, atol=0.01, equal_nan=True
    )
    rows = made.samples(teacher.record.periods.train, 4, 2)
    rows, real = rows[rows < 48], rows[rows >= 48] - 48
    assert len(rows) == 3 * 11 and ((rows - 3) // 16 == (rows + 2) // 16).all()
    assert np.array_equal(real, made.real.samples(teacher.record.periods.train, 4, 2))
    torch.testing.assert_close(made.read(real + 48), made.real.read(real), rtol=0, atol=0, equal_nan=True)


def test_a_short_store_gets_generated_frames_by_itself_and_they_leave_with_the_run(trained, capsys):
    convert(weather(10))
    run(distill, "--student-blocks 2 --data store --out short --teacher", trained)
    run(distill, "--student-blocks 2 --out long --teacher", trained)
    run(distill, "--student-blocks 2 --data store --made-frames 0 --out off --teacher", trained)
    counts = [read_record(name).settings["made_frames"] for name in ("short", "long", "off")]
    assert (
        counts == [np.ceil(len(log("short")) * 2 / 4), 0, 0] and capsys.readouterr().out.count("teacher generates") == 1
    )
    run(distill, "--resume --out short")
    assert "teacher generates" not in capsys.readouterr().out and not Path("short/made-frames").exists()


def test_the_default_count_stays_within_its_disk(trained, monkeypatch):
    convert(weather(8))
    monkeypatch.setattr(distill, "MOST_BYTES", 80 * 2 * 4 * 17 * 32)
    assert made_for(monkeypatch, "--steps 9999 --data store --teacher", trained).trajectories.size == 80


def test_generated_frames_never_pass_for_analyses(trained, monkeypatch):
    path = made_for(monkeypatch, "--made-frames 12 --out student --teacher", trained).path
    for script, flags in (evaluate, "--data"), (forecast, ""), (train, "--data"):
        with pytest.raises(UserError, match="frames that a teacher generated"):
            run(script, *([] if script is train else [trained]), flags, path)


def test_making_resumes_to_the_same_bits(trained, monkeypatch, capsys):
    flags = STUDENT, "--made-frames 60 --teacher", trained
    run(distill, *flags, "--out whole")
    append, calls = distill.append, itertools.count()

    def stop_in_the_third(path, *args):
        if next(calls) == 2:
            with (path / "frames.bin").open("ab") as file:
                file.write(b"half a frame")
            raise KeyboardInterrupt
        append(path, *args)

    monkeypatch.setattr(distill, "append", stop_in_the_third)
    with pytest.raises(KeyboardInterrupt):
        run(distill, *flags, "--out broken")
    with pytest.raises(UserError, match="continue it with --resume"):
        run(distill, *flags, "--seed 1 --out broken")
    run(distill, CPU, "--resume --out broken")
    assert "generates 36 more frames" in capsys.readouterr().out and same_weights("whole", "broken")


@pytest.mark.parametrize("factor", [torch.nan, 3])
def test_a_trajectory_that_blows_up_is_dropped(factor, trained, monkeypatch, capsys):
    forward = model.Forecaster.forward
    trained = without_probe(trained)

    def unstable_at_times(self, time, *rest):  # a pass is 18 h, so only a third of the starts meet it
        return forward(self, time, *rest) * (factor if time[0] % 18 == 0 else 1)

    monkeypatch.setattr(model.Forecaster, "forward", unstable_at_times)
    made = made_for(monkeypatch, "--made-frames 96 --teacher", trained)
    assert (
        made.trajectories.shape == (8, 16) and (made.times[3:128:16] % 18 != 0).all() and everything(made).max() < 2e5
    )
    assert "blew up, and were replaced" in capsys.readouterr().out
    monkeypatch.setattr(model.Forecaster, "forward", lambda *args: forward(*args) * factor)
    with pytest.raises(UserError, match="blew up within 72 h from 10 starts in a row"):
        run(distill, STUDENT, "--made-frames 12 --teacher", trained)


def test_frames_that_cannot_fit_are_refused_before_any_is_made(trained, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    with pytest.raises(UserError, match=r"needs 7\.0 MB.*1\.0 MB free.*--made-frames under 17\d"):
        run(distill, STUDENT, "--made-frames 1200 --out student --teacher", trained)
    assert not Path("student").exists()

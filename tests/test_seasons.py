"""Which frames a student learns from: its teacher's seasons, and always the real ones."""

import re

import numpy as np
import pytest
import xarray as xr

import distill
import evaluate
import forecast
import train
from support.errors import UserError
from support.grids import Grid
from support.record import read_record
from tests.helpers import CPU, MSL, TINY, convert, run, weather, write_files
from workflow import conversion

STUDENT, COARSE = f"{CPU} --student-blocks 2 --steps 2", Grid.regular(16, 9)


def spells(*starts, days=4):
    return [weather(4 * days, start, grid=COARSE)[[MSL]] for start in starts]


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    """A folder with a `store` of over a year, and a `teacher` that trained on 2001."""
    folder = tmp_path_factory.mktemp("year")
    run(conversion, write_files(spells("2001-01-01", days=600), folder / "files"), "--out", folder / "store")
    flags = "--steps 2 --train 2001 --val 2002-01 --data", folder / "store"
    run(train, TINY, CPU, *flags, "--out", folder / "teacher")
    return folder


@pytest.mark.parametrize("flags", ["--student-blocks 2 --teacher", "--frames 2 --init-from"])
def test_one_season_is_refused_and_the_days_that_it_names_are_enough(flags, year):
    command = distill if "teacher" in flags else train, CPU, flags, year / "teacher", "--steps 2 --out run --data"
    convert(spells("2003-01-05", days=16))
    with pytest.raises(UserError, match=r"lacks seasons.*\n.*--any-season") as refusal:
        run(*command, "store")
    days = re.findall(r"\d+ [A-Z]\w+", str(refusal.value).partition("around")[2])
    assert len(days) == 3
    starts = [np.datetime64(xr.date_range(f"{day} 2003", periods=1)[0]) - np.timedelta64(2, "D") for day in days]
    convert(spells("2003-01-05", days=16) + spells(*starts), name="more")
    run(*command, "more")
    assert not read_record("run").lost_seasons


def test_a_student_of_one_season_does_not_pass_for_another(year, capsys):
    convert(spells("2003-01-05", days=16))
    run(distill, STUDENT, "--any-season --data store --out student --teacher", year / "teacher")
    assert "NOTE: the student learnt only from days in January" in capsys.readouterr().out
    run(train, CPU, "--init-from student --steps 1 --out child")
    for name in "student", "child":
        with pytest.raises(UserError, match=r"only from days in January.*worse in July.*--any-season"):
            run(forecast, name, year / "store", "--start 2002-07-10 --lead-hours 6")
    with pytest.raises(UserError, match="worse in July"):
        forecast.forecast("student", year / "store", "2002-07-10", 6)
    run(forecast, "student", year / "store", "--start 2002-07-10 --lead-hours 6 --any-season")
    assert "worse in July" in capsys.readouterr().out
    run(forecast, "student", year / "store", "--start 2002-02-01 --lead-hours 6")
    assert "worse" not in capsys.readouterr().out
    run(evaluate, "student --test 2002-07-10:2002-07-11 --lead-hours 6 --out scores --data", year / "store")
    assert "worse in July" in xr.load_dataset("scores/scores.nc").caveat.sel(model="student").item()


@pytest.mark.parametrize("first", ["2000-12-01", "2001-02-14"])
def test_a_fortnight_serves_a_teacher_of_one_winter(first):
    convert(spells("2000-12-01", days=90), name="winter"), convert(spells(first, days=14))
    run(train, TINY, CPU, "--steps 2 --train 2000-12:2001-02 --data winter --out teacher")
    run(distill, STUDENT, "--teacher teacher --data store --out student")
    assert read_record("student").finished and not read_record("student").lost_seasons


@pytest.mark.parametrize(
    ("years", "epochs", "is_short"), [(10, 12, False), (1, 12, False), (1, 99, True), (0.2, 12, True)]
)
def test_which_stores_are_short(years, epochs, is_short, monkeypatch):
    convert(weather(int(1461 * years), grid=Grid.regular(8, 5))[[MSL]])
    run(train, TINY, CPU, "--steps 1 --data store --out teacher")
    seen = []
    monkeypatch.setattr(distill, "teach", lambda *args: seen.append(args[-1].made_frames > 0) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(distill, CPU, f"--student-blocks 2 --epochs {epochs} --teacher teacher")
    assert seen == [is_short]


def test_a_student_with_generated_frames_sees_every_real_sample(trained, monkeypatch):
    store, seen, loss = convert(weather(16)), [], train.rollout_loss

    def watched(net, objective, frames, *rest):
        seen.extend(frames[:, :5] if net.training else [])
        return loss(net, objective, frames, *rest)

    monkeypatch.setattr(train, "rollout_loss", watched)
    flags = "--made-frames 48 --train 2001-01 --epochs 9 --rollout 1:2 --data store --teacher"
    run(distill, CPU, "--student-blocks 2", flags, trained)
    real = [store.read(row + np.arange(5)) for row in range(10)]
    counts = np.array([[sample.equal(one) for one in real] for sample in seen])
    assert counts.any(0).all() and distill.Settings.real_share - 0.05 < counts.any(1).mean() < 0.7

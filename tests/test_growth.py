"""Costs that must not grow faster than the job. Memory is a process's peak; work is counted, not timed."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import data
import evaluate
import forecast
import train
from support import hardware
from support.errors import UserError
from support.grids import Grid
from support.periods import hours
from support.variables import Channel
from tests.helpers import CPU, TINY, run, seasonal_store, spawn

PEAK = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
on_linux = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's peak memory")


def peak(script, *words):
    process = spawn(script, *words, prelude=PEAK)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", output)[1])


def noise(frames, channels, grid):
    data.create_store(Path("store"), grid, [Channel(f"x{i}", None, "1") for i in range(channels)], {})
    values = np.random.default_rng(0).standard_normal((frames, channels, *grid.shape), np.float32)
    data.append(Path("store"), [(hours("2001") + 6 * np.arange(frames), values)])


@on_linux
def test_more_starts_take_no_more_memory():
    """A peak varies by a few of the result's arrays, so the maps are small and few. A leak grows with the starts."""
    noise(2000, 10, Grid.regular(60, 31))
    flags = "persistence --data store --train 2001-01-01:2001-01-08 --lead-hours 24 --test"
    few, many = (peak("evaluate.py", flags, f"2001-01-09:{end}") for end in ("2001-01-12", "2002-05-12"))
    assert many < few + 40e6


@on_linux
def test_more_starts_take_no_more_memory_for_probabilities():
    noise(400, 2, Grid.regular(60, 31))
    run(train, TINY, CPU, "--ensemble 2 --steps 1 --train 2001-01-01:2001-01-08 --data store --out run")
    flags = "run --members 4 --event x0>1 x1<0 --lead-hours 6 --test"
    few, many = (peak("evaluate.py", flags, f"2001-01-09:{end}") for end in ("2001-01-12", "2001-04-09"))
    assert many < few + 15e6  # one map of each rank and bin for each start would take 80 MB


def test_test_dates_leave_at_most_one_climatology():
    seasonal_store("store", "2021", "2025")
    for test in "2024-03-01T00", "2024-03-02T00", "2024", "2024-02:2024-12", "2024-03-03T00":
        run(evaluate, "persistence --data store --lead-hours 6 --test", test)
        assert xr.load_dataset("scores/scores.nc").climatology == "seasonal"
    assert len(list(Path("datasets/climatology").iterdir())) == 1


def test_places_are_interpolated_together(trained, store, monkeypatch):
    isel, calls = xr.Variable.isel, []
    monkeypatch.setattr(xr.Variable, "isel", lambda *a, **k: calls.append(1) or isel(*a, **k))

    def selections(count):
        calls.clear()
        run(forecast, trained, store.path, "--lead-hours 12 --out f.csv --at", *(f"p{i}={i},0" for i in range(count)))
        return len(calls)

    assert selections(20) == selections(2)


@on_linux
@pytest.mark.parametrize("script", [forecast, evaluate])
def test_the_guard_on_members_counts_what_they_take(script, monkeypatch):
    noise(40, 16, Grid.regular(120, 61))
    run(train, TINY, CPU, "--ensemble 2 --steps 1 --data store --out run")
    flags = "run", "store --out f.nc" if script is forecast else "--test 2001-01-10T00", "--lead-hours 18 --members"
    taken = peak(f"{script.__name__}.py", *flags, "48") - peak(f"{script.__name__}.py", *flags, "1")
    monkeypatch.setattr(hardware, "memory", lambda _: taken)
    with pytest.raises(UserError, match="48 members need"):
        run(script, *flags, "48")
    monkeypatch.setattr(hardware, "memory", lambda _: 2.5 * taken)
    run(script, *flags, "48")


def test_a_member_is_the_same_in_any_group(ensemble, store):
    few, many = (forecast.forecast(ensemble, store.path, lead_hours=18, members=count) for count in (9, 17))
    xr.testing.assert_allclose(few, many.isel(number=slice(9)), rtol=1e-6)
    assert len({member.tobytes() for member in many["2m_temperature"].values[0, -1]}) == 17

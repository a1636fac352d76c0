"""The climatology: a baseline, and what anomalies are measured from. It follows from the store and the test period."""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data import Store
from support.errors import UserError, size_text
from support.files import atomic
from support.periods import STEP, Period, dates

CLIMATOLOGIES = Path("datasets/climatology")
STANDARD = Period.parse("1990:2019")  # WeatherBench's
APART = np.abs(np.arange(366)[:, None] - np.arange(366))
WINDOW = (30.0 - np.minimum(APART, 366 - APART)).clip(0)  # over days of the year: a triangle that is 0 at 30, and wraps


def slots(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each time's frame of the day and day of the year, from 0."""
    return times % 24 // STEP, (dates(times) - dates(times).astype("datetime64[Y]")).astype(int) // 24


def covers_seasons(times: np.ndarray, test: Period) -> bool:
    """Whether these times fill the window round each day of the test period, as most of one year's would."""
    frames = np.bincount(slots(times)[1], minlength=366).clip(max=24 // STEP)
    filled = WINDOW @ frames / (WINDOW.sum(1) * 24 / STEP)
    return bool((filled[slots(np.arange(test.first, test.last + 1, STEP))[1]] > 0.7).all())


def climatology_rows(store: Store, test: Period, lead_hours: int, given: Period | None) -> np.ndarray:
    """1990-2019, or else the dates before the test period, or else all: the first that covers its seasons.

    If none does, the dates before it, or else after. The test period and ten days of its truth never count.
    """
    times = store.times
    free = ~Period(test.first, test.last + max(240, lead_hours)).holds(times)
    if given:
        return np.flatnonzero(free & given.holds(times))
    before = times < test.first
    for chosen in free & STANDARD.holds(times), before, free:
        if covers_seasons(times[chosen], test):
            return np.flatnonzero(chosen)
    return np.flatnonzero(before if before.any() else free)


class Climatology:
    """The mean of some frames by hour and day of the year, smoothed over 61 days and cached on disk.

    If they do not cover the test period's seasons, it is their plain mean.
    """

    def __init__(self, store: Store, rows: np.ndarray, test: Period) -> None:
        self.seasonal = covers_seasons(store.times[rows], test)
        self.kind, self.period = "seasonal" if self.seasonal else "plain mean", Period.spanning(store.times[rows])
        print(f"climatology: {self.kind}, of {self.period}" + ("" if self.seasonal else ", which lacks these seasons"))
        if self.seasonal:
            self.maps = self.cached(store, rows)
            return
        total = torch.zeros(store.frames.shape[1:], dtype=torch.float64)
        for row in rows[:, None]:
            total += store.read(row)[0]
        self.maps = (total / len(rows)).float().numpy()

    def cached(self, store: Store, rows: np.ndarray) -> np.ndarray:
        """The file is named after the frames and when they were last written, and replaces those of earlier writes."""
        name = hashlib.sha256(bytes(store.path.resolve()) + store.times[rows].tobytes()).hexdigest()[:16]
        file = CLIMATOLOGIES / f"{name}-{(store.path / 'frames.bin').stat().st_ctime_ns}.bin"
        shape = len(store.channels), 24 // STEP, 366, *store.grid.shape
        if not file.exists() or file.stat().st_size != 4 * math.prod(shape):
            for stale in CLIMATOLOGIES.glob(f"{name}-*.bin"):
                stale.unlink()
            print(f"climatology: writing {size_text(4 * math.prod(shape))} to {file}, once")
            with atomic(file) as partial, partial.open("wb") as stream:
                for channel, hour in tqdm(list(np.ndindex(shape[:2])), "climatology", disable=None):
                    stream.write(self.smoothed(store, rows, channel, hour).astype("<f4").data)
        return np.memmap(file, "<f4", "r", shape=shape)

    def smoothed(self, store: Store, rows: np.ndarray, channel: int, hour: int) -> np.ndarray:
        hours, days = slots(store.times[rows])
        rows, days = rows[hours == hour], days[hours == hour]
        sums = np.zeros((366, store.frames[0, 0].size))
        for row, day in zip(rows, days, strict=True):
            packed, record = store.frames[row, channel].ravel(), store.index[row]
            store.verify(row, packed, channel)
            sums[day] += packed * record["scale"][channel] + record["offset"][channel]
        counts = np.bincount(days, minlength=366)
        window = np.where((WINDOW @ counts)[:, None] > 0, WINDOW, 1)  # a season with no data gets the mean of all
        return window @ sums / (window @ counts)[:, None]

    def at(self, times: np.ndarray) -> Tensor:
        if not self.seasonal:
            return torch.from_numpy(self.maps).expand(len(times), -1, -1, -1)
        return torch.from_numpy(np.stack([self.maps[:, hour, day] for hour, day in zip(*slots(times), strict=True)]))

    def attributes(self) -> dict[str, str]:
        return dict(climatology=self.kind, climatology_period=str(self.period))


def climatology_for(store: Store, test: Period, lead_hours: int, given: Period | None) -> Climatology | None:
    """The climatology of the `given` period, or the usual one; none, if the store has under a week to make it from."""
    rows = climatology_rows(store, test, lead_hours, given)
    if given and not len(rows):
        raise UserError(
            f"{store.path} has nothing of {given} outside the test period for a climatology; change --train"
        )
    if not given and len(rows) < 7 * 24 // STEP:
        print("climatology: none, as the store has under a week outside the test period; ACC and activity are left out")
        return None
    return Climatology(store, rows, test)

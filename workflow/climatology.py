"""The climatology: a baseline, and what anomalies are measured from. It follows from the store and the test period."""

import hashlib
import math
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data import Store
from support.errors import UserError, size_text
from support.files import atomic, in_turn, sweep
from support.periods import STEP, Period, dates

CLIMATOLOGIES = Path("datasets/climatology")
UNSAFE = "[0-9a-f]" * 16 + "-*.bin"  # 0.2.0's, which two writers could spoil
STANDARD = Period.parse("1990:2019")  # WeatherBench's
APART = np.abs(np.arange(366)[:, None] - np.arange(366))
WINDOW = (30.0 - np.minimum(APART, 366 - APART)).clip(0)  # over days of the year: a triangle that is 0 at 30, and wraps


def slots(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each time's frame of the day and day of the year, from 0."""
    return times % 24 // STEP, (dates(times) - dates(times).astype("datetime64[Y]")).astype(int) // 24


def days_of(store: Store, period: Period) -> np.ndarray:
    return np.unique(slots(store.times[store.rows(period)])[1])


def covers(times: np.ndarray, days: np.ndarray, years: int) -> bool:
    """Whether these times fill the window round each of some days of the year, as most of so many years' would."""
    frames = np.bincount(slots(times)[1], minlength=366).clip(max=years * 24 // STEP)
    return bool((WINDOW[days] @ frames > (years - 0.3) * WINDOW[0].sum() * 24 / STEP).all())


def climatology_rows(store: Store, truth: Period, given: Period | None) -> np.ndarray:
    """1990-2019, or else the dates before the truth, or else all others: the first to hold its seasons twice, or once.

    If none does, the dates before it, or else after.
    """
    times, days = store.times, days_of(store, truth)
    free, before = ~truth.holds(times), times < truth.first
    if given:
        return np.flatnonzero(free & given.holds(times))
    for years in 2, 1:
        for chosen in free & STANDARD.holds(times), before, free:
            if covers(times[chosen], days, years):
                return np.flatnonzero(chosen)
    return np.flatnonzero(before if before.any() else free)


class Climatology:
    """The mean of some frames by hour and day of the year, smoothed over 61 days and read from the disk.

    If they do not cover the truth's seasons, it is their plain mean. Anomalies from that hold the season, and those
    from a single year hold that year's weather. A forecast shares either with the truth, and the ACC would count it.
    """

    def __init__(self, store: Store, rows: np.ndarray, truth: Period, given: Period | None) -> None:
        self.store, self.rows, self.days = store, rows, days_of(store, truth)
        self.seasonal = covers(store.times[rows], self.days, years=1)
        self.gives_anomalies = bool(given) or covers(store.times[rows], self.days, years=2)
        self.kind, self.period = "seasonal" if self.seasonal else "plain mean", Period.spanning(store.times[rows])
        print(f"climatology: {self.kind}, of {self.period}" + ("" if self.seasonal else ", which lacks these seasons"))
        if not self.gives_anomalies:
            print("ACC and activity are left out, as they need two other years of these seasons")
        if not self.seasonal:
            total = torch.zeros(store.frames.shape[1:], dtype=torch.float64)
            for row in rows[:, None]:
                total += store.read(row)[0]
            self.mean = (total / len(rows)).float()
            return
        if np.array_equal(rows, store.rows(given or STANDARD)) or len(self.days) > 366 / 2:
            self.days = np.arange(366)
            self.file = self.cached()
        else:  # no other test period has these rows, so make only its own days, and keep nothing
            CLIMATOLOGIES.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=CLIMATOLOGIES)  # noqa: SIM115
            self.write(self.file)
        weakref.finalize(self, self.file.close)

    def cached(self) -> IO[bytes]:
        """A store has one file, named after its frames. One that is open can still be read after it is replaced."""
        store, size = self.store, 4 * 366 * 24 // STEP * self.store.frames[0].size
        name = hashlib.sha256(bytes(store.path.resolve())).hexdigest()[:16]
        made = (store.path / "static.npy").stat().st_ctime_ns  # extending a store leaves its frames as they are
        file = CLIMATOLOGIES / f"{name}-{made}-{store.fingerprint(self.rows)}.maps"
        sweep(CLIMATOLOGIES)
        with suppress(FileNotFoundError):
            if file.stat().st_size == size:
                return file.open("rb")
        with in_turn(CLIMATOLOGIES):
            if not file.exists() or file.stat().st_size != size:  # unless the process that we waited for wrote it
                for stale in *CLIMATOLOGIES.glob(f"{name}-*.maps"), *CLIMATOLOGIES.glob(UNSAFE):
                    stale.unlink()
                print(f"climatology: writing {size_text(size)} to {file}, once")
                with atomic(file) as partial, partial.open("wb") as stream:
                    self.write(stream)
            return file.open("rb")

    def write(self, stream: IO[bytes]) -> None:
        """As float32 (day, frame of the day, C, H, W)."""
        hours, days = slots(self.store.times[self.rows])
        shape, near = (len(self.days), 24 // STEP, len(self.store.channels)), WINDOW[self.days].any(0)[days]
        for hour, channel in tqdm(list(np.ndindex(shape[1:])), "climatology", disable=None):
            own = near & (hours == hour)
            for day, values in enumerate(self.smoothed(self.rows[own], days[own], channel).astype("<f4")):
                stream.seek(int(np.ravel_multi_index((day, hour, channel), shape)) * values.nbytes)
                stream.write(values.data)
        stream.flush()

    def smoothed(self, rows: np.ndarray, days: np.ndarray, channel: int) -> np.ndarray:
        """One channel's (day, points). A day with no data near it is NaN, and is not among those that are scored."""
        held, which, counts = np.unique(days, return_inverse=True, return_counts=True)
        sums = np.zeros((len(held), math.prod(self.store.grid.shape)))
        for row, day in zip(rows, which, strict=True):
            sums[day] += self.store.read_map(row, channel)
        window = WINDOW[np.ix_(self.days, held)]
        with np.errstate(invalid="ignore"):
            return window / (window @ counts)[:, None] @ sums

    def at(self, times: np.ndarray) -> Tensor:
        if not self.seasonal:
            return self.mean.expand(len(times), -1, -1, -1)
        frames, (hours, days) = np.empty((len(times), *self.store.frames.shape[1:]), "<f4"), slots(times)
        for frame, slot in zip(frames, np.searchsorted(self.days, days) * 24 // STEP + hours, strict=True):
            os.preadv(self.file.fileno(), [frame.data], slot * frame.nbytes)  # mapped, a year would stay in memory
        return torch.from_numpy(frames)

    def attributes(self) -> dict[str, str]:
        return dict(climatology=self.kind, climatology_period=str(self.period))


def climatology_for(store: Store, test: Period, lead_hours: int, given: Period | None) -> Climatology | None:
    """The climatology of the `given` period, or the usual one; none, if the store has under a week to make it from."""
    truth = Period(test.first, test.last + max(240, lead_hours))  # with ten days, so that it is the same at any lead
    rows = climatology_rows(store, truth, given)
    if given and not len(rows):
        raise UserError(
            f"{store.path} has nothing of {given} outside the test period for a climatology; change --train"
        )
    if not given and len(rows) < 7 * 24 // STEP:
        print("climatology: none, as the store has under a week outside the test period; ACC and activity are left out")
        return None
    return Climatology(store, rows, truth, given)

"""Times, which are whole hours since 1970, and periods of them."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from support.errors import UserError, listed

STEP = 6  # hours between frames


def hours(time: Any) -> np.ndarray:
    return np.asarray(time, "datetime64[h]").astype(np.int64)


def dates(time: Any) -> np.ndarray:
    return np.asarray(time, np.int64).astype("datetime64[h]")


def day_of_year(times: np.ndarray) -> np.ndarray:
    """From 0."""
    return (dates(times) - dates(times).astype("datetime64[Y]")).astype(int) // 24


def days_apart(days: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Between each of some days of the year and each of some others, by the shorter way round the year."""
    apart = np.abs(days[:, None] - others)
    return np.minimum(apart, 366 - apart)


def day_names(days: Iterable[int], pattern: str = "{0.day} {0:%B}") -> str:
    """Some days of the year as text, such as 15 April."""
    return ", ".join(dict.fromkeys(pattern.format(dates(hours("2000") + 24 * day).item()) for day in days))


def lead_steps(lead_hours: int) -> int:
    if lead_hours <= 0 or lead_hours % STEP:
        raise UserError(f"the lead must be a positive multiple of {STEP} hours")
    return lead_hours // STEP


class Period(NamedTuple):
    first: int
    last: int  # included

    @staticmethod
    def parse(text: str) -> "Period":
        """A year, month, day or hour, or two of them around a colon. Both ends are included, whole."""
        ends = str(text).split(":")
        try:
            if len(ends) > 2 or not all(re.fullmatch(r"\d{4}(-\d\d(-\d\d(T\d\d)?)?)?", end) for end in ends):
                raise ValueError
            first, last = np.array(ends[0], "datetime64"), np.array(ends[-1], "datetime64")
        except ValueError:
            raise UserError(f"{text!r} is not a period; write 2020, 1979:2019 or 2025-12-01:2026-01-24") from None
        after = (last.astype(int) + 1).astype(last.dtype)  # the next year, month, day or hour
        if first >= after:
            raise UserError(f"the period {text} ends before it begins")
        return Period(int(hours(first)), int(hours(after)) - 1)

    @staticmethod
    def spanning(times: np.ndarray) -> "Period":
        return Period(int(times[0]), int(times[-1]))

    def __str__(self) -> str:
        return f"{dates(self.first)}:{dates(self.last)}" if self.first < self.last else str(dates(self.first))

    def holds(self, times: np.ndarray) -> np.ndarray:
        return (self.first <= times) & (times <= self.last)

    def overlaps(self, other: "Period | None") -> bool:
        return other is not None and self.first <= other.last and other.first <= self.last

    def part(self, times: np.ndarray) -> "Period | None":
        """The part of this period that some sorted times cover, if any."""
        return span(times[self.holds(times)])


def span(times: np.ndarray) -> Period | None:
    return Period.spanning(times) if len(times) else None


def within(times: np.ndarray, periods: Iterable[Period]) -> np.ndarray:
    """Which times lie in any of the periods."""
    return np.any([np.zeros(times.shape, bool), *(period.holds(times) for period in periods)], 0)


def longest_clear(times: np.ndarray, barred: Sequence[Period]) -> np.ndarray:
    """The longest stretch of some sorted times that no barred period touches or lies within."""
    times = times[~within(times, barred)]
    passed = np.searchsorted(sorted(period.first for period in barred), times)
    return times[passed == np.bincount(passed, minlength=1).argmax()]


def list_times(times: np.ndarray) -> str:
    """Sorted times as text, with consecutive frames joined into periods."""
    runs = np.split(times, np.flatnonzero(np.diff(times) > STEP) + 1)
    return listed([Period.spanning(run) for run in runs], most=20)


def spread(values: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the values, evenly spaced."""
    return values[np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)]


class Periods(NamedTuple):
    train: Period
    val: Period | None
    test: Period | None


def parse_start(start: object) -> int:
    """A forecast's start, from ISO 8601 text, a datetime or a numpy time. With no time zone, it is UTC."""
    try:
        time = datetime.fromisoformat(str(start))
        hour, rest = divmod(time.replace(tzinfo=time.tzinfo or UTC).timestamp(), 3600)
        if rest or hour % STEP:
            raise ValueError
    except ValueError:
        raise UserError(f"--start {start} is not a time at 00, 06, 12 or 18 UTC; write 2026-02-01T12") from None
    return int(hour)

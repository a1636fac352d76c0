"""What evaluate.py is asked: which models and forecast files, on which channels, starts and leads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data import Store
from formats.made import Made, is_made
from model import BACKBONES, Forecaster, load
from support.errors import UserError
from support.periods import STEP, Period, split, spread, within
from support.runs import run_name
from support.variables import BASELINES, Channel

HISTORY = max(backbone.history for backbone in BACKBONES.values())  # so that all models' scores cover the same starts
Entries = dict[str, Forecaster | Made]


@dataclass(frozen=True)
class Contest:
    store: Store
    channels: list[Channel]
    starts: np.ndarray  # rows of the store
    leads: list[int]  # in steps
    history: int  # the frames that each start has, itself included


def load_entries(paths: Sequence[str]) -> Entries:
    """Models by their folder's name, and forecasts by their stem; with their parent folders where names would clash."""
    names = [Path(path).resolve().stem if is_made(Path(path)) else run_name(path) for path in paths]
    shared = os.path.commonpath([Path(path).resolve().parent.parent for path in paths] or [Path()])
    entries: Entries = {}
    for name, path in zip(names, paths, strict=True):
        unique = name if [*names, *BASELINES].count(name) == 1 else os.path.relpath(Path(path).resolve(), shared)
        entries[unique] = Made(Path(path)) if is_made(Path(path)) else load(path)
    return entries


def trained_on(entry: Forecaster | Made) -> list[Period]:
    return entry.trained_on if isinstance(entry, Made) else entry.record.trained_on


def choose_period(entries: Entries, store: Store, asked: str | None, train: str | None) -> Period:
    """--test, or else the starts of a forecast file, or the first model's test period, or the store's."""
    if asked not in (None, "val"):
        return store.period(str(asked))
    made = [entry for entry in entries.values() if isinstance(entry, Made)]
    if made and not asked:
        return store.period(str(Period.spanning(made[0].starts)))
    known = [entry.record.periods for entry in entries.values() if isinstance(entry, Forecaster)]
    periods = known[0] if known else split(store.times, store.period(train) if train else None, validate=bool(asked))
    period = periods.val if asked else periods.test
    if not period or not (part := period.part(store.times)):
        raise UserError(
            f"{store.path} has no {'validation' if asked else 'test'} period for this; give dates with --test"
        )
    return part


def shared_channels(entries: Entries, store: Store) -> list[Channel]:
    channels = store.channels
    for name, entry in entries.items():
        if isinstance(entry, Made):
            channels = entry.channels_among(channels, store.grid)
            continue
        if not entry.grid.matches(store.grid):
            raise UserError(f"{name} is for the grid {entry.grid.describe()}, not {store.grid.describe()}")
        store.columns(entry.inputs)
        channels = [channel for channel in channels if channel in entry.channels]
    if not channels:
        raise UserError(
            f"these forecasts and {store.path} share no variable; score them one at a time, or change --data"
        )
    return channels


def arrange(entries: Entries, store: Store, test: Period, lead_hours: int | None, allow_seen: bool) -> Contest:
    """The starts are those at 00 and 12 UTC, or a forecast file's, that have all their history and unseen truth."""
    channels, seen = shared_channels(entries, store), []
    for name, entry in entries.items():
        for period in [] if allow_seen else trained_on(entry):
            if period.overlaps(test):
                raise UserError(
                    f"{name} was trained on {period}, which holds test dates; change --test, or add --allow-seen"
                )
            seen.append(period)
    made = [entry for entry in entries.values() if isinstance(entry, Made)]
    history = 1 if made and len(made) == len(entries) else HISTORY
    rows, seen_so_far = store.rows(test), np.cumsum(within(store.times, seen))
    if made:
        rows = rows[np.all([np.isin(store.times[rows], entry.starts) for entry in made], 0)]
        leads = [lead for lead in made[0].leads if all(lead in entry.leads for entry in made)]
        leads = [lead for lead in leads if not lead_hours or STEP * lead <= lead_hours]
        if not len(rows) or not leads:
            raise UserError(f"the forecasts share no start in {test}, or no lead; one model's files go in one folder")
        longest = leads[-1:] if lead_hours else leads[::-1]
    else:
        rows = rows[store.times[rows] % 12 == 0]
        longest = [lead_hours // STEP] if lead_hours else list(range(40, 0, -4))

    def usable(steps: int) -> np.ndarray:
        starts = store.unbroken(rows, history - 1, min(steps, len(store.times)))
        return starts[seen_so_far[starts + steps] == seen_so_far[starts]] if len(starts) else starts

    steps = next((n for n in longest if 2 * len(usable(n)) >= len(rows)), longest[-1])
    if not len(starts := usable(steps)):
        raise UserError(
            f"no {'start' if made else '00 or 12 UTC start'} in {test} has {STEP * (history - 1)} h of history and "
            f"{STEP * steps} h of truth that no model trained on; give another --test or a shorter --lead-hours"
        )
    left_out = f"; {len(rows) - len(starts)} more lack history or unseen truth" if len(starts) < len(rows) else ""
    print(f"test: {test}, {len(starts)} starts, to {STEP * steps} h{left_out}")
    leads = [lead for lead in leads if lead <= steps] if made else list(range(1, steps + 1))
    return Contest(store, channels, starts, leads, history)


def validation_contest(model: Forecaster, store: Store) -> Contest | None:
    """Up to 32 starts whose truth lies in the validation period, to 72 h or as far as that has room."""
    if not (period := model.record.periods.val):
        return None
    for leads in [1, 4, 12], [1, 4], [1]:
        if len(starts := store.find_samples(period, model.history, leads[-1], inside=False)):
            return Contest(store, store.channels, spread(starts, 32), leads, model.history)
    return None


def caveat(entry: Forecaster | Made, contest: Contest) -> str:
    """What a reader of these scores must know."""
    store, starts = contest.store, contest.starts
    truth = Period(store.times[starts[0] + 1], store.times[starts[-1] + contest.leads[-1]])
    notes = ["trained on these dates"] if any(truth.overlaps(period) for period in trained_on(entry)) else []
    if isinstance(entry, Forecaster):
        record = entry.record
        if not record.finished:
            notes.append(f"unfinished, at step {record.step:,} of {record.steps:,}")
        if record.fingerprint and not store.holds(record.periods.train, record.fingerprint):
            notes.append("trained on other data than this store holds")
    return "; ".join(notes)

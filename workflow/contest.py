"""What evaluate.py is asked: which models and forecast files, on which channels, starts, leads and regions."""

import math
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from data import Store
from formats.files import stem
from formats.made import Made, is_made
from model import BACKBONES, Forecaster, load
from support.errors import UserError, listed
from support.grids import REGIONS, Box, Grid, parse_region, weights_in
from support.periods import STEP, Period, split, spread, within
from support.variables import BASELINES, Channel, is_accumulated
from workflow.findings import Findings, settle_times
from workflow.runs import run_name

HISTORY = max(backbone.history for backbone in BACKBONES.values())  # so that all models' scores cover the same starts
Entries = dict[str, Forecaster | Made]


@dataclass(frozen=True)
class Contest:
    store: Store
    test: Period
    channels: list[Channel]
    starts: np.ndarray  # rows of the store
    leads: list[int]  # in steps
    history: int  # the frames that each start has, itself included
    regions: dict[str, Box] = field(default_factory=REGIONS.copy)
    seen: Sequence[Period] = ()  # a model trained on these, so they are no truth
    findings: dict[Made, Findings] = field(default_factory=lambda: defaultdict(Findings))

    def valid_times(self, rows: np.ndarray) -> np.ndarray:
        """For each of some starts, and each lead."""
        return self.store.times[rows, None] + STEP * np.array(self.leads)

    def has_truth(self, rows: np.ndarray) -> np.ndarray:
        times = self.valid_times(rows)
        return np.isin(times, self.store.times) & ~within(times, self.seen)

    def rows_to_read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Some starts' history, and then their truth at each lead. Where there is none, another row stands in."""
        yield np.add.outer(rows, np.arange(1 - self.history, 1))
        yield from np.searchsorted(self.store.times[:-1], self.valid_times(rows).T)


def load_entries(paths: Sequence[str]) -> Entries:
    """Models by their folder's name, and forecasts by their stem; with their parent folders where names would clash."""
    made = {path for path in paths if is_made(Path(path))}
    names = [stem(Path(path)) if path in made else run_name(path) for path in paths]
    shared = os.path.commonpath([Path(path).resolve().parent.parent for path in paths] or [Path()])
    entries: Entries = {}
    for name, path in zip(names, paths, strict=True):
        unique = name if [*names, *BASELINES].count(name) == 1 else os.path.relpath(Path(path).resolve(), shared)
        entries[unique] = Made(Path(path)) if path in made else load(path)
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
    """Those that the truth and all entries have. Any other that a file has is named, with the reason."""
    totals = [i for i, channel in enumerate(store.channels) if is_accumulated(channel.name, channel.units)]
    dry = [store.channels[i] for i in totals if not store.index["scale"][:, i].any()]
    why = dict.fromkeys(dry, f"{store.path} has only zeros")
    for name, entry in entries.items():
        if isinstance(entry, Made):
            own = entry.channels()
            why = {c: f"{store.path} lacks it" for c in own if c not in store.channels} | why
            for channel in [channel for channel in store.channels if channel not in own]:
                fault = entry.faults.get(channel.name)
                why.setdefault(channel, f"in {name} it {fault}" if fault else f"{name} lacks it")
            continue
        if not entry.grid.matches(store.grid):
            raise UserError(f"{name} is for the grid {entry.grid.describe()}, not {store.grid.describe()}")
        store.columns(entry.inputs)
        why = {channel: f"{name} lacks it" for channel in store.channels if channel not in entry.channels} | why
    name_left_out(why)
    if not (channels := [channel for channel in store.channels if channel not in why]):
        raise UserError(
            f"these forecasts and {store.path} share no variable; score them one at a time, or change --data"
        )
    return channels


def name_left_out(why: dict[Channel, str]) -> None:
    """A line for each reason, with each variable and its levels."""
    for reason in dict.fromkeys(why.values()):
        levels: dict[str, list[str]] = defaultdict(list)
        for channel in [channel for channel in why if why[channel] == reason]:
            levels[channel.name] += [f"{channel.level:g}"] if channel.level else []
        names = [f"{name} ({listed(own, 3)} hPa)" if own else name for name, own in levels.items()]
        print(f"not scored, as {reason}: {', '.join(names)}")


def regions_within(covered: np.ndarray, grid: Grid, asked: Box) -> dict[str, Box]:
    """The named regions that the forecasts cover, poles aside; and the box asked for, or else the one they hold."""
    missed = ~covered & (np.abs(grid.lat) < 89.99)[:, None]
    regions = {name: box for name, box in REGIONS.items() if not (grid.inside(box) & missed).any()}
    held: Box = ()
    if "global" not in regions:
        if min(covered.any(0).sum(), covered.any(1).sum()) < 2:
            raise UserError(f"these forecasts share too few points of the {grid} grid; score them one at a time")
        held = Grid.of(grid.lat[covered.any(1)], grid.lon[covered.any(0)], "what the forecasts share")[0].bounds()
    if asked and (weights_in(grid, asked) * missed).any():
        raise UserError(f"the forecasts hold only --region {' '.join(f'{x:g}' for x in held)}; choose that, or less")
    box = {"box": asked or held} if asked or held else {}
    return box | regions if held else regions | box  # the widest first


def covered_points(made: Made, store: Store) -> np.ndarray:
    names, covered = {channel.name for channel in store.channels}, np.zeros(store.grid.shape, bool)
    for grid in {x.grid.describe(): x.grid for x in made.fields if x.name in names}.values():
        if np.greater(grid.spacing, np.multiply(store.grid.spacing, 1.05)).any():
            raise UserError(f"{made.path} is on {grid}, coarser than {store.grid}; make a store with a coarser --grid")
        covered |= store.grid.covered_by(grid)
    return covered


def arrange(entries: Entries, store: Store, args: Namespace) -> Contest:
    """The starts are those at 00 and 12 UTC, or the forecast files', that have their history and some truth."""
    made, covered = [entry for entry in entries.values() if isinstance(entry, Made)], np.ones(store.grid.shape, bool)
    for file in made:
        file.adopt(store.channels)
        covered &= covered_points(file, store)
        settle_times(file, store)
    channels = shared_channels(entries, store)
    regions = regions_within(covered, store.grid, args.region and parse_region(args.region))
    test, seen = choose_period(entries, store, args.test, args.train), []
    for name, entry in entries.items():
        for period in [] if args.allow_seen else trained_on(entry):
            if period.overlaps(test):
                raise UserError(
                    f"{name} was trained on {period}, which holds test dates; change --test, or add --allow-seen"
                )
            seen.append(period)
    history = 1 if made and len(made) == len(entries) else HISTORY
    rows, longest = store.rows(test), args.lead_hours and args.lead_hours // STEP
    if made:
        rows = rows[np.all([np.isin(store.times[rows], entry.starts) for entry in made], 0)]
        starts = store.unbroken(rows, history - 1, 0)
        leads = sorted({lead for entry in made for lead in entry.leads if lead <= (longest or lead)})
        held = [[all(lead in x.held[time] for x in made) for lead in leads] for time in store.times[starts].tolist()]
        if not np.any(held) and (len(starts) or not len(rows)):
            raise UserError(f"the forecasts share no start in {test}, or no lead; one model's files go in one folder")
    else:  # a model can run from any start, so it takes those that have room for every lead
        rows = rows[store.times[rows] % 12 == 0]
        starts = store.unbroken(rows, history - 1, 0)
        ends = np.array(sorted([*(period.first for period in seen), store.times[-1] + 1]))
        room = (ends[np.searchsorted(ends, store.times[starts], "right")] - store.times[starts] - 1) // STEP
        longest = longest or next((n for n in range(40, 0, -4) if 2 * (room >= n).sum() >= len(rows)), 4)
        starts, held = starts[room >= longest], [[True]]
        leads = list(range(1, longest + 1)) if len(starts) else [longest]
    contest = Contest(store, test, channels, starts, leads, history, regions, seen)
    if not len(starts) or not (scored := contest.has_truth(starts) & np.array(held)).any():
        raise UserError(
            f"no {'start' if made else '00 or 12 UTC start'} in {test} has {STEP * (history - 1)} h of history and "
            f"{STEP * leads[0]} h of truth that no model trained on; give another --test or a shorter --lead-hours"
        )
    starts, leads = starts[scored.any(1)], np.compress(scored.any(0), leads).tolist()
    left_out = f"; {len(rows) - len(starts)} more lack history or unseen truth" if len(starts) < len(rows) else ""
    print(f"test: {test}, {len(starts)} starts, to {STEP * leads[-1]} h{left_out}")
    for name, entry in entries.items():
        if isinstance(entry, Made) and (others := len(entry.starts) - len(rows)) and not args.test:
            print(f"left out {others} of the starts of {name}, which {store.path} or another forecast lacks")
    return replace(contest, starts=starts, leads=leads)


def default_batch(entries: Entries, contest: Contest, members: int) -> int:
    """Models gain from a batch. Large files lose by one, as a single frame stays in the processor's cache."""
    made = [entry.members for entry in entries.values() if isinstance(entry, Made)]
    large = len(contest.channels) * math.prod(contest.store.grid.shape) > 2**20
    return 1 if large and len(made) == len(entries) else max(1, 4 // max([members, *made]))


def validation_contest(model: Forecaster, store: Store) -> Contest | None:
    """Up to 32 starts whose truth lies in the validation period, to 72 h or as far as that has room."""
    if not (period := model.record.periods.val):
        return None
    for leads in [1, 4, 12], [1, 4], [1]:
        if len(starts := store.find_samples(period, model.history, leads[-1], inside=False)):
            return Contest(store, period, store.channels, spread(starts, 32), leads, model.history)
    return None

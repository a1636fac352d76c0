"""Anyone's forecast files. Each run is read as an analysis would be, along its valid times."""

import itertools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from formats.fields import SINCE_START, UNSAID, Field, Unusable, keep_names, unit_factors
from formats.files import is_weather, open_file, weather_files
from formats.frames import BLOCK_BYTES, Reader
from formats.timing import NO_MEMBER
from support.errors import UserError, attempt, listed
from support.grids import Grid
from support.periods import STEP, Period, spread
from support.variables import Channel

PACKING = 1e-3  # the share of its largest value by which rounding may make a running total fall


def holds_forecasts(path: Path) -> bool:
    """Whether a path names forecasts, rather than a checkpoint."""
    if path.is_dir():
        return not any((path / name).exists() for name in ("model.pt", "log.csv")) and any(weather_files(path))
    return is_weather(path) or path.suffix.lower() == ".csv"


def open_forecasts(path: Path, scratch: Path) -> list[Field | Unusable]:
    """A folder's file that cannot be read is named and passed over. Another format gives way to netCDF of its name."""
    if path.suffix.lower() == ".csv":
        raise UserError(f"{path} holds places, and cannot be scored; write the forecast as netCDF or GRIB")
    files, found, errors = dict.fromkeys(weather_files(path)), [], []
    for file in tqdm(files, "open", unit="file", delay=2, disable=None):
        try:
            if file.suffix == ".nc" or file.with_suffix(".nc") not in files:
                found += attempt(str(file), partial(open_file, file, str(file), scratch, True, hold=file == path))
        except UserError as error:
            errors.append(str(error))
    if not any(isinstance(x, Field) for x in found):
        errors += [f"{x.source}: {x.name} {x.why}" for x in found if isinstance(x, Unusable)]
        raise UserError(errors[0] if errors else f"{path} has no variable that is known")
    for message in errors:
        print(f"passed over a file: {message}")
    return found


def as_given(series: list[Field], start: int, channel: Channel, summed: float, grid: Grid) -> dict[int, np.ndarray]:
    """A run's totals of `summed` hours, by lead in hours."""
    if not (own := [field for field in series if (field.name, field.summed) == (channel.name, summed)]):
        return {}
    times = np.setdiff1d(np.concatenate([np.asarray(field.times) for field in own]), [-1])
    maps, found = Reader(own, [channel], grid, {channel: None}).read(times)
    return dict(zip((times - start)[found[:, 0]].tolist(), maps[found], strict=True))


def six_hourly(totals: dict[int, np.ndarray], summed: float) -> dict[int, np.ndarray]:
    """The 6-hour totals that follow from some of `summed` hours, by lead in hours."""
    leads, before = sorted(lead for lead in totals if lead > 0), {0: np.float32(0)} | totals
    if summed == SINCE_START:
        return {x: totals[x] - before[x - STEP] for x in leads if x - STEP in before}
    if summed == UNSAID:  # each is since the one before; between finer leads, some models begin anew and some do not
        return {x: totals[x] for x in leads if x - STEP in before and not any(x - STEP < y < x for y in leads)}
    parts = {x: range(x, x - STEP, -int(summed)) for x in leads if STEP % summed == 0}
    return {x: np.sum([totals[y] for y in own], 0) for x, own in parts.items() if totals.keys() >= {*own}}


class ForecastFiles:
    """A forecast file, or a folder of one model's. Leads are in steps, and NaN is a value that it lacks."""

    def __init__(self, path: Path) -> None:
        self.path, self.scratch = path, tempfile.TemporaryDirectory()
        found = open_forecasts(path, Path(self.scratch.name))
        self.fields = [x for x in found if isinstance(x, Field)]
        self.faults = {x.name: x.why.partition(";")[0] for x in found if isinstance(x, Unusable)}
        self.attrs = dict(sorted(said := {pair for field in self.fields for pair in field.origin}))
        if any(self.attrs[key] != value for key, value in said if key in ("model", "checkpoint", "trained_on")):
            raise UserError(f"{path} mixes models; keep each model's forecasts in their own folder")
        self.ours = self.attrs.get("source", "").startswith("nanoOtter")
        self.trained_on = [Period.parse(text) for text in self.attrs.get("trained_on", "").split()]
        self.grid = max((field.grid for field in self.fields), key=lambda grid: grid.spacing)
        self.running: dict[str, bool] = {}  # see `is_running`
        for plain in sorted({field.timing.plain for field in self.fields if field.timing} - {""}):
            print(f"{path}: its `time` is read as {'the start' if plain == 'start' else 'the valid time, as in CF'}")
        self.index()
        self.settle_members()

    def index(self) -> None:
        """Find what there is of each start: its fields, its members' labels, and the leads that it `held`."""
        self.by_start: dict[int, list[Field]] = defaultdict(list)
        self.held: dict[int, set[int]] = defaultdict(set)
        self.labels: dict[int, dict[str, str]] = defaultdict(dict)  # each with a file that has it
        for when, fields in itertools.groupby(self.fields, lambda field: field.timing):
            assert when
            own = list(fields)
            for start, time in np.broadcast(when.starts, when.times):
                if start % STEP == time % STEP == 0 and time > start:
                    self.held[int(start)].add(int(time - start) // STEP)
            for start, member in np.broadcast(when.starts, when.members):
                self.labels[int(start)][str(member)] = own[0].source
            for start in np.unique(when.starts).tolist():
                self.by_start[start] += own
        if not self.held:
            raise UserError(f"{self.path} is not a forecast from 00, 06, 12 or 18 UTC with a lead of 6, 12, ... hours")
        self.starts, self.leads = np.array(sorted(self.held)), sorted(set().union(*self.held.values()))

    def settle_members(self) -> None:
        """Among several members, a forecast with no label is refused, and a member with no values is left out."""

        def has_values(label: str) -> bool:
            starts = (start for start, own in self.labels.items() if label in own)
            parts = (part for start in starts for field in self.by_start[start] for part in field.runs(start, label))
            steps = ((replace(x, units=""), step) for x in parts for step in np.argwhere(np.asarray(x.times) >= 0))
            return any(np.isfinite(x.read(step, [*range(len(x.levels))])).any() for x, step in steps)

        for own in self.labels.values():
            if NO_MEMBER in own and len(own) > 2:
                raise UserError(
                    f"{own[NO_MEMBER]} has a forecast with no member's number, beside members; if it is their mean or "
                    "spread, move it away, and if it is a member, number it"
                )
            if len(own) == 2:
                own.pop(NO_MEMBER, None)  # one forecast, of which only some files have a number
        every = list(dict.fromkeys(label for own in self.labels.values() for label in own))
        if 0 < len(empty := [label for label in every if every[1:] and not has_values(label)]) < len(every):
            print(f"{self.path}: left out member {listed(empty)}, which has no values")
            self.labels = {start: {x: own[x] for x in own if x not in empty} for start, own in self.labels.items()}
        sizes = [len(self.labels[start]) for start in self.held]
        self.members = max(sizes)
        if 2 * sizes.count(self.members) <= len(sizes):
            raise UserError(f"{self.path} mixes models: its starts have {min(sizes)} to {self.members} members")

    def channels(self) -> list[Channel]:
        return list(dict.fromkeys(channel for field in self.fields for channel in field.channels()))

    def adopt(self, channels: Sequence[Channel], totals: Sequence[str]) -> None:
        """Take on the truth's names, units and totals. A variable that cannot is one of the `faults`."""
        keep_names(self.fields, channels)
        truth = {channel.name.lower(): channel for channel in channels}
        for field in self.fields:
            if channel := truth.get(field.name.lower()):
                field.name, field.to = channel.name, channel.units
                field.summed = field.summed or UNSAID * (channel.name in totals)
                if field.units and channel.units and not unit_factors(field.units, channel.units):
                    self.faults[field.name] = f"is in {field.units!r}, not a kind of {channel.units}"
                    field.levels = []

    def series(self, start: int, member: int, channels: Sequence[Channel]) -> list[Field]:
        """The parts of one run."""
        names, label = {channel.name for channel in channels}, [*self.labels[start], *[None] * self.members][member]
        labels = {label, NO_MEMBER} if self.members == 1 else {label}
        fields = [field for field in self.by_start[start] if field.name in names]
        return [part for field in fields for x in labels if x is not None for part in field.runs(start, x)]

    def is_running(self, channel: Channel) -> bool:
        """For a total that does not say its hours: whether it grows, and falls at no point, in up to 16 runs."""
        if channel.name not in self.running:
            rises = []  # each run's smallest and largest, as a share of its largest total
            for start in spread(self.starts, 16).tolist():
                given = as_given(self.series(start, 0, [channel]), start, channel, UNSAID, self.grid)
                size = np.abs([given[lead] for lead in sorted(given) if lead > 0])
                if len(size) > 1 and (top := np.nanmax(size)):
                    rises += [extreme(np.diff(size, axis=0)) / top for extreme in (np.nanmin, np.nanmax)]
            self.running[channel.name] = bool(rises) and min(rises) > -PACKING and max(rises) > PACKING
            how = "the start, as it falls at no point" if self.running[channel.name] else "the lead before"
            print(f"{self.path}: {channel.name} does not say its hours, and is read as a total since {how}")
        return self.running[channel.name]

    def run(
        self, start: int, member: int, leads: Sequence[int], channels: Sequence[Channel], grid: Grid
    ) -> Iterator[np.ndarray]:
        """Yield one run's (C, H, W) at each lead, reading several at a time. Totals are read first, and whole."""
        series = self.series(start, member, channels)
        totals: dict[tuple[int, int], np.ndarray] = {}  # by lead in hours, and column
        for column, channel in enumerate(channels):
            kinds = {field.summed for field in series if field.summed and field.name == channel.name}
            for summed in sorted(kinds, key=lambda hours: (hours == STEP, hours)):  # the plainest come last, and stay
                reading = SINCE_START if summed == UNSAID and not self.ours and self.is_running(channel) else summed
                six = six_hourly(as_given(series, start, channel, summed, grid), reading)
                totals |= {(hour, column): x for hour, x in six.items()}
        snapshots = Reader([field for field in series if not field.summed], channels, grid, dict.fromkeys(channels))
        most = BLOCK_BYTES // (4 * self.members * len(channels) * math.prod(grid.shape))
        axes = [(x, axis) for x in series if x.timing for axis in x.timing.dims[-1:]]
        chunks = [x.encoding.get("preferred_chunks", {}).get(axis, 1) for x, axis in axes]
        size = max(1, most // 5, min(most, max(chunks, default=1)))  # few leads, unless a file packs more together
        for hours in np.split(STEP * np.array(leads), range(size, len(leads), size)):
            frames, found = snapshots.read(start + hours)
            for row, column in np.argwhere(~found).tolist():
                frames[row, column] = totals.get((hours[row], column), np.nan)
            yield from frames

    def read(
        self, starts: np.ndarray, leads: Sequence[int], channels: Sequence[Channel], grid: Grid
    ) -> Iterator[np.ndarray]:
        """Yield each lead as (starts, members, C, H, W)."""
        runs = [self.run(start, i, leads, channels, grid) for start in starts.tolist() for i in range(self.members)]
        for frames in zip(*runs, strict=True):
            yield (np.stack(frames) if frames[1:] else frames[0]).reshape(len(starts), self.members, *frames[0].shape)

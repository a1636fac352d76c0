"""Fields to frames: merging many files into whole frames, a block of times at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from formats.fields import Field
from support.errors import UserError
from support.grids import Grid, regridder
from support.periods import STEP, Period, dates
from support.variables import GRAVITY, VARIABLES, Channel

BLOCK_BYTES = 2**27  # of float32 values in one read or one block of frames; bounds the memory
Holes = Mapping[Channel, np.ndarray | None]


def holes_by_channel(channels: Sequence[Channel], holes: np.ndarray | None) -> Holes:
    return {} if holes is None else {c: pattern for c, pattern in zip(channels, holes, strict=True) if pattern.any()}


def disagree(a: np.ndarray, b: np.ndarray, packing: float) -> bool:
    """Whether two copies of a map differ by more than a file's `packing` step and the archive's 16 bits."""
    low, high = np.nanmin(a), np.nanmax(a)
    return bool(np.nanmax(np.abs(a - b)) > packing + (high - low) / 2**14 + 1e-6 * max(-low, high))


def is_running_total(totals: np.ndarray, growth: float) -> bool:
    """Whether (time, latitude, longitude) totals each include those before: they hardly fall, and grow by a factor."""
    size = np.abs(totals, dtype=float)
    change, sums = np.diff(size, axis=0), np.nansum(size, (1, 2))
    rises, falls = (np.nansum(x.clip(0), (1, 2)) for x in (change, -change))
    return bool((falls <= np.maximum(rises / 4, sums[:-1] / 100)).all() and sums.max() > growth * sums[0])


def check_values(values: np.ndarray, channels: Sequence[Channel], source: str) -> None:
    """Refuse (time, level, latitude, longitude) values that cannot be their variable."""
    low, high = np.fmin.reduce(values, (2, 3)), np.fmax.reduce(values, (2, 3))
    finite = np.isfinite(low) & np.isfinite(high)
    for i, channel in enumerate(channels):
        if channel.name not in VARIABLES or not finite[:, i].any():
            continue
        known, least, most = VARIABLES[channel.name], low[finite[:, i], i], high[finite[:, i], i]
        wrong, hint = (least < known.low) | (most > known.high), "check its units attribute"
        if channel.name == "geopotential" and channel.level:
            typical = GRAVITY * 7300 * math.log(1013 / channel.level)  # a scale height of 7.3 km
            wrong |= (most < typical / 2 - 1000) | (least > 2 * typical + 2000)
            hint = "if it is height, its units attribute must be m"
        elif channel.name == "geopotential_at_surface":
            wrong |= least > 5000
            hint = "if it is on a pressure level, the file needs a level coordinate"
        elif channel.name == "relative_humidity" and (channel.level or 0) >= 300:
            wrong |= most < 2.5
            hint = "if it is a fraction, its units attribute must be 1"
        if wrong.any():
            span = f"{least[wrong][0]:.6g} to {most[wrong][0]:.6g} {channel.units}"
            raise UserError(f"{source}: {channel} runs from {span}, which it cannot; {hint}")


def check_orientation(before: np.ndarray, frame: np.ndarray, channels: Sequence[Channel], time: int) -> None:
    """Refuse a (C, H, W) frame that follows the one before far better if it is turned, as wrong labels make it."""
    width = frame.shape[-1]
    columns = np.arange(0, width, max(1, width // 24))
    old, new, opposite = before[..., columns], frame[..., columns], frame[..., (columns + width // 2) % width]
    change = (new - old).std((1, 2))
    for how, turned in ("upside down", new[:, ::-1]), ("180 degrees of longitude away", opposite):
        for i in np.flatnonzero((change > 3 * (turned - old).std((1, 2))) & (change > 0.1 * old.std((1, 2)))).tolist():
            raise UserError(f"{channels[i]} at {dates(time)} is {how} from the frame before; mend one of their files")


class Reader:
    """Merges fields into frames of some channels, on `grid` or, if that is None, on the one that they share.

    A map with NaN counts as missing, unless its channel is in `holes`, with that pattern of NaN or with None for any.
    """

    def __init__(
        self, fields: Sequence[Field], channels: Sequence[Channel], grid: Grid | None, holes: Holes | None = None
    ) -> None:
        self.channels, self.holes = list(channels), holes or {}
        column = {channel: i for i, channel in enumerate(channels)}
        self.uses: dict[Field, dict[int, int]] = {}  # a field's levels to their columns in a frame
        for field in fields:
            if uses := {level: column[c] for level, c in enumerate(field.channels()) if c in column}:
                self.uses[field] = uses
        target = grid or next(iter(self.uses)).grid
        self.grid = next((field.grid for field in self.uses if field.grid.matches(target)), target)
        for field in self.uses:
            field.to_si()
            if grid and not field.timing and np.less(field.grid.shape, grid.shape).any():
                raise UserError(f"{field.source} is on {field.grid}, coarser than {grid}; use finer files")
            if not grid and not field.grid.matches(target):
                grids = " and ".join(f"{f.source} is on {f.grid.describe()}" for f in (next(iter(self.uses)), field))
                raise UserError(f"the files are on different grids: {grids}; give --grid to bring them to one")
        self.packing = np.zeros(len(channels))  # twice the coarsest int16 step that any file has for a channel
        for field, uses in self.uses.items():
            step = 2 * abs(field.encoding.get("scale_factor", 0)) * field.to_si()[0]
            np.maximum.at(self.packing, list(uses.values()), step)
        times = [field.times for field in self.uses if field.times is not None]
        self.spans = np.array([(x.min() if len(x) else 0, x.max(initial=0)) for x in times]).reshape(-1, 2)
        self.totals = {c for f, uses in self.uses.items() if f.summed and not f.timing for c in uses.values()}
        self.remote = any("://" in field.source for field in self.uses)
        self.kept: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}  # a block that was read ahead of its turn

    def maps(self, field: Field, steps: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """A field's maps that are not missing, as (step, column, values)."""
        levels, columns = list(self.uses[field]), list(self.uses[field].values())
        regrid = regridder(field.grid, self.grid)
        size = max(1, BLOCK_BYTES // (4 * len(levels) * math.prod(field.grid.shape)))
        for i in range(0, len(steps), size):
            part = steps[i : i + size]
            values = field.read(part, levels)
            if not field.timing:  # a forecast may blow up
                check_values(values, [self.channels[c] for c in columns], field.source)
            for (t, level), finite in np.ndenumerate(np.isfinite(values).all((2, 3))):
                channel = self.channels[columns[level]]
                if finite or (channel in self.holes and np.isfinite(values[t, level]).any()):
                    new, pattern = regrid(values[t, level]), self.holes.get(channel)
                    if pattern is None or np.array_equal(~np.isfinite(new), pattern):
                        yield part[t], columns[level], new

    def static(self) -> dict[Channel, np.ndarray]:
        """For a reader of static fields: each one's map, unless it has NaN."""
        found: dict[int, tuple[np.ndarray, str]] = {}
        for field in self.uses:
            for _, column, values in self.maps(field, np.unique([0, field.array.sizes.get("time", 1) - 1])):
                first, source = found.setdefault(column, (values, field.source))
                if disagree(first, values, self.packing[column]):
                    raise UserError(f"the static field {field.name} differs between {source} and {field.source}")
            field.close()
        return {self.channels[column]: found[column][0] for column in sorted(found)}

    def held(self, period: Period | None) -> dict[Channel, np.ndarray]:
        """The times at 00, 06, 12 and 18 UTC for which the files have each channel."""
        parts: dict[Channel, list[np.ndarray]] = defaultdict(list)
        hourly: dict[Channel, list[np.ndarray]] = defaultdict(list)
        for field, uses in self.uses.items():
            assert field.times is not None
            for column in uses.values():
                (hourly if field.hourly else parts)[self.channels[column]].append(field.times)
        for channel, pieces in hourly.items():
            times = np.unique(np.concatenate(pieces))
            ends = times[(times % STEP == 0) & (period.holds(times) if period else True)]
            there = np.isin(ends[:, None] - np.arange(2 * STEP), times)
            whole = there[:, :STEP].all(1)
            begins = (np.diff(there.astype(int)) <= 0).all(1)  # the record begins within these 6 hours
            if len(ends) and (not whole.any() or not (whole | begins).all()):
                end = dates(ends[np.argmin(whole | (begins & whole.any()))])
                raise UserError(
                    f"{channel.name} is summed from hourly totals, but the 6 hours up to {end} are not all there; "
                    "download every hour, or leave it out with --vars"
                )
            parts[channel].append(ends[whole])
        held = {channel: np.unique(np.concatenate(parts[channel])) for channel in self.channels}
        return {c: t[(t % STEP == 0) & (period.holds(t) if period else True)] for c, t in held.items()}

    def read(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames at some sorted times, and which of their (time, channel) maps were found."""
        if times.tobytes() in self.kept:
            return self.kept.pop(times.tobytes())
        summed = (times[:, None] - np.arange(STEP)).ravel()
        near = (self.spans[:, 1] > times[0] - STEP) & (self.spans[:, 0] <= times[-1])
        fields = [field for field, is_near in zip(self.uses, near, strict=True) if is_near]

        def fetch(field: Field) -> Iterator[tuple[int, int, np.ndarray]]:
            steps = np.flatnonzero(np.isin(np.asarray(field.times), summed if field.hourly else times))
            return self.maps(field, steps) if len(steps) else iter(())

        frames = np.empty((len(times), len(self.channels), *self.grid.shape), np.float32)
        found = np.zeros(frames.shape[:2], bool)
        row = {int(time): i for i, time in enumerate(times)}
        origin: dict[tuple[int, int, bool], tuple[bool, str]] = {}  # whether a map is ERA5T, and its file
        single_hours: dict[tuple[int, int, bool], np.ndarray] = {}
        with ThreadPoolExecutor(16) as pool:
            results = pool.map(lambda field: list(fetch(field)), fields) if self.remote else map(fetch, fields)
            for field, maps in zip(fields, results, strict=True):
                assert field.times is not None
                for step, column, values in maps:
                    when, preliminary = int(field.times[step]), bool(field.preliminary[step])
                    key = when, column, field.hourly
                    kept = single_hours.setdefault(key, values.copy()) if field.hourly else frames[row[when], column]
                    if key not in origin or origin[key][0] > preliminary:
                        kept[:], origin[key] = values, (preliminary, field.source)
                    elif origin[key][0] == preliminary and disagree(kept, values, self.packing[column]):
                        what = f"{self.channels[column]} at {dates(when)}"
                        advice = "give each member its own number, or " * bool(field.timing) + "use only one of them"
                        raise UserError(f"{origin[key][1]} and {field.source} disagree on {what}; {advice}")
        for field in fields:
            field.close()
        for when, column, hourly in origin:
            parts = [(when - hour, column, True) for hour in range(STEP)]
            if not hourly:
                found[row[when], column] = True
            elif when in row and all(part in single_hours for part in parts):
                totals = np.stack([single_hours[part] for part in parts])
                if is_running_total(totals[::-1], 1.15):  # six hours add a quarter to even a day's
                    raise UserError(
                        f"{self.channels[column]} grows everywhere in each hour up to {dates(when)}, so it is a "
                        "running total; difference it into hourly totals, or leave it out with --vars"
                    )
                frames[row[when], column] = totals.sum(0)
                found[row[when], column] = True
        for column in self.totals:  # six hours with no rain anywhere on Earth are an archive's stand-in for a gap
            found[:, column] &= frames[:, column].any((1, 2))
        return frames, found

    def lack(self, channels: Sequence[Channel]) -> str:
        """Why maps of these channels are not found."""
        return "NaN or only zeros" if any(self.channels.index(c) in self.totals for c in channels) else "NaN"

    def blocks(self, times: np.ndarray) -> list[np.ndarray]:
        """Split times into blocks that fit in memory. For Zarr they end where chunks do, so each is read once."""
        size = min(max(1, BLOCK_BYTES // (4 * len(self.channels) * math.prod(self.grid.shape))), 1024)
        field, position = next(iter(self.uses)), np.arange(len(times))
        if "chunks" in field.encoding and "time" in field.array.dims and field.times is not None:
            chunk = field.encoding["chunks"][field.array.dims.index("time")]
            if chunk <= size and (np.diff(field.times) == STEP).all():
                size, position = size // chunk * chunk, (times - field.times[0]) // STEP
        return np.split(times, np.flatnonzero(np.diff(position // size)) + 1) if len(times) else []

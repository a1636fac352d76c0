"""Weather files to a store, and a store to batches.

    python data.py FILE_OR_FOLDER... [--out STORE]
    python data.py weatherbench2 [--grid 64x32] [--period 2015:2021]
    python data.py ecmwf --period 2026-10

Conventions for the whole repository:
- fields are (batch, time, channel, latitude, longitude), float32, in physical units;
- latitude runs south to north, and longitude east from 0;
- a time is a whole number of hours since 1970, and frames are 6 hours apart.

A store holds int16 values with an offset and a scale for each frame and channel, so it needs no
first pass, can be appended to, and is unpacked on the device. It holds whole frames only: a missing
or damaged date is a gap in its times. formats/ reads the users' files; docs/data.md has the format.
"""

import hashlib
import json
import math
import os
import shutil
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from formats.downloads import OpenData, open_source
from formats.fields import Field, keep_names, usable
from formats.frames import (
    Holes,
    Reader,
    common_times,
    disagree,
    holes_by_channel,
    leave_out,
    loose_fields,
    select,
    whole_frames,
)
from support.cli import REAL, Parser, command
from support.errors import UserError, listed, size_text
from support.files import atomic, locked
from support.grids import Grid
from support.hardware import memory
from support.periods import STEP, Period, dates, list_times, spread
from support.variables import VARIABLES as VARIABLES  # users' programs look for it here
from support.variables import Channel, marked, named_channels

STORE_FORMAT = 2  # that of a store with holes. Any other is written as format 1, which earlier releases read
MADE_FORMAT = 3  # a teacher's trajectories, whose dates repeat; only its student opens them
DEFAULT_STORE = "datasets/era5"
LOOSE_HOURS = "hours.npz"  # hourly totals after the last frame, which the next month's first frame needs
LESS_MEMORY = "choose a coarser --grid, or fewer --vars or --levels"
READERS = 16  # frames read at once: a disk reaches its rate only with a queue


# ---- Reading a store


def index_dtype(channels: int) -> np.dtype:
    """One record of index.bin: a frame's time, and each channel's packing and moments."""
    packing = [(name, "<f4", (channels,)) for name in ("offset", "scale")]
    moments = [(name, "<f8", (channels,)) for name in ("mean", "variance")]
    return np.dtype([("time", "<i8"), *packing, *moments])


def unpack(packed: Tensor, scale: Tensor, offset: Tensor, holes: Tensor | None = None) -> Tensor:
    values = packed.float().mul_(scale).add_(offset)
    return values if holes is None else values.masked_fill_(holes, torch.nan)


def prefetch(function: Callable[[Any], Any], items: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Like `map`, with a thread working up to `ahead` items in front of the consumer."""
    with ThreadPoolExecutor(1) as pool:
        pending: deque = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Store:
    """A store on disk, memory-mapped. A `row` is a frame's position in it."""

    made = False  # whether it is of MADE_FORMAT

    def __init__(self, path: str | Path, unfinished: bool = False) -> None:
        """With `unfinished`, include what an interrupted conversion wrote, so as to continue it."""
        self.path = path = Path(path)
        if not (path / "meta.json").is_file():
            raise UserError(f"there is no store at {path}; make one with data.py, or name another with --data")
        try:
            meta = json.loads((path / "meta.json").read_text())
            if meta["format"] == MADE_FORMAT and not self.made:
                raise UserError(f"{path} holds frames that a teacher made, not analyses; name a store from data.py")
            if meta["format"] not in (1, STORE_FORMAT, MADE_FORMAT):
                raise UserError(f"{path} has store format {meta['format']}; update nanoOtter to read it")
            self.channels = [Channel(*channel) for channel in meta["channels"]]
            self.statics = [Channel(*channel) for channel in meta["statics"]]
            self.grid = Grid(np.array(meta["latitude"]), np.array(meta["longitude"]))
            self.synthetic: bool = meta["synthetic"]
            record = index_dtype(len(self.channels))
            count = (path / "index.bin").stat().st_size // record.itemsize if unfinished else meta["frames"]
            if count == 0:
                raise UserError(f"{path} is unfinished; run the same data.py command again to continue it")
            self.index = np.memmap(path / "index.bin", record, "r", shape=count)
            shape = count, len(self.channels), *self.grid.shape
            self.file = (path / "frames.bin").open("rb")  # kept, so that a store made anew at this path is not read
            weakref.finalize(self, self.file.close)
            self.frames = np.memmap(self.file, "<i2", "r", shape=shape)
            self.static = np.load(path / "static.npy")
            self.holes = np.load(path / "holes.npy") if meta["format"] == STORE_FORMAT else None  # (C, H, W): NaN
            self.times = np.array(self.index["time"])
            if (self.times % STEP).any() or not (self.made or (np.diff(self.times) > 0).all()):
                raise ValueError("its times are out of order")
        except (ValueError, KeyError, EOFError) as error:
            raise UserError(f"the store {path} is damaged ({error}); copy or convert it again") from error
        self.verified = np.zeros(count, bool)  # each frame is checked when it is first read
        self.waited = 0.0  # seconds that `batches` has kept its consumers waiting

    def rows(self, period: Period) -> np.ndarray:
        return np.flatnonzero(period.holds(self.times))

    def period(self, text: str) -> Period:
        """The part of a period that the store covers."""
        if part := Period.parse(text).part(self.times):
            return part
        raise UserError(f"{self.path} holds nothing of {text}; it covers {Period.spanning(self.times)}")

    def unbroken(self, rows: np.ndarray, before: int, after: int) -> np.ndarray:
        """Those rows that have `before` frames behind them and `after` ahead, with no gap."""
        rows = rows[(rows >= before) & (rows + after < len(self.times))]
        return rows[self.times[rows + after] - self.times[rows - before] == STEP * (before + after)]

    def find_samples(self, period: Period, history: int, ahead: int, inside: bool = True) -> np.ndarray:
        """The row of each sample's last input. Targets lie in the period; with `inside`, so does the history."""
        rows = self.rows(period)
        first, end = history - 1 if inside else 0, max(0, len(rows) - ahead)
        return self.unbroken(rows[first:end], history - 1, ahead)

    def samples(self, period: Period, history: int, ahead: int, inside: bool = True) -> np.ndarray:
        """The same, of a period that must have some."""
        if not len(rows := self.find_samples(period, history, ahead, inside)):
            raise UserError(f"{period} has no {history + ahead} consecutive frames; give a longer --train or --val")
        return rows

    def columns(self, channels: Sequence[Channel]) -> list[int]:
        if missing := [f"{c} ({c.units})" for c in channels if c not in self.channels]:
            raise UserError(f"{self.path} lacks {', '.join(missing)}; use a store that has the model's variables")
        return [self.channels.index(channel) for channel in channels]

    def statistics(self, period: Period, static: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation over a period: of the channels, then of some (S, H, W) static fields."""
        index = self.index[self.rows(period)]
        mean = np.append(index["mean"].mean(0), static.mean((1, 2), dtype=np.float64))
        share = 1 if self.holes is None else 1 - self.holes.mean((1, 2))  # holes are stored as their map's mean
        variance = index["variance"].mean(0) / share + index["mean"].var(0)
        std = np.sqrt(np.append(variance, static.var((1, 2), dtype=np.float64)))
        return mean, np.where(std > 1e-7 * np.abs(mean), std, 1)  # a constant has nothing to scale

    def typical_change(self, period: Period, ahead: int) -> np.ndarray:
        """Each channel's root-mean-square change in 1 to `ahead` steps, as (ahead x C,), from up to 256 starts."""
        spans = (self.read(row + np.arange(ahead + 1)) for row in spread(self.samples(period, 1, ahead), 256))
        square = np.mean([(span[1:] - span[0]).square().nanmean((2, 3)).flatten().numpy() for span in spans], 0)
        return np.sqrt(np.where(square > 0, square, 1))

    def fingerprint(self, rows: np.ndarray) -> str:
        """Identifies some frames, wherever the store has been moved: by all their moments, then some of their maps."""
        digests = hashlib.sha256(), hashlib.sha256()
        for digest, table, chosen in zip(digests, (self.index, self.frames), (rows, spread(rows, 16)), strict=True):
            for row in chosen:
                digest.update(table[row].tobytes())
        return "".join(digest.hexdigest()[:16] for digest in digests)

    def holds(self, period: Period, fingerprint: str) -> bool:
        return self.fingerprint(self.rows(period)).startswith(fingerprint)  # format 1 has only the first half

    def verify(self, row: int, packed: np.ndarray, columns: Any = slice(None)) -> None:
        """Refuse (C, points) values whose means are not the index's. One flipped bit is enough."""
        offset, scale, mean = (self.index[name][row, columns].astype(float) for name in ("offset", "scale", "mean"))
        points = packed.shape[-1]
        sums = packed.sum(-1, dtype=np.int32 if points <= 2**16 else np.int64)
        if not (np.abs(offset + scale * sums / points - mean) <= scale / points / 4 + 1e-14 * np.abs(mean)).all():
            raise UserError(f"the store {self.path} is damaged at {dates(self.times[row])}; copy or convert it again")

    def fetch(self, rows: np.ndarray, pin: bool = False, each: Callable[..., Iterable] = map) -> list[Tensor]:
        """What `unpack` needs, for an array of rows of any shape. `each` may be a pool's map."""
        packed = torch.empty((*rows.shape, *self.frames.shape[1:]), dtype=torch.int16, pin_memory=pin)

        def read_frame(row: int, frame: np.ndarray) -> None:
            os.preadv(self.file.fileno(), [frame.data], row * frame.nbytes)  # where mapping would fault by pages
            if not self.verified[row]:
                self.verify(row, frame)
                self.verified[row] = True

        list(each(read_frame, rows.flat, packed.numpy().reshape(rows.size, len(self.channels), -1)))
        index = self.index[rows]
        parts = [torch.from_numpy(index[name].copy())[..., None, None] for name in ("scale", "offset")]
        parts += [] if self.holes is None else [torch.from_numpy(self.holes)]
        return [packed, *(part.pin_memory() if pin else part for part in parts)]

    def read(self, rows: np.ndarray) -> Tensor:
        return unpack(*self.fetch(rows))

    def read_map(self, row: int, column: int) -> np.ndarray:
        """One channel of one frame, flat, with its mean in any holes."""
        packed = np.empty(math.prod(self.grid.shape), "<i2")
        os.preadv(self.file.fileno(), [packed.data], (row * len(self.channels) + column) * packed.nbytes)
        self.verify(row, packed, column)
        return packed * self.index["scale"][row, column] + self.index["offset"][row, column]

    def batches(self, requests: Iterable[np.ndarray], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Fields and times on the device for each array of rows, read ahead in the background."""

        with ThreadPoolExecutor(READERS) as pool:

            def fetch(rows: np.ndarray) -> list[Tensor]:
                return [torch.from_numpy(self.times[rows]), *self.fetch(rows, device.type == "cuda", pool.map)]

            asked = time.monotonic()
            for parts in prefetch(fetch, requests, ahead=3):
                self.waited += time.monotonic() - asked
                times, *packed = (part.to(device, non_blocking=True) for part in parts)
                yield unpack(*packed), times
                asked = time.monotonic()

    def summary(self) -> str:
        low, high = np.full(len(self.channels), np.inf), np.full(len(self.channels), -np.inf)
        for i in range(0, len(self.index), 1024):
            index = self.index[i : i + 1024]
            low = np.minimum(low, (index["offset"] - 32767 * index["scale"]).min(0))
            high = np.maximum(high, (index["offset"] + 32767 * index["scale"]).max(0))
        low, high = np.append(low, self.static.min((1, 2))), np.append(high, self.static.max((1, 2)))
        gaps = np.setdiff1d(np.arange(self.times[0], self.times[-1], STEP), self.times)
        lines = [
            marked(f"store   {self.path}, {size_text(self.frames.nbytes)}", self.synthetic),
            f"grid    {self.grid.describe()}",
            f"period  {Period.spanning(self.times)} UTC, {len(self.times):,} frames",
            f"gaps    {f'{len(gaps):,} frames: {list_times(gaps)}' if len(gaps) else 'none'}",
            f"{'variable':40}{'units':>10}{'min':>14}{'max':>14}  levels (hPa)",
        ]
        every = self.channels + self.statics
        for name in dict.fromkeys(channel.name for channel in every):
            own = [i for i, channel in enumerate(every) if channel.name == name]
            levels = " ".join(f"{every[i].level:g}" for i in own if every[i].level is not None)
            where = "static" if every[own[0]] in self.statics else levels or "surface"
            lines.append(f"{name:40}{every[own[0]].units:>10}{low[own].min():14.6g}{high[own].max():14.6g}  {where}")
        return "\n".join(lines)


# ---- Writing a store


def pack(time: int, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A (channel, latitude, longitude) frame as its index record and its int16 values."""
    if np.isnan(frame.sum()):
        frame = np.where(np.isnan(frame), np.nanmean(frame, (1, 2), keepdims=True), frame)
    low, high = frame.min((1, 2)), frame.max((1, 2))
    offset = low / 2 + high / 2
    scale = np.maximum(high - offset, offset - low) / np.float32(32767)
    steps = frame - offset[:, None, None]
    steps /= np.where(scale > 0, scale, 1)[:, None, None]
    np.clip(np.rint(steps, out=steps), -32767, 32767, out=steps)
    centre = steps.mean((1, 2), dtype=np.float64)
    variance = np.square(steps).mean((1, 2), dtype=np.float64) - centre**2
    moments = offset + scale * centre, variance.clip(0) * scale.astype(np.float64) ** 2
    return np.array((time, offset, scale, *moments), index_dtype(len(frame))), steps.astype("<i2", "C")


def create_store(
    path: Path,
    grid: Grid,
    channels: Sequence[Channel],
    static: dict[Channel, np.ndarray],
    synthetic: bool = False,
    holes: Holes | None = None,
    made: bool = False,
) -> None:
    """Begin a store with no frames, in a folder that the caller has locked."""
    version = MADE_FORMAT if made else STORE_FORMAT if holes else 1
    meta = dict(format=version, frames=0, synthetic=synthetic, channels=channels)
    write_meta(path, meta | dict(statics=list(static), latitude=grid.lat.tolist(), longitude=grid.lon.tolist()))
    if holes:
        with atomic(path / "holes.npy") as partial, partial.open("wb") as file:
            np.save(file, np.array([holes.get(channel, np.zeros(grid.shape, bool)) for channel in channels]))
    with atomic(path / "static.npy") as partial, partial.open("wb") as file:
        np.save(file, np.array(list(static.values()), np.float32).reshape(-1, *grid.shape))
    for name in ("frames.bin", "index.bin"):
        (path / name).write_bytes(b"")


def write_meta(path: Path, meta: dict[str, Any]) -> None:
    with atomic(path / "meta.json") as partial:
        partial.write_text(json.dumps(meta))


def begun(path: Path) -> tuple[Store | None, int]:
    """What a folder holds of a store, or None if it is free to use; and how many of those frames are finished."""
    try:
        meta = json.loads((path / "meta.json").read_text())
        finished, record = meta["frames"], index_dtype(len(meta["channels"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        if any(not file.name.startswith(".") for file in path.iterdir()):
            raise UserError(f"{path} holds other files and is not a store; choose another --out") from None
        return None, 0
    if finished:
        Store(path)  # refuses a damaged store, which appending would hide
    written = (path / "index.bin").exists() and (path / "index.bin").stat().st_size >= record.itemsize
    return Store(path, unfinished=True) if written else None, finished


def append(path: Path, blocks: Iterable[tuple[np.ndarray, np.ndarray]], count: int = 0) -> int:
    """Add blocks of (times, frames) after the first `count` of a store that the caller has locked. Returns its length.

    A frame reaches the disk before its index record does, so the index says where to continue after
    a kill. Readers go by meta.json's count, which changes last.
    """
    meta = json.loads((path / "meta.json").read_text())
    record_bytes = index_dtype(len(meta["channels"])).itemsize
    frame_bytes = 2 * len(meta["channels"]) * len(meta["latitude"]) * len(meta["longitude"])
    with (path / "index.bin").open("ab") as index, (path / "frames.bin").open("ab") as values:
        index.truncate(count * record_bytes)
        values.truncate(count * frame_bytes)
        for times, frames in blocks:
            records = []
            for when, frame in zip(times, frames, strict=True):
                record, packed = pack(when, frame)
                values.write(packed.data)
                records.append(record.tobytes())
            values.flush()
            os.fsync(values.fileno())
            index.write(b"".join(records))
            index.flush()
            count += len(records)
        os.fsync(index.fileno())
    write_meta(path, meta | {"frames": count})
    return count


# ---- Converting files


def check_room(out: Path, channels: int, grid: Grid, frames: int) -> int:
    """The bytes that these frames will take, if the disk and the memory have room."""
    values = channels * math.prod(grid.shape)
    if 24 * values > memory():  # a few float32 copies are alive at once
        raise UserError(f"one {grid} frame needs {size_text(24 * values)} of memory; choose a coarser --grid")
    size, free = frames * (2 * values + index_dtype(channels).itemsize), shutil.disk_usage(out).free
    if size > free:
        raise UserError(
            f"{out} needs {size_text(size)} and has {size_text(free)} free; "
            "choose a shorter --period, a coarser --grid or another --out"
        )
    return size


def frames_to_keep(store: Store, finished: int, reader: Reader, times: np.ndarray) -> int:
    """How many of a store's frames these files leave standing. They may overrule only an unfinished conversion's."""
    later = f"add only later dates with a --period from {dates(store.times[finished - 1] + STEP)}"
    advice = f"{later} or, to make a new store, choose another --out"
    if not finished and store.times[0] not in times:
        raise UserError(
            f"{store.path} is an unfinished store from {dates(store.times[0])}; continue it, or change --out"
        )
    foreign = np.flatnonzero(~np.isin(store.times[finished:], times))  # left by a command with other dates
    keep = finished + int(foreign[0]) if len(foreign) else len(store.times)
    check = times[times <= store.times[keep - 1]]
    if reader.remote:  # it does not change, and reading it again would be another download
        check = check[~np.isin(check, store.times[: keep - 1])]
    for block in tqdm(reader.blocks(check), "compare", unit="block", delay=2, disable=None):
        for when, frame, found in zip(block, *reader.read(block), strict=True):
            row = int(np.searchsorted(store.times, when))
            if store.times[row] == when:
                old = store.read(np.array([row]))[0].numpy()
                differing = [i for i in np.flatnonzero(found) if disagree(old[i], frame[i], reader.packing[i])]
                fault = differing and f"has another {store.channels[differing[0]]} at {dates(when)}"
            else:
                fault = found.all() and f"cannot take {dates(when)}, which is before its end"
            if fault and row < finished:
                raise UserError(f"{store.path} {fault}; {advice}")
            if fault or (row >= finished and store.times[row] == when and not found.all()):
                return row
    return keep


def check_continues(store: Store, grid: Grid, static: dict[Channel, np.ndarray]) -> None:
    advice = "to make a new store, choose another --out"
    if not store.grid.matches(grid):
        raise UserError(f"{store.path} is on {store.grid.describe()}, not {grid.describe()}; {advice}")
    stored = dict(zip(store.statics, store.static, strict=True))
    for channel, values in static.items():
        if channel not in stored or disagree(stored[channel], values, np.ptp(values) / 1e3):
            raise UserError(f"{store.path} does not have this {channel}; leave it out with --vars or, {advice}")


def write_store(
    fields: list[Field],
    out: Path,
    names: Sequence[str] | None,
    levels: Sequence[float] | None,
    period: Period | None,
    grid: Grid | None,
) -> None:
    """Make, continue or extend the store in a locked folder."""
    store, finished = begun(out)
    keep_names(fields, store.channels + store.statics if store else [])
    channels, statics = select(fields, names, levels)
    if store:
        chosen = channels if names or levels else [channel for field in fields for channel in field.channels()]
        if missing := [channel for channel in store.channels if channel not in chosen]:
            raise UserError(f"the store {out} has {listed(missing)}, which this lacks; for a new one, change --out")
        leave_out([c for c in channels if c not in store.channels], bool(names), f"not in the existing store {out}")
        channels = store.channels
    grid = Reader(fields, channels + statics, grid).grid  # checks every file's grid and units before any is read
    check_room(out, len(channels), grid, frames=0)
    static = Reader(fields, statics, grid).static() if statics else {}
    leave_out([channel for channel in statics if channel not in static], bool(names), "it has NaN")
    if store:
        check_continues(store, grid, static)
        if (out / LOOSE_HOURS).exists():
            fields = fields + loose_fields(np.load(out / LOOSE_HOURS), channels, grid, str(out))
    reader = Reader(fields, channels, grid, holes_by_channel(channels, store.holes) if store else None)
    times = common_times(reader, period)
    if period:
        print(f"the files cover {Period.spanning(times)} of the period")

    keep = frames_to_keep(store, finished, reader, times) if store else 0
    last = None  # the time and values of the frame that the new ones follow
    if store and keep:
        last = int(store.times[keep - 1]), store.read(np.array([keep - 1]))[0].numpy()
        reader.check_joins(last[0], times)
        times = times[times > last[0]]
        print(f"{out} has {keep:,} frames, up to {dates(last[0])}; they stay as they are")
    size = check_room(out, len(channels), grid, len(times))
    print(f"{len(times):,} frames of {len(channels)} channels to write: {size_text(size)} on disk", flush=True)
    if reader.remote:
        download = 4 * len(times) * len(channels) * math.prod(fields[0].grid.shape)
        print(f"the download is about {size_text(download)} before compression", flush=True)
    if not store:
        reader = reader.settle_holes(times, bool(names))
        times = common_times(reader, period) if reader.channels != channels else times
        create_store(out, grid, reader.channels, static, holes=reader.holes)

    blocks = prefetch(lambda block: (block, *reader.read(block)), reader.blocks(times), ahead=1)
    try:
        count = append(out, whole_frames(blocks, reader, len(times), last), keep)
    except UserError:
        if finished and not reader.remote:  # a refused extension leaves nothing behind
            append(out, [], finished)
        elif not (out / "index.bin").stat().st_size:  # nor does a new store with no frame yet
            for name in "frames.bin", "index.bin", "static.npy", "holes.npy", "meta.json":
                (out / name).unlink(missing_ok=True)
        raise
    if not count:
        raise UserError("every frame has NaN in some variable; choose the others with --vars")
    if loose := reader.loose_hours(Store(out).times[-1]):
        with atomic(out / LOOSE_HOURS) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **loose)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="netCDF, GRIB, Zarr or zip files; `weatherbench2`; `ecmwf`")
    add("--out", type=Path, help=f"the store to make or extend ({DEFAULT_STORE}; for ecmwf, datasets/analyses)")
    add("--vars", nargs="+", metavar="NAME", help="long or short names (Otter's if all are there, else every one)")
    add("--levels", nargs="+", type=REAL, metavar="HPA", help="pressure levels to keep")
    add("--period", metavar="P", help="such as 2020 or 1979:2019 (everything; for weatherbench2, 1979:2021)")
    add("--grid", metavar="LONxLAT", help="regrid conservatively, such as to 240x121 or 64x32")
    add("--mirror", metavar="URL", help="a copy of weatherbench2's bucket; for ecmwf, also aws, azure or google")
    args = parser.parse_args(argv)

    inputs, period, grid = args.inputs, args.period and Period.parse(args.period), args.grid and Grid.parse(args.grid)
    out = args.out or Path("datasets/analyses" if inputs == ["ecmwf"] else DEFAULT_STORE)  # they are not ERA5
    if inputs == ["weatherbench2"]:
        period = period or Period.parse("1979:2021")
    elif inputs == ["ecmwf"]:
        if not period:
            raise UserError("`python data.py ecmwf` needs a --period, such as 2026-10-01:2026-10-03")
        inputs = OpenData(named_channels(args.vars, args.levels), args.mirror).period(period)
        grid = grid or Grid.parse("240x121")
    elif args.mirror:
        raise UserError("--mirror goes with `weatherbench2` or `ecmwf` only")
    with open_source(inputs, grid, args.mirror) as found, locked(out):
        write_store(usable(found, args.vars), out, args.vars, args.levels, period, grid)
    print(Store(out).summary())


if __name__ == "__main__":
    command(main, LESS_MEMORY)

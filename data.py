"""Write a store, and read batches from it.

    python data.py FILE_OR_FOLDER...    make a store from your files, or from `weatherbench2` or `ecmwf`

Conventions for the whole repository:
- fields are (batch, time, channel, latitude, longitude), float32, in physical units;
- latitude runs south to north, and longitude east from 0;
- a time is a whole number of hours since 1970;
- a frame is the state at one time, and frames are 6 hours apart;
- a channel is one variable at one level, in SI units. Its holes are where it has no value, as the land in sea
  temperature; they are NaN.

A store holds int16 values with an offset and a scale for each frame and channel, so it needs no
first pass, can be appended to, and is unpacked on the device. It holds whole frames only: a missing
or damaged date is a gap in its times. docs/data.md has the format.
"""

import hashlib
import json
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support.cli import command
from support.errors import UserError
from support.files import atomic
from support.grids import Grid
from support.hardware import upload
from support.periods import STEP, Period, dates, spread
from support.variables import Channel, is_accumulated

STORE_FORMAT = 2  # that of a store with holes. Any other is written as format 1, which earlier releases read
GENERATED_FORMAT = 3  # a teacher's trajectories, whose dates repeat; only its student opens them
DEFAULT_STORE = "datasets/era5"
READERS = 16  # frames read at once: a disk reaches its rate only with a queue
LESS_MEMORY = "choose a coarser --grid, or fewer --vars or --levels"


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


def is_store(path: str | Path) -> bool:
    return all(Path(path, name).is_file() for name in ("meta.json", "index.bin"))


class Store:
    """A store on disk, memory-mapped. A `row` is a frame's position in it."""

    generated = False  # whether it is of GENERATED_FORMAT

    def __init__(self, path: str | Path, unfinished: bool = False) -> None:
        """With `unfinished`, include what an interrupted data.py wrote, so as to continue it."""
        self.path = path = Path(path)
        if not is_store(path):
            raise UserError(f"there is no store at {path}; make one with data.py, or name another with --data")
        try:
            meta = json.loads((path / "meta.json").read_text())
            if meta["format"] == GENERATED_FORMAT and not self.generated:
                raise UserError(f"{path} holds frames that a teacher generated; name a store of analyses, from data.py")
            if meta["format"] not in (1, STORE_FORMAT, GENERATED_FORMAT):
                raise UserError(f"{path} has store format {meta['format']}; update nanoOtter to read it")
            self.channels = [Channel(*channel) for channel in meta["channels"]]
            self.statics = [Channel(*channel) for channel in meta["statics"]]
            self.grid = Grid(np.array(meta["latitude"]), np.array(meta["longitude"]))
            self.synthetic: bool = meta["synthetic"]
            usual = [c.name for c in self.channels if is_accumulated(c.name, c.units)]  # stores before 0.4.0 do not say
            self.totals: list[str] = meta.get("totals", usual)  # the variables that are sums over 6 hours, such as rain
            record = index_dtype(len(self.channels))
            count = (path / "index.bin").stat().st_size // record.itemsize if unfinished else meta["frames"]
            if count == 0:
                raise UserError(f"{path} is unfinished; run the same data.py command again to continue it")
            self.index: np.ndarray = np.memmap(path / "index.bin", record, "r", shape=count)
            shape = count, len(self.channels), *self.grid.shape
            self.file = (path / "frames.bin").open("rb")  # kept, so that a store made anew at this path is not read
            weakref.finalize(self, self.file.close)
            self.frames = np.memmap(self.file, "<i2", "r", shape=shape)
            self.static = np.load(path / "static.npy")
            self.holes = np.load(path / "holes.npy") if meta["format"] == STORE_FORMAT else None  # (C, H, W): NaN
            self.times = np.array(self.index["time"])
            if (self.times % STEP).any() or not (self.generated or (np.diff(self.times) > 0).all()):
                raise ValueError("its times are out of order")
        except (ValueError, KeyError, EOFError) as error:
            raise UserError(f"the store {path} is damaged ({error}); copy or convert it again") from error
        self.verified = np.zeros(count, bool)  # each frame is checked when it is first read
        self.waited = 0.0  # seconds that `batches` has kept its consumers waiting

    def static_fields(self) -> dict[Channel, np.ndarray]:
        return dict(zip(self.statics, self.static, strict=True))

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
        """Like `find_samples`, but a period with no sample is an error."""
        if not len(rows := self.find_samples(period, history, ahead, inside)):
            raise UserError(f"{period} has no {history + ahead} consecutive frames; give a longer --train or --val")
        return rows

    def real_samples(self, period: Period, history: int, ahead: int) -> np.ndarray:
        """Like `samples`, but never of frames that a teacher generated."""
        return self.samples(period, history, ahead)

    def columns(self, channels: Sequence[Channel]) -> list[int]:
        if missing := [f"{c} ({c.units})" for c in channels if c not in self.channels]:
            raise UserError(f"{self.path} lacks {', '.join(missing)}; use a store that has the model's variables")
        return [self.channels.index(channel) for channel in channels]

    def moments(self, period: Period) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of each map, as (frames, C)."""
        rows = self.rows(period)
        share = 1 if self.holes is None else 1 - self.holes.mean((1, 2))  # holes are stored as their map's mean
        return self.index["mean"][rows], self.index["variance"][rows] / share

    def extremes(self, period: Period) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's lowest and highest value. The index is read in blocks, so that memory stays small."""
        rows, lows, highs = self.rows(period), [], []
        for i in range(0, len(rows), 1024):
            index = self.index[rows[i : i + 1024]]
            lows.append((index["offset"] - 32767 * index["scale"]).min(0))
            highs.append((index["offset"] + 32767 * index["scale"]).max(0))
        return np.min(lows, 0), np.max(highs, 0)

    def unchanging(self, period: Period) -> list[Channel]:
        """The channels whose map is the same at every time: by all of their moments, and then by some maps."""
        rows, found = self.rows(period), []
        for column in np.flatnonzero(~np.ptp(self.moments(period), axis=1).any(0)).tolist():
            first, *others = (self.read_map(row, column) for row in [*rows[:2], *spread(rows, 16)])
            if all(np.array_equal(first, other) for other in others):
                found.append(self.channels[column])
        return found

    def statistics(self, period: Period, static: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation over a period, with no area weights: of the channels, then of (S, H, W) maps."""
        means, variances = self.moments(period)
        mean = np.append(means.mean(0), static.mean((1, 2), dtype=np.float64))
        std = np.sqrt(np.append(variances.mean(0) + means.var(0), static.var((1, 2), dtype=np.float64)))
        return mean, np.where(std > 1e-7 * np.abs(mean), std, 1)  # a constant has nothing to scale

    def typical_change(self, period: Period, ahead: int) -> np.ndarray:
        """Each channel's root-mean-square change in 1 to `ahead` steps, as (ahead, C), from up to 256 starts."""
        spans = (self.read(row + np.arange(ahead + 1)) for row in spread(self.samples(period, 1, ahead), 256))
        squares = [(span[1:] - span[0]).square().nanmean((2, 3)).numpy() for span in spans]
        return np.sqrt(np.mean(squares, 0))

    def fingerprint(self, rows: np.ndarray) -> str:
        """Identifies some frames, wherever the store has been moved: by all their moments, then some of their maps."""
        moments, maps = hashlib.sha256(), hashlib.sha256()
        for row in rows:
            moments.update(self.index[row].tobytes())
        for row in spread(rows, 16):
            maps.update(self.frames[row].tobytes())
        return moments.hexdigest()[:16] + maps.hexdigest()[:16]

    def holds(self, period: Period, fingerprint: str) -> bool:
        return self.fingerprint(self.rows(period)).startswith(fingerprint)  # format 1 has only the first half

    def verify(self, row: int, packed: np.ndarray, columns: Any = slice(None)) -> None:
        """Refuse (C, points) values whose means are not the index's. One flipped bit is enough."""
        offset, scale, mean = (self.index[name][row, columns].astype(float) for name in ("offset", "scale", "mean"))
        points = packed.shape[-1]
        sums = packed.sum(-1, dtype=np.int32 if points <= 2**16 else np.int64)
        if not (np.abs(offset + scale * sums / points - mean) <= scale / points / 4 + 1e-14 * np.abs(mean)).all():
            raise UserError(f"the store {self.path} is damaged at {dates(self.times[row])}; copy or convert it again")

    def read_frame(self, row: int, packed: np.ndarray) -> None:
        """Fill (C, points) with a frame's int16 values."""
        os.preadv(self.file.fileno(), [packed.data], row * packed.nbytes)  # where mapping would fault by pages
        if not self.verified[row]:
            self.verify(row, packed)
            self.verified[row] = True

    def fetch(self, rows: np.ndarray, pin: bool = False, each: Callable[..., Iterable] = map) -> list[Tensor]:
        """What `unpack` needs, for an array of rows of any shape. `each` may be a pool's map."""
        packed = torch.empty((*rows.shape, *self.frames.shape[1:]), dtype=torch.int16, pin_memory=pin)
        list(each(self.read_frame, rows.flat, packed.numpy().reshape(rows.size, len(self.channels), -1)))
        index = self.index[rows]
        parts = [torch.from_numpy(index[name].copy())[..., None, None] for name in ("scale", "offset")]
        if self.holes is not None:
            parts.append(torch.from_numpy(self.holes))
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
        """(B, T, C, H, W) fields and (B, T) times on the device for each (B, T) rows, read ahead by threads."""
        with ThreadPoolExecutor(READERS) as pool:

            def fetch(rows: np.ndarray) -> list[Tensor]:
                return [torch.from_numpy(self.times[rows]), *self.fetch(rows, device.type == "cuda", pool.map)]

            asked = time.monotonic()
            for parts in prefetch(fetch, requests, ahead=3):
                self.waited += time.monotonic() - asked
                times, *packed = (upload(part, device) for part in parts)
                yield unpack(*packed), times
                asked = time.monotonic()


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
    holes: Mapping[Channel, np.ndarray | None] | None = None,
    generated: bool = False,
    totals: Sequence[str] | None = None,
) -> None:
    """Begin a store with no frames, in a folder that the caller has locked."""
    version = GENERATED_FORMAT if generated else STORE_FORMAT if holes else 1
    meta = dict(format=version, frames=0, synthetic=synthetic, channels=channels)
    if totals is not None:
        meta["totals"] = totals
    write_meta(path, meta | dict(statics=list(static), latitude=grid.lat.tolist(), longitude=grid.lon.tolist()))
    if holes:
        with atomic(path / "holes.npy") as partial:
            np.save(partial, np.array([holes.get(channel, np.zeros(grid.shape, bool)) for channel in channels]))
    with atomic(path / "static.npy") as partial:
        np.save(partial, np.array(list(static.values()), np.float32).reshape(-1, *grid.shape))
    for name in ("frames.bin", "index.bin"):
        (path / name).write_bytes(b"")


def write_meta(path: Path, meta: dict[str, Any]) -> None:
    with atomic(path / "meta.json") as partial:
        partial.write_text(json.dumps(meta))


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


def main(argv: Sequence[str] | None = None) -> None:
    from workflow import conversion  # all that reads other people's files is outside the core

    conversion.main(argv)


if __name__ == "__main__":
    command(main, LESS_MEMORY)

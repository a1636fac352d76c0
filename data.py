"""Weather files to a store, and a store to batches.

    python data.py FILE_OR_FOLDER... [--out STORE]
    python data.py weatherbench2 [--grid 64x32] [--period 2015:2021]

Conventions for the whole repository:
- fields are (batch, time, channel, latitude, longitude), float32, in physical units;
- latitude runs south to north, and longitude east from 0;
- a time is a whole number of hours since 1970, and frames are 6 hours apart.

A store holds int16 values with an offset and a scale for each frame and channel, so it needs no
first pass, can be appended to, and is unpacked on the device. It holds whole frames only: a missing
or damaged date is a gap in its times. ingest.py reads the users' files; docs/data.md has the format.
"""

import argparse
import fcntl
import hashlib
import json
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

STORE_FORMAT = 1
DEFAULT_STORE = "datasets/era5"
STEP = 6  # hours between frames
READERS = 16  # frames read at once: a disk reaches its rate only with a queue
LESS_MEMORY = "try a smaller --batch-size and, in training, --low-memory, a larger --accum or a smaller --dim"
SYNTHETIC = "SYNTHETIC: a simulated toy planet, not weather"


# ---- Failing well


class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the way out."""


def command(main: Callable[[], object]) -> None:
    """Run a script's main function, turning a user's mistake into a message and a non-zero exit."""
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        sys.exit(f"error: out of memory; {LESS_MEMORY}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f'{error}. In the nanoOtter folder, run: pip install ".[{extra}]"') from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other writers out. The lock dies with the process."""
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(handle)
        raise UserError(f"another process is writing to {folder}; wait for it, or change --out") from None
    try:
        yield
    finally:
        if new and not any(folder.iterdir()):  # a refused command leaves nothing behind
            folder.rmdir()
        os.close(handle)


# ---- Variables, grids and periods


class Variable(NamedTuple):
    short: str  # the name in files from the CDS
    units: str
    kind: str  # "upper" (on pressure levels), "surface" or "static"
    low: float  # values outside low..high cannot be this variable
    high: float


VARIABLES = {  # by WeatherBench name, in the order of a store's channels
    "geopotential": Variable("z", "m2 s-2", "upper", -2e4, 1e6),
    "specific_humidity": Variable("q", "kg kg-1", "upper", -0.01, 0.1),
    "temperature": Variable("t", "K", "upper", 100, 400),
    "u_component_of_wind": Variable("u", "m s-1", "upper", -300, 300),
    "v_component_of_wind": Variable("v", "m s-1", "upper", -300, 300),
    "vertical_velocity": Variable("w", "Pa s-1", "upper", -100, 100),
    "relative_humidity": Variable("r", "%", "upper", -50, 250),
    "vorticity": Variable("vo", "s-1", "upper", -0.1, 0.1),
    "2m_temperature": Variable("t2m", "K", "surface", 150, 360),
    "10m_u_component_of_wind": Variable("u10", "m s-1", "surface", -150, 150),
    "10m_v_component_of_wind": Variable("v10", "m s-1", "surface", -150, 150),
    "mean_sea_level_pressure": Variable("msl", "Pa", "surface", 8e4, 1.2e5),
    "total_precipitation_6hr": Variable("tp", "m", "surface", -0.01, 2),
    "land_sea_mask": Variable("lsm", "1", "static", -0.01, 1.01),
    "geopotential_at_surface": Variable("z", "m2 s-2", "static", -1e4, 1e5),
    "angle_of_sub_gridscale_orography": Variable("anor", "radians", "static", -3.2, 3.2),
    "anisotropy_of_sub_gridscale_orography": Variable("isor", "1", "static", -0.01, 1.01),
    "slope_of_sub_gridscale_orography": Variable("slor", "1", "static", -0.01, 1.01),
}


def is_named(name: str, asked: str) -> bool:
    """Whether `asked` is the long or the short name of the variable `name`."""
    return asked.lower() in (name.lower(), VARIABLES[name].short if name in VARIABLES else None)


class Channel(NamedTuple):
    """One map: a variable at a pressure level, or at the surface."""

    name: str
    level: float | None  # hPa
    units: str

    def __str__(self) -> str:
        return self.name if self.level is None else f"{self.name} {self.level:g} hPa"


@dataclass(frozen=True, eq=False)
class Grid:
    """A global latitude-longitude grid, in degrees."""

    lat: np.ndarray
    lon: np.ndarray

    @staticmethod
    def regular(columns: int, rows: int) -> "Grid":
        """WeatherBench's grids: an odd number of rows includes the poles, an even number does not."""
        edge = 90 if rows % 2 else 90 - 90 / rows
        return Grid(np.linspace(-edge, edge, rows), np.arange(columns) * 360 / columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lat), len(self.lon)

    def __str__(self) -> str:
        return f"{len(self.lon)}x{len(self.lat)}"

    def describe(self) -> str:
        lat, lon = self.lat, self.lon
        return f"{self} (latitude {lat[0]:g} to {lat[-1]:g}, longitude {lon[0]:g} to {lon[-1]:g})"

    def matches(self, other: "Grid") -> bool:
        pairs = (self.lat, other.lat), (self.lon, other.lon)
        return self.shape == other.shape and all(np.abs(a - b).max() < 1e-3 for a, b in pairs)

    def edges(self) -> np.ndarray:
        """The sine of latitude at the rows' edges: its differences are proportional to cell areas."""
        return np.sin(np.deg2rad([-90, *(self.lat[1:] + self.lat[:-1]) / 2, 90]))

    def area(self) -> np.ndarray:
        """Each row's cell area, as (latitude, 1) with mean 1."""
        area = np.diff(self.edges())
        return (area / area.mean())[:, None]


def hours(time: Any) -> np.ndarray:
    return np.asarray(time, "datetime64[h]").astype(np.int64)


def dates(time: Any) -> np.ndarray:
    return np.asarray(time, np.int64).astype("datetime64[h]")


class Period(NamedTuple):
    first: int
    last: int  # included

    @staticmethod
    def parse(text: str) -> "Period":
        """A year, month, day or hour, or two of them around a colon. Both ends are included, whole."""
        ends = text.split(":")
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


def list_times(times: np.ndarray, most: int = 20) -> str:
    """Sorted times as text, with consecutive frames joined into periods."""
    runs = np.split(times, np.flatnonzero(np.diff(times) > STEP) + 1)
    more = f" and {len(runs) - most} more" if len(runs) > most else ""
    return ", ".join(str(Period.spanning(run)) for run in runs[:most]) + more


# ---- The store


def index_dtype(channels: int) -> np.dtype:
    """One record of index.bin: a frame's time, and each channel's packing and moments."""
    packing = [(name, "<f4", (channels,)) for name in ("offset", "scale")]
    moments = [(name, "<f8", (channels,)) for name in ("mean", "variance")]
    return np.dtype([("time", "<i8"), *packing, *moments])


def pack(time: int, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A (channel, latitude, longitude) frame as its index record and its int16 values."""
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


class Store:
    """A store on disk, memory-mapped. A `row` is a frame's position in it."""

    def __init__(self, path: str | Path, unfinished: bool = False) -> None:
        """With `unfinished`, include what an interrupted conversion wrote, so as to continue it."""
        self.path = path = Path(path)
        if not (path / "meta.json").is_file():
            raise UserError(f"there is no store at {path}; make one with data.py, or name another with --data")
        try:
            meta = json.loads((path / "meta.json").read_text())
            if meta["format"] != STORE_FORMAT:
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
            self.frames = np.memmap(
                path / "frames.bin", "<i2", "r", shape=(count, len(self.channels), *self.grid.shape)
            )
            self.static = np.load(path / "static.npy")
        except (ValueError, KeyError, EOFError) as error:
            raise UserError(f"the store {path} is damaged ({error}); copy or convert it again") from error
        self.times = np.array(self.index["time"])
        self.waited = 0.0  # seconds that `batches` has kept its consumers waiting

    def rows(self, period: Period) -> np.ndarray:
        return np.flatnonzero(period.holds(self.times))

    def part(self, period: Period) -> Period | None:
        """The part of a period that the store covers, if any."""
        rows = self.rows(period)
        return Period.spanning(self.times[rows]) if len(rows) else None

    def period(self, text: str) -> Period:
        if part := self.part(Period.parse(text)):
            return part
        raise UserError(f"{self.path} holds nothing of {text}; it covers {Period.spanning(self.times)}")

    def unbroken(self, rows: np.ndarray, before: int, after: int) -> np.ndarray:
        """Those rows that have `before` frames behind them and `after` ahead, with no gap."""
        rows = rows[(rows >= before) & (rows + after < len(self.times))]
        return rows[self.times[rows + after] - self.times[rows - before] == STEP * (before + after)]

    def columns(self, channels: Sequence[Channel]) -> list[int]:
        if missing := [f"{c} ({c.units})" for c in channels if c not in self.channels]:
            raise UserError(f"{self.path} lacks {', '.join(missing)}; name the model's store with --data")
        return [self.channels.index(channel) for channel in channels]

    def statistics(self, period: Period) -> tuple[np.ndarray, np.ndarray]:
        """Mean and standard deviation over a period: of the channels, then of the static fields."""
        index = self.index[self.rows(period)]
        mean = np.append(index["mean"].mean(0), self.static.mean((1, 2), dtype=np.float64))
        variance = index["variance"].mean(0) + index["mean"].var(0)
        std = np.sqrt(np.append(variance, self.static.var((1, 2), dtype=np.float64)))
        return mean, np.where(std > 1e-7 * np.abs(mean), std, 1)  # a constant has nothing to scale

    def typical_change(self, period: Period) -> np.ndarray:
        """Each channel's root-mean-square change in 6 hours, from up to 256 pairs of frames across a period."""
        rows = spread(self.unbroken(self.rows(period)[:-1], 0, 1), 256)
        square = np.mean(
            [self.read(row + np.arange(2)).diff(dim=0).square().mean((0, 2, 3)).numpy() for row in rows], 0
        )
        return np.sqrt(np.where(square > 0, square, 1))

    def fingerprint(self, rows: np.ndarray) -> str:
        """Identifies the contents of some frames, wherever the store has been moved."""
        return hashlib.sha256(self.index[rows].tobytes()).hexdigest()[:16]

    def fetch(self, rows: np.ndarray, pin: bool = False, each: Callable[..., Iterable] = map) -> list[Tensor]:
        """Packed values, scales and offsets for an array of rows of any shape. `each` may be a pool's map."""
        packed = torch.empty((*rows.shape, *self.frames.shape[1:]), dtype=torch.int16, pin_memory=pin)
        frames = packed.numpy().reshape(rows.size, -1)
        with (self.path / "frames.bin").open("rb") as file:  # one request a frame, where mapping would fault by pages
            list(each(lambda row, frame: os.preadv(file.fileno(), [frame], row * frame.nbytes), rows.flat, frames))
        index = self.index[rows]
        parts = [torch.from_numpy(index[name].copy())[..., None, None] for name in ("scale", "offset")]
        return [packed, *(part.pin_memory() if pin else part for part in parts)]

    def read(self, rows: np.ndarray) -> Tensor:
        return unpack(*self.fetch(rows))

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
            f"store   {self.path}, {size_text(self.frames.nbytes)}" + f" ({SYNTHETIC})" * self.synthetic,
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


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def spread(values: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of the values, evenly spaced."""
    return values[np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)]


def unpack(packed: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return packed.float().mul_(scale).add_(offset)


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


def create_store(
    path: Path, grid: Grid, channels: Sequence[Channel], static: dict[Channel, np.ndarray], synthetic: bool = False
) -> None:
    """Begin a store with no frames, in a folder that the caller has locked."""
    meta = dict(format=STORE_FORMAT, frames=0, synthetic=synthetic, channels=channels, statics=list(static))
    write_meta(path, meta | dict(latitude=grid.lat.tolist(), longitude=grid.lon.tolist()))
    with atomic(path / "static.npy") as partial, partial.open("wb") as file:
        np.save(file, np.array(list(static.values()), np.float32).reshape(-1, *grid.shape))
    for name in ("frames.bin", "index.bin"):
        (path / name).write_bytes(b"")


def write_meta(path: Path, meta: dict[str, Any]) -> None:
    with atomic(path / "meta.json") as partial:
        partial.write_text(json.dumps(meta))


def begun(path: Path) -> Store | None:
    """What a folder holds of a store, finished or not; None if it has no frames and is free to use."""
    try:
        meta = json.loads((path / "meta.json").read_text())
        finished, record = meta["frames"], index_dtype(len(meta["channels"]))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        if any(not file.name.startswith(".") for file in path.iterdir()):
            raise UserError(f"{path} holds other files and is not a store; choose another --out") from None
        return None
    if finished:
        Store(path)  # refuses a damaged store, which appending would hide
    written = (path / "index.bin").exists() and (path / "index.bin").stat().st_size >= record.itemsize
    return Store(path, unfinished=True) if written else None


def append(path: Path, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> int:
    """Add blocks of (times, frames) to a store that the caller has locked. Returns its new length.

    A frame reaches the disk before its index record does, so the index says where to continue after
    a kill. Readers go by meta.json's count, which changes last.
    """
    meta = json.loads((path / "meta.json").read_text())
    record_bytes = index_dtype(len(meta["channels"])).itemsize
    frame_bytes = 2 * len(meta["channels"]) * len(meta["latitude"]) * len(meta["longitude"])
    with (path / "index.bin").open("ab") as index, (path / "frames.bin").open("ab") as values:
        count = index.tell() // record_bytes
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


def split(
    store: Store, train: str | None = None, val: str | None = None, validate: bool = True
) -> dict[str, Period | None]:
    """The training, validation and test periods. Those not given follow WeatherBench where they can.

    With `train` alone, validation takes half of what follows it, unless `validate` is off.
    """
    times = store.times
    past, year_2020, year_2021 = (store.part(Period.parse(text)) for text in ("1979:2019", "2020", "2021"))
    standard = past and year_2020 and year_2021

    def span(chosen: np.ndarray) -> Period | None:
        return Period.spanning(chosen) if len(chosen) else None

    if not train and not val:
        if standard:
            return dict(train=past, val=year_2021, test=year_2020)
        parts = np.split(times, [max(1, len(times) * 8 // 10), max(1, len(times) * 9 // 10)])
        return dict(zip(("train", "val", "test"), map(span, parts), strict=True))

    validation = store.period(val) if val else None
    if train:
        training = store.period(train)
    else:
        assert validation
        default = past if past and year_2020 else Period.spanning(times)
        if default.first >= validation.first:
            raise UserError(f"nothing comes before --val {val} to train on; give --train")
        training = Period.spanning(times[default.holds(times) & (times < validation.first)])
    if training.overlaps(validation):
        raise UserError(f"the training period {training} overlaps the validation period {validation}")

    later = times[times > max(training.last, validation.last if validation else training.last)]
    if year_2020 and not year_2020.overlaps(training) and not year_2020.overlaps(validation):
        spare = year_2021 if year_2021 and not year_2021.overlaps(training) else span(later[later < year_2020.first])
        return dict(train=training, val=validation or spare, test=year_2020)
    if validate and not validation:
        validation, later = span(later[: len(later) // 2]), later[len(later) // 2 :]
    return dict(train=training, val=validation, test=span(later))


# ---- The command


class Parser(argparse.ArgumentParser):
    """Shows a script's docstring as written, and reports a wrong flag in one line."""

    def __init__(self, doc: str | None) -> None:
        usage_paragraphs = "\n\n".join((doc or "").split("\n\n")[:2])
        super().__init__(description=usage_paragraphs, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> Any:
        raise UserError(f"{message} (see --help)")


def number(kind: type, low: float, high: float = sys.float_info.max) -> Callable[[str], Any]:
    """An argparse type for a finite number from `low` to `high`."""

    def parse(text: str) -> Any:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be at least {low}" + f" and at most {high}" * (high < 1e300))
        return value

    parse.__name__ = kind.__name__  # argparse names the type when it rejects a value
    return parse


def lead_hours(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) % STEP or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive multiple of {STEP}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> None:
    import ingest  # here, so that training never loads the file readers

    parser = Parser(__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="netCDF, GRIB, Zarr or zip files; or `weatherbench2`")
    add("--out", default=DEFAULT_STORE, metavar="STORE", help="the store to make, continue or extend (%(default)s)")
    add("--vars", nargs="+", metavar="NAME", help="long or short names (Otter's if all are there, else every one)")
    add("--levels", nargs="+", type=number(float, 0), metavar="HPA", help="pressure levels to keep")
    add("--period", metavar="P", help="such as 2020 or 1979:2019 (everything; for weatherbench2, 1979:2021)")
    add("--grid", metavar="LONxLAT", help="regrid conservatively, such as to 240x121 or 64x32")
    add("--mirror", metavar="URL", help="a folder that holds weatherbench2's Zarr stores, in place of the bucket")
    args = parser.parse_args(argv)
    ingest.convert(args.inputs, Path(args.out), args.vars, args.levels, args.period, args.grid, args.mirror)
    print(Store(args.out).summary())


if __name__ == "__main__":
    import data  # ingest.py raises this module's UserError, not __main__'s copy of it

    data.command(data.main)

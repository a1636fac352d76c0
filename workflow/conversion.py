"""Convert weather files to a store, or continue or extend one.

    python data.py FILE_OR_FOLDER... [--out STORE]
    python data.py weatherbench2 [--grid 64x32] [--period 2015:2021]
    python data.py ecmwf --period 2026-10

formats/ reads the files, and data.py writes the store. Frames that are stored already are never rewritten.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr
from tqdm import tqdm

from data import DEFAULT_STORE, Store, append, create_store, index_dtype, prefetch
from formats.downloads import OpenData, open_source
from formats.fields import Field, canonical, keep_names
from formats.frames import Reader, disagree, holes_by_channel
from support.cli import MIRROR, REAL, Parser
from support.errors import UserError, listed, size_text
from support.files import atomic, check_disk, check_writable, locked
from support.grids import Grid
from support.hardware import memory
from support.periods import STEP, Period, dates, list_times
from support.variables import Channel, marked, named_channels
from workflow.choosing import common_times, leave_out, select, settle_holes, usable, whole_frames

LOOSE_HOURS = "hours.npz"  # hourly totals after the last frame, which the next month's first frame needs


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


def check_room(out: Path, channels: int, grid: Grid, frames: int) -> int:
    """The bytes that these frames will take, if the disk and the memory have room."""
    values = channels * math.prod(grid.shape)
    if 24 * values > memory():  # a few float32 copies are alive at once
        raise UserError(f"one {grid} frame needs {size_text(24 * values)} of memory; choose a coarser --grid")
    size = frames * (2 * values + index_dtype(channels).itemsize)
    check_disk(str(out), size, out, "choose a shorter --period, a coarser --grid or another --out")
    return size


def frames_to_keep(store: Store, finished: int, reader: Reader, times: np.ndarray) -> int:
    """How many of a store's frames these files leave standing. They may overrule only an unfinished conversion's."""
    later = f"add only later dates with a --period from {dates(store.times[finished - 1] + STEP)}"
    advice = f"{later} or, to make a new store, choose another --out"
    if not finished and store.times[0] not in times:
        first = dates(store.times[0])
        raise UserError(f"{store.path} is an unfinished store from {first}; continue it, or change --out")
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
    stored = store.static_fields()
    for channel, values in static.items():
        if channel not in stored or disagree(stored[channel], values, np.ptp(values) / 1e3):
            raise UserError(f"{store.path} does not have this {channel}; leave it out with --vars or, {advice}")


def check_joins(reader: Reader, end: int, times: np.ndarray) -> None:
    """Refuse to leave a gap after a store's end only because the next frame's earlier hours are in another file."""
    for field in reader.uses:
        skipped = end + STEP not in times and end + 2 * STEP in times
        if skipped and field.hourly and end + STEP in np.asarray(field.times):
            raise UserError(f"{dates(end + STEP)} needs the 6 hours of {field.name} before it; add their file")


def loose_hours(reader: Reader, after: int) -> dict[str, np.ndarray]:
    """The hourly totals that follow the frame at `after`, and belong to the next one, by "column time"."""
    loose: dict[str, np.ndarray] = {}
    for field in reader.uses:
        if field.hourly and field.times is not None:
            steps = np.flatnonzero((after < field.times) & (field.times < after + STEP))
            loose |= {f"{column} {field.times[step]}": values for step, column, values in reader.maps(field, steps)}
    return dict(sorted(loose.items()))


def loose_fields(loose: Mapping[str, np.ndarray], channels: Sequence[Channel], grid: Grid, source: str) -> list[Field]:
    """`loose_hours` as fields again."""
    found = []
    for key, values in loose.items():
        column, time = map(int, key.split())
        variable = ("latitude", "longitude"), values, dict(units=channels[column].units, summed_hours=1)
        coords = dict(time=dates(time).astype("datetime64[ns]"), latitude=grid.lat, longitude=grid.lon)
        found += canonical(xr.Dataset({channels[column].name: variable}, coords), source)
    return usable(found, None)


def times_within(reader: Reader, periods: Sequence[Period]) -> np.ndarray:
    """The times that every channel has, in any of these periods. With none, all of them."""
    parts = [common_times(reader, period) for period in periods] or [common_times(reader, None)]
    return np.unique(np.concatenate(parts))


def write_store(
    fields: list[Field],
    out: Path,
    names: Sequence[str] | None,
    levels: Sequence[float] | None,
    periods: Sequence[Period],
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
        for field in fields:  # files in an older layout may not say that it is a total
            field.summed = field.summed or int(field.name in store.totals)
    grid = Reader(fields, channels + statics, grid).grid  # checks every file's grid and units before any is read
    check_room(out, len(channels), grid, frames=0)
    static = Reader(fields, statics, grid).static() if statics else {}
    leave_out([channel for channel in statics if channel not in static], bool(names), "it has NaN")
    if store:
        check_continues(store, grid, static)
        if (out / LOOSE_HOURS).exists():
            fields = fields + loose_fields(np.load(out / LOOSE_HOURS), channels, grid, str(out))
    reader = Reader(fields, channels, grid, holes_by_channel(channels, store.holes) if store else None)
    times = times_within(reader, periods)
    if periods:
        print(f"the files cover {Period.spanning(times)} of the period")

    keep = frames_to_keep(store, finished, reader, times) if store else 0
    last = None  # the time and values of the frame that the new ones follow
    if store and keep:
        last = int(store.times[keep - 1]), store.read(np.array([keep - 1]))[0].numpy()
        check_joins(reader, last[0], times)
        times = times[times > last[0]]
        print(f"{out} has {keep:,} frames, up to {dates(last[0])}; they stay as they are")
    size = check_room(out, len(channels), grid, len(times))
    print(f"{len(times):,} frames of {len(channels)} channels to write: {size_text(size)} on disk", flush=True)
    if reader.remote:
        download = 4 * len(times) * len(channels) * math.prod(fields[0].grid.shape)
        print(f"the download is about {size_text(download)} before compression", flush=True)
    if not store:
        reader = settle_holes(reader, times, bool(names))
        times = times_within(reader, periods) if reader.channels != channels else times
        totals = [reader.channels[column].name for column in sorted(reader.totals)]
        create_store(out, grid, reader.channels, static, holes=reader.holes, totals=totals)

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
    if loose := loose_hours(reader, Store(out).times[-1]):
        with atomic(out / LOOSE_HOURS) as partial:
            np.savez(partial, allow_pickle=False, **loose)


def summary(store: Store) -> str:
    low, high = store.extremes(Period.spanning(store.times))
    low, high = np.append(low, store.static.min((1, 2))), np.append(high, store.static.max((1, 2)))
    gaps = np.setdiff1d(np.arange(store.times[0], store.times[-1], STEP), store.times)
    lines = [
        marked(f"store   {store.path}, {size_text(store.frames.nbytes)}", store.synthetic),
        f"grid    {store.grid.describe()}",
        f"period  {Period.spanning(store.times)} UTC, {len(store.times):,} frames",
        f"gaps    {f'{len(gaps):,} frames: {list_times(gaps)}' if len(gaps) else 'none'}",
        f"{'variable':40}{'units':>10}{'min':>14}{'max':>14}  levels (hPa)",
    ]
    every = store.channels + store.statics
    for name in dict.fromkeys(channel.name for channel in every):
        own = [i for i, channel in enumerate(every) if channel.name == name]
        levels = " ".join(f"{every[i].level:g}" for i in own if every[i].level is not None)
        where = "static" if every[own[0]] in store.statics else levels or "surface"
        lines.append(f"{name:40}{every[own[0]].units:>10}{low[own].min():14.6g}{high[own].max():14.6g}  {where}")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="netCDF, GRIB, Zarr or zip files; `weatherbench2`; `ecmwf`")
    add("--out", type=Path, help=f"the store to make or extend ({DEFAULT_STORE}; for ecmwf, datasets/analyses)")
    add("--vars", nargs="+", metavar="NAME", help="long or short names (Otter's if all are there, else every one)")
    add("--levels", nargs="+", type=REAL, metavar="HPA", help="pressure levels to keep")
    dates_help = "such as 2020 or 1979:2019; may be repeated (everything; for weatherbench2, 1979:2021)"
    add("--period", action="append", default=[], metavar="P", help=dates_help)
    add("--grid", metavar="LONxLAT", help="regrid conservatively, such as to 240x121 or 64x32")
    add("--mirror", metavar="URL", help=MIRROR)
    args = parser.parse_args(argv)

    inputs, periods, grid = args.inputs, [*map(Period.parse, args.period)], args.grid and Grid.parse(args.grid)
    out = args.out or Path("datasets/analyses" if inputs == ["ecmwf"] else DEFAULT_STORE)  # they are not ERA5
    if inputs == ["weatherbench2"]:
        periods = periods or [Period.parse("1979:2021")]
    elif inputs == ["ecmwf"]:
        if not periods:
            raise UserError("`python data.py ecmwf` needs a --period, such as 2026-10-01:2026-10-03")
        check_writable(out)
        server = OpenData(named_channels(args.vars, args.levels), args.mirror)
        inputs = [file for period in periods for file in server.period(period)]  # all, before the store takes any
        grid = grid or Grid.parse("240x121")
    elif args.mirror:
        raise UserError("--mirror goes with `weatherbench2` or `ecmwf` only")
    with open_source(inputs, grid, args.mirror) as found, locked(out):
        write_store(usable(found, args.vars), out, args.vars, args.levels, periods, grid)
    print(summary(Store(out)))

"""Forecast from an analysis, and write it as netCDF, as GRIB, or as a table for some places.

    python forecast.py RUN ecmwf                                 from ECMWF's latest open analysis
    python forecast.py RUN weatherbench2 --start 2020-07-01T00   from ERA5
    python forecast.py RUN FILE_OR_FOLDER...                     from your own files, or a store
    python forecast.py RUN ecmwf --at Lima=-12.05,-77.04         a CSV for one city

The files may be in any layout that data.py reads, and need only the model's variables over its
18 hours of history (6 for FuXi). Static fields come from the checkpoint. From Python, `forecast`
takes a dataset or the same sources, and returns a dataset.
"""

import bisect
import math
import shutil
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

from data import Store
from formats.downloads import ATTRIBUTION, OpenData, open_source
from formats.fields import Field, Unusable, canonical, keep_names, usable
from formats.forecasts import LEAD, SUFFIXES, as_dataset, is_forecast, parse_places, write
from formats.forecasts import at as at
from formats.frames import Reader, check_orientation, common_times, holes_by_channel
from formats.grib import MOST_MEMBERS, PARAMETERS
from model import Forecaster, ensemble_size, load
from support.cli import Parser, command, inference_flags, lead_hours
from support.cost import check_members
from support.errors import UserError, listed, needs_extra, size_text
from support.files import atomic
from support.grids import Grid
from support.hardware import check_fits, pick_device
from support.periods import STEP, dates, list_times, parse_start
from support.runs import run_name
from support.variables import SYNTHETIC, marked

Analysis = xr.Dataset | str | Path | Sequence[str | Path]
Start = str | datetime | np.datetime64 | None
LESS_MEMORY = "ask for fewer --members, or another --device or --precision"


class Initial(NamedTuple):
    frames: np.ndarray  # (T, C, H, W)
    time: int  # of the last one
    grid: Grid  # the model's, with the analysis's own coordinates if it is on that


# ---- The analysis


def history_times(model: Forecaster, held: np.ndarray, start: Start) -> np.ndarray:
    """The times of the model's input frames, ending at `start` or at the latest time held."""
    time = int(held[-1]) if start is None else parse_start(start)
    times = time + STEP * np.arange(1 - model.history, 1)
    if len(missing := np.setdiff1d(times, held)):
        raise UserError(
            f"a forecast from {dates(time)} needs every 6 hours from {dates(times[0])}, "
            f"and {list_times(missing)} is missing; add it, or give another --start"
        )
    return times


def from_files(model: Forecaster, contents: Sequence[Field | Unusable], start: Start) -> Initial:
    fields = [field for field in usable(contents, [c.name for c in model.inputs]) if field.times is not None]
    keep_names(fields, model.inputs)
    held = {channel for field in fields for channel in field.channels()}
    if missing := [channel for channel in model.inputs if channel not in held]:
        raise UserError(f"the model needs {', '.join(f'{c} ({c.units})' for c in missing)}, which the analysis lacks")
    holes = holes_by_channel(model.channels, None if model.holes is None else model.holes.cpu().numpy())
    reader = Reader(fields, model.inputs, model.grid, dict.fromkeys(holes))
    for grid in {str(field.grid): field.grid for field in reader.uses if not field.grid.matches(model.grid)}.values():
        print(f"regridding from {grid.describe()} to {model.grid.describe()}")
    held_times = common_times(reader, None)

    def has_nan(i: int) -> bool:
        return not reader.read(held_times[i : i + 1])[1].all()

    if start is None and has_nan(len(held_times) - 1):  # a store may be padded, for dates that are yet to come
        held_times = held_times[: max(1, bisect.bisect_left(range(len(held_times)), True, key=has_nan))]
        print(f"passed over the times after {dates(held_times[-1])}, which have NaN")
    times = history_times(model, held_times, start)
    frames, found = reader.read(times)
    if not found.all():
        row, column = np.argwhere(~found)[0]
        raise UserError(f"{model.inputs[column]} has NaN at {dates(times[row])}; mend it, or give another --start")
    return Initial(frames, int(times[-1]), reader.grid)


def from_store(model: Forecaster, store: Store, start: Start) -> Initial:
    if not store.grid.matches(model.grid):
        raise UserError(f"the model is for the grid {model.grid.describe()}, not {store.grid.describe()}")
    times = history_times(model, store.times, start)
    frames = store.read(np.searchsorted(store.times, times))[:, store.columns(model.inputs)]
    return Initial(frames.numpy(), int(times[-1]), store.grid)


def check_familiar(model: Forecaster, frames: np.ndarray) -> None:
    """Refuse inputs far from the training data, as wrong units or an empty field make them."""
    for channel, maps in zip(model.inputs, frames.swapaxes(0, 1), strict=True):
        maps = maps.astype(np.float64)
        mean, std = (x[model.channels.index(channel)].item() for x in (model.mean, model.std))
        distance = np.sqrt(np.nanmean((maps - mean) ** 2, (1, 2))).max() / std
        variation = np.nanstd(maps, (1, 2)).min() / std
        if distance > 6 or (variation < 0.02 and std != 1):  # a channel that was constant in training has std 1
            raise UserError(
                f"{channel} has mean {np.nanmean(maps):.4g} and standard deviation {variation * std:.4g}, "
                f"but {mean:.4g} and {std:.4g} {channel.units} in training; check that field"
            )


def initial_frames(model: Forecaster, analysis: Analysis, start: Start, mirror: str | None = None) -> Initial:
    """The model's history, checked."""
    if isinstance(analysis, xr.Dataset):
        frames, time, grid = from_files(model, canonical(analysis.copy(), "the analysis"), start)
    else:
        paths = [analysis] if isinstance(analysis, str | Path) else list(analysis)
        if paths == ["ecmwf"]:
            asked = None if start is None else parse_start(start)
            files, time = OpenData(model.inputs, mirror).history(model.history, asked)
            paths, start = list(files), str(dates(time))
        elif paths == ["weatherbench2"] and start is None:
            raise UserError("a forecast from weatherbench2 needs a --start, such as 2020-07-01T00")
        if len(paths) == 1 and Path(paths[0], "index.bin").exists():
            frames, time, grid = from_store(model, Store(paths[0]), start)
        else:
            with open_source(paths, model.grid, mirror) as found:
                frames, time, grid = from_files(model, found, start)
    check_familiar(model, frames)
    for i in range(1, len(frames)):
        check_orientation(frames[i - 1], frames[i], model.inputs, time - STEP * (len(frames) - 1 - i))
    whole = np.zeros((len(frames), len(model.channels), *model.grid.shape), np.float32)  # the rest is never seen
    whole[:, [model.channels.index(channel) for channel in model.inputs]] = frames
    return Initial(whole, time, grid)


# ---- The forecast


def forecast_bytes(model: Forecaster, hours: int, members: int) -> int:
    if hours <= 0 or hours % STEP:
        raise UserError(f"the lead must be a positive multiple of {STEP} hours")
    return 4 * hours // STEP * members * len(model.channels) * math.prod(model.grid.shape)


def attributes(model: Forecaster, name: str, from_ecmwf: bool) -> dict[str, Any]:
    record = model.record.shareable()
    attrs = dict(title=SYNTHETIC if record.synthetic else "Forecast", synthetic=int(record.synthetic), model=name)
    attrs |= dict(source=f"nanoOtter, {model.design.arch}", trained_on=" ".join(map(str, record.trained_on)))
    if model.identity:
        attrs["checkpoint"] = model.identity
    if record.source:
        attrs["weights"] = "derived from {repository} {revision}, licence {licence}".format(**record.source)
    if from_ecmwf:
        attrs["attribution"] = ATTRIBUTION
    return attrs


@torch.no_grad()
def leads(
    model: Forecaster, initial: Initial, hours: int, members: int, seed: int, attrs: dict[str, Any]
) -> Iterator[xr.Dataset]:
    """Yield the forecast a lead at a time."""
    past, start = torch.from_numpy(initial.frames)[None].to(model.device), initial.time
    holes = model.with_holes(past[0]).isnan().any(0)
    rollout = model.ensemble(past, np.array([start]), hours // STEP, members, seed)
    for lead, (frame,) in zip(range(STEP, hours + 1, STEP), rollout, strict=True):
        if not (frame.isfinite() | holes).all():
            raise UserError(f"the forecast is not finite at {lead} h; ask for less, or fine-tune with --rollout")
        dataset = as_dataset(frame.cpu().numpy(), model.channels, initial.grid, start, lead).assign_attrs(attrs)
        for channel, values in zip(model.statics, model.static, strict=True):
            if channel.name == "land_sea_mask":
                dataset.coords[channel.name] = ("latitude", "longitude"), values.cpu().numpy(), dict(units="1")
        yield dataset if model.design.is_ensemble else dataset.squeeze("number", drop=True)


def forecast(
    checkpoint: str | Path | Forecaster,
    analysis: Analysis,
    start: Start = None,
    lead_hours: int = 240,
    members: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    precision: str | torch.dtype | None = None,
) -> xr.Dataset:
    """The whole forecast, in memory, from the latest time in `analysis` or from `start`.

    A loaded model runs where and as it is, unless `device` or `precision` says otherwise. It is never changed.
    """
    if isinstance(checkpoint, str | Path):
        model, name = load(checkpoint).place(pick_device(device), precision, checkpoint), run_name(checkpoint)
    else:
        model, name = checkpoint, checkpoint.design.arch
        if device or precision:
            model = model.twin().place(pick_device(device or model.device), precision)
    members = ensemble_size([model], members)
    size = 2 * forecast_bytes(model, lead_hours, members)  # the leads, and then the whole
    check_fits(size, torch.device("cpu"), "these leads and members", "ask for fewer, or run forecast.py to a file")
    check_members([model], members, 1, "ask for fewer")
    initial = initial_frames(model, analysis, start)
    attrs = attributes(model, name, isinstance(analysis, str) and analysis == "ecmwf")
    parts = list(leads(model, initial, lead_hours, members, seed, attrs))
    whole = xr.concat(parts, LEAD, data_vars="all", coords="minimal", compat="override")
    return xr.decode_cf(whole, decode_timedelta=True)


def output_kind(out: Path, model: Forecaster, members: int, places: bool) -> str:
    """The format that a file's name asks for, if this forecast can be written in it."""
    if not (kind := SUFFIXES.get(out.suffix.lower())):
        raise UserError(f"--out {out} does not name a format; end it in .nc, .grib2 or .csv")
    if places != (kind == "csv"):
        raise UserError("--at and an --out that ends in .csv go together; give both, or neither")
    if kind == "grib":
        with needs_extra("grib"):
            import eccodes  # noqa: F401
        if members > MOST_MEMBERS:
            raise UserError(f"GRIB numbers at most {MOST_MEMBERS} members; ask for fewer --members, or write netCDF")
        lacking = list(dict.fromkeys(channel.name for channel in model.channels if channel.name not in PARAMETERS))
        if len(lacking) == len({channel.name for channel in model.channels}):
            raise UserError(f"GRIB has no standard parameter for {listed(lacking)}; write netCDF")
        if lacking:
            print(f"left out, as GRIB has no standard parameter for them: {listed(lacking)}")
    return kind


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a run folder or its model.pt")
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="files that data.py reads, a store, ecmwf or weatherbench2")
    add("--mirror", metavar="URL", help="a copy of weatherbench2's bucket; for ecmwf, also aws, azure or google")
    add("--start", metavar="TIME", help="in UTC, such as 2026-02-01T12 (the latest time in the files)")
    add("--lead-hours", type=lead_hours, default=240, metavar="H", help="the longest lead (%(default)s)")
    inference_flags(parser)
    add("--at", nargs="+", action="extend", metavar="NAME=LAT,LON", help="places for a CSV; west is negative")
    add("--out", type=Path, metavar="FILE", help=".nc, .grib2 or .csv; replaces only a forecast (forecasts/START.nc)")
    args = parser.parse_args(argv)

    places, model = parse_places(args.at or []), load(args.checkpoint)
    out = args.out or Path("forecasts", "START.csv" if places else "START.nc")
    members = ensemble_size([model], args.members)
    kind = output_kind(out, model, members, bool(places))
    size = forecast_bytes(model, args.lead_hours, members)
    if places:  # a row is at most about 350 bytes, whatever the members
        size = 350 * len(places) * len(model.channels) * args.lead_hours // STEP
    free = shutil.disk_usage(next(folder for folder in out.resolve().parents if folder.exists())).free
    if size > free:
        raise UserError(
            f"the forecast is {size_text(size)}, with {size_text(free)} free; ask for fewer leads or members"
        )
    initial = initial_frames(model, args.inputs, args.start, args.mirror)
    out = args.out or out.with_stem(str(dates(initial.time)))
    if out.exists() and not (args.out and is_forecast(out, kind)):
        raise UserError(f"{out} exists already; choose a file with --out, which may be new or an earlier forecast")

    model.place(pick_device(args.device), args.precision, args.checkpoint)
    check_members([model], members, 1, LESS_MEMORY)
    model.speed_up(args.compile, model.passes(args.lead_hours // STEP), members)
    attrs = attributes(model, run_name(args.checkpoint), args.inputs == ["ecmwf"])
    parts = leads(model, initial, args.lead_hours, members, args.seed, attrs)
    with atomic(out, replace=bool(args.out)) as partial:
        write(iter(tqdm(parts, "forecast", args.lead_hours // STEP, unit="step", disable=None)), partial, kind, places)
    print(marked(f"wrote {out}: {args.lead_hours} h from {dates(initial.time)} UTC", model.record.synthetic))
    if "attribution" in attrs:
        print(attrs["attribution"])


if __name__ == "__main__":
    command(main, LESS_MEMORY)

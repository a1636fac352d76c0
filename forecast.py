"""Forecast from an analysis, and write it as netCDF, as GRIB, or as a table for some places.

    python forecast.py RUN ecmwf                                 from ECMWF's latest open analysis
    python forecast.py RUN weatherbench2 --start 2020-07-01T00   from ERA5
    python forecast.py RUN FILE_OR_FOLDER...                     from your own files, or a store
    python forecast.py RUN ecmwf --at Lima=-12.05,-77.04         a CSV for one city
    python forecast.py ENSEMBLE ecmwf --event 'msl<99000'        also the probability of that event
    python forecast.py RUN ecmwf --at towns.csv --out 'out/{start}.nc' --out 'out/{start}.csv'   if there is a new run

The files may be in any layout that data.py reads, and need only the model's variables over its
18 hours of history (6 for FuXi). Static fields come from the checkpoint. From Python, `forecast`
takes a dataset or the same sources, and returns a dataset.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from tqdm import tqdm

from data import Store, is_store
from formats.downloads import ATTRIBUTION, OpenData, open_source
from formats.fields import Field
from formats.forecast_files import ForecastFiles
from formats.forecasts import Layout, joined, write
from formats.places import interpolate, parse_places
from model import Forecaster, check_members_fit, ensemble_size, forecast_members, load
from support.cli import MIRROR, REAL, Parser, command, inference_flags
from support.errors import UserError, listed
from support.grids import parse_region
from support.hardware import Device, Precision, check_fits, pick_device
from support.periods import STEP, dates, lead_steps, parse_start
from support.runs import run_name
from support.variables import SYNTHETIC, labels, limits, marked, parse_events, picked
from train import out_of_season
from workflow.analysis import Analysis, Initial, Start, initial_frames
from workflow.outputs import Outputs
from workflow.rounding import place_for

LESS_MEMORY = "ask for fewer --members, or another --device or --precision"


# ---- The forecast


def layout_of(model: Forecaster, initial: Initial, name: str, from_ecmwf: bool, seed: int) -> Layout:
    record = model.record.shareable()
    attrs: dict[str, Any] = dict(title=SYNTHETIC if record.synthetic else "Forecast", synthetic=int(record.synthetic))
    attrs |= dict(model=name, source=f"nanoOtter, {model.design.arch}", precision=model.precision_name)
    attrs["trained_on"] = " ".join(map(str, record.trained_on))
    if model.identity:
        attrs["checkpoint"] = model.identity
    if model.design.is_ensemble:
        attrs["seed"] = str(seed)
    if record.source:
        attrs["weights"] = "derived from {repository} {revision}, licence {licence}".format(**record.source)
    if from_ecmwf:
        attrs["attribution"] = ATTRIBUTION
    land = [x.cpu().numpy() for c, x in zip(model.statics, model.static, strict=True) if c.name == "land_sea_mask"]
    return Layout(model.channels, initial.grid, initial.time, model.design.is_ensemble, attrs, *land[:1])


def check_season(model: Forecaster, start: int, allowed: bool) -> None:
    """A model that has lost seasons that its parent knew is refused in those. Of any other, the user is told."""
    if fault := out_of_season(model.record, np.array([start])):
        if model.record.lost_seasons and not allowed:
            raise UserError(f"this model {fault}; use its teacher or parent, or give --any-season")
        print(f"NOTE: this model {fault}")


@torch.no_grad()
def forecast_frames(
    model: Forecaster, initial: Initial, layout: Layout, hours: int, members: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield the layout's frames, a lead at a time. It stops at a value that no weather could have."""
    columns = [model.channels.index(channel) for channel in (*layout.channels, *(x.channel for x in layout.events))]
    past, start = torch.from_numpy(initial.frames)[None].to(model.device), initial.time
    holes = model.with_holes(past[0]).isnan().any(0)
    low, high = torch.tensor(limits(model.channels)[..., None, None], dtype=torch.float32, device=model.device)
    rollout = forecast_members(model, past, np.array([start]), hours // STEP, members, seed)
    for lead, (frame,) in zip(range(STEP, hours + 1, STEP), rollout, strict=True):
        if not (sound := (low <= frame) & (frame <= high) | holes).all():
            index = tuple((~sound).nonzero()[0].tolist())
            channel, shorter = model.channels[index[1]], f"ask for --lead-hours {lead - STEP}, or " * (lead > STEP)
            raise UserError(
                f"the forecast blows up at {lead} h, where {channel} is {frame[index]:.6g} {channel.units}, outside "
                f"its physical range; {shorter}fine-tune the model with --rollout"
            )
        yield frame.cpu()[:, columns].numpy()


def forecast(
    checkpoint: str | Path | Forecaster,
    analysis: Analysis,
    start: Start = None,
    lead_hours: int = 240,
    members: int | None = None,
    seed: int = 0,
    device: Device = None,
    precision: Precision = None,
    any_season: bool = False,
    event: str | Sequence[str] = (),
) -> xr.Dataset:
    """The whole forecast, in memory, from the latest time in `analysis` or from `start`.

    A loaded model runs where and as it is, unless `device` or `precision` says otherwise. It is never changed.
    """
    model = checkpoint if isinstance(checkpoint, Forecaster) else load(checkpoint)
    members, steps = ensemble_size([model], members), lead_steps(lead_hours)
    events = parse_events(event, model.channels, "forecast")
    values = steps * members * len(model.channels) * math.prod(model.grid.shape)
    size = 2 * 4 * values  # the leads, and then the whole
    check_fits(size, torch.device("cpu"), "these leads and members", "ask for fewer, or run forecast.py to a file")
    initial = initial_frames(model, analysis, start)
    check_season(model, initial.time, any_season)
    if isinstance(checkpoint, str | Path):
        model, name = place_for(model, initial, members * model.passes(steps), device, precision), run_name(checkpoint)
    else:
        name = model.design.arch
        if device or precision:
            model = model.shallow_copy().place(pick_device(device or model.device), precision)
    check_members_fit([model], members, 1, "ask for fewer")
    layout = layout_of(model, initial, name, isinstance(analysis, str) and analysis == "ecmwf", seed)
    layout = layout._replace(events=events)
    frames = enumerate(forecast_frames(model, initial, layout, lead_hours, members, seed), 1)
    return joined(layout.dataset(frame, STEP * step) for step, frame in frames)


def at(forecast: Any, latitude: ArrayLike, longitude: ArrayLike) -> Any:
    """A forecast at a place, by bilinear interpolation: a dataset, one of its variables, or a file or folder.

    West may be negative, and lists of latitudes and longitudes give an axis `place`. Holes, such as the land in sea
    temperature, are passed over. Between a pole and the last row, that row is used.
    """
    if not isinstance(forecast, str | Path):
        return interpolate(forecast, latitude, longitude)
    files = ForecastFiles(Path(forecast))
    channels = files.channels()

    def run(start: int) -> xr.Dataset:
        layout = Layout(channels, files.grid, start, files.members > 1, files.attrs)
        maps = zip(files.read(np.array([start]), files.leads, channels, files.grid), files.leads, strict=True)
        return joined(interpolate(layout.dataset(x, STEP * lead), latitude, longitude) for (x,), lead in maps)

    return joined(map(run, files.starts.tolist()), "time")


# ---- The command


def likely_start(args: argparse.Namespace, outputs: Outputs) -> int | None:
    """The latest time of any field in the source, which takes no model to find. A model may need one that lags."""
    if args.start:
        return parse_start(args.start)
    if args.inputs == ["ecmwf"]:
        return OpenData([], args.mirror).newest(outputs.are_there)
    if args.inputs == ["weatherbench2"]:
        return None
    if len(args.inputs) == 1 and is_store(args.inputs[0]):
        return int(Store(args.inputs[0]).times[-1])
    with open_source(args.inputs, None, args.mirror) as found:
        times = [x.times.max(initial=0) for x in found if isinstance(x, Field) and x.times is not None]
    return int(max(times, default=0)) // STEP * STEP


def kept_columns(model: Forecaster, names: Sequence[str] | None, levels: Sequence[float] | None) -> list[int]:
    """The channels that --vars and --levels leave. One that is named with its level, such as t850, always stays."""
    channels = model.channels
    columns = sorted(picked(channels, names, "write")) if names else list(range(len(channels)))
    held = {channels[i].level for i in columns}
    if lacking := [f"{level:g}" for level in levels or () if level not in held]:
        have = " ".join(f"{level:g}" for level in sorted(filter(None, held))) or "no levels"
        raise UserError(f"there is nothing at {listed(lacking)} hPa to write; these variables have {have}")
    exact = [i for i, label in enumerate(labels(channels)) if label in (names or ())]
    kept = [i for i in columns if not levels or channels[i].level in (None, *levels) or i in exact]
    if lost := [name for name in names or () if not {*picked(channels, [name], "write")} & {*kept}]:
        raise UserError(f"the model has {listed(lost)} at none of these --levels; name it with its level, as in t850")
    return kept


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a run folder or its model.pt")
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="files that data.py reads, a store, ecmwf or weatherbench2")
    add("--mirror", metavar="URL", help=MIRROR)
    add("--start", metavar="TIME", help="in UTC, such as 2026-02-01T12 (the latest time in the files)")
    add("--lead-hours", type=int, default=240, metavar="H", help="the longest lead (%(default)s)")
    inference_flags(parser)
    add("--vars", nargs="+", metavar="NAME", help="variables or channels to write, such as msl z500 (all)")
    add("--levels", nargs="+", type=REAL, metavar="HPA", help="pressure levels to write (all)")
    add("--region", nargs="+", default=(), metavar="X", help="S N W E; write only this box to netCDF and GRIB")
    places = "places for a CSV, west negative; or a CSV of their name, latitude and longitude"
    add("--at", nargs="+", action="extend", default=[], metavar="NAME=LAT,LON|FILE", help=places)
    files = ".nc, .grib2 or .csv; may be repeated, and hold {start} or {start:%%Y%%m%%d%%H} (forecasts/START.nc)"
    add("--out", type=Path, action="append", default=[], metavar="FILE", help=files)
    add("--any-season", action="store_true", help="run a model of some seasons in another, where it may be far worse")
    args = parser.parse_args(argv)
    args.steps = lead_steps(args.lead_hours)
    return args


def write_forecast(args: argparse.Namespace, outputs: Outputs) -> int | None:
    """Run the model once, for all the files. If that turns out to be done already, returns its start instead."""
    model, steps, box = load(args.checkpoint), args.steps, outputs.box
    members, columns = ensemble_size([model], args.members), kept_columns(model, args.vars, args.levels)
    channels, grid = [model.channels[i] for i in columns], model.grid.part(box)[0] if box else model.grid
    events = parse_events(args.event, model.channels, "forecast")
    outputs.check_room(channels, math.prod(grid.shape), members)
    initial = initial_frames(model, args.inputs, args.start, args.mirror)
    if outputs.are_there(initial.time):
        return initial.time
    check_season(model, initial.time, args.any_season)
    outs = outputs.requests(initial.time)

    model = place_for(model, initial, members * model.passes(steps), args.device, args.precision)
    check_members_fit([model], members, 1, LESS_MEMORY)
    model.maybe_compile(args.compile, model.passes(steps), members)
    layout = layout_of(model, initial, run_name(args.checkpoint), args.inputs == ["ecmwf"], args.seed)
    layout = layout._replace(channels=channels, events=events)
    frames = forecast_frames(model, initial, layout, args.lead_hours, members, args.seed)
    write(tqdm(frames, "forecast", steps, unit="step", disable=None), layout, outs, box, outputs.places, bool(args.out))
    when = f"{args.lead_hours} h from {dates(initial.time)} UTC, on {model.device}, in {model.precision_name}"
    print(marked(f"wrote {', '.join(map(str, outs))}: {when}", model.record.synthetic))
    if "attribution" in layout.attrs:
        print(layout.attrs["attribution"])
    return None


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    outputs = Outputs(args, parse_places(args.at), args.region and parse_region(args.region))
    start = likely_start(args, outputs) if outputs.dated else None
    if start is None or not outputs.are_there(start):
        start = write_forecast(args, outputs)
    if start is not None:
        print(f"nothing new: the forecast from {dates(start)} UTC is there already")


if __name__ == "__main__":
    command(main, LESS_MEMORY)

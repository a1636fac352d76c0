"""Forecast from your own analysis files, and write it as CF netCDF in WeatherBench's layout.

    python forecast.py RUN FILE_OR_FOLDER... [--start 2026-02-01T12] [--lead-hours 240]

The files may be in any layout that data.py reads, and need only the model's variables over its
18 hours of history (6 for FuXi). Static fields come from the checkpoint. From Python, `forecast`
takes a dataset and returns one.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import netCDF4
import numpy as np
import torch
import xarray as xr
from tqdm import tqdm

import ingest
from data import STEP, SYNTHETIC, Parser, Period, Store, UserError, atomic, command, dates, lead_hours, list_times
from hardware import device_flags, pick_device
from model import Forecaster, ensemble_size, load, member_flags

LEAD = "prediction_timedelta"
STANDARD_NAMES = {
    "geopotential": "geopotential", "specific_humidity": "specific_humidity", "temperature": "air_temperature",
    "u_component_of_wind": "eastward_wind", "v_component_of_wind": "northward_wind",
    "vertical_velocity": "lagrangian_tendency_of_air_pressure", "relative_humidity": "relative_humidity",
    "vorticity": "atmosphere_relative_vorticity", "mean_sea_level_pressure": "air_pressure_at_mean_sea_level",
}  # fmt: skip


# ---- The analysis


def history_times(model: Forecaster, held: np.ndarray, start: str | None) -> np.ndarray:
    """The times of the model's input frames, ending at `start` or at the latest time held."""
    time = int(held[-1])
    if start:
        text = re.sub(r"(:00){1,2}Z?$|Z$", "", str(start).replace(" ", "T"))
        if not re.fullmatch(r"\d{4}-\d\d-\d\d(T(00|06|12|18))?", text):
            raise UserError(f"--start {start} is not a time at 00, 06, 12 or 18 UTC; write 2026-02-01T12")
        time = Period.parse(text).first
    times = time + STEP * np.arange(1 - model.history, 1)
    if len(missing := np.setdiff1d(times, held)):
        raise UserError(
            f"a forecast from {dates(time)} needs every 6 hours from {dates(times[0])}, "
            f"and {list_times(missing)} is missing; add it, or give another --start"
        )
    return times


def from_files(model: Forecaster, fields: Sequence[ingest.Field], start: str | None) -> tuple[np.ndarray, int]:
    fields = [field for field in fields if field.times is not None]
    held = {channel for field in fields for channel in field.channels()}
    if missing := [channel for channel in model.channels if channel not in held]:
        raise UserError(f"the model needs {', '.join(f'{c} ({c.units})' for c in missing)}, which the analysis lacks")
    reader = ingest.Reader(fields, model.channels, model.grid)
    for grid in {str(field.grid): field.grid for field in reader.uses if not field.grid.matches(model.grid)}.values():
        if any(np.less(grid.shape, model.grid.shape)):
            raise UserError(f"the analysis is on {grid}, coarser than the model's {model.grid}; use a finer one")
        print(f"regridding from {grid.describe()} to {model.grid.describe()}")
    times = history_times(model, ingest.common_times(reader, None), start)
    frames, found = reader.read(times)
    if not found.all():
        row, column = np.argwhere(~found)[0]
        raise UserError(f"{model.channels[column]} has NaN at {dates(times[row])}; mend it, or give another --start")
    return frames, int(times[-1])


def from_store(model: Forecaster, store: Store, start: str | None) -> tuple[np.ndarray, int]:
    if not store.grid.matches(model.grid):
        raise UserError(f"the model is for the grid {model.grid.describe()}, not {store.grid.describe()}")
    times = history_times(model, store.times, start)
    return store.read(np.searchsorted(store.times, times))[:, store.columns(model.channels)].numpy(), int(times[-1])


def check_familiar(model: Forecaster, frames: np.ndarray) -> None:
    """Refuse inputs far from the training data, as wrong units make them."""
    mean, std = (x[: len(model.channels)].cpu().numpy() for x in (model.mean, model.std))
    distance = np.sqrt(np.mean(((frames - mean) / std).astype(np.float64) ** 2, (2, 3))).max(0)
    variation = (frames.std((2, 3), dtype=np.float64) / std[:, 0, 0]).max(0)
    for i in np.flatnonzero((distance > 6) | ((variation > 0) & (variation < 0.02))):
        raise UserError(
            f"{model.channels[i]} has mean {frames[:, i].mean():.4g} and standard deviation {frames[:, i].std():.4g}, "
            f"but {mean[i].item():.4g} and {std[i].item():.4g} {model.channels[i].units} in training; check its units"
        )


# ---- The forecast


def as_dataset(model: Forecaster, frame: np.ndarray, start: int, lead: int) -> xr.Dataset:
    """One lead's (member, channel, latitude, longitude) values in WeatherBench's layout."""
    levels = sorted({channel.level for channel in model.channels if channel.level})
    dataset = xr.Dataset(attrs=dict(Conventions="CF-1.10", source=f"nanoOtter, {model.design.arch}"))
    dataset.attrs |= dict(
        synthetic=int(model.info["synthetic"]), title=SYNTHETIC if model.info["synthetic"] else "Forecast"
    )
    for name in dict.fromkeys(channel.name for channel in model.channels):
        own = {channel.level: i for i, channel in enumerate(model.channels) if channel.name == name}
        absent = np.full_like(frame[:, 0], np.nan)  # at a level that only other variables have
        values = (
            frame[:, own[None]]
            if None in own
            else np.stack([frame[:, own[x]] if x in own else absent for x in levels], 1)
        )
        dims = "time", LEAD, "number", *["level"] * (None not in own), "latitude", "longitude"
        attrs = dict(long_name=name.replace("_", " "), units=model.channels[min(own.values())].units)
        attrs |= dict(standard_name=STANDARD_NAMES[name]) if name in STANDARD_NAMES else {}
        dataset[name] = dims, values[None, None], attrs
    coords = {
        "time": (dates([start]).astype("datetime64[ns]"), dict(standard_name="forecast_reference_time")),
        LEAD: ([lead], dict(standard_name="forecast_period", units="hours", dtype="timedelta64[ns]")),
        "number": (np.arange(len(frame)), dict(standard_name="realization")),
        "level": (levels, dict(standard_name="air_pressure", units="hPa", positive="down")),
        "latitude": (model.grid.lat, dict(standard_name="latitude", units="degrees_north")),
        "longitude": (model.grid.lon, dict(standard_name="longitude", units="degrees_east")),
    }
    dataset = dataset.assign_coords({dim: (dim, *coord) for dim, coord in coords.items() if dim in dataset.dims})
    for channel, values in zip(model.statics, model.static.cpu().numpy(), strict=True):
        if channel.name == "land_sea_mask":  # for drawing coasts
            dataset.coords[channel.name] = ("latitude", "longitude"), values, dict(units="1")
    return dataset if model.design.noise else dataset.squeeze("number", drop=True)


@torch.no_grad()
def leads(
    model: Forecaster, frames: np.ndarray, start: int, hours: int, members: int | None, seed: int
) -> Iterator[xr.Dataset]:
    """Yield the forecast a lead at a time."""
    if hours <= 0 or hours % STEP:
        raise UserError(f"the lead must be a positive multiple of {STEP} hours")
    past = torch.from_numpy(frames)[None].to(model.scale.device)
    rollout = model.ensemble(past, np.array([start]), hours // STEP, ensemble_size([model], members), seed)
    for lead, (frame,) in zip(range(STEP, hours + 1, STEP), rollout, strict=True):
        if not frame.isfinite().all():
            raise UserError(f"the forecast is not finite at {lead} h; ask for less, or fine-tune with --rollout")
        yield as_dataset(model, frame.cpu().numpy(), start, lead)


def forecast(
    checkpoint: str | Path | Forecaster,
    analysis: xr.Dataset,
    start: str | None = None,
    lead_hours: int = 240,
    members: int | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """The whole forecast, in memory, from the latest time in `analysis` or from `start`."""
    model = checkpoint if isinstance(checkpoint, Forecaster) else load(checkpoint).place(pick_device(None))
    frames, time = from_files(model, ingest.canonical(analysis.copy(), "the analysis"), start)
    check_familiar(model, frames)
    parts = list(leads(model, frames, time, lead_hours, members, seed))
    return xr.decode_cf(
        xr.concat(parts, LEAD, data_vars="all", coords="minimal", compat="override"), decode_timedelta=True
    )


def write(parts: Iterator[xr.Dataset], path: Path) -> None:
    """xarray lays the file out from the first lead; the others are appended as they come."""
    first = next(parts)
    with atomic(path) as partial:
        no_fill = {name: {"_FillValue": None} for name in first.coords}
        first.to_netcdf(partial, engine="netcdf4", unlimited_dims=[LEAD], encoding=no_fill)
        with netCDF4.Dataset(partial, "a") as file:
            for name in first.data_vars:
                file[str(name)].set_var_chunk_cache(size=0)  # or written leads pile up in memory
            for i, part in enumerate(parts, 1):
                file[LEAD][i] = part[LEAD].item()
                for name, variable in part.data_vars.items():
                    file[str(name)][:, i] = variable.values[:, 0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a run folder or its model.pt")
    add("inputs", nargs="+", metavar="FILE_OR_FOLDER", help="the analysis: files that data.py reads, or a store")
    add("--start", metavar="TIME", help="in UTC, such as 2026-02-01T12 (the latest time in the files)")
    add("--lead-hours", type=lead_hours, default=240, metavar="H", help="the longest lead (%(default)s)")
    member_flags(parser)
    device_flags(add)
    add("--out", type=Path, metavar="FILE.nc", help="replaces only an earlier forecast (forecasts/START.nc)")
    args = parser.parse_args(argv)

    model = load(args.checkpoint)
    if len(args.inputs) == 1 and Path(args.inputs[0], "index.bin").exists():
        frames, start = from_store(model, Store(args.inputs[0]), args.start)
    else:
        with ingest.open_inputs(args.inputs) as fields:
            frames, start = from_files(model, fields, args.start)
    out = args.out or Path("forecasts", f"{dates(start)}.nc")
    if out.exists() and not (args.out and is_forecast(out)):
        raise UserError(f"{out} exists already; choose a file with --out, which may be new or an earlier forecast")
    check_familiar(model, frames)
    model.place(pick_device(args.device), args.precision)
    model.speed_up(args.compile, args.lead_hours // STEP, ensemble_size([model], args.members))
    parts = leads(model, frames, start, args.lead_hours, args.members, args.seed)
    write(iter(tqdm(parts, "forecast", args.lead_hours // STEP, unit="step", disable=None)), out)
    print(f"wrote {out}: {args.lead_hours} h from {dates(start)} UTC" + f" ({SYNTHETIC})" * model.info["synthetic"])


def is_forecast(path: Path) -> bool:
    try:
        with netCDF4.Dataset(path) as file:
            return str(getattr(file, "source", "")).startswith("nanoOtter")
    except OSError:
        return False


if __name__ == "__main__":
    command(main)

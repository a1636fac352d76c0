"""Forecasts that were already made, ours or another model's, in WeatherBench's layout: netCDF or Zarr."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from formats.fields import MEMBERS, Field, attempt, canonical, keep_names
from formats.files import is_zarr, open_netcdf, open_zarr
from formats.forecasts import SUFFIXES
from formats.frames import Reader
from support.errors import UserError
from support.grids import Grid
from support.periods import STEP, Period, hours
from support.variables import Channel

AXES = {"init_time": "time", "lead_time": "lead", "prediction_timedelta": "lead"} | dict.fromkeys(MEMBERS, "number")


def is_made(path: Path) -> bool:
    """Whether a path names forecasts, rather than a checkpoint."""
    if path.is_dir():
        return is_zarr(path) or (not (path / "model.pt").exists() and any(path.glob("*.nc")))
    return path.suffix.lower() in SUFFIXES


def open_forecast(path: Path) -> xr.Dataset:
    """With the axes time, lead (in hours) and number."""
    if SUFFIXES.get(path.suffix.lower()) in ("grib", "csv"):
        raise UserError(f"{path} cannot be scored; write the forecast as netCDF")
    raw = open_zarr(str(path)) if path.is_dir() else xr.open_dataset(open_netcdf(path), decode_cf=False, cache=False)
    dataset = xr.decode_cf(raw.drop_vars("valid_time", errors="ignore"), decode_timedelta=True)
    dataset = dataset.rename({old: new for old, new in AXES.items() if old in dataset.dims or old in dataset.coords})
    if "time" not in dataset.coords or "lead" not in dataset.coords or dataset.lead.dtype.kind != "m":
        raise UserError(f"{path} is not a forecast: it needs a time, and a prediction_timedelta with units")
    dataset = dataset.assign_coords(lead=dataset.lead / np.timedelta64(1, "h"))
    return dataset.expand_dims([axis for axis in ("time", "lead", "number") if axis not in dataset.dims])


class Made:
    """A forecast file, or a folder of one model's. It is read a lead at a time, on the grid of the truth."""

    def __init__(self, path: Path) -> None:
        paths = sorted(path.glob("*.nc")) if path.is_dir() and not is_zarr(path) else [path]
        self.files = {str(file): attempt(str(file), lambda file=file: open_forecast(file)) for file in paths}  # type: ignore[misc]
        datasets = list(self.files.values())
        self.starts, counts = np.unique(np.concatenate([hours(x.time.values) for x in datasets]), return_counts=True)
        models = {(x.attrs.get("model"), x.attrs.get("trained_on"), x.sizes["number"]) for x in datasets}
        checkpoints = {x.attrs["checkpoint"] for x in datasets if "checkpoint" in x.attrs}  # not all files say
        if counts.max() > 1 or len(models) > 1 or len(checkpoints) > 1:
            raise UserError(f"{path} mixes models, or repeats a start; keep each model's forecasts in their own folder")
        leads = set.intersection(*(set(x.lead.values.tolist()) for x in datasets))
        self.leads = sorted(int(lead) // STEP for lead in leads if lead > 0 and lead % STEP == 0)  # in steps
        if not self.leads:
            raise UserError(f"{path} has no lead that is a multiple of {STEP} hours")
        self.members = datasets[0].sizes["number"]
        self.trained_on = [Period.parse(text) for text in datasets[0].attrs.get("trained_on", "").split()]

    def reader(
        self, starts: np.ndarray, lead: int, member: int, channels: Sequence[Channel], grid: Grid
    ) -> Reader | None:
        fields = []
        for source, dataset in self.files.items():
            if np.isin(hours(dataset.time.values), starts).any():
                maps = dataset.sel(lead=STEP * lead, drop=True).isel(number=member, drop=True)
                fields += [x for x in canonical(maps, source) if isinstance(x, Field) and x.times is not None]
        keep_names(fields, channels)
        held = [channel for channel in channels if any(channel in field.channels() for field in fields)]
        return Reader(fields, held, grid, dict.fromkeys(held)) if held else None

    def channels_among(self, channels: Sequence[Channel], grid: Grid) -> list[Channel]:
        if not (reader := self.reader(self.starts[:1], self.leads[0], 0, channels, grid)):
            return []
        _, (found,) = reader.read(self.starts[:1])  # a level that a variable lacks is NaN
        return [channel for channel, is_there in zip(reader.channels, found, strict=True) if is_there]

    def read(
        self, starts: np.ndarray, leads: Sequence[int], channels: Sequence[Channel], grid: Grid
    ) -> Iterator[np.ndarray]:
        """Yield each lead as (starts, members, C, H, W), with NaN for a map that is missing."""
        for lead in leads:
            values = np.full((len(starts), self.members, len(channels), *grid.shape), np.nan, np.float32)
            for member in range(self.members):
                if reader := self.reader(starts, lead, member, channels, grid):
                    frames, found = reader.read(starts)
                    frames[~found] = np.nan
                    values[:, member, [channels.index(channel) for channel in reader.channels]] = frames
            yield values

"""A forecast as CF netCDF, in WeatherBench's layout."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from support.grids import Grid
from support.periods import dates
from support.variables import VARIABLES, Channel

LEAD = "prediction_timedelta"


def as_dataset(frame: np.ndarray, channels: Sequence[Channel], grid: Grid, start: int, lead: int) -> xr.Dataset:
    """One lead's (member, channel, latitude, longitude) values."""
    levels = sorted({channel.level for channel in channels if channel.level})
    absent = np.full_like(frame[:, 0], np.nan)  # at a level that only other variables have
    dataset = xr.Dataset(attrs=dict(Conventions="CF-1.10"))
    for name, units in {channel.name: channel.units for channel in channels}.items():
        maps = {channel.level: frame[:, i] for i, channel in enumerate(channels) if channel.name == name}
        if None in maps:
            variable = xr.Variable(("number", "latitude", "longitude"), maps[None])
        else:
            stacked = np.stack([maps.get(level, absent) for level in levels], 1)
            variable = xr.Variable(("number", "level", "latitude", "longitude"), stacked)
        variable.attrs = dict(long_name=name.replace("_", " "), units=units)
        if name in VARIABLES and VARIABLES[name].cf:
            variable.attrs["standard_name"] = VARIABLES[name].cf
        dataset[name] = variable.set_dims(("time", LEAD, *variable.dims))
    coords = {
        "time": (dates([start]).astype("datetime64[ns]"), dict(standard_name="forecast_reference_time")),
        LEAD: ([lead], dict(standard_name="forecast_period", units="hours", dtype="timedelta64[ns]")),
        "number": (np.arange(len(frame)), dict(standard_name="realization")),
        "level": (levels, dict(standard_name="air_pressure", units="hPa", positive="down")),
        "latitude": (grid.lat, dict(standard_name="latitude", units="degrees_north")),
        "longitude": (grid.lon, dict(standard_name="longitude", units="degrees_east")),
    }
    return dataset.assign_coords({dim: (dim, *coord) for dim, coord in coords.items() if dim in dataset.dims})


def write_netcdf(parts: Iterator[xr.Dataset], path: Path) -> None:
    """xarray lays the file out from the first lead; the others are appended as they come."""
    import netCDF4

    first = next(parts)
    no_fill = {name: {"_FillValue": None} for name in first.coords}
    first.to_netcdf(path, engine="netcdf4", unlimited_dims=[LEAD], encoding=no_fill)
    with netCDF4.Dataset(path, "a") as file:
        for name in first.data_vars:
            file[str(name)].set_var_chunk_cache(size=0)  # or written leads pile up in memory
        for i, part in enumerate(parts, 1):
            file[LEAD][i] = part[LEAD].item()
            for name, variable in part.data_vars.items():
                file[str(name)][:, i] = variable.values[:, 0]


def is_forecast(path: Path) -> bool:
    try:
        with xr.open_dataset(path, engine="netcdf4", decode_cf=False) as file:
            return str(file.attrs.get("source")).startswith("nanoOtter")
    except OSError:
        return False

"""A forecast in WeatherBench's layout, and written a lead at a time as CF netCDF, GRIB 2 or a CSV of places."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from formats import grib
from formats.scores import as_text
from support.errors import UserError, first_line
from support.grids import Grid
from support.periods import dates
from support.variables import VARIABLES, Channel

LEAD, GRID_AXES = "prediction_timedelta", ("latitude", "longitude")
SUFFIXES = dict.fromkeys([".nc", ".nc4", ".netcdf", ".cdf"], "netcdf") | {".csv": "csv"}
SUFFIXES |= dict.fromkeys([".grib2", ".grb2", ".gb2", ".grib", ".grb"], "grib")
COLUMNS = ["place", "valid_time", "lead_hours", "variable", "level", "value", "units"]
QUANTILES = {"q10": 0.1, "q25": 0.25, "q50": 0.5, "q75": 0.75, "q90": 0.9}
Places = dict[str, tuple[float, float]]  # latitude and longitude, by name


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
    dataset = dataset.assign_coords({dim: (dim, *coord) for dim, coord in coords.items() if dim in dataset.dims})
    valid = dict(standard_name="time", units="hours since 1970-01-01", calendar="proleptic_gregorian")
    return dataset.assign_coords(valid_time=(("time", LEAD), [[start + lead]], valid))


def on_globe(latitude: Any, longitude: Any) -> bool:
    return bool(np.all((abs(latitude) <= 90) & (longitude >= -180) & (longitude <= 360)))


def at(forecast: Any, latitude: ArrayLike, longitude: ArrayLike) -> Any:
    """A dataset or one of its variables at a place, by bilinear interpolation. West may be negative.

    Lists of latitudes and longitudes give an axis `place`. Holes, such as the land in sea temperature, are
    passed over. Beyond the last row, that row is used.
    """
    north, east = np.asarray(latitude, float), np.asarray(longitude, float)
    if north.shape != east.shape or north.ndim > 1 or not on_globe(north, east):
        raise UserError(f"{north},{east} is not a latitude from -90 to 90 and a longitude from -180 to 360")
    lat, lon, place = forecast.latitude.values, forecast.longitude.values, ("place",) * north.ndim

    def neighbours(position: np.ndarray, axis: str) -> tuple[xr.DataArray, xr.DataArray]:
        """The two indices around each position, and their weights."""
        where, side = xr.DataArray(position, dims=place), xr.DataArray([0, 1], dims=axis)
        return where.astype(int) + side, abs(1 - side - where % 1)

    rows, row_weights = neighbours(np.interp(north, lat, np.arange(len(lat))), "row")
    columns, column_weights = neighbours((east - lon[0]) % 360 / 360 * len(lon), "column")
    corners = forecast.isel(latitude=rows.clip(max=len(lat) - 1), longitude=columns % len(lon))
    point = corners.weighted(row_weights * column_weights).mean(("row", "column"), keep_attrs=True)
    return point.assign_coords(latitude=(place, north), longitude=(place, east))


def parse_places(words: Sequence[str]) -> Places:
    places: Places = {}
    for word in words:
        name, _, where = word.rpartition("=")
        try:
            latitude, longitude = map(float, where.split(","))
            if not name or name in places or not on_globe(latitude, longitude):
                raise ValueError
        except ValueError:
            raise UserError(
                f"--at {word} is not a new NAME=LAT,LON in degrees, with south and west negative: Lima=-12.05,-77.04"
            ) from None
        places[name] = latitude, longitude
    return places


def channel_values(forecast: xr.Dataset) -> Iterator[tuple[Channel, xr.DataArray]]:
    """Each variable at each of its levels."""
    for name, variable in forecast.data_vars.items():
        for level in variable.level.values.tolist() if "level" in variable.dims else [None]:
            values = variable.sel(level=level) if level else variable
            if not level or values.isel({LEAD: 0}, missing_dims="ignore").notnull().any():
                yield Channel(str(name), level, variable.attrs.get("units", "")), values


def write(parts: Iterator[xr.Dataset], path: Path, kind: str, places: Places) -> None:
    if kind == "netcdf":
        write_netcdf(parts, path)
    elif kind == "csv":
        write_places(parts, path, places)
    else:
        with path.open("wb") as file:
            for part in parts:
                for channel, values in channel_values(part):
                    file.writelines(grib.messages(channel, values.squeeze(["time", LEAD]), part[LEAD].item()))


def write_places(parts: Iterator[xr.Dataset], path: Path, places: Places) -> None:
    """`value` is the members' mean. Only an ensemble has the quantiles."""
    first, names = next(parts), sorted(places, key=as_text)
    north, east = np.array([places[name] for name in names]).T
    quantiles, keys, numbers = QUANTILES if "number" in first.dims else {}, [], []
    for part in itertools.chain([first], parts):
        when, maps = (f"{dates(part.valid_time.item())}:00Z", part[LEAD].item()), dict(channel_values(part))
        keys += [((*when, as_text(n), level and f"{level:g}"), units and as_text(units)) for n, level, units in maps]
        stack = np.stack([values.values.reshape(-1, *values.shape[-2:]) for values in maps.values()])
        fields = xr.DataArray(stack, {axis: part[axis] for axis in GRID_AXES}, ("channel", "number", *GRID_AXES))
        values = at(fields, north, east).transpose("number", "channel", "place").values
        spread: Any = np.quantile(values, list(quantiles.values()), 0) if quantiles else []
        numbers.append(np.array([values.mean(0), *spread]))  # (statistics, channels, places)
    about = as_text(first.attrs["model"]), first.attrs.get("attribution", first.attrs["title"])
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, *quantiles, "latitude", "longitude", "model", "note"])
        for i, name in enumerate(names):
            own = np.concatenate([lead[..., i] for lead in numbers], 1).T.tolist()  # (leads x channels, statistics)
            cells = ([f"{x:.7g}" if math.isfinite(x) else "" for x in row] for row in own)
            place, rest = as_text(name), (*map(str, places[name]), *about)
            writer.writerows(
                (place, *key, value, units, *others, *rest)
                for (key, units), (value, *others) in zip(keys, cells, strict=True)
            )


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
            file[LEAD][i], file["valid_time"][0, i] = part[LEAD].item(), part.valid_time.item()
            for name, variable in part.data_vars.items():
                file[str(name)][:, i] = variable.values[:, 0]


def is_forecast(path: Path, kind: str) -> bool:
    """Whether a file is one that `write` made."""
    if kind == "grib":
        return grib.is_ours(path)
    if kind == "csv":
        with path.open("rb") as file:
            header = file.readline().strip()
        return header.startswith(",".join(COLUMNS).encode()) and header.endswith(b"longitude,model,note")
    try:
        with xr.open_dataset(path, engine="netcdf4", decode_cf=False) as file:
            return str(file.attrs.get("source")).startswith("nanoOtter")
    except OSError:
        return False


def read_places(path: Path) -> Any:
    """A CSV of places as a pandas table."""
    import pandas as pd

    try:
        table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", dtype=str, keep_default_na=False)
        table = table.rename(columns=lambda name: re.sub(r"\W+", "_", name.strip().lower()))
        if lacking := [name for name in COLUMNS if name not in table]:
            raise ValueError(f"its first row lacks {', '.join(lacking)}")
        table = table.map(lambda cell: cell.strip().removeprefix("'") or None, "ignore").dropna(how="all")
        for name in table.columns.intersection(["level", "value", *QUANTILES]):
            if len(unclear := table[name][table[name].astype(str).str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")]):
                raise ValueError(f"the comma in {unclear.iloc[0]} may mark decimals or thousands")
            table[name] = table[name].astype(object).str.replace(",", ".").astype(float)
        table["valid_time"] = pd.to_datetime(table.valid_time, format="ISO8601", utc=True).dt.tz_localize(None)
        if table.empty or table[["place", "variable"]].isna().any(axis=None):
            raise ValueError("a row has no place or variable")
        return table.assign(units=table["units"].fillna(""))
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is not a CSV as `forecast.py --at` writes it ({first_line(error)}); write it again"
        ) from None

"""Any dataset to `Field`s: one variable of one file under its WeatherBench name, not yet read.

xarray does the decoding. A field knows how to deliver SI values in the store's order.
"""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from support.errors import UserError, first_line
from support.grids import Grid
from support.periods import hours
from support.variables import GRAVITY, VARIABLES, Channel, is_named

PAUSES = 1, 2, 4, 8, 16, 30, 60  # seconds before each new try of a failed download
AXES = {
    "time": ("valid_time", "time"),
    "level": ("pressure_level", "level", "plev", "isobaricinhpa", "lev"),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon"),
}
REFUSED_AXES = {
    "several ensemble members; keep one, or use the reanalysis": ("number", "member", "realization"),
    "forecast steps; use analyses": ("step", "prediction_timedelta", "forecast_period", "lead_time"),
}
ALIASES = {
    "gh": "geopotential", "geopotential_height": "geopotential", "orography": "geopotential_at_surface",
    "2t": "2m_temperature", "10u": "10m_u_component_of_wind", "10v": "10m_v_component_of_wind",
    "total_precipitation": "total_precipitation_6hr",
}  # fmt: skip
OTHER_STATICS = "sdor", "sdfor", "slt", "cl", "dl", "cvl", "cvh", "tvl", "tvh"  # ERA5 gives these a time axis
# For each SI unit: other units, in lower case without spaces or carets, and the scale and shift from them.
UNITS: dict[str, dict[str, tuple[float, float]]] = {
    "m2 s-2": {"m2s-2 m2/s2 jkg-1 j/kg": (1, 0), "m gpm metres meters": (GRAVITY, 0), "dam": (10 * GRAVITY, 0)},
    "K": {
        "k kelvin degk degreesk": (1, 0),
        "c degc °c celsius degreec degreesc degreecelsius degreescelsius": (1, 273.15),
    },
    "Pa": {"pa pascal pascals": (1, 0), "hpa mb mbar millibar millibars": (100, 0), "kpa": (1000, 0)},
    "kg kg-1": {"kgkg-1 kg/kg 1": (1, 0), "gkg-1 g/kg": (1e-3, 0)},
    "m s-1": {"ms-1 m/s": (1, 0), "kt knot knots": (1852 / 3600, 0)},
    "Pa s-1": {"pas-1 pa/s": (1, 0), "hpas-1 hpa/s": (100, 0)},
    "s-1": {"s-1 1/s /s": (1, 0)},
    "%": {"% percent": (1, 0), "1 (0-1) fraction dimensionless": (100, 0)},
    "m": {"m metres meters": (1, 0), "mm kgm-2 kg/m2": (1e-3, 0)},
    "1": {"1 (0-1) ~ - fraction dimensionless numeric proportion": (1, 0), "%": (0.01, 0)},
    "radians": {"radians radian rad": (1, 0), "degrees": (math.pi / 180, 0)},
}


def conversion(units: str, to: str, what: str) -> tuple[float, float]:
    spelling = re.sub(r"[\s*^_.]", "", units).lower()
    for spellings, scale_and_shift in UNITS[to].items():
        if spelling in spellings.split():
            return scale_and_shift
    raise UserError(f"{what} is in {units!r}, which cannot be converted to {to}; check its units attribute")


def attempt(source: str, action: Callable[[], Any]) -> Any:
    """Do some reading. A download that fails is tried again; whatever fails in the end names its source."""
    pauses = iter(PAUSES if "://" in source else ())
    while True:
        try:
            return action()
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            cause = f"{type(error).__name__}: {first_line(error)}"
            if "://" not in source:
                raise UserError(
                    f"cannot read {source}: it is truncated, damaged or not weather data ({cause})"
                ) from error
            if isinstance(error, FileNotFoundError | ValueError) or getattr(error, "status", 0) in (401, 403):
                raise UserError(f"cannot read {source} ({cause}); check the address, or give --mirror") from error
            if (pause := next(pauses, None)) is None:
                raise UserError(f"cannot read {source} ({cause}); the same command continues from here") from error
            tqdm.write(f"download failed ({cause}); trying again in {pause} s")
            time.sleep(pause)


@dataclass(eq=False)
class Field:
    """One variable of one file. Its array has canonical axis names and order, and is not yet in memory."""

    source: str
    name: str
    array: xr.Variable
    grid: Grid
    levels: list[float | None]
    times: np.ndarray | None  # None for a static field; -1 for a time that is not a whole hour
    preliminary: np.ndarray  # for each time: is it ERA5T?
    hourly: bool  # an accumulation over one hour
    encoding: dict[str, Any]
    units: str  # as the file has them
    close: Callable[[], None]  # frees the open file's caches; reading opens it again

    def channels(self) -> list[Channel]:
        units = VARIABLES[self.name].units if self.name in VARIABLES else self.units
        return [Channel(self.name, level, units) for level in self.levels]

    def to_si(self) -> tuple[float, float]:
        if self.name not in VARIABLES or not self.units:
            return 1, 0
        return conversion(self.units, VARIABLES[self.name].units, f"{self.source}: {self.name}")

    def read(self, steps: np.ndarray, levels: Sequence[int]) -> np.ndarray:
        """Values at these positions in `times` and `levels`, as (time, level, latitude, longitude)."""
        part = self.array.isel({"time": steps, "level": levels}, missing_dims="ignore")
        part = attempt(self.source, part.compute).set_dims(tuple(AXES))
        values, (scale, shift) = part.values, self.to_si()
        return (values if (scale, shift) == (1, 0) else values * scale + shift).astype(np.float32, copy=False)


def canonical(dataset: xr.Dataset, source: str, close: Callable[[], None] = lambda: None) -> list[Field]:
    """Bring a dataset's gridded variables to WeatherBench's names, SI units and the store's order."""
    lower = {str(name).lower(): name for name in (*dataset.dims, *dataset.variables)}
    found = {axis: next((lower[name] for name in names if name in lower), None) for axis, names in AXES.items()}
    if found["latitude"] not in dataset.variables or found["longitude"] not in dataset.variables:
        raise UserError(f"{source} has no latitude and longitude, so it is not gridded weather data")
    for cause, names in REFUSED_AXES.items():
        for axis in (dataset[lower[name]] for name in names if name in lower):
            if axis.size > 1 or (cause.startswith("forecast") and axis.values.astype(float).any()):
                raise UserError(f"{source} holds {cause}")
    coords = {axis: dataset[name].variable for axis, name in found.items() if name in dataset.variables}
    if any(coord.ndim > 1 for coord in coords.values()) or coords["latitude"].dims == coords["longitude"].dims:
        raise UserError(f"{source} is not on a regular latitude-longitude grid with one time axis; regrid it to one")
    axis_of = {coord.dims[0]: axis for axis, coord in coords.items() if coord.ndim}
    grid, order = global_grid(coords["latitude"].values, coords["longitude"].values, source)
    times = whole_hours(coords["time"].values, source) if "time" in coords else None
    expver = dataset[lower["expver"]] if "expver" in lower else xr.DataArray(1)
    era5t = expver.values.astype(str).astype(float) == 5
    versions = expver.dims[0] if expver.ndim and expver.dims[0] not in axis_of else None

    fields = []
    for key, variable in dataset.data_vars.variables.items():
        dims = tuple(axis_of.get(dim, dim) for dim in variable.dims)
        if not {"latitude", "longitude"} <= set(dims) or variable.dtype.kind not in "fiu":
            continue
        array = variable.to_base_variable()
        array.dims = dims
        array = array.isel(order | {d: 0 for d, n in array.sizes.items() if n == 1 and d not in (*AXES, versions)})
        timeless = times is None or ("time" not in dims and "time" in axis_of.values())
        on_levels = "level" in dims or ("level" in coords and not coords["level"].ndim and not timeless)
        name, units = identify(str(key), on_levels), str(variable.attrs.get("units", "")).strip()
        if name == "total_precipitation_6hr" != key and name in dataset:
            continue  # the 6-hour totals are there already
        kind = VARIABLES[name].kind if name in VARIABLES else "static" if name in OTHER_STATICS else None
        on_levels = "level" in dims or (on_levels and kind in ("upper", None))
        if not units and ALIASES.get(str(key).lower(), "").startswith("geopotential"):
            units = "m"
        accumulated = name == "total_precipitation_6hr" or variable.attrs.get("GRIB_stepType") == "accum"
        for version in range(expver.size) if versions in dims else [slice(None)]:
            field = Field(
                source=source,
                name=name,
                array=array.isel({versions: version}) if versions in dims else array,
                grid=grid,
                levels=pressures(coords["level"], source) if on_levels else [None],
                times=None if timeless or kind == "static" else times,
                preliminary=np.resize(
                    era5t[version] if versions in dims else era5t & (not versions), 1 if times is None else len(times)
                ),
                hourly=accumulated and not str(key).lower().endswith("_6hr"),
                encoding=variable.encoding,
                units=units,
                close=close,
            )
            fields.append(field)
    if not fields:
        raise UserError(f"{source} has no variable on its latitude-longitude grid")
    return fields


def identify(key: str, on_levels: bool) -> str:
    """A variable's WeatherBench name, or else its own. `z` is geopotential on levels, and orography without."""
    names = [name for name in VARIABLES if is_named(name, ALIASES.get(key.lower(), key))]
    return (names[0] if on_levels else names[-1]) if names else key


def global_grid(lat: np.ndarray, lon: np.ndarray, source: str) -> tuple[Grid, dict[Any, Any]]:
    """The canonical grid, and the indices that bring a file's axes to it. Refuses anything but the globe."""
    lat, rows = np.unique(np.atleast_1d(lat).astype(np.float32).astype(float).round(5), return_index=True)
    east = (np.atleast_1d(lon).astype(float) + 1e-3) % 360 - 1e-3
    columns = np.argsort(east, kind="stable")
    columns = columns[np.diff(east[columns], prepend=-1) > 1e-3]  # 360 repeats 0
    even = max(0.0, round(east[columns[0]], 4)) + np.arange(len(columns)) * 360 / len(columns)
    spacing = np.diff(lat) if len(lat) > 1 else np.zeros(1)
    reach = 1.01 * spacing.max()
    if len(columns) < 2 or np.abs(east[columns] - even).max() > 1e-2 or lat[0] > reach - 90 or lat[-1] < 90 - reach:
        extent = f"latitude {lat[0]:g} to {lat[-1]:g}, longitude {np.min(lon):g} to {np.max(lon):g}"
        raise UserError(f"{source} is a regional crop ({extent}), or unevenly spaced; the model needs the whole globe")
    if spacing.max() > 1.1 * spacing.min() or np.abs(lat).max() > 90.001:
        raise UserError(f"{source} has latitudes that are neither evenly spaced nor Gaussian, from -90 to 90")

    def indexer(index: np.ndarray) -> Any:  # a slice reads much faster than a list
        ordered = np.arange(len(index))
        if (index == ordered[::-1]).all():
            return slice(len(index) - 1, None, -1)
        return slice(len(index)) if (index == ordered).all() else index

    return Grid(lat + 0.0, even), {"latitude": indexer(rows), "longitude": indexer(columns)}


def whole_hours(times: np.ndarray, source: str) -> np.ndarray:
    if times.dtype.kind != "M" or np.isnat(times).any():
        raise UserError(f"{source} has times that are not dates of the standard calendar; check their units attribute")
    minutes = (np.atleast_1d(times) + np.timedelta64(30, "s")).astype("datetime64[m]")
    return np.where(minutes.astype(np.int64) % 60 == 0, hours(minutes), -1)


def pressures(levels: xr.Variable, source: str) -> list[float | None]:
    values = np.atleast_1d(levels.values).astype(float)
    if "model" in str(levels.attrs.get("long_name", "")).lower() or not (values > 0).all():
        raise UserError(f"{source} is not on pressure levels; download it on those")
    units = str(levels.attrs.get("units") or ("Pa" if values.max() > 1100 else "hPa"))
    return (values * conversion(units, "Pa", f"{source}: the level axis")[0] / 100).round(4).tolist()


def check_values(values: np.ndarray, channels: Sequence[Channel], source: str) -> np.ndarray:
    """Refuse values that cannot be their variable. Returns which (time, level) maps are free of NaN."""
    low, high = values.min((2, 3)), values.max((2, 3))
    finite = np.isfinite(low) & np.isfinite(high)
    for i, channel in enumerate(channels):
        if channel.name not in VARIABLES or not finite[:, i].any():
            continue
        known, least, most = VARIABLES[channel.name], low[finite[:, i], i], high[finite[:, i], i]
        wrong, hint = (least < known.low) | (most > known.high), "check its units attribute"
        if channel.name == "geopotential" and channel.level:
            typical = GRAVITY * 7300 * math.log(1013 / channel.level)  # a scale height of 7.3 km
            wrong |= (most < typical / 2 - 1000) | (least > 2 * typical + 2000)
            hint = "if it is height, its units attribute must be m"
        elif channel.name == "geopotential_at_surface":
            wrong |= least > 5000
            hint = "if it is on a pressure level, the file needs a level coordinate"
        elif channel.name == "relative_humidity" and (channel.level or 0) >= 300:
            wrong |= most < 2.5
            hint = "if it is a fraction, its units attribute must be 1"
        if wrong.any():
            span = f"{least[wrong][0]:.6g} to {most[wrong][0]:.6g} {channel.units}"
            raise UserError(f"{source}: {channel} runs from {span}, which it cannot; {hint}")
    return finite

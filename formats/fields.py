"""Any dataset to `Field`s: one variable of one file under its WeatherBench name, not yet read.

xarray does the decoding. A field knows how to deliver SI values in the store's order. A variable
that cannot be used becomes an `Unusable`, which stops a command only if it was asked for.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from formats.names import identify, levels_in_names
from formats.timing import Timing, not_an_analysis, spans, timing, whole_hours
from support.errors import UserError, attempt
from support.grids import REGIONS, Grid
from support.periods import STEP
from support.variables import GRAVITY, RAIN, VARIABLES, Channel, is_accumulated

AXES = {  # the names that they go by, where CF attributes do not tell
    "time": ("valid_time", "time"),
    "level": ("pressure_level", "level", "plev", "isobaricinhpa", "lev"),
    "latitude": ("latitude", "lat"),
    "longitude": ("longitude", "lon"),
}
ORIGIN = "model", "checkpoint", "trained_on", "source", "synthetic", "attribution", "seed", "request"
OTHER_STATICS = "sdor", "sdfor", "slt", "cl", "dl", "cvl", "cvh", "tvl", "tvh"  # ERA5 gives these a time axis
UNSTATED_UNITS = dict.fromkeys(["gh", "hgt", "zg", "geopotential_height", "orog", "orography"], "m")
UNSTATED_UNITS |= {"relative_humidity": "1", "apcp": "mm"}  # WeatherBench 2's, NCEP's. The others have ERA5's
# In place of a total's hours: it does not say them; its time bounds do, for each lead; it runs from the start.
UNSAID, BOUNDED, SINCE_START = -1, -2, math.inf
# For each SI unit: other units, as `conversion` spells them, and the scale and shift from them.
UNITS: dict[str, dict[str, tuple[float, float]]] = {
    "m2 s-2": {"m2s-2 m2/s2 jkg-1 j/kg": (1, 0), "m gpm": (GRAVITY, 0), "dam gpdm gpdam": (10 * GRAVITY, 0)},
    "K": {"k": (1, 0), "c": (1, 273.15)},
    "Pa": {"pa": (1, 0), "hpa mb mbar": (100, 0), "kpa": (1000, 0)},
    "kg kg-1": {"kgkg-1 kg/kg 1": (1, 0), "gkg-1 g/kg": (1e-3, 0)},
    "m s-1": {"ms-1 m/s": (1, 0), "kt knot knots": (1852 / 3600, 0)},
    "Pa s-1": {"pas-1 pa/s": (1, 0), "hpas-1 hpa/s": (100, 0)},
    "s-1": {"s-1 1/s /s": (1, 0)},
    "%": {"% percent": (1, 0), "1 (0-1) fraction dimensionless": (100, 0)},
    "m": {"m": (1, 0), "mm kgm-2 kg/m2": (1e-3, 0)},
    "1": {"1 (0-1) ~ - fraction dimensionless numeric proportion": (1, 0), "%": (0.01, 0)},
    "radians": {"radians radian rad": (1, 0), "degrees": (math.pi / 180, 0)},
}
SPELLINGS = {
    r"^[a-z ]+\((\w+)\)$": r"\1",  # as in Hectopascal(hPa)
    r"^(°|deg(rees?)?)[ _]?(?=[kc])": "", "kelvins?": "k", "celsius": "c", "met(er|re)s?": "m", "sec(ond)?s?": "s",
    "pascals?": "pa", "bars": "bar", "hecto": "h", "kilo": "k", "milli": "m", "grams?": "g", " per ": "/",
    r"[\s*^_.]": "",
}  # fmt: skip


@cache
def unit_factors(units: str, to: str) -> tuple[float, float] | None:
    """The scale and shift from some units to SI's, or to the same ones spelt otherwise, if there are any."""
    own, other = units.lower(), to.lower()
    for pattern, short in SPELLINGS.items():
        own, other = re.sub(pattern, short, own), re.sub(pattern, short, other)
    kinds = UNITS.get(to, {}) | {other: (1, 0)}
    return next((factors for spellings, factors in kinds.items() if own in spellings.split()), None)


@dataclass(eq=False)
class Field:
    """One variable of one file. Its array has canonical axis names and order, and is not yet in memory."""

    source: str
    key: str  # its name there
    name: str
    array: xr.Variable
    grid: Grid
    levels: list[float | None]
    times: np.ndarray | None  # None for a static field; -1 for a time that is not a whole hour
    preliminary: np.ndarray  # for each time: is it ERA5T?
    summed: float  # the hours that each value is a total over; 0 for a snapshot
    encoding: dict[str, Any]
    units: str  # as the file has them
    close: Callable[[], None]  # frees the open file's caches; reading opens it again
    timing: Timing | None = None  # a forecast's. Its `runs` are what can be read
    origin: tuple[tuple[str, str], ...] = ()  # those of its file's attributes that say who made it
    to: str = ""  # the units to give a variable that is in no table, if not its own

    @property
    def hourly(self) -> bool:
        return self.summed == 1 and not self.timing

    def runs(self, start: int, member: str) -> Iterator["Field"]:
        """What a forecast has of one run, along its valid times: like an analysis."""
        when = self.timing
        assert when
        own = (when.starts == start) & (when.members == member)
        summed = np.asarray(self.summed)
        if self.summed == BOUNDED:
            summed = since_start(when.spans, when.times - start)
        own, times, summed = np.broadcast_arrays(own, when.times, summed)
        for index in map(tuple, np.argwhere(own.any(-1))):
            array = self.array.isel({f"axis {i}": place for i, place in enumerate(index)})
            for hours in np.unique(summed[index][own[index]]).tolist():
                chosen = own[index] & (summed[index] == hours)
                if hours or not self.summed:  # a total at the start is over no time
                    yield replace(self, array=array, times=np.where(chosen, times[index], -1), summed=hours)

    def channels(self) -> list[Channel]:
        units = VARIABLES[self.name].units if self.name in VARIABLES else self.to or self.units
        return [Channel(self.name, level, units) for level in self.levels]

    def to_si(self) -> tuple[float, float]:
        to = VARIABLES[self.name].units if self.name in VARIABLES else self.to
        if factors := unit_factors(self.units, to) if to and self.units else (1, 0):
            return factors
        advice = "check its units attribute"
        raise UserError(f"{self.source}: {self.name} is in {self.units!r}, not a kind of {to}; {advice}")

    def read(self, steps: np.ndarray, levels: Sequence[int]) -> np.ndarray:
        """Values at these positions in `times` and `levels`, as (time, level, latitude, longitude)."""
        part = self.array.isel({"time": steps, "level": levels}, missing_dims="ignore")
        values = attempt(self.source, part.compute).set_dims(tuple(AXES)).values
        (low, high), (scale, shift) = valid_range(self.array.attrs, self.encoding), self.to_si()
        if not low <= values.min() <= values.max() <= high:
            blown = np.isinf(values) if self.timing else False  # that is no gap in a forecast
            values = np.where((low <= values) & (values <= high) | blown, values, np.nan)
        return (values if (scale, shift) == (1, 0) else values * scale + shift).astype(np.float32, copy=False)


class Unusable(NamedTuple):
    source: str
    key: str
    name: str
    why: str  # follows the variable's name in a sentence


def keep_names(fields: Sequence[Field], channels: Sequence[Channel]) -> None:
    """Where a store or a model has a variable under its name in the files, leave it that name and its units."""
    own = {(channel.name, channel.level) for channel in channels if channel.name not in VARIABLES}
    for field in fields:
        if any((field.key, level) in own for level in field.levels):
            field.name = field.key


def valid_range(attrs: dict[Any, Any], encoding: dict[str, Any]) -> tuple[float, float]:
    """What lies outside is missing: by the attributes, or as netCDF's default fill value. xarray applies neither."""
    limits = np.array(attrs.get("valid_range", [attrs.get("valid_min", -9.9e36), attrs.get("valid_max", 9.9e36)]))
    stated = [np.asarray(attrs[key]) for key in ("valid_range", "valid_min", "valid_max") if key in attrs]
    if encoding.get("dtype") == np.int16 and not stated and not encoding.keys() & {"_FillValue", "missing_value"}:
        stated = [limits := np.array([-32766, 32767])]
    step = encoding.get("scale_factor", 1)
    if stated and stated[0].dtype.kind in "iu":  # in packed units
        limits = np.sort((limits + np.array([-0.5, 0.5])) * step + encoding.get("add_offset", 0))
    return float(limits[0]), float(limits[1])


def axis_kind(name: Any, coord: xr.Variable) -> str | None:
    """A key of AXES, "height" or "model level", by a coordinate's CF attributes and then by its name."""
    standard, units, name = coord.attrs.get("standard_name"), str(coord.attrs.get("units")), str(name).lower()
    if re.search("hybrid|sigma|model.level|(^| )eta", f"{name} {standard} {coord.attrs.get('long_name')}".lower()):
        return "model level"
    if standard in ("latitude", "longitude", "time", "height"):
        return standard
    if match := re.fullmatch("degrees?_?(n|e)(orth|ast)?", units.lower()):
        return "latitude" if match[1] == "n" else "longitude"
    if standard == "air_pressure" or unit_factors(units, "Pa"):
        return "level"
    if coord.dtype.kind == "M" and coord.ndim and standard != "forecast_reference_time":
        return "time"
    if name in AXES["level"]:
        counts = (np.diff(np.unique(coord)) == 1).sum() > 2 or not (coord.values > 0).all()  # as no pressures do
        if units not in ("None", "") or counts:
            return "height" if unit_factors(units, "m") else "model level"
    return next((axis for axis, names in AXES.items() if name in names), None)


def canonical(
    dataset: xr.Dataset, source: str, close: Callable[[], None] = lambda: None, forecast: bool = False
) -> list[Field | Unusable]:
    """Bring an analysis's or a forecast's gridded variables to WeatherBench's names, SI and the store's order."""
    when = timing(dataset, source) if forecast else None
    dataset = dataset.squeeze("time") if when and dataset.sizes.get("time") == 1 else dataset
    small = {name: x for name, x in dataset.variables.items() if name in dataset.coords or x.ndim < 2}
    kinds = {name: axis_kind(name, small[name]) for name in sorted(small, key=lambda name: name not in dataset.coords)}
    coords = {axis: small[name] for name, axis in reversed(kinds.items()) if axis in ("time", "latitude", "longitude")}
    coords |= {"time": dataset["valid_time"].variable} if "valid_time" in dataset.variables else {}
    if when:
        coords.pop("time", None)
    if "latitude" not in coords or "longitude" not in coords:
        raise UserError(f"{source} has no latitude and longitude, so it is not gridded weather data")
    horizontal = {*coords["latitude"].dims, *coords["longitude"].dims}
    keys = [key for key, x in dataset.data_vars.items() if horizontal <= {*x.dims}]
    keys = [key for key in keys if dataset[key].dtype.kind in "fiu"]
    keys = [key for key in keys if key != "probability" or "event" not in dataset[key].dims]  # forecast.py's --event
    if not when and (why := not_an_analysis(dataset)):
        return [Unusable(source, str(key), identify(str(key), dataset[key].attrs, True), why) for key in keys]
    if any(coord.ndim > 1 for coord in coords.values()) or coords["latitude"].dims == coords["longitude"].dims:
        raise UserError(f"{source} is not on a regular latitude-longitude grid with one time axis; regrid it to one")
    if not keys:
        raise UserError(f"{source} has no variable on its latitude-longitude grid")
    axis_of = {coord.dims[0]: axis for axis, coord in coords.items() if coord.ndim}
    time_axes = when.dims if when else coords["time"].dims if "time" in coords else None
    if when:  # a run lies along the last
        axis_of |= {dim: "time" if dim == when.dims[-1] else f"axis {i}" for i, dim in enumerate(when.dims)}
    grid, order = ordered_grid(coords["latitude"].values, coords["longitude"].values, source, forecast)
    named_levels = levels_in_names(dataset, keys) if when and "level" not in kinds.values() else {}
    times = whole_hours(coords["time"], source) if "time" in coords else None
    expver = dataset["expver"] if "expver" in dataset.variables else xr.DataArray(1)
    era5t = np.char.lstrip(expver.values.astype(str), "0").astype("U1") == "5"
    bounded = when.spans if when else spans(dataset, xr.DataArray(coords.get("time")), source)
    versions = expver.dims[0] if expver.ndim and expver.dims[0] not in axis_of else None

    found: list[Field | Unusable] = []
    for key in keys:
        array, attrs = dataset[key].variable.to_base_variable(), dataset[key].attrs
        timeless = time_axes is None or not {*time_axes} <= {*array.dims}
        vertical = {  # its own vertical coordinates: an axis, or one that is a single value
            kind: small[name]
            for name, kind in kinds.items()
            if kind in ("level", "height", "model level") and set(small[name].dims) <= set(array.dims)
        }
        short, level = named_levels.get(key, (str(key), None))
        vertical |= {"level": xr.Variable((), level)} if level else {}
        axis = vertical["level"].dims if "level" in vertical else ()
        on_levels = bool(axis) or ("level" in vertical and not timeless)
        height = vertical["height"].values.item() if "height" in vertical and vertical["height"].size == 1 else 0
        name = identify(short, attrs, on_levels, height)
        if name == RAIN != key and name in dataset:
            continue  # the 6-hour totals are there already
        kind = VARIABLES[name].kind if name in VARIABLES else "static" if name in OTHER_STATICS else None
        on_levels = bool(axis) or (on_levels and kind in ("upper", None))
        array.dims = tuple("level" if dim in axis else axis_of.get(dim, dim) for dim in array.dims)
        array = array.isel(order | {d: 0 for d, n in array.sizes.items() if n == 1 and d not in (*AXES, versions)})
        summed, unclear = summed_hours(str(key), name, attrs, bounded, forecast)
        why = unusable(array, kind, on_levels, vertical, [versions, *axis_of.values()]) or unclear
        if when and (timeless or kind == "static"):
            why = "does not have the forecast's axes"
        if why:
            found.append(Unusable(source, str(key), name, why))
            continue
        levels: list[float | None] = [None]
        if on_levels:
            levels = pressures(vertical["level"], vertical["level"] is small.get("plev"), source)
        for version in range(expver.size) if versions in array.dims else [None]:
            preliminary = era5t[version] if version is not None else era5t & (versions is None)
            field = Field(
                source=source,
                key=str(key),
                name=name,
                array=array if version is None else array.isel({versions: version}),
                grid=grid,
                levels=levels,
                times=None if timeless or kind == "static" else times,
                preliminary=np.resize(preliminary, array.sizes.get("time", 1)),
                summed=summed,
                encoding=dataset[key].encoding,
                units=str(attrs.get("units", "")).strip() or UNSTATED_UNITS.get(short.lower(), ""),
                close=close,
                timing=when,
                origin=tuple((name, str(dataset.attrs[name])) for name in ORIGIN if name in dataset.attrs),
            )
            found.append(field)
    return found


def unusable(
    array: xr.Variable, kind: str | None, on_levels: bool, vertical: dict[str, xr.Variable], own_axes: Sequence[Any]
) -> str | None:
    """Why a variable cannot be a channel, if it cannot."""
    methods = f"{array.attrs.get('cell_methods')} {array.attrs.get('statistic')} {array.attrs.get('GRIB_stepType')}"
    if kind != "static" and re.search(r"time: *(\w+: *)*(mean|max|min|median)|\b(Mean|avg\w*|max|min)\b", methods):
        return "holds means or extremes over time, which are not snapshots; download hourly or 6-hourly values"
    if "model level" in vertical and (vertical["model level"].ndim or kind in ("upper", None)):
        return "is on model or other levels, not pressure levels in hPa or Pa; mend their units, or use cdo ml2pl"
    if other := set(array.dims) - {*AXES, *own_axes}:
        return f"has an unknown axis, {other.pop()}; select one value of it"
    if kind and (kind == "upper") != on_levels:
        return "has levels" if on_levels else "has no pressure level; add a level coordinate"
    return None


def since_start(hours: Any, lead: Any) -> np.ndarray:
    """The hours of a forecast's totals, with SINCE_START for those that are as long as their lead."""
    return np.where((hours == lead) & (lead >= STEP), SINCE_START, hours)


def summed_hours(key: str, name: str, attrs: dict[Any, Any], bounded: Any, forecast: bool) -> tuple[float, str]:
    """By its labels alone, the hours that each value is a total over, or 0 for a snapshot; and why that is unusable."""
    methods, units, title = (str(attrs.get(x, "")).lower() for x in ("cell_methods", "units", "long_name"))
    method = "".join(re.findall(r"(?:time|period|step|timedelta): *(?:\w+: *)*(sum|point)", methods)[:1])
    marked = "summed_hours" in attrs or attrs.get("GRIB_stepType") == "accum" or method == "sum"
    six = re.search(r"(_6hr|^tp06|^tp6h)$", key.lower())

    # Is it a total? One such as total_precipitation_24hr is a variable of its own, and is taken as it is.
    if not six and name != RAIN and re.search(r"_\d+hr$", key.lower()):
        return 0, ""
    if not (marked or six):
        if name == RAIN and method == "point":
            return 0, "is a total by its name, and a snapshot by its cell_methods; mend one of them"
        if not (method or units or forecast or name == RAIN) and is_accumulated(name, None):
            return 0, "has no units, so may be ERA5's total or a snapshot; give it units or cell_methods"
        if method == "point" or not (is_accumulated(name, units) or is_accumulated(title, units)):
            return 0, ""

    # Over how long? Bounds that do not end at their times are for other variables, unless this one is marked as a sum.
    in_title = re.search(r"\b(\d+)[ -]?(hr|hour)", title)
    hours = attrs.get("summed_hours") or (STEP if six else int(in_title[1]) if in_title else None)
    lengths = np.setdiff1d([] if bounded is None or "summed_hours" in attrs else bounded, [0])
    if len(lengths) and (marked or np.isfinite(lengths).all()):
        if np.isnan(lengths).any() or (hours and (lengths != hours).any()):
            return 0, "has time bounds that do not end at its times, or differ from its name's hours; mend them"
        hours = BOUNDED if forecast else lengths.item() if len(lengths) == 1 else UNSAID
    if not forecast and hours not in (None, 1, STEP):
        return 0, "is not a total over 1 or 6 hours; difference a running total first"
    return hours or (UNSAID if forecast else 1), ""  # ERA5's are hourly


def ordered_grid(lat: np.ndarray, lon: np.ndarray, source: str, forecast: bool) -> tuple[Grid, dict[Any, Any]]:
    """The canonical grid, and the indices that bring a file's axes to it. An analysis must cover the globe."""
    grid, rows, columns = Grid.of(lat, lon, source)
    if not forecast and (box := grid.bounds(to_poles=True)) != REGIONS["global"]:
        extent = "latitude {:g} to {:g}, longitude {:g} to {:g}".format(*box)
        raise UserError(f"{source} is a regional crop ({extent}); the model needs the whole globe")

    def indexer(index: np.ndarray) -> Any:  # a slice reads much faster than a list
        ordered = np.arange(len(index))
        if (index == ordered[::-1]).all():
            return slice(len(index) - 1, None, -1)
        return slice(len(index)) if (index == ordered).all() else index

    return replace(grid, cut=grid.cut and forecast), {"latitude": indexer(rows), "longitude": indexer(columns)}


def pressures(levels: xr.Variable, in_pascals: bool, source: str) -> list[float | None]:
    """In hPa. With no units, CMIP's `plev` is in Pa and any other axis in hPa."""
    units = str(levels.attrs.get("units") or ("Pa" if in_pascals else "hPa"))
    if not (to_pascals := unit_factors(units, "Pa")):
        raise UserError(f"{source} has pressure levels in {units!r}; use hPa or Pa")
    values = np.atleast_1d(levels.values).astype(float) * to_pascals[0] / 100
    if values.max() > 1100 or (values.max() <= 11 and in_pascals and "units" not in levels.attrs):
        raise UserError(f"{source} has a level of {levels.values.max():g}, hardly in {units}; set the levels' units")
    return values.round(4).tolist()

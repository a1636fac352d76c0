"""Read weather files as users have them, and convert them into a store.

xarray does the decoding. `canonical` then turns any dataset into `Field`s: one variable of one file
under its WeatherBench name, not yet read, which knows how to deliver SI values in the store's order.
A `Reader` merges the fields of many files into whole frames, a block of times at a time. data.py
packs those into a store, and forecast.py feeds them to a model.
"""

import math
import re
import shutil
import tempfile
import time
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from data import STEP, VARIABLES, Channel, Grid, Period, Store, UserError, append, begun, create_store, dates, hours
from data import index_dtype, is_named, list_times, locked, needs_extra, physical_memory, prefetch, size_text, spread

BUCKET = "https://storage.googleapis.com/weatherbench2/datasets/era5"
WEATHERBENCH = {
    "240x121": "1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr",
    "64x32": "1959-2023_01_10-6h-64x32_equiangular_conservative.zarr",
}
OTTER_LEVELS = 50.0, 100.0, 150.0, 200.0, 250.0, 300.0, 400.0, 500.0, 600.0, 700.0, 850.0, 925.0, 1000.0
OTTER_VARIABLES = [
    "geopotential", "specific_humidity", "temperature", "u_component_of_wind", "v_component_of_wind",
    "vertical_velocity", "2m_temperature", "10m_u_component_of_wind", "10m_v_component_of_wind",
    "mean_sea_level_pressure", "land_sea_mask", "geopotential_at_surface", "angle_of_sub_gridscale_orography",
    "anisotropy_of_sub_gridscale_orography", "slope_of_sub_gridscale_orography",
]  # fmt: skip
GRAVITY = 9.80665
BLOCK_BYTES = 2**27  # of float32 values in one read or one block of frames; bounds the memory
PAUSES = 1, 2, 4, 8, 16, 30, 60  # seconds before each new try of a failed download
PROBES = 32  # frames that must all have NaN before a channel is given up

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


# ---- One dataset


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


# ---- Files


def attempt(source: str, action: Callable[[], Any]) -> Any:
    """Do some reading. A download that fails is tried again; whatever fails in the end names its source."""
    pauses = iter(PAUSES if "://" in source else ())
    while True:
        try:
            return action()
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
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


def is_zarr(path: Path) -> bool:
    return any((path / name).exists() for name in (".zgroup", ".zmetadata", "zarr.json"))


def signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def weather_files(path: Path) -> Iterator[Path]:
    """A file or Zarr store itself, or those under a folder. Hidden files and other kinds are passed over."""
    if not path.is_dir() or is_zarr(path):
        yield path
        return
    for child in sorted(child for child in path.iterdir() if not child.name.startswith(".")):
        if child.is_dir() or re.fullmatch(r"\.(nc\d?|netcdf|cdf|gri?b\d?|zip)", child.suffix.lower()):
            yield from weather_files(child)
        elif not child.suffix and signature(child) in (b"CDF\x01", b"CDF\x02", b"\x89HDF", b"GRIB"):
            yield child


def open_zarr(location: str) -> xr.Dataset:
    options: dict[str, Any] = {}
    with needs_extra("zarr"):
        import zarr  # noqa: F401

        if "://" in location:
            import aiohttp
            import fsspec  # noqa: F401

            client = dict(trust_env=True, timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=60))
            options = dict(storage_options=dict(client_kwargs=client), consolidated=True, zarr_format=2)
    options = options or dict(consolidated=False)
    return xr.open_dataset(location, engine="zarr", chunks=None, cache=False, decode_timedelta=False, **options)


def open_file(path: Path, source: str, scratch: Path) -> list[Field]:
    if is_zarr(path):
        return canonical(open_zarr(str(path)), source)
    magic = signature(path)
    if not magic:
        raise UserError(f"{source} is empty; download it again")
    if magic.startswith(b"PK"):  # the CDS sends several netCDF files as a zip, under any name
        folder = Path(tempfile.mkdtemp(dir=scratch))
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
        if not (members := list(weather_files(folder))):
            raise UserError(f"{source} is a zip with no weather file in it")
        return [field for member in members for field in open_file(member, f"{source} ({member.name})", scratch)]
    if magic == b"GRIB":
        with needs_extra("grib"):
            import cfgrib
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # cfgrib's own use of xarray
            options = dict(indexpath="", errors="raise")
            datasets = cfgrib.open_datasets(str(path), options, cache=False, decode_timedelta=False)
        return [field for dataset in datasets for field in canonical(dataset, source)]
    if magic.startswith(b"CDF"):
        check_whole(path, source)
    with xr.backends.NetCDF4DataStore.open(path) as file:
        return canonical(xr.open_dataset(file, cache=False, decode_timedelta=False), source, file.close)


def check_whole(path: Path, source: str) -> None:
    """The netCDF library reads zeros past the end of a classic file, but refuses to past the end of memory."""
    import netCDF4

    with netCDF4.Dataset("whole", memory=np.memmap(path, mode="r").data) as dataset:
        try:
            for variable in dataset.variables.values():
                if variable.size:
                    variable[(-1,) * variable.ndim]
        except (OSError, RuntimeError):
            raise UserError(f"{source} is truncated; download it again") from None


@contextmanager
def open_inputs(inputs: Sequence[str | Path]) -> Iterator[list[Field]]:
    """The fields of all the weather files among and under these paths."""
    paths = [Path(path) for path in inputs]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise UserError(f"there is no file or folder {', '.join(missing)}")
    if not (files := sorted({file for path in paths for file in weather_files(path)})):
        raise UserError(f"there is no netCDF, GRIB or Zarr data in {', '.join(map(str, paths))}")
    with tempfile.TemporaryDirectory() as scratch:
        fields: list[Field] = []
        for file in tqdm(files, "open", unit="file", delay=2, disable=None):
            fields += attempt(str(file), lambda: open_file(file, str(file), Path(scratch)))  # noqa: B023
        yield fields


# ---- Merging


def regridder(source: Grid, target: Grid) -> Callable[[np.ndarray], np.ndarray]:
    """Conservative regridding: a new cell is the mean of the old ones, weighted by the area that they share."""
    if source.matches(target):
        return lambda values: values

    def shared(old: np.ndarray, new: np.ndarray) -> np.ndarray:  # from the cells' edges
        return (np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])).clip(0)

    old, new = (g.lon[0] + (np.arange(len(g.lon) + 1) - 0.5) * 360 / len(g.lon) for g in (source, target))
    overlaps = shared(source.edges(), target.edges()), np.sum([shared(old + lap, new) for lap in (-360, 0, 360)], 0)
    rows, columns = (overlap / overlap.sum(1, keepdims=True) for overlap in overlaps)
    return lambda values: (rows @ values @ columns.T).astype(np.float32)


def disagree(a: np.ndarray, b: np.ndarray, packing: float) -> bool:
    """Whether two copies of a map differ by more than a file's `packing` step and the archive's 16 bits."""
    return bool(np.abs(a - b).max() > packing + np.ptp(a) / 2**14 + 1e-6 * np.abs(a).max())


class Reader:
    """Merges fields into frames of some channels, on `grid` or, if that is None, on the one that they share."""

    def __init__(self, fields: Sequence[Field], channels: Sequence[Channel], grid: Grid | None) -> None:
        self.channels = list(channels)
        column = {channel: i for i, channel in enumerate(channels)}
        self.uses: dict[Field, dict[int, int]] = {}  # a field's levels to their columns in a frame
        for field in fields:
            if uses := {level: column[c] for level, c in enumerate(field.channels()) if c in column}:
                self.uses[field] = uses
        first = next(iter(self.uses))
        self.grid = grid or first.grid
        for field in self.uses:
            field.to_si()
            if other := set(field.array.dims) - set(AXES):
                raise UserError(
                    f"{field.source}: {field.name} has an unknown axis, {other.pop()}; leave it out with --vars"
                )
            if field.name in VARIABLES and (VARIABLES[field.name].kind == "upper") == (field.levels == [None]):
                cause = "has no pressure level; add a level coordinate" if field.levels == [None] else "has levels"
                raise UserError(f"{field.source}: {field.name} {cause}")
            if not grid and not field.grid.matches(first.grid):
                grids = " and ".join(f"{f.source} is on {f.grid.describe()}" for f in (first, field))
                raise UserError(f"the files are on different grids: {grids}; give --grid to bring them to one")
        self.packing = np.zeros(len(channels))  # twice the coarsest int16 step that any file has for a channel
        for field, uses in self.uses.items():
            step = 2 * abs(field.encoding.get("scale_factor", 0)) * field.to_si()[0]
            np.maximum.at(self.packing, list(uses.values()), step)
        spans = [
            (f.times.min() if len(f.times) else 0, f.times.max(initial=0)) for f in self.uses if f.times is not None
        ]
        self.spans = np.array(spans).reshape(-1, 2)

    def maps(self, field: Field, steps: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """A field's maps that are free of NaN, as (step, column, values)."""
        levels, columns = list(self.uses[field]), list(self.uses[field].values())
        regrid = regridder(field.grid, self.grid)
        size = max(1, BLOCK_BYTES // (4 * len(levels) * math.prod(field.grid.shape)))
        for i in range(0, len(steps), size):
            part = steps[i : i + size]
            values = field.read(part, levels)
            for t, level in np.argwhere(check_values(values, [self.channels[c] for c in columns], field.source)):
                yield part[t], columns[level], regrid(values[t, level])

    def static(self) -> dict[Channel, np.ndarray]:
        """For a reader of static fields: each one's map, unless it has NaN."""
        found: dict[int, tuple[np.ndarray, str]] = {}
        for field in self.uses:
            for _, column, values in self.maps(field, np.unique([0, field.array.sizes.get("time", 1) - 1])):
                first, source = found.setdefault(column, (values, field.source))
                if disagree(first, values, self.packing[column]):
                    raise UserError(f"the static field {field.name} differs between {source} and {field.source}")
            field.close()
        return {self.channels[column]: found[column][0] for column in sorted(found)}

    def held(self, period: Period | None) -> dict[Channel, np.ndarray]:
        """The times at 00, 06, 12 and 18 UTC for which the files have each channel."""
        parts: dict[Channel, list[np.ndarray]] = defaultdict(list)
        hourly: dict[Channel, list[np.ndarray]] = defaultdict(list)
        for field, uses in self.uses.items():
            assert field.times is not None
            for column in uses.values():
                (hourly if field.hourly else parts)[self.channels[column]].append(field.times)
        for channel, pieces in hourly.items():
            times = np.unique(np.concatenate(pieces))
            ends = times[(times % STEP == 0) & (period.holds(times) if period else True)]
            there = np.isin(ends[:, None] - np.arange(2 * STEP), times)
            whole = there[:, :STEP].all(1)
            begins = (np.diff(there.astype(int)) <= 0).all(1)  # the record begins within these 6 hours
            if len(ends) and (not whole.any() or not (whole | begins).all()):
                end = dates(ends[np.argmin(whole | (begins & whole.any()))])
                raise UserError(
                    f"{channel.name} is summed from hourly totals, but the 6 hours up to {end} are not all there; "
                    "download every hour, or leave it out with --vars"
                )
            parts[channel].append(ends[whole])
        held = {channel: np.unique(np.concatenate(parts[channel])) for channel in self.channels}
        return {c: t[(t % STEP == 0) & (period.holds(t) if period else True)] for c, t in held.items()}

    def read(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The frames at some sorted times, and which of their (time, channel) maps were found free of NaN."""
        summed = (times[:, None] - np.arange(STEP)).ravel()
        near = (self.spans[:, 1] > times[0] - STEP) & (self.spans[:, 0] <= times[-1])
        fields = [field for field, is_near in zip(self.uses, near, strict=True) if is_near]

        def fetch(field: Field) -> Iterator[tuple[int, int, np.ndarray]]:
            steps = np.flatnonzero(np.isin(np.asarray(field.times), summed if field.hourly else times))
            return self.maps(field, steps) if len(steps) else iter(())

        frames = np.empty((len(times), len(self.channels), *self.grid.shape), np.float32)
        found = np.zeros(frames.shape[:2], bool)
        row = {int(time): i for i, time in enumerate(times)}
        origin: dict[tuple[int, int, bool], tuple[bool, str]] = {}  # whether a map is ERA5T, and its file
        single_hours: dict[tuple[int, int, bool], np.ndarray] = {}
        with ThreadPoolExecutor(16) as pool:
            remote = any("://" in field.source for field in fields)
            results = pool.map(lambda field: list(fetch(field)), fields) if remote else map(fetch, fields)
            for field, maps in zip(fields, results, strict=True):
                assert field.times is not None
                for step, column, values in maps:
                    when, preliminary = int(field.times[step]), bool(field.preliminary[step])
                    key = when, column, field.hourly
                    kept = single_hours.setdefault(key, values.copy()) if field.hourly else frames[row[when], column]
                    if key not in origin or origin[key][0] > preliminary:
                        kept[:], origin[key] = values, (preliminary, field.source)
                    elif origin[key][0] == preliminary and disagree(kept, values, self.packing[column]):
                        raise UserError(
                            f"{origin[key][1]} and {field.source} disagree on {self.channels[column]} at "
                            f"{dates(when)}; remove one of them"
                        )
        for field in fields:
            field.close()
        for when, column, hourly in origin:
            parts = [(when - hour, column, True) for hour in range(STEP)]
            if not hourly:
                found[row[when], column] = True
            elif when in row and all(part in single_hours for part in parts):
                frames[row[when], column] = np.sum([single_hours[part] for part in parts], 0)
                found[row[when], column] = True
        return frames, found

    def blocks(self, times: np.ndarray) -> list[np.ndarray]:
        """Split times into blocks that fit in memory. For Zarr they end where chunks do, so each is read once."""
        size = min(max(1, BLOCK_BYTES // (4 * len(self.channels) * math.prod(self.grid.shape))), 1024)
        field, position = next(iter(self.uses)), np.arange(len(times))
        if "chunks" in field.encoding and "time" in field.array.dims and field.times is not None:
            chunk = field.encoding["chunks"][field.array.dims.index("time")]
            if chunk <= size and (np.diff(field.times) == STEP).all():
                size, position = size // chunk * chunk, (times - field.times[0]) // STEP
        return np.split(times, np.flatnonzero(np.diff(position // size)) + 1) if len(times) else []


# ---- Converting


def otter_channels(levels: Sequence[float] = OTTER_LEVELS) -> list[Channel]:
    """Otter's channels and static fields."""
    return [
        Channel(name, level, VARIABLES[name].units)
        for name in OTTER_VARIABLES
        for level in (levels if VARIABLES[name].kind == "upper" else [None])
    ]


def select(
    fields: Sequence[Field], names: Sequence[str] | None, levels: Sequence[float] | None
) -> tuple[list[Channel], list[Channel]]:
    """The channels and the static fields to keep, in the store's order."""
    held = {channel: field.times is None for field in fields for channel in field.channels()}
    keys = {channel[:2] for channel in held}
    otter = {channel[:2] for channel in otter_channels(levels or OTTER_LEVELS)}
    if not names and keys.issuperset(otter):
        kept = [channel for channel in held if channel[:2] in otter]
    else:
        asked = [ALIASES.get(name.lower(), name) for name in names or ()]
        kept = [channel for channel in held if not names or any(is_named(channel.name, name) for name in asked)]
        missing = [name for name in asked if not any(is_named(channel.name, name) for channel in kept)]
        upper = sorted({channel.name for channel in kept if channel.level})
        missing += [f"{name} at {at:g} hPa" for name in upper for at in levels or () if (name, at) not in keys]
        if levels and not upper:
            missing.append("any variable on pressure levels")
        if missing:
            raise UserError(
                f"the files lack {', '.join(missing)}. They hold {', '.join(sorted({c.name for c in held}))}"
            )
        kept = [channel for channel in kept if not levels or channel.level in (None, *levels)]

    for name in {channel.name for channel in kept}:
        if len({(f.channels()[0].units, f.times is None) for f in fields if f.name == name}) > 1:
            raise UserError(f"the files disagree on the units of {name}, or on whether it has a time axis")
    rank = {name: i for i, name in enumerate(VARIABLES)}
    kept.sort(key=lambda channel: (rank.get(channel.name, len(rank)), channel.name, channel.level or 0))
    if all(held[channel] for channel in kept):
        raise UserError(f"only static fields here ({', '.join(map(str, kept))}); add files of weather with a time axis")
    return [channel for channel in kept if not held[channel]], [channel for channel in kept if held[channel]]


def common_times(reader: Reader, period: Period | None) -> np.ndarray:
    """The times that every channel has. Says which others are lost, and to which variable."""
    held = reader.held(period)
    every, counts = np.unique(np.concatenate(list(held.values())), return_counts=True)
    times = every[counts == len(held)]
    if not len(times):
        spans = {f"{c.name} {Period.spanning(t) if len(t) else 'none'}" for c, t in reader.held(None).items()}
        within = f" in {period}" if period else ""
        raise UserError(f"no time at 00, 06, 12 or 18 UTC{within} has every variable: {', '.join(sorted(spans))}")
    lacking: dict[str, list[Channel]] = defaultdict(list)
    for channel, own in held.items():
        if len(own) < len(every):
            lacking[list_times(np.setdiff1d(every, own))].append(channel)
    for text, channels in lacking.items():
        print(f"left out, for lack of {listed(channels)}: {text}")
    return times


def listed(channels: Sequence[Channel]) -> str:
    return ", ".join(map(str, channels[:4])) + f" and {len(channels) - 4} more" * (len(channels) > 4)


def check_room(out: Path, channels: int, grid: Grid, frames: int) -> int:
    """The bytes that these frames will take, if the disk and the memory have room."""
    values = channels * math.prod(grid.shape)
    if 24 * values > physical_memory():  # a few float32 copies are alive at once
        raise UserError(f"one {grid} frame needs {size_text(24 * values)} of memory; choose a coarser --grid")
    size, free = frames * (2 * values + index_dtype(channels).itemsize), shutil.disk_usage(out).free
    if size > free:
        raise UserError(
            f"{out} needs {size_text(size)} and has {size_text(free)} free; "
            "choose a shorter --period, a coarser --grid or another --out"
        )
    return size


def still_to_write(store: Store, reader: Reader, static: dict[Channel, np.ndarray], times: np.ndarray) -> np.ndarray:
    """Check that the files continue a store, by one stored frame from each, and return the later times."""
    advice = "to make a new store, choose another --out"
    if not store.grid.matches(reader.grid):
        raise UserError(f"{store.path} is on {store.grid.describe()}, not {reader.grid.describe()}; {advice}")
    for channel, values in static.items():
        if channel not in store.statics or disagree(
            store.static[store.statics.index(channel)], values, np.ptp(values) / 1e3
        ):
            raise UserError(f"{store.path} does not have this {channel}; leave it out with --vars or, {advice}")
    stored = np.intersect1d(times, store.times)
    probes = {int(own[-1]) for field in reader.uses if len(own := np.intersect1d(np.asarray(field.times), stored))}
    unstored = np.setdiff1d(times[times < store.times[-1]], stored)
    later = f"add only later dates with a --period from {dates(store.times[-1] + STEP)}"
    for block in reader.blocks(np.union1d(np.array(sorted(probes), int), unstored)):
        for when, frame, found in zip(block, *reader.read(block), strict=True):
            if when in unstored:
                if found.all():
                    raise UserError(
                        f"{store.path} cannot take {dates(when)}, which is before its end; {later} or, {advice}"
                    )
                continue
            old = store.read(np.searchsorted(store.times, [when]))[0].numpy()
            for column in np.flatnonzero(found):
                if disagree(old[column], frame[column], reader.packing[column]):
                    raise UserError(
                        f"{store.path} has another {store.channels[column]} at {dates(when)}; {later} or, {advice}"
                    )
    print(f"{store.path} has {len(store.times):,} frames, up to {dates(store.times[-1])}; they stay as they are")
    return times[times > store.times[-1]]


def always_nan(reader: Reader, times: np.ndarray, found: np.ndarray) -> list[Channel]:
    """Of the channels not `found` in a first block, those that also have NaN in frames from all over the period."""
    suspects = [channel for channel, seen in zip(reader.channels, found.T, strict=True) if not seen.any()]
    for when in spread(times, PROBES):
        if suspects:
            _, (found,) = Reader(list(reader.uses), suspects, reader.grid).read(np.array([when]))
            suspects = [channel for channel, seen in zip(suspects, found, strict=True) if not seen]
    return suspects


def leave_out(channels: Sequence[Channel], asked: bool, why: str) -> None:
    if channels and asked:
        raise UserError(f"{listed(channels)}: {why}; drop it from --vars or --levels")
    if channels:
        print(f"left out {listed(channels)}: {why}")


def write_store(
    fields: Sequence[Field],
    out: Path,
    names: Sequence[str] | None,
    levels: Sequence[float] | None,
    period: Period | None,
    grid: Grid | None,
) -> None:
    """Make, continue or extend the store in a locked folder."""
    store, (channels, statics) = begun(out), select(fields, names, levels)
    if store:
        chosen = channels if names or levels else [channel for field in fields for channel in field.channels()]
        if missing := [channel for channel in store.channels if channel not in chosen]:
            raise UserError(f"the store {out} has {listed(missing)}, which this lacks; for a new one, change --out")
        leave_out([c for c in channels if c not in store.channels], bool(names), f"not in the existing store {out}")
        channels = store.channels
    Reader(fields, channels + statics, grid)  # checks every file's grid and units before any is read
    reader = Reader(fields, channels, grid)
    check_room(out, len(channels), reader.grid, frames=0)
    times = common_times(reader, period)
    if period:
        print(f"the files cover {Period.spanning(times)} of the period")
    static = Reader(fields, statics, reader.grid).static() if statics else {}
    leave_out([channel for channel in statics if channel not in static], bool(names), "it has NaN")
    if store:
        times = still_to_write(store, reader, static, times)
    size = check_room(out, len(channels), reader.grid, len(times))
    print(f"{len(times):,} frames of {len(channels)} channels to write: {size_text(size)} on disk", flush=True)
    if "://" in fields[0].source:
        download = 4 * len(times) * len(channels) * math.prod(fields[0].grid.shape)
        print(f"the download is about {size_text(download)} before compression", flush=True)

    blocks = reader.blocks(times)
    read_already = {}
    if not store:
        read_already[0] = reader.read(blocks[0])
        if hopeless := always_nan(reader, times, read_already[0][1]):
            leave_out(hopeless, bool(names), "it has NaN in every frame tried, from all over the period")
            if len(hopeless) == len(channels):
                raise UserError("every variable has NaN in every frame; the model needs fields that cover the globe")
            reader = Reader(fields, [channel for channel in channels if channel not in hopeless], reader.grid)
            times = common_times(reader, period)
            blocks, read_already = reader.blocks(times), {}
        create_store(out, reader.grid, reader.channels, static)
    results = prefetch(lambda i: read_already.pop(i, None) or reader.read(blocks[i]), range(len(blocks)), ahead=1)

    def whole_frames() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with tqdm(desc="convert", total=len(times), unit="frame", disable=None) as bar:
            for block, (frames, found) in zip(blocks, results, strict=True):
                whole = found.all(1)
                if not whole.all():
                    culprits = [channel for channel, ok in zip(reader.channels, found.all(0), strict=True) if not ok]
                    bar.write(f"left out, for NaN in {listed(culprits)}: {list_times(block[~whole])}")
                yield (block, frames) if whole.all() else (block[whole], frames[whole])
                bar.update(len(block))

    if not append(out, whole_frames()):
        raise UserError("every frame has NaN in some variable; choose the others with --vars")


def parse_grid(text: str) -> Grid:
    if not (match := re.fullmatch(r"(\d{1,5})x(\d{1,5})", text)) or not int(match[1]) >= int(match[2]) >= 2:
        raise UserError(f"--grid {text} is not LONxLAT; write 240x121 or 64x32")
    return Grid.regular(int(match[1]), int(match[2]))


def convert(
    inputs: Sequence[str],
    out: Path,
    names: Sequence[str] | None = None,
    levels: Sequence[float] | None = None,
    period: str | None = None,
    grid: str | None = None,
    mirror: str | None = None,
) -> None:
    """What `python data.py` does: files, or WeatherBench 2's ERA5, to a store."""
    download = list(inputs) == ["weatherbench2"]
    if mirror and not download:
        raise UserError("--mirror goes with `python data.py weatherbench2` only")
    span = Period.parse(period or "1979:2021") if period or download else None
    target = parse_grid(grid) if grid else None
    with ExitStack() as stack:
        if download:
            url = f"{(mirror or BUCKET).rstrip('/')}/{WEATHERBENCH.get(str(target), WEATHERBENCH['240x121'])}"
            fields = attempt(url, lambda: canonical(open_zarr(url), url))
        else:
            fields = stack.enter_context(open_inputs(inputs))
        with locked(out):
            write_store(fields, out, names, levels, span, target)

"""A forecast in WeatherBench's layout, and written a lead at a time as CF netCDF, GRIB 2 or a CSV of places."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from formats import grib
from formats.files import SUFFIXES
from formats.places import COLUMNS, QUANTILES, Places, interpolate
from support.files import as_text, atomic
from support.grids import GRID_AXES, Box, Grid
from support.periods import STEP, dates
from support.variables import VARIABLES, Channel, Event

LEAD = "prediction_timedelta"
Writer = Iterator[Callable[[np.ndarray, int], None]]  # yields what takes each frame, and its lead in hours


class Layout(NamedTuple):
    """What a forecast's frames are: (member, channel, latitude, longitude), with one more channel for each event."""

    channels: Sequence[Channel]
    grid: Grid
    start: int
    is_ensemble: bool
    attrs: dict[str, Any]
    land: np.ndarray | None = None  # the land-sea mask
    events: Sequence[Event] = ()

    def probability(self, frame: np.ndarray) -> np.ndarray:
        """The share of the members that have each event, from a frame's maps or places. A hole stays NaN."""
        values = frame[:, len(self.channels) :].swapaxes(0, 1)  # (event, member, ...)
        happens = np.reshape([event.happens(x) for event, x in zip(self.events, values, strict=True)], values.shape)
        return np.where(np.isnan(values), values, happens).mean(1, dtype=values.dtype)

    def dataset(self, frame: np.ndarray, lead: int) -> xr.Dataset:
        levels = sorted({channel.level for channel in self.channels if channel.level})
        absent = np.full_like(frame[:, 0], np.nan)  # at a level that only other variables have
        dataset = xr.Dataset(attrs=dict(Conventions="CF-1.10") | self.attrs)
        for name, units in {channel.name: channel.units for channel in self.channels}.items():
            maps = {channel.level: frame[:, i] for i, channel in enumerate(self.channels) if channel.name == name}
            if None in maps:
                variable = xr.Variable(("number", *GRID_AXES), maps[None])
            else:
                stacked = np.stack([maps.get(level, absent) for level in levels], 1)
                variable = xr.Variable(("number", "level", *GRID_AXES), stacked)
            variable.attrs = dict(long_name=name.replace("_", " "), units=units)
            if name in VARIABLES and VARIABLES[name].cf:
                variable.attrs["standard_name"] = VARIABLES[name].cf
            dataset[name] = variable.set_dims(("time", LEAD, *variable.dims))
        if self.events:
            about = dict(long_name="share of the members that have the event", units="1")
            dataset["probability"] = ("time", LEAD, "event", *GRID_AXES), self.probability(frame)[None, None], about
        coords = {
            "time": (dates([self.start]).astype("datetime64[ns]"), dict(standard_name="forecast_reference_time")),
            LEAD: ([lead], dict(standard_name="forecast_period", units="hours", dtype="timedelta64[ns]")),
            "number": (np.arange(len(frame)), dict(standard_name="realization")),
            "event": ([event.text for event in self.events], {}),
            "level": (levels, dict(standard_name="air_pressure", units="hPa", positive="down")),
            "latitude": (self.grid.lat, dict(standard_name="latitude", units="degrees_north")),
            "longitude": (self.grid.lon, dict(standard_name="longitude", units="degrees_east")),
        }
        dataset = dataset.assign_coords({dim: (dim, *coord) for dim, coord in coords.items() if dim in dataset.dims})
        valid = dict(standard_name="time", units="hours since 1970-01-01", calendar="proleptic_gregorian")
        dataset.coords["valid_time"] = ("time", LEAD), [[self.start + lead]], valid
        if self.land is not None:
            dataset.coords["land_sea_mask"] = GRID_AXES, self.land, dict(units="1")
        return dataset if self.is_ensemble else dataset.squeeze("number", drop=True)


def joined(parts: Iterable[xr.Dataset], axis: str = LEAD) -> xr.Dataset:
    whole = xr.concat(list(parts), axis, data_vars="all", coords="minimal", compat="override")
    return xr.decode_cf(whole, decode_timedelta=True)


def write(
    frames: Iterable[np.ndarray], layout: Layout, outs: dict[Path, str], box: Box, places: Places, replace: bool
) -> None:
    """Write frames that are 6 hours apart to files, each with its `request`. They appear in order, once whole."""
    grid, rows, columns = layout.grid.part(box) if box else (layout.grid, slice(None), slice(None))
    cut = layout._replace(grid=grid, land=None if layout.land is None else layout.land[rows][:, columns])
    with ExitStack() as files, ExitStack() as writers:
        partials, tables, maps = [files.enter_context(atomic(out, replace)) for out in reversed(outs)], [], []
        for partial, request in zip(partials, reversed(outs.values()), strict=True):
            kind, attrs = SUFFIXES[partial.suffix.lower()], layout.attrs | dict(request=request)
            if kind == "csv":
                tables.append(writers.enter_context(table_writer(partial, layout._replace(attrs=attrs), places)))
            else:
                writer = grib_writer if kind == "grib" else netcdf_writer
                maps.append(writers.enter_context(writer(partial, cut._replace(attrs=attrs))))
        for step, frame in enumerate(frames, 1):
            part = frame[:, :, rows][..., columns]
            for add in tables:
                add(frame, STEP * step)
            for add in maps:
                add(part, STEP * step)


@contextmanager
def netcdf_writer(path: Path, layout: Layout) -> Writer:
    """xarray lays the file out from the first lead; the others are appended as they come."""
    import netCDF4

    def add(frame: np.ndarray, lead: int) -> None:
        part, i = layout.dataset(frame, lead), lead // STEP - 1
        if not i:
            encoding: dict[Any, Any] = {name: {"_FillValue": None} for name in part.coords}
            for name, x in part.data_vars.items():  # each map alone, so that a reader unpacks only what it needs
                encoding[name] = dict(zlib=True, complevel=1, chunksizes=(*[1] * (x.ndim - 2), *layout.grid.shape))
            part.to_netcdf(path, engine="netcdf4", unlimited_dims=[LEAD], encoding=encoding)
            return
        with netCDF4.Dataset(path, "a") as file:
            file[LEAD][i], file["valid_time"][0, i] = lead, layout.start + lead
            for name, variable in part.data_vars.items():
                file[str(name)][:, i] = variable.values[:, 0]

    yield add


@contextmanager
def grib_writer(path: Path, layout: Layout) -> Writer:
    def add(frame: np.ndarray, lead: int) -> None:
        members = len(frame) if layout.is_ensemble else 0
        for i, channel in enumerate(layout.channels):
            if channel.name in grib.PARAMETERS:
                for message in grib.messages(channel, frame[:, i], layout.grid, layout.start, lead, members):
                    file.write(message if file.tell() else grib.with_attributes(message, layout.attrs))

    with path.open("wb") as file:
        yield add


@contextmanager
def table_writer(path: Path, layout: Layout, places: Places) -> Writer:
    """`value` is the members' mean, or an event's probability. Only an ensemble's channels have the quantiles."""
    names, quantiles = sorted(places, key=as_text), QUANTILES if layout.is_ensemble else {}
    keys, numbers = list[tuple](), list[np.ndarray]()
    north, east = np.array([places[name] for name in names]).T

    def add(frame: np.ndarray, lead: int) -> None:
        when = f"{dates(layout.start + lead)}:00Z", lead
        for name, level, units in [*layout.channels, *(Channel(event.text, None, "1") for event in layout.events)]:
            keys.append(((*when, as_text(name), level and f"{level:g}"), units and as_text(units)))
        coords = dict(latitude=layout.grid.lat, longitude=layout.grid.lon)
        fields = xr.DataArray(frame, coords, ("number", "channel", *GRID_AXES))
        values = interpolate(fields, north, east).transpose("number", "channel", "place").values
        spread: Any = np.quantile(values, list(quantiles.values()), 0) if quantiles else []
        numbers.append(statistics := np.array([values.mean(0), *spread]))  # (statistics, channels, places)
        statistics[:, len(layout.channels) :] = np.nan
        statistics[0, len(layout.channels) :] = layout.probability(values)

    yield add
    note = layout.attrs.get("attribution", layout.attrs["title"])
    about = as_text(layout.attrs["model"]), "{} [{checkpoint} {request}]".format(note, **layout.attrs)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*COLUMNS, *quantiles, "latitude", "longitude", "model", "note"])
        for i, name in enumerate(names):
            own = np.concatenate([lead[..., i] for lead in numbers], 1).T.tolist()  # (leads x channels, statistics)
            cells = ([f"{x:.7g}" if math.isfinite(x) else "" for x in row] for row in own)
            place, rest = as_text(name), (*map(str, places[name]), *about)
            for (key, units), (value, *others) in zip(keys, cells, strict=True):
                writer.writerow((place, *key, value, units, *others, *rest))


def origin(path: Path) -> dict[str, Any] | None:
    """If `write` made a file, what it says of its `checkpoint` and `request`. Earlier releases said less."""
    if (kind := SUFFIXES[path.suffix.lower()]) == "grib":
        return grib.own_attributes(path) if grib.is_ours(path) else None
    if kind == "csv":
        with path.open("rb") as file:
            header, head = file.readline().strip(), file.read(2**16).decode(errors="replace")
        said = re.search(r'\[(?P<checkpoint>\w+) (?P<request>[^]]+)]"?\r?$', head, re.MULTILINE)
        is_ours = header.startswith(",".join(COLUMNS).encode()) and header.endswith(b"longitude,model,note")
        return (said.groupdict() if said else {}) if is_ours else None
    with suppress(OSError), xr.open_dataset(path, engine="netcdf4", decode_cf=False) as dataset:
        return dataset.attrs if str(dataset.attrs.get("source")).startswith("nanoOtter") else None
    return None

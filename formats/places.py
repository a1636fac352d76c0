"""Places: lists of them, a forecast's values at them, and the table of those."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from formats.fields import axis_kind
from formats.tables import read_table, to_number
from support.errors import UserError, first_line, listed
from support.grids import GRID_AXES, Grid

COLUMNS = ["place", "valid_time", "lead_hours", "variable", "level", "value", "units"]
QUANTILES = {"q10": 0.1, "q25": 0.25, "q50": 0.5, "q75": 0.75, "q90": 0.9}
HEADINGS = (  # of a list's columns. A heading that says south or west is none of these, as its signs are unclear
    r"(place|town|city|station|site|location)(_name)?",
    r"lat(itud[eo]?)?(_(deg|degrees|dd|n|north))*",
    r"(long?|lng|longitud[eo]?)(_(deg|degrees|dd|e|east))*",
)
Places = dict[str, tuple[float, float]]  # latitude and longitude, by name


def on_globe(latitude: Any, longitude: Any) -> bool:
    return bool(np.all((abs(latitude) <= 90) & (longitude >= -180) & (longitude <= 360)))


def interpolate(forecast: Any, latitude: ArrayLike, longitude: ArrayLike) -> Any:
    """A dataset or one of its variables at some places, on whatever axes it has."""
    north, east = np.asarray(latitude, float), np.asarray(longitude, float)
    if north.shape != east.shape or north.ndim > 1 or not on_globe(north, east):
        raise UserError(f"{north},{east} is not a latitude from -90 to 90 and a longitude from -180 to 360")
    axes = {axis_kind(name, x.variable): x for name, x in forecast.coords.items() if x.ndim == 1}
    if not axes.keys() >= {*GRID_AXES}:
        raise UserError("the forecast has no axes of latitude and longitude")
    (lat, lon), place = (axes[axis] for axis in GRID_AXES), ("place",) * north.ndim
    grid, rows, columns = Grid.of(lat.values, lon.values, "the forecast")
    row, row_weights, column, column_weights = grid.around(north, east)
    down, across = ("row", *place), ("column", *place)
    if isinstance(forecast, xr.Dataset):  # not such as time bounds
        forecast = forecast[[name for name, x in forecast.items() if {*lat.dims, *lon.dims} <= {*x.dims}]]
    around = {lat.dims[0]: xr.Variable(down, rows[row]), lon.dims[0]: xr.Variable(across, columns[column])}
    corners = forecast.isel(around)
    weights = xr.DataArray(row_weights, dims=down) * xr.DataArray(column_weights, dims=across)
    point = corners.weighted(weights).mean(("row", "column"), keep_attrs=True)
    return point.assign_coords({lat.name: (place, north), lon.name: (place, east)})


def listed_places(path: Path) -> Iterator[tuple[str, ...]]:
    """Where each place of a CSV stands, and its name, latitude and longitude as they are written."""

    def columns(header: Any) -> list[str] | None:
        names, lat, lon = ([name for name in header if re.fullmatch(heading, name)] for heading in HEADINGS)
        if not len(lat) == len(lon) == 1:
            return None
        names = [x for x in header if x == "name"] or names or [x for x in header if x and x not in lat + lon]
        if len(names) > 1:
            raise UserError(
                f"{path} does not say which of {listed(names, 9)} has the places' names; call that one name"
            )
        return [*names, *lat, *lon] if names else None

    rows = list(read_table(path, columns, "name, latitude and longitude, once each"))
    if not rows:
        raise UserError(f"{path} lists no place")
    keys = columns(rows[0][1]) or []
    return ((where, *(row[key] for key in keys)) for where, row, _ in rows)


def degrees(text: str, sides: str, where: str) -> float:
    """Of such as -12.05, 12,05 or 12.05° S."""
    number, side = re.fullmatch(rf"(?is)(.*?)[\s°º]*((?<![a-z])[{sides}])?", text).groups()  # type: ignore[union-attr]
    value = to_number(number, where, decimal_comma=True)
    return math.nan if side and value < 0 else -value if str(side).upper() == sides[1] else value


def parse_places(words: Sequence[str]) -> Places:
    """From words that are NAME=LAT,LON, or that name a CSV."""
    places: Places = {}
    for word in words:
        name, _, numbers = word.rpartition("=")
        if Path(word).suffix.lower() in (".csv", ".tsv", ".txt") or (not name and Path(word).exists()):
            rows = listed_places(Path(word))
        elif numbers.count(",") == 1:
            rows = iter([(f"--at {word}", name, *numbers.split(","))])
        else:
            raise UserError(f"--at {word} is neither a CSV nor NAME=LAT,LON, such as Lima=-12.05,-77.04")
        for where, name, north, east in rows:
            place = degrees(north, "NS", where), degrees(east, "EW", where)
            if not name or not on_globe(*place):
                raise UserError(f"{where} needs a name, a LAT from -90 to 90 and a LON; south and west are negative")
            if name.lower() in ("total", "grand total", "sum", "average"):
                raise UserError(f"{where} is a spreadsheet's {name}, not a place; remove it")
            if "\N{REPLACEMENT CHARACTER}" in name:
                raise UserError(f"{where} is not UTF-8; save the file as CSV UTF-8")
            if places.setdefault(name, place) != place:
                raise UserError(f"{where}: {name} is listed twice, at different places; give each its own name")
    return places


def read_values(path: Path) -> pd.DataFrame:
    """A table that forecast.py wrote for some places."""
    rows: list[dict[str, Any]] = []
    for where, row, _ in read_table(path, lambda header: {*header} >= {*COLUMNS}, ", ".join(COLUMNS)):
        if not row["place"] or not row["variable"] or "\N{REPLACEMENT CHARACTER}" in row["place"]:
            raise UserError(f"{where} has no place or variable, or is not UTF-8; write the file again")
        rows.append(row | {name: to_number(row[name], where) for name in row.keys() & {"level", "value", *QUANTILES}})
    try:
        table = pd.DataFrame(rows)
        times = pd.to_datetime(table["valid_time"], format="ISO8601", utc=True)
        return table.assign(valid_time=times.dt.tz_localize(None))
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} has no rows, or times that are not ISO 8601 ({first_line(error)})") from None

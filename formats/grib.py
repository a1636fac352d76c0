"""GRIB files, in and out.

To read one, a single pass sorts the messages into variables, each of which becomes a dataset of lazy maps.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from formats.fields import ORIGIN, UNSAID, Field, Unusable, canonical, since_start
from formats.names import identify
from formats.timing import FORECAST, NO_MEMBER
from support.errors import needs_extra
from support.files import watch
from support.grids import Grid
from support.periods import STEP, dates, hours
from support.variables import RAIN, VARIABLES, Channel

SURFACES = dict(isobaricInhPa=dict(units="hPa"), isobaricInPa=dict(units="Pa"), surface={}, meanSea={})
SURFACES["heightAboveGround"] = dict(standard_name="height")
PARAMETERS = {  # WMO's discipline, category and number; the type of surface, and its height
    "geopotential": (0, 3, 4, 100, None), "specific_humidity": (0, 1, 0, 100, None),
    "temperature": (0, 0, 0, 100, None), "u_component_of_wind": (0, 2, 2, 100, None),
    "v_component_of_wind": (0, 2, 3, 100, None), "vertical_velocity": (0, 2, 8, 100, None),
    "relative_humidity": (0, 1, 1, 100, None), "vorticity": (0, 2, 12, 100, None),
    "2m_temperature": (0, 0, 0, 103, 2), "10m_u_component_of_wind": (0, 2, 2, 103, 10),
    "10m_v_component_of_wind": (0, 2, 3, 103, 10), "mean_sea_level_pressure": (0, 3, 0, 101, None),
    "sea_surface_temperature": (10, 3, 0, 1, None), "total_precipitation_6hr": (0, 1, 8, 1, None),
}  # fmt: skip
OURS = {"centre": 65535, "subCentre": 0, "generatingProcessIdentifier": 79, "backgroundProcess": 84}  # "missing"
MOST_MEMBERS = 255  # their count is one byte
MISSING = 9e30
LOCAL = b"\x02\xff\xffnanoOtter"  # how our section 2 begins: the file's attributes follow, as JSON
GRIDS: dict[str, dict[str, np.ndarray]] = {}  # by their digest, as working one out takes longer than reading a map


class Maps(xr.backends.BackendArray):
    """A variable's messages as (row, level, latitude, longitude), decoded when they are asked for."""

    def __init__(self, stream: Any, places: np.ndarray, shape: tuple[int, ...]) -> None:
        """`places` has each message's offset and its number among those at that offset, or -1 if there is none."""
        self.stream, self.places, self.shape, self.dtype = stream, places, places.shape[:2] + shape, np.dtype("f4")

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self.read)

    def read(self, key: tuple) -> np.ndarray:
        from cfgrib.dataset import get_values_in_order

        places = self.places[key[0]][..., key[1], :]
        maps = np.full(places.shape[:-1] + self.shape[2:], np.nan, self.dtype)
        for index in map(tuple, np.argwhere(places[..., 0] >= 0)):
            message = self.stream[tuple(places[index].tolist())]
            maps[index] = get_values_in_order(message, self.shape[2:]).reshape(self.shape[2:])
        maps[maps == np.finfo(self.dtype).max] = np.nan  # cfgrib's missing value
        return maps[..., key[2], :][..., key[3]]


def fault(message: Any) -> str | None:
    """Why a message's variable cannot be used, if the message shows that."""
    surface, ecmwf_single_level = message["typeOfLevel"], (message["centre"], message["levtype"]) == ("ecmf", "sfc")
    if surface not in SURFACES and not ecmwf_single_level:
        return "is on another surface, not pressure levels or the ground; download it on those"
    if message["gridType"].startswith("reduced"):
        return "is on a reduced Gaussian grid; convert it with `cdo setgridtype,regular IN OUT`"
    if message["gridType"] not in ("regular_ll", "regular_gg"):
        return f"is on a {message['gridType']} grid; regrid it to latitudes and longitudes"
    return None


def parameter(message: Any) -> tuple[str, dict[str, Any]] | None:
    """A message's name and attributes, if ecCodes knows what it is. It has no name for WMO's plain rain."""
    attrs = dict(GRIB_stepType=message["stepType"])
    if message["paramId"]:
        key = message["shortName"] if (name := message["cfVarName"]) == "unknown" else name
        return key, attrs | dict(units=message["units"], standard_name=message["cfName"])
    code = tuple(message.get(f"{key}:int") for key in ("discipline", "parameterCategory", "parameterNumber"))
    return ("tp", attrs | dict(units="kg m-2")) if code == PARAMETERS[RAIN][:3] else None


def moment(date: int, time: int) -> int:
    """In hours; -1 if that is not whole."""
    day = f"{date // 10000:04}-{date // 100 % 100:02}-{date % 100:02}"
    return -1 if time % 100 else int(hours(day)) + time // 100


def open_grib(path: Path, source: str, forecast: bool) -> list[Field | Unusable]:
    with needs_extra("grib"):
        import cfgrib

    stream, check = cfgrib.FileStream(str(path), errors="raise"), watch(path)  # it opens the file for each message
    variables: dict[tuple, dict[tuple, dict]] = defaultdict(lambda: defaultdict(dict))
    faults, about, seen, origin = {}, {}, Counter[tuple](), own_attributes(path)
    for offset, message in stream.items():
        if not (known := parameter(message)):
            continue
        (key, attrs), surface, end = known, message["typeOfLevel"], message["endStep:int"]
        variable = key, surface, attrs["GRIB_stepType"]
        if why := fault(message) or (FORECAST if variable[2] == "instant" and end and not forecast else None):
            faults[variable] = Unusable(source, key, identify(key, {}, message["levtype"] != "sfc"), why)
            continue
        if (grid := message["md5GridSection"]) not in GRIDS:
            lat, lon = (np.reshape(message[axis], (-1, message["Ni"])) for axis in ("latitudes", "longitudes"))
            GRIDS[grid] = dict(latitude=lat[:, 0].copy(), longitude=lon[0].copy())
        origin = origin or dict(model=" ".join(filter(None, map(message.get, ("centre:str", "marsClass")))))
        summed = end - message["startStep:int"] if variable[2] == "accum" else 0
        summed = since_start(summed, end).item() if forecast else summed
        start = moment(message["dataDate"], message["dataTime"]) if forecast else 0
        derived = message.get("dataType") in ("em", "es") or "derivedForecast" in message  # a mean or a spread
        member = NO_MEMBER if derived else str(message.get("number", NO_MEMBER if forecast else 0))
        row = start, moment(message["validityDate"], message["validityTime"]), member
        part, level = (str(message.get("expver", "1")), summed, grid), message["level:float"]
        copy = seen[variable, part, row, level]  # two alike are both kept, so that they are compared
        variables[variable][*part, copy][row, level] = offset if isinstance(offset, tuple) else (offset, 0)
        seen[variable, part, row, level], about[variable, part] = copy + 1, attrs

    found: list[Field | Unusable] = list(faults.values())
    stepped = any(x.why == FORECAST and x.name in VARIABLES for x in faults.values())  # then so are its totals
    for variable in [variable for variable in variables if variable not in faults]:
        (key, surface, step_type), parts = variable, variables[variable]
        lengths = {summed for _, summed, *_ in parts}  # a running total has several
        if step_type == "accum" and stepped:
            found.append(Unusable(source, key, identify(key, {}, False), FORECAST))
            continue
        for (version, summed, grid, _), offsets in parts.items():
            rows, levels = (sorted(set(axis)) for axis in zip(*offsets, strict=True))
            places = np.array([[offsets.get((row, level), (-1, 0)) for level in levels] for row in rows])
            maps = indexing.LazilyIndexedArray(Maps(stream, places, tuple(map(len, GRIDS[grid].values()))))
            attrs = about[variable, (version, summed, grid)]
            if step_type == "accum":
                attrs = attrs | dict(summed_hours=summed if summed and (forecast or len(lengths) == 1) else UNSAID)
            starts, times, members = map(np.array, zip(*rows, strict=True))
            coords = dict(valid_time=("row", dates(times)), number=("row", members), expver=version)
            coords |= dict(init_time=("row", dates(starts))) if forecast else {}
            coords |= {surface: (surface, levels, SURFACES.get(surface, {}))} | GRIDS[grid]
            array = xr.Variable(("row", surface, *GRIDS[grid]), maps, attrs)
            found += canonical(xr.Dataset({key: array}, coords, origin), source, check, forecast)
    return found


def with_attributes(message: bytes, attrs: dict[Any, Any]) -> bytes:
    """A message with a section 2, which is for local use, that says who made the file."""
    local = LOCAL + json.dumps({key: attrs[key] for key in ORIGIN if key in attrs}).encode()
    rest = message[16:37] + (4 + len(local)).to_bytes(4) + local + message[37:]  # section 1 has 21 bytes
    return message[:8] + (16 + len(rest)).to_bytes(8) + rest


def own_attributes(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        head = file.read(41 + len(LOCAL))
        return json.loads(file.read(int.from_bytes(head[37:41]) - 4 - len(LOCAL))) if head[41:] == LOCAL else {}


def messages(channel: Channel, maps: np.ndarray, grid: Grid, start: int, lead: int, members: int) -> Iterator[bytes]:
    """GRIB 2 of one lead of a channel: a message for each of (member, latitude, longitude) maps."""
    import eccodes

    discipline, category, number, surface, height = PARAMETERS[channel.name]
    lat, lon, when, rain = grid.lat, grid.lon % 360, dates(start).item(), channel.name == RAIN
    regular, (rows, columns) = np.allclose(np.diff(lat), lat[1] - lat[0], atol=1e-3), grid.spacing
    keys: dict[str, Any] = dict(deleteLocalDefinition=1) | OURS | dict(tablesVersion=27, Ni=len(lon), Nj=len(lat))
    keys |= dict(jDirectionIncrementInDegrees=rows) if regular else dict(N=round(90 / rows - 0.25))
    keys |= dict(latitudeOfFirstGridPointInDegrees=lat[-1], latitudeOfLastGridPointInDegrees=lat[0])
    keys |= dict(longitudeOfFirstGridPointInDegrees=lon[0], longitudeOfLastGridPointInDegrees=lon[-1])
    keys |= dict(iDirectionIncrementInDegrees=columns, dataDate=int(f"{when:%Y%m%d}"), dataTime=100 * when.hour)
    keys |= dict(productDefinitionTemplateNumber=(11 if members else 8) if rain else (1 if members else 0))
    keys |= dict(significanceOfReferenceTime=1, typeOfProcessedData=4 if members else 1)
    keys |= dict(productionStatusOfProcessedData=2)
    keys |= dict(typeOfGeneratingProcess=4 if members else 2, discipline=discipline)
    keys |= dict(parameterCategory=category, parameterNumber=number, typeOfFirstFixedSurface=surface)
    if place := round(100 * channel.level) if channel.level else height:
        keys |= dict(scaleFactorOfFirstFixedSurface=0, scaledValueOfFirstFixedSurface=place)
    keys |= dict(typeOfStatisticalProcessing=1, stepRange=f"{lead - STEP}-{lead}") if rain else dict(step=lead)
    keys |= dict(bitsPerValue=16, missingValue=MISSING, bitmapPresent=int(np.isnan(maps).any()))
    for member, field in enumerate(maps[:, ::-1].astype(float) * (1000 if rain else 1)):  # kg m-2
        own = dict(typeOfEnsembleForecast=3, perturbationNumber=member, numberOfForecastsInEnsemble=members)
        message = eccodes.codes_grib_new_from_samples("GRIB2" if regular else "regular_gg_sfc_grib2")
        for key, value in (keys | (own if members else {})).items():
            eccodes.codes_set(message, key, value)
        eccodes.codes_set_values(message, np.nan_to_num(field, nan=MISSING).ravel())
        yield eccodes.codes_get_message(message)
        eccodes.codes_release(message)


def is_ours(path: Path) -> bool:
    import cfgrib
    import eccodes

    try:
        message = cfgrib.FileStream(str(path), errors="raise")[0]
        return {key: message.get(f"{key}:int") for key in OURS} in (OURS, OURS | dict(centre=255))  # 0.2.0's
    except (EOFError, eccodes.GribInternalError):
        return False

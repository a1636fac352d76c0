"""GRIB files, in and out.

To read one, a single pass sorts the messages into variables, and cfgrib opens each of those as a dataset.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from formats.fields import Field, Unusable, canonical, identify
from support.errors import needs_extra
from support.files import watch
from support.periods import STEP
from support.variables import Channel

SURFACES = "isobaricInhPa", "isobaricInPa", "surface", "meanSea", "heightAboveGround"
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


class Messages(dict):
    """Some of a file's messages, read when they are asked for. It maps their offsets to the file's stream."""

    def __getitem__(self, offset: Any) -> Any:
        return super().__getitem__(offset)[offset]

    def items(self) -> Any:
        return ((offset, self[offset]) for offset in self)


def fault(message: Any) -> str | None:
    """Why a message's variable cannot be used, if the message shows that."""
    surface, ecmwf_single_level = message["typeOfLevel"], (message["centre"], message["levtype"]) == ("ecmf", "sfc")
    if surface not in SURFACES and not ecmwf_single_level:
        return "is on another surface, not pressure levels or the ground; download it on those"
    if message["gridType"].startswith("reduced"):
        return "is on a reduced Gaussian grid; convert it with `cdo setgridtype,regular IN OUT`"
    if message["gridType"] not in ("regular_ll", "regular_gg"):
        return f"is on a {message['gridType']} grid; regrid it to latitudes and longitudes"
    if message["stepType"] == "instant" and message["endStep:int"]:
        return "holds forecast steps; use analyses"
    return None


def open_grib(path: Path, source: str) -> list[Field | Unusable]:
    with needs_extra("grib"):
        import cfgrib

    stream, check = cfgrib.FileStream(str(path), errors="raise"), watch(path)  # it opens the file for each message
    variables: dict[tuple, dict[tuple, Any]] = defaultdict(lambda: defaultdict(Messages))
    faults, seen = {}, Counter[tuple]()
    for offset, message in stream.items():
        if not message["paramId"]:
            continue  # ecCodes does not know what it is
        key = message["shortName"] if message["cfVarName"] == "unknown" else message["cfVarName"]
        variable = key, message["typeOfLevel"], message["stepType"]
        if why := fault(message):
            faults[variable] = Unusable(source, key, identify(key, {}, message["levtype"] != "sfc"), why)
            continue
        hours = message["endStep:int"] - message["startStep:int"]
        part = str(message.get("expver", "1")), hours, message["md5GridSection"]
        place = variable, part, *(message.get(k) for k in ("validityDate", "validityTime", "level", "number"))
        variables[variable][*part, seen[place]][offset] = stream  # cfgrib would keep only the first of two alike
        seen[place] += 1

    found: list[Field | Unusable] = list(faults.values())
    for variable in [variable for variable in variables if variable not in faults]:
        parts = variables[variable]
        lengths = {hours for _, hours, *_ in parts}  # of an accumulation; a running total has several
        for (version, hours, *_), messages in parts.items():
            options = dict(time_dims=["valid_time"], errors="raise")
            dataset = xr.open_dataset(messages, engine="cfgrib", cache=False, backend_kwargs=options)
            if variable[2] == "accum":
                dataset[next(iter(dataset))].attrs["summed_hours"] = hours if hours and len(lengths) == 1 else -1
            found += canonical(dataset.assign_coords(expver=version), source, check)
    return found


def messages(channel: Channel, values: xr.DataArray, lead: int) -> Iterator[bytes]:
    """GRIB 2 of one lead of a channel, a message for each member; none, if WMO has no parameter for it."""
    import eccodes

    if channel.name not in PARAMETERS:
        return
    discipline, category, number, surface, height = PARAMETERS[channel.name]
    lat, lon, start = values.latitude.values, values.longitude.values, values.time.values.astype("datetime64[h]").item()
    regular, members = np.allclose(np.diff(lat), lat[1] - lat[0], atol=1e-3), values.sizes.get("number", 0)
    rain = channel.name == "total_precipitation_6hr"
    keys: dict[str, Any] = OURS | dict(tablesVersion=27, Ni=len(lon), Nj=len(lat))
    keys |= dict(jDirectionIncrementInDegrees=np.ptp(lat) / (len(lat) - 1)) if regular else dict(N=len(lat) // 2)
    keys |= dict(latitudeOfFirstGridPointInDegrees=lat[-1], latitudeOfLastGridPointInDegrees=lat[0])
    keys |= dict(longitudeOfFirstGridPointInDegrees=lon[0], longitudeOfLastGridPointInDegrees=lon[-1])
    keys |= dict(
        iDirectionIncrementInDegrees=360 / len(lon), dataDate=int(f"{start:%Y%m%d}"), dataTime=100 * start.hour
    )
    keys |= dict(productDefinitionTemplateNumber=(11 if members else 8) if rain else (1 if members else 0))
    keys |= dict(
        significanceOfReferenceTime=1, typeOfProcessedData=4 if members else 1, productionStatusOfProcessedData=2
    )
    keys |= dict(typeOfGeneratingProcess=4 if members else 2, discipline=discipline)
    keys |= dict(parameterCategory=category, parameterNumber=number, typeOfFirstFixedSurface=surface)
    if place := round(100 * channel.level) if channel.level else height:
        keys |= dict(scaleFactorOfFirstFixedSurface=0, scaledValueOfFirstFixedSurface=place)
    keys |= dict(typeOfStatisticalProcessing=1, stepRange=f"{lead - STEP}-{lead}") if rain else dict(step=lead)
    keys |= dict(bitsPerValue=16, missingValue=MISSING, bitmapPresent=int(values.isnull().any()))
    maps = values.values.reshape(-1, len(lat), len(lon))[:, ::-1].astype(float) * (1000 if rain else 1)  # kg m-2
    for member, field in enumerate(maps):
        own = dict(typeOfEnsembleForecast=3, perturbationNumber=member, numberOfForecastsInEnsemble=members)
        message = eccodes.codes_grib_new_from_samples("GRIB2" if regular else "regular_gg_sfc_grib2")
        for key, value in ({"deleteLocalDefinition": 1} | keys | (own if members else {})).items():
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

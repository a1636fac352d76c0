"""GRIB files. One pass sorts the messages into variables, and cfgrib opens each of those as a dataset."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import xarray as xr

from formats.fields import Field, Unusable, canonical, identify
from support.errors import needs_extra

SURFACES = "isobaricInhPa", "isobaricInPa", "surface", "meanSea", "heightAboveGround"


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

    stream = cfgrib.FileStream(str(path), errors="raise")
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
            found += canonical(dataset.assign_coords(expver=version), source)
    return found

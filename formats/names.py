"""What other centres and tools call the variables."""

import re
from collections.abc import Sequence
from typing import Any

import xarray as xr

from support.variables import VARIABLES, is_named

ALIASES = {  # other centres' names, and CF's for the same thing in other units
    "z": "gh hgt zg h geopotential_height", "t": "air ta", "q": "shum hus qv", "r": "rhum hur", "u": "uwnd ua",
    "v": "vwnd va", "w": "omega wap", "msl": "slp psl prmsl air_pressure_at_sea_level", "t2m": "2t t2 var_2t tas",
    "u10": "10u var_10u u10m uas", "v10": "10v var_10v v10m vas", "tp": "total_precipitation tp06 tp6h apcp",
    "geopotential_at_surface": "orography orog surface_altitude phis", "lsm": "land_area_fraction",
}  # fmt: skip
ALIAS_OF = {alias: name for name, aliases in ALIASES.items() for alias in aliases.split()}
OTHER_QUANTITY = "sea_water|sea_ice|soil|potential_temp|virtual|dew_point"  # in a CF name; then t is not our t
AT_HEIGHT = {("temperature", 2.0): "t2m", ("u_component_of_wind", 10.0): "u10", ("v_component_of_wind", 10.0): "v10"}


def identify(key: str, attrs: dict[Any, Any], on_levels: bool, height: float = 0.0) -> str:
    """A variable's WeatherBench name, by ERA5's names, its CF name or an alias; or else its own name."""
    standard = str(attrs.get("standard_name"))
    if re.search(OTHER_QUANTITY, standard):
        return key
    by_cf = next((name for name, known in VARIABLES.items() if known.cf == standard), ALIAS_OF.get(standard, ""))
    for asked in key, by_cf, ALIAS_OF.get(key.lower(), ""):
        names = [name for name in VARIABLES if is_named(name, asked)]  # `z` is geopotential, and also orography
        if fitting := [name for name in names if (VARIABLES[name].kind == "upper") == on_levels]:
            return fitting[0]
        if names and (names[0], height) in AT_HEIGHT:
            return identify(AT_HEIGHT[names[0], height], {}, False)
        if names and (asked == key or VARIABLES[names[0]].kind != "upper"):
            return names[0]
    return key


def levels_in_names(dataset: xr.Dataset, keys: Sequence[Any]) -> dict[Any, tuple[str, float]]:
    """The variable and the level of such as z500 and t_850. u10 is no level, nor is ERA5's u100, the wind at 100 m."""
    found: dict[Any, tuple[str, float]] = {}
    for key in keys:
        match = re.fullmatch(r"(\D+?)_?(\d{2,4})(hpa)?", key.lower())
        in_metres = re.search(r"\d ?m(et(re|er)s?)?\b", str(dataset[key].attrs.get("long_name")))
        if match and not in_metres and identify(key, {}, False) == key:
            name = identify(match[1], {}, True)
            found |= {key: (match[1], float(match[2]))} if name in VARIABLES and VARIABLES[name].kind == "upper" else {}
    return {} if found.keys() <= {"u100", "v100"} else found

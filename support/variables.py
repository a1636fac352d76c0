"""The variables that nanoOtter knows by name; channels, which are a variable at a level; and events in them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from support.errors import UserError, listed

SYNTHETIC = "SYNTHETIC: a simulated toy planet, not weather"
BASELINES = "persistence", "climatology"  # scored beside every model
GRAVITY = 9.80665


class Variable(NamedTuple):
    short: str  # the name in files from the CDS
    units: str
    kind: str  # "upper" (on pressure levels), "surface" or "static"
    low: float  # values outside low..high cannot be this variable
    high: float
    cf: str = ""  # its CF standard name


VARIABLES = {  # by WeatherBench name, in the order of a store's channels
    "geopotential": Variable("z", "m2 s-2", "upper", -2e4, 1e6, "geopotential"),
    "specific_humidity": Variable("q", "kg kg-1", "upper", -0.01, 0.1, "specific_humidity"),
    "temperature": Variable("t", "K", "upper", 100, 400, "air_temperature"),
    "u_component_of_wind": Variable("u", "m s-1", "upper", -300, 300, "eastward_wind"),
    "v_component_of_wind": Variable("v", "m s-1", "upper", -300, 300, "northward_wind"),
    "vertical_velocity": Variable("w", "Pa s-1", "upper", -100, 100, "lagrangian_tendency_of_air_pressure"),
    "relative_humidity": Variable("r", "%", "upper", -50, 250, "relative_humidity"),
    "vorticity": Variable("vo", "s-1", "upper", -0.1, 0.1, "atmosphere_relative_vorticity"),
    "2m_temperature": Variable("t2m", "K", "surface", 150, 360),
    "10m_u_component_of_wind": Variable("u10", "m s-1", "surface", -150, 150),
    "10m_v_component_of_wind": Variable("v10", "m s-1", "surface", -150, 150),
    "mean_sea_level_pressure": Variable("msl", "Pa", "surface", 8e4, 1.2e5, "air_pressure_at_mean_sea_level"),
    "sea_surface_temperature": Variable("sst", "K", "surface", 200, 340, "sea_surface_temperature"),
    "total_precipitation_6hr": Variable("tp", "m", "surface", -0.01, 2),
    "land_sea_mask": Variable("lsm", "1", "static", -0.01, 1.01, "land_binary_mask"),
    "geopotential_at_surface": Variable("z", "m2 s-2", "static", -1e4, 1e5, "surface_geopotential"),
    "angle_of_sub_gridscale_orography": Variable("anor", "radians", "static", -3.2, 3.2),
    "anisotropy_of_sub_gridscale_orography": Variable("isor", "1", "static", -0.01, 1.01),
    "slope_of_sub_gridscale_orography": Variable("slor", "1", "static", -0.01, 1.01),
}
OTTER_LEVELS = 50.0, 100.0, 150.0, 200.0, 250.0, 300.0, 400.0, 500.0, 600.0, 700.0, 850.0, 925.0, 1000.0
OTTER_VARIABLES = [
    "geopotential", "specific_humidity", "temperature", "u_component_of_wind", "v_component_of_wind",
    "vertical_velocity", "2m_temperature", "10m_u_component_of_wind", "10m_v_component_of_wind",
    "mean_sea_level_pressure", "land_sea_mask", "geopotential_at_surface", "angle_of_sub_gridscale_orography",
    "anisotropy_of_sub_gridscale_orography", "slope_of_sub_gridscale_orography",
]  # fmt: skip
HEADLINE = [
    ("geopotential", 500), ("specific_humidity", 700), ("temperature", 850),
    ("u_component_of_wind", 850), ("v_component_of_wind", 850), ("2m_temperature", None),
    ("mean_sea_level_pressure", None), ("10m_u_component_of_wind", None), ("10m_v_component_of_wind", None),
]  # fmt: skip
RAIN = "total_precipitation_6hr"
PRECIPITATION = RAIN, "cp", "lsp", "sf", "csf", "lsf"
WATER = ".*(precipitation|snowfall|evaporation|runoff|snowmelt)"  # as in long names
TOTALS = {  # what ERA5 gives as totals over time: a pattern of their units with no spaces or signs, and of their names
    "m|mm|kgm-2|kg/m2|mofwaterequivalent": "|".join([*PRECIPITATION, "e|es|pev|ro|sro|ssro|smlt", WATER]),
    "nm-2s": "ewss|nsss|lgws|mgws",
    "jm-2|j/m2|wm-2s": "s[st]rd?c?|t[st]rc?|tisr|[fc]dir|uvb|s[sl]hf|bld|gwd|.*(radiation|flux|dissipation).*",
}
EVENT = r" *([^<>]+?) *([<>]) *([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) *"  # a channel, < or >, and a number
FEW = 12  # with no more channels than this, all are shown


def is_named(name: str, asked: str) -> bool:
    """Whether `asked` is the long or the short name of the variable `name`."""
    return asked.lower() in (name.lower(), VARIABLES[name].short if name in VARIABLES else None)


def is_accumulated(name: str, units: str | None) -> bool:
    """Whether a variable is named as a total, or has the name and, unless they are None, the units of one of ERA5's."""
    plain = re.sub(r"[\s*^_.]", "", units or "").lower()
    names = [TOTALS[pattern] for pattern in TOTALS if units is None or re.fullmatch(pattern, plain)]
    return name.lower().endswith("_6hr") or any(re.fullmatch(pattern, name.lower()) for pattern in names)


class Channel(NamedTuple):
    """One map: a variable at a pressure level, or at the surface."""

    name: str
    level: float | None  # hPa
    units: str

    def __str__(self) -> str:
        return self.name if self.level is None else f"{self.name} {self.level:g} hPa"


OTTER_STATICS = [Channel(x, None, VARIABLES[x].units) for x in OTTER_VARIABLES if VARIABLES[x].kind == "static"]


def limits(channels: Sequence[Channel]) -> np.ndarray:
    """The lowest and the highest value that each channel can have, as (2, C)."""
    known = [VARIABLES.get(channel.name) for channel in channels]
    return np.array([(x.low, x.high) if x else (-9e36, 9e36) for x in known]).T


def natural_bounds(channel: Channel) -> tuple[float, float]:
    """What its labels rule out: negative rain or humidity, and a fraction outside 0 to 1."""
    if channel.units.replace(" ", "") == "(0-1)":  # ERA5's units for cloud cover and sea ice
        return 0.0, 1.0
    is_rain = channel.name in PRECIPITATION and is_accumulated(channel.name, channel.units)
    return 0.0 if is_rain or channel.name in ("specific_humidity", "relative_humidity") else -math.inf, math.inf


def named_channels(names: Sequence[str] | None = None, levels: Sequence[float] | None = None) -> list[Channel]:
    """The channels of some known variables; by default, Otter's. No static field is among them."""
    moving = [name for name, known in VARIABLES.items() if known.kind != "static"]
    if unknown := [asked for asked in names or () if not any(is_named(name, asked) for name in moving)]:
        shorts = ", ".join(VARIABLES[name].short for name in moving)
        raise UserError(f"--vars here takes {shorts}, not {listed(unknown)}")
    return [
        Channel(name, level, VARIABLES[name].units)
        for name in moving
        if any(is_named(name, asked) for asked in names or OTTER_VARIABLES)
        for level in ((levels or OTTER_LEVELS) if VARIABLES[name].kind == "upper" else [None])
    ]


def labels(channels: Sequence[Channel]) -> list[str]:
    """A short, distinct name for each channel, such as z500. The wind at 10 hPa is u10hPa, as u10 is that at 10 m."""
    shorts = [VARIABLES[channel.name].short if channel.name in VARIABLES else channel.name for channel in channels]
    taken = {*shorts, *(variable.short for variable in VARIABLES.values())}
    names = []
    for short, channel in zip(shorts, channels, strict=True):
        name = short if channel.level is None else f"{short}{channel.level:g}"
        names.append(f"{name}hPa" if channel.level and name in taken else name)
    return [name if names.count(name) == 1 else str(channel) for name, channel in zip(names, channels, strict=True)]


def picked(channels: Sequence[Channel], asked: Sequence[str], purpose: str) -> list[int]:
    """The channels that --vars names, by variable or as in z500."""
    names = labels(channels)
    picks = {word: [i for i, c in enumerate(channels) if word == names[i] or is_named(c.name, word)] for word in asked}
    if lacking := [word for word in asked if not picks[word]]:
        raise UserError(f"there is no {listed(lacking)} to {purpose}, only {listed(names, 20)}")
    return list(dict.fromkeys(i for word in asked for i in picks[word]))


class Event(NamedTuple):
    """That a channel is below or above a threshold, such as msl<99000."""

    text: str  # as it was typed
    channel: Channel
    above: bool
    threshold: float

    def happens(self, values: Any) -> Any:
        return values > self.threshold if self.above else values < self.threshold


def parse_events(texts: str | Sequence[str], channels: Sequence[Channel], purpose: str) -> list[Event]:
    events = []
    for text in dict.fromkeys([texts] if isinstance(texts, str) else texts):
        if not (match := re.fullmatch(EVENT, text)):
            raise UserError(f"--event {text} is not a channel, < or >, and a number, in quotes, such as 'msl<99000'")
        column, *others = picked(channels, [match[1]], purpose)
        if others:
            raise UserError(f"--event {text} needs one level; name it as in {labels(channels)[column]}")
        channel, threshold = channels[column], float(match[3])
        low, high = limits([channel])[:, 0]
        if not low <= threshold <= high:
            raise UserError(f"--event {text} is outside the physical range; give the value in {channel.units}")
        events.append(Event(text, channel, match[2] == ">", threshold))
    return events


def shown(channels: Sequence[Channel]) -> list[int]:
    """Which channels to print and draw: all of a few, or else the Otter paper's headline variables."""
    if len(channels) <= FEW:
        return list(range(len(channels)))
    headline = [i for key in HEADLINE for i, channel in enumerate(channels) if (channel.name, channel.level) == key]
    return headline or list(range(FEW))


def channel_coords(channels: Sequence[Channel]) -> dict[str, Any]:
    """What a dataset of scores says of its channels."""
    names = np.array(labels(channels))
    return dict(
        channel=names,
        variable_name=("channel", [channel.name for channel in channels]),
        level=("channel", [channel.level or np.nan for channel in channels]),
        units=("channel", [channel.units for channel in channels]),
        shown=names[shown(channels)],
    )


def marked(text: str, synthetic: bool) -> str:
    """Text about some data, saying so if that is not weather."""
    return f"{text} ({SYNTHETIC})" if synthetic else text

"""The frames that a forecast starts from, checked: out of a dataset, files, a store or a server."""

import bisect
import math
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr

from data import Store, is_store
from formats.downloads import OpenData, open_source
from formats.fields import Field, Unusable, canonical, keep_names
from formats.frames import Reader, check_orientation, holes_by_channel
from model import Forecaster
from support.errors import UserError, listed
from support.grids import Grid
from support.periods import STEP, dates, list_times, parse_start
from support.variables import VARIABLES, Channel
from workflow.choosing import common_times, usable

Analysis = xr.Dataset | str | Path | Sequence[str | Path]
Start = str | datetime | np.datetime64 | None


class Initial(NamedTuple):
    frames: np.ndarray  # (T, C, H, W)
    time: int  # of the last one
    grid: Grid  # the model's, with the analysis's own coordinates if it is on that
    derived: Sequence[Channel] = ()  # worked out from other channels


def history_times(model: Forecaster, held: np.ndarray, start: Start) -> np.ndarray:
    """The times of the model's input frames, ending at `start` or at the latest time held."""
    time = int(held[-1]) if start is None else parse_start(start)
    times = time + STEP * np.arange(1 - model.history, 1)
    if len(missing := np.setdiff1d(times, held)):
        raise UserError(
            f"a forecast from {dates(time)} needs every 6 hours from {dates(times[0])}, "
            f"and {list_times(missing)} is missing; add it, or give another --start"
        )
    return times


def specific_humidity(percent: np.ndarray, kelvin: np.ndarray, level: float) -> np.ndarray:
    """From the IFS's relative humidity: over water above 0 °C, over ice below -23 °C, and a blend between."""
    water, ice = (611.21 * np.exp(a * (kelvin - 273.16) / (kelvin - b)) for a, b in [(17.502, 32.19), (22.587, -0.7)])
    liquid = ((kelvin - 250.16) / 23).clip(0, 1) ** 2
    vapour = percent.clip(0) / 100 * (liquid * water + (1 - liquid) * ice)  # Pa
    return 0.622 * vapour / (100 * level - 0.378 * vapour)


def rounding_step(reader: Reader, channel: Channel, time: int) -> float:
    """The smallest difference between two values of a file's map, up to 1."""
    field = next(x for x in reader.uses if channel in x.channels() and time in np.asarray(x.times))
    values = field.read(np.flatnonzero(field.times == time), [field.channels().index(channel)])
    return float(np.nanmin(np.diff(np.unique(values)), initial=1))


def humidity_from_rounded(
    model: Forecaster, channel: Channel, percent: np.ndarray, kelvin: np.ndarray, step: float
) -> np.ndarray:
    """Specific humidity from a relative one that is rounded to `step` percent.

    In the stratosphere one percent can be more than all of the vapour. So the result and the model's mean are each
    weighted by how exact they are. Lower down, the mean's weight is tiny.
    """
    mean, std = (x[model.channels.index(channel)].item() for x in (model.mean, model.std))
    rounded = specific_humidity(percent.clip(step / 4), kelvin, channel.level or 0)  # 0 stands for up to half a step
    variance = specific_humidity(np.array(step), kelvin, channel.level or 0) ** 2 / 12  # of the rounding
    return (rounded + (mean - rounded) * variance / (variance + std**2)).astype(np.float32)


def sources(channel: Channel, held: set[Channel]) -> list[Channel]:
    """What a channel is made from: itself or, for specific humidity, the relative humidity and the temperature."""
    pair = [Channel("relative_humidity", channel.level, "%"), Channel("temperature", channel.level, "K")]
    return pair if channel.name == "specific_humidity" and channel not in held and held >= {*pair} else [channel]


def from_files(model: Forecaster, contents: Sequence[Field | Unusable], start: Start) -> Initial:
    fields = [field for field in usable(contents, [c.name for c in model.inputs]) if field.times is not None]
    keep_names(fields, model.inputs)
    held = {channel for field in fields for channel in field.channels()}
    needs = {channel: sources(channel, held) for channel in model.inputs}
    wanted = list(dict.fromkeys(source for own in needs.values() for source in own))
    if missing := [channel for channel in wanted if channel not in held]:
        raise UserError(f"the model needs {', '.join(f'{c} ({c.units})' for c in missing)}, which the analysis lacks")
    holes = holes_by_channel(model.channels, None if model.holes is None else model.holes.cpu().numpy())
    reader = Reader(fields, wanted, model.grid, dict.fromkeys(holes))
    for grid in {str(field.grid): field.grid for field in reader.uses if not field.grid.matches(model.grid)}.values():
        print(f"regridding from {grid.describe()} to {model.grid.describe()}")
    held_times = common_times(reader, None)

    def has_nan(i: int) -> bool:
        return not reader.read(held_times[i : i + 1])[1].all()

    if start is None and has_nan(len(held_times) - 1):  # a store may be padded, for dates that are yet to come
        held_times = held_times[: max(1, bisect.bisect_left(range(len(held_times)), True, key=has_nan))]
        print(f"passed over the times after {dates(held_times[-1])}, which have NaN")
    times = history_times(model, held_times, start)
    frames, found = reader.read(times)
    if not found.all():
        row, column = np.argwhere(~found)[0]
        fault = f"{wanted[column]} has {reader.lack([wanted[column]])} at {dates(times[row])}"
        raise UserError(f"{fault}; mend it, or give another --start")
    if derived := [channel for channel in model.inputs if channel not in held]:
        print(f"working out {listed(derived, 1)} from relative humidity and temperature")

    def values(channel: Channel) -> np.ndarray:
        first, *others = (frames[:, wanted.index(source)] for source in needs[channel])
        if not others:
            return first
        step = rounding_step(reader, needs[channel][0], times[-1])
        return humidity_from_rounded(model, channel, first, others[0], step)

    return Initial(np.stack([values(channel) for channel in model.inputs], 1), int(times[-1]), reader.grid, derived)


def from_store(model: Forecaster, store: Store, start: Start) -> Initial:
    if not store.grid.matches(model.grid):
        raise UserError(f"the model is for the grid {model.grid.describe()}, not {store.grid.describe()}")
    times = history_times(model, store.times, start)
    frames = store.read(np.searchsorted(store.times, times))[:, store.columns(model.inputs)]
    return Initial(frames.numpy(), int(times[-1]), store.grid)


def check_familiar(model: Forecaster, frames: np.ndarray, derived: Sequence[Channel]) -> None:
    """Refuse inputs far from the training data, as wrong units or an empty field make them."""
    for channel, maps in zip(model.inputs, frames.swapaxes(0, 1), strict=True):
        maps = maps.astype(np.float64)
        mean, std = (x[model.channels.index(channel)].item() for x in (model.mean, model.std))
        distance = np.sqrt(np.nanmean((maps - mean) ** 2, (1, 2))).max() / std
        variation = np.nanstd(maps, (1, 2)).min() / std
        farthest, flattest = 6.0, 0.02
        if ranges := model.record.map_ranges.get(str(channel)):  # maps like those of training must pass
            low, high, least, most = ranges
            farthest = max(farthest, 4 * math.sqrt(max(mean - low, high - mean) ** 2 + most) / std)
            flattest = min(flattest, math.sqrt(least) / std / 2)
        elif std == 1 or channel.name not in VARIABLES:  # it was constant, or may be such as cloud, which can be absent
            flattest = 0
        if distance > farthest or (variation < flattest and channel not in derived):  # that may be the mean alone
            raise UserError(
                f"{channel} has mean {np.nanmean(maps):.4g} and standard deviation {variation * std:.4g}, "
                f"but {mean:.4g} and {std:.4g} {channel.units} in training; check that field"
            )


def initial_frames(model: Forecaster, analysis: Analysis, start: Start, mirror: str | None = None) -> Initial:
    """The model's history, checked."""
    if isinstance(analysis, xr.Dataset):
        initial = from_files(model, canonical(analysis.copy(), "the analysis"), start)
    else:
        paths = [analysis] if isinstance(analysis, str | Path) else list(analysis)
        if paths == ["ecmwf"]:
            asked = None if start is None else parse_start(start)
            files, time = OpenData(model.inputs, mirror).history(model.history, asked)
            paths, start = list(files), str(dates(time))
        elif paths == ["weatherbench2"] and start is None:
            raise UserError("a forecast from weatherbench2 needs a --start, such as 2020-07-01T00")
        if len(paths) == 1 and is_store(paths[0]):
            initial = from_store(model, Store(paths[0]), start)
        else:
            with open_source(paths, model.grid, mirror) as found:
                initial = from_files(model, found, start)
    frames, time, grid, derived = initial
    check_familiar(model, frames, derived)
    for i in range(1, len(frames)):
        check_orientation(frames[i - 1], frames[i], model.inputs, time - STEP * (len(frames) - 1 - i))
    whole = np.zeros((len(frames), len(model.channels), *model.grid.shape), np.float32)  # the rest is never seen
    whole[:, [model.channels.index(channel) for channel in model.inputs]] = frames
    return Initial(whole, time, grid)

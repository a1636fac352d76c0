"""Forecast files as evaluate.py scores them, checked for their time axis, wrong units, gaps and blow-ups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from data import Store
from formats.files import stem
from formats.forecast_files import ForecastFiles, holds_forecasts
from formats.frames import check_values
from support.errors import UserError, listed
from support.periods import STEP, dates, spread
from support.variables import RAIN, Channel, is_accumulated, limits

if TYPE_CHECKING:
    from evaluate import EvalSet


def check_time_axis(files: ForecastFiles, store: Store) -> None:
    """Where a file does not say if its `time` is the start or the valid time, see which the truth bears out."""
    guess = max(field.timing.guess for field in files.fields if field.timing)
    own = [c for c in files.channels() if c in store.channels and not is_accumulated(c.name, c.units)][:1]
    if not guess or not own or not len(starts := np.intersect1d(files.starts, store.times)):
        return
    column, errors = store.channels.index(own[0]), []  # each map's lead, and its error as it is read and otherwise
    for start in spread(starts, 8).tolist():
        leads = sorted(files.held[start])[:4]
        for lead, frame in zip(leads, files.run(start, 0, leads, own, store.grid), strict=True):
            times = start + STEP * lead * np.array([1, 2 if guess == "valid" else 0])
            if np.isin(times, store.times).all():
                truths = np.stack([store.read_map(row, column) for row in np.searchsorted(store.times, times)])
                square = np.ma.masked_invalid(truths.astype(float) - frame.ravel()) ** 2
                errors.append([lead, *np.sqrt(square.mean(1)).filled(np.nan)])
    table = np.reshape(errors, (-1, 3))
    lead, error, other = table[np.isfinite(table).all(1)].T
    if not len(lead) or (other < error / 2).mean() <= 0.5:
        return
    if guess == "valid":  # no forecast fits later weather better than its own, so these times are starts
        for field in files.fields:
            if (when := field.timing) and when.guess == guess:
                field.timing = replace(when, starts=when.times, times=2 * when.times - when.starts)
        files.index()
        return
    # Persistence fits its start too, but no worse as its lead grows, and it is not padded.
    if len(lead) < len(table) or other[lead == lead.max()].mean() > 1.2 * other[lead == lead.min()].mean():
        raise UserError(
            f"{files.path} fits the weather at its `time`, not a lead later, so that may be the valid time; "
            "rename it valid_time or, if it is the start, init_time"
        )


class FileForecasts:
    """An `evaluate.Candidate` that reads a file, or a folder of them."""

    def __init__(self, path: Path) -> None:
        if not holds_forecasts(path):
            raise UserError(f"{path} is neither a run nor a forecast; name a run folder, or a forecast's files")
        self.files, self.path, self.name = ForecastFiles(path), path, stem(path)
        self.members, self.trained_on = self.files.members, self.files.trained_on
        self.leads: Mapping[int, set[int]] | None = self.files.held
        self.maps_read = 0  # of each channel
        self.checked: set[tuple[str, Channel]] = set()  # for their units, in each start's first file
        self.lacking: dict[Channel, list[tuple[int, int]]] = defaultdict(list)  # the start and lead of missing maps
        self.wild: dict[int, tuple[int, Channel]] = {}  # by start: where a run first leaves the physical range

    def match(self, store: Store) -> np.ndarray:
        self.files.adopt(store.channels)
        names, covered = {channel.name for channel in store.channels}, np.zeros(store.grid.shape, bool)
        for grid in {x.grid.describe(): x.grid for x in self.files.fields if x.name in names}.values():
            if np.greater(grid.spacing, np.multiply(store.grid.spacing, 1.05)).any():
                raise UserError(f"{self.path} is on {grid}, coarser than {store.grid}; give data.py a coarser --grid")
            covered |= store.grid.covered_by(grid)
        check_time_axis(self.files, store)
        self.leads = self.files.held
        return covered

    def left_out(self, store: Store) -> dict[Channel, str]:
        own, faults = self.files.channels(), self.files.faults
        reasons = {channel: f"{store.path} lacks it" for channel in own if channel not in store.channels}
        for channel in store.channels:
            fault = faults.get(channel.name)
            if channel not in own:
                reasons[channel] = f"in {self.name} it {fault}" if fault else f"{self.name} lacks it"
            elif 0 < self.maps_read == len(self.lacking[channel]):
                is_total = any(field.summed for field in self.files.fields if field.name == channel.name)
                fault = fault or ("gives no totals over 6 hours" if is_total else "has no values")
                reasons[channel] = f"in {self.name} it {fault}"
        return reasons

    def forecast(self, evalset: "EvalSet", past: Tensor, starts: np.ndarray) -> Iterator[Tensor]:
        """What turns NaN in a run that has left the physical range is no gap, and becomes inf."""
        files, leads, channels = self.files, evalset.leads, evalset.channels
        (low, high), last = limits(channels), np.zeros(0)
        sources = [{field.name: field.source for field in files.by_start[start][::-1]} for start in starts.tolist()]
        for lead, frames in zip(leads, files.read(starts, leads, channels, evalset.store.grid), strict=True):
            self.maps_read += len(starts)
            for i, start in enumerate(starts.tolist()):
                if start in self.wild and lead in files.held[start]:
                    frames[i, np.isnan(frames[i]) & ~np.isnan(last[i])] = np.inf
                least, most = np.fmin.reduce(frames[i], (2, 3)), np.fmax.reduce(frames[i], (2, 3))  # (members, C)
                for column in np.flatnonzero(np.isnan(most).any(0)).tolist():
                    self.lacking[channels[column]].append((start, lead))
                for column in np.flatnonzero(np.isfinite(most[0])).tolist():
                    self.check_units(frames[i, 0, column], channels[column], sources[i][channels[column].name])
                if wild := np.flatnonzero(((least < low) | (most > high)).any(0)).tolist():
                    self.wild.setdefault(start, (lead, channels[wild[0]]))
            yield torch.from_numpy(last := frames).to(past.device)

    def check_units(self, values: np.ndarray, channel: Channel, source: str) -> None:
        """Wrong units show in a channel's first map, and all over it. A run that blows up was right at first."""
        if not self.files.ours and (source, channel) not in self.checked:
            typical = np.nanquantile(values, 0.98 if channel.name == RAIN else 0.5)  # most of the world is dry
            check_values(np.full((1, 1, 1, 1), typical), [channel], source)
            self.checked.add((source, channel))

    def caveats(self, evalset: "EvalSet") -> list[str]:
        notes, channels = [], evalset.channels
        if gaps := sorted({gap for channel in channels for gap in self.lacking[channel]}):
            (start, lead), names = gaps[0], listed([channel for channel in channels if self.lacking[channel]], 1)
            notes.append(f"lacks {names} at {len(gaps)} of its times, first at {STEP * lead} h from {dates(start)}")
        if self.wild:
            start, (lead, channel) = min(self.wild.items(), key=lambda item: item[1][0])
            where = f"{channel} at {STEP * lead} h from {dates(start)}"
            notes.append(f"leaves the physical range in {len(self.wild)} of its runs, first with {where}")
        return notes

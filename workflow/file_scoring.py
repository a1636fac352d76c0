"""Forecast files as evaluate.py scores them, checked for their time axis, wrong units, gaps and blow-ups."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from data import Store
from formats.files import stem
from formats.forecast_files import ForecastFiles, holds_forecasts
from formats.frames import check_values, is_running_total
from support.errors import UserError, listed
from support.periods import STEP, dates, spread
from support.record import public_name
from support.variables import RAIN, Channel, limits, shown

if TYPE_CHECKING:
    from evaluate import EvalSet


def check_time_axis(files: ForecastFiles, store: Store, shared: list[Channel]) -> None:
    """Refuse a plain `time` if the truth fits the other reading of it better, as the start or as the valid time."""
    plain = max(field.timing.plain for field in files.fields if field.timing)
    shared = [channel for channel in shared if channel.name not in store.totals] or shared
    if not plain or not shared:
        return

    def both_times(start: int, lead: int) -> np.ndarray:
        """When a map is for, as it is read and by the other reading."""
        return start + STEP * lead * np.array([1, 2 if plain == "valid" else 0])

    def testable(start: int) -> list[int]:
        return [lead for lead in sorted(files.held[start])[:4] if np.isin(both_times(start, lead), store.times).all()]

    channels, votes = [shared[i] for i in shown(shared)], []  # from -1, for the other reading, to 1
    for start in spread(np.array([start for start in files.starts.tolist() if testable(start)]), 8).tolist():
        for lead, frame in zip(leads := testable(start), files.run(start, 0, leads, channels, store.grid), strict=True):
            truths = store.read(np.searchsorted(store.times, both_times(start, lead)))[:, store.columns(channels)]
            own, other = (truths - torch.from_numpy(frame)).square().nanmean((2, 3))
            votes.append((other - own) / (other + own))
    if votes and torch.cat(votes).nanmean() < -0.03:  # a forecast with no skill fits neither
        fault = "a lead after its `time` better than at it, so that may be the start, though it is labelled as valid"
        if plain == "start":
            fault = "at its `time` better than a lead later, so that may be the valid time"
        raise UserError(
            f"{files.path} fits the weather {fault}; rename it valid_time or, if it is the start, init_time"
        )


def check_totals(files: ForecastFiles, store: Store, shared: list[Channel]) -> None:
    """Refuse what is read as 6-hour totals, if it grows as a running total does and its differences fit the truth."""
    for channel in [channel for channel in shared if channel.name in store.totals]:
        growing, errors = [], np.zeros(2)  # the squared errors as it is read, and differenced
        for start in spread(files.starts, 8).tolist():
            leads = np.array([lead for lead in sorted(files.held[start])[:4] if start + STEP * lead in store.times])
            if len(leads) > 1:
                maps = np.concatenate([*files.run(start, 0, leads.tolist(), [channel], store.grid)])
                rows, column = np.searchsorted(store.times, start + STEP * leads[1:]), store.channels.index(channel)
                truths = np.reshape([store.read_map(row, column) for row in rows], maps[1:].shape)
                errors += np.nansum((np.stack([maps[1:], np.diff(maps, axis=0)]) - truths) ** 2, (1, 2, 3))
                growing += [is_running_total(maps, 1)] if np.nansum(abs(maps)) else []
        if growing and all(growing) and errors[1] < errors[0] / 2:
            raise UserError(
                f"{files.path}: {channel.name} fits the truth as a running total, but is not labelled as one; "
                "difference it into 6-hour totals, or give it CF's time bounds and a name with no hours"
            )


class FileForecasts:
    """An `evaluate.Candidate` that reads a file, or a folder of them."""

    def __init__(self, path: Path) -> None:
        if not holds_forecasts(path):
            raise UserError(f"{path} is neither a run nor a forecast; name a run folder, or a forecast's files")
        self.files, self.path = ForecastFiles(path), path
        self.name = public_name(path.resolve().parent / stem(path), "forecasts")
        self.members, self.trained_on = self.files.members, self.files.trained_on
        self.leads: Mapping[int, set[int]] | None = self.files.held
        self.maps_read = 0  # of each channel
        self.checked: set[tuple[str, Channel]] = set()  # for their units, in each start's first file
        self.lacking: dict[Channel, list[tuple[int, int]]] = defaultdict(list)  # the start and lead of missing maps
        self.wild: dict[int, tuple[int, Channel]] = {}  # by start: where a run first leaves the physical range

    def match(self, store: Store) -> np.ndarray:
        self.files.adopt(store.channels, store.totals)
        names, covered = {channel.name for channel in store.channels}, np.zeros(store.grid.shape, bool)
        for grid in {x.grid.describe(): x.grid for x in self.files.fields if x.name in names}.values():
            if np.greater(grid.spacing, np.multiply(store.grid.spacing, 1.05)).any():
                raise UserError(f"{self.path} is on {grid}, coarser than {store.grid}; give data.py a coarser --grid")
            covered |= store.grid.covered_by(grid)
        shared = [channel for channel in self.files.channels() if channel in store.channels]
        check_time_axis(self.files, store, shared)
        if not self.files.ours:
            check_totals(self.files, store, shared)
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
                fault += ", in one member or more" * (self.members > 1)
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

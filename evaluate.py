"""Score forecasts as WeatherBench does, beside persistence and climatology.

    python evaluate.py                                 the newest run, on its test period
    python evaluate.py RUN... --reference FILE         several runs, and their skill against FILE
    python evaluate.py FORECAST... --data STORE        anyone's forecasts: files, or a folder for each model
    python evaluate.py persistence --data STORE        the two baselines alone
    python evaluate.py RUN --event 'msl<99000'         also the Brier score of that event

From Python, `score` takes the same arguments and returns the scores. A start is the time that a forecast begins from,
and a lead is how far ahead it looks. Models start at 00 and 12 UTC in the test period: see `choose_evalset`.

All forecasts roll out together, and each lead is scored and dropped as it comes, so memory holds only sums. Unlike the
training loss, an RMSE takes its root after the mean over starts. docs/scores.md describes the files.
"""

import hashlib
import itertools
import math
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Protocol

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from tqdm import tqdm

from data import DEFAULT_STORE, Store
from model import BACKBONES, Forecaster, check_members_fit, ensemble_size, forecast_members, load
from support import cli, hardware, runs, tables
from support.errors import UserError, listed
from support.files import cache_folder, cached, check_writable, is_writable
from support.grids import GRID_AXES, REGIONS, Box, Grid, parse_region, regions_within
from support.hardware import Device, Precision
from support.periods import STEP, Period, dates, day_of_year, days_apart, lead_steps, within
from support.scores import RESULTS, Reference, save_scores
from support.variables import BASELINES, HEADLINE, Channel, Event, channel_coords, labels, parse_events, shown
from train import default_periods, fair_crps, out_of_season

HISTORY = max(backbone.history for backbone in BACKBONES.values())  # so that all models are scored on the same starts
TEN_DAYS = 240 // STEP
Source = str | Path | Forecaster  # the path of a run or of forecast files, or a loaded model
LESS_MEMORY = "ask for a smaller --batch-size, fewer --members or a shorter --lead-hours, or for one model at a time"


# ---- What is scored


class Candidate(Protocol):
    """Whatever is scored: a model's forecasts, or someone's forecast files."""

    name: str
    path: Path
    members: int
    trained_on: list[Period]
    leads: Mapping[int, set[int]] | None  # the leads that it has from each start; None if it can run from any

    def match(self, store: Store) -> np.ndarray:
        """Refuse a store that it cannot be scored on. Returns which of the (H, W) grid points it covers."""

    def left_out(self, store: Store) -> dict[Channel, str]:
        """The channels that cannot be scored, each with the reason. Reading its forecasts may show more."""

    def forecast(self, evalset: "EvalSet", past: Tensor, starts: np.ndarray) -> Iterator[Tensor]:
        """Yield (B, members, C, H, W) at each lead. `past` is the store's (B, T, C, H, W) up to the starts."""

    def caveats(self, evalset: "EvalSet") -> list[str]:
        """What a reader of its scores must know."""


class ModelForecasts:
    """A `Candidate` that runs a model."""

    def __init__(self, model: Forecaster, name: str, members: int | None = None, seed: int = 0) -> None:
        self.model, self.name, self.path, self.seed = model, name, Path(model.path), seed
        self.members = ensemble_size([model], members) if model.design.is_ensemble else 1
        self.trained_on = model.record.trained_on
        self.leads: Mapping[int, set[int]] | None = None

    def match(self, store: Store) -> np.ndarray:
        if not self.model.grid.matches(store.grid):
            raise UserError(f"{self.name} is for the grid {self.model.grid.describe()}, not {store.grid.describe()}")
        store.columns(self.model.inputs)
        return np.ones(store.grid.shape, bool)

    def left_out(self, store: Store) -> dict[Channel, str]:
        return {channel: f"{self.name} lacks it" for channel in store.channels if channel not in self.model.channels}

    def forecast(self, evalset: "EvalSet", past: Tensor, starts: np.ndarray) -> Iterator[Tensor]:
        model = self.model
        inputs = [evalset.store.channels.index(c) if c in model.inputs else 0 for c in model.channels]  # 0 is ignored
        outputs = [model.channels.index(channel) for channel in evalset.channels]
        frames = forecast_members(model, past[:, :, inputs], starts, evalset.leads[-1], self.members, self.seed)
        for lead, frame in enumerate(frames, 1):
            if lead in evalset.leads:  # only a hole stays NaN; any other is a blow-up
                yield model.with_holes(frame.where(frame.isfinite(), torch.inf))[:, :, outputs]

    def caveats(self, evalset: "EvalSet") -> list[str]:
        record, notes = self.model.record, []
        if not record.finished:
            notes.append(f"unfinished, at step {record.step:,} of {record.steps:,}")
        if record.fingerprint and not evalset.store.holds(record.periods.train, record.fingerprint):
            notes.append("trained on other data than this store holds")
        if seasons := out_of_season(record, evalset.store.times[evalset.starts]):
            notes.append(seasons)
        return notes


def open_candidates(
    sources: Sequence[Source], members: int | None, seed: int, device: torch.device, precision: Precision
) -> tuple[list[Candidate], dict[str, Forecaster]]:
    """The candidates, with distinct names; and the models among them, by name and on the device."""
    candidates: list[Candidate] = []
    running: list[ModelForecasts] = []
    for source in [source for source in sources if source not in BASELINES]:  # those are always scored
        if isinstance(source, Forecaster):
            model = source.shallow_copy().place(device, precision).eval()
        elif runs.is_checkpoint(Path(source)):
            model = load(source).place(device, precision, from_file=True)
        else:
            from workflow.file_scoring import FileForecasts

            candidates.append(FileForecasts(Path(source)))
            continue
        name = runs.run_name(model.path) if model.path else model.design.arch
        running.append(ModelForecasts(model, name, members, seed))
        candidates.append(running[-1])
    names = runs.distinct_names([x.name for x in candidates], [x.path for x in candidates], BASELINES)
    for candidate, name in zip(candidates, names, strict=True):
        candidate.name = name
    return candidates, {candidate.name: candidate.model for candidate in running}


# ---- Which channels, starts and leads count


@dataclass(frozen=True)
class EvalSet:
    store: Store  # the truth
    test: Period
    channels: list[Channel]
    starts: np.ndarray  # rows of the store
    leads: list[int]  # in 6-hour steps
    history: int  # the frames that each start has, itself included
    regions: dict[str, Box] = field(default_factory=REGIONS.copy)
    seen: Sequence[Period] = ()  # a model trained on these, so they do not count as truth
    events: Sequence[Event] = ()

    def valid_times(self, rows: np.ndarray) -> np.ndarray:
        """For each of some starts, and each lead."""
        return self.store.times[rows, None] + STEP * np.array(self.leads)

    def has_truth(self, rows: np.ndarray) -> np.ndarray:
        times = self.valid_times(rows)
        return np.isin(times, self.store.times) & ~within(times, self.seen)

    def rows_to_read(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Some starts' history, and then their truth at each lead. Where there is none, another row stands in."""
        yield np.add.outer(rows, np.arange(1 - self.history, 1))
        yield from np.searchsorted(self.store.times[:-1], self.valid_times(rows).T)


def choose_test_period(
    candidates: Sequence[Candidate], model: Forecaster | None, store: Store, test: str | None, train: str | None
) -> Period:
    """--test; or else the starts of the first forecast file; or the first model's test period; or the store's."""
    if test and test != "val":
        return store.period(test)
    files = [sorted(candidate.leads) for candidate in candidates if candidate.leads]
    if files and not test:
        return store.period(str(Period(files[0][0], files[0][-1])))
    given = store.period(train) if train and not model else None
    periods = model.record.periods if model else default_periods(store.times, given, validate=test == "val")
    period, kind = (periods.val, "validation") if test == "val" else (periods.test, "test")
    if not period or not (part := period.part(store.times)):
        raise UserError(f"{store.path} has no {kind} period for this; give dates with --test")
    return part


def choose_channels(candidates: Sequence[Candidate], store: Store) -> list[Channel]:
    """Those that the truth and all candidates have. Any other is named, with the reason."""
    totals = [i for i, channel in enumerate(store.channels) if channel.name in store.totals]
    dry = [store.channels[i] for i in totals if not store.index["scale"][:, i].any()]
    reasons = dict.fromkeys(dry, f"{store.path} has only zeros")
    for candidate in candidates:
        reasons = candidate.left_out(store) | reasons
    tables.report_left_out(reasons)
    if not (channels := [channel for channel in store.channels if channel not in reasons]):
        raise UserError(f"these forecasts and {store.path} share no variable; score one at a time, or change --data")
    return channels


def choose_evalset(
    candidates: Sequence[Candidate], store: Store, test: Period, longest: int | None, allow_seen: bool
) -> EvalSet:
    """Every candidate is scored on the same channels, starts and leads.

    The starts are at 00 and 12 UTC in the test period. Each needs its 18 hours of history, which may lie before that
    period, and room for the longest lead before the store ends or a model's training dates begin. With forecast files,
    the starts and leads are instead those that all the files have.
    """
    channels, seen = choose_channels(candidates, store), []
    if not allow_seen:
        for candidate in candidates:
            seen += candidate.trained_on
            if overlap := [period for period in candidate.trained_on if period.overlaps(test)]:
                advice = "change --test, or add --allow-seen"
                raise UserError(f"{candidate.name} was trained on {overlap[0]}, which holds test dates; {advice}")

    files = [candidate.leads for candidate in candidates if candidate.leads]
    history = 1 if files and len(files) == len(candidates) else HISTORY
    rows = store.rows(test)
    if files:
        rows = rows[np.all([np.isin(store.times[rows], list(file)) for file in files], 0)]
        starts = store.unbroken(rows, history - 1, 0)
        leads = sorted({lead for file in files for own in file.values() for lead in own if lead <= (longest or lead)})
        held = [[all(lead in file[time] for file in files) for lead in leads] for time in store.times[starts].tolist()]
        if not len(rows) or (len(starts) and not np.any(held)):
            raise UserError(f"the forecasts share no start in {test}, or no lead; one model's files go in one folder")
    else:
        rows = rows[store.times[rows] % 12 == 0]
        starts = store.unbroken(rows, history - 1, 0)
        ends = np.array(sorted([*(period.first for period in seen), store.times[-1] + 1]))
        room = (ends[np.searchsorted(ends, store.times[starts], "right")] - store.times[starts] - 1) // STEP
        if not longest:  # ten days, or as many whole days as half of the starts have room for
            longest = max((n for n in range(4, TEN_DAYS + 1, 4) if 2 * (room >= n).sum() >= len(rows)), default=4)
        starts, held = starts[room >= longest], [[True]]
        leads = list(range(1, longest + 1)) if len(starts) else [longest]

    evalset = EvalSet(store, test, channels, starts, leads, history, seen=seen)
    if not len(starts) or not (scored := evalset.has_truth(starts) & np.array(held)).any():
        raise UserError(
            f"no {'start' if files else '00 or 12 UTC start'} in {test} has {STEP * (history - 1)} h of history and "
            f"{STEP * min(leads, default=1)} h of truth that no model trained on; "
            "give another --test or a shorter --lead-hours"
        )
    starts, leads = starts[scored.any(1)], np.compress(scored.any(0), leads).tolist()
    left_out = f"; {len(rows) - len(starts)} more lack history or unseen truth" if len(starts) < len(rows) else ""
    print(f"test: {test}, {len(starts)} starts, to {STEP * leads[-1]} h{left_out}")
    for candidate in candidates:
        if candidate.leads and (others := len(candidate.leads) - len(rows)):
            print(f"left out {others} of the starts of {candidate.name}, which the test or another forecast lacks")
    return replace(evalset, starts=starts, leads=leads)


# ---- The climatology: a baseline, and what anomalies are measured from

CLIMATOLOGIES = Path("datasets/climatology")
STANDARD = Period.parse("1990:2019")  # WeatherBench's
WINDOW = (30.0 - days_apart(np.arange(366), np.arange(366))).clip(0)  # a triangle that is 0 at 30 days, and wraps


def slots(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each time's frame of the day and day of the year, from 0."""
    return times % 24 // STEP, day_of_year(times)


def days_of(store: Store, period: Period) -> np.ndarray:
    return np.unique(slots(store.times[store.rows(period)])[1])


def covers(times: np.ndarray, days: np.ndarray, years: int) -> bool:
    """Whether these times fill the window round each of some days of the year, about so many years over."""
    frames = np.bincount(slots(times)[1], minlength=366).clip(max=years * 24 // STEP)
    return bool((WINDOW[days] @ frames > (years - 0.3) * WINDOW[0].sum() * 24 / STEP).all())


def climatology_rows(store: Store, truth: Period) -> np.ndarray:
    """The frames to average: those of 1990-2019, or the dates before the truth, or all dates but the truth's.

    It is the first of these to have the truth's seasons in two years; or else in one; or else the dates before it.
    """
    times, days = store.times, days_of(store, truth)
    free, before = ~truth.holds(times), times < truth.first
    for years in 2, 1:
        for chosen in free & STANDARD.holds(times), before, free:
            if covers(times[chosen], days, years):
                return np.flatnonzero(chosen)
    return np.flatnonzero(before if before.any() else free)


def choose_climatology(evalset: EvalSet, given: Period | None) -> "Climatology | None":
    """That of the `given` period, or the usual one. It never includes the test period, or the ten days after it."""
    store, test = evalset.store, evalset.test
    truth = Period(test.first, test.last + STEP * max(TEN_DAYS, evalset.leads[-1]))
    if given:
        if not len(rows := np.setdiff1d(store.rows(given), store.rows(truth))):
            raise UserError(f"{store.path} has nothing of {given} outside the test period; change --train")
    elif len(rows := climatology_rows(store, truth)) < 7 * 24 // STEP:
        print("climatology: none, as the store has under a week outside the test period; ACC and activity are left out")
        return None
    return Climatology(store, rows, truth, given)


class Climatology:
    """The mean of some frames by hour and day of the year, smoothed over 61 days and read from the disk.

    If they do not cover the truth's seasons, it is their plain mean. Anomalies need two years: those from a plain mean
    include the season, and those from one year include that year's weather, and the ACC would count either as skill.
    """

    def __init__(self, store: Store, rows: np.ndarray, truth: Period, given: Period | None) -> None:
        self.store, self.rows, self.days = store, rows, days_of(store, truth)
        self.seasonal = covers(store.times[rows], self.days, years=1)
        self.gives_anomalies = bool(given) or covers(store.times[rows], self.days, years=2)
        kind, period = "seasonal" if self.seasonal else "plain mean", Period.spanning(store.times[rows])
        self.attrs = dict(climatology=kind, climatology_period=str(period))
        print(f"climatology: {kind}, of {period}" + ("" if self.seasonal else ", which lacks these seasons"))
        if not self.gives_anomalies:
            print("ACC and activity are left out, as they need two other years of these seasons")
        if not self.seasonal:
            total = torch.zeros(store.frames.shape[1:], dtype=torch.float64)
            for row in rows[:, None]:
                total += store.read(row)[0]
            self.mean = (total / len(rows)).float()
            return
        if np.array_equal(rows, store.rows(given or STANDARD)) or len(self.days) > 366 / 2:
            self.days = np.arange(366)
            name = hashlib.sha256(bytes(store.path.resolve())).hexdigest()[:16]  # a store has one cached file
            created = (store.path / "static.npy").stat().st_ctime_ns  # extending a store does not change this
            file = CLIMATOLOGIES / f"{name}-{created}-{store.fingerprint(rows)}.maps"
            self.file = cached(file, 4 * 366 * 24 // STEP * store.frames[0].size, self.write, f"{name}-*.maps")
        else:  # no other test period has these rows, so make only its own days, and keep nothing
            (folder := cache_folder(CLIMATOLOGIES)).mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            self.write(self.file)
        weakref.finalize(self, self.file.close)

    def write(self, stream: IO[bytes]) -> None:
        """As float32 (day, frame of the day, C, H, W)."""
        hours, days = slots(self.store.times[self.rows])
        shape, near = (len(self.days), 24 // STEP, len(self.store.channels)), WINDOW[self.days].any(0)[days]
        for hour, channel in tqdm(list(np.ndindex(shape[1:])), "climatology", disable=None):
            own = near & (hours == hour)
            for day, values in enumerate(self.smoothed(self.rows[own], days[own], channel).astype("<f4")):
                stream.seek(int(np.ravel_multi_index((day, hour, channel), shape)) * values.nbytes)
                stream.write(values.data)
        stream.flush()

    def smoothed(self, rows: np.ndarray, days: np.ndarray, channel: int) -> np.ndarray:
        """One channel's (day, points). A day with no data near it is NaN, and is not among those that are scored."""
        held, which, counts = np.unique(days, return_inverse=True, return_counts=True)
        sums = np.zeros((len(held), math.prod(self.store.grid.shape)))
        for row, day in zip(rows, which, strict=True):
            sums[day] += self.store.read_map(row, channel)
        window = WINDOW[np.ix_(self.days, held)]
        with np.errstate(invalid="ignore"):
            return window / (window @ counts)[:, None] @ sums

    def at(self, times: np.ndarray) -> Tensor:
        if not self.seasonal:
            return self.mean.expand(len(times), -1, -1, -1)
        frames, (hours, days) = np.empty((len(times), *self.store.frames.shape[1:]), "<f4"), slots(times)
        for frame, slot in zip(frames, np.searchsorted(self.days, days) * 24 // STEP + hours, strict=True):
            os.preadv(self.file.fileno(), [frame.data], slot * frame.nbytes)  # mapped, a year would stay in memory
        return torch.from_numpy(frames)


# ---- The scores


def terms(members: Tensor, truth: Tensor, climate: Tensor | None, channels: list[Channel]) -> dict[str, Tensor]:
    """The (B, C, H, W) maps whose means make the scores, from (B, members, C, H, W) forecasts of these C channels."""
    count = members.size(1)
    forecast = members.mean(1) if count > 1 else members[:, 0]
    error = forecast - truth
    maps = dict(error=error, absolute=error.abs(), square=error**2)
    maps["crps"] = maps["absolute"]  # of one member
    if count > 1:  # a calibrated ensemble's mean has a squared error of (1 + 1 / M) times the members' variance
        maps |= dict(crps=fair_crps(members - truth[:, None]), spread=members.var(1) * (1 + 1 / count))
    if climate is not None:
        predicted, observed = forecast - climate, truth - climate
        maps |= dict(covariance=predicted * observed, predicted=predicted**2, observed=observed**2)
        maps["activity"] = (members - climate[:, None]).square().mean(1) if count > 1 else maps["predicted"]
    return maps


METRICS: dict[str, Callable[[dict[str, np.ndarray]], np.ndarray]] = dict(  # from the terms' means over area and starts
    rmse=lambda mean: np.sqrt(mean["square"]),
    mae=lambda mean: mean["absolute"],
    bias=lambda mean: mean["error"],
    acc=lambda mean: mean["covariance"] / np.sqrt(mean["predicted"] * mean["observed"]),
    activity=lambda mean: np.sqrt(mean["activity"]),  # of the members, as their mean is smooth
    relative_activity=lambda mean: np.sqrt(mean["activity"] / mean["observed"]),  # under 1, it is blurred
    crps=lambda mean: mean["crps"],
    spread_skill=lambda mean: np.sqrt(mean["spread"] / mean["square"]),
)


def event_terms(members: Tensor, truth: Tensor, event: Event) -> dict[str, Tensor]:
    """The (B, bins, H, W) maps whose means judge an event's probability, from (B, members, H, W) of its channel.

    The Brier score is the fair one, which does not favour more members. The other maps make a reliability diagram:
    they sort the points by their probability, to the nearest tenth.
    """
    count, observed = members.size(1), event.happens(truth)[:, None].float()
    probability = event.happens(members).float().where(members.isfinite(), torch.nan).mean(1, keepdim=True)
    brier = (probability - observed) ** 2 - probability * (1 - probability) / max(1, count - 1)
    in_bin = (10 * probability).round() == torch.arange(11, device=truth.device)[:, None, None]
    return dict(brier=brier, in_bin=in_bin.float(), probability=in_bin * probability, observed=in_bin * observed)


def rank_terms(members: Tensor, truth: Tensor) -> Tensor:
    """(B, members + 1, H, W), which is 1 at the truth's rank among the members. Ties, as of no rain, share it."""
    lowest, highest = (x.sum(1, keepdim=True) for x in (members < truth[:, None], members <= truth[:, None]))
    rank = torch.arange(members.size(1) + 1, device=truth.device)[:, None, None]
    shares = ((lowest <= rank) & (rank <= highest)) / (highest - lowest + 1)
    return shares.where(members.isfinite().all(1, keepdim=True), torch.nan)


class Scorer:
    """Running sums over starts. All channels get the scores; those that are `shown` also get ranks and spectra.

    NaN is a missing value. Where the truth or any forecast has one, no forecast is scored. Inf is a blow-up.
    """

    def __init__(self, evalset: EvalSet, names: list[str], device: torch.device) -> None:
        grid, channels, leads, starts = evalset.store.grid, evalset.channels, evalset.leads, evalset.starts
        self.evalset, self.names, self.shown = evalset, names, shown(channels)
        self.regions = {name: box for name, box in evalset.regions.items() if grid.inside(box).any()}
        inside = torch.tensor(np.stack([grid.inside(region) for region in self.regions.values()], -1), device=device)
        area = torch.tensor(grid.area(), device=device)
        self.rows, self.columns = inside.any(1) * area, inside.any(0).T.contiguous()  # (H, regions), (regions, W)

        def zeros(*shape: int) -> Tensor:  # for each lead
            return torch.zeros(len(leads), *shape, dtype=torch.float64, device=device)

        self.sums: dict[str, Tensor] = defaultdict(lambda: zeros(len(names), len(channels), len(self.regions)))
        self.counts: dict[str, Tensor] = defaultdict(lambda: zeros(len(names), len(channels), len(self.regions)))
        self.probabilities = Probabilities(evalset, self.total)
        self.maps = BiasAndSpectra(grid, len(leads), len(names), len(self.shown), device)
        self.broken, self.done = zeros(len(names)), [0] * len(leads)  # forecasts with an inf; starts scored so far
        # Each start's squared error. It is one array, as many small ones would fragment the memory.
        self.mse = np.empty((len(leads), len(names), len(starts), len(self.shown), len(self.regions)), np.float32)

    def total(self, maps: Tensor) -> Tensor:
        """(B, C, H, W) summed by area, as (B, C, regions). Only a row's sum is in the maps' own precision."""
        return (F.linear(maps, self.columns.to(maps.dtype)).double() * self.rows).sum(-2)

    def add(self, lead: int, forecasts: Sequence[Tensor], truth: Tensor, climate: Tensor | None) -> None:
        """Score a batch of starts at the lead with this index: each (B, members, C, H, W) against (B, C, H, W)."""
        batch = slice(self.done[lead], self.done[lead] + len(truth))
        self.done[lead] = batch.stop
        all_finite = torch.stack([x.sum() for x in (truth, *forecasts)]).isfinite().all().item()
        known = truth.new_ones(1, 1, *truth.shape[2:], dtype=torch.bool)
        if not all_finite:
            for members in truth[:, None], *forecasts:
                known = known & ~members.isnan().any(1)
            for i, members in enumerate(forecasts):
                self.broken[lead, i] += (members.isinf() & known[:, None]).flatten(1).any(1).sum()
        area = self.total(known.float()).expand(*truth.shape[:2], -1)  # (B, C, regions)
        scored = area > 0
        for i, members in enumerate(forecasts):
            maps = terms(members, truth, climate, self.evalset.channels)
            if i == 0:  # the truth's own moments
                maps["truth"] = truth.double()
                maps["truth_square"] = maps["truth"] ** 2
            means = {name: self.total(x if all_finite else x.where(known, 0)) / area for name, x in maps.items()}
            del maps  # before the next forecast's are made
            means["share"] = area / self.rows.sum(0) / self.columns.sum(1)
            for name, mean in means.items():
                self.sums[name][lead, i] += mean.where(scored, 0).sum(0)  # (C, regions)
                self.counts[name][lead, i] += scored.sum(0)
            square = means["square"].nan_to_num(torch.inf, torch.inf).where(scored, torch.nan)
            self.mse[lead, i, batch] = square[:, self.shown].float().cpu().numpy()
        known = known.expand_as(truth)
        self.probabilities.add(lead, forecasts, truth, known)
        self.maps.add(lead, [x[:, :, self.shown] for x in forecasts], truth[:, self.shown], known[:, self.shown])

    @np.errstate(divide="ignore", invalid="ignore")  # a score that is not defined is NaN
    def dataset(self) -> xr.Dataset:
        store, channels, leads = self.evalset.store, self.evalset.channels, self.evalset.leads
        mean: dict[str, np.ndarray] = defaultdict(lambda: np.array(np.nan))
        mean |= {name: (sums / self.counts[name]).cpu().numpy() for name, sums in self.sums.items()}
        metrics = {name: metric(mean) for name, metric in METRICS.items()}
        if "spread" not in self.sums:  # with no ensemble, it would only repeat the MAE
            del metrics["crps"]
        counts = self.counts["share"][:, 0].cpu().numpy().astype(int)
        truth, truth_square, share = (mean[name][:, 0] for name in ("truth", "truth_square", "share"))
        by_channel = "lead_hours", "channel", "region"
        variables: dict[str, tuple] = {
            name: (("lead_hours", "model", "channel", "region"), values)
            for name, values in metrics.items()
            if name == "rmse" or not np.isnan(values).all()  # some need an ensemble, or a climatology
        }
        variables |= dict(
            truth_mean=(by_channel, truth),
            truth_std=(by_channel, np.sqrt((truth_square - truth**2).clip(0))),
            starts_scored=(by_channel, counts),
            area_scored=(by_channel, share),
            non_finite_starts=(("lead_hours", "model"), self.broken.cpu().numpy().astype(int)),
            mse=(("lead_hours", "model", "start", "shown", "region"), self.mse),
        )
        starts = dates(store.times[self.evalset.starts]).astype("datetime64[ns]")
        coords = dict(model=self.names, region=list(self.regions), lead_hours=STEP * np.array(leads), start=starts)
        scores = xr.Dataset(variables, channel_coords(channels) | coords, dict(synthetic=int(store.synthetic)))
        scores = scores.assign(self.maps.dataset(counts.max(-1)[:, self.shown]))
        scores = scores.assign(self.probabilities.dataset(counts))
        axes = "model", "channel", "event", "shown", "region", "lead_hours"
        scores = scores.transpose(*axes, ..., missing_dims="ignore")
        scores["rmse_by_start"] = np.sqrt(scores.mse.isel(region=0, drop=True))
        return scores.assign(differences(scores.mse)).drop_vars("mse")


class Probabilities:
    """Whether probabilities can be trusted. Running sums of the events' terms, and of the ensembles' ranks."""

    def __init__(self, evalset: EvalSet, total: Callable[[Tensor], Tensor]) -> None:
        self.evalset, self.total, self.shown = evalset, total, shown(evalset.channels)
        self.columns = [evalset.channels.index(event.channel) for event in evalset.events]
        self.sums: dict[str, Tensor] = {}  # each is (leads, forecasts, events or shown channels, bins, regions)

    def over_area(self, maps: Tensor, known: Tensor) -> Tensor:
        """The means of (B, bins, H, W) maps where they are `known` (B, H, W), summed over starts: (bins, regions)."""
        area = self.total(known[:, None].float())
        return (self.total(maps.where(known[:, None], 0)) / area).where(area > 0, 0).sum(0)

    def add(self, lead: int, forecasts: Sequence[Tensor], truth: Tensor, known: Tensor) -> None:
        """Forecasts are (B, members, C, H, W), and the other two are (B, C, H, W)."""
        parts, most = defaultdict(list), max(members.size(1) for members in forecasts)
        for members in forecasts:
            for event, c in zip(self.evalset.events, self.columns, strict=True):
                for name, maps in event_terms(members[:, :, c], truth[:, c], event).items():
                    parts[name].append(self.over_area(maps, known[:, c]))
            for c in self.shown if most > 1 else []:
                shares = self.over_area(rank_terms(members[:, :, c], truth[:, c]), known[:, c])
                parts["rank"].append(F.pad(shares, (0, 0, 0, most - members.size(1)), value=torch.nan))
        for name, means in parts.items():
            stacked = torch.stack(means).unflatten(0, (len(forecasts), -1))
            if name not in self.sums:
                self.sums[name] = stacked.new_zeros(len(self.evalset.leads), *stacked.shape)
            self.sums[name][lead] += stacked

    def dataset(self, starts: np.ndarray) -> xr.Dataset:
        """The means, given how many `starts` each lead, channel and region had."""
        sums, scores = {name: x.cpu().numpy() for name, x in self.sums.items()}, xr.Dataset()
        if "rank" in sums:
            shares = sums["rank"] / starts[:, None, self.shown, None]
            scores["rank_histogram"] = ("lead_hours", "model", "shown", "rank", "region"), shares
        if events := self.evalset.events:
            axes, count = ("lead_hours", "model", "event", "bin", "region"), starts[:, None, self.columns, None]
            scores["brier"] = xr.Variable(axes, sums["brier"] / count).squeeze("bin")
            scores["bin_share"] = axes, sums["in_bin"] / count
            scores["bin_probability"] = axes, sums["probability"] / sums["in_bin"]
            scores["bin_frequency"] = axes, sums["observed"] / sums["in_bin"]
            scores.coords["event"] = [event.text for event in events]
        return scores


class BiasAndSpectra:
    """Where forecasts err, and at which scales. Running sums by lead: for each forecast, and then for the truth."""

    def __init__(self, grid: Grid, leads: int, models: int, channels: int, device: torch.device) -> None:
        self.grid, self.area = grid, torch.tensor(grid.area(), device=device)
        self.maps = torch.zeros(leads, models + 2, channels, *grid.shape, device=device)  # the last are the counts
        self.spectra = self.area.new_zeros(leads, models + 1, channels, len(grid.lon) // 2 + 1)

    def add(self, lead: int, forecasts: list[Tensor], truth: Tensor, known: Tensor) -> None:
        """Forecasts are (B, members, C, H, W). The bias is their mean's, and the spectrum is the members' own."""
        self.maps[lead, -1] += known.sum(0)
        blank = torch.where(known.any(-1, keepdim=True), torch.nan, 0)  # a row with holes has no spectrum
        for i, maps in enumerate([*(members.mean(1) - truth for members in forecasts), truth]):
            self.maps[lead, i] += maps.where(known, 0).sum(0)
        for i, members in enumerate([*forecasts, truth[:, None]]):
            for maps in members.unbind(1):
                waves = torch.fft.rfft(maps.where(known, blank).double(), norm="forward")
                power = waves.real**2 + waves.imag**2
                power[..., 1 : (maps.size(-1) + 1) // 2] *= 2  # so that it sums to the mean square
                self.spectra[lead, i] += (power * self.area).mean(2).sum(0) / members.size(1)

    def dataset(self, starts: np.ndarray) -> xr.Dataset:
        """The means, given how many `starts` each lead and channel had."""
        maps = (self.maps[:, :-1] / self.maps[:, -1:]).cpu().numpy()
        spectra = self.spectra.cpu().numpy() / starts[:, None, :, None]
        variables = dict(
            bias_map=(("lead_hours", "model", "shown", *GRID_AXES), maps[:, :-1]),
            truth_map=(("lead_hours", "shown", *GRID_AXES), maps[:, -1]),
            spectrum=(("lead_hours", "model", "shown", "wavenumber"), spectra[:, :-1]),
            truth_spectrum=(("lead_hours", "shown", "wavenumber"), spectra[:, -1]),
        )
        coords = dict(latitude=self.grid.lat, longitude=self.grid.lon, wavenumber=np.arange(spectra.shape[-1]))
        return xr.Dataset(variables, coords)


@torch.no_grad()
def run_forecasts(
    candidates: Sequence[Candidate], evalset: EvalSet, climatology: Climatology | None, batch: int, device: torch.device
) -> xr.Dataset:
    """Score the candidates and the baselines, `batch` starts at a time."""
    store, leads, columns = evalset.store, evalset.leads, evalset.store.columns(evalset.channels)
    names = [*(candidate.name for candidate in candidates), *(BASELINES if climatology else ["persistence"])]
    scorer = Scorer(evalset, names, scoring := hardware.float64_device(device))
    groups = [evalset.starts[i : i + batch] for i in range(0, len(evalset.starts), batch)]
    batches = store.batches((needed for rows in groups for needed in evalset.rows_to_read(rows)), device)
    for rows in tqdm(groups, "score", unit="batch", disable=None):
        past, _ = next(batches)  # (B, T, C, H, W); then comes each lead's (B, C, H, W)
        rollouts = [candidate.forecast(evalset, past, store.times[rows]) for candidate in candidates]
        persistence, has_truth = past[:, -1:, columns], torch.tensor(evalset.has_truth(rows), device=device)
        for i, (truth, _) in enumerate(itertools.islice(batches, len(leads))):
            truth[~has_truth[:, i]] = torch.nan
            forecasts, climate = [x.to(scoring) for x in (*map(next, rollouts), persistence)], None
            if climatology:
                forecasts.append(climatology.at(evalset.valid_times(rows)[:, i]).to(scoring)[:, None, columns])
                climate = forecasts[-1][:, 0] if climatology.gives_anomalies else None
            scorer.add(i, forecasts, truth[:, columns].to(scoring), climate)
    return scorer.dataset()


def describe(scores: xr.Dataset, candidates: Sequence[Candidate], evalset: EvalSet) -> xr.Dataset:
    """Drop the channels that turned out to have no values, and add what was scored, and the caveats."""
    store, kept = evalset.store, (scores.area_scored > 0).any(["region", "lead_hours"])
    if blank := list(itertools.compress(evalset.channels, ~kept.values)):
        reasons = {channel: why for candidate in candidates for channel, why in candidate.left_out(store).items()}
        tables.report_left_out({c: reasons.get(c, "the forecasts and the truth never all have it") for c in blank})
        if not kept.any():
            raise UserError(f"these forecasts and {store.path} have no values in common")
        scores = scores.isel(channel=kept.values, shown=kept.sel(channel=scores.shown).values)
        evalset = replace(evalset, channels=[channel for channel in evalset.channels if channel not in blank])
    times = evalset.valid_times(evalset.starts)[evalset.has_truth(evalset.starts)]
    sizes, caveats = dict.fromkeys(scores.model.values, 1), dict.fromkeys(scores.model.values, "")
    for candidate in candidates:
        seen = ["trained on these dates"] if within(times, candidate.trained_on).any() else []
        sizes[candidate.name], caveats[candidate.name] = candidate.members, "; ".join(seen + candidate.caveats(evalset))
    scores = scores.assign(ensemble_size=("model", list(sizes.values())), caveat=("model", list(caveats.values())))
    scores.update({c.name: (GRID_AXES, x) for c, x in store.static_fields().items() if c.name == "land_sea_mask"})
    scores.attrs.update(grid=str(store.grid), store=store.path.resolve().name, test_period=str(evalset.test))
    box = " ".join(map(str, evalset.regions.get("box", ())))
    return scores.assign_attrs(starts=len(evalset.starts), members=max(sizes.values()), box=box)


# ---- Is a difference more than noise?

BLOCKS = 8  # so that each is weeks long, as spells of weather are
STUDENT_T = 2.365  # its 97.5% point, for BLOCKS - 1 degrees of freedom
FEWEST_STARTS = 240  # with fewer, a block is too short for the interval to hold
RESAMPLES = 1000


def differences(mse: xr.DataArray) -> dict[str, xr.DataArray]:
    """Each model's RMSE minus the first's, from their mean squared errors by start; and the ends of its 95% interval.

    It is a paired block bootstrap: all models get the same resampled starts. NaN is a start that was not scored.
    """
    mse = mse.drop_sel(model=list(BASELINES), errors="ignore")
    if mse.sizes["model"] < 2:
        return {}

    def difference(mean: xr.DataArray) -> xr.DataArray:
        rmse = mean.where(mean < np.inf) ** 0.5
        return rmse[dict(model=slice(1, None))] - rmse.isel(model=0, drop=True)

    result, scored = difference(mse.mean("start")), mse.isel(model=0, drop=True).notnull()
    if (starts := mse.sizes["start"]) < FEWEST_STARTS:
        return dict(difference=result)
    firsts = np.random.default_rng(0).integers(starts, size=(RESAMPLES, BLOCKS, 1))
    drawn = ((firsts + np.arange(starts // BLOCKS)) % starts).reshape(RESAMPLES, -1)  # blocks, which wrap round
    counts = np.stack([np.bincount(row, minlength=starts) for row in drawn])
    weights = xr.DataArray(counts / drawn.shape[1], dims=("resample", "start"))
    means = xr.dot(mse.fillna(0), weights, optimize=True) / xr.dot(scored, weights, optimize=True)
    margin = STUDENT_T * difference(means).std("resample", skipna=False).where(scored.sum("start") >= FEWEST_STARTS)
    return dict(difference=result, difference_low=result - margin, difference_high=result + margin)


SCHEDULE = "steps", "epochs", "lr", "warmup", "momentum", "weight_decay"  # the flags that go with a run's length


def experiment(model: Forecaster, apart_from: Sequence[str]) -> list:
    """All that defines how a model was trained, apart from some flags: its design, code, data and other flags."""
    record = model.record
    ignored = {*apart_from}
    if len(record.trained_on) == 2 and not record.source:  # `pretraining` describes its parent, whatever the path
        ignored |= {"init_from", "teacher"}
    flags = [{k: v for k, v in table.items() if k not in ignored} for table in (record.settings, record.pretraining)]
    return [model.design, record.code, record.fingerprint, record.trained_on, record.steps - record.step, flags]


def groups_of(names: Sequence[str], models: dict[str, Forecaster], apart_from: Sequence[str] = ()) -> list[str]:
    """Each name's group: the runs that differ only in their seed, and in these flags. A forecast file is alone."""
    whole = {name: experiment(model, ()) for name, model in models.items()}
    shared = {name: experiment(model, ["seed", *apart_from]) for name, model in models.items()}

    def belongs(name: str, group: list[str]) -> bool:
        if name not in models or shared[name] != shared.get(group[0]):
            return False
        return all(whole[name] != whole[x] for x in group)  # a repeat differs in something else, such as precision

    groups: list[list[str]] = []
    for name in names:
        if group := next((group for group in groups if belongs(name, group)), None):
            group.append(name)
        else:
            groups.append([name])
    label = {name: label for label, group in zip(runs.group_names(groups), groups, strict=True) for name in group}
    return [label[name] for name in names]


def compare_groups(scores: xr.Dataset, models: dict[str, Forecaster]) -> xr.Dataset:
    """The mean, lowest and highest RMSE of each group of seeds; and the same for the headline mean.

    That is the mean over the `shown` channels of a model's RMSE, as a share of the first group's mean.
    """
    names = [name for name in scores.model.values.tolist() if name not in BASELINES]
    if len(names) < 2:
        return xr.Dataset()
    seed_group = xr.DataArray(groups_of(names, models), dict(model=names), name="group")
    series = xr.DataArray(groups_of(names, models, SCHEDULE), dict(model=names))
    groups, statistics = list(dict.fromkeys(seed_group.values.tolist())), ["mean", "min", "max"]

    def over_seeds(values: xr.DataArray) -> xr.DataArray:
        parts = [getattr(values.groupby(seed_group), name)("model", skipna=False) for name in statistics]
        joined = xr.concat(parts, "statistic").sel(group=groups).transpose("group", ...)
        return joined.assign_coords(group=groups, statistic=statistics)

    rmse = scores.rmse.sel(model=names, channel=scores.shown).reset_coords(drop=True)
    group_rmse = over_seeds(rmse)
    headline = (rmse / group_rmse.isel(group=0, statistic=0, drop=True)).mean("shown", skipna=False)
    labels = xr.Dataset(dict(seed_group=seed_group, series=series)).reindex(model=scores.model, fill_value="")
    return labels.assign(group_rmse=group_rmse, group_headline=over_seeds(headline))


# ---- Skill against a reference


def reference_rmse(reference: Reference, channels: Sequence[Channel], hours: Sequence[int]) -> xr.DataArray:
    """The reference's RMSE for the headline channels (or, with none, for all), at those leads that it has."""
    held = [c for c in channels if any((c.name, c.level, lead) in reference.rmse for lead in hours)]
    held = [c for c in held if (c.name, c.level) in HEADLINE] or held
    hours = [lead for lead in hours if all((c.name, c.level, lead) in reference.rmse for c in held)]
    if not held or not hours:
        raise UserError(f"the reference {reference.name} has none of these variables at these leads")
    values = [[reference.rmse[c.name, c.level, lead] for lead in hours] for c in held]
    names = dict(zip(channels, labels(channels), strict=True))
    return xr.DataArray(values, dict(channel=[names[channel] for channel in held], lead_hours=hours))


def add_skill(scores: xr.Dataset, reference: Reference, rmse: xr.DataArray) -> None:
    """The Otter paper's skill score: the mean over variables of 1 - RMSE / the reference's `rmse`.

    It is left out where the two sides have other starts. Persistence's score tells that, or else the count of starts.
    """
    region = tables.reported_region(scores)
    rmse, own = xr.align(rmse, scores.sel(region=region, model="persistence", drop=True))
    same = (own.starts_scored >= 0.95 * scores.sizes["start"]).values
    for i, j in np.ndindex(same.shape):
        key = own.variable_name.values[i], np.nan_to_num(own.level.values[i]) or None, region, own.lead_hours.values[j]
        if theirs := reference.persistence.get(key):
            some_points = own.area_scored.values[i, j] < 0.9999  # such as a pole's, which the reference may have
            same[i, j] = abs(own.rmse.values[i, j] / theirs - 1) < (5e-3 if some_points else 1e-4)
    if leads := own.lead_hours.values[~same.all(0)].tolist():
        print(f"skill is left out at {listed(leads)} h, where the reference has other starts")
    scores["reference_rmse"] = rmse = rmse.where(same)
    scores["skill"] = (1 - scores.rmse.sel(region=region, drop=True) / rmse).mean("channel", skipna=False)
    scores.attrs.update(reference=reference.name, skill_region=region, skill_channels=" ".join(rmse.channel.values))


# ---- What a forecast costs


def blank_forecast(model: Forecaster) -> Tensor:
    """One pass from the mean state, to time or to count."""
    past = model.mean[: len(model.channels)].expand(1, model.history, -1, *model.grid.shape)
    return next(model.rollout(past, torch.zeros(1, dtype=torch.int64, device=model.device), 1))


def pass_flops(model: Forecaster) -> int:
    """The matrix products of one sample's forward pass, counted on tensors that have only shapes."""
    with torch.device("meta"):
        shell = Forecaster(model.design, model.grid, model.channels, model.statics).to("meta")
    shell.backbone.eval()  # no layer is dropped
    with FlopCounterMode(display=False) as counter:
        blank_forecast(shell)
    return counter.get_total_flops()


@torch.no_grad()
def pass_seconds(models: Sequence[Forecaster]) -> np.ndarray:
    """Each model's median time for one pass. After one to warm up, they take turns for about half a second."""

    def turn() -> list[float]:
        return [hardware.seconds(partial(blank_forecast, model), model.device) for model in models]

    turns = round(0.5 / max(sum(turn()), 0.025))
    return np.median([turn() for _ in range(max(1, turns))], 0)


def costs(models: dict[str, Forecaster]) -> xr.Dataset:
    """For models that are on their device, and not compiled, as for one forecast. An ensemble's is one member's."""
    passes = np.array([model.passes(TEN_DAYS) for model in models.values()])
    records = [model.record for model in models.values()]  # the training time of imported weights is not known
    columns = dict(
        parameters=[model.size() for model in models.values()],
        training_hours=[math.nan if x.source else (x.earlier_seconds + x.seconds) / 3600 for x in records],
        forecast_tflop=passes * [pass_flops(model) / 1e12 for model in models.values()],
        forecast_seconds=passes * pass_seconds(list(models.values())),
    )
    table = xr.Dataset({name: ("model", np.array(values, float)) for name, values in columns.items()})
    return table.assign_coords(model=np.array(list(models), str))


# ---- The function, and the command


def score(
    *forecasts: Source,
    data: str | Path | None = None,
    test: str | None = None,
    train: str | None = None,
    lead_hours: int | None = None,
    reference: str | Path | None = None,
    reference_model: str | None = None,
    region: str | Sequence[str | float] = (),
    allow_seen: bool = False,
    batch_size: int | None = None,
    members: int | None = None,
    seed: int = 0,
    device: Device = None,
    precision: Precision = None,
    compile: bool | None = None,
    event: str | Sequence[str] = (),
) -> xr.Dataset:
    """What scores.nc holds, for runs, forecast files and loaded models, which are not changed. `parse` has the rest."""
    device, box = hardware.pick_device(device), parse_region(region) if region else ()
    longest = None if lead_hours is None else lead_steps(lead_hours)
    candidates, models = open_candidates(forecasts, members, seed, device, precision)
    members = ensemble_size(models.values(), members)
    first = next(iter(models.values()), None)
    store = Store(data or (runs.store_of(first.record, first.path) if first else DEFAULT_STORE))
    covered = np.ones(store.grid.shape, bool)
    for candidate in candidates:
        covered &= candidate.match(store)
    period = choose_test_period(candidates, first, store, test, train)
    evalset = choose_evalset(candidates, store, period, longest, allow_seen)
    events = parse_events(event, evalset.channels, "score")
    evalset = replace(evalset, regions=regions_within(store.grid, covered, box), events=events)
    if not batch_size:  # models gain from a batch; large files lose, as a single frame stays in the processor's cache
        large_files = not models and len(evalset.channels) * math.prod(store.grid.shape) > 2**20
        batch_size = 1 if large_files else max(1, 4 // max([1, *(candidate.members for candidate in candidates)]))
    if reference:  # read it now, so that a fault in it shows before the long work
        from formats.scores import check_comparable, read_reference

        theirs = read_reference(Path(reference), reference_model, evalset.regions.get("box", ()))
        persistence = run_forecasts([], replace(evalset, leads=[1]), None, batch_size, device)
        check_comparable(theirs, store.grid, store.times[evalset.starts], persistence)
        their_rmse = reference_rmse(theirs, evalset.channels, [STEP * lead for lead in evalset.leads])

    check_members_fit([*models.values()], members, min(batch_size, len(evalset.starts)), LESS_MEMORY, scored=True)
    climatology = choose_climatology(evalset, Period.parse(train) if train else None)
    cost, batches = costs(models), math.ceil(len(evalset.starts) / batch_size)
    for name, model in models.items():
        print(f"{name} runs on {device}, in {model.precision_name}", flush=True)
        model.maybe_compile(compile, batches * model.passes(evalset.leads[-1]), batch_size * members)
    scores = describe(run_forecasts(candidates, evalset, climatology, batch_size, device), candidates, evalset)
    scores.update(cost.reindex(model=scores.model))
    scores.update(compare_groups(scores, models))
    scores.attrs |= climatology.attrs if climatology else dict(climatology="none")
    if reference:
        add_skill(scores, theirs, their_rmse)
    return scores


def parse(argv: Sequence[str] | None) -> cli.Flags:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("forecasts", nargs="*", metavar="RUN_OR_FORECAST", help="runs, model.pt or forecast files (the newest run)")
    add("--data", metavar="STORE", help="the store (the one that the first model was trained on)")
    add("--test", metavar="P", help="the period of the starts, or `val` (the first model's test period)")
    add("--train", metavar="P", help="the climatology's period (1990:2019, or what precedes --test)")
    add("--lead-hours", type=int, metavar="H", help="the longest lead (240, or less to keep half the starts)")
    add("--reference", type=Path, metavar="FILE", help="WeatherBench 2 results, a CSV of RMSEs, or a run's scores")
    add("--reference-model", metavar="NAME", help="which model in FILE (HRES on its own analysis, or the only run)")
    metrics = "the score to print (rmse, and those of ensembles and events); the files hold all"
    add("--metric", choices=[*METRICS, "brier"], help=metrics)
    add("--region", nargs="+", default=(), metavar="X", help="S N W E; also score this box, and print its scores")
    add("--allow-seen", action="store_true", help="score dates that a model was trained on")
    add("--batch-size", type=cli.COUNT, help="starts to roll out at once (4; 1 for an ensemble, or for large files)")
    cli.inference_flags(parser)
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="for scores.nc and scores.csv (RUN/scores for one run of yours, else scores)",
    )
    return vars(parser.parse_args(argv))


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse(argv)
    paths, metric, out = (flags.pop(name) for name in ("forecasts", "metric", "out"))
    paths = [Path(path) for path in paths or [runs.newest_run()] if path not in BASELINES]
    paths = list({path.resolve(): path for path in paths}.values())
    if not out:
        run = paths[0] if len(paths) == 1 and runs.is_checkpoint(paths[0]) else Path()
        out = (run if run.is_dir() else run.parent) / "scores"
        out = out if is_writable(out) else Path("scores")  # such as a colleague's run
    check_writable(out)
    replaced, reference = {(out / name).resolve() for name in RESULTS}, flags["reference"]
    if reference and (reference / "scores.nc" if reference.is_dir() else reference).resolve() in replaced:
        raise UserError(f"the new scores would take the place of the reference in {out}; choose another --out")
    hardware.reuse_freed_memory()
    scores = score(*paths, **flags)
    try:
        save_scores(scores, out)
    finally:  # even if the disk is full
        tables.report(scores, metric, FEWEST_STARTS)
    print(f"\nwrote scores.nc and scores.csv to {out}")


if __name__ == "__main__":
    cli.command(main, LESS_MEMORY)

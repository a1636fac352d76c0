"""Train a forecaster: pretraining, fine-tuning and resuming, all in one loop.

    python train.py                                    the paper's Base run; with no data, the demo
    python train.py --init-from RUN --rollout 4:12     rollout fine-tuning
    python train.py --resume --out RUN                 continue a run that was stopped
    The defaults shown are Otter Base's. --recipe, --arch, --init-from and the demo change some: see train.py's tables.

A sample is a model's input frames and the frames that follow them. A step's samples, rate, rollout length and random
numbers follow from the seed and the step's number alone, so resuming needs only the weights and the optimisers' state.
The model that a run starts from is its parent. The parent, its own parent and so on are the run's ancestors.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from data import DEFAULT_STORE, Store
from model import BACKBONES, YEAR, Design, Forecaster, Mix, load, roll_members, save
from muon import Muon
from support import cli, hardware, processes, runs
from support.cli import CHANCE, COUNT, REAL, SHARE, WHOLE, Flags, as_typed, flag_group, number
from support.errors import UserError
from support.grids import Grid, parse_region, weights_in
from support.log import Log
from support.periods import (
    STEP,
    Period,
    Periods,
    day_names,
    day_of_year,
    days_apart,
    longest_clear,
    span,
    spread,
    within,
)
from support.processes import RANK, WORLD
from support.record import Record, read_checkpoint
from support.variables import VARIABLES, Channel, is_named, marked, natural_bounds

# ---- The flags. A flag's type is its annotation; `type=` only narrows its range.

run, one_step, schedule, tuning, network = map(flag_group, ("run", "one step", "schedule", "fine-tuning", "model"))


@dataclass(frozen=True, kw_only=True)
class Settings:
    data: str | None = run(None, f"the store (default: the parent's, or {DEFAULT_STORE}, or the demo)", metavar="STORE")
    train: str | None = run(None, "training period, such as 1979:2019 or 2025-12-01:2026-01-24", metavar="P")
    val: str | None = run(None, "validation period", metavar="P")
    out: str = run("", "the run's folder (default: a new one in runs/)", metavar="RUN")
    resume: bool = run(False, "continue the run in --out, or start it if there is none")
    save_every: int | None = run(None, "steps between saves, besides one every 25 minutes", type=COUNT)
    val_every: int | None = run(None, "steps between validations (default: a fifth of the run, up to 1000)", type=COUNT)
    seed: int = run(0, "seeds the weights, the order of samples and dropout", type=number(int, 0, 2**63 - 1))
    any_season: bool = run(False, "let a student, or a model that gains --frames, learn from only some seasons")

    device: str | None = one_step(None, "cpu, cuda, cuda:N or mps (default: cuda if there is one)", metavar="D")
    precision: str | None = one_step(None, "of the backbone (default: the fastest floats)", choices=hardware.PRECISIONS)
    compile: bool | None = one_step(None, "use torch.compile (default: on a GPU or in int8, if that saves time)")
    low_memory: bool = one_step(False, "recompute activations, and by default split a step into single samples")
    batch_size: int = one_step(4, "samples in one micro-batch", type=COUNT)
    accum: int = one_step(4, "micro-batches in one optimiser step", type=COUNT)
    optimizer: str = one_step("muon", "muon-all takes the convolutions too", choices=("muon", "muon-all", "adamw"))
    dropout: float = one_step(Design.dropout, "on the feed-forward hidden values and attention's output", type=CHANCE)
    drop_path: float = one_step(Design.drop_path, "chance of skipping a layer; in FuXi, the last one", type=CHANCE)

    epochs: int = schedule(20, "length of the run", type=COUNT)
    steps: int | None = schedule(None, "length in optimiser steps, instead of --epochs", type=COUNT)
    lr: float = schedule(2e-4, "peak learning rate", type=REAL)
    warmup: int | None = schedule(None, "warm-up steps (default: a tenth of the run, up to 500)", type=WHOLE)
    final_lr: float = schedule(0.01, "the last learning rate, as a share of --lr", type=SHARE)
    cooldown: float = schedule(0.0, "hold the rate, then lower it over this share of the run; 0 is cosine", type=SHARE)
    momentum: float = schedule(0.95, "Muon's", type=CHANCE)
    weight_decay: float = schedule(0.1, "decoupled, on every weight", type=REAL)
    clip: float = schedule(10.0, "largest gradient norm", type=number(float, 1e-6))
    loss: str = schedule("rmse", "rmse, l1, mse, or a name that you add to LOSSES", metavar="NAME")
    loss_units: str = schedule("std", "a channel's standard deviation, or its 6-hour change", choices=("std", "change"))
    loss_weights: tuple[str, ...] = schedule((), "a variable's total weight, such as msl=1", type=cli.loss_weight)

    init_from: str | None = tuning(None, "fine-tune this model, with its store and architecture", metavar="CHECKPOINT")
    rollout: tuple[int, int] = tuning((1, 1), "train on rollouts that grow from MIN to MAX steps", **cli.ROLLOUT)
    region: tuple[str, ...] = tuning((), "S N W E; give this box half of the loss's weight", metavar="X")
    ensemble: int = tuning(1, "train this many members, 2 or more, on the fair CRPS", type=number(int, 2))

    recipe: str = network("paper", "tuned learns faster, and needs only --dim and a length", choices=("paper", "tuned"))
    arch: str = network(Design.arch, "the backbone, which has defaults of its own", choices=BACKBONES)
    dim: int = network(Design.dim, "width of a token", type=COUNT)
    depths: tuple[int, ...] = network(Design.depths, "blocks in each stage; 1 4 1 means 1 4 1 4 1", type=WHOLE)
    heads: int = network(Design.heads, "attention heads", type=COUNT)
    window: int = network(Design.window, "side of a window, in tokens; 0 picks it from the grid", type=WHOLE)
    patch: int = network(Design.patch, "side of a token, in grid points", type=COUNT)
    ffn: str = network(Design.ffn, "the feed-forward network", choices=("swiglu", "gelu"))
    position: str = network(Design.position, "absolute position features", choices=("fourier", "harmonics"))
    rope: bool = network(Design.rope, "rotary positions within windows")
    mask_poles: bool = network(Design.mask_poles, "stop shifted windows from joining the two poles")
    clock: str = network(Design.clock, "the time features", choices=("fourier", "solar", "none"))
    scaled_head: bool = network(Design.scaled_head, "start the head at zero, in units of the 6-hour change")
    tendencies: bool = network(Design.tendencies, "give the older frames as 6-hour changes")
    qk_norm: bool = network(Design.qk_norm, "normalise Otter's queries and keys")
    mix: bool = network(Design.mix, "a 3 x 3 depthwise convolution before each feed-forward network")
    overlap: bool = network(Design.overlap, "let the head's patches overlap")
    bypass: bool = network(Design.bypass, "a linear map from each grid point's inputs to its outputs")
    frames: int = network(Design.frames, "6-hourly frames from one forward pass", type=cli.FRAMES, metavar="K")

    noise: int = Design.noise  # these are not flags, and are set by tables of defaults
    wrap: bool = Design.wrap
    rollout_share: float = 1.0  # the last share of the run, which is on rollouts
    ensemble_steps: int = 0  # unless this is 0, only so many last steps have members, noise and the CRPS
    real_steps: int = 0  # so many last steps, the calibration, take no generated frames
    real_lr: float = 0.0  # the learning rate that the calibration begins with

    @classmethod
    def resolve(cls, defaults: Flags, typed: Flags) -> Self:
        """The flags that were typed; otherwise this kind of run's `defaults`; otherwise those declared above."""
        flags = defaults | typed
        flags |= {name: tuple(value) for name, value in flags.items() if isinstance(value, list)}
        if "epochs" in typed:
            flags["steps"] = typed.get("steps")
        settings = cls(**flags)
        if settings.loss not in LOSSES:
            raise UserError(f"there is no --loss {settings.loss}; choose from {', '.join(LOSSES)}")
        single_samples = typed.get("low_memory") or (settings.ensemble > 1 and settings.dim > NARROW)
        if single_samples and not typed.keys() & {"batch_size", "accum"}:
            settings = replace(settings, batch_size=1, accum=settings.samples_per_step)
        return replace(settings, depths=BACKBONES[settings.arch].stages(settings.depths))

    def design(self, parent: Design | None = None) -> Design:
        """What the model flags say. The design's other fields stay as a parent has them."""
        base = parent or Design()
        return replace(base, **{name: value for name, value in vars(self).items() if name in vars(base)})

    def recorded(self) -> Flags:
        """The settings that define a run, and go into its checkpoints."""
        return {name: value for name, value in vars(self).items() if name not in FREE_ON_RESUME}

    @property
    def longest(self) -> int:
        """Target frames in the longest sample."""
        return max(self.frames, self.rollout[1])

    @property
    def targets(self) -> int:
        """Target frames per sample, not counting a final rollout stage."""
        return self.longest if self.rollout_share == 1 else self.frames

    @property
    def real_horizon(self) -> int:
        """Target frames in the calibration. In two forward passes, a model also learns to damp its own noise."""
        return min(self.longest, 2 * self.frames)

    def first_rollout(self, steps: int) -> int:
        return int(self.first_real(steps) * (1 - self.rollout_share))

    def first_ensemble(self, steps: int) -> int:
        return steps - (self.ensemble_steps or steps)

    def first_real(self, steps: int) -> int:
        """Where the calibration begins, or else the run's end. The schedule and the rollouts end here."""
        return steps - self.real_steps

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accum

    @property
    def micro_batches(self) -> int:
        """How many each process runs in one step. Together the processes have all of the step's samples."""
        if self.samples_per_step % WORLD:
            raise UserError(f"{WORLD} processes cannot share --batch-size x --accum = {self.samples_per_step} samples")
        share = self.samples_per_step // WORLD
        return share // math.gcd(share, self.batch_size)


FREE_ON_RESUME = (
    "out", "resume", "data", "device", "precision", "compile", "low_memory", "save_every", "val_every", "any_season",
)  # fmt: skip
SAVE_SECONDS = 25 * 60
LESS_MEMORY = "try a smaller --batch-size with a larger --accum, or --low-memory, or a smaller model"


# ---- The defaults of each kind of run. In `a | b`, b wins.

TUNED = dict(
    clock="solar", scaled_head=True, tendencies=True, mix=True, overlap=True, bypass=True, frames=3, dropout=0.0,
    drop_path=0.0, loss_units="change", optimizer="muon-all", cooldown=0.4,
)  # fmt: skip
ENSEMBLE = dict(noise=32, loss="crps", dropout=0.0, drop_path=0.0)  # the noise alone must make the spread
DEMO: Flags = dict(recipe="tuned", dim=48, steps=500)
NARROW = 512  # up to this width, a model of the demo or the tuned recipe has 4 samples a step
INHERITED = (
    "recipe", "optimizer", "momentum", "weight_decay", "clip", "loss", "loss_units", "batch_size", "accum", "cooldown",
    "final_lr",
)  # fmt: skip


def pretraining_defaults(typed: Flags, demo: bool = False, steps: int = 1) -> Flags:
    """For a new model that trains for so many steps. With a store and no flags there are none: that is Otter Base."""
    backbone = BACKBONES[typed.get("arch", Settings.arch)]
    if unused := [as_typed(flag, typed[flag]) for flag in backbone.ignores if flag in typed]:
        raise UserError(f"{unused[0]} does not apply to --arch {typed['arch']}")
    defaults, own_demo = backbone.defaults | (DEMO if demo else {}), backbone.demo if demo else {}
    dim, recipe = ((vars(Settings()) | defaults | own_demo | typed)[flag] for flag in ("dim", "recipe"))
    if recipe == "tuned" or demo:
        most = min(dim // 16, defaults.get("heads", Settings.heads))  # each is 16 wide or more, up to the paper's count
        defaults["heads"] = max((n for n in range(1, most + 1) if dim % (4 * n) == 0), default=1)
        defaults["accum"] = 1 if dim <= NARROW else Settings.accum
        flags = vars(Settings()) | defaults | own_demo | typed
        defaults["lr"] = tuned_rate(dim, flags["batch_size"] * flags["accum"], steps)
    if recipe == "tuned":
        defaults |= {flag: value for flag, value in TUNED.items() if flag not in backbone.ignores}
        defaults["momentum"] = min(Settings.momentum, round(1 - 0.15 * shortness(steps), 2))
    return defaults | own_demo | (ENSEMBLE if "ensemble" in typed else {})


def shortness(steps: int) -> float:
    """1 for a short run, which wants large steps that look back on few gradients. For a long run it nears 0."""
    return math.sqrt(500 / max(steps, 500))


def tuned_rate(dim: int, samples_per_step: int, steps: int) -> float:
    """Muon's step grows as the root of the width, which this learning rate undoes. For Base, it is 2.2e-4."""
    rate = 8e-3 * math.sqrt(64 / dim) * math.sqrt(samples_per_step / 4) * shortness(steps)
    return float(f"{rate:.2g}")


def fine_tuning_defaults(parent: Forecaster, store: Store, typed: Flags) -> Flags:
    """For --init-from. `rate` is the peak learning rate of pretraining."""
    rate = parent.record.pretraining["lr"]
    defaults = inherited_flags(parent, store) | dict(epochs=1, lr=rate / 10)
    if (members := typed.get("ensemble", parent.record.settings["ensemble"])) > 1:
        defaults |= dict(ensemble=members, loss="crps", lr=rate / 5)
        if not parent.design.dropout_ensemble:
            defaults |= ENSEMBLE
    if typed.get("frames", 1) > parent.design.frames:  # the model has much to learn, as a student has
        period = parent.record.trained_on[0]  # a length in epochs keeps it from learning a short store by heart
        epochs = max(1, round(0.6 * pretraining_samples(parent) * STEP / (period.last - period.first)))
        defaults |= dict(epochs=epochs, lr=0.6 * rate, cooldown=1.0, weight_decay=0.01)
        defaults |= dict(rollout=final_rollout(parent, typed["frames"]), rollout_share=0.1)
    elif typed.get("rollout", Settings.rollout)[1] > 1:  # the paper's, which starts from pretraining's last rate
        defaults |= dict(batch_size=1, accum=1, lr=rate / 100, warmup=0, final_lr=0.0)
        if parent.record.synthetic:  # the demo
            defaults |= dict(steps=80, val_every=1000)
    return defaults


def inherited_flags(parent: Forecaster, store: Store) -> Flags:
    """A parent's architecture, how it was pretrained, and its loss weights for the variables in this store."""
    design = {flag: value for flag, value in vars(parent.design).items() if hasattr(Settings, flag)}
    pretraining = {flag: parent.record.pretraining.get(flag, getattr(Settings, flag)) for flag in INHERITED}
    weights = parent.record.settings["loss_weights"]  # each is NAME=W
    weights = [x for x in weights if any(is_named(channel.name, x.partition("=")[0]) for channel in store.channels)]
    return design | pretraining | dict(loss_weights=weights)


def pretraining_samples(model: Forecaster) -> float:
    """How many samples its first ancestor trained on. Imports and early checkpoints give only epochs and dates."""
    flags, period = model.record.pretraining, model.record.trained_on[0]
    if flags["steps"]:
        return flags["steps"] * flags["batch_size"] * flags["accum"]
    return flags["epochs"] * (period.last - period.first) / STEP


def final_rollout(parent: Forecaster, frames: int) -> tuple[int, int]:
    """The rollouts that the parent trained on, or two forward passes if that is longer."""
    shortest, longest = parent.record.settings["rollout"]
    if parent.record.source and not parent.record.steps:  # imported weights are taken to have had the paper's
        shortest, longest = 4, 12
    return (shortest, longest) if longest >= 2 * frames else (2 * frames, 2 * frames)


# ---- The periods


def default_periods(
    times: np.ndarray, train: Period | None = None, val: Period | None = None, validate: bool = True
) -> Periods:
    """The three periods of a store with these times. Those not given follow WeatherBench where they can.

    With `train` alone, validation takes half of what follows it, unless `validate` is off.
    """
    past, year_2020, year_2021 = (Period.parse(text).part(times) for text in ("1979:2019", "2020", "2021"))
    if not train:
        if not val and past and year_2020 and year_2021:
            return Periods(past, val=year_2021, test=year_2020)
        if not val:  # 80%, 10% and 10%
            first, second, third = np.split(times, [max(1, len(times) * 8 // 10), max(1, len(times) * 9 // 10)])
            return Periods(Period.spanning(first), span(second), span(third))
        usual = past if past and year_2020 else Period.spanning(times)
        train = usual.part(times[times < val.first])
        if not train:
            raise UserError(f"nothing comes before --val {val} to train on; give --train")
    if train.overlaps(val):
        raise UserError(f"the training period {train} overlaps the validation period {val}")

    later = times[times > max(period.last for period in (train, val) if period)]
    if year_2020 and not year_2020.overlaps(train) and not year_2020.overlaps(val):
        spare = year_2021 if year_2021 and not year_2021.overlaps(train) else span(later[later < year_2020.first])
        return Periods(train, val or spare, year_2020)
    if validate and not val:
        return Periods(train, span(later[: len(later) // 2]), span(later[len(later) // 2 :]))
    return Periods(train, val, span(later))


def inherited_training_period(parent: Forecaster, times: np.ndarray, rollouts: bool) -> Period | None:
    """What the store has of the parent's training period. As in the paper, rollouts take only the recent years."""
    record, period = parent.record, parent.record.periods.train
    recent = Period.parse("2009:2019" if parent.design.patch == 1 else "2007:2019")
    if not record.settings["train"] and 0 <= period.first - recent.first < 365 * 24:  # undo the parent's own cut
        longer = [old for old in record.trained_on if old.first < period.first and old.last == period.last]
        period = longer[-1] if longer else period
    train = period.part(times)
    if train and rollouts and train.first < recent.first and train.last > recent.last - 24:
        return Period(recent.first, train.last).part(times) or train
    return train


def inherited_periods(record: Record, times: np.ndarray, train: Period | None, val: Period | None) -> Periods:
    """The periods of a run whose parent has this record. Without `train`, the store lacks the parent's training dates.

    By default a run neither trains on an ancestor's test dates, nor validates or tests on its training dates.
    """
    used = [*record.trained_on, *record.test_periods]

    def clear_of(barred: Sequence[Period], period: Period | None) -> Period | None:
        return period and span(longest_clear(times[period.holds(times)], barred))

    if not train:
        allowed, unused = longest_clear(times, record.test_periods), longest_clear(times, used)
        if not len(allowed):
            raise UserError("the store holds only the parent's test period; to train on it, give --train")
        periods = default_periods(allowed, None, val)
        if not val and any(old.overlaps(periods.val) or old.overlaps(periods.test) for old in record.trained_on):
            if 2 * len(unused) >= len(allowed):
                periods = default_periods(unused)
            else:  # too few new dates to split
                train = span(allowed)
    if train:
        parents_val = clear_of(used, record.periods.val)
        wanted_val = val or (None if train.overlaps(parents_val) else parents_val)
        periods = default_periods(times[~within(times, used)], train, wanted_val)
    train, val = periods.train, val or clear_of(used, periods.val)
    if seen := [period for period in record.trained_on if period.overlaps(val)]:
        print(f"this model has already trained on {seen[0]}, so its loss on this --val will look too good")
    for period in [*reversed(record.test_periods), periods.test]:  # the parent's, if it can be
        test = clear_of(record.trained_on, period)
        if test and not test.overlaps(train) and not test.overlaps(val):
            return Periods(train, val, test)
    return Periods(train, val, None)


def choose_periods(
    store: Store, settings: Settings, parent: Forecaster | None = None, relearns: bool = False
) -> Periods:
    train, val = (store.period(text) if text else None for text in (settings.train, settings.val))
    if parent:
        train = train or inherited_training_period(parent, store.times, rollouts=settings.targets > settings.frames)
        periods = inherited_periods(parent.record, store.times, train, val)
        may_grow = relearns and not settings.train and not settings.any_season
        if may_grow and (longer := reach_last_season(parent, store, periods.train, val)):
            periods = inherited_periods(parent.record, store.times, longer, val)
    else:
        periods = default_periods(store.times, train, val)
    history = BACKBONES[settings.arch].history
    if not val and periods.val and not len(store.find_samples(periods.val, history, settings.targets, inside=False)):
        return periods._replace(val=None)  # the default one is too short for a sample
    return periods


# ---- The seasons. A student, or a model that gains frames, relearns much, and loses a season that it does not see.

SEASON_REACH = 50  # days from a day of training, within which a model knows the season. So four spells cover a year
ONE_SEASON = 155  # days, for a long winter


def known_days(record: Record) -> np.ndarray:
    """The days of the year that a model learnt from. An import, or a model from before 0.4.0, has only its periods."""
    if record.days:
        return np.array(record.days)
    times = np.concatenate([np.arange(period.first, period.last + 1, STEP) for period in record.trained_on])
    return np.unique(day_of_year(times))


def out_of_reach(days: np.ndarray, known: np.ndarray) -> np.ndarray:
    return days[days_apart(days, known).min(1, initial=366) > SEASON_REACH]


def out_of_season(record: Record, times: np.ndarray) -> str:
    """A sentence about a model, if some of these times are in a season that it did not learn; or else nothing."""
    known = known_days(record)
    if not len(days := out_of_reach(day_of_year(times), known)):
        return ""
    return f"learnt only from days in {day_names(known, '{:%B}')}, and may be far worse in {day_names(days, '{:%B}')}"


def days_in(store: Store, period: Period) -> np.ndarray:
    return np.unique(day_of_year(store.times[store.rows(period)]))


def missing_seasons(parent: Forecaster, store: Store, train: Period) -> np.ndarray:
    """The parent's days of the year that this training period does not reach."""
    record, days = parent.record, known_days(parent.record)
    missing = out_of_reach(days, days_in(store, train))
    if not len(missing) or (len(days) <= ONE_SEASON and 2 * len(missing) <= len(days)):
        return missing[:0]  # any part of one winter serves for the rest
    same_frames = record.trained_on == [train] and record.fingerprint and store.holds(train, record.fingerprint)
    return missing[:0] if same_frames else missing


def reach_last_season(parent: Forecaster, store: Store, train: Period, val: Period | None) -> Period | None:
    """A longer training period, if the usual one leaves a season of the store to validation and testing alone."""
    if len(missing_seasons(parent, store, train)):
        for last in store.times[len(store.times) * 9 // 10], store.times[-1]:
            longer = Period(train.first, int(last))
            barred = any(longer.overlaps(period) for period in [val, *parent.record.test_periods])
            if not barred and not len(missing_seasons(parent, store, longer)):
                return longer
    return None


def loses_seasons(parent: Forecaster, store: Store, train: Period, allowed: bool) -> bool:
    """Whether a child that relearns would lose a season. Unless that is `allowed`, it is refused."""
    own, missing = days_in(store, train), missing_seasons(parent, store, train)
    if len(missing) and not allowed:
        missing = np.sort((missing - own[0]) % 366)  # counted from a day that is there, so that New Year splits no gap
        gaps = np.split(missing, np.flatnonzero(np.diff(missing) > SEASON_REACH) + 1)
        spells = [part for gap in gaps for part in np.array_split(gap, np.ptp(gap) // (2 * SEASON_REACH) + 1)]
        raise UserError(
            f"the training period {train} lacks seasons that the first model knows, and the new one would lose them.\n"
            f"Add three or four days around each of {day_names((int(x.mean()) + own[0]) % 366 for x in spells)}; "
            f"or give --any-season, for a model of {day_names(own, '{:%B}')} alone"
        )
    return len(missing) > 0


# ---- A new model

WHOLES = {"": 1.0, "1": 1.0, "~": 1.0, "fraction": 1.0, "%": 100.0, "percent": 100.0}  # by the units of a share


def count_steps(store: Store, settings: Settings, train: Period) -> int:
    samples = store.samples(train, BACKBONES[settings.arch].history, settings.targets)
    return settings.steps or math.ceil(settings.epochs * len(samples) / settings.samples_per_step)


def build(
    design: Design, store: Store, settings: Settings, parent: Forecaster | None = None, relearns: bool = False
) -> Forecaster:
    """A model with random weights, the statistics of its training period, and a record of the run to come."""
    if settings.ensemble > 1 and not settings.ensemble_steps and settings.loss not in ("crps", "spectral_crps", "l1"):
        raise UserError(f"--loss {settings.loss} gives an ensemble's members no reason to differ; leave it out")
    periods = choose_periods(store, settings, parent, relearns)
    steps = count_steps(store, settings, periods.train)
    design = fit_design_to_data(design, store, periods.train, parent)
    check_memory(design, store, settings)

    torch.manual_seed(settings.seed)
    static = static_fields(store, parent)
    model = Forecaster(design, store.grid, store.channels, list(static))
    model.static.copy_(torch.from_numpy(np.array([*static.values()], np.float32)).view_as(model.static))
    if model.holes is not None:
        model.holes.copy_(torch.from_numpy(store.holes))
    inherited = inherited_channels(parent, model) if parent and parent.design.frames >= design.frames else []
    if len(inherited) < len(model.channels + model.statics):
        set_statistics(model, store, periods.train)

    days = days_in(store, periods.train)
    model.record = record = Record(
        store=str(store.path.resolve()),
        fingerprint=store.fingerprint(store.rows(periods.train)),
        synthetic=store.synthetic,
        periods=periods,
        trained_on=[periods.train],
        settings=settings.recorded(),
        pretraining=settings.recorded() | dict(steps=steps),
        steps=steps,
        days=days.tolist(),
        map_ranges=map_ranges(store, periods.train, parent),
        code=runs.code_digest(),
    )
    if parent:
        old = parent.record
        record.trained_on, record.held_out = [*old.trained_on, periods.train], old.test_periods
        record.pretraining, record.earlier_seconds = old.pretraining, old.earlier_seconds + old.seconds
        record.student, record.source, record.code = old.student, old.source, old.code + record.code
        if relearns and loses_seasons(parent, store, periods.train, settings.any_season):
            record.lost_seasons = True
        else:
            record.days, record.lost_seasons = np.union1d(known_days(old), days).tolist(), old.lost_seasons
    Loss(model, settings.loss, settings.loss_weights, settings.region)  # these two refuse a wrong flag before any work
    validation_rows(model, store, settings)
    return model


@torch.no_grad()
def set_statistics(model: Forecaster, store: Store, train: Period) -> None:
    """Each channel has one mean, one standard deviation, and one typical change for each frame of a pass."""
    mean, std = store.statistics(train, model.static.numpy())
    model.mean[:, 0, 0], model.std[:, 0, 0] = torch.from_numpy(mean), torch.from_numpy(std)
    change = torch.from_numpy(store.typical_change(train, model.design.frames))[..., None, None]  # (K, C, 1, 1)
    # A total that is not an input is forecast from its mean, so its unit is its standard deviation at every lead.
    model.change.copy_(change.where(model.is_input & (change > 0), model.scale).flatten(0, 1))
    for i in np.flatnonzero(~store.moments(train)[1].any(0)).tolist():
        if not model.varies[i]:  # this input is always 0, so its weights would stay random
            model.backbone.embed.weight[:, i : model.history * len(mean) : len(mean)] = 0


def map_ranges(store: Store, train: Period, parent: Forecaster | None) -> dict[str, list[float]]:
    """Each channel's lowest and highest mean of a map, then the same for its variance, in this run or an ancestor's.

    With these, forecast.py tells an unusual analysis from a wrong one.
    """
    ranges, earlier = {}, parent.record.map_ranges if parent else {}
    for channel, means, variances in zip(store.channels, *(x.T for x in store.moments(train)), strict=True):
        old = earlier.get(str(channel), [])
        means, variances = np.append(means, old[:2]), np.append(variances, old[2:])
        ranges[str(channel)] = np.array([means.min(), means.max(), variances.min(), variances.max()]).tolist()
    return ranges


def fit_design_to_data(design: Design, store: Store, train: Period, parent: Forecaster | None) -> Design:
    """Set which time features and channels are constant, which variables are not inputs, the holes and the bounds."""
    backbone = BACKBONES[design.arch]
    hours = 1.05 * STEP * len(store.rows(train))  # a year with a few gaps counts as a year
    if parent:  # fine-tuning on more data turns slow time features on, and never off
        design = replace(design, longest_wave=max(design.longest_wave, hours if hours < YEAR else math.inf))
    elif hours < YEAR:
        samples = store.samples(train, backbone.history, 1)
        design = replace(design, longest_wave=hours, held_at=int(store.times[samples[len(samples) // 2]]))
    parents_inputs = parent.inputs if parent else []
    totals = [c.name for c in store.channels if c.name in store.totals and c not in parents_inputs]
    if backbone.sees_totals or len(totals) == len(store.channels):
        totals = []
    varied = [c for c in parent.channels if str(c) not in parent.design.unchanging] if parent else []
    unchanging = tuple(str(channel) for channel in store.unchanging(train) if channel not in varied)
    design = replace(design, output_only=tuple(totals), unchanging=unchanging, masked=store.holes is not None)
    return replace(design, bounds=tuple(learnt_bounds(store, train)))


def learnt_bounds(store: Store, train: Period) -> Iterator[tuple[str, float, float]]:
    """For the variables that are not in our table, such as cloud water and sea ice, the bounds that training keeps to.

    One that comes near 0 and is never negative stays so. If it also has the units of a share and is never above the
    whole, it stays below that. Packing may have moved a value over a bound, by a thousandth of the range.
    """
    (lows, highs), names = store.extremes(train), np.array([channel.name for channel in store.channels])
    for name, channel in {c.name: c for c in store.channels if c.name not in VARIABLES}.items():
        low, high = lows[names == name].min(), highs[names == name].max()
        whole = WHOLES.get(channel.units.strip().lower(), math.inf)
        if -1e-3 * high <= low <= high / 2:
            yield name, 0.0, min(whole if high <= 1.001 * whole else math.inf, natural_bounds(channel)[1])


def static_fields(store: Store, parent: Forecaster | None) -> dict[Channel, np.ndarray]:
    """The store's static fields, and those that only the parent has."""
    own = store.static_fields()
    if not parent:
        return own
    if (missing := [c.name for c in parent.statics if c not in own]) and not parent.grid.matches(store.grid):
        raise UserError(f"the parent needs {', '.join(missing)} on the {store.grid} grid; make a store with them")
    return dict(zip(parent.statics, parent.static.cpu().numpy(), strict=True)) | own


def check_memory(design: Design, store: Store, settings: Settings) -> None:
    """Refuse a run that cannot fit. The estimate gives the 39 GiB that Base took on a card; some runs need more."""
    device = hardware.pick_device(settings.device)
    with torch.device("meta"):
        model = Forecaster(design, store.grid, store.channels, store.statics)
    state = model.size() * (16 if settings.optimizer == "adamw" else 12)  # weights, gradients and moments
    tokens = max(model.tokens, default=0) if settings.low_memory else sum(model.tokens)
    tokens *= settings.samples_per_step // WORLD // settings.micro_batches * settings.ensemble
    activations = 22 * tokens * design.dim * hardware.pick_precision(settings.precision, device, design.dim).itemsize
    hardware.check_fits(state + activations, device, f"{model.size():,} parameters at this batch size", LESS_MEMORY)


def inherited_channels(parent: Forecaster, model: Forecaster) -> list[Channel]:
    """Those that both have. One that never changed for the parent, and now does, counts as new."""
    woken = {*parent.design.unchanging} - {*model.design.unchanging}
    return [c for c in model.channels + model.statics if c in parent.channels + parent.statics and str(c) not in woken]


@torch.no_grad()
def copy_weights(parent: Forecaster, model: Forecaster, blocks: Sequence[int] = ()) -> None:
    """Give `model` its parent's weights and statistics, matching the two models' channels by name.

    A channel that the parent lacks keeps its own statistics and starts with zero weights: it changes no other
    forecast, and its own is persistence. A frame that the parent lacks starts with the head of the parent's last.
    `blocks` are those of the parent that a shallower model takes, counted from 1.
    """
    old, new = parent.channels + parent.statics, model.channels + model.statics
    if clash := [str(a) for a in new for b in old if (a.name, a.level) == (b.name, b.level) and a.units != b.units]:
        raise UserError(f"{', '.join(clash)} has other units in the store than in the checkpoint")
    shared = [(new.index(c), old.index(c)) for c in inherited_channels(parent, model)]  # (index here, in the parent)
    predicted = [(i, j) for i, j in shared if i < len(model.channels) and j < len(parent.channels)]
    if not predicted:
        raise UserError("the store has none of the checkpoint's variables; train from scratch instead")
    inputs = [(t * len(new) + i, t * len(old) + j) for t in range(model.history) for i, j in shared]
    inputs += [(model.history * len(new) + k, model.history * len(old) + k) for k in range(model.clock.size)]
    taken = [(k, min(k, parent.design.frames - 1)) for k in range(model.design.frames)]  # (frame here, in the parent)
    outputs = [(k * len(model.channels) + i, n * len(parent.channels) + j) for k, n in taken for i, j in predicted]
    by_channel = {  # for each axis of channels, the pairs of indices along it
        "mean": {0: shared},
        "std": {0: shared},
        "change": {0: outputs[: parent.design.frames * len(predicted)]},
        "backbone.embed.weight": {1: inputs},
        "backbone.head.weight": {1: outputs},
        "backbone.head.bias": {0: outputs},
        "backbone.bypass.weight": {0: outputs, 1: inputs},
        "backbone.bypass.bias": {0: outputs},
    }

    source, target = parent.state_dict(), model.state_dict()
    for i, block in enumerate(blocks):
        source |= parent.blocks[block - 1].state_dict(prefix=f"backbone.blocks.{i}.")
    if source["backbone.embed.weight"].shape[2:] != target["backbone.embed.weight"].shape[2:]:
        raise UserError(f"weights for a {parent.grid} grid do not fit {model.grid}; use data.py --grid {parent.grid}")
    for name, tensor in target.items():
        if name in by_channel:
            values = source[name]
            for axis, pairs in by_channel[name].items():
                here, there = torch.tensor(pairs).T
                shape = *values.shape[:axis], tensor.size(axis), *values.shape[axis + 1 :]
                unmatched = tensor.new_zeros(shape) if name.startswith("backbone") else tensor
                values = unmatched.index_copy(axis, here, values.index_select(axis, there))
            tensor.copy_(values)
        elif name not in ("static", "holes") and name in source:  # a deterministic parent has no noise weights
            tensor.copy_(source[name])

    # A time feature that was constant acted as a bias. If it varies now, its weight moves into the bias.
    before, now = (net.clock(torch.tensor([0, 1001, 5003])).flatten(2) for net in (parent, model))  # (3, size, H x W)
    was_constant, is_constant = ((maps == maps[0]).all(2).all(0) for maps in (before, now))
    for feature in (was_constant & ~is_constant).nonzero().flatten().tolist():
        for layer in filter(None, [model.backbone.embed, model.backbone.bypass]):
            weight = layer.weight[:, feature - model.clock.size]  # the time features come last
            layer.get_parameter("bias").add_(before[0, feature, 0] * weight.sum((1, 2)))
            weight.zero_()


# ---- The loss


class Domain(NamedTuple):
    """What a loss knows, besides the forecast and the truth."""

    grid: Grid
    channels: list[Channel]
    mean: Tensor  # (C, 1, 1), over the training period
    std: Tensor
    area: Tensor  # each point's weight, with mean 1 over a map; it broadcasts to (C, H, W)
    unit: Tensor  # (C, 1, 1), what an error is measured in: `std`, or the typical 6-hour change


def fair_crps(errors: Tensor) -> Tensor:
    """The CRPS from the members' errors (B, M, ...), unbiased at any M. For one member, the absolute error."""
    members = errors.size(1)
    score = errors.abs().mean(1)
    for i in range(1, members):
        score = score - (errors[:, :i] - errors[:, i : i + 1]).abs().sum(1) / (members * (members - 1))
    return score


def mse(forecast: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """Every loss takes a (B, M, C, H, W) forecast and its (B, 1, C, H, W) truth, in physical units, to (B, C)."""
    error = (forecast - truth) / domain.unit
    return (error.square().mean(1) * domain.area).mean((2, 3))


def rmse(forecast: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    return (mse(forecast, truth, domain) + 1e-12).sqrt()  # the root's slope is infinite at 0


def crps(forecast: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    return (fair_crps((forecast - truth) / domain.unit) * domain.area).mean((2, 3))


def spectral_crps(forecast: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """The CRPS, plus that of each zonal wave's amplitude. The first alone lets members be noisy from point to point."""

    def amplitudes(x: Tensor) -> Tensor:  # (B, M, C, waves)
        waves = torch.fft.rfft((x - domain.mean) / domain.unit, norm="forward")[..., 1:]
        power = torch.view_as_real(waves).square().sum(-1) * domain.area.mean(-1, keepdim=True)
        return (power.mean(-2) + 1e-12).sqrt()

    by_wave = fair_crps(amplitudes(forecast) - amplitudes(truth))
    return crps(forecast, truth, domain) + by_wave.sum(-1) / math.sqrt(by_wave.size(-1))


LOSSES = dict(rmse=(rmse, "sum"), crps=(crps, "sum"), l1=(crps, "mean"), mse=(mse, "mean"))  # and how channels join
LOSSES["spectral_crps"] = spectral_crps, "sum"


def channel_weights(channels: Sequence[Channel], overrides: Sequence[str], uniform: bool) -> Tensor:
    """A variable weighs 1 on levels, shared in proportion to pressure; 2 m temperature 1; others 0.1.

    With `uniform`, as FuXi has it, every channel weighs 1. An override NAME=W sets a variable's total.
    """
    names = np.array([channel.name for channel in channels])
    if uniform:
        weights, totals = np.ones(len(channels)), {}
    else:
        weights = np.array([channel.level or 1.0 for channel in channels])
        totals = {c.name: 1.0 if c.level or c.name == "2m_temperature" else 0.1 for c in channels}
    for override in overrides:
        asked, _, weight = override.partition("=")
        if not (matches := {name for name in names if is_named(name, asked)}):
            raise UserError(f"--loss-weights: the store has no {asked}, only {', '.join(dict.fromkeys(names))}")
        totals |= dict.fromkeys(matches, float(weight))
    for name, total in totals.items():
        weights[names == name] *= total / weights[names == name].sum()
    if not weights.any():
        raise UserError("--loss-weights leaves nothing to learn; give some variable a weight above 0")
    return torch.tensor(weights, dtype=torch.float32)


class Loss(nn.Module):
    """One of the LOSSES for each channel; then a weighted sum or mean over channels, and a mean over samples."""

    def __init__(
        self, model: Forecaster, kind: str, overrides: Sequence[str], region: Sequence[str] = (), units: str = "std"
    ) -> None:
        super().__init__()
        self.by_channel, joined_by = LOSSES[kind]
        self.holes = model.holes
        area = torch.tensor(model.grid.area(), dtype=torch.float32, device=model.device)
        if region:
            area = (area + area.new_tensor(weights_in(model.grid, parse_region(region)))) / 2
        if self.holes is not None:
            area = area * ~self.holes / (area * ~self.holes).mean((1, 2), keepdim=True)
        count = len(model.channels)
        unit = model.change[:count] if units == "change" else model.scale  # in the latter, Z500's errors hardly count
        self.domain = Domain(model.grid, model.channels, model.mean[:count], model.scale, area, unit)
        weights = channel_weights(model.channels, overrides, model.backbone.equal_weights)
        self.weights = (weights / weights.sum() if joined_by == "mean" else weights).to(model.device)

    def forward(self, forecast: Tensor, truth: Tensor) -> Tensor:
        """`truth` is (B, C, H, W). An ensemble's forecast has each sample's M members in a row: (B x M, C, H, W)."""
        if self.holes is not None:  # there, both get the channel's mean
            forecast, truth = (torch.where(self.holes, self.domain.mean, x) for x in (forecast, truth))
        members = forecast.unflatten(0, (len(truth), -1))
        return (self.by_channel(members, truth[:, None], self.domain) * self.weights).sum(1).mean()


def over_leads(model: Forecaster, loss: Loss, forecasts: Iterable[Tensor], future: Sequence[Tensor]) -> Tensor:
    """The mean loss of some forecasts. The kth frame of a pass has a larger error, so it weighs 1 / sqrt(k)."""
    weights = [(1 + i % model.design.frames) ** -0.5 for i in range(len(future))]
    losses = [weight * loss(x, truth) for weight, x, truth in zip(weights, forecasts, future, strict=True)]
    return torch.stack(losses).sum() / sum(weights)


def rollout_loss(model: Forecaster, loss: Loss, frames: Tensor, times: Tensor, members: int = 1) -> Tensor:
    """The mean loss over all of the (B, T, C, H, W) frames that follow the model's history."""
    past, future = frames[:, : model.history], frames[:, model.history :].unbind(1)
    past, start = (x.repeat_interleave(members, 0) for x in (past, times[:, model.history - 1]))
    return over_leads(model, loss, roll_members(model, past, start, len(future)), future)


Objective = Callable[[Forecaster, Loss, Tensor, Tensor, int], Tensor]  # of (model, loss, frames, times, step)


# ---- The schedule and the samples


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    warmup = min(500, steps // 10) if settings.warmup is None else settings.warmup
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    if step >= (end := settings.first_real(steps)):
        return settings.real_lr * (steps - step) / settings.real_steps
    progress = (step - warmup) / max(1, end - warmup)
    left = (1 + math.cos(math.pi * progress)) / 2
    if settings.cooldown:  # a constant rate, and then a straight line
        left = min(1, (1 - progress) / settings.cooldown)
    return settings.lr * (settings.final_lr + (1 - settings.final_lr) * left)


def noise_rate(settings: Settings, step: int, steps: int) -> float:
    """In a student's stages with members, the noise's weights have a rate of their own, which falls in a straight line.

    They must grow to about 0.01 at any width, when the other weights' rate is already low.
    """
    first, end, peak = settings.first_ensemble(steps), settings.first_real(steps), 0.02
    if step >= end:  # the calibration
        first, end, peak = end, steps, 0.03
    return peak / math.sqrt(end - first) * (end - step) / (end - first) if step >= first else 0.0


def resize_noise(weights: list[Tensor], rate: float) -> None:
    """Scale all of the noise's weights up or down together, whichever lowers the loss.

    Muon's steps are mostly random, so in a short stage they alone leave the spread too large or too small.
    """
    slope = torch.stack([(weight * weight.grad).sum() for weight in weights if weight.grad is not None]).sum()
    torch._foreach_mul_(weights, torch.exp(-20 * rate * slope.sign()))


def horizon(settings: Settings, step: int, steps: int) -> int:
    """A step's target frames. In the rollout stage, each length from the shortest to the longest has an equal share."""
    (shortest, longest), first = settings.rollout, settings.first_rollout(steps)
    if step >= (end := settings.first_real(steps)):
        return settings.real_horizon
    if step < first:
        return settings.frames
    return max(settings.frames, shortest + (step - first) * (longest - shortest + 1) // (end - first))


def shuffled(samples: np.ndarray, seed: int, skip: int) -> Iterator[int]:
    """The samples in a new order each epoch, for ever, from position `skip` on."""
    first, skip = divmod(skip, len(samples))
    orders = (np.random.default_rng([seed, epoch]).permutation(samples) for epoch in itertools.count(first))
    return itertools.islice(itertools.chain.from_iterable(orders), skip, None)


def training_rows(model: Forecaster, store: Store, settings: Settings) -> Iterator[np.ndarray]:
    """This process's micro-batches for the rest of the run, as (B, T) rows of the store."""
    record, period, per_step = model.record, model.record.periods.train, settings.samples_per_step
    rollouts, real = settings.first_rollout(record.steps), settings.first_real(record.steps)
    stages = [  # the first step of each, the step after its last, and its samples
        (0, rollouts, store.samples(period, model.history, settings.frames)),
        (rollouts, real, store.samples(period, model.history, settings.longest)),
    ]
    if settings.real_steps:
        stages.append((real, record.steps, store.real_samples(period, model.history, settings.real_horizon)))
    for first, end, samples in stages:
        first = max(first, record.step)
        order = shuffled(samples, settings.seed, skip=first * per_step)
        for step in range(first, end):
            own = np.fromiter(order, int, per_step).reshape(WORLD, settings.micro_batches, -1)[RANK]
            yield from own[..., None] + np.arange(1 - model.history, horizon(settings, step, record.steps) + 1)


def validation_rows(model: Forecaster, store: Store, settings: Settings) -> np.ndarray:
    """The (N, T) rows of 64 samples from all over the validation period or, if there is none, the training period."""
    train, val, _ = model.record.periods
    rows = store.samples(val or train, model.history, settings.targets, inside=not val)
    return spread(rows, 64)[:, None] + np.arange(1 - model.history, settings.targets + 1)


# ---- One step

LOSS_SCALE, DOUBLE_EVERY = 2.0**14, 1000  # float16's first loss scale, and the steps between tries of a larger one


def make_optimisers(model: Forecaster, settings: Settings, precision: torch.dtype) -> list[torch.optim.Optimizer]:
    """Muon for the 2-D weights, with q, k and v apart; AdamW for the rest.

    The paper leaves convolutions to AdamW. "muon-all" gives Muon those too, except the two that make the outputs
    and the depthwise ones. Where the noise's weights have their own rate, they have their own Muon.
    """
    weights, lr, decay = dict(model.named_parameters()), settings.lr, settings.weight_decay
    noise = [weights.pop(name) for name in list(weights) if "modulation" in name and settings.ensemble_steps]
    for_noise = [Muon([dict(params=noise, noise=True)], lr, 0.0, 0.9, dtype=torch.float32)] if noise else []
    ranks = {"adamw": (), "muon": (2,), "muon-all": (2, 4)}[settings.optimizer]
    plain = [model.backbone.head, model.backbone.bypass, *(x for x in model.modules() if isinstance(x, Mix))]
    for_adamw = {weight for layer in plain if layer for weight in layer.parameters()}
    matrices = [name for name, weight in weights.items() if weight.ndim in ranks and weight not in for_adamw]
    rest = [weight for name, weight in weights.items() if name not in matrices]
    adamw = torch.optim.AdamW(rest, lr, (0.9, 0.95), weight_decay=decay, fused=model.device.type != "meta")
    if not matrices:
        return [adamw, *for_noise]
    groups: list[dict] = [
        dict(params=[weights[name] for name in matrices if "qkv" in name], split=3),
        dict(params=[weights[name] for name in matrices if "qkv" not in name]),
    ]
    if model.device.type == "cuda" and precision == torch.bfloat16:
        precision = torch.float16  # as fast there, and fine enough for Muon's Gram form
    return [Muon(groups, lr, decay, settings.momentum, dtype=precision), adamw, *for_noise]


class Trainer:
    """All that one step needs. bench.py times this.

    The optimisers keep `model` in float32. Forward and backward passes run on `working`, a copy in half precision, so
    weights are cast once a step, and a weight, its gradient and its momentum still take 12 bytes. In int8, the
    layers' weights are rounded once a step instead, and take 13.
    """

    def __init__(self, model: Forecaster, settings: Settings, objective: Objective | None = None) -> None:
        device = hardware.pick_device(settings.device)
        precision = hardware.pick_precision(settings.precision, device, model.design.dim)
        if device.type == "cpu" and not settings.low_memory:
            hardware.reuse_freed_memory()
        for block in model.blocks:
            block.recompute = settings.low_memory
        self.model, self.settings, self.objective = model.to(device).train(), settings, objective
        processes.share_weights(model.parameters())
        asked = settings.precision if settings.precision == "int8" else precision
        self.working = model if asked == torch.float32 else model.shallow_copy().place(device, asked)
        precision = self.working.precision
        self.set_stage(with_members=not settings.ensemble_steps)
        self.optimisers = make_optimisers(model, settings, precision)
        self.peak_rates = [[group["lr"] for group in optimiser.param_groups] for optimiser in self.optimisers]
        self.loss_scale = LOSS_SCALE if precision == torch.float16 else 1.0  # or small gradients would underflow

    def set_stage(self, with_members: bool) -> None:
        """Until its last stage, an ensemble student trains as a deterministic model does."""
        settings, kind = self.settings, self.settings.loss
        if with_members and settings.ensemble_steps:
            kind, self.objective = "spectral_crps", None
        self.loss = Loss(self.model, kind, settings.loss_weights, settings.region, settings.loss_units)
        self.members = settings.ensemble if with_members else 1
        self.working.noisy = with_members and self.model.design.noise > 0

    def gradient(self, batches: Iterator[tuple[Tensor, Tensor]], step: int) -> tuple[Tensor, Tensor]:
        """Leave one step's gradient on the working weights. Returns this process's loss and the gradient's norm."""
        self.working.zero_grad()
        total, count = torch.zeros((), device=self.model.device), self.settings.micro_batches
        for frames, times in hardware.accumulate_in_float32(self.working, itertools.islice(batches, count)):
            if self.objective:
                loss = self.objective(self.working, self.loss, frames, times, step) / count
            else:
                loss = rollout_loss(self.working, self.loss, frames, times, self.members) / count
            (loss * (self.loss_scale / WORLD)).backward()
            total += loss.detach()
        processes.sum_gradients(list(self.working.parameters()))
        gradients = [weight.grad for weight in self.working.parameters() if weight.grad is not None]
        return total, torch.stack(torch._foreach_norm(gradients, 2, torch.float32)).norm() / self.loss_scale

    @torch.no_grad()
    def update(self, rate: float, norm: float, noise_rate: float = 0.0) -> None:
        """Unscale and clip the gradient, step each optimiser once, and bring the two copies up to date."""
        clipping = min(1.0, self.settings.clip / (norm + 1e-6))
        factor = torch.full((1,), clipping / self.loss_scale, device=self.model.device)  # promotes to float32
        pairs = [(a, b, b.dtype) for a, b in zip(self.model.parameters(), self.working.parameters(), strict=True)]
        for weight, working, _ in pairs:
            gradient, working.grad = working.grad, None
            working.data = weight.data  # frees its memory, to make room for the float32 gradient
            if gradient is not None:  # a layer that drop path skipped has none
                weight.grad = (gradient * factor).view_as(weight)
        for optimiser, peak_rates in zip(self.optimisers, self.peak_rates, strict=True):
            for group, peak in zip(optimiser.param_groups, peak_rates, strict=True):
                group["lr"] = rate * (peak / self.settings.lr) if rate else 0.0  # each keeps its ratio to --lr
                if "noise" in group:
                    group["lr"] = noise_rate
                    if noise_rate:
                        resize_noise(group["params"], noise_rate)
            optimiser.step()
        for weight, working, dtype in pairs:
            weight.grad = None
            working.data = weight.data.to(dtype)
        for layer in self.working.int8_layers:
            layer.round(trains=True)
        for name, buffer in self.model.named_buffers():
            buffer.copy_(self.working.get_buffer(name))  # such as a BatchNorm's running statistics

    def rescale(self, step: int, loss: float, norm: float) -> bool:
        """Set float16's loss scale for the next step. Returns whether it was too large for this one."""
        if self.working.precision != torch.float16:
            return False
        too_large = math.isfinite(loss) and not math.isfinite(norm) and self.loss_scale > 1
        if too_large:
            self.loss_scale /= 2
        elif (step + 1) % DOUBLE_EVERY == 0:
            self.loss_scale *= 2
        return too_large

    @torch.no_grad()
    def validate(self, store: Store, rows: np.ndarray) -> dict[str, float]:
        """The loss on some (N, T) rows, and that of persistence."""
        model, size = self.working.eval(), self.settings.batch_size
        totals = torch.zeros(2, device=model.device)
        for frames, times in store.batches((rows[i : i + size] for i in range(0, len(rows), size)), model.device):
            latest, *future = frames[:, model.history - 1 :].unbind(1)
            persistence = over_leads(model, self.loss, [latest] * len(future), future)
            forecast = rollout_loss(model, self.loss, frames, times, self.members)
            totals += len(frames) * torch.stack([forecast, persistence])
        model.train()
        val_loss, val_persistence = (totals / len(rows)).tolist()
        return dict(val_loss=val_loss, val_persistence=val_persistence)

    def save(self) -> None:
        """Write resume.pt, which has the optimisers' state too, and model.pt."""
        model, out = self.model, Path(self.settings.out)
        if RANK == 0:
            sound = [x.isfinite().all() for x in model.parameters()] + [~x.isnan().any() for x in model.buffers()]
            if not torch.stack(sound).all():
                raise UserError("the weights are no longer finite, and were not saved; start again with a lower --lr")
            states = [optimiser.state_dict() for optimiser in self.optimisers]
            save(model, out / "resume.pt", private=True, optimisers=states, loss_scale=self.loss_scale)
            if model.record.step:
                save(model, out / "model.pt")
        processes.wait_for_all()  # torchrun kills them all soon after one has exited

    def restore(self) -> None:
        saved = read_checkpoint(Path(self.settings.out, "resume.pt"), verify=False)  # loading its weights did that
        for optimiser, state in zip(self.optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        if self.working.precision == torch.float16 and saved.get("loss_scale", 1) > 1:
            self.loss_scale = saved["loss_scale"]


# ---- The loop

DIVERGED = 3  # times the loss that a run began with, and persistence's


def fit(
    model: Forecaster, store: Store, settings: Settings, objective: Objective | None = None, source: Store | None = None
) -> None:
    """Train from the step reached. `objective` replaces `rollout_loss`, and `source` the store's training period."""
    trainer, source = Trainer(model, settings, objective), source or store
    record, out = model.record, Path(settings.out)
    steps = range(record.step, record.steps)
    passes = settings.micro_batches * sum(model.passes(horizon(settings, step, record.steps)) for step in steps)
    passes *= 3  # a backward pass counts as two
    compiled = trainer.working.maybe_compile(settings.compile, passes, settings.batch_size * settings.ensemble)
    batches = source.batches(training_rows(model, source, settings), model.device)
    val_rows = validation_rows(model, store, settings)
    val_every = settings.val_every or min(math.ceil(record.steps / 5), 1000)

    print_banner(trainer.working, store, settings, compiled)
    if record.step:
        trainer.restore()
    else:
        trainer.save()  # so that --resume finds the run, however early it is killed
    runs.describe(out, record, vars(model.design), model.size())
    saved_at = time.monotonic()

    with closing(Log(out, record, settings.samples_per_step)) as log, processes.stop_requests() as stops:
        for step in steps:
            began, waited = time.monotonic(), source.waited
            if step == max(steps.start, settings.first_ensemble(record.steps)):
                trainer.set_stage(with_members=True)

            # The gradient. `mean` is the step's one wait for the device, and has all processes stop or save together.
            torch.manual_seed(hardware.seed_from(settings.seed, step, RANK))
            own_loss, own_norm = trainer.gradient(batches, step)
            loss, norm, stop, overdue = processes.mean(own_loss, own_norm, len(stops), began - saved_at > SAVE_SECONDS)

            # Update the weights, if it is finite.
            rate, finite = learning_rate(settings, step, record.steps), math.isfinite(loss + norm)
            if finite:
                trainer.update(rate, norm, noise_rate(settings, step, record.steps))
            overflowed = trainer.rescale(step, loss, norm)
            seconds = time.monotonic() - began
            record.step, record.seconds = step + 1, record.seconds + seconds * WORLD
            if not finite and not overflowed:
                log.skip()

            # Validate, if it is time, and log the step.
            row = dict(loss=loss, grad_norm=norm, lr=rate, horizon=horizon(settings, step, record.steps))
            if record.periods.val and RANK == 0 and (record.step % val_every == 0 or record.finished):
                row |= trainer.validate(store, val_rows)
            log.write(row, seconds, source.waited - waited)
            if record.finished and RANK == 0:
                check_diverged(row if record.periods.val else trainer.validate(store, val_rows), log.first_loss)

            # Save, if it is time.
            if stop or record.finished:
                break
            if overdue or (settings.save_every and record.step % settings.save_every == 0):
                trainer.save()
                saved_at = time.monotonic()
        trainer.save()

    if not record.finished:
        raise SystemExit(f"stopped and saved at step {record.step}; continue with --resume --out {out}")
    print(f"saved {out / 'model.pt'}")


def check_diverged(last: dict[str, float], first_loss: float) -> None:
    """Refuse to finish a run whose loss has ended far above both persistence's and its own first."""
    if not last["val_loss"] <= DIVERGED * max(last["val_persistence"], first_loss):
        raise UserError(
            f"the run diverged: its loss went from {first_loss:.3g} to {last['val_loss']:.3g}, where persistence has "
            f"{last['val_persistence']:.3g}. These weights were not saved; start again with a lower --lr"
        )


def print_banner(model: Forecaster, store: Store, settings: Settings, compiled: bool) -> None:
    contents = f"{store.grid}, {len(model.channels)} channels and {len(model.statics)} static"
    device = f"{model.device} x {WORLD}" if WORLD > 1 else model.device
    print(marked(f"data: {store.path}, {contents}", store.synthetic))
    print("periods:", ", ".join(f"{name} {part or 'none'}" for name, part in model.record.periods._asdict().items()))
    print(f"device: {device}, {model.precision_name}" + (", compiled" if compiled else ""))
    print(f"model: {model.design.arch}, {model.size():,} parameters")
    print(f"training: {settings.loss} loss, {settings.optimizer} optimiser, learning rate {settings.lr:g}")
    if settings.ensemble_steps:
        print(f"ensemble: the last {settings.ensemble_steps:,} steps have {settings.ensemble} members, on the CRPS")
    print(f"run: {settings.out}, {model.record.steps:,} steps of {settings.samples_per_step} samples", flush=True)


# ---- The command: a new run, a fine-tuning or a resumed run

Kind = TypeVar("Kind", bound=Settings)
ADJUSTABLE = "window", "rope", "mask_poles", "dropout", "drop_path", "noise", "frames"  # weights fix the other flags


def start_pretraining(typed: Flags) -> tuple[Forecaster, Store, Settings]:
    path = typed.get("data", DEFAULT_STORE)
    demo = "data" not in typed and not Path(path).exists()
    if demo and typed.get("dim", 0) > NARROW:
        raise UserError(
            f"--dim {typed['dim']} is too wide for the demo, and there is no store at {DEFAULT_STORE}.\n"
            "Make one with `python data.py weatherbench2` or `python data.py FOLDER`, or name one with --data"
        )
    settings = Settings.resolve(pretraining_defaults(typed, demo), typed)
    if demo:
        from workflow import toy

        print(f"No data at {DEFAULT_STORE}, so this is the demo: a small model of a synthetic toy planet.", flush=True)
        path = toy.cached(Path(settings.out))
    store = Store(path)
    steps = count_steps(store, settings, choose_periods(store, settings).train)
    settings = Settings.resolve(pretraining_defaults(typed, demo, steps), typed)  # the rate depends on the length
    return build(settings.design(), store, settings), store, settings


def start_fine_tuning(typed: Flags) -> tuple[Forecaster, Store, Settings]:
    path = typed["init_from"]
    parent = load(path, allow_changed_code=True)  # training can fit the weights to new code
    store = Store(typed.get("data") or runs.store_of(parent.record, path))
    settings = Settings.resolve(fine_tuning_defaults(parent, store, typed), typed)
    design = settings.design(parent.design)
    for flag, own in vars(parent.design).items():
        if flag not in ADJUSTABLE and getattr(design, flag) != own:
            raise UserError(f"{path} has {as_typed(flag, own)}, which its weights fix; leave that out")
    if design.dropout_ensemble and not (design.dropout or design.drop_path):
        raise UserError(f"{path} makes its members by dropout and drop path; leave those flags out")
    if settings.recipe != parent.record.pretraining["recipe"]:
        raise UserError(f"{path} was pretrained with another recipe, and keeps it; leave --recipe out")
    model = build(design, store, settings, parent, relearns=design.frames > parent.design.frames)
    copy_weights(parent, model)
    return model, store, settings


def resume(kind: type[Kind], typed: Flags) -> tuple[Forecaster, Store, Kind]:
    """The run in --out at its last save; its store, which may have moved; and its settings, of the class `kind`."""
    out = typed["out"]
    model = load(Path(out, "resume.pt"))
    saved, known = model.record.settings, {field.name for field in fields(kind)}
    if ("teacher" in saved) != ("teacher" in known):
        raise UserError(f"resume {out} with the script that began it, train.py or distill.py")
    if unknown := saved.keys() - known:
        raise UserError(f"{out} began with {', '.join(sorted(unknown))}; update nanoOtter to resume it")
    earlier = dict(frames=1, rollout_share=1.0, made_frames=0, real_share=0.0)  # what a run from before these flags had
    saved = {flag: value for flag, value in earlier.items() if flag in known} | saved
    split = {flag: typed.get(flag, saved[flag]) for flag in ("batch_size", "accum")}  # only their product is fixed
    if math.prod(split.values()) != (samples := saved["batch_size"] * saved["accum"]):
        raise UserError(f"{out} began with {samples} samples a step; give a --batch-size and --accum of that product")
    model.record.settings |= split
    free = split | {flag: value for flag, value in typed.items() if flag in FREE_ON_RESUME}
    settings, asked = kind.resolve({}, saved | free), kind.resolve({}, saved | typed)
    for flag in typed:
        own, given = getattr(settings, flag), getattr(asked, flag)
        if given != own:
            advice = "" if model.record.step else "; it has saved no step, so leave out --resume to start again"
            raise UserError(f"{out} began with {as_typed(flag, own)}, not {as_typed(flag, given)}{advice}")
    store = Store(settings.data or model.record.store)
    if not store.holds(model.record.periods.train, model.record.fingerprint):
        raise UserError(f"{store.path} is not the store that {out} began with; name that one with --data")
    model.record.store = str(store.path.resolve())
    print(f"resuming from step {model.record.step}", flush=True)
    return model, store, settings


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse_flags(Settings, __doc__, argv)
    with runs.run_folder(typed) as (out, resuming):
        typed["out"] = out
        if resuming:
            model, store, settings = resume(Settings, typed)
        elif "init_from" in typed:
            model, store, settings = start_fine_tuning(typed)
        else:
            model, store, settings = start_pretraining(typed)
        fit(model, store, settings)


if __name__ == "__main__":
    cli.command(main, LESS_MEMORY)

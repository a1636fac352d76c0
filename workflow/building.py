"""A new forecaster for a store: its periods, what the data adds to its design, its statistics and its record.

`settings` are train.py's.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from data import Store
from model import BACKBONES, YEAR, Design, Forecaster
from support import hardware
from support.errors import UserError
from support.periods import STEP, Period, Periods, split
from support.processes import WORLD
from support.record import Record
from support.variables import Channel, is_accumulated
from workflow import lineage, placing, runs

LESS_MEMORY = "try a smaller --batch-size with a larger --accum, or --low-memory, or a smaller model"


def fitted_to_data(design: Design, store: Store, train: Period, parent: Forecaster | None) -> Design:
    """The design, with what follows from the data. What a parent has learnt stays as it is."""
    spanned = 1.05 * STEP * len(store.rows(train))  # a year with a few gaps is a year
    if parent:
        design = replace(design, longest_wave=max(design.longest_wave, spanned if spanned < YEAR else math.inf))
    elif spanned < YEAR:
        samples = store.samples(train, BACKBONES[design.arch].history, 1)
        design = replace(design, longest_wave=spanned, held_at=int(store.times[samples[len(samples) // 2]]))
    totals = [c.name for c in store.channels if is_accumulated(c.name, c.units) and not (parent and c in parent.inputs)]
    if BACKBONES[design.arch].sees_totals or len(totals) == len(store.channels):
        totals = []
    return replace(design, output_only=tuple(totals), masked=store.holes is not None)


def static_fields(store: Store, parent: Forecaster | None) -> dict[Channel, np.ndarray]:
    """The store's static fields, and those that only the parent has."""
    own = store.static_fields()
    if not parent:
        return own
    if (missing := [c.name for c in parent.statics if c not in own]) and not parent.grid.matches(store.grid):
        raise UserError(f"the parent needs {', '.join(missing)} on the {store.grid} grid; make a store with them")
    return dict(zip(parent.statics, parent.static.cpu().numpy(), strict=True)) | own


def new_record(store: Store, periods: Periods, settings: dict[str, Any], steps: int, parent: Record | None) -> Record:
    return Record(
        store=str(store.path.resolve()),
        fingerprint=store.fingerprint(store.rows(periods.train)),
        synthetic=store.synthetic,
        periods=periods,
        trained_on=[*parent.trained_on, periods.train] if parent else [periods.train],
        settings=settings,
        pretraining=parent.pretraining if parent else settings | dict(steps=steps),
        steps=steps,
        earlier_seconds=parent.earlier_seconds + parent.seconds if parent else 0.0,
        student=parent.student if parent else False,
        source=parent.source if parent else None,
        held_out=parent.test_periods if parent else [],
    )


def check_memory(design: Design, store: Store, settings: Any) -> None:
    """Refuse a run that plainly cannot fit, by a low estimate of what it needs."""
    device = hardware.pick_device(settings.device)
    with torch.device("meta"):
        model = Forecaster(design, store.grid, store.channels, store.statics)
    state = model.size() * (16 if settings.optimizer == "adamw" else 12)  # weights, gradients and moments
    tokens = max(placing.tokens(model), default=0) if settings.low_memory else sum(placing.tokens(model))
    tokens *= settings.samples_per_step // WORLD // settings.passes_per_step * settings.ensemble
    activations = 20 * tokens * design.dim * hardware.pick_precision(settings.precision, device, design.dim).itemsize
    hardware.check_fits(state + activations, device, f"{model.size():,} parameters at this batch size", LESS_MEMORY)


def build(design: Design, store: Store, settings: Any, parent: Forecaster | None = None) -> Forecaster:
    """With random weights, and with statistics unless a parent has them all."""
    if settings.ensemble > 1 and settings.loss not in ("crps", "l1"):
        raise UserError(f"--loss {settings.loss} gives an ensemble's members no reason to differ; leave it out")
    history, ahead = BACKBONES[design.arch].history, settings.ahead
    train, val = (store.period(text) if text else None for text in (settings.train, settings.val))
    if parent:
        periods = lineage.inherited_periods(parent, store, train, val, rollouts=ahead > settings.frames)
    else:
        periods = split(store.times, train, val)
    if not val and periods.val and not len(store.find_samples(periods.val, history, ahead, inside=False)):
        periods = periods._replace(val=None)  # the default one is too short for a sample
    samples = store.samples(periods.train, history, ahead)
    steps = settings.steps or math.ceil(settings.epochs * len(samples) / settings.samples_per_step)
    design = fitted_to_data(design, store, periods.train, parent)
    check_memory(design, store, settings)

    torch.manual_seed(settings.seed)
    static = static_fields(store, parent)
    model = Forecaster(design, store.grid, store.channels, list(static))
    model.static.copy_(torch.from_numpy(np.array([*static.values()], np.float32)).view_as(model.static))
    if model.holes is not None:
        model.holes.copy_(torch.from_numpy(store.holes))
    known = {*parent.channels, *parent.statics} if parent and parent.design.frames >= design.frames else set()
    if not {*model.channels, *model.statics} <= known:
        mean, std = store.statistics(periods.train, model.static.numpy())
        change = store.typical_change(periods.train, design.frames)
        for buffer, values in (model.mean, mean), (model.std, std), (model.change, change):
            buffer.copy_(torch.from_numpy(values)[:, None, None])
    model.record = new_record(store, periods, runs.kept(settings), steps, parent.record if parent else None)
    return model

"""What a child takes from its parent or teacher: periods, flags, a record and weights."""

from typing import Any

import torch

from data import Store
from model import Forecaster
from support.errors import UserError
from support.periods import Period, Periods, split
from support.record import Record
from support.variables import is_named

INHERITED = "optimizer", "weight_decay", "clip", "loss", "batch_size", "accum"  # from a parent's pretraining


def inherited_flags(parent: Forecaster, store: Store) -> dict[str, Any]:
    """A parent's design, its pretraining's optimiser and loss, and its weights of the variables in this store."""
    weights = [
        weight
        for weight in parent.record.settings["loss_weights"]
        if any(is_named(channel.name, weight.partition("=")[0]) for channel in store.channels)
    ]
    pretraining = {flag: parent.record.pretraining[flag] for flag in INHERITED}
    return vars(parent.design) | pretraining | dict(loss_weights=weights)


def inherited_periods(
    parent: Forecaster, store: Store, train: Period | None, val: Period | None, rollouts: bool
) -> Periods:
    """The parent's periods, where the flags and the store leave them standing; otherwise the defaults."""
    old_train, old_val, old_test = (period and period.part(store.times) for period in parent.record.periods)
    if not train and old_train and rollouts:  # the paper fine-tunes on the latest years only
        recent = Period.parse("2009:2019" if parent.design.patch == 1 else "2007:2019")
        if old_train.first < recent.first and old_train.last > recent.last - 24:
            train = Period(recent.first, old_train.last).part(store.times)
    train = train or old_train
    if not train:
        return split(store.times, None, val)
    periods = split(store.times, train, val or (None if train.overlaps(old_val) else old_val))
    if old_test and not old_test.overlaps(train) and not old_test.overlaps(periods.val):
        return periods._replace(test=old_test)
    return periods


def new_record(store: Store, periods: Periods, settings: dict[str, Any], steps: int, parent: Record | None) -> Record:
    return Record(
        store=str(store.path.resolve()),
        fingerprint=store.fingerprint(store.rows(periods.train)),
        synthetic=store.synthetic,
        periods=periods,
        trained_on=[*parent.trained_on, periods.train] if parent else [periods.train],
        settings=settings,
        pretraining=parent.pretraining if parent else settings,
        steps=steps,
        earlier_seconds=parent.earlier_seconds + parent.seconds if parent else 0.0,
        student=parent.student if parent else False,
    )


def adapt(parent: Forecaster, model: Forecaster) -> None:
    """Give `model` its parent's weights and normalisation, matching the two models' channels by name.

    A channel that the parent lacks keeps its own statistics and starts with zero weights: it changes
    no other forecast, and its own is persistence.
    """
    old, new = parent.channels + parent.statics, model.channels + model.statics
    if clash := [str(a) for a in new for b in old if a[:2] == b[:2] and a.units != b.units]:
        raise UserError(f"{', '.join(clash)} has other units in the store than in the checkpoint")
    shared = [(i, old.index(channel)) for i, channel in enumerate(new) if channel in old]
    outputs = [(i, j) for i, j in shared if i < len(model.channels) and j < len(parent.channels)]
    if not outputs:
        raise UserError("the store has none of the checkpoint's variables; train from scratch instead")
    frames = model.history
    inputs = [(t * len(new) + i, t * len(old) + j) for t in range(frames) for i, j in shared]
    inputs += [(frames * len(new) + k, frames * len(old) + k) for k in range(model.clock.size)]
    by_channel = {"backbone.embed.weight": (1, inputs), "backbone.head.weight": (1, outputs)}
    by_channel |= {"backbone.head.bias": (0, outputs), "change": (0, outputs), "mean": (0, shared), "std": (0, shared)}

    source, target = parent.state_dict(), model.state_dict()
    if source["backbone.embed.weight"].shape[2:] != target["backbone.embed.weight"].shape[2:]:
        raise UserError(f"weights for a {parent.grid} grid do not fit {model.grid}; use data.py --grid {parent.grid}")
    for name, tensor in target.items():
        if name in by_channel:
            axis, pairs = by_channel[name]
            to, of = torch.tensor(pairs).T
            if name.startswith("backbone"):
                tensor.zero_()
            tensor.index_copy_(axis, to, source[name].index_select(axis, of))
        elif name != "static" and name in source:  # a deterministic parent has no noise weights
            tensor.copy_(source[name])

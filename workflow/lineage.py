"""What a child takes from its parent or teacher: flags, periods and weights."""

from collections.abc import Sequence
from typing import Any

import torch

from data import Store
from model import Forecaster
from support.cli import as_typed
from support.errors import UserError
from support.periods import STEP, Period, Periods, longest_clear, span, split, within
from support.variables import is_named

INHERITED = "optimizer", "weight_decay", "clip", "loss", "batch_size", "accum", "cooldown", "final_lr"
ADJUSTABLE = "window", "rope", "mask_poles", "dropout", "drop_path", "noise", "frames"  # weights fix the rest
RELEARN = 0.6  # of pretraining's samples and of its rate, for a child that starts from its weights and changes shape
ROLLOUT_SHARE = 0.1  # the last share of its run, which is on rollouts


def inherited_flags(parent: Forecaster, store: Store) -> dict[str, Any]:
    """A parent's design, how it was pretrained, and its loss's weights of the variables in this store."""
    weights = [
        weight
        for weight in parent.record.settings["loss_weights"]
        if any(is_named(channel.name, weight.partition("=")[0]) for channel in store.channels)
    ]
    pretraining = {flag: parent.record.pretraining[flag] for flag in INHERITED}
    design = {flag: value for flag, value in vars(parent.design).items() if flag in parent.record.settings}
    return design | pretraining | dict(loss_weights=weights, frames=parent.design.frames)


def check_flags(parent: Forecaster, settings: Any) -> None:
    """Refuse those that a child of this parent cannot have."""
    for flag, own in vars(parent.design).items():
        if flag not in ADJUSTABLE and getattr(settings, flag, own) != own:
            raise UserError(f"{settings.init_from} has {as_typed(flag, own)}, which its weights fix; leave that out")
    if parent.design.dropout_ensemble and not (settings.dropout or settings.drop_path):
        raise UserError(f"{settings.init_from} makes its members by dropout and drop path; leave those flags out")
    if settings.recipe not in (None, parent.record.pretraining["recipe"]):
        raise UserError(f"{settings.init_from} was pretrained with another recipe, and keeps it; leave --recipe out")


def pretraining_samples(parent: Forecaster) -> float:
    """How many samples its first ancestor trained on. Imports and early checkpoints give only epochs and dates."""
    flags, period = parent.record.pretraining, parent.record.trained_on[0]
    if flags["steps"]:
        return flags["steps"] * flags["batch_size"] * flags["accum"]
    return flags["epochs"] * (period.last - period.first) / STEP


def relearning(parent: Forecaster, frames: int) -> dict[str, Any]:
    """Defaults for a child that must learn much anew, as a student does, or a model that gains frames.

    It ends on rollouts: its parent's, or two passes if that is further. An import's are taken to be the Otter paper's.
    """
    imported = parent.record.source and not parent.record.steps
    parents = (4, 12) if imported else tuple(parent.record.settings["rollout"])
    rollout = max(parents, (2 * frames, 2 * frames), key=max)
    return dict(frames=frames, rollout=rollout, rollout_share=ROLLOUT_SHARE, weight_decay=0.01, cooldown=1.0)


def conversion(parent: Forecaster, frames: int) -> dict[str, Any]:
    """Defaults for giving it more frames. The length is in epochs, so that a short store is not learnt by heart."""
    period = parent.record.trained_on[0]
    epochs = RELEARN * pretraining_samples(parent) * STEP / (period.last - period.first)
    return relearning(parent, frames) | dict(epochs=max(1, round(epochs)), lr=RELEARN * parent.record.pretraining["lr"])


def recent_years(parent: Forecaster) -> Period:
    """What the paper fine-tunes rollouts on."""
    return Period.parse("2009:2019" if parent.design.patch == 1 else "2007:2019")


def whole_training_period(parent: Forecaster) -> Period:
    """The parent's training period, as it was before rollout fine-tuning cut it to the recent years."""
    record, own = parent.record, parent.record.periods.train
    if record.settings["train"] or not 0 <= own.first - recent_years(parent).first < 365 * 24:
        return own
    return next((p for p in reversed(record.trained_on) if p.first < own.first and p.last == own.last), own)


def inherited_periods(
    parent: Forecaster, store: Store, train: Period | None, val: Period | None, rollouts: bool
) -> Periods:
    """The parent's periods, where the flags and the store leave them standing; otherwise the defaults.

    By default a child neither trains on what an ancestor tests on, nor validates or tests on what one trained on.
    """
    record, times, recent = parent.record, store.times, recent_years(parent)
    used = [*record.trained_on, *record.test_periods]

    def clear(period: Period | None, barred: Sequence[Period]) -> Period | None:
        return period and span(longest_clear(times[period.holds(times)], barred))

    if not train:
        train = whole_training_period(parent).part(times)
        if train and rollouts and train.first < recent.first and train.last > recent.last - 24:
            train = Period(recent.first, train.last).part(times) or train
    if not train:  # other dates than the parent's, which may be an earlier ancestor's
        if not len(allowed := longest_clear(times, record.test_periods)):
            raise UserError(f"{store.path} holds only the parent's test period; to train on it, give --train")
        periods, fresh = split(allowed, None, val), longest_clear(times, used)
        if not val and any(seen.overlaps(part) for seen in record.trained_on for part in periods[1:]):
            if 2 * len(fresh) >= len(allowed):
                periods = split(fresh)
            else:
                train = span(allowed)
    if train:
        old_val = clear(record.periods.val, used)
        periods = split(times[~within(times, used)], train, val or (None if train.overlaps(old_val) else old_val))
    train, val = periods.train, val or clear(periods.val, used)
    if seen := [period for period in record.trained_on if period.overlaps(val)]:
        print(f"an ancestor trained on {seen[0]}, so the loss on this --val will flatter the model")
    tests = (clear(test, record.trained_on) for test in [*reversed(record.test_periods), periods.test])
    return Periods(train, val, next((x for x in tests if x and not x.overlaps(train) and not x.overlaps(val)), None))


def adapt(parent: Forecaster, model: Forecaster, blocks: Sequence[int] = ()) -> None:
    """Give `model` its parent's weights and normalisation, matching the two models' channels by name.

    A channel that the parent lacks keeps its own statistics and starts with zero weights: it changes
    no other forecast, and its own is persistence. A frame that the parent lacks starts with the head of its last.
    `blocks` are the parent's that a shallower model takes, counted from 1.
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
    head = [
        (k * len(model.channels) + i, min(k, parent.design.frames - 1) * len(parent.channels) + j)
        for k in range(model.design.frames)
        for i, j in outputs
    ]
    by_channel = {"backbone.embed.weight": (1, inputs), "mean": (0, shared), "std": (0, shared)}
    by_channel |= {"backbone.head.weight": (1, head), "backbone.head.bias": (0, head)}
    by_channel |= {"change": (0, head[: parent.design.frames * len(outputs)])}

    source, target = parent.state_dict(), model.state_dict()
    for i, block in enumerate(blocks):
        source |= parent.blocks[block - 1].state_dict(prefix=f"backbone.blocks.{i}.")
    if source["backbone.embed.weight"].shape[2:] != target["backbone.embed.weight"].shape[2:]:
        raise UserError(f"weights for a {parent.grid} grid do not fit {model.grid}; use data.py --grid {parent.grid}")
    for name, tensor in target.items():
        if name in by_channel:
            axis, pairs = by_channel[name]
            to, of = torch.tensor(pairs).T
            if name.startswith("backbone"):
                tensor.zero_()
            tensor.index_copy_(axis, to, source[name].index_select(axis, of))
        elif name not in ("static", "holes") and name in source:  # a deterministic parent has no noise weights
            tensor.copy_(source[name])
    release_waves(parent, model)


@torch.no_grad()
def release_waves(parent: Forecaster, model: Forecaster) -> None:
    """To its parent, a wave that stood still was a bias. If it moves now, it becomes one, and starts with no weight."""
    before, now = (net.clock(torch.tensor([0, 1001, 5003])).flatten(2) for net in (parent, model))  # (3, waves, points)
    was_still, is_still = ((maps == maps[0]).all(2).all(0) for maps in (before, now))
    embed = model.backbone.embed
    for wave in (was_still & ~is_still).nonzero().flatten().tolist():
        weight = embed.weight[:, wave - model.clock.size]  # the clock's maps come last
        embed.get_parameter("bias").add_(before[0, wave, 0] * weight.sum((1, 2)))
        weight.zero_()

"""The members that are written and scored: how many there are, whether they fit, and running them."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from model import Forecaster, roll_members
from support.errors import UserError
from support.hardware import check_fits, seed_from
from support.variables import NEVER_NEGATIVE
from workflow.placing import tokens

MEMBERS_AT_ONCE = 8


def floor(model: Forecaster) -> Tensor:
    """As (C, 1, 1): 0 for rain and humidity, and none for the rest."""
    lowest = torch.tensor([0.0 if channel.name in NEVER_NEGATIVE else -math.inf for channel in model.channels])
    return lowest.to(model.device, non_blocking=True)[:, None, None]


def run_members(
    model: Forecaster, past: Tensor, starts: np.ndarray, steps: int, members: int, seed: int
) -> Iterator[Tensor]:
    """Like `rollout`, but (B, members, C, H, W), and above the `floor`. A member follows its seed, start and number."""
    past, lowest = model.with_holes(past), floor(model)

    def group(own: range) -> Iterator[Tensor]:
        seeds = [seed_from(seed, int(start) % 2**32, member) for start in starts for member in own]
        time = torch.tensor(starts.repeat(len(own)), device=past.device)
        copies = past[:, None].expand(-1, len(own), *past.shape[1:]).flatten(0, 1)
        for frame in roll_members(model, copies, time, steps, seeds):
            yield model.with_holes(frame).maximum(lowest).unflatten(0, (-1, len(own)))

    groups = [group(range(members)[i : i + MEMBERS_AT_ONCE]) for i in range(0, members, MEMBERS_AT_ONCE)]
    return (torch.cat(frames, 1) for frames in zip(*groups, strict=True))


def ensemble_size(models: Iterable[Forecaster], members: int | None) -> int:
    noisy = any(model.design.is_ensemble for model in models)
    if members and members > 1 and not noisy:
        raise UserError("--members needs an ensemble model; make one with train.py --init-from RUN --ensemble 2")
    return members or (8 if noisy else 1)


def member_bytes(model: Forecaster, members: int, scored: bool) -> int:
    """The most memory that one start's forecast takes, besides the weights. A test holds this to what is measured."""
    points, design = math.prod(model.grid.shape), model.design
    frame, inputs = 4 * points * len(model.channels), 4 * points * model.backbone.embed.in_channels
    kept = frame * (model.history + 2 * design.frames + (15 if scored else 10))  # by every member, between passes
    features = design.dim * (16 * max(tokens(model), default=0) + 6 * points // design.patch**2)
    running = 3 * inputs + 3 * design.frames * frame + features * model.precision.itemsize
    return members * kept + (1 if design.dropout_ensemble else min(members, MEMBERS_AT_ONCE)) * running


def check_members(models: Sequence[Forecaster], members: int, starts: int, advice: str, scored: bool = False) -> None:
    """Refuse an ensemble that would not fit beside the weights of models that are in place."""
    if members > 1:
        need = sum(weight.nbytes for model in models for weight in model.parameters())
        need += starts * sum(
            member_bytes(model, members if model.design.is_ensemble else 1, scored) for model in models
        )
        check_fits(need, models[0].device, f"{members:,} members", advice)

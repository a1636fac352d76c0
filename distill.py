"""Distil a trained forecaster into one with fewer blocks.

    python distill.py --student-blocks 6                    from the newest run, by the best method here
    python distill.py --student-blocks 6 --recipe paper     block-wise distillation, as published
    Dropout is 0. Other defaults are those of the teacher's pretraining, at 0.3 of its rate for half as long.

The student has the teacher's design and normalisation. Its block i is anchored to a teacher's block,
and lives in that block's stage, where their features have one shape. Features are taken by hooks on
the blocks: a block is called even when drop path skips its layers, so they always line up.
train.py's loop does the training, and the student is an ordinary checkpoint.

By default the student starts as a copy of the teacher's anchor blocks, and then needs no feature loss;
docs/distill.md has the measurements.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train
from data import Store
from model import Forecaster, load
from support import cli, hardware, lineage, runs
from support.cli import COUNT, REAL, SHARE
from support.errors import UserError
from support.periods import spread
from support.processes import RANK
from support.variables import SYNTHETIC, labels, shown
from train import Loss

RECIPES: dict[str, dict[str, Any]] = dict(
    tuned=dict(start="teacher"),
    paper=dict(
        start="random", feature_weight=1e-2, feature_decay=0.995,
        loss="mse", optimizer="adamw", lr=5e-6, weight_decay=0.1, cooldown=0.0,
    ),
    scratch=dict(start="random"),
)  # fmt: skip
COPIED = 0.5, 0.3  # a student that starts from its teacher gets these shares of that one's length and rate
SIX_BLOCK_WEIGHTS = 1.0, 0.8, 0.6, 0.4, 1.0, 1.0
FIT_SAMPLES = 64  # for the regression start

flag = cli.flag_group("distillation")


@dataclass(frozen=True)
class Settings(train.Settings):
    teacher: str = flag("", "the model to distil (the newest finished run but for students)", metavar="CHECKPOINT")
    student_blocks: int = flag(0, "how many blocks the student has", type=COUNT, metavar="N")
    recipe: str = flag("tuned", "a set of defaults (tuned); scratch trains as the teacher did", choices=RECIPES)
    start: str = flag("teacher", "the student's first weights (teacher)", choices=("teacher", "random", "regression"))
    anchors: tuple[int, ...] = flag((), "a teacher's block for each student's (evenly spaced)", nargs="+", type=COUNT)
    block_weights: tuple[float, ...] = flag((), "one for each anchor (the paper's, or all 1)", nargs="+", type=REAL)
    feature_weight: float = flag(0.0, "of the feature loss at the first step; the paper's is 0.01 (0)", type=REAL)
    feature_decay: float = flag(1.0, "multiplies that weight each step; the paper's is 0.995 (1)", type=SHARE)


@contextmanager
def watching(modules: Sequence[nn.Module], inputs: bool = False) -> Iterator[list[Tensor]]:
    """A list that collects these modules' outputs, or their inputs, in the order that they run."""
    seen: list[Tensor] = []
    hooks = [m.register_forward_hook(lambda _, x, y: seen.append(x[0] if inputs else y)) for m in modules]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()


def one_step(model: Forecaster, frames: Tensor, times: Tensor) -> Tensor:
    """The forecast of the last of these frames from those before it."""
    return next(model.rollout(frames[:, :-1], times[:, -2], 1))


# ---- The student


def default_anchors(student_blocks: int, teacher_blocks: int) -> list[int]:
    """Teacher blocks, counted from 1: every eighth of FuXi's 48, for six."""
    return [math.ceil(i * teacher_blocks / student_blocks) for i in range(1, student_blocks + 1)]


def stages(model: Forecaster) -> np.ndarray:
    """The stage of each block."""
    return np.repeat(np.arange(len(model.design.depths)), model.design.depths)


def copy_teacher(student: Forecaster, teacher: Forecaster, anchors: Sequence[int]) -> None:
    """Give the student all of the teacher's weights outside the blocks, and the anchors as its blocks."""
    weights = {name: weight for name, weight in teacher.state_dict().items() if ".blocks." not in name}
    weights |= {name: own for name, own in student.state_dict().items() if name == "holes"}
    for i, anchor in enumerate(anchors):
        weights |= teacher.blocks[anchor - 1].state_dict(prefix=f"backbone.blocks.{i}.")
    student.load_state_dict(weights)


def least_squares(pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The (inputs, outputs) matrix that best maps each pair's (N, inputs) to its (N, outputs)."""
    gram = cross = torch.zeros((), dtype=torch.float64)
    for x, y in pairs:
        gram, cross = gram + x.double().T @ x.double(), cross + x.double().T @ y.double()
    ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)  # static fields come repeated
    return torch.linalg.solve(gram + ridge, cross).float()


@torch.no_grad()
def regression_start(student: Forecaster, teacher: Forecaster, store: Store) -> None:
    """Make the student the best linear imitation, patch by patch, of the teacher's 6-hour change.

    One fit puts that imitation into the first channels of the input projection. With the blocks
    made to start as the identity, a second fit has the head read it out of what arrives there. The
    time features start with zero weights: a fit to their slow waves runs wild after the training period.
    """
    net, device = student.backbone, student.device
    rows = spread(store.samples(student.record.periods.train, student.history, 1), FIT_SAMPLES)
    fields = net.embed.in_channels - student.clock.size
    patch: dict[str, Any] = dict(kernel_size=net.embed.kernel_size, stride=net.embed.stride)

    def pairs(module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """What the student's embedding or head takes in, and the teacher's change, with a row for each token."""
        for batch in store.batches(rows[:, None, None] + np.arange(1 - student.history, 2), device):
            with watching([teacher.backbone.head]) as changes, watching([module], inputs=True) as maps:
                one_step(teacher, *batch)
                one_step(student, *batch)
            change = changes[0].float()
            ones = torch.ones_like(change[:, :1])
            overlap = F.fold(F.unfold(ones, **patch), change.shape[2:], **patch)  # there, each patch gives its share
            x = maps[0].flatten(2) if module is net.head else F.unfold(maps[0][:, :fields], **patch)
            yield x[0].T, F.unfold(change / overlap, **patch)[0].T

    student.eval()
    net.clear_path()
    imitation = least_squares(pairs(net.embed))
    moments = torch.stack([(x @ imitation).T @ (x @ imitation) / len(x) for x, _ in pairs(net.embed)]).mean(0)
    powers, directions = torch.linalg.eigh(moments)  # in rising order
    keep = min(int((powers > 1e-6 * powers[-1]).sum()), student.design.dim)
    projection = (imitation @ directions / powers.sqrt())[:, len(powers) - keep :]  # channels of unit size
    net.embed.weight[:keep, :fields] = projection.T.reshape(keep, fields, *net.embed.kernel_size)
    net.embed.weight[:, fields:] = 0
    net.get_parameter("embed.bias")[:keep] = 0
    net.head.weight.copy_(least_squares(pairs(net.head)).reshape(net.head.weight.shape))
    net.get_parameter("head.bias").zero_()


def student_settings(teacher: Forecaster, store: Store, typed: dict[str, Any]) -> Settings:
    count, most = typed.get("student_blocks", 0), len(teacher.blocks)
    if not 1 <= count <= most:
        raise UserError(f"give --student-blocks, from 1 to the teacher's {most}")
    pretraining, recipe = teacher.record.pretraining, RECIPES[typed.get("recipe", Settings.recipe)]
    copied = typed.get("start", recipe["start"]) == "teacher"
    steps, (length, rate) = pretraining["steps"], COPIED if copied else (1, 1)
    settings = Settings.merge(
        lineage.inherited_flags(teacher, store),
        dict(steps=math.ceil(length * steps)) if steps else dict(epochs=length * pretraining["epochs"]),
        dict(lr=rate * pretraining["lr"], warmup=None if copied else pretraining["warmup"], dropout=0.0),
        dict(anchors=default_anchors(count, most), block_weights=SIX_BLOCK_WEIGHTS if count == 6 else [1.0] * count),
        recipe,
        typed=typed,
    )
    anchors = list(settings.anchors)
    if len(anchors) != count or anchors != sorted(set(anchors)) or anchors[-1] > most:
        raise UserError(f"--anchors takes {count} rising block numbers, from 1 to {most}")
    if len(settings.block_weights) != count:
        raise UserError(f"--block-weights takes {count} weights, one for each student block")
    return settings


def new_student(teacher: Forecaster, store: Store, settings: Settings) -> Forecaster:
    if teacher.design.is_ensemble:
        raise UserError("the teacher is an ensemble; distil its parent, then fine-tune the student with --ensemble")
    variables = store.channels, list(lineage.static_fields(store, teacher))
    if variables != (teacher.channels, teacher.statics) or not store.grid.matches(teacher.grid):
        raise UserError(f"{store.path} differs from the teacher's grid or variables; fine-tune the teacher on it first")
    depths = np.bincount(stages(teacher)[np.array(settings.anchors) - 1], minlength=len(teacher.design.depths))
    design = replace(settings.design(teacher.design), depths=tuple(depths.tolist()))
    student = train.build(design, store, settings, teacher)
    student.record.student, student.record.teacher = True, identity(teacher)
    for name in ("mean", "std", "change"):
        student.get_buffer(name).copy_(teacher.get_buffer(name))
    if settings.start == "teacher":
        copy_teacher(student, teacher, settings.anchors)
    elif settings.start == "regression":
        device = hardware.pick_device(settings.device)
        regression_start(student.to(device), teacher.place(device, settings.precision), store)
        teacher.cpu()
    return student


def identity(teacher: Forecaster) -> list[float]:
    return [teacher.record.step, teacher.record.seconds]


# ---- The loss


def feature_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The weighted mean over anchors of the squared distance between layer-normed features."""
    normed = ([F.layer_norm(x.float(), x.shape[-1:]) for x in pair] for pair in zip(student, teacher, strict=True))
    return torch.stack([weight * F.mse_loss(a, b) for weight, (a, b) in zip(weights, normed, strict=True)]).mean()


def distillation_loss(
    teacher: Forecaster, settings: Settings, student: Forecaster, loss: Loss, frames: Tensor, times: Tensor, step: int
) -> Tensor:
    with watching(student.blocks) as features:
        forecast = one_step(student, frames, times)
    total = loss(forecast, frames[:, -1])
    if not settings.feature_weight:
        return total
    with torch.no_grad(), watching([teacher.blocks[anchor - 1] for anchor in settings.anchors]) as targets:
        one_step(teacher, frames, times)
    weight = settings.feature_weight * settings.feature_decay**step
    return total + weight * feature_loss(features, targets, settings.block_weights)


# ---- The command


@torch.no_grad()
def compare(teacher: Forecaster, student: Forecaster, store: Store) -> str:
    """Teacher beside student: size, speed, and the 6-hour RMSE on the validation period."""
    models, device = (teacher.eval(), student.eval()), student.device
    rows = {
        "blocks": [f"{len(model.blocks)}" for model in models],
        "parameters": [f"{model.size():,}" for model in models],
        "ms per forecast step": [f"{1000 * model.step_seconds():.1f}" for model in models],
    }
    if (samples := train.validation_rows(student, store, 1)) is not None:
        area = Loss(student, "mse", []).area
        total = torch.zeros(2, len(student.channels), device=device)
        for frames, times in store.batches(samples[:, None], device):
            errors = torch.cat([one_step(model, frames, times) - frames[:, -1] for model in models])
            total += (errors.square().where(area > 0, 0) * area).mean((2, 3))  # holes have no area
        rmse = (total / len(samples)).sqrt()
        for i in shown(channels := student.channels):
            rows[f"6 h validation RMSE, {labels(channels)[i]} ({channels[i].units})"] = [f"{x:.5g}" for x in rmse[:, i]]
    width = max(map(len, rows))
    lines = [f"{title:{width}}{a:>16}{b:>16}" for title, (a, b) in {"": ["teacher", "student"], **rows}.items()]
    return "\n".join([*lines, SYNTHETIC] if store.synthetic else lines)


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse_flags(Settings, __doc__, argv, leave_out=("fine-tuning", "model"), show_defaults=False)
    if "teacher" in typed:
        typed["teacher"] = str(Path(typed["teacher"]).resolve())
    with runs.run_folder(typed) as out:
        typed["out"] = out
        if runs.has_begun(out, typed.get("resume", False)):
            student, store, settings = runs.resumed(Settings, typed)
            teacher = load(settings.teacher)
            if student.record.teacher != identity(teacher):
                raise UserError(f"{settings.teacher} has changed since {out} began; put it back, or start a new run")
        else:
            typed["teacher"] = typed.get("teacher") or str(Path(runs.newest_run(students=False)).resolve())
            teacher = load(typed["teacher"])
            store = Store(typed.get("data", teacher.record.store))
            settings = student_settings(teacher, store, typed)
            student = new_student(teacher, store, settings)

        device = hardware.pick_device(settings.device)
        if settings.feature_weight:  # otherwise no loss needs the teacher, and it stays off the device
            teacher.place(device, settings.precision)
            teacher.speed_up(settings.compile, student.record.steps * settings.passes_per_step, settings.batch_size)
        train.fit(student, store, settings, partial(distillation_loss, teacher, settings))
        if RANK == 0:
            print(compare(teacher.place(device, settings.precision), student.place(device, settings.precision), store))


if __name__ == "__main__":
    cli.command(main)

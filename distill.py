"""Distil a trained forecaster into one with fewer blocks.

    python distill.py --student-blocks 6                    from the newest run, by the best method here
    python distill.py --student-blocks 6 --recipe paper     block-wise distillation, as published
    Dropout is 0. Other defaults are those of the teacher's pretraining, with 0.6 of its samples and of its rate.

The student has the teacher's design and normalisation. Its block i is anchored to a teacher's block,
and lives in that block's stage, where their features have one shape. Features are taken by hooks on
the blocks: a block is called even when drop path skips its layers, so they always line up.
train.py's loop does the training, and the student is an ordinary checkpoint.

By default the student starts as a copy of the teacher's anchor blocks, and then needs no feature loss. It
gives two frames a pass, and ends on rollouts. If the store is short, it learns from the teacher's own
forecasts. docs/results.md has the measurements.
"""

import math
import shutil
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
from support import cli, hardware
from support.cli import COUNT, REAL, SHARE, WHOLE
from support.errors import UserError
from support.periods import STEP, spread
from support.processes import RANK
from train import LESS_MEMORY, Loss
from workflow import building, lineage, runs, trajectories
from workflow.members import floor, run_members
from workflow.placing import place_from, speed_up, twin

RECIPES: dict[str, dict[str, Any]] = dict(
    tuned=dict(start="teacher", made_frames=None),
    paper=dict(
        start="random", feature_weight=1e-2, feature_decay=0.995, frames=1,
        loss="mse", optimizer="adamw", lr=5e-6, weight_decay=0.1, cooldown=0.0,
    ),
    scratch=dict(start="random"),
)  # fmt: skip
SIX_BLOCK_WEIGHTS = 1.0, 0.8, 0.6, 0.4, 1.0, 1.0
FIT_SAMPLES = 64  # for the regression start
SEASON = 14 * 24  # hours: states further apart are not mixed
BLOWN_UP = 20  # standard deviations: a trajectory is dropped if a channel's largest anomaly grows by more

flag = cli.flag_group("distillation")


@dataclass(frozen=True)
class Settings(train.Settings):
    teacher: str = flag("", "the model to distil (the newest finished run but for students)", metavar="CHECKPOINT")
    student_blocks: int = flag(0, "how many blocks the student has", type=COUNT, metavar="N")
    recipe: str = flag("tuned", "a set of defaults (tuned); scratch trains as the teacher did", choices=RECIPES)
    frames: int = flag(1, "6-hourly frames from one pass (2, or the teacher's)", type=cli.FRAMES, metavar="K")
    made_frames: int | None = flag(0, "for the teacher to make, or 0 (if the store is short)", type=WHOLE, metavar="N")
    rollout: tuple[int, int] = flag((1, 1), "MIN:MAX to end on (the teacher's, or two passes)", type=cli.rollout_range)
    rollout_share: float = flag(1.0, "the last share of the run, on rollouts (0.1)", type=SHARE, metavar="X")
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
    """The forecast of the first of these frames after the model's history."""
    return next(model.rollout(frames[:, : model.history], times[:, model.history - 1], 1))


# ---- The student


def default_anchors(student_blocks: int, teacher_blocks: int) -> list[int]:
    """Teacher blocks, counted from 1: every eighth of FuXi's 48, for six."""
    return [math.ceil(i * teacher_blocks / student_blocks) for i in range(1, student_blocks + 1)]


def stages(model: Forecaster) -> np.ndarray:
    """The stage of each block."""
    return np.repeat(np.arange(len(model.design.depths)), model.design.depths)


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
            change = changes[0][:, : len(student.channels)].float().repeat(1, student.design.frames, 1, 1)
            ones = torch.ones_like(change[:, :1])
            overlap = F.fold(F.unfold(ones, **patch), change.shape[2:], **patch)  # there, each patch gives its share
            x = maps[0].flatten(2) if module is net.head else F.unfold(maps[0][:, :fields], **patch)
            yield x[0].T, F.unfold(change / overlap, **patch)[0].T  # (tokens, inputs), (tokens, a patch's outputs)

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
    share, frames = lineage.RELEARN if copied else 1, typed.get("frames", max(2, teacher.design.frames))
    settings = Settings.merge(
        lineage.inherited_flags(teacher, store),
        dict(rollout_share=lineage.ROLLOUT_SHARE),
        dict(lr=share * pretraining["lr"], warmup=None if copied else pretraining["warmup"], dropout=0.0),
        lineage.relearning(teacher, frames) if recipe is RECIPES["tuned"] else {},
        dict(anchors=default_anchors(count, most), block_weights=SIX_BLOCK_WEIGHTS if count == 6 else [1.0] * count),
        recipe,
        typed=typed,
    )
    if not typed.keys() & {"steps", "epochs"}:
        steps = math.ceil(share * lineage.pretraining_samples(teacher) / settings.samples_per_step)
        settings = replace(settings, steps=steps)
    anchors = list(settings.anchors)
    if len(anchors) != count or anchors != sorted(set(anchors)) or anchors[-1] > most:
        raise UserError(f"--anchors takes {count} rising block numbers, from 1 to {most}")
    if len(settings.block_weights) != count:
        raise UserError(f"--block-weights takes {count} weights, one for each student block")
    return settings


def new_student(teacher: Forecaster, store: Store, settings: Settings) -> Forecaster:
    if teacher.design.is_ensemble:
        raise UserError("the teacher is an ensemble; distil its parent, then fine-tune the student with --ensemble")
    variables = store.channels, list(building.static_fields(store, teacher))
    if variables != (teacher.channels, teacher.statics) or not store.grid.matches(teacher.grid):
        raise UserError(f"{store.path} differs from the teacher's grid or variables; fine-tune the teacher on it first")
    depths = np.bincount(stages(teacher)[np.array(settings.anchors) - 1], minlength=len(teacher.design.depths))
    design = replace(settings.design(teacher.design), depths=tuple(depths.tolist()))
    student = building.build(design, store, settings, teacher)
    student.record.student, student.record.teacher = True, identity(teacher)
    for name in ("mean", "std", "change"):
        own, taught = student.get_buffer(name), teacher.get_buffer(name)
        own[: len(taught)] = taught[: len(own)]  # they may differ in frames
    if settings.start == "teacher":
        lineage.adapt(teacher, student, settings.anchors)
    elif settings.start == "regression":
        device = hardware.pick_device(settings.device)
        regression_start(student.to(device), twin(teacher).place(device, settings.precision), store)
    return student


def identity(teacher: Forecaster) -> list[Any]:
    return [teacher.record.step, teacher.record.seconds, teacher.identity]


# ---- The data that a teacher makes


def varied_start(store: Store, starts: np.ndarray, history: int, rng: np.random.Generator) -> tuple[Tensor, int]:
    """A state that might have been, as (history, C, H, W), and its time.

    One of the `starts` is mixed with two others of its season and its hour of day. The three shares sum
    to 1, and so do their squares, so the mix keeps both the mean and the variance of real weather.
    """
    row = rng.choice(starts)
    apart = np.abs(store.times[starts] - store.times[row])
    others = rng.permutation(starts[(apart > 0) & (apart <= SEASON) & (apart % 24 == 0)])
    states = store.read(np.array([row, *others, row, row])[:3, None] + np.arange(1 - history, 1))  # (3, T, C, H, W)
    angle = rng.uniform(-math.pi / 3, math.pi / 3)  # at 0 it is the first state alone
    shares = (1 + 2 * torch.cos(angle + 2 * math.pi / 3 * torch.arange(3))) / 3
    return torch.tensordot(shares, states, 1), int(store.times[row])


@torch.no_grad()
def trajectory(
    teacher: Forecaster, store: Store, starts: np.ndarray, rng: np.random.Generator, steps: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """The times and frames of a varied start and the teacher's forecast from it; None if that blows up."""
    past, time = varied_start(store, starts, teacher.history, rng)
    past = teacher.with_holes(past.to(teacher.device)).maximum(floor(teacher))
    frames = torch.cat([past, *(x[0] for x in run_members(teacher, past[None], np.array([time]), steps, 1, 0))])
    size = ((frames - teacher.mean[: len(teacher.channels)]) / teacher.scale).abs()
    largest = size.where(past[-1].isfinite(), 0).amax((2, 3))  # (T, C), but for the holes
    if not (largest <= largest[: len(past)].amax(0) + BLOWN_UP).all():  # NaN fails this too
        return None
    return time + STEP * np.arange(1 - len(past), steps + 1), frames.cpu().numpy()


# ---- The loss


def feature_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The weighted mean over anchors of the squared distance between layer-normed features."""
    normed = ([F.layer_norm(x.float(), x.shape[-1:]) for x in pair] for pair in zip(student, teacher, strict=True))
    return torch.stack([weight * F.mse_loss(a, b) for weight, (a, b) in zip(weights, normed, strict=True)]).mean()


def distillation_loss(
    teacher: Forecaster, settings: Settings, student: Forecaster, loss: Loss, frames: Tensor, times: Tensor, step: int
) -> Tensor:
    """The forecast's loss, plus the feature loss of the first pass."""
    with watching(student.blocks) as features:
        total = train.rollout_loss(student, loss, frames, times)
    with torch.no_grad(), watching([teacher.blocks[anchor - 1] for anchor in settings.anchors]) as targets:
        one_step(teacher, frames, times)
    weight = settings.feature_weight * settings.feature_decay**step
    return total + weight * feature_loss(features[: len(targets)], targets, settings.block_weights)


# ---- The command


def teach(teacher: Forecaster, student: Forecaster, store: Store, settings: Settings) -> None:
    """Make the data if need be, and train. The teacher is on the device only while it is needed."""
    made, objective = None, None
    if settings.made_frames and not student.record.finished:
        maker = place_from(settings.teacher, twin(teacher), settings.device, settings.precision)
        starts = store.samples(student.record.periods.train, student.history, 0)
        made = trajectories.write(partial(trajectory, maker, store, starts), maker, student, store, settings)
        del maker
    if settings.feature_weight:
        teacher = place_from(settings.teacher, twin(teacher), settings.device, settings.precision)
        speed_up(teacher, settings.compile, student.record.steps * settings.passes_per_step, settings.batch_size)
        objective = partial(distillation_loss, teacher, settings)
    train.fit(student, store, settings, objective, made)
    if RANK == 0:
        shutil.rmtree(Path(settings.out, runs.MADE), ignore_errors=True)


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse_flags(Settings, __doc__, argv, leave_out=("fine-tuning", "model"), show_defaults=False)
    if "teacher" in typed:
        typed["teacher"] = str(Path(typed["teacher"]).resolve())
    with runs.run_folder(typed) as (out, resuming):
        typed["out"] = out
        if resuming:
            student, store, settings = runs.resumed(Settings, typed)
            teacher = load(settings.teacher)
            if student.record.teacher not in (identity(teacher), identity(teacher)[:2]):  # 0.2.0 kept two
                raise UserError(f"{settings.teacher} has changed since {out} began; put it back, or start a new run")
        else:
            typed["teacher"] = typed.get("teacher") or str(Path(runs.newest_run(students=False)).resolve())
            teacher = load(typed["teacher"])
            store = Store(typed.get("data") or runs.store_of(teacher, typed["teacher"]))
            settings = student_settings(teacher, store, typed)
            student = new_student(teacher, store, settings)
            if settings.made_frames is None:
                settings = replace(settings, made_frames=trajectories.default_frames(student, store, settings))
                student.record.settings = runs.kept(settings)

        teach(teacher, student, store, settings)
        del student
        if RANK == 0:
            from evaluate import compare  # only now, as it brings the readers of files

            teacher = place_from(settings.teacher, teacher, settings.device, settings.precision)
            compare(teacher, place_from(out, load(out), settings.device, settings.precision), store)


if __name__ == "__main__":
    cli.command(main, LESS_MEMORY)

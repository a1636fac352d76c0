"""Distil a trained forecaster into one with fewer blocks.

    python distill.py --student-blocks 6                    from the newest run, by the best method here
    python distill.py --student-blocks 6 --recipe paper     block-wise distillation, as published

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
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import flags
import train
from bench import forecast_seconds
from data import SYNTHETIC, Period, Store, UserError, command, number, spread
from evaluate import label, shown
from flags import Args
from hardware import pick_device
from model import Forecaster, Otter, load, newest_run
from train import Loss

RECIPES = dict(
    tuned=dict(start="teacher", feature_weight=0.0, feature_decay=1.0),
    paper=dict(
        start="random", feature_weight=1e-2, feature_decay=0.995,
        loss="mse", optimizer="adamw", lr=5e-6, weight_decay=0.1, cooldown=0.0,
    ),
    scratch=dict(start="random", feature_weight=0.0, feature_decay=1.0),
)  # fmt: skip
SIX_BLOCK_WEIGHTS = [1.0, 0.8, 0.6, 0.4, 1.0, 1.0]
FIT_SAMPLES = 64  # for the regression start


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
    net, device = student.backbone, student.scale.device
    period = Period.parse(student.info["periods"]["train"])
    rows = spread(train.samples_in(store, period, student.history, 1), FIT_SAMPLES)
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
    if isinstance(net, Otter):  # clear the path from the embedding to the head; FuXi's blocks start clear
        for name, weight in net.named_parameters():
            if name.startswith(("position.", "fuse.1.")) or ".out." in name:
                weight.zero_()
        net.get_parameter("fuse.1.weight")[:, student.design.dim :, 0, 0].fill_diagonal_(1)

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


def new_student(teacher: Forecaster, args: Args) -> tuple[Forecaster, Store]:
    count, most = args.student_blocks, len(teacher.blocks)
    if not count or count > most:
        raise UserError(f"give --student-blocks, from 1 to the teacher's {most}")
    if teacher.design.noise:
        raise UserError("the teacher is an ensemble; distil its parent, then fine-tune the student with --ensemble")
    weights = SIX_BLOCK_WEIGHTS if count == 6 else [1.0] * count
    flags.fill(args, dict(recipe="tuned", dropout=0.0, anchors=default_anchors(count, most), block_weights=weights))
    if len(args.anchors) != count or args.anchors != sorted(set(args.anchors)) or args.anchors[-1] > most:
        raise UserError(f"--anchors takes {count} rising block numbers, from 1 to {most}")
    if len(args.block_weights) != count:
        raise UserError(f"--block-weights takes {count} weights, one for each student block")
    pretraining = teacher.info["pretraining"]
    flags.fill(args, RECIPES[args.recipe], {flag: pretraining[flag] for flag in ("steps", "epochs", "cooldown")})
    flags.fill(args, dict(lr=pretraining["lr"] * (0.3 if args.start == "teacher" else 1)))
    store = Store(args.data or teacher.info["store"])
    flags.inherit(args, teacher, store)
    if (store.channels, store.statics) != (teacher.channels, teacher.statics) or not store.grid.matches(teacher.grid):
        raise UserError(f"{store.path} differs from the teacher's grid or variables; fine-tune the teacher on it first")

    depths = np.bincount(stages(teacher)[np.array(args.anchors) - 1], minlength=len(teacher.design.depths))
    design = replace(teacher.design, depths=tuple(depths.tolist()), dropout=args.dropout, drop_path=args.drop_path)
    student = train.build(design, store, args, teacher)
    student.info["student"] = True
    for name in ("mean", "std", "change"):
        student.get_buffer(name).copy_(teacher.get_buffer(name))
    if args.start == "teacher":
        copy_teacher(student, teacher, args.anchors)
    elif args.start == "regression":
        device = pick_device(args.device)
        regression_start(student.to(device), teacher.place(device, args.precision), store)
    return student, store


# ---- The loss


def feature_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The weighted mean over anchors of the squared distance between layer-normed features."""
    normed = ([F.layer_norm(x.float(), x.shape[-1:]) for x in pair] for pair in zip(student, teacher, strict=True))
    return torch.stack([weight * F.mse_loss(a, b) for weight, (a, b) in zip(weights, normed, strict=True)]).mean()


def distillation_loss(
    teacher: Forecaster, args: Args, student: Forecaster, loss: Loss, frames: Tensor, times: Tensor, step: int
) -> Tensor:
    with watching(student.blocks) as features:
        forecast = one_step(student, frames, times)
    total = loss(forecast, frames[:, -1])
    if not args.feature_weight:
        return total
    with torch.no_grad(), watching([teacher.blocks[anchor - 1] for anchor in args.anchors]) as targets:
        one_step(teacher, frames, times)
    return total + args.feature_weight * args.feature_decay**step * feature_loss(features, targets, args.block_weights)


# ---- The command


@torch.no_grad()
def compare(teacher: Forecaster, student: Forecaster, store: Store) -> str:
    """Teacher beside student: size, speed, and the 6-hour RMSE on the validation period."""
    models, device = (teacher.eval(), student.eval()), student.scale.device
    rows = {
        "blocks": [f"{len(model.blocks)}" for model in models],
        "parameters": [f"{model.size():,}" for model in models],
        "ms per forecast step": [f"{1000 * forecast_seconds(model):.1f}" for model in models],
    }
    if student.info["periods"]["val"]:
        samples, area = train.validation_rows(student, store, 1), torch.tensor(store.grid.area(), device=device)
        squares = [
            torch.cat([((one_step(model, frames, times) - frames[:, -1]) ** 2 * area).mean((2, 3)) for model in models])
            for frames, times in store.batches(samples[:, None], device)
        ]
        rmse = torch.stack(squares).mean(0).sqrt()
        for i in shown(channels := student.channels):
            rows[f"6 h validation RMSE, {label(channels[i])} ({channels[i].units})"] = [f"{x:.5g}" for x in rmse[:, i]]
    width = max(map(len, rows))
    lines = [f"{title:{width}}{a:>16}{b:>16}" for title, (a, b) in {"": ["teacher", "student"], **rows}.items()]
    return "\n".join(lines + [SYNTHETIC] * store.synthetic)


def main(argv: Sequence[str] | None = None) -> None:
    parser, real = flags.run_flags(__doc__, {}), number(float, 0)
    parser.epilog = "Dropout is 0. Other defaults are those of the teacher's pretraining, at 0.3 of its rate."
    add = flags.flag_group(parser, "distillation", RECIPES["tuned"])
    add("--teacher", "the model to distil (the newest finished run that is not a student)", metavar="CHECKPOINT")
    add("--student-blocks", "how many blocks the student has", type=number(int, 1), metavar="N")
    add("--recipe", "where the defaults come from (tuned); scratch trains as the teacher did", choices=list(RECIPES))
    add("--start", "the student's first weights; the paper's are random", choices=("teacher", "random", "regression"))
    add("--anchors", "the teacher's block for each of the student's (evenly spaced)", nargs="+", type=number(int, 1))
    add("--block-weights", "each anchor's weight (1 0.8 0.6 0.4 1 1 for six, else all 1)", nargs="+", type=real)
    add("--feature-weight", "of the feature loss at the first step; the paper's is 0.01 (0)", type=real)
    add("--feature-decay", "multiplies that weight each step; the paper's is 0.995", type=number(float, 0, 1))
    args = flags.parse(parser, argv)
    args.teacher = args.teacher and str(Path(args.teacher).resolve())
    with train.run_folder(args):
        begun = train.resumed(args)
        args.teacher = args.teacher or str(Path(newest_run(students=False)).resolve())
        teacher, device = load(args.teacher).requires_grad_(False), pick_device(args.device)
        identity = [teacher.info["step"], teacher.info["seconds"]]
        student, store = begun or new_student(teacher, args)
        if student.info.setdefault("teacher", identity) != identity:
            raise UserError(f"{args.teacher} has changed since {args.out} began; put it back, or start a new run")
        teacher.place(device, args.precision)
        train.fit(student, store, args, partial(distillation_loss, teacher, args))
        if train.RANK == 0:
            print(compare(teacher, student.place(device, args.precision), store))


if __name__ == "__main__":
    command(main)

"""Train a forecaster: pretraining, fine-tuning and resuming, all in one loop.

    python train.py                                    the paper's Base run; with no data, the demo
    python train.py --init-from RUN --rollout 4:12     rollout fine-tuning
    python train.py --resume --out RUN                 continue a run that was stopped

A step's samples, rate, horizon and random numbers follow from the seed and the step's number alone,
so resuming needs only the weights and the optimisers' state. The defaults below are Otter Base's.
Recipes, backbones and parents are tables of other defaults, and `merge` lays one over another.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from data import DEFAULT_STORE, Store
from model import BACKBONES, Design, Forecaster, load, roll_members
from muon import Muon
from support import cli, hardware, processes
from support.cli import CHANCE, COUNT, REAL, SHARE, WHOLE, as_typed, flag_group, number
from support.errors import UserError
from support.grids import parse_region, weights_in
from support.processes import RANK, WORLD
from support.variables import Channel, is_named
from workflow import lineage, runs, toy
from workflow.building import LESS_MEMORY, build
from workflow.placing import speed_up, twin
from workflow.progress import reporting

# ---- The flags

run, one_step, schedule, tuning, network = map(flag_group, ("run", "one step", "schedule", "fine-tuning", "model"))


@dataclass(frozen=True)
class Settings:
    data: str | None = run(None, f"the store (a parent's, else {DEFAULT_STORE}, else the demo)", metavar="STORE")
    train: str | None = run(None, "training period, such as 1979:2019 or 2025-12-01:2026-01-24", metavar="P")
    val: str | None = run(None, "validation period", metavar="P")
    out: str = run("", "the run's folder (a new one in runs/)", metavar="RUN")
    resume: bool = run(False, "continue the run in --out, or start it if there is none")
    save_every: int | None = run(None, "steps between saves, besides every 25 minutes", type=COUNT)
    val_every: int | None = run(None, "steps between validations (a fifth of the run, at most 1000)", type=COUNT)
    seed: int = run(0, "seeds the weights, the order of samples and dropout (0)", type=number(int, 0, 2**63 - 1))

    device: str | None = one_step(None, "cpu, cuda or cuda:N (cuda if there is one)", metavar="D")
    precision: str | None = one_step(None, "of the backbone (half, where it is native)", choices=hardware.PRECISIONS)
    compile: bool | None = one_step(None, "use torch.compile (on a GPU, if the run repays it)")
    low_memory: bool = one_step(False, "recompute activations, and by default split a step into single samples")
    batch_size: int = one_step(4, "samples in one forward pass", type=COUNT)
    accum: int = one_step(4, "forward passes in one optimiser step", type=COUNT)
    optimizer: str = one_step("muon", "muon-all takes the convolutions too", choices=("muon", "muon-all", "adamw"))
    dropout: float = one_step(Design.dropout, "on the feed-forward hidden values and attention's output", type=CHANCE)
    drop_path: float = one_step(Design.drop_path, "chance of skipping a layer; in FuXi, the last one", type=CHANCE)

    epochs: float = schedule(20, "length in passes over the training period", type=COUNT)
    steps: int | None = schedule(None, "length in optimiser steps, instead of --epochs", type=COUNT)
    lr: float = schedule(2e-4, "peak learning rate", type=REAL)
    warmup: int | None = schedule(None, "warm-up steps (500, or a tenth of a shorter run)", type=WHOLE)
    final_lr: float = schedule(0.01, "the share of --lr at which the schedule ends", type=SHARE)
    cooldown: float = schedule(0.0, "no cosine: hold the rate, then lower it over this share of the run", type=SHARE)
    weight_decay: float = schedule(0.1, "decoupled, on every weight", type=REAL)
    clip: float = schedule(10.0, "largest gradient norm", type=number(float, 1e-6))
    loss: str = schedule("rmse", "rmse, l1, mse, or a name that you add to LOSSES", metavar="NAME")
    loss_weights: tuple[str, ...] = schedule((), "a variable's total, such as msl=1", nargs="+", type=cli.loss_weight)

    init_from: str | None = tuning(None, "start from this model, with its store and design", metavar="CHECKPOINT")
    rollout: tuple[int, int] = tuning((1, 1), "MIN:MAX; train on rollouts that grow so long", type=cli.rollout_range)
    region: tuple[str, ...] = tuning((), "S N W E; give this box half of the loss's weight", nargs="+", metavar="X")
    ensemble: int = tuning(1, "train this many members on the fair CRPS", type=number(int, 2))

    recipe: str | None = network(None, "a set of defaults (paper; the demo uses tuned)", choices=("paper", "tuned"))
    arch: str = network(Design.arch, "the backbone, which brings its own defaults", choices=BACKBONES)
    dim: int = network(Design.dim, "width of a token", type=COUNT)
    depths: tuple[int, ...] = network(Design.depths, "blocks per stage (1 4 1)", nargs="+", type=WHOLE)
    heads: int = network(Design.heads, "attention heads", type=COUNT)
    window: int = network(Design.window, "side of a window, in tokens (from the grid; 15 on 240x121)", type=COUNT)
    patch: int = network(Design.patch, "side of a token, in grid points", type=COUNT)
    ffn: str = network(Design.ffn, "the feed-forward network", choices=("swiglu", "gelu"))
    position: str = network(Design.position, "absolute position features", choices=("fourier", "harmonics"))
    rope: bool = network(Design.rope, "rotary positions within windows")
    mask_poles: bool = network(Design.mask_poles, "stop shifted windows from joining the two poles")
    clock: str = network(Design.clock, "how the model is told the time", choices=("fourier", "solar", "none"))
    scaled_head: bool = network(Design.scaled_head, "start the head at zero, in units of the 6-hour change")
    tendencies: bool = network(Design.tendencies, "give the older frames as 6-hour changes")
    qk_norm: bool = network(Design.qk_norm, "normalise Otter's queries and keys")
    frames: int = network(Design.frames, "6-hourly frames from one pass", type=cli.FRAMES, metavar="K")
    noise: int = Design.noise
    rollout_share: float = 1.0  # a student or a conversion rolls out only in this last share of its run

    @classmethod
    def merge(cls, *tables: dict[str, Any], typed: dict[str, Any]) -> Self:
        """Each table overrides those before it, and what the user typed overrides them all."""
        flags: dict[str, Any] = {}
        for table in [*tables, typed]:
            if "epochs" in table:
                flags["steps"] = None  # unless this table has that too
            flags |= {name: tuple(value) if isinstance(value, list) else value for name, value in table.items()}
        if typed.get("low_memory") and not typed.keys() & {"batch_size", "accum"}:
            flags |= dict(batch_size=1, accum=flags.get("batch_size", cls.batch_size) * flags.get("accum", cls.accum))
        if flags.get("loss", cls.loss) not in LOSSES:
            raise UserError(f"there is no --loss {flags['loss']}; choose from {', '.join(LOSSES)}")
        flags["depths"] = BACKBONES[flags.get("arch", cls.arch)].stages(flags.get("depths", cls.depths))
        return cls(**flags)

    def design(self, parent: Design | None = None) -> Design:
        """What the model flags say. The design's other fields stay as a parent has them."""
        base = parent or Design()
        return replace(base, **{name: value for name, value in vars(self).items() if name in vars(base)})

    @property
    def longest(self) -> int:
        """The most frames that follow a sample's history."""
        return max(self.frames, self.rollout[1])

    @property
    def ahead(self) -> int:
        """Those that follow it in validation, and where samples are counted: a last stage is left aside."""
        return self.longest if self.rollout_share == 1 else self.frames

    def first_rollout(self, steps: int) -> int:
        return int(steps * (1 - self.rollout_share))

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accum

    @property
    def passes_per_step(self) -> int:
        """How many forward passes each process makes. Together they keep the step's samples."""
        if self.samples_per_step % WORLD:
            raise UserError(f"{WORLD} processes cannot share --batch-size x --accum = {self.samples_per_step} samples")
        share = self.samples_per_step // WORLD
        return share // math.gcd(share, self.batch_size)


TUNED = dict(
    clock="solar", scaled_head=True, tendencies=True, qk_norm=True, position="harmonics", dropout=0.0, drop_path=0.0,
    optimizer="muon-all", cooldown=0.4, frames=2,
)  # fmt: skip
ENSEMBLE = dict(noise=32, loss="crps", dropout=0.0, drop_path=0.0)  # the noise alone must make the spread
ROLLOUT = dict(epochs=1, batch_size=1, accum=1, warmup=0, final_lr=0.0)
DEMO = dict(dim=48, steps=500, batch_size=4, accum=1, lr=1e-2)
DEMO_ROLLOUT = dict(steps=80, lr=1e-3, val_every=1000)
DEMO_WIDEST, DEMO_HEAD = 512, 16  # the widest network that is still a demo, and the width of one of its heads
LOSS_SCALE, DOUBLE_EVERY = 2.0**14, 1000  # float16's first loss scale, and the steps between tries of a larger one
UPDATE_ELEMENTS = 2**27  # weights whose float32 gradients are alive at once


# ---- The loss


def fair_crps(errors: Tensor) -> Tensor:
    """The CRPS from the members' errors (B, M, ...), unbiased at any M. For one member, the absolute error."""
    members = errors.size(1)
    score = errors.abs().mean(1)
    for i in range(1, members):
        score = score - (errors[:, :i] - errors[:, i : i + 1]).abs().sum(1) / (members * (members - 1))
    return score


def mse(error: Tensor, area: Tensor) -> Tensor:  # (B, M, C, H, W) to (B, C), as for every loss
    return (error.square().mean(1) * area).mean((2, 3))


def rmse(error: Tensor, area: Tensor) -> Tensor:
    return (mse(error, area) + 1e-12).sqrt()  # the root's slope is infinite at 0


def crps(error: Tensor, area: Tensor) -> Tensor:
    return (fair_crps(error) * area).mean((2, 3))


LOSSES = dict(rmse=(rmse, "sum"), crps=(crps, "sum"), l1=(crps, "mean"), mse=(mse, "mean"))  # and how channels join


def channel_weights(channels: Sequence[Channel], overrides: Sequence[str], uniform: bool) -> Tensor:
    """A variable weighs 1 on levels, shared in proportion to pressure; 2 m temperature 1; others 0.1.

    With `uniform`, as FuXi has it, every channel weighs 1. An override NAME=W sets a variable's total.
    """
    names = np.array([channel.name for channel in channels])
    weights = np.array([1.0 if uniform else channel.level or 1.0 for channel in channels])
    totals = {c.name: 1.0 if c.level or c.name == "2m_temperature" else 0.1 for c in channels if not uniform}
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
    """Each channel's area-weighted error, in standard deviations; then a weighted sum or mean over channels."""

    def __init__(self, model: Forecaster, kind: str, overrides: Sequence[str], region: Sequence[str] = ()) -> None:
        super().__init__()
        self.by_channel, joined_by = LOSSES[kind]
        self.scale, self.holes = nn.Buffer(model.scale), model.holes
        area = torch.tensor(model.grid.area(), dtype=torch.float32, device=model.device)
        if region:
            area = (area + area.new_tensor(weights_in(model.grid, parse_region(region)))) / 2
        if self.holes is not None:
            area = area * ~self.holes / (area * ~self.holes).mean((1, 2), keepdim=True)
        self.area = nn.Buffer(area)
        weights = channel_weights(model.channels, overrides, model.backbone.equal_weights)
        self.weights = nn.Buffer(weights / weights.sum() if joined_by == "mean" else weights)
        self.to(model.device)

    def forward(self, forecast: Tensor, truth: Tensor) -> Tensor:
        """`truth` is (B, C, H, W). An ensemble's forecast has each sample's M members in a row: (B x M, C, H, W)."""
        error = (forecast.unflatten(0, (len(truth), -1)) - truth[:, None]) / self.scale  # (B, M, C, H, W)
        error = error if self.holes is None else error.masked_fill(self.holes, 0)
        return (self.by_channel(error, self.area) * self.weights).sum(1).mean()


def over_leads(model: Forecaster, loss: Loss, forecasts: Iterable[Tensor], future: Sequence[Tensor]) -> Tensor:
    """The mean loss of some forecasts. The kth frame of a pass has a larger error, so it weighs 1 / sqrt(k)."""
    weights = [(1 + i % model.design.frames) ** -0.5 for i in range(len(future))]
    losses = [weight * loss(*pair) for weight, *pair in zip(weights, forecasts, future, strict=True)]
    return torch.stack(losses).sum() / sum(weights)


def rollout_loss(model: Forecaster, loss: Loss, frames: Tensor, times: Tensor, members: int = 1) -> Tensor:
    """The mean loss over all of the (B, T, C, H, W) frames that follow the model's history."""
    past, future = frames[:, : model.history], frames[:, model.history :].unbind(1)
    past, time = (x.repeat_interleave(members, 0) for x in (past, times[:, model.history - 1]))
    return over_leads(model, loss, roll_members(model, past, time, len(future)), future)


Objective = Callable[[Forecaster, Loss, Tensor, Tensor, int], Tensor]  # of (model, loss, frames, times, step)


# ---- The schedule


def learning_rate(settings: Settings, step: int, steps: int) -> float:
    warmup = min(500, steps // 10) if settings.warmup is None else settings.warmup
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    progress = (step - warmup) / (steps - warmup)
    left = min(1, (1 - progress) / settings.cooldown) if settings.cooldown else (1 + math.cos(math.pi * progress)) / 2
    return settings.lr * (settings.final_lr + (1 - settings.final_lr) * left)


def horizon(settings: Settings, step: int, steps: int) -> int:
    """How far a step rolls out: one pass at first, then each length from the shortest to the longest for as long."""
    (shortest, longest), first = settings.rollout, settings.first_rollout(steps)
    if step < first:
        return settings.frames
    return max(settings.frames, shortest + (step - first) * (longest - shortest + 1) // (steps - first))


def shuffled(samples: np.ndarray, seed: int, skip: int) -> Iterator[int]:
    """The samples in a new order each epoch, for ever, from position `skip` on."""
    first, skip = divmod(skip, len(samples))
    orders = (np.random.default_rng([seed, epoch]).permutation(samples) for epoch in itertools.count(first))
    return itertools.islice(itertools.chain.from_iterable(orders), skip, None)


def training_rows(model: Forecaster, store: Store, settings: Settings) -> Iterator[np.ndarray]:
    """This process's micro-batches for the rest of the run, as (B, T) rows of the store."""
    record, per_step = model.record, settings.samples_per_step
    short, long = (store.samples(record.periods.train, model.history, n) for n in (settings.frames, settings.longest))
    rollouts = max(record.step, settings.first_rollout(record.steps))
    for samples, stage in (short, range(record.step, rollouts)), (long, range(rollouts, record.steps)):
        order = shuffled(samples, settings.seed, skip=stage.start * per_step)
        for step in stage:
            own = np.fromiter(order, int, per_step).reshape(WORLD, settings.passes_per_step, -1)[RANK]
            yield from own[..., None] + np.arange(1 - model.history, horizon(settings, step, record.steps) + 1)


# ---- One step


def make_optimisers(model: Forecaster, settings: Settings, precision: torch.dtype) -> list[torch.optim.Optimizer]:
    """Muon for the 2-D weights, with q, k and v apart; AdamW for the rest.

    The paper leaves convolutions to AdamW. "muon-all" gives Muon those too, except the head.
    """
    weights, lr, decay = dict(model.named_parameters()), settings.lr, settings.weight_decay
    ranks = {"adamw": (), "muon": (2,), "muon-all": (2, 4)}[settings.optimizer]
    matrices = [name for name in weights if weights[name].ndim in ranks and ".head." not in name]
    rest = [weight for name, weight in weights.items() if name not in matrices]
    adamw = torch.optim.AdamW(rest, lr, (0.9, 0.95), weight_decay=decay, fused=model.device.type != "meta")
    if not matrices:
        return [adamw]
    groups: list[dict[str, Any]] = [
        dict(params=[weights[name] for name in matrices if "qkv" in name], split=3),
        dict(params=[weights[name] for name in matrices if "qkv" not in name]),
    ]
    if model.device.type == "cuda" and precision == torch.bfloat16:
        precision = torch.float16  # as fast there, and fine enough for Muon's Gram form
    return [Muon(groups, lr, decay, dtype=precision), adamw]


class Trainer:
    """All that one step needs. bench.py times this.

    The optimisers keep `model` in float32. The passes run on `working`, a copy in half precision, so
    weights are cast once a step, and a weight, its gradient and its momentum still take 12 bytes.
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
        self.working = model if precision == torch.float32 else twin(model).place(device, precision)
        self.loss = Loss(model, settings.loss, settings.loss_weights, settings.region)
        self.optimisers = make_optimisers(model, settings, precision)
        self.loss_scale = LOSS_SCALE if precision == torch.float16 else 1.0  # or small gradients would underflow

    def gradient(self, batches: Iterator[tuple[Tensor, Tensor]], step: int) -> tuple[Tensor, Tensor]:
        """Leave one step's gradient on the working weights. Returns this process's loss and the gradient's norm."""
        self.working.zero_grad()
        total, passes = torch.zeros((), device=self.model.device), self.settings.passes_per_step
        for frames, times in hardware.carrying(self.working, itertools.islice(batches, passes)):
            if self.objective:
                loss = self.objective(self.working, self.loss, frames, times, step) / passes
            else:
                loss = rollout_loss(self.working, self.loss, frames, times, self.settings.ensemble) / passes
            (loss * (self.loss_scale / WORLD)).backward()
            total += loss.detach()
        processes.sum_gradients(list(self.working.parameters()))
        gradients = [weight.grad for weight in self.working.parameters() if weight.grad is not None]
        return total, torch.stack(torch._foreach_norm(gradients, 2, torch.float32)).norm() / self.loss_scale

    @torch.no_grad()
    def update(self, rate: float, norm: float) -> None:
        """Unscale and clip the gradient, step the optimisers and refresh the working weights, a few at a time."""
        clipping = min(1.0, self.settings.clip / (norm + 1e-6))
        factor = torch.full((1,), clipping / self.loss_scale, device=self.model.device)  # promotes to float32
        pairs = zip(self.model.parameters(), self.working.parameters(), strict=True)
        pending = [(weight, working, working.grad) for weight, working in pairs if working.grad is not None]
        self.working.zero_grad()
        size = math.ceil(len(pending) * UPDATE_ELEMENTS / self.model.size())
        while pending:
            some, pending = pending[:size], pending[size:]
            for weight, _, gradient in some:
                weight.grad = gradient * factor
            for optimiser in self.optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = rate
                optimiser.step()
            for weight, working, _ in some:
                weight.grad = None
                working.copy_(weight)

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
    def validate(self, store: Store, rows: np.ndarray) -> list[float]:
        """The loss on some (N, T) rows, and that of persistence."""
        model, size = self.working.eval(), self.settings.batch_size
        totals = torch.zeros(2, device=model.device)
        for frames, times in store.batches((rows[i : i + size] for i in range(0, len(rows), size)), model.device):
            latest, *future = frames[:, model.history - 1 :].unbind(1)
            persistence = over_leads(model, self.loss, [latest] * len(future), future)
            forecast = rollout_loss(model, self.loss, frames, times, self.settings.ensemble)
            totals += len(frames) * torch.stack([forecast, persistence])
        model.train()
        return (totals / len(rows)).tolist()


# ---- The loop


def fit(
    model: Forecaster, store: Store, settings: Settings, objective: Objective | None = None, made: Store | None = None
) -> None:
    """Train from the step reached. `objective` replaces `rollout_loss`; `made` replaces the training period."""
    trainer, source = Trainer(model, settings, objective), made or store
    first, steps = model.record.step, model.record.steps
    passes = settings.passes_per_step * sum(model.passes(horizon(settings, i, steps)) for i in range(first, steps))
    passes *= 3  # a backward one counts as two
    compiled = speed_up(trainer.working, settings.compile, passes, settings.batch_size * settings.ensemble)
    batches = source.batches(training_rows(model, source, settings), model.device)

    with reporting(trainer, store, source, compiled) as progress:
        for step in range(first, steps):
            torch.manual_seed(hardware.seed_from(settings.seed, step, RANK))
            loss, norm = progress.wait_for(*trainer.gradient(batches, step))
            rate = learning_rate(settings, step, steps)
            if math.isfinite(loss + norm):
                trainer.update(rate, norm)
            overflowed = trainer.rescale(step, loss, norm)
            progress.report(loss, norm, overflowed, lr=rate, horizon=horizon(settings, step, steps))
            if progress.stopping:
                break


# ---- Each kind of run's defaults


def scratch_settings(kind: Any, typed: dict[str, Any], demo: bool = False) -> Any:
    """The settings of a model with no parent."""
    backbone = BACKBONES[typed.get("arch", Design.arch)]
    if unused := [as_typed(flag, typed[flag]) for flag in backbone.ignores if flag in typed]:
        raise UserError(f"{unused[0]} does not apply to --arch {typed['arch']}")
    recipe = typed.get("recipe", "tuned" if demo else "paper")
    dim = typed.get("dim", DEMO["dim"])
    heads = next(n for n in range(max(1, dim // DEMO_HEAD), 0, -1) if dim % (4 * n) == 0 or n == 1)
    return kind.merge(
        backbone.defaults,
        TUNED if recipe == "tuned" else {},
        ENSEMBLE if "ensemble" in typed else {},
        DEMO | dict(heads=heads) | backbone.demo if demo else {},
        typed=typed | dict(recipe=recipe),
    )


def from_scratch(typed: dict[str, Any]) -> tuple[Forecaster, Store, Settings]:
    demo = "data" not in typed and not Path(DEFAULT_STORE).exists()
    if demo and typed.get("dim", 0) > DEMO_WIDEST:
        raise UserError(
            f"--dim {typed['dim']} is too wide for the demo, and there is no store at {DEFAULT_STORE}.\n"
            "Make one with `python data.py weatherbench2` or `python data.py FOLDER`, or name one with --data"
        )
    if demo:
        print(f"No data at {DEFAULT_STORE}, so this is the demo: a small model of a synthetic toy planet.", flush=True)
    settings = scratch_settings(Settings, typed, demo)
    store = Store(toy.cached() if demo else settings.data or DEFAULT_STORE)
    return build(settings.design(), store, settings), store, settings


def fine_tuned(typed: dict[str, Any]) -> tuple[Forecaster, Store, Settings]:
    parent = load(typed["init_from"])
    store = Store(typed.get("data") or runs.store_of(parent, typed["init_from"]))
    rate = parent.record.pretraining["lr"]
    converts = typed.get("frames", 1) > parent.design.frames
    rollouts = typed.get("rollout", Settings.rollout)[1] > 1 and not converts
    members = typed.get("ensemble", parent.record.settings["ensemble"])
    settings = Settings.merge(
        lineage.inherited_flags(parent, store),
        dict(epochs=1, lr=rate / 10),
        ENSEMBLE if members > 1 and not parent.design.dropout_ensemble else {},
        dict(ensemble=members, loss="crps", lr=rate / 5) if members > 1 else {},
        ROLLOUT | dict(lr=rate / 100) if rollouts else {},  # the paper starts from pretraining's last rate
        DEMO_ROLLOUT if rollouts and parent.record.synthetic else {},
        lineage.conversion(parent, typed["frames"]) if converts else {},
        typed=typed,
    )
    lineage.check_flags(parent, settings)
    model = build(settings.design(parent.design), store, settings, parent)
    lineage.adapt(parent, model)
    return model, store, settings


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse_flags(Settings, __doc__, argv)
    with runs.run_folder(typed) as (out, resuming):
        typed["out"] = out
        if resuming:
            model, store, settings = runs.resumed(Settings, typed)
        elif "init_from" in typed:
            model, store, settings = fine_tuned(typed)
        else:
            model, store, settings = from_scratch(typed)
        fit(model, store, settings)


if __name__ == "__main__":
    cli.command(main, LESS_MEMORY)

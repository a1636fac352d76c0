"""Train a forecaster: pretraining, fine-tuning and resuming, all in one loop.

    python train.py                                    the paper's Base run; with no data, the demo
    python train.py --init-from RUN --rollout 4:12     rollout fine-tuning
    python train.py --resume --out RUN                 continue a run that was stopped

A step's samples, rate, horizon and random numbers follow from the seed and the step's number alone,
so resuming needs only the weights and the optimisers' state. flags.py has the flags and defaults.
"""

import copy
import csv
import itertools
import math
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import flags
import toy
from data import DEFAULT_STORE, LESS_MEMORY, SYNTHETIC, Channel, Period, Store, UserError, atomic, command, is_named
from data import locked, physical_memory, split, spread
from flags import Args
from hardware import pick_device, pick_precision, reuse_freed_memory
from model import RUNS, Design, Forecaster, Windows, adapt, load, read_checkpoint, save, seed_from
from muon import Muon

Objective = Callable[[Forecaster, "Loss", Tensor, Tensor, int], Tensor]  # of (model, loss, frames, times, step)

FREE_ON_RESUME = "out", "resume", "data", "device", "precision", "compile", "low_memory", "save_every", "val_every"
LOG_HEADER = "step,samples,seconds,lr,horizon,loss,grad_norm,skipped,val_loss,val_persistence\n"
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun sets these
SAVE_SECONDS = 25 * 60
VALIDATION_SAMPLES = 64
MOST_SKIPPED = 10  # non-finite steps in a row
LOSS_SCALE, DOUBLE_EVERY = 2.0**14, 1000  # float16's first loss scale, and the steps between tries of a larger one
UPDATE_ELEMENTS = 2**27  # weights whose float32 gradients are alive at once


# ---- The loss


def channel_weights(channels: Sequence[Channel], overrides: Sequence[str], uniform: bool = False) -> Tensor:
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


def fair_crps(errors: Tensor) -> Tensor:
    """The CRPS from the members' errors (B, M, ...), unbiased at any M. For one member, the absolute error."""
    members = errors.size(1)
    score = errors.abs().mean(1)
    for i in range(1, members):
        score = score - (errors[:, :i] - errors[:, i : i + 1]).abs().sum(1) / (members * (members - 1))
    return score


class Loss(nn.Module):
    """Each channel's area-weighted error, in standard deviations; then a weighted sum over channels."""

    def __init__(self, model: Forecaster, kind: str, overrides: Sequence[str]) -> None:
        super().__init__()
        self.kind = kind
        self.scale = nn.Buffer(model.scale)
        self.area = nn.Buffer(torch.tensor(model.grid.area(), dtype=torch.float32))
        weights = channel_weights(model.channels, overrides, uniform=model.design.arch == "fuxi")
        self.weights = nn.Buffer(weights if kind in ("rmse", "crps") else weights / weights.sum())  # FuXi's are means
        self.to(model.scale.device)

    def forward(self, forecast: Tensor, truth: Tensor) -> Tensor:
        """`truth` is (B, C, H, W). An ensemble's forecast has each sample's M members in a row: (B x M, C, H, W)."""
        error = (forecast.unflatten(0, (len(truth), -1)) - truth[:, None]) / self.scale
        error = fair_crps(error) if self.kind in ("l1", "crps") else error.square().mean(1)
        error = (error * self.area).mean((2, 3))
        if self.kind == "rmse":
            error = (error + 1e-12).sqrt()  # the root's slope is infinite at 0
        return (error * self.weights).sum(1).mean()


def rollout_loss(model: Forecaster, loss: Loss, frames: Tensor, times: Tensor, members: int = 1) -> Tensor:
    """The mean loss over all of the (B, T, C, H, W) frames that follow the model's history."""
    past, future = frames[:, : model.history], frames[:, model.history :].unbind(1)
    past, time = (x.repeat_interleave(members, 0) for x in (past, times[:, model.history - 1]))
    forecasts = model.rollout(past, time, len(future))
    return torch.stack([loss(*pair) for pair in zip(forecasts, future, strict=True)]).mean()


# ---- The schedule


def learning_rate(args: Args, step: int, steps: int) -> float:
    warmup = min(500, steps // 10) if args.warmup is None else args.warmup
    if step < warmup:
        return args.lr * (step + 1) / warmup
    progress = (step - warmup) / (steps - warmup)
    left = min(1, (1 - progress) / args.cooldown) if args.cooldown else (1 + math.cos(math.pi * progress)) / 2
    return args.lr * (args.final_lr + (1 - args.final_lr) * left)


def horizon(args: Args, step: int, steps: int) -> int:
    """How far a step rolls out: each length from the shortest to the longest has an equal share."""
    shortest, longest = args.rollout
    return shortest + step * (longest - shortest + 1) // steps


def shuffled(samples: np.ndarray, seed: int, skip: int) -> Iterator[int]:
    """The samples in a new order each epoch, for ever, from position `skip` on."""
    first, skip = divmod(skip, len(samples))
    orders = (np.random.default_rng([seed, epoch]).permutation(samples) for epoch in itertools.count(first))
    return itertools.islice(itertools.chain.from_iterable(orders), skip, None)


def samples_in(store: Store, period: Period, history: int, ahead: int, inside: bool = True) -> np.ndarray:
    """The row of each sample's last input. Targets lie in the period; with `inside`, so does the history."""
    rows = store.rows(period)
    rows = store.unbroken(rows[history - 1 if inside else 0 : max(0, len(rows) - ahead)], history - 1, ahead)
    if not len(rows):
        raise UserError(f"{period} has no {history + ahead} consecutive frames; give a longer --train or --val")
    return rows


# ---- The loop


def make_optimisers(model: Forecaster, args: Args, precision: torch.dtype) -> list[torch.optim.Optimizer]:
    """Muon for the 2-D weights, with q, k and v apart; AdamW for the rest.

    The paper leaves convolutions to AdamW. "muon-all" gives Muon those too, except the head.
    """
    weights, device = dict(model.named_parameters()), model.scale.device
    ranks = {"adamw": (), "muon": (2,), "muon-all": (2, 4)}[args.optimizer]
    matrices = [name for name in weights if weights[name].ndim in ranks and ".head." not in name]
    rest = [weight for name, weight in weights.items() if name not in matrices]
    adamw = torch.optim.AdamW(rest, args.lr, (0.9, 0.95), weight_decay=args.weight_decay, fused=device.type != "meta")
    if not matrices:
        return [adamw]
    groups: list[dict[str, Any]] = [
        dict(params=[weights[name] for name in matrices if "qkv" in name], split=3),
        dict(params=[weights[name] for name in matrices if "qkv" not in name]),
    ]
    half_on_gpu = device.type == "cuda" and precision != torch.float32
    dtype = torch.float16 if half_on_gpu else precision  # as fast there as bfloat16, and fine enough for the Gram form
    return [Muon(groups, args.lr, args.weight_decay, dtype=dtype), adamw]


class Trainer:
    """All that one step needs. bench.py times this.

    The optimisers keep `model` in float32. The passes run on `working`, a copy in half precision, so
    weights are cast once a step, and a weight, its gradient and its momentum still take 12 bytes.
    """

    def __init__(self, model: Forecaster, args: Args, objective: Objective | None = None) -> None:
        device = pick_device(args.device)
        precision = pick_precision(args.precision, device, model.design.dim)
        if device.type == "cpu" and not args.low_memory:
            reuse_freed_memory()
        for block in model.blocks:
            block.recompute = bool(args.low_memory)
        self.model, self.args, self.objective = model.to(device).train(), args, objective
        if WORLD > 1:
            for weight in model.parameters():
                torch.distributed.broadcast(weight.detach(), 0)
        self.working = model if precision == torch.float32 else copy.deepcopy(model).place(device, args.precision)
        self.loss = Loss(model, args.loss, args.loss_weights)
        self.optimisers = make_optimisers(model, args, precision)
        self.loss_scale = LOSS_SCALE if precision == torch.float16 else 1.0  # or small gradients would underflow

    def forward(self, frames: Tensor, times: Tensor, step: int) -> Tensor:
        if self.objective:
            return self.objective(self.working, self.loss, frames, times, step)
        return rollout_loss(self.working, self.loss, frames, times, self.args.ensemble)

    def gradient(self, batches: Iterator[tuple[Tensor, Tensor]], step: int) -> tuple[Tensor, Tensor]:
        """Leave one step's gradient on the working weights. Returns this process's loss and the gradient's norm."""
        self.working.zero_grad()
        total, count = torch.zeros((), device=self.model.scale.device), micro_batches(self.args)
        for _ in range(count):
            loss = self.forward(*next(batches), step) / count
            (loss * (self.loss_scale / WORLD)).backward()
            total += loss.detach()
        if WORLD > 1:
            sum_gradients(list(self.working.parameters()))
        gradients = [weight.grad for weight in self.working.parameters() if weight.grad is not None]
        return total, torch.stack(torch._foreach_norm(gradients, 2, torch.float32)).norm() / self.loss_scale

    @torch.no_grad()
    def update(self, rate: float, norm: float) -> None:
        """Unscale and clip the gradient, step the optimisers and refresh the working weights, a few at a time."""
        clipping = min(1.0, self.args.clip / (norm + 1e-6))
        factor = torch.full((1,), clipping / self.loss_scale, device=self.model.scale.device)  # promotes to float32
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

    def overflowed(self, step: int, loss: float, norm: float) -> bool:
        """Whether float16's loss scale was too large for this step. Sets the scale for the next one."""
        if self.working.precision != torch.float16:
            return False
        too_large = math.isfinite(loss) and not math.isfinite(norm) and self.loss_scale > 1
        if too_large:
            self.loss_scale /= 2
        elif (step + 1) % DOUBLE_EVERY == 0:
            self.loss_scale *= 2
        return too_large


def sum_gradients(weights: Sequence[nn.Parameter]) -> None:
    """Sum over processes, in place. A layer that all of them dropped keeps no gradient, as with one process."""
    used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32, device=weights[0].device)
    torch.distributed.all_reduce(used)
    for weight in itertools.compress(weights, used.tolist()):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        torch.distributed.all_reduce(weight.grad)


def mean_over_processes(values: Tensor) -> Tensor:
    if WORLD > 1:
        torch.distributed.all_reduce(values)
    return values / WORLD


def validation_rows(model: Forecaster, store: Store, ahead: int) -> np.ndarray:
    """The (N, T) rows of samples from all over the validation period; the same ones every time."""
    rows = samples_in(store, Period.parse(model.info["periods"]["val"]), model.history, ahead, inside=False)
    return spread(rows, VALIDATION_SAMPLES)[:, None] + np.arange(1 - model.history, ahead + 1)


@torch.no_grad()
def validate(model: Forecaster, loss: Loss, store: Store, rows: np.ndarray, args: Args) -> dict[str, float]:
    device = model.scale.device
    totals = torch.zeros(2, device=device)
    model.eval()
    for frames, times in store.batches(np.split(rows, range(args.batch_size, len(rows), args.batch_size)), device):
        latest, *future = frames[:, model.history - 1 :].unbind(1)
        persistence = torch.stack([loss(latest, truth) for truth in future]).mean()
        totals += len(frames) * torch.stack([rollout_loss(model, loss, frames, times, args.ensemble), persistence])
    model.train()
    return dict(zip(("val_loss", "val_persistence"), (totals / len(rows)).tolist(), strict=True))


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Turn the first Ctrl-C or SIGTERM into an entry in a list, so that the step can end and be saved."""
    requests: list[int] = []

    def note(signum: int, _: object) -> None:
        requests.append(signum)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C stops at once

    before = {signum: signal.signal(signum, note) for signum in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requests
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)


@contextmanager
def open_log(path: Path, step: int) -> Iterator[csv.DictWriter]:
    """Open log.csv for the rows after `step`, dropping any that were written since the last save."""
    if RANK == 0:
        kept = path.read_text().splitlines(keepends=True)[1 : step + 1] if path.exists() else []
        with atomic(path) as partial:
            partial.write_text(LOG_HEADER + "".join(kept))
    with open(path if RANK == 0 else os.devnull, "a", buffering=1) as file:
        yield csv.DictWriter(file, LOG_HEADER.strip().split(","), lineterminator="\n")


def requests(samples: np.ndarray, history: int, args: Args, first: int, steps: int) -> Iterator[np.ndarray]:
    """This process's micro-batches from step `first` on, as (B, T) rows of the store."""
    per_step = args.batch_size * args.accum
    order = shuffled(samples, args.seed, skip=first * per_step)
    for step in range(first, steps):
        own = np.fromiter(order, int, per_step).reshape(WORLD, micro_batches(args), -1)[RANK]
        yield from own[..., None] + np.arange(1 - history, horizon(args, step, steps) + 1)


def micro_batches(args: Args) -> int:
    """How many forward passes each process makes in a step. Together they keep the effective batch."""
    share, left = divmod(args.batch_size * args.accum, WORLD)
    if left:
        raise UserError(
            f"{WORLD} processes cannot share --batch-size x --accum = {args.batch_size * args.accum} samples"
        )
    return share // math.gcd(share, args.batch_size)


def announce(model: Forecaster, store: Store, args: Args, precision: torch.dtype) -> None:
    info, kind = model.info, str(precision).removeprefix("torch.")
    synthetic = f" ({SYNTHETIC})" * store.synthetic
    print(
        f"data: {store.path}, {store.grid}, {len(model.channels)} channels and {len(model.statics)} static{synthetic}"
    )
    print("periods:", ", ".join(f"{name} {period or 'none'}" for name, period in info["periods"].items()))
    print(f"device: {model.scale.device}{f' x {WORLD}' * (WORLD > 1)}, {kind}" + ", compiled" * args.compile)
    print(f"model: {model.design.arch}, {model.size():,} parameters")
    print(f"run: {args.out}, {info['steps']:,} steps of {args.batch_size * args.accum} samples", flush=True)


def fit(model: Forecaster, store: Store, args: Args, objective: Objective | None = None) -> None:
    """Train from the step that the model has reached. `objective` replaces `rollout_loss`."""
    out, info, per_step = Path(args.out), model.info, args.batch_size * args.accum
    samples = samples_in(store, Period.parse(info["periods"]["train"]), model.history, args.rollout[1])
    validation = validation_rows(model, store, args.rollout[1]) if info["periods"]["val"] else None
    first = info["step"]
    steps = info["steps"] = args.steps or math.ceil(args.epochs * len(samples) / per_step)
    trainer = Trainer(model, args, objective)
    passes = 3 * (steps - first) * micro_batches(args) * sum(args.rollout) / 2  # a backward pass counts as two
    args.compile = trainer.working.speed_up(args.compile, passes, args.batch_size * args.ensemble)
    announce(model, store, args, trainer.working.precision)
    if first:
        print(f"resuming from step {first}", flush=True)
        saved = read_checkpoint(out / "resume.pt")
        for optimiser, state in zip(trainer.optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        if trainer.working.precision == torch.float16 and saved.get("loss_scale", 1) > 1:
            trainer.loss_scale = saved["loss_scale"]

    def save_run() -> None:
        if RANK == 0:
            if not all(weight.isfinite().all() for weight in model.parameters()):
                raise UserError("the weights are no longer finite, and were not saved; start again with a lower --lr")
            states = [optimiser.state_dict() for optimiser in trainer.optimisers]
            save(model, out / "resume.pt", optimisers=states, loss_scale=trainer.loss_scale)
            save(model, out / "model.pt")
        if WORLD > 1:  # torchrun kills all the processes soon after one has exited
            torch.distributed.barrier()

    batches = store.batches(requests(samples, model.history, args, first, steps), model.scale.device)
    val_every = args.val_every or min(math.ceil(steps / 5), 1000)
    bar = tqdm(desc="train", initial=first, total=steps, unit="step", disable=RANK > 0 or None)
    in_a_row, saved_at = 0, time.monotonic()

    with open_log(out / "log.csv", first) as log, stop_requests() as stop, bar:
        for step in range(first, steps):
            began, waited, rate = time.monotonic(), store.waited, learning_rate(args, step, steps)
            torch.manual_seed(seed_from(args.seed, step, RANK))
            loss, norm = trainer.gradient(batches, step)
            agreed = mean_over_processes(torch.stack([loss, norm, torch.full_like(loss, len(stop))]))
            value, size, stopping = agreed.tolist()  # the step's one wait for the device
            if math.isfinite(value + size):
                trainer.update(rate, size)
                in_a_row = 0
            if not trainer.overflowed(step, value, size) and not math.isfinite(value + size):
                in_a_row, info["skipped"] = in_a_row + 1, info["skipped"] + 1
                bar.write(f"step {step + 1}: skipped, as its loss or gradient is not finite ({info['skipped']} so far)")
                if in_a_row >= min(MOST_SKIPPED, steps):
                    raise UserError(f"{in_a_row} steps in a row were not finite; start again with a lower --lr")

            done, seconds = step + 1, time.monotonic() - began
            info.update(step=done, seconds=info["seconds"] + seconds * WORLD)
            row = dict(step=done, samples=done * per_step, seconds=round(info["seconds"], 3), lr=rate, loss=value)
            row |= dict(horizon=horizon(args, step, steps), grad_norm=size, skipped=info["skipped"])
            waiting = (store.waited - waited) / seconds
            disk = f", {waiting:.0%} waiting for the disk" if waiting > 0.1 else ""
            bar.set_postfix_str(f"loss {value:.4f}, {per_step / seconds:.1f} samples/s{disk}", refresh=False)
            bar.update()
            if validation is not None and RANK == 0 and (done % val_every == 0 or done == steps):
                row |= validate(trainer.working, trainer.loss, store, validation, args)
                bar.write(
                    "step {step}: validation loss {val_loss:.4f}, persistence {val_persistence:.4f}".format(**row)
                )
            log.writerow(row)
            if stopping or done == steps:
                break
            if (args.save_every and done % args.save_every == 0) or time.monotonic() - saved_at > SAVE_SECONDS:
                save_run()
                saved_at = time.monotonic()
        save_run()
    if info["step"] < steps:
        raise SystemExit(f"stopped and saved at step {info['step']}; continue with --resume --out {out}")
    print(f"saved {out / 'model.pt'}")


# ---- Setting a run up


def check_memory(design: Design, store: Store, args: Args) -> None:
    """Refuse a run that plainly cannot fit, by a low estimate of what it needs."""
    device = pick_device(args.device)
    with torch.device("meta"):
        model = Forecaster(design, store.grid, store.channels, store.statics)
    tokens = [math.prod(module.shape) for module in model.modules() if isinstance(module, Windows)]
    half = pick_precision(args.precision, device, design.dim) != torch.float32
    batch = args.batch_size * args.accum // WORLD // micro_batches(args) * args.ensemble
    activations = (max if args.low_memory else sum)(tokens) * design.dim * batch * (40 if half else 80)
    need = model.size() * (16 if args.optimizer == "adamw" else 12) + activations  # weights, gradients, moments
    have = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else physical_memory()
    if need > have:
        raise UserError(
            f"{model.size():,} parameters at this batch size need over {need / 2**30:.0f} GiB, "
            f"and {device} has {have / 2**30:.0f}; {LESS_MEMORY}"
        )


def build(design: Design, store: Store, args: Args, parent: Forecaster | None = None) -> Forecaster:
    """A new forecaster for a store, with random weights, the training period's statistics and its `info`."""
    periods = inherited_periods(parent, store, args) if parent else split(store, args.train, args.val)
    assert periods["train"]
    samples_in(store, periods["train"], 1, 1)  # the statistics need at least one 6-hour change
    check_memory(design, store, args)
    torch.manual_seed(args.seed)
    model = Forecaster(design, store.grid, store.channels, store.statics)
    for buffer, values in zip((model.mean, model.std), store.statistics(periods["train"]), strict=True):
        buffer.copy_(torch.from_numpy(values)[:, None, None])
    model.change.copy_(torch.from_numpy(store.typical_change(periods["train"]))[:, None, None])
    model.static.copy_(torch.from_numpy(store.static))
    settings = {flag: value for flag, value in vars(args).items() if flag not in FREE_ON_RESUME}
    earlier: dict[str, Any] = (
        parent.info if parent else dict(trained_on=[], earlier_seconds=0.0, seconds=0.0, student=False)
    )
    model.info = dict(
        store=str(store.path.resolve()),
        fingerprint=store.fingerprint(store.rows(periods["train"])),
        synthetic=store.synthetic,
        periods={name: period and str(period) for name, period in periods.items()},
        trained_on=[*earlier["trained_on"], str(periods["train"])],
        settings=settings,
        pretraining=earlier.get("pretraining", settings),
        student=earlier["student"],
        earlier_seconds=earlier["earlier_seconds"] + earlier["seconds"],
        seconds=0.0,
        step=0,
        skipped=0,
    )
    return model


def inherited_periods(parent: Forecaster, store: Store, args: Args) -> dict[str, Period | None]:
    """The parent's periods, where the flags and the store leave them standing; otherwise the defaults."""
    old = {name: text and store.part(Period.parse(text)) for name, text in parent.info["periods"].items()}
    train = store.period(args.train) if args.train else old["train"]
    if not train:
        return split(store, None, args.val)
    if not args.train and args.rollout[1] > 1:  # the paper fine-tunes on the latest years only
        recent = Period.parse("2009:2019" if parent.design.patch == 1 else "2007:2019")
        if train.first < recent.first and train.last > recent.last - 24:
            train = store.part(Period(recent.first, train.last)) or train
    val = args.val or (str(old["val"]) if old["val"] and not train.overlaps(old["val"]) else None)
    periods = split(store, str(train), val)
    if old["test"] and not old["test"].overlaps(train) and not old["test"].overlaps(periods["val"]):
        periods["test"] = old["test"]
    return periods


def from_scratch(args: Args) -> tuple[Forecaster, Store]:
    if not args.data and not Path(DEFAULT_STORE).exists():
        print(f"No data at {DEFAULT_STORE}, so this is the demo: a small model of a synthetic toy planet.", flush=True)
        flags.fill(args, flags.DEMO_FUXI if args.arch == "fuxi" else {}, flags.DEMO)
        args.data = toy.cached()
    store = Store(args.data or DEFAULT_STORE)
    return build(flags.default_design(args), store, args), store


def fine_tuned(args: Args) -> tuple[Forecaster, Store]:
    parent = load(args.init_from)
    store = Store(args.data or parent.info["store"])
    model = build(flags.fine_tuning_design(args, parent, store), store, args, parent)
    adapt(parent, model)
    return model, store


@contextmanager
def run_folder(args: Args) -> Iterator[None]:
    """Choose --out and keep other runs out of it. Under torchrun, also join the other processes."""
    if args.resume and not args.out:
        raise UserError("--resume needs --out, the run's folder")
    names = (RUNS / (time.strftime("%Y%m%d-%H%M%S") + f"-{i}" * bool(i)) for i in itertools.count())
    args.out = args.out or str(next(name for name in names if not name.exists()))
    with ExitStack() as stack:
        if WORLD > 1:
            if cuda := args.device != "cpu" and torch.cuda.device_count() > 0:
                args.device = str(pick_device(f"cuda:{os.environ['LOCAL_RANK']}"))
                torch.cuda.set_device(args.device)
            torch.distributed.init_process_group("nccl" if cuda else "gloo", timeout=timedelta(hours=1))  # for saves
            stack.callback(torch.distributed.destroy_process_group)
            chosen = [args.out]
            torch.distributed.broadcast_object_list(chosen)  # the others' clocks may name another folder
            args.out = chosen[0]
        stack.enter_context(locked(Path(args.out)) if RANK == 0 else redirect_stdout(None))
        yield


def resumed(args: Args) -> tuple[Forecaster, Store] | None:
    """The run in --out with its own settings, if there is one to resume. Never lets a run be overwritten."""
    held = [name for name in ("resume.pt", "model.pt", "log.csv") if Path(args.out, name).exists()]
    if held == ["log.csv"] and Path(args.out, "log.csv").read_text() == LOG_HEADER:
        held = []  # it failed before its first step
    if held and not args.resume:
        raise UserError(f"{args.out} already holds a run; continue it with --resume, or choose another --out")
    if "resume.pt" not in held:
        if "model.pt" in held:
            raise UserError(f"{args.out} has no resume.pt; use --init-from {args.out} with another --out")
        return None
    model = load(Path(args.out, "resume.pt"))
    settings = model.info["settings"]
    if ("student_blocks" in settings) != ("student_blocks" in args):
        raise UserError(f"resume {args.out} with the script that began it, train.py or distill.py")
    for flag, value in settings.items():
        if (given := getattr(args, flag, None)) not in (None, value):
            raise UserError(f"{args.out} began with {flags.as_typed(flag, value)}, not {flags.as_typed(flag, given)}")
    vars(args).update(settings)
    store = Store(args.data or model.info["store"])
    if store.fingerprint(store.rows(Period.parse(model.info["periods"]["train"]))) != model.info["fingerprint"]:
        raise UserError(f"{store.path} is not the store that {args.out} began with; name that one with --data")
    model.info["store"] = str(store.path.resolve())
    return model, store


def main(argv: Sequence[str] | None = None) -> None:
    args = flags.parse(flags.train_flags(__doc__), argv)
    with run_folder(args):
        fit(*(resumed(args) or (fine_tuned(args) if args.init_from else from_scratch(args))), args)


if __name__ == "__main__":
    command(main)

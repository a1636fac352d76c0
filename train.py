"""Train a forecaster: pretraining, fine-tuning and resuming, all in one loop.

    python train.py                                    the paper's Base run; with no data, the demo
    python train.py --init-from RUN --rollout 4:12     rollout fine-tuning
    python train.py --resume --out RUN                 continue a run that was stopped

A flag that is not given takes its value from the tables below. A step's samples, rate, horizon and
random numbers follow from the seed and the step's number alone, so resuming needs only the weights
and the optimisers' state.
"""

import argparse
import csv
import itertools
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import toy
from data import DEFAULT_STORE, SYNTHETIC, Channel, Parser, Period, Store, UserError, atomic, command
from data import is_named, locked, number, split
from model import RUNS, Design, Forecaster, adapt, has_bfloat16, load, pick_device, read_checkpoint, save
from muon import Muon

Args = argparse.Namespace
Objective = Callable[[Tensor, Tensor, int], Tensor]  # (fields, times, step) to a loss

PAPER = asdict(Design()) | dict(
    epochs=20, batch_size=4, accum=4, optimizer="muon", lr=2e-4, final_lr=0.01, weight_decay=0.1, clip=10.0,
    loss="rmse", loss_weights=[], rollout=(1, 1), seed=0,
)  # fmt: skip
FUXI = dict(
    dim=1536, depths=(48,), heads=8, patch=4, ffn="gelu", mask_poles=True, dropout=0.0, drop_path=0.2,
    optimizer="adamw", lr=2.5e-4, loss="l1",
)  # fmt: skip
ROLLOUT = dict(epochs=1, batch_size=1, accum=1, warmup=0, final_lr=0.0)
DEMO = dict(dim=48, heads=3, dropout=0.0, drop_path=0.0, steps=500, batch_size=4, accum=1, lr=1e-2)
DEMO_FUXI = dict(depths=(12,), patch=2, lr=5e-3)
DEMO_ROLLOUT = dict(steps=80, lr=1e-3)
INHERITED = "optimizer", "weight_decay", "clip", "loss", "batch_size", "accum"  # from a parent's pretraining
FREE_ON_RESUME = "out", "resume", "data", "device", "precision", "compile", "save_every", "val_every"
LOG_COLUMNS = "step", "samples", "seconds", "lr", "horizon", "loss", "grad_norm", "val_loss", "val_persistence"
SAVE_SECONDS = 25 * 60
VALIDATION_SAMPLES = 64
MOST_SKIPPED = 10  # non-finite steps in a row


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


class Loss(nn.Module):
    """Each channel's area-weighted error, in standard deviations; then a weighted sum over channels."""

    def __init__(self, model: Forecaster, kind: str, overrides: Sequence[str]) -> None:
        super().__init__()
        self.kind = kind
        self.scale = nn.Buffer(model.scale)
        self.area = nn.Buffer(torch.tensor(model.grid.area(), dtype=torch.float32))
        self.weights = nn.Buffer(channel_weights(model.channels, overrides, uniform=model.design.arch == "fuxi"))
        self.to(model.scale.device)

    def forward(self, forecast: Tensor, truth: Tensor) -> Tensor:  # both (B, C, H, W)
        error = (forecast - truth) / self.scale
        error = ((error.abs() if self.kind == "l1" else error.square()) * self.area).mean((2, 3))
        if self.kind == "rmse":
            error = (error + 1e-12).sqrt()  # the root's slope is infinite at 0
        return (error * self.weights).sum(1).mean()


def rollout_loss(model: Forecaster, loss: Loss, frames: Tensor, times: Tensor) -> Tensor:
    """The mean loss over all of the (B, T, C, H, W) frames that follow the model's history."""
    past, future = frames[:, : model.history], frames[:, model.history :].unbind(1)
    forecasts = model.rollout(past, times[:, model.history - 1], len(future))
    return torch.stack([loss(*pair) for pair in zip(forecasts, future, strict=True)]).mean()


# ---- The schedule


def learning_rate(args: Args, step: int, steps: int) -> float:
    warmup = min(500, steps // 10) if args.warmup is None else args.warmup
    if step < warmup:
        return args.lr * (step + 1) / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return args.lr * (args.final_lr + (1 - args.final_lr) * cosine)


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


def make_optimisers(model: Forecaster, args: Args) -> list[torch.optim.Optimizer]:
    """Muon for the 2-D weights, with q, k and v apart; AdamW for the rest, convolutions included."""
    weights, device = dict(model.named_parameters()), model.scale.device
    matrices = [name for name in weights if weights[name].ndim == 2 and args.optimizer == "muon"]
    rest = [weight for name, weight in weights.items() if name not in matrices]
    adamw = torch.optim.AdamW(rest, args.lr, (0.9, 0.95), weight_decay=args.weight_decay, fused=device.type != "meta")
    if not matrices:
        return [adamw]
    groups = [
        dict(params=[weights[name] for name in matrices if "qkv" in name], split=3),
        dict(params=[weights[name] for name in matrices if "qkv" not in name]),
    ]
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    return [Muon(groups, args.lr, args.weight_decay, dtype=dtype), adamw]


def accumulate(model: Forecaster, losses: Iterator[Tensor], args: Args) -> Tensor:
    """Leave the clipped gradient of the mean loss on the weights. Returns that loss and the gradient's norm."""
    model.zero_grad()
    total = torch.zeros((), device=model.scale.device)
    for loss in losses:
        (loss / args.accum).backward()
        total += loss.detach() / args.accum
    return torch.stack([total, nn.utils.clip_grad_norm_(model.parameters(), args.clip)])


@torch.no_grad()
def validation_batches(model: Forecaster, store: Store, size: int, ahead: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Samples spread evenly over the validation period, and the same ones every time."""
    rows = samples_in(store, Period.parse(model.info["periods"]["val"]), model.history, ahead, inside=False)
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), VALIDATION_SAMPLES)).round().astype(int)]
    windows = rows[:, None] + np.arange(1 - model.history, ahead + 1)
    return store.batches((windows[i : i + size] for i in range(0, len(windows), size)), model.scale.device)


@torch.no_grad()
def validate(model: Forecaster, loss: Loss, store: Store, args: Args) -> dict[str, float]:
    model.eval()
    totals, count = torch.zeros(2, device=model.scale.device), 0
    for frames, times in validation_batches(model, store, args.batch_size, args.rollout[1]):
        latest, *future = frames[:, model.history - 1 :].unbind(1)
        persistence = torch.stack([loss(latest, truth) for truth in future]).mean()
        totals += len(frames) * torch.stack([rollout_loss(model, loss, frames, times), persistence])
        count += len(frames)
    model.train()
    return dict(zip(("val_loss", "val_persistence"), (totals / count).tolist(), strict=True))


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
    kept = path.read_text().splitlines(keepends=True)[1 : step + 1] if path.exists() else []
    with atomic(path) as partial:
        partial.write_text(",".join(LOG_COLUMNS) + "\n" + "".join(kept))
    with path.open("a", buffering=1) as file:
        yield csv.DictWriter(file, LOG_COLUMNS, lineterminator="\n")


def fit(model: Forecaster, store: Store, args: Args, objective: Objective | None = None) -> None:
    """Train from the step that the model has reached, on `rollout_loss` unless given another objective."""
    out, info, device, per_step = Path(args.out), model.info, pick_device(args.device), args.batch_size * args.accum
    model.place(device, args.precision or "auto").train()
    if compiled := (device.type == "cuda" if args.compile is None else args.compile):
        model.compile_layers()
    loss = Loss(model, args.loss, args.loss_weights)
    objective = objective or (lambda frames, times, _: rollout_loss(model, loss, frames, times))
    samples = samples_in(store, Period.parse(info["periods"]["train"]), model.history, args.rollout[1])
    if info["periods"]["val"]:
        validation_batches(model, store, 1, args.rollout[1])  # refuse too short a period now, not hours in
    first = info["step"]
    steps = info["steps"] = args.steps or math.ceil(args.epochs * len(samples) / per_step)

    print(f"data: {store.path}, {store.grid}, {len(model.channels)} channels and {len(model.statics)} static", end="")
    print(f" ({SYNTHETIC})" * store.synthetic)
    print("periods:", ", ".join(f"{name} {period or 'none'}" for name, period in info["periods"].items()))
    print(f"device: {device}, {'bfloat16' if model.bfloat16 else 'float32'}" + ", compiled" * compiled)
    print(f"model: {model.design.arch}, {model.size():,} parameters")
    print(f"run: {out}, {steps:,} steps of {per_step} samples, from {len(samples):,}", flush=True)

    optimisers = make_optimisers(model, args)
    if first:
        print(f"resuming from step {first}", flush=True)
        for optimiser, state in zip(optimisers, read_checkpoint(out / "resume.pt")["optimisers"], strict=True):
            optimiser.load_state_dict(state)

    def save_run() -> None:
        save(model, out / "resume.pt", optimisers=[optimiser.state_dict() for optimiser in optimisers])
        save(model, out / "model.pt")

    order = shuffled(samples, args.seed, skip=first * per_step)
    requests = (
        np.fromiter(order, int, args.batch_size)[:, None] + np.arange(1 - model.history, horizon(args, step, steps) + 1)
        for step in range(first, steps)
        for _ in range(args.accum)
    )
    batches = store.batches(requests, device)
    val_every = args.val_every or min(math.ceil(steps / 5), 1000)
    bar = tqdm(desc="train", initial=first, total=steps, unit="step", disable=None)
    skipped, saved_at = 0, time.monotonic()

    with locked(out), open_log(out / "log.csv", first) as log, stop_requests() as stop, bar:
        for step in range(first, steps):
            began = time.monotonic()
            torch.manual_seed(int(np.random.SeedSequence([args.seed, step]).generate_state(1)[0]))
            losses = (objective(*batch, step) for batch in itertools.islice(batches, args.accum))
            value, norm = accumulate(model, losses, args).tolist()
            rate = learning_rate(args, step, steps)
            skipped = 0 if math.isfinite(value + norm) else skipped + 1
            if skipped >= min(MOST_SKIPPED, steps):
                raise UserError(f"the loss was not finite for {skipped} steps in a row; start again with a lower --lr")
            if skipped:
                bar.write(f"step {step + 1}: skipped, because its loss or gradient is not finite")
            else:
                for optimiser in optimisers:
                    for group in optimiser.param_groups:
                        group["lr"] = rate
                    optimiser.step()

            done, seconds = step + 1, time.monotonic() - began
            info.update(step=done, seconds=info["seconds"] + seconds)
            row = dict(step=done, samples=done * per_step, seconds=round(info["seconds"], 3), lr=rate)
            row |= dict(horizon=horizon(args, step, steps), loss=value, grad_norm=norm)
            bar.set_postfix_str(f"loss {value:.4f}, {per_step / seconds:.1f} samples/s", refresh=False)
            bar.update()
            if info["periods"]["val"] and (done % val_every == 0 or done == steps):
                row |= validate(model, loss, store, args)
                bar.write("step {step}: validation loss {val_loss:.4f}, persistence {val_persistence:.4f}".format(**row))
            log.writerow(row)
            if stop or done == steps:
                break
            if (args.save_every and done % args.save_every == 0) or time.monotonic() - saved_at > SAVE_SECONDS:
                save_run()
                saved_at = time.monotonic()
        save_run()
    if info["step"] < steps:
        raise SystemExit(f"stopped and saved at step {info['step']}; continue with --resume --out {out}")
    print(f"saved {out / 'model.pt'}")


# ---- Setting a run up


def fill(args: Args, *tables: dict[str, Any]) -> None:
    """Give each flag that is still unset its value from the first table that has it."""
    for table in tables:
        for flag, value in table.items():
            has_length = flag in ("steps", "epochs") and (args.steps or args.epochs)
            if getattr(args, flag, None) is None and not has_length:
                setattr(args, flag, value)


def design_of(args: Args) -> Design:
    counts = (1,) if args.arch == "fuxi" else (3, 5)
    if len(args.depths) not in counts or not any(args.depths):
        raise UserError(f"--depths takes {' or '.join(map(str, counts))} counts for {args.arch}, not all 0")
    if args.arch == "fuxi" and (args.position != PAPER["position"] or not args.rope):
        raise UserError("--position and --no-rope apply to Otter only")
    return Design(**{field.name: getattr(args, field.name) for field in fields(Design)})


def build(design: Design, store: Store, args: Args, parent: Forecaster | None = None) -> Forecaster:
    """A new forecaster for a store, with random weights, the training period's statistics and its `info`."""
    periods = inherited_periods(parent, store, args) if parent else split(store, args.train, args.val)
    assert periods["train"]
    torch.manual_seed(args.seed)
    model = Forecaster(design, store.grid, store.channels, store.statics)
    for buffer, values in zip((model.mean, model.std), store.statistics(periods["train"]), strict=True):
        buffer.copy_(torch.from_numpy(values)[:, None, None])
    model.static.copy_(torch.from_numpy(store.static))
    settings = {flag: value for flag, value in vars(args).items() if flag not in FREE_ON_RESUME}
    earlier = parent.info if parent else dict(trained_on=[], earlier_seconds=0.0, seconds=0.0, student=False)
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


def inherit(parent: Forecaster, args: Args) -> Store:
    """Take unset flags from a parent model, and open the store."""
    store = Store(args.data or parent.info["store"])
    names = [channel.name for channel in store.channels]
    weights = [w for w in parent.info["settings"]["loss_weights"] if any(is_named(n, w.split("=")[0]) for n in names)]
    kept = {flag: parent.info["pretraining"][flag] for flag in INHERITED}
    fill(args, asdict(parent.design), kept, dict(loss_weights=weights), PAPER)
    return store


def from_scratch(args: Args) -> tuple[Forecaster, Store]:
    if not args.data and not Path(DEFAULT_STORE).exists():
        print(f"No data at {DEFAULT_STORE}, so this is the demo: a small model of a synthetic toy planet.", flush=True)
        fill(args, DEMO_FUXI if args.arch == "fuxi" else {}, DEMO)
        args.data = toy.cached()
    fill(args, FUXI if args.arch == "fuxi" else {}, PAPER)
    store = Store(args.data or DEFAULT_STORE)
    return build(design_of(args), store, args), store


def fine_tuned(args: Args) -> tuple[Forecaster, Store]:
    parent = load(args.init_from)
    for flag in ("arch", "dim", "depths", "heads", "patch", "ffn", "position"):
        if getattr(args, flag) not in (None, own := getattr(parent.design, flag)):
            raise UserError(f"{args.init_from} has --{flag} {own}, which its weights fix; leave the flag out")
    rate = parent.info["pretraining"]["lr"]
    if args.rollout and args.rollout[1] > 1:  # the paper starts from pretraining's last rate
        fill(args, DEMO_ROLLOUT if parent.info["synthetic"] else {}, ROLLOUT, dict(lr=rate / 100))
    fill(args, dict(epochs=1, lr=rate / 10))
    store = inherit(parent, args)
    model = build(design_of(args), store, args, parent)
    adapt(parent, model)
    return model, store


def resumed(args: Args) -> tuple[Forecaster, Store] | None:
    """The run in --out with its own settings, if there is one to resume. Never lets a run be overwritten."""
    if not args.out:
        if args.resume:
            raise UserError("--resume needs --out, the run's folder")
        names = (RUNS / (time.strftime("%Y%m%d-%H%M%S") + f"-{i}" * bool(i)) for i in itertools.count())
        args.out = str(next(name for name in names if not name.exists()))
    held = [name for name in ("resume.pt", "model.pt", "log.csv") if Path(args.out, name).exists()]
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
        if getattr(args, flag, None) not in (None, value):
            raise UserError(f"{args.out} began with --{flag.replace('_', '-')} {value}, not {getattr(args, flag)}")
    vars(args).update(settings)
    store = Store(args.data or model.info["store"])
    if store.fingerprint(store.rows(Period.parse(model.info["periods"]["train"]))) != model.info["fingerprint"]:
        raise UserError(f"{store.path} is not the store that {args.out} began with; name that one with --data")
    model.info["store"] = str(store.path.resolve())
    return model, store


# ---- Flags


def rollout_range(text: str) -> tuple[int, int]:
    shortest, _, longest = text.partition(":")
    if not 1 <= int(shortest) <= int(longest or shortest):
        raise ValueError
    return int(shortest), int(longest or shortest)


def loss_weight(text: str) -> str:
    number(float, 0)(text.partition("=")[2])
    return text


def flag_group(parser: Parser, title: str, defaults: dict[str, Any]) -> Callable[..., None]:
    """A function that declares flags. They parse to None when not given; help shows `defaults`."""
    group = parser.add_argument_group(title)

    def add(flag: str, text: str, **options: Any) -> None:
        default = defaults.get(flag[2:].replace("-", "_"))
        shown = f" ({default})" if isinstance(default, str | int | float) and default != 0 else ""
        group.add_argument(flag, help=text + shown, default=None, **options)

    return add


def run_flags(doc: str | None, defaults: dict[str, Any]) -> Parser:
    """The flags that train.py and distill.py share."""
    parser, count, real, share = Parser(doc), number(int, 1), number(float, 0), number(float, 0, 1)
    add = flag_group(parser, "data and run", defaults)
    add("--data", f"the store (a parent model's, else {DEFAULT_STORE}, else the demo)", metavar="STORE")
    add("--train", "training period, such as 1979:2019 or 2025-12-01:2026-01-24", metavar="P")
    add("--val", "validation period", metavar="P")
    add("--out", f"the run's folder (a new one in {RUNS}/)", metavar="RUN")
    add("--resume", "continue the run in --out, or start it if there is none", action="store_true")
    add("--save-every", "steps between saves, besides every 25 minutes", type=count, metavar="STEPS")
    add("--val-every", "steps between validations (a fifth of the run, at most 1000)", type=count, metavar="STEPS")
    add("--device", "cpu, cuda or cuda:N (cuda if there is one)")
    add("--precision", "of the backbone (bfloat16 where it is faster)", choices=("bfloat16", "float32"))
    add("--compile", "use torch.compile (on CUDA only)", action=argparse.BooleanOptionalAction)
    add("--seed", "seeds the weights, the order of samples and dropout (0)", type=number(int, 0, 2**63))
    add = flag_group(parser, "schedule and loss", defaults)
    add("--epochs", "length in passes over the training period", type=count)
    add("--steps", "length in optimiser steps, instead of --epochs", type=count)
    add("--batch-size", "samples in one forward pass", type=count)
    add("--accum", "forward passes in one optimiser step", type=count)
    add("--optimizer", "muon leaves all but the 2-D weights to AdamW", choices=("muon", "adamw"))
    add("--lr", "peak learning rate", type=real)
    add("--warmup", "warm-up steps (500 or a tenth of the run, whichever is less)", type=number(int, 0))
    add("--final-lr", "the share of --lr at which the cosine ends", type=share)
    add("--weight-decay", "decoupled, on every weight", type=real)
    add("--clip", "largest gradient norm", type=number(float, 1e-6))
    add("--dropout", "on the feed-forward hidden values and attention's output", type=share)
    add("--drop-path", "chance of skipping a layer; in FuXi, the last one", type=share)
    add("--loss", "each channel's area-weighted error", choices=("rmse", "l1", "mse"))
    add("--loss-weights", "a variable's total weight, such as msl=1", nargs="+", type=loss_weight, metavar="NAME=W")
    return parser


def parse(parser: Parser, argv: Sequence[str] | None) -> Args:
    args = parser.parse_args(argv)
    if args.steps and args.epochs:
        parser.error("give --epochs or --steps, not both")
    if depths := getattr(args, "depths", None):
        args.depths = tuple(depths + depths[1::-1] if len(depths) == 3 else depths)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    parser, count, switch = run_flags(__doc__, PAPER), number(int, 1), argparse.BooleanOptionalAction
    parser.epilog = "Defaults in brackets are Otter Base's. docs/training.md has FuXi's, fine-tuning's and the demo's."
    add = flag_group(parser, "fine-tuning", PAPER)
    add("--init-from", "start from this model, with its store, periods and design", metavar="CHECKPOINT")
    add("--rollout", "train on rollouts that grow from MIN to MAX steps", type=rollout_range, metavar="MIN:MAX")
    add = flag_group(parser, "model", PAPER)
    add("--recipe", "where the defaults come from (paper)", choices=("paper",))
    add("--arch", "the backbone; fuxi brings its own defaults", choices=("otter", "fuxi"))
    add("--dim", "width of a token", type=count)
    add("--depths", "blocks per stage: 3, mirrored, or all 5 (1 4 1); FuXi takes 1", nargs="+", type=number(int, 0))
    add("--heads", "attention heads", type=count)
    add("--window", "side of an attention window, in tokens (from the grid; 15 on 240x121)", type=count)
    add("--patch", "side of a token, in grid points", type=count)
    add("--ffn", "the feed-forward network", choices=("swiglu", "gelu"))
    add("--position", "absolute position features", choices=("fourier", "harmonics"))
    add("--rope", "rotary positions within windows", action=switch)
    add("--mask-poles", "stop shifted windows from joining the two poles (False)", action=switch)
    args = parse(parser, argv)
    fit(*(resumed(args) or (fine_tuned(args) if args.init_from else from_scratch(args))), args)


if __name__ == "__main__":
    command(main)

"""The flags of train.py, distill.py and bench.py, and their defaults.

A flag that is not given parses to None. `fill` then gives it a value from the first table that has
one, so a recipe is only a table, and whatever the user typed wins.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields
from typing import Any

from data import DEFAULT_STORE, Parser, Store, UserError, is_named, number
from hardware import device_flags
from model import RUNS, Design, Forecaster

Args = argparse.Namespace

PAPER = asdict(Design()) | dict(
    epochs=20, batch_size=4, accum=4, optimizer="muon", lr=2e-4, final_lr=0.01, weight_decay=0.1, clip=10.0,
    loss="rmse", loss_weights=[], rollout=(1, 1), ensemble=1, cooldown=0.0, seed=0,
)  # fmt: skip
FUXI = dict(
    dim=1536, depths=(48,), heads=8, patch=4, ffn="gelu", mask_poles=True, dropout=0.0, drop_path=0.2,
    optimizer="adamw", lr=2.5e-4, loss="l1", clock="none",
)  # fmt: skip
TUNED = dict(
    clock="solar", scaled_head=True, tendencies=True, qk_norm=True, position="harmonics", dropout=0.0, drop_path=0.0,
    optimizer="muon-all", cooldown=0.4,
)  # fmt: skip
ENSEMBLE = dict(noise=32, loss="crps", dropout=0.0, drop_path=0.0)  # the noise alone must make the spread
ROLLOUT = dict(epochs=1, batch_size=1, accum=1, warmup=0, final_lr=0.0)
DEMO = dict(recipe="tuned", dim=48, heads=3, steps=500, batch_size=4, accum=1, lr=1e-2)
DEMO_FUXI = dict(depths=(12,), patch=2, lr=5e-3)
DEMO_ROLLOUT = dict(steps=80, lr=1e-3, val_every=1000)
INHERITED = "optimizer", "weight_decay", "clip", "loss", "batch_size", "accum"  # from a parent's pretraining
ADJUSTABLE = "window", "rope", "mask_poles", "dropout", "drop_path", "noise"  # the design, less what weights fix


# ---- Defaults


def fill(args: Args, *tables: dict[str, Any]) -> None:
    """Give each flag that is still unset its value from the first table that has it."""
    for table in tables:
        for flag, value in table.items():
            has_length = flag in ("steps", "epochs") and (args.steps or args.epochs)
            if getattr(args, flag, None) is None and not has_length:
                setattr(args, flag, value)


def fill_rest(args: Args, *tables: dict[str, Any]) -> None:
    """Fill every flag that is left, from these tables and lastly from the paper's."""
    one_at_a_time = args.low_memory and not (args.batch_size or args.accum)
    fill(args, *tables, PAPER)
    if one_at_a_time:
        args.batch_size, args.accum = 1, args.batch_size * args.accum


def design_of(args: Args) -> Design:
    counts = (1,) if args.arch == "fuxi" else (3, 5)
    if len(args.depths) not in counts or not any(args.depths):
        raise UserError(f"--depths takes {' or '.join(map(str, counts))} counts for {args.arch}, not all 0")
    return Design(**{field.name: getattr(args, field.name) for field in fields(Design)})


def default_design(args: Args) -> Design:
    """Fill in the flags of a run from scratch, and return its design."""
    if args.arch == "fuxi" and (args.position, args.rope, args.qk_norm) != (None, None, None):
        raise UserError("--position, --rope and --qk-norm apply to Otter only")
    fill(args, ENSEMBLE if args.ensemble else {}, TUNED if args.recipe == "tuned" else {})
    fill_rest(args, FUXI if args.arch == "fuxi" else {}, dict(recipe="paper"))
    return design_of(args)


def inherit(args: Args, parent: Forecaster, store: Store) -> None:
    """Fill every flag that is left from a parent model."""
    names = [channel.name for channel in store.channels]
    weights = [w for w in parent.info["settings"]["loss_weights"] if any(is_named(n, w.split("=")[0]) for n in names)]
    kept = {flag: parent.info["pretraining"][flag] for flag in INHERITED}
    fill_rest(args, asdict(parent.design), kept, dict(loss_weights=weights))


def fine_tuning_design(args: Args, parent: Forecaster, store: Store) -> Design:
    """Fill in the flags of a run with --init-from, and return its design."""
    for flag, own in asdict(parent.design).items():
        if flag not in ADJUSTABLE and getattr(args, flag) not in (None, own):
            raise UserError(f"{args.init_from} has {as_typed(flag, own)}, which its weights fix; leave the flag out")
    if args.recipe not in (None, parent.info["pretraining"]["recipe"]):
        raise UserError(f"{args.init_from} was pretrained with another recipe, and keeps it; leave --recipe out")
    rate = parent.info["pretraining"]["lr"]
    if args.rollout and args.rollout[1] > 1:  # the paper starts from pretraining's last rate
        fill(args, DEMO_ROLLOUT if parent.info["synthetic"] else {}, ROLLOUT, dict(lr=rate / 100))
    fill(args, dict(ensemble=parent.info["settings"]["ensemble"]) if parent.design.noise else {})
    fill(args, ENSEMBLE | dict(lr=rate / 5) if args.ensemble else {}, dict(epochs=1, lr=rate / 10))
    inherit(args, parent, store)
    return design_of(args)


def as_typed(flag: str, value: Any) -> str:
    """A setting, as it would be written on the command line."""
    name = flag.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, tuple | list):
        value = (":" if flag == "rollout" else " ").join(map(str, value)) or None
    return f"no --{name}" if value is None else f"--{name} {value}"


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


def step_flags(parser: Parser, defaults: dict[str, Any]) -> None:
    """The flags that set the cost of a step, which bench.py takes too."""
    add, count, share = flag_group(parser, "one step", defaults), number(int, 1), number(float, 0, 0.99)
    device_flags(parser.add_argument)
    add("--low-memory", "recompute activations, and by default split a step into single samples", action="store_true")
    add("--batch-size", "samples in one forward pass", type=count)
    add("--accum", "forward passes in one optimiser step", type=count)
    add("--optimizer", "Muon for 2-D weights, for convolutions too, or for none", choices=("muon", "muon-all", "adamw"))
    add("--dropout", "on the feed-forward hidden values and attention's output", type=share)
    add("--drop-path", "chance of skipping a layer; in FuXi, the last one", type=share)


def run_flags(doc: str | None, defaults: dict[str, Any]) -> Parser:
    """The flags that train.py and distill.py share."""
    parser, count, real, share = Parser(doc), number(int, 1), number(float, 0), number(float, 0, 1)
    add = flag_group(parser, "data and run", defaults)
    add("--data", f"the store (a parent's or teacher's, else {DEFAULT_STORE}, else the demo)", metavar="STORE")
    add("--train", "training period, such as 1979:2019 or 2025-12-01:2026-01-24", metavar="P")
    add("--val", "validation period", metavar="P")
    add("--out", f"the run's folder (a new one in {RUNS}/)", metavar="RUN")
    add("--resume", "continue the run in --out, or start it if there is none", action="store_true")
    add("--save-every", "steps between saves, besides every 25 minutes", type=count, metavar="STEPS")
    add("--val-every", "steps between validations (a fifth of the run, at most 1000)", type=count, metavar="STEPS")
    add("--seed", "seeds the weights, the order of samples and dropout (0)", type=number(int, 0, 2**63 - 1))
    step_flags(parser, defaults)
    add = flag_group(parser, "schedule and loss", defaults)
    add("--epochs", "length in passes over the training period", type=count)
    add("--steps", "length in optimiser steps, instead of --epochs", type=count)
    add("--lr", "peak learning rate", type=real)
    add("--warmup", "warm-up steps (500 or a tenth of the run, whichever is less)", type=number(int, 0))
    add("--final-lr", "the share of --lr at which the schedule ends", type=share)
    add("--cooldown", "in place of the cosine, hold the rate, then lower it over this share of the run", type=share)
    add("--weight-decay", "decoupled, on every weight", type=real)
    add("--clip", "largest gradient norm", type=number(float, 1e-6))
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


def model_flags(parser: Parser) -> None:
    add, count, switch = flag_group(parser, "model", PAPER), number(int, 1), argparse.BooleanOptionalAction
    add("--recipe", "where the defaults come from (paper; the demo uses tuned)", choices=("paper", "tuned"))
    add("--arch", "the backbone; fuxi brings its own defaults", choices=("otter", "fuxi"))
    add("--dim", "width of a token", type=count)
    add("--depths", "blocks per stage: 3, mirrored, or all 5 (1 4 1); FuXi takes 1", nargs="+", type=number(int, 0))
    add("--heads", "attention heads", type=count)
    add("--window", "side of an attention window, in tokens (from the grid; 15 on 240x121)", type=count)
    add("--patch", "side of a token, in grid points", type=count)
    add("--ffn", "the feed-forward network", choices=("swiglu", "gelu"))
    add("--position", "absolute position features", choices=("fourier", "harmonics"))
    add("--rope", "rotary positions within windows", action=switch)
    add("--mask-poles", "stop shifted windows from joining the two poles (off)", action=switch)
    add("--clock", "how the model is told the time", choices=("fourier", "solar", "none"))
    add("--scaled-head", "start the head at zero, in units of the 6-hour change (off)", action=switch)
    add("--tendencies", "give the older frames as 6-hour changes (off)", action=switch)
    add("--qk-norm", "normalise Otter's queries and keys (off)", action=switch)


def train_flags(doc: str | None) -> Parser:
    parser = run_flags(doc, PAPER)
    parser.epilog = "Defaults in brackets are Otter Base's. docs/training.md has FuXi's, fine-tuning's and the demo's."
    add = flag_group(parser, "fine-tuning", PAPER)
    add("--init-from", "start from this model, with its store, periods and design", metavar="CHECKPOINT")
    add("--rollout", "train on rollouts that grow from MIN to MAX steps", type=rollout_range, metavar="MIN:MAX")
    add("--ensemble", "train M members on the fair CRPS", type=number(int, 2), metavar="M")
    model_flags(parser)
    return parser

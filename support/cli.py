"""The command line's manners: flags are declared once, and a mistake gets a line, not a traceback."""

import argparse
import os
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import field, fields
from typing import Any

import torch

from support.errors import TryLater, UserError
from support.hardware import PRECISIONS
from support.periods import STEP

MIRROR = "a copy of weatherbench2's bucket; for ecmwf, also aws, azure or google"  # the help of that flag


def command(main: Callable[[], object], less_memory: str) -> None:
    """Run a script's main function, turning a user's mistake into a message and a non-zero exit."""
    try:
        main()
    except TryLater as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        sys.exit(f"error: out of memory; {less_memory}")
    except KeyboardInterrupt:
        sys.exit("interrupted")


class Parser(argparse.ArgumentParser):
    """Shows a script's docstring as written, and reports a wrong flag in one line."""

    def __init__(self, doc: str | None) -> None:
        usage_paragraphs = "\n\n".join((doc or "").split("\n\n")[:2])
        super().__init__(description=usage_paragraphs, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> Any:
        raise UserError(f"{message} (see --help)")


# ---- Types of flags


def number(kind: type, low: float, high: float | None = None) -> Callable[[str], Any]:
    """A finite number from `low` to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not low <= value <= (high or sys.float_info.max):
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}" if high else f"must be at least {low}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type when it rejects a value
    return parse


COUNT, REAL, SHARE, CHANCE = number(int, 1), number(float, 0), number(float, 0, 1), number(float, 0, 0.99)
WHOLE, FRAMES = number(int, 0), number(int, 1, 40)  # a pass gives at most ten days


def lead_hours(text: str) -> int:
    if not text.isdecimal() or int(text) % STEP or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive multiple of {STEP}")
    return int(text)


def rollout_range(text: str) -> tuple[int, int]:
    shortest, _, longest = text.partition(":")
    if not 1 <= int(shortest) <= int(longest or shortest):
        raise ValueError
    return int(shortest), int(longest or shortest)


def loss_weight(text: str) -> str:
    REAL(text.partition("=")[2])
    return text


# ---- Flags as the fields of a dataclass


def flag_group(title: str) -> Callable[..., Any]:
    """A function that declares a field as a flag, from its default, its help and argparse's options."""

    def flag(default: Any, text: str, **options: Any) -> Any:
        if "type" not in options and "choices" not in options and "metavar" not in options:
            options["action"] = argparse.BooleanOptionalAction
        return field(default=default, metadata=dict(group=title, help=text, **options))

    return flag


def parse_flags(
    kind: Any, doc: str | None, argv: Sequence[str] | None, leave_out: Collection[str] = (), show_defaults: bool = True
) -> dict[str, Any]:
    """The flags that were typed, and no others. `leave_out` names groups that this command does not take."""
    parser, groups = Parser(doc), {}
    for setting in fields(kind):
        options = dict(setting.metadata)
        title = options.pop("group", None)
        if title is None or title in leave_out:
            continue
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        if show_defaults and setting.default and not isinstance(setting.default, tuple):
            options["help"] += f" ({setting.default})"
        groups[title].add_argument("--" + setting.name.replace("_", "-"), default=argparse.SUPPRESS, **options)
    typed = vars(parser.parse_args(argv))
    if "steps" in typed and "epochs" in typed:
        parser.error("give --epochs or --steps, not both")
    return typed


def as_typed(flag: str, value: Any) -> str:
    """A setting, as it would be written on the command line."""
    name = flag.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, tuple | list):
        value = (":" if flag == "rollout" else " ").join(map(str, value)) or None
    return f"no --{name}" if value is None else f"--{name} {value}"


def inference_flags(parser: Parser) -> None:
    """The flags that evaluate.py and forecast.py share."""
    add = parser.add_argument
    add("--members", type=COUNT, metavar="M", help="members of an ensemble model (8)")
    add("--seed", type=number(int, 0), default=0, help="seeds the members (%(default)s)")
    add("--device", help="cpu, cuda or cuda:N (cuda if there is one)")
    add("--precision", choices=PRECISIONS, help="of the backbone (half, where that is native and safe)")
    add("--compile", action=argparse.BooleanOptionalAction, help="use torch.compile (on a GPU, if the work repays it)")

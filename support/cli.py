"""The command line: a flag is declared once, and a mistake gets one line, not a traceback."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import MISSING, field, fields
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import torch

from support.errors import TryLater, UserError
from support.hardware import PRECISIONS

Flags = dict[str, Any]  # some settings, by name
AUTO: Any = MISSING  # for a flag whose default is computed, in a table of defaults
MIRROR = "a copy of weatherbench2's bucket; for ecmwf, also google, azure or aws"  # the help of that flag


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
    except ModuleNotFoundError as error:
        if error.name not in ("workflow", "formats"):
            raise
        sys.exit(f"error: this needs nanoOtter's folder {error.name}/; without it, work from a store, with --data")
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


def rollout_range(text: str) -> tuple[int, int]:
    shortest, _, longest = text.partition(":")
    if not 1 <= int(shortest) <= int(longest or shortest):
        raise ValueError
    return int(shortest), int(longest or shortest)


def loss_weight(text: str) -> str:
    REAL(text.partition("=")[2])
    return text


COUNT, REAL, SHARE, CHANCE = number(int, 1), number(float, 0), number(float, 0, 1), number(float, 0, 0.99)
WHOLE, FRAMES = number(int, 0), number(int, 1, 40)  # a pass gives at most ten days
ROLLOUT: dict[str, Any] = dict(type=rollout_range, nargs=None, metavar="MIN:MAX")  # one word, for two numbers


# ---- Flags as the fields of a dataclass


def flag_group(title: str) -> Callable[..., Any]:
    """A function that declares a field as a flag, from its default, its help and any of argparse's options."""

    def flag(default: Any, text: str, **options: Any) -> Any:
        return field(default=default, metadata=dict(group=title, help=text, **options))

    return flag


def options_for(annotation: Any) -> dict[str, Any]:
    """argparse's options for a field of this type. Only plain values are allowed, as a checkpoint must hold them."""
    options: dict[str, Any] = {}
    if get_origin(annotation) in (UnionType, Union):  # such as float | None
        annotation = get_args(annotation)[0]
    if annotation is bool:
        return dict(action=argparse.BooleanOptionalAction)
    if get_origin(annotation) is tuple:
        items = get_args(annotation)
        annotation, options["nargs"] = items[0], "+" if ... in items else len(items)
    if annotation not in (int, float, str):
        raise TypeError(f"a flag is a bool, an int, a float, a str or a tuple of them, not {annotation}")
    return options | dict(type=annotation)


def parse_flags(
    kind: type,
    doc: str | None,
    argv: Sequence[str] | None,
    leave_out: Sequence[str] = (),
    inherited: Sequence[str] = (),
) -> Flags:
    """The flags that the user typed, and no others.

    `leave_out` names groups that this command does not take, and `inherited` those whose defaults are a checkpoint's.
    """
    parser, groups, annotations = Parser(doc), {}, get_type_hints(kind)
    for setting in fields(kind):
        title = setting.metadata.get("group")
        if title is None or title in leave_out:
            continue
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        options = options_for(annotations[setting.name]) | dict(setting.metadata)
        del options["group"]
        if title not in inherited and setting.default not in (None, AUTO, "", ()):
            options["help"] += f" (default: {as_typed(setting.name, setting.default).split(' ', 1)[-1]})"
        options["help"] = options["help"].replace("%", "%%")  # argparse takes it for a format
        groups[title].add_argument("--" + setting.name.replace("_", "-"), default=argparse.SUPPRESS, **options)
    typed = vars(parser.parse_args(argv))
    if "steps" in typed and "epochs" in typed:
        parser.error("give --epochs or --steps, not both")
    return typed


def as_typed(flag: str, value: object) -> str:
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
    events = "events to give probabilities for, in quotes and SI units, such as 'msl<99000' 't2m>308'"
    add("--event", nargs="+", action="extend", default=[], metavar="E", help=events)
    add("--device", help="cpu, cuda, cuda:N or mps (cuda if there is one)")
    add("--precision", choices=PRECISIONS, help="of the backbone (the fastest that is native and safe)")
    add(
        "--compile", action=argparse.BooleanOptionalAction, help="use torch.compile (on a GPU or in int8, if that pays)"
    )

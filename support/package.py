"""nanoOtter as an installed package: the names for Python, and the `nano-otter` command."""

import importlib
import sys

from forecast import at, forecast
from model import Design, load
from support.cli import command
from support.errors import UserError

__all__ = ["Design", "UserError", "at", "forecast", "load"]
SCRIPTS = "data", "train", "distill", "evaluate", "forecast", "pretrained", "plot", "bench"


def main() -> None:
    """`nano-otter train ...` is `python train.py ...`."""
    script = sys.argv[1] if len(sys.argv) > 1 else ""
    if script not in SCRIPTS:
        asked = script in ("-h", "--help")
        print(f"usage: nano-otter {'|'.join(SCRIPTS)} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.argv[:2] = [f"nano-otter {script}"]
    module = importlib.import_module(f"nano_otter.{script}")
    command(module.main, module.LESS_MEMORY)

"""The `nano-otter` command of an installed copy: `nano-otter train ...` is `python train.py ...`."""

import importlib
import sys
from pathlib import Path

SCRIPTS = "data", "train", "distill", "evaluate", "forecast", "plot", "bench"


def main() -> None:
    script = sys.argv[1] if len(sys.argv) > 1 else ""
    if script not in SCRIPTS:
        asked = script in ("-h", "--help")
        print(f"usage: nano-otter {'|'.join(SCRIPTS)} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.path.insert(0, str(Path(__file__).parent))  # the scripts import each other by their plain names
    sys.argv[:2] = [f"nano-otter {script}"]
    importlib.import_module("data").command(importlib.import_module(script).main)


if __name__ == "__main__":
    main()

"""nanoOtter as an installed package: the names for Python, and the `nano-otter` command.

The checkout is flat, and its files say `import model`. Here they run unchanged as nano_otter.model and so on, and such
an import is taken within the package, so that it cannot meet a user's own `model.py`.
"""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

HERE = Path(__file__).parent
ROOT = HERE if (HERE / "model.py").exists() else HERE.parent.parent  # a wheel's copy, or the checkout of `pip -e`
OWN = {file.relative_to(ROOT).parts[0].removesuffix(".py") for glob in ("*.py", "*/*.py") for file in ROOT.glob(glob)}
COMMANDS = {name: name for name in ("data", "train", "distill", "evaluate", "forecast", "pretrained", "plot", "bench")}
COMMANDS["data"] = "workflow.conversion"
__path__ = [str(ROOT)]
__all__ = ["Design", "UserError", "at", "forecast", "load"]


def own_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    if not level and name.partition(".")[0] in OWN:
        globals, level = {"__package__": __name__}, 1
    return __import__(name, globals, locals, fromlist, level)


class Importer(SourceFileLoader):
    """Finds and loads the package's modules, with `own_import` behind their import statements."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": own_import}
        super().exec_module(module)


sys.meta_path.insert(0, Importer)

from .forecast import at, forecast  # noqa: E402
from .model import Design, load  # noqa: E402
from .support.cli import command  # noqa: E402
from .support.errors import UserError  # noqa: E402


def main() -> None:
    """`nano-otter train ...` is `python train.py ...`."""
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        asked = name in ("-h", "--help")
        print(f"usage: nano-otter {'|'.join(COMMANDS)} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.argv[:2] = [f"nano-otter {name}"]
    module = importlib.import_module(f"{__name__}.{COMMANDS[name]}")
    command(module.main, module.LESS_MEMORY)

"""nanoOtter as an installed package: the names for Python, and the `nano-otter` command.

The checkout is flat, and its files say `import model`. Here they run unchanged as nano_otter.model and so on, and such
an import is taken within the package, so that it cannot meet a user's own `model.py`.
"""

import builtins
import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

HERE = Path(__file__).parent
ROOT = HERE if (HERE / "model.py").exists() else HERE.parent.parent  # a wheel's copy, or the checkout of `pip -e`
__path__ = [str(ROOT)]
__all__ = ["Design", "UserError", "at", "forecast", "load"]


def is_ours(name: str) -> bool:
    """Whether this very module is in the checkout. So a scratch folder such as numpy/ hides no library."""
    path = ROOT.joinpath(*name.split("."))
    exists = path.with_name(f"{path.name}.py").is_file() or (path / "__init__.py").is_file()
    return exists and name.partition(".")[0] not in sys.stdlib_module_names


def own_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    if not level and any(map(is_ours, [name, *(f"{name}.{item}" for item in fromlist or ())])):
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

    def run(self, namespace: dict[str, Any]) -> None:
        namespace["__builtins__"] = vars(builtins) | {"__import__": own_import}
        exec(super().get_code(self.name) or "", namespace)

    def exec_module(self, module: ModuleType) -> None:
        self.run(vars(module))

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs, in place of `exec_module`."""
        return compile("__loader__.run(globals())", f"<{name}>", "exec")


sys.meta_path.insert(0, Importer)
warnings.filterwarnings("ignore", r"'nano_otter\.\w+' found in sys.modules")  # by `python -m`, for those imported here

from .forecast import at, forecast  # noqa: E402
from .model import Design, load  # noqa: E402
from .support.cli import command  # noqa: E402
from .support.errors import UserError  # noqa: E402
from .support.runs import COMMANDS  # noqa: E402


def main() -> None:
    """`nano-otter train ...` is `python train.py ...`."""
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        asked = name in ("-h", "--help")
        print(f"usage: nano-otter {'|'.join(COMMANDS)} [--help] ...", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.argv[:2] = [f"nano-otter {name}"]
    module = importlib.import_module(f"{__name__}.{name}")
    command(module.main, module.LESS_MEMORY)

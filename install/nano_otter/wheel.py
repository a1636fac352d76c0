"""Chooses a wheel's files: the commands, and whatever they import from the checkout. So no scratch file is shipped."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def imported(file: Path, root: Path) -> Iterator[Path]:
    """The files of the checkout that one of them imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            level, module = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
            path = file.parents[level - 1] if level else root
            for part in f"{module}.{alias.name}".strip(".").split("."):
                path /= part
                yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])


class Package(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # that only puts install/ on the path
            return
        root = Path(self.root)
        files = [root / f"{name}.py" for name in self.config["commands"]]
        for file in files:
            files += set(imported(file, root)) - set(files)
            build_data["force_include"][str(file)] = f"nano_otter/{file.relative_to(root).as_posix()}"

"""Builds the wheel. The checkout is flat; a wheel holds the same files as the package `nano_otter`.

So that they cannot meet a user's own `model.py` or `data.py`, their imports of each other get that prefix.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Package(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("to work on nanoOtter, run its scripts in the checkout; to install it, leave out -e")
        root, self.scratch = Path(self.root), tempfile.TemporaryDirectory()
        files = [
            file.relative_to(root) for folder in (".", "support", "formats") for file in (root / folder).glob("*.py")
        ]
        own = "|".join({file.parts[0].removesuffix(".py") for file in files})
        for i, file in enumerate(files):
            if file.name.startswith("test") or file.name == "wheel.py":
                continue
            code = (root / file).read_text("utf-8")
            code = re.sub(rf"^( *)from ({own})\b", r"\1from nano_otter.\2", code, flags=re.MULTILINE)
            code = re.sub(rf"^( *)import ({own})$", r"\1import nano_otter.\2 as \2", code, flags=re.MULTILINE)
            (copy := Path(self.scratch.name, str(i))).write_text(code, "utf-8")
            name = "__init__.py" if file.name == "package.py" else file.as_posix()
            build_data["force_include"][str(copy)] = f"nano_otter/{name}"

"""How a model came to be: the `info` of its checkpoint."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from support.periods import Period, Periods

LISTS = "trained_on", "held_out"  # of periods
TABLES, PATHS = ("settings", "pretraining", "source"), ("init_from", "teacher", "repository")  # keys that hold paths


def short_path(text: str) -> str:
    """A path from the working folder, if it lies in that; or else only its name."""
    path, here = Path(text), Path.cwd()
    if path.is_relative_to(here) and here not in Path(os.path.expanduser("~")).parents:  # Path.home() can raise
        path = path.relative_to(here)
    return path.name if path.is_absolute() or ".." in path.parts else str(path)


@dataclass
class Record:
    store: str  # the path of the store that it trained on; see `shareable`
    fingerprint: str  # of the training frames
    synthetic: bool
    periods: Periods
    trained_on: list[Period]  # its ancestors' training periods, then its own
    settings: dict[str, Any]  # this run's flags
    pretraining: dict[str, Any]  # its first ancestor's
    steps: int  # the run's length
    step: int = 0  # how far it has come
    skipped: int = 0  # steps that were not finite
    seconds: float = 0.0  # of all its devices together
    earlier_seconds: float = 0.0  # its ancestors'
    student: bool = False  # it, or an ancestor, was distilled
    teacher: list[Any] | None = None  # the teacher's step, seconds and identity, which tell if that has changed
    held_out: list[Period] = field(default_factory=list)  # its ancestors' test periods
    source: dict[str, str] | None = None  # the repository, revision and licence of an imported ancestor's weights

    @property
    def finished(self) -> bool:
        return self.step == self.steps

    @property
    def all_seconds(self) -> float:
        """Of training, with its ancestors'. For imported weights that is not known."""
        return float("nan") if self.source else self.earlier_seconds + self.seconds

    @property
    def test_periods(self) -> list[Period]:
        """Its ancestors' and its own."""
        return list(dict.fromkeys([*self.held_out, *filter(None, [self.periods.test])]))

    def shareable(self) -> "Record":
        """With nothing of its maker's folders."""

        def shortened(table: dict[str, Any]) -> dict[str, Any]:
            return table | {key: short_path(table[key]) for key in PATHS if table.get(key)}

        tables: dict[str, Any] = {name: shortened(table) for name in TABLES if (table := getattr(self, name))}
        return replace(self, store=short_path(self.store), **tables)

    def to_plain(self) -> dict[str, Any]:
        """With periods as text, so that a checkpoint holds no class of ours."""
        periods = {name: period and str(period) for name, period in self.periods._asdict().items()}
        return vars(self) | {"periods": periods} | {key: [str(p) for p in getattr(self, key)] for key in LISTS}

    @staticmethod
    def from_plain(info: dict[str, Any]) -> "Record":
        periods = Periods(**{name: text and Period.parse(text) for name, text in info["periods"].items()})
        lists = {key: [Period.parse(text) for text in info.get(key, [])] for key in LISTS}
        return Record(**{**info, **lists, "periods": periods})

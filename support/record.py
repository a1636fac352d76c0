"""Reading a checkpoint file safely, and its `info`: the record of how its model was trained."""

import hashlib
import os
import pickle
import zipfile
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch

from support.errors import UserError
from support.files import is_at
from support.periods import Period, Periods

CHECKPOINT_FORMAT = 2  # format 1 lacks some fields, whose defaults are what it meant
DAMAGE = zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, OSError, KeyError, TypeError, ValueError
LISTS = "trained_on", "held_out"  # of periods
TABLES, PATHS = ("settings", "pretraining", "source"), ("init_from", "teacher", "repository")  # keys that hold paths


def public_name(path: Path, otherwise: str = "home") -> str:
    """The last part of a path, unless that is a user's name."""
    home = Path(os.path.expanduser("~"))  # Path.home() can raise
    return otherwise if path.name == home.name or path.parent in (Path("/home"), Path("/Users")) else path.name


def short_path(text: str) -> str:
    """A path from the working folder, if it lies in that; or else only its name."""
    path, here = Path(text), Path.cwd()
    if path.is_relative_to(here) and here not in Path(os.path.expanduser("~")).parents:
        path = path.relative_to(here)
    return public_name(path) if path.is_absolute() or ".." in path.parts else str(path)


@dataclass
class Record:
    """Its ancestors are the model that it was fine-tuned or distilled from, that one's, and so on."""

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
    teacher: list[float | str] | None = None  # the teacher's step, seconds and identity, which tell if that has changed
    held_out: list[Period] = field(default_factory=list)  # its ancestors' test periods
    source: dict[str, str] | None = None  # the repository, revision and licence of an imported ancestor's weights
    days: list[int] | None = None  # of the year, from 0, that it has learnt from
    lost_seasons: bool = False  # it was allowed to learn from fewer seasons than its parent knew
    map_ranges: dict[str, list[float]] = field(default_factory=dict)  # by channel: see `train.map_ranges`
    code: str = ""  # digests of the code that began its ancestors' runs, and its own

    @property
    def finished(self) -> bool:
        return self.step == self.steps

    @property
    def test_periods(self) -> list[Period]:
        """Its ancestors' and its own."""
        return list(dict.fromkeys([*self.held_out, *filter(None, [self.periods.test])]))

    def shareable(self) -> "Record":
        """With nothing of its author's folders."""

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


def read_checkpoint(path: str | Path, verify: bool = True) -> dict[str, Any]:
    """The contents of a checkpoint file, or of a run folder's model.pt. Without `verify`, no tensor is read yet."""
    file = Path(path, "model.pt") if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UserError(f"there is no checkpoint at {file}; name a run folder or its model.pt")
    try:
        with file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            if verify and archive.testzip():  # torch writes checksums, but does not read them
                raise ValueError("a checksum fails")
            checksums = [entry.CRC for entry in archive.infolist() if "/data/" in entry.filename]  # of the tensors
            contents = dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
            if not is_at(stream.fileno(), file):  # a live run has just saved, and torch opens the file twice
                return read_checkpoint(path, verify)
        version = contents["format"]
    except DAMAGE as error:
        raise UserError(f"{file} is damaged, or is not a nanoOtter checkpoint; copy it again") from error
    if version not in range(1, CHECKPOINT_FORMAT + 1):
        raise UserError(f"{file} has checkpoint format {version}; update nanoOtter to read it")
    contents["info"] = known_fields(Record, contents["info"], contents, file)
    return contents | dict(identity=hashlib.sha256(repr(checksums).encode()).hexdigest()[:16])


def read_record(path: str | Path) -> Record:
    return Record.from_plain(read_checkpoint(path, verify=False)["info"])


def at_default(*instances: Any) -> list[str]:
    """The fields of some dataclasses that have their default values."""
    return [x.name for instance in instances for x in fields(instance) if getattr(instance, x.name) == x.default]


def known_fields(kind: type, values: dict[str, Any], checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any]:
    """The saved values of a dataclass. A field that only a fork has is left out if it was at its default there."""
    known = {x.name for x in fields(kind)}
    if unknown := values.keys() - known - {*checkpoint.get("at_default", ())}:
        raise UserError(f"{path} has {', '.join(sorted(unknown))}, from a newer release or a fork; update nanoOtter")
    return {name: value for name, value in values.items() if name in known}

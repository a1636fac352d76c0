"""Run folders: choosing one, finding one, and describing one with its settings and a copy of its code."""

import hashlib
import itertools
import json
import os
import re
import sys
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path

from support.cli import Flags
from support.errors import UserError
from support.files import atomic, check_writable, locked, scratch
from support.log import LOG_COLUMNS
from support.processes import RANK, agreed, joined
from support.record import Record, public_name, read_record, short_path

RUNS = Path("runs")
GENERATED = "made-frames"  # in a student's folder while it trains: the store of its teacher's trajectories
ROOT = Path(__file__).parent.parent
COMMANDS = "data", "train", "distill", "evaluate", "forecast", "pretrained", "plot", "bench"


def newest_run(students: bool = True) -> str:
    for file in sorted(RUNS.glob("*/model.pt"), key=lambda file: file.stat().st_mtime, reverse=True):
        record = read_record(file)
        if record.finished and (students or not record.student):
            print(f"using the newest finished run, {file.parent}")
            return str(file.parent)
    raise UserError(f"there is no finished run in {RUNS}/; run train.py or pretrained.py first, or name a checkpoint")


def is_checkpoint(path: Path) -> bool:
    """Whether a path is a run or its model, rather than forecast files."""
    if not path.exists():
        raise UserError(f"there is no checkpoint or forecast at {path}; name a run folder, or a forecast's files")
    if path.is_dir():
        return any((path / name).exists() for name in ("model.pt", "log.csv"))
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/data.pkl") for name in archive.namelist())  # as torch.save writes it
    return path.suffix == ".pt"


def folder_of(checkpoint: str | Path) -> Path:
    path = Path(checkpoint).resolve()
    return path if path.is_dir() else path.parent


def run_name(checkpoint: str | Path) -> str:
    """Its run folder's name or, for a file that was renamed or lies in a home folder, the file's."""
    path = Path(checkpoint).resolve()
    return public_name(folder_of(path), "model") if path.is_dir() or path.stem in ("model", "resume") else path.stem


def distinct_names(names: Sequence[str], paths: Sequence[Path], taken: Sequence[str] = ()) -> list[str]:
    """A name that clashes gets its folder, if that lies in the working folder; or else a number."""
    new = list(names)
    for i, path in enumerate(paths):
        if [*names, *taken].count(names[i]) > 1:
            new[i] = "/".join(Path(short_path(os.path.abspath(path))).parts[-2:]) or names[i]
    for i, name in enumerate(before := list(new)):
        if [*before, *taken].count(name) > 1:
            new[i] = f"{names[i]}-{i + 1}"
            print(f"{new[i]} is {paths[i]}")
    return new


def group_names(groups: Sequence[Sequence[str]]) -> list[str]:
    """For each group of names, the words that begin them all, as `base` does base-0 and base-1; or else its first."""

    def shared_words(names: Sequence[str]) -> str:
        first, *others = names
        starts = (first[: x.end()] for x in re.finditer("[-_. ]", first))
        shared = [start for start in starts if all(name.startswith(start) for name in others)]
        return shared[-1][:-1] if shared and others else ""

    wanted = [shared_words(names) for names in groups]
    taken = [*wanted, *itertools.chain(*groups)]
    return [name if name and taken.count(name) == 1 else names[0] for name, names in zip(wanted, groups, strict=True)]


def store_of(record: Record, checkpoint: str | Path) -> str:
    """The store that a model trained on. model.pt has a short path; its run's settings.json has the whole one."""
    short = Path(record.store)
    with suppress(OSError, ValueError, KeyError, TypeError):  # the file has travelled alone
        whole = Path(json.loads((folder_of(checkpoint) / "settings.json").read_text())["store"])
        if not short.is_absolute() and whole.name == short.name and whole.exists():
            return str(whole)
    return str(short)


def new_folder() -> str:
    """Make one, so that runs which start in the same second get one each."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{i}" for i in itertools.count(1)))
    check_writable(RUNS)
    RUNS.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := RUNS / next(names)).mkdir()
            return str(folder)


@contextmanager
def run_folder(typed: Flags, student: bool = False) -> Iterator[tuple[str, bool]]:
    """Lock --out or a new folder, and yield it with whether to resume a run there. Under torchrun, join the others."""
    if typed.get("resume") and "out" not in typed:
        raise UserError("--resume needs --out, the run's folder")
    source_code()  # read it now, before the user edits it for the next run
    with joined(typed.get("device")):
        out = agreed(typed.get("out") or (new_folder() if RANK == 0 else None))
        with locked(Path(out), new=not typed.get("out")) if RANK == 0 else nullcontext():
            yield out, has_begun(out, typed.get("resume", False), student)


def has_begun(out: str, resume: bool, student: bool) -> bool:
    """Whether a folder holds a run to resume. Never lets one be overwritten.

    A `student` that has saved no step may start again with other flags, so that its generated frames are not lost.
    """
    log, state, model, generated = (Path(out, name) for name in ("log.csv", "resume.pt", "model.pt", GENERATED))
    if not model.exists() and not (state.exists() and read_record(state).step):
        logged = log.exists() and log.read_text().strip() != LOG_COLUMNS
        if (student and state.exists()) if generated.exists() else not logged:
            return resume and state.exists()  # there is nothing to lose
    if not state.exists():
        advice = f"use --init-from {out} with another --out" if model.exists() else "start again with another --out"
        raise UserError(f"{out} already holds a run, with no resume.pt; {advice}")
    if not resume:
        raise UserError(f"{out} already holds a run; continue it with --resume, or choose another --out")
    return True


@cache
def source_code() -> dict[Path, bytes]:
    """The commands, their three folders, and whatever else a fork has imported from this checkout."""
    files = [ROOT / f"{name}.py" for name in COMMANDS]
    files += [file for folder in ("support", "formats", "workflow") for file in (ROOT / folder).glob("*.py")]
    imported = [str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())]
    files += [Path(file) for file in imported if file.startswith(f"{ROOT}/") and file.endswith(".py")]
    names = {file.relative_to(ROOT) for file in files}
    ours = [name for name in names if all(map(str.isidentifier, name.parent.parts))]  # not a .venv in the checkout
    return {name: (ROOT / name).read_bytes() for name in ours if (ROOT / name).is_file()}


def code_digest() -> str:
    """Tells whether two runs trained with the same code. Scoring, pictures and file formats do not count."""
    tools = "evaluate", "forecast", "pretrained", "plot", "bench", "formats", "workflow"
    texts = [text for name, text in sorted(source_code().items()) if name.with_suffix("").parts[0] not in tools]
    return hashlib.sha256(b"".join(texts)).hexdigest()[:16]


def code_copies(run: Path) -> list[Path]:
    """A run's folder `code`, then `code-2` and so on if it was resumed with other code."""
    names = itertools.chain(["code"], (f"code-{i}" for i in itertools.count(2)))
    return list(itertools.takewhile(Path.exists, (run / name for name in names)))


def own_code_advice(checkpoint: str | Path) -> str:
    copies = code_copies(folder_of(checkpoint))
    return "undo the change, or run the code that trained it" + (f", in {copies[-1]}/" if copies else "")


def keep_code(run: Path) -> None:
    copies, source = code_copies(run), source_code()
    with suppress(IndexError, OSError):  # there is no copy yet, or it lacks a file
        if all((copies[-1] / name).read_bytes() == text for name, text in source.items()):
            return
    with scratch(run) as folder:
        for name, text in source.items():
            (folder / "code" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "code" / name).write_bytes(text)
        (folder / "code").rename(run / (f"code-{len(copies) + 1}" if copies else "code"))


def describe(run: Path, record: Record, design: Flags, parameters: int) -> None:
    """Keep the code, and write settings.json for people and scripts. nanoOtter reads only the store's path there."""
    if RANK == 0:
        keep_code(run)
        info = record.to_plain()
        about = record.settings | {name: value for name, value in design.items() if name in record.settings}
        about |= {key: info[key] for key in ("store", "periods", "source", "steps")} | dict(parameters=parameters)
        with atomic(run / "settings.json") as partial:
            partial.write_text(json.dumps(about, indent=2) + "\n")

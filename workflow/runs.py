"""Run folders: choosing one, finding one, describing one and resuming one."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from data import Store
from model import Forecaster, load, read_record
from support.cli import as_typed
from support.errors import UserError
from support.files import atomic, locked
from support.processes import RANK, agreed, joined

RUNS = Path("runs")
MADE = "made-frames"  # in a student's folder while it trains: the store of its teacher's trajectories
FREE_ON_RESUME = "out", "resume", "data", "device", "precision", "compile", "low_memory", "save_every", "val_every"
LOG_COLUMNS = "step,samples,seconds,lr,horizon,loss,grad_norm,skipped,val_loss,val_persistence"


def newest_run(students: bool = True) -> str:
    for file in sorted(RUNS.glob("*/model.pt"), key=lambda file: file.stat().st_mtime, reverse=True):
        record = read_record(file)
        if record.finished and (students or not record.student):
            print(f"using the newest finished run, {file.parent}")
            return str(file.parent)
    raise UserError(f"there is no finished run in {RUNS}/; run train.py or pretrained.py first, or name a checkpoint")


def folder_of(checkpoint: str | Path) -> Path:
    path = Path(checkpoint).resolve()
    return path if path.is_dir() else path.parent


def run_name(checkpoint: str | Path) -> str:
    return folder_of(checkpoint).name


def store_of(model: Forecaster, checkpoint: str | Path) -> str:
    """The store that it trained on. model.pt has a short path; its run's settings.json has the whole one."""
    short = Path(model.record.store)
    with suppress(OSError, ValueError, KeyError, TypeError):  # the file has travelled alone
        whole = Path(json.loads((folder_of(checkpoint) / "settings.json").read_text())["store"])
        if not short.is_absolute() and whole.name == short.name and whole.exists():
            return str(whole)
    return str(short)


def new_folder() -> str:
    """Make one, so that runs which start in the same second get one each."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{i}" for i in itertools.count(1)))
    RUNS.mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := RUNS / next(names)).mkdir()
            return str(folder)


@contextmanager
def run_folder(typed: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Lock --out or a new folder, and yield it with whether to resume a run there. Under torchrun, join the others."""
    if typed.get("resume") and "out" not in typed:
        raise UserError("--resume needs --out, the run's folder")
    with joined(typed.get("device")):
        out = agreed(typed.get("out") or (new_folder() if RANK == 0 else None))
        with locked(Path(out), new=not typed.get("out")) if RANK == 0 else nullcontext():
            yield out, has_begun(out, typed.get("resume", False))


def has_begun(out: str, resume: bool) -> bool:
    """Whether a folder holds a run to resume. Never lets one be overwritten."""
    log, state, model, made = (Path(out, name) for name in ("log.csv", "resume.pt", "model.pt", MADE))
    stepped = model.exists() or made.exists() or (log.exists() and log.read_text().strip() != LOG_COLUMNS)
    if not stepped and not (state.exists() and read_record(state).step):
        return resume and state.exists()  # if it failed before its first step, there is nothing to lose
    if not state.exists():
        advice = f"use --init-from {out} with another --out" if model.exists() else "start again with another --out"
        raise UserError(f"{out} already holds a run, with no resume.pt; {advice}")
    if not resume:
        raise UserError(f"{out} already holds a run; continue it with --resume, or choose another --out")
    return True


def kept(settings: Any) -> dict[str, Any]:
    """The settings that define a run, and go into its record."""
    return {name: value for name, value in vars(settings).items() if name not in FREE_ON_RESUME}


def describe(model: Forecaster, out: Path) -> None:
    """Write settings.json, for people and scripts. nanoOtter itself reads only the store's path there."""
    if RANK == 0:
        record = model.record.to_plain()
        design = {name: value for name, value in vars(model.design).items() if name in record["settings"]}
        about = {key: record[key] for key in ("store", "periods", "source", "steps")} | dict(parameters=model.size())
        with atomic(out / "settings.json") as partial:
            partial.write_text(json.dumps(record["settings"] | design | about, indent=2) + "\n")


def resumed(kind: Any, typed: dict[str, Any]) -> tuple[Forecaster, Store, Any]:
    """The run in --out at its last save, its store, which may have moved, and its settings, whose class is `kind`."""
    out = typed["out"]
    model = load(Path(out, "resume.pt"))
    saved = model.record.settings
    if ("student_blocks" in saved) != hasattr(kind, "student_blocks"):
        raise UserError(f"resume {out} with the script that began it, train.py or distill.py")
    if unknown := saved.keys() - {field.name for field in fields(kind)}:
        raise UserError(f"{out} began with {', '.join(sorted(unknown))}; update nanoOtter to resume it")
    free = {flag: value for flag, value in typed.items() if flag in FREE_ON_RESUME}
    settings, asked = kind.merge(free, typed=saved), kind.merge(typed=saved | typed)
    for flag in typed:
        own, given = getattr(settings, flag), getattr(asked, flag)
        if given != own:
            raise UserError(f"{out} began with {as_typed(flag, own)}, not {as_typed(flag, given)}")
    store = Store(settings.data or model.record.store)
    if not store.holds(model.record.periods.train, model.record.fingerprint):
        raise UserError(f"{store.path} is not the store that {out} began with; name that one with --data")
    model.record.store = str(store.path.resolve())
    print(f"resuming from step {model.record.step}", flush=True)
    return model, store, settings

"""Writing so that a kill, a full disk or a second writer loses nothing, and reading a file that may be replaced.

A lock is a hidden file, as a lock on a folder would hold only on one machine of a network. It dies with its process.
"""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from support.errors import UserError, size_text

FORMULA = "=+-@\t\r'"  # what a spreadsheet would run, and the mark that stops it


def as_text(cell: str) -> str:
    """A name, with an apostrophe before it if a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell[:1] in FORMULA else cell


@contextmanager
def holding(lock: Path, if_held: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold a lock. If another has it, call `if_held` and, unless that raises, wait."""
    while True:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if_held()
                fcntl.flock(file, fcntl.LOCK_EX)
            if not is_at(file.fileno(), lock):  # its last holder removed it
                continue
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return


def is_at(handle: int, path: Path) -> bool:
    """Whether a path still names the file that was opened."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(handle), path.stat())
    return False


@contextmanager
def locked(folder: Path, new: bool = False) -> Iterator[None]:
    """Create `folder`, unless the caller just has, and refuse other writers for a whole command."""

    def refuse() -> None:
        raise UserError(f"another process is writing to {folder}; wait for it, or change --out")

    new = new or not folder.exists()
    try:
        with holding(folder / ".lock", refuse):
            sweep(folder)
            yield
    finally:
        if new:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty: a refused command leaves nothing behind


@contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Wait for others that are changing the same few files of a folder."""
    with holding(folder / ".turn", lambda: print(f"waiting for another process in {folder}", flush=True)):
        sweep(folder)
        yield


def sweep(folder: Path) -> None:
    """Remove the scratch folders of writers that were killed."""

    def alive() -> None:
        raise BlockingIOError

    for lock in folder.glob(".partial-*.lock"):
        with suppress(OSError), holding(lock, alive):
            shutil.rmtree(lock.with_suffix(""))


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, which no other writer touches while this one lives."""
    sweep(folder)
    own = folder / f".partial-{uuid.uuid4().hex}"
    with holding(own.with_suffix(".lock")):
        own.mkdir()
        try:
            yield own
        finally:
            shutil.rmtree(own, ignore_errors=True)


@contextmanager
def atomic(path: Path, replace: bool = True) -> Iterator[Path]:
    """Yield a path to write to. It becomes `path` only once it is whole and on the disk; the last writer's stays."""
    with scratch(path.parent) as folder:
        try:
            yield (partial := folder / path.name)
        except RuntimeError as error:  # how torch and netCDF report a failed write
            if not re.search("NetCDF|inline_container|PytorchStream|basic_ios|iostream", str(error)):
                raise
            raise UserError(f"could not write {path}; is the disk full? An earlier one is untouched") from error
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
            return
        with in_turn(path.parent):
            if path.exists():
                raise UserError(f"another process has just written {path}; choose a file with --out")
            partial.rename(path)


def check_disk(what: str, size: float, path: Path, advice: str) -> None:
    """Refuse to write `size` bytes to a path, which need not exist yet, if its disk lacks the room."""
    free = shutil.disk_usage(next(x for x in (path, *path.resolve().parents) if x.exists())).free
    if size > free:
        raise UserError(f"{what} needs {size_text(size)}, and its disk has {size_text(free)} free; {advice}")


def cached(file: Path, size: int, write: Callable[[IO[bytes]], None], replaces: str) -> IO[bytes]:
    """Open a file of this size, and write it first if need be. Older ones, which match `replaces`, are then removed."""
    sweep(file.parent)
    with suppress(FileNotFoundError):
        if file.stat().st_size == size:
            return file.open("rb")
    with in_turn(file.parent):
        if not file.exists() or file.stat().st_size != size:  # unless the process that we waited for wrote it
            for stale in file.parent.glob(replaces):
                stale.unlink()  # a process that has it open can still read it
            print(f"writing {size_text(size)} to {file}, once")
            with atomic(file) as partial, partial.open("wb") as stream:
                write(stream)
        return file.open("rb")


def watch(path: Path) -> Callable[[], None]:
    """A check that a file is still as it is now, for readers that open it more than once."""

    def stamp() -> tuple[int, int, int]:
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def check() -> None:
        if stamp() != first:
            raise UserError(f"{path} changed while it was being read; run this again once it is written")

    first = stamp()
    return check

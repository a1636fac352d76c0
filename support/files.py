"""Writing so that a kill, a full disk or a second writer loses nothing, and reading a file that may be replaced.

A lock is a hidden file, as a lock on a folder would hold only on one machine of a network. It dies with its process.
"""

import atexit
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from support.errors import UserError, size_text

FORMULA = "=+-@\t\r'"  # what a spreadsheet would run, and the mark that stops it


class CannotWrite(UserError):
    """A folder is read-only, or has no locks."""


def as_text(cell: str) -> str:
    """A name, with an apostrophe before it if a spreadsheet would run it as a formula."""
    return f"'{cell}" if cell[:1] in FORMULA else cell


@contextmanager
def holding(lock: Path, if_held: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold a lock. If another has it, call `if_held` and, unless that raises, wait."""
    while True:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = lock.open("a")
        except OSError as error:
            raise CannotWrite(f"cannot write in {lock.parent} ({error.strerror}); choose another --out") from None
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if_held()
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:  # such as Lustre, if it is mounted without them
                lock.unlink(missing_ok=True)
                raise CannotWrite(
                    f"{lock.parent} has no file locks (flock: {error.strerror}), which keep two commands from damaging "
                    "each other's files; choose an --out on another file system, or have this one mounted with flock"
                ) from None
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
        with suppress(OSError, CannotWrite), holding(lock, alive):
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


def nearest_folder(path: Path) -> Path:
    """The folder itself, or else the nearest one above it that exists."""
    return next(x for x in (path, *path.absolute().parents) if x.is_dir())


def check_writable(path: Path) -> None:
    """Try to write where a file or a folder will be, so that a command can fail before its long work."""
    with holding(nearest_folder(path) / f".partial-{uuid.uuid4().hex}.lock"):
        pass


def is_writable(path: Path) -> bool:
    with suppress(CannotWrite):
        check_writable(path)
        return True
    return False


def cache_folder(usual: Path) -> Path:
    """The usual folder of a cache or, if that cannot be written, one in TMPDIR that goes when this process ends."""
    if is_writable(usual):
        return usual
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    print(f"cannot write in {usual}, so its files are not kept for the next command")
    return Path(folder)


def check_disk(what: str, size: float, path: Path, advice: str) -> None:
    """Refuse to write `size` bytes to a path, which need not exist yet, if it is read-only or its disk lacks room."""
    check_writable(path)
    free = shutil.disk_usage(nearest_folder(path)).free
    if size > free:
        raise UserError(f"{what} needs {size_text(size)}, and its disk has {size_text(free)} free; {advice}")


def cached(file: Path, size: int, write: Callable[[IO[bytes]], None], replaces: str) -> IO[bytes]:
    """Open a file of this size, and write it first if need be. Older ones, which match `replaces`, are then removed."""
    sweep(file.parent)
    with suppress(FileNotFoundError):
        if file.stat().st_size == size:
            return file.open("rb")
    file = cache_folder(file.parent) / file.name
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

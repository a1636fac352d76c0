"""Writing so that a kill, a full disk or a second writer loses nothing."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.errors import UserError


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:  # how torch and netCDF report a failed write
        if not re.search("NetCDF|inline_container|PytorchStream|basic_ios|iostream", str(error)):
            raise
        raise UserError(f"could not write {path}; is the disk full? An earlier one is untouched") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other writers out. The lock dies with the process."""
    new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(handle)
        raise UserError(f"another process is writing to {folder}; wait for it, or change --out") from None
    try:
        yield
    finally:
        if new and not any(folder.iterdir()):  # a refused command leaves nothing behind
            folder.rmdir()
        os.close(handle)

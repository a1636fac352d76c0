"""The errors that users see, and the wording that their messages share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the way out."""


class TryLater(UserError):
    """No mistake: a source is down, or has nothing fresh. A command exits with 75, sysexits' EX_TEMPFAIL."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f'{error}. In the nanoOtter folder, run: pip install ".[{extra}]"') from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def listed(things: Sequence[object], most: int = 4) -> str:
    more = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + more

"""The errors that users see, the wording that they share, and turning a failed read into one."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from tqdm import tqdm

PAUSES = 1, 2, 4, 8, 16, 30, 60  # seconds before each new try of a failed download
PATIENCE = 60  # seconds of silence from a server
LONGEST_PAUSE = 300  # seconds that a server may ask for; beyond it, the command ends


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


def http_status(error: BaseException | None) -> int:
    """Of a failed request, as aiohttp, urllib, requests and httpx give it; or 0."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", 0)


def retry_after(error: BaseException | None) -> float:
    """The seconds that the server of a failed request asks us to wait, as a number or a date; or 0."""
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", {})
    text = headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        return int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def attempt(source: str, action: Callable[[], Any]) -> Any:
    """Do some reading. A download that fails is tried again; whatever fails in the end names its source."""
    pauses: Iterator[float] = iter(PAUSES if "://" in source else ())
    while True:
        try:
            return action()
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            cause = f"{type(error).__name__}: {first_line(error)}"
            if "://" not in source:
                fault = "it is truncated, damaged or not weather data"
                raise UserError(f"cannot read {source}: {fault} ({cause})") from error
            if isinstance(error, FileNotFoundError | ValueError) or http_status(error) in (401, 403):
                raise UserError(f"cannot read {source} ({cause}); check the address, or use another copy") from error
            if (pause := next(pauses, None)) is None:
                raise TryLater(f"cannot read {source} ({cause}); the same command continues from here") from error
            if (pause := max(pause, retry_after(error), retry_after(error.__cause__))) > LONGEST_PAUSE:
                raise TryLater(f"{source} asks for a pause of {pause:.0f} s; then run the same command") from error
            tqdm.write(f"download failed ({cause}); trying again in {pause:.0f} s")
            time.sleep(pause)

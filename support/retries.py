"""Reading that may fail: a download is tried again, and an error names its source."""

import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from support.errors import TryLater, UserError, first_line

PAUSES = 1, 2, 4, 8, 16, 30, 60  # seconds before each new try of a failed download
PATIENCE = 60  # seconds of silence from a server


def http_status(error: BaseException | None) -> int:
    """Of a failed request, as aiohttp, urllib, requests and httpx give it; or 0."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", 0)


def attempt(source: str, action: Callable[[], Any]) -> Any:
    """Do some reading. A download that fails is tried again; whatever fails in the end names its source."""
    pauses = iter(PAUSES if "://" in source else ())
    while True:
        try:
            return action()
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each format's library has errors of its own
            cause = f"{type(error).__name__}: {first_line(error)}"
            if "://" not in source:
                raise UserError(
                    f"cannot read {source}: it is truncated, damaged or not weather data ({cause})"
                ) from error
            if isinstance(error, FileNotFoundError | ValueError) or http_status(error) in (401, 403):
                raise UserError(f"cannot read {source} ({cause}); check the address, or use another copy") from error
            if (pause := next(pauses, None)) is None:
                raise TryLater(f"cannot read {source} ({cause}); the same command continues from here") from error
            tqdm.write(f"download failed ({cause}); trying again in {pause} s")
            time.sleep(pause)

"""What comes from the web: WeatherBench 2's ERA5, ECMWF's open analyses, and the Otter authors' files."""

import hashlib
import logging
import math
import shutil
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from formats.fields import Field, Unusable
from formats.files import decoded, open_inputs, open_zarr
from support.errors import PATIENCE, TryLater, UserError, attempt, first_line, http_status, listed, needs_extra
from support.files import atomic, cache_folder, check_disk, in_turn
from support.grids import Grid
from support.periods import STEP, Period, dates, list_times
from support.variables import Channel

GOOGLE = "https://storage.googleapis.com/"
BUCKET = f"{GOOGLE}weatherbench2/datasets/era5"
WEATHERBENCH = {
    "240x121": "1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr",
    "64x32": "1959-2023_01_10-6h-64x32_equiangular_conservative.zarr",
    "1440x721": "1959-2022-6h-1440x721.zarr",
}
ANALYSES = Path("datasets/ecmwf")
FRESH = 24  # hours: the age of the oldest analysis that is used without being named
CONNECTIONS = 6  # so that the wait for each field's answer is not paid 328 times over
ECMWF_NAMES = {
    "geopotential": "gh", "specific_humidity": "q", "temperature": "t", "u_component_of_wind": "u",
    "v_component_of_wind": "v", "vertical_velocity": "w", "relative_humidity": "r", "vorticity": "vo",
    "2m_temperature": "2t", "10m_u_component_of_wind": "10u", "10m_v_component_of_wind": "10v",
    "mean_sea_level_pressure": "msl",
}  # fmt: skip
ATTRIBUTION = (
    "Based on data and products of the European Centre for Medium-Range Weather Forecasts (ECMWF), www.ecmwf.int, "
    "under CC BY 4.0. They have been modified: this is not ECMWF's forecast."
)
STATISTICS = "https://raw.githubusercontent.com/cambridge-mlg/otter/4ba3de3d3d2dad8c41ebfead959e39c00b4bdc4d"
STATISTICS += "/otter/data/normalisation/stats"
CHECKSUMS = {
    "era5_240x121_mean.nc": "c4a6458e5c652ca73b0891aea52d57c6fcba742eae27834cbd82b5defd0ca595",
    "era5_240x121_std.nc": "fac799fa063dde189fe4746aff128291eda6a056ef057e3f9b06ee0c34150892",
}


@contextmanager
def open_source(
    inputs: Sequence[str | Path], grid: Grid | None, mirror: str | None = None
) -> Iterator[list[Field | Unusable]]:
    """The fields of some files, of a Zarr URL, or of `weatherbench2` on the coarsest of its grids that serves."""
    first = str(inputs[0])
    if len(inputs) > 1 or not (first == "weatherbench2" or "://" in first):
        with open_inputs(inputs) as found:
            yield found
        return
    url = (first if "://" in first else mirror or BUCKET).rstrip("/").replace("gs://", GOOGLE)
    if first == "weatherbench2" and ".zarr" not in Path(url).name:  # the folder of its stores
        finer = grid and np.greater(grid.shape, (121, 240)).any()
        url += "/" + WEATHERBENCH.get(str(grid), WEATHERBENCH["1440x721" if finer else "240x121"])
    yield attempt(url, lambda: decoded(open_zarr(url), url))


# ---- ECMWF's open data


class NotPublished(UserError):
    """A run is not on the server, or only some of it is."""


class NotYet(NotPublished, TryLater):
    """The same, of a run that may still come."""


def is_message(contents: bytes) -> bool:
    """Whether some bytes are one whole message of GRIB 2."""
    return contents[:4] + contents[-4:] == b"GRIB7777" and int.from_bytes(contents[8:16]) == len(contents)


class OpenData:
    """Step 0 of the IFS runs, which is their analysis. What has been fetched is kept in ANALYSES."""

    def __init__(self, channels: Sequence[Channel], mirror: str | None) -> None:
        if lacking := [channel for channel in channels if channel.name not in ECMWF_NAMES]:
            raise UserError(f"ECMWF's open analyses have no {listed(lacking)}; use files that do")
        levels: dict[str, list[int]] = defaultdict(list)
        for channel in channels:
            levels[ECMWF_NAMES[channel.name]] += [round(channel.level)] if channel.level else []
        self.requests: dict[tuple[int, ...], list[str]] = defaultdict(list)  # one for each set of levels
        for name, own in levels.items():
            self.requests[tuple(own)].append(name)
        self.mirror, self.whole = mirror, dict[str, bytes]()  # the last file from a server that does not send parts
        self.connect()

    def connect(self) -> None:
        with needs_extra("grib"):
            from ecmwf.opendata import Client

        try:
            self.client = Client((self.mirror or "ecmwf").rstrip("/"), maximum_retries=1)  # `attempt` tries again
        except OSError as error:  # Azure's is asked for a token
            advice = "try later, or another --mirror"
            raise TryLater(f"cannot reach {self.mirror} ({first_line(error)}); {advice}") from error
        except ValueError:
            raise UserError(f"--mirror {self.mirror} is not ecmwf, google, azure, aws or a URL") from None
        send = self.client.session.request
        self.client.session.request = lambda *args, **options: send(*args, **options | dict(timeout=PATIENCE))

    @cached_property
    def folder(self) -> Path:
        return cache_folder(ANALYSES)

    def files(self, when: int) -> list[Path]:
        files = []
        for levels, names in self.requests.items():
            contents = hashlib.sha256(repr((self.client.url, levels, names)).encode()).hexdigest()[:12]
            files.append(file := self.folder / f"{dates(when)}-{contents}.grib2")
            if not file.exists():
                self.fetch(when, *self.locate(when, levels, names), file)
        return files

    def ask(self, when: int, request: Callable[[], Any]) -> Any:
        """Make one request about a run, again if need be."""

        def once() -> Any:
            try:
                return request()
            except OSError as error:
                if http_status(error) in (404, 416):  # or the file is as yet shorter than its index says
                    raise self.missing(when) from None
                if http_status(error) in (401, 403) and self.client.use_sas_token:  # Azure's lasts 45 minutes
                    self.connect()
                    raise OSError("the token has expired") from None
                raise
            except ValueError as error:  # an index that was cut short is not JSON
                raise self.missing(when) if "Cannot find index entries" in str(error) else OSError(error) from None

        return attempt(f"{self.client.url} at {dates(when)}", once)

    def missing(self, when: int) -> NotPublished:
        names = [name for names in self.requests.values() for name in names]
        return (NotYet if abs(time.time() / 3600 - when) < 2 * FRESH else NotPublished)(
            f"{self.client.url} lacks the run of {dates(when)} UTC, or some of its {listed(names, 12)}: it is not yet "
            "published, or no longer kept. Give another --start; for older runs, try --mirror google"
        )

    def locate(self, when: int, levels: Sequence[int], names: list[str]) -> tuple[str, Sequence[tuple[int, int]]]:
        """The address of a run's file, and the offset and length of each field, by its index.

        The client's own download starts again after any failure, and sends most of its requests with no time limit.
        """
        request = dict(date=dates(when).item(), step=0, type="fc", param=names, levtype="pl" if levels else "sfc")
        request |= dict(levelist=list(levels)) if levels else {}
        ((url, parts),) = self.ask(when, lambda: self.client._get_urls(request, use_index=True).urls)
        if len(parts) < len(names) * max(1, len(levels)):
            raise self.missing(when)
        return url, parts

    def fetch(self, when: int, url: str, parts: Sequence[tuple[int, int]], file: Path) -> None:
        """Each field is kept as it arrives, for a later try or command, until all are there."""
        arrived = file.with_name(f".{file.stem}")

        def field(part: tuple[int, int]) -> bytes:
            if not (piece := arrived / "{}-{}".format(*part)).exists():
                message = self.ask(when, partial(self.message, url, *part))
                with atomic(piece) as new:
                    new.write_bytes(message)
            return piece.read_bytes()

        with in_turn(self.folder), ThreadPoolExecutor(CONNECTIONS) as pool:
            if not file.exists():  # another process may have fetched it meanwhile
                first = field(parts[0])  # alone, as the server may answer with the whole file
                with atomic(file) as new:
                    new.write_bytes(b"".join([first, *pool.map(field, parts[1:])]))
            shutil.rmtree(arrived, ignore_errors=True)

    def message(self, url: str, offset: int, length: int) -> bytes:
        message = self.whole.get(url, b"")[offset : offset + length]
        if not is_message(message):
            response = self.client.session.get(url, headers={"Range": f"bytes={offset}-{offset + length - 1}"})
            response.raise_for_status()
            message = response.content
            if response.status_code != 206:
                self.whole, message = {url: message}, message[offset : offset + length]
        if not is_message(message):
            raise OSError("the download is cut short, or is not GRIB")
        return message

    def history(self, frames: int, start: int | None) -> tuple[list[Path], int]:
        """The files of some frames that end at `start`, or at the latest complete run; and that time."""
        start = self.latest() if start is None else start
        times = tqdm(range(start, start - STEP * frames, -STEP), "analyses", unit="run", disable=None)
        return [file for when in times for file in self.files(when)], start

    def latest(self) -> int:
        now = time.time() / 3600
        for when in range(int(now) // STEP * STEP, int(now) - 2 * FRESH, -STEP):
            with suppress(NotPublished):
                if now - when <= FRESH:
                    self.files(when)
                    return when
                for levels, names in self.requests.items():
                    self.locate(when, levels, names)
                raise TryLater(
                    f"the latest run at {self.client.url} is {now - when:.0f} hours old, and over {FRESH} is stale; "
                    f"try later or another --mirror or, to use it all the same, give --start {dates(when)}"
                )
        advice = "try --mirror google, or give --start"
        raise TryLater(f"{self.client.url} has no complete run in the last {2 * FRESH} hours; {advice}")

    def newest(self, is_done: Callable[[int], bool]) -> int | None:
        """The latest fresh run that is done with, or whose index the server has. No field is fetched."""
        now = time.time() / 3600
        for when in range(int(now) // STEP * STEP, math.ceil(now - FRESH) - 1, -STEP):
            with suppress(NotPublished):
                (url,) = self.client._get_urls(dict(date=dates(when).item(), step=0, type="fc")).urls
                index = url.removesuffix("grib2") + "index"
                if not is_done(when):
                    self.ask(when, lambda: self.client.session.get(index).raise_for_status())  # noqa: B023
                return when
        return None

    def period(self, period: Period) -> list[Path]:
        """The files of all the runs in a period that the server has."""
        times = range(-(-period.first // STEP) * STEP, min(period.last + 1, int(time.time() / 3600)), STEP)
        size = 6e5 * len(times) * sum(len(names) * max(1, len(levels)) for levels, names in self.requests.items())
        check_disk(f"the download of {period}", size, self.folder, "shorten --period")
        files, missing = [], []
        for when in tqdm(times, "analyses", unit="run", disable=None):
            try:
                files += self.files(when)
            except NotPublished:
                missing.append(when)
        if not files:
            raise UserError(f"{self.client.url} has no run in {period}; for older runs, try --mirror google")
        if missing:
            print(f"not yet published, or no longer kept: {list_times(np.array(missing))}")
        return files


logging.getLogger("ecmwf.opendata").setLevel(logging.ERROR)  # it warns of what the messages above explain


# ---- The Otter authors' files


def from_hub(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder of a repository's files in Hugging Face's cache, which is named after their commit."""
    with needs_extra("hub"):
        from huggingface_hub import snapshot_download

    def download() -> Path:  # what has arrived stays in the cache
        try:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
        except Exception as error:  # its errors have no common base
            status = http_status(error) or http_status(error.__cause__)
            if status == 429 or status >= 500 or not (status or isinstance(error, OSError | ValueError)):
                raise ConnectionError(first_line(error)) from error  # the server is busy, or the line was cut
            raise UserError(
                f"cannot download {repository} from Hugging Face: {first_line(error)}\n"
                "Check the name and the connection, and run this again; or name a folder that holds its files"
            ) from error

    return attempt(f"hf://{repository}", download)


def statistics(name: str, where: str | None) -> xr.Dataset:
    """One of their files of statistics, from a folder or a URL."""
    source = f"{(where or STATISTICS).rstrip('/')}/{urllib.parse.quote(name, safe='')}"

    def read() -> bytes:
        try:
            if "://" in source:
                return urllib.request.urlopen(source, timeout=PATIENCE).read()
            return Path(source).read_bytes()
        except OSError as error:
            if "://" in source and http_status(error) not in (403, 404):
                raise
            raise UserError(f"cannot read {source} ({error}); name a folder or URL that has it with --stats") from None

    contents = attempt(source, read)
    if name in CHECKSUMS and hashlib.sha256(contents).hexdigest() != CHECKSUMS[name]:
        raise UserError(f"{source} is not the authors' file, by its checksum; name another --stats")
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "statistics.nc")).write_bytes(contents)
        return attempt(name, lambda: xr.load_dataset(file, engine="netcdf4"))

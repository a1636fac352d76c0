"""What comes from the web: WeatherBench 2's ERA5, ECMWF's open analyses, and the Otter authors' files."""

import hashlib
import logging
import shutil
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr
from tqdm import tqdm

from formats.fields import Field, Unusable, attempt
from formats.files import decoded, open_inputs, open_zarr
from support.errors import UserError, first_line, listed, needs_extra, size_text
from support.grids import Grid
from support.periods import STEP, Period, dates, list_times
from support.variables import Channel

BUCKET = "https://storage.googleapis.com/weatherbench2/datasets/era5"
WEATHERBENCH = {
    "240x121": "1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr",
    "64x32": "1959-2023_01_10-6h-64x32_equiangular_conservative.zarr",
    "1440x721": "1959-2022-6h-1440x721.zarr",
}
ANALYSES = Path("datasets/ecmwf")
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
    url = (first if "://" in first else mirror or BUCKET).rstrip("/")
    if not url.endswith(".zarr"):
        finer = grid and np.greater(grid.shape, (121, 240)).any()
        url += "/" + WEATHERBENCH.get(str(grid), WEATHERBENCH["1440x721" if finer else "240x121"])
    yield attempt(url, lambda: decoded(open_zarr(url), url))


# ---- ECMWF's open data


class NotPublished(UserError):
    """A run is not on the server, or only some of it is."""


class OpenData:
    """Step 0 of the IFS runs, which is their analysis. What has been fetched is kept in ANALYSES."""

    def __init__(self, channels: Sequence[Channel], mirror: str | None) -> None:
        with needs_extra("grib"):
            from ecmwf.opendata import Client

        if lacking := [channel for channel in channels if channel.name not in ECMWF_NAMES]:
            raise UserError(f"ECMWF's open analyses have no {listed(lacking)}; use files that do")
        levels: dict[str, list[int]] = defaultdict(list)
        for channel in channels:
            levels[ECMWF_NAMES[channel.name]] += [round(channel.level)] if channel.level else []
        self.requests: dict[tuple[int, ...], list[str]] = defaultdict(list)  # one for each set of levels
        for name, own in levels.items():
            self.requests[tuple(own)].append(name)
        try:
            self.client = Client(mirror or "ecmwf", maximum_retries=1, retry_after=0)  # `attempt` tries again
        except ValueError:
            raise UserError(f"--mirror {mirror} is not ecmwf, aws, azure, google or a URL") from None
        send = self.client.session.request
        self.client.session.request = lambda *args, **options: send(*args, **options | dict(timeout=60))

    def files(self, when: int) -> list[Path]:
        files = []
        for levels, names in self.requests.items():
            contents = hashlib.sha256(repr((levels, names)).encode()).hexdigest()[:8]
            files.append(file := ANALYSES / f"{dates(when)}-{contents}.grib2")
            if not file.exists():
                attempt(f"{self.client.url} at {dates(when)}", lambda: self.fetch(when, levels, names, file))  # noqa: B023
        return files

    def fetch(self, when: int, levels: Sequence[int], names: list[str], file: Path) -> None:
        import eccodes
        import requests

        request = dict(date=dates(when).item(), step=0, type="fc", param=names, levtype="pl" if levels else "sfc")
        missing = NotPublished(
            f"{self.client.url} lacks the run of {dates(when)} UTC, or some of its {listed(names, 8)}: it is not yet "
            "published, or no longer kept. Give another --start; for older runs, try --mirror aws"
        )
        ANALYSES.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=ANALYSES) as scratch:
            partial = Path(scratch, file.name)
            try:
                result = self.client.retrieve(request | (dict(levelist=list(levels)) if levels else {}), str(partial))
            except requests.HTTPError as error:
                raise missing if error.response is not None and error.response.status_code == 404 else error from None
            except ValueError as error:
                raise missing if "Cannot find index entries" in str(error) else OSError(error) from None
            parts = [length for _, ranges in result.urls for _, length in ranges]
            if len(parts) < len(names) * max(1, len(levels)):
                raise missing
            with partial.open("rb") as stream:
                if partial.stat().st_size != sum(parts) or eccodes.codes_count_in_file(stream) != len(parts):
                    raise OSError("the download is cut short")
            partial.rename(file)

    def history(self, frames: int, start: int | None) -> tuple[list[Path], int]:
        """The files of some frames that end at `start`, or at the latest complete run; and that time."""
        start = self.latest() if start is None else start
        times = tqdm(range(start, start - STEP * frames, -STEP), "analyses", unit="run", disable=None)
        return [file for when in times for file in self.files(when)], start

    def latest(self) -> int:
        now = int(time.time() / 3600) // STEP * STEP
        for when in range(now, now - 48, -STEP):
            try:
                self.files(when)
                return when
            except NotPublished:
                continue
        raise UserError(
            f"{self.client.url} has no complete run since {dates(now - 48)}; try --mirror aws, or give --start"
        )

    def period(self, period: Period) -> list[Path]:
        """The files of all the runs in a period that the server has."""
        times = range(-(-period.first // STEP) * STEP, min(period.last + 1, int(time.time() / 3600)), STEP)
        size = 6e5 * len(times) * sum(len(names) * max(1, len(levels)) for levels, names in self.requests.items())
        if size > shutil.disk_usage(".").free:
            raise UserError(
                f"the analyses of {period} take about {size_text(size)}, more than is free; shorten --period"
            )
        files, missing = [], []
        for when in tqdm(times, "analyses", unit="run", disable=None):
            try:
                files += self.files(when)
            except NotPublished:
                missing.append(when)
        if not files:
            raise UserError(f"{self.client.url} has no run in {period}; for older runs, try --mirror aws")
        if missing:
            print(f"not yet published, or no longer kept: {list_times(np.array(missing))}")
        return files


logging.getLogger("ecmwf.opendata").setLevel(logging.ERROR)  # it warns of what the messages above explain


# ---- The Otter authors' files


def from_hub(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder of a repository's files in Hugging Face's cache, which is named after their commit."""
    with needs_extra("hub"):
        from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # its errors have no common base
        raise UserError(
            f"cannot download {repository} from Hugging Face: {first_line(error)}\n"
            "Check the name and the connection, and run this again; or name a folder that holds its files"
        ) from error


def statistics(name: str, where: str | None) -> xr.Dataset:
    """One of their files of statistics, from a folder or a URL."""
    source = f"{(where or STATISTICS).rstrip('/')}/{urllib.parse.quote(name, safe='')}"

    def read() -> bytes:
        try:
            return urllib.request.urlopen(source, timeout=60).read() if "://" in source else Path(source).read_bytes()
        except OSError as error:
            if "://" in source and getattr(error, "status", None) not in (403, 404):
                raise
            raise UserError(f"cannot read {source} ({error}); name a folder or URL that has it with --stats") from None

    contents = attempt(source, read)
    if name in CHECKSUMS and hashlib.sha256(contents).hexdigest() != CHECKSUMS[name]:
        raise UserError(f"{source} is not the authors' file, by its checksum; name another --stats")
    with TemporaryDirectory() as scratch:
        (file := Path(scratch, "statistics.nc")).write_bytes(contents)
        return attempt(name, lambda: xr.load_dataset(file, engine="netcdf4"))

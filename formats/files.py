"""Finding and opening users' files: netCDF, GRIB, Zarr, and zips of them."""

import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from formats.fields import PATIENCE, Field, Unusable, attempt, canonical
from formats.grib import open_grib
from support.errors import UserError, needs_extra
from support.files import watch

MAGIC = dict(classic=rb"CDF[\x01\x02\x05]", hdf=rb"\x89HDF", zip=rb"PK\x03", grib=rb"[\x01\r\n -~]*GRIB...[\x01\x02]")
SUFFIXES = r"(?i)\.(nc\d?|netcdf|cdf|gri?b\d?|zip)$"


def is_zarr(path: Path) -> bool:
    return any((path / name).exists() for name in (".zgroup", ".zmetadata", "zarr.json"))


def file_format(path: Path) -> str | None:
    """By its first bytes, whatever its name. GRIB may follow a WMO bulletin's header."""
    with path.open("rb") as file:
        head = file.read(256)
    return next((name for name, magic in MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def weather_files(path: Path) -> Iterator[Path]:
    """A file or Zarr store itself, or those under a folder. Hidden files and other kinds are passed over."""
    if not path.is_dir() or is_zarr(path):
        yield path
        return
    for child in sorted(child for child in path.iterdir() if not child.name.startswith(".")):
        if child.is_dir() or re.search(SUFFIXES, child.name):  # if such a file is damaged, that must be said
            yield from weather_files(child)
        elif child.is_file() and file_format(child) == "zip":
            if zipfile.is_zipfile(child) and any(re.search(SUFFIXES, x) for x in zipfile.ZipFile(child).namelist()):
                yield child
        elif child.is_file() and file_format(child):
            yield child


def open_zarr(location: str) -> xr.Dataset:
    options: dict[str, Any] = {}
    with needs_extra("zarr"):
        import zarr  # noqa: F401

        if "://" in location:
            import aiohttp
            import fsspec  # noqa: F401

            client = dict(trust_env=True, timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=PATIENCE))
            options = dict(storage_options=dict(client_kwargs=client), consolidated=True, zarr_format=2)
    options = options or dict(consolidated=False)
    return xr.open_dataset(location, engine="zarr", chunks=None, cache=False, decode_cf=False, **options)


def decoded(raw: xr.Dataset, source: str, close: Callable[[], None] = lambda: None) -> list[Field | Unusable]:
    if any(re.match(r"(month|year)s? since", str(x.attrs.get("units"))) for x in raw.variables.values()):
        raise UserError(f"{source} counts time in months or years, so it holds means; use hourly or 6-hourly values")
    return canonical(xr.decode_cf(raw, decode_timedelta=False), source, close)


def open_file(path: Path, source: str, scratch: Path) -> list[Field | Unusable]:
    if is_zarr(path):
        return decoded(open_zarr(str(path)), source)
    if not path.stat().st_size:
        raise UserError(f"{source} is empty; download it again")
    kind = file_format(path)
    if kind == "zip":  # the CDS sends several netCDF files as a zip, under any name
        folder = Path(tempfile.mkdtemp(dir=scratch))
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
        if not (members := list(weather_files(folder))):
            raise UserError(f"{source} is a zip with no weather file in it")
        return [field for member in members for field in open_file(member, f"{source} ({member.name})", scratch)]
    if kind == "grib":
        return open_grib(path, source)
    if kind == "classic":
        check_whole(path, source)
    with open_netcdf(path) as file:
        return decoded(xr.open_dataset(file, cache=False, decode_cf=False), source, file.close)


def open_netcdf(path: Path) -> xr.backends.NetCDF4DataStore:
    """xarray opens a file again by its name, so it could read another's values with this one's times and packing."""
    import netCDF4

    check = watch(path)

    def opener() -> netCDF4.Dataset:
        dataset = netCDF4.Dataset(path)
        check()
        return dataset

    return xr.backends.NetCDF4DataStore(xr.backends.CachingFileManager(opener), mode="r")


def check_whole(path: Path, source: str) -> None:
    """The netCDF library reads zeros past the end of a classic file, but refuses to past the end of memory."""
    import netCDF4

    with netCDF4.Dataset("whole", memory=np.memmap(path, mode="r").data) as dataset:
        try:
            for variable in dataset.variables.values():
                if variable.size:
                    variable[(-1,) * variable.ndim]
        except (OSError, RuntimeError):
            raise UserError(f"{source} is truncated; download it again") from None


@contextmanager
def open_inputs(inputs: Sequence[str | Path]) -> Iterator[list[Field | Unusable]]:
    """The fields of all the weather files among and under these paths."""
    paths = [Path(path) for path in inputs]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise UserError(f"there is no file or folder {', '.join(missing)}")
    if not (files := sorted({file for path in paths for file in weather_files(path)})):
        raise UserError(f"there is no netCDF, GRIB or Zarr data in {', '.join(map(str, paths))}")
    with tempfile.TemporaryDirectory() as scratch:
        fields: list[Field | Unusable] = []
        for file in tqdm(files, "open", unit="file", delay=2, disable=None):
            fields += attempt(str(file), lambda: open_file(file, str(file), Path(scratch)))  # noqa: B023
        yield fields

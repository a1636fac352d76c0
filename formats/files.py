"""Finding and opening users' files: netCDF, GRIB, Zarr, and zips of them."""

import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from formats.fields import Field, attempt, canonical
from support.errors import UserError, needs_extra


def is_zarr(path: Path) -> bool:
    return any((path / name).exists() for name in (".zgroup", ".zmetadata", "zarr.json"))


def signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def weather_files(path: Path) -> Iterator[Path]:
    """A file or Zarr store itself, or those under a folder. Hidden files and other kinds are passed over."""
    if not path.is_dir() or is_zarr(path):
        yield path
        return
    for child in sorted(child for child in path.iterdir() if not child.name.startswith(".")):
        if child.is_dir() or re.fullmatch(r"\.(nc\d?|netcdf|cdf|gri?b\d?|zip)", child.suffix.lower()):
            yield from weather_files(child)
        elif not child.suffix and signature(child) in (b"CDF\x01", b"CDF\x02", b"\x89HDF", b"GRIB"):
            yield child


def open_zarr(location: str) -> xr.Dataset:
    options: dict[str, Any] = {}
    with needs_extra("zarr"):
        import zarr  # noqa: F401

        if "://" in location:
            import aiohttp
            import fsspec  # noqa: F401

            client = dict(trust_env=True, timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=60))
            options = dict(storage_options=dict(client_kwargs=client), consolidated=True, zarr_format=2)
    options = options or dict(consolidated=False)
    return xr.open_dataset(location, engine="zarr", chunks=None, cache=False, decode_timedelta=False, **options)


def open_file(path: Path, source: str, scratch: Path) -> list[Field]:
    if is_zarr(path):
        return canonical(open_zarr(str(path)), source)
    magic = signature(path)
    if not magic:
        raise UserError(f"{source} is empty; download it again")
    if magic.startswith(b"PK"):  # the CDS sends several netCDF files as a zip, under any name
        folder = Path(tempfile.mkdtemp(dir=scratch))
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)
        if not (members := list(weather_files(folder))):
            raise UserError(f"{source} is a zip with no weather file in it")
        return [field for member in members for field in open_file(member, f"{source} ({member.name})", scratch)]
    if magic == b"GRIB":
        with needs_extra("grib"):
            import cfgrib
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # cfgrib's own use of xarray
            options = dict(indexpath="", errors="raise")
            datasets = cfgrib.open_datasets(str(path), options, cache=False, decode_timedelta=False)
        return [field for dataset in datasets for field in canonical(dataset, source)]
    if magic.startswith(b"CDF"):
        check_whole(path, source)
    with xr.backends.NetCDF4DataStore.open(path) as file:
        return canonical(xr.open_dataset(file, cache=False, decode_timedelta=False), source, file.close)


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
def open_inputs(inputs: Sequence[str | Path]) -> Iterator[list[Field]]:
    """The fields of all the weather files among and under these paths."""
    paths = [Path(path) for path in inputs]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise UserError(f"there is no file or folder {', '.join(missing)}")
    if not (files := sorted({file for path in paths for file in weather_files(path)})):
        raise UserError(f"there is no netCDF, GRIB or Zarr data in {', '.join(map(str, paths))}")
    with tempfile.TemporaryDirectory() as scratch:
        fields: list[Field] = []
        for file in tqdm(files, "open", unit="file", delay=2, disable=None):
            fields += attempt(str(file), lambda: open_file(file, str(file), Path(scratch)))  # noqa: B023
        yield fields

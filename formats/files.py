"""Finding and opening users' files: netCDF, GRIB and Zarr, plain, compressed or in an archive."""

import bz2
import gzip
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from formats.fields import Field, Unusable, canonical
from formats.grib import open_grib
from support.errors import PATIENCE, UserError, attempt, needs_extra
from support.files import watch

MAGIC = dict(classic=rb"CDF[\x01\x02\x05]", hdf=rb"\x89HDF", zip=rb"PK\x03", grib=rb"[\x01\r\n -~]*GRIB...[\x01\x02]")
MAGIC |= dict(tar=rb".{257}ustar", gz=rb"\x1f\x8b", bz2=rb"BZh\d", xz=rb"\xfd7zXZ")
UNPACK: dict[str | None, Any] = dict(gz=gzip.open, bz2=bz2.open, xz=lzma.open)
SUFFIXES = dict.fromkeys([".nc", ".nc4", ".netcdf", ".cdf"], "netcdf") | {".csv": "csv"}  # those that are written
SUFFIXES |= dict.fromkeys([".grib2", ".grb2", ".gb2", ".grib", ".grb"], "grib")
GRIDDED = "|".join(suffix[1:] for suffix, kind in SUFFIXES.items() if kind != "csv")
WEATHER_NAME = rf"(?i)\.(({GRIDDED})\d?|zip)(\.(gz|bz2|xz|zst|z|lz4|7z))?$"


def is_zarr(path: Path) -> bool:
    return any((path / name).exists() for name in (".zgroup", ".zmetadata", "zarr.json"))


def file_format(path: Path, opener: Any = open) -> str | None:
    """By its first bytes, whatever its name. GRIB may follow a WMO bulletin's header."""
    with opener(path, "rb") as file:
        head = file.read(512)
    return next((name for name, magic in MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def is_weather(path: Path) -> bool:
    """By its name, so that a damaged one is not passed over, or else by its contents."""
    if re.search(WEATHER_NAME, path.name):
        return True
    with suppress(OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.TarError):
        kind = file_format(path, UNPACK.get(file_format(path), open)) if path.is_file() else None
        if kind not in ("zip", "tar"):
            return bool(kind)
        with zipfile.ZipFile(path) if kind == "zip" else tarfile.open(path) as archive:
            names = archive.namelist() if isinstance(archive, zipfile.ZipFile) else archive.getnames()
        return any(re.search(WEATHER_NAME, name) for name in names)
    return False


def stem(path: Path) -> str:
    """Its name, less a suffix such as .zarr or .nc.gz."""
    return Path(re.sub(WEATHER_NAME, ".x", path.resolve().name)).stem


def weather_files(path: Path) -> Iterator[Path]:
    """A file or Zarr store itself, or those under a folder. Hidden files and other kinds are passed over."""
    if not path.is_dir() or is_zarr(path):
        yield path
        return
    for child in sorted(child for child in path.iterdir() if not child.name.startswith(".")):
        if child.is_dir() or is_weather(child):
            yield from weather_files(child)


def open_zarr(location: str) -> xr.Dataset:
    options: dict[str, Any] = {}
    with needs_extra("zarr"):
        import zarr  # noqa: F401

        if "://" in location:
            import aiohttp
            import fsspec  # noqa: F401

            client = dict(trust_env=True, timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=PATIENCE))
            storage = dict(client_kwargs=client, retries=0)  # `attempt` tries again, and says so
            options = dict(storage_options=storage, consolidated=True, zarr_format=2)
    options = options or dict(consolidated=False)
    return xr.open_dataset(location, engine="zarr", chunks=None, cache=False, decode_cf=False, **options)


def decoded(
    raw: xr.Dataset, source: str, close: Callable[[], None] = lambda: None, forecast: bool = False
) -> list[Field | Unusable]:
    if any(re.match(r"(month|year)s? since", str(x.attrs.get("units"))) for x in raw.variables.values()):
        raise UserError(f"{source} counts time in months or years, so it holds means; use hourly or 6-hourly values")
    return canonical(xr.decode_cf(raw, decode_timedelta=False), source, close, forecast)


def open_file(
    path: Path, source: str, scratch: Path, forecast: bool = False, hold: bool = False
) -> list[Field | Unusable]:
    """With `hold`, a netCDF file stays open, so it can be read even after it is replaced."""
    if is_zarr(path):
        return decoded(open_zarr(str(path)), source, forecast=forecast)
    if not path.stat().st_size:
        raise UserError(f"{source} is empty; download it again")
    kind = file_format(path)
    if kind in UNPACK:
        with UNPACK[kind](path) as packed, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as plain:
            shutil.copyfileobj(packed, plain)
        return open_file(Path(plain.name), source, scratch, forecast)
    if kind in ("zip", "tar"):  # the CDS sends several netCDF files as a zip, under any name
        safely: dict[str, Any] = dict(filter="data") if kind == "tar" else {}
        shutil.unpack_archive(path, folder := Path(tempfile.mkdtemp(dir=scratch)), kind, **safely)
        if not (members := list(weather_files(folder))):
            raise UserError(f"{source} is a {kind} with no weather file in it")
        return [field for x in members for field in open_file(x, f"{source} ({x.name})", scratch, forecast)]
    if kind == "grib":
        return open_grib(path, source, forecast)
    if kind == "classic":
        check_whole(path, source)
    file = open_netcdf(path)
    with nullcontext() if hold else file:
        raw = xr.open_dataset(file, cache=False, decode_cf=False)
        return decoded(raw, source, (lambda: None) if hold else file.close, forecast)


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

"""The tests' made-up weather, helpers and fixtures. pytest loads this as a plugin."""

import csv
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import data
import model
import train
from data import Store
from support.grids import Grid
from support.periods import hours

HERE = Path(__file__).parent.parent
GRID = Grid.regular(32, 17)
TINY = "--dim 16 --heads 2 --depths 1 1 1 --batch-size 2 --accum 1 --lr 3e-3 --val-every 1000"
CPU = "--device cpu"
Z, T2M, MSL = "geopotential", "2m_temperature", "mean_sea_level_pressure"


def run(script, *words):
    """Call a script's main function. Strings are split into words; paths stay whole."""
    script.main([part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])])


def spawn(script, *words, prelude="", env=None):
    """Start a script in a process of its own, after running the code in `prelude` there."""
    words = [part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]
    code = f"import runpy, sys; sys.path.append({str(HERE)!r})\n{prelude}\n"
    code += f"runpy.run_path({str(HERE / script)!r}, run_name='__main__')"
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    command = [sys.executable, "-c", code, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment)


def weights(path):
    return model.read_checkpoint(path)["weights"]


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(weights(a).values(), weights(b).values(), strict=True))


def log(folder):
    with Path(folder, "log.csv").open() as file:
        return list(csv.DictReader(file))


def new_cds(ds):
    names = {Z: "z", T2M: "t2m", MSL: "msl", "land_sea_mask": "lsm", "time": "valid_time", "level": "pressure_level"}
    ds = ds.rename({old: new for old, new in names.items() if old in ds.variables}).assign_coords(number=0)
    ds = ds.isel(latitude=slice(None, None, -1), pressure_level=slice(None, None, -1), missing_dims="ignore")
    return ds.assign_coords(expver=xr.full_like(ds.valid_time, "0001", "U4")) if "valid_time" in ds.coords else ds


def weather(frames=8, start="2001-01-01", every=6, grid=GRID, seed=0):
    """A clean dataset of drifting waves, with no symmetry in any axis."""
    times = np.datetime64(start, "h") + every * np.arange(frames)
    t, lat, lon = np.ix_(hours(times) / 24.0, np.deg2rad(grid.lat), np.deg2rad(grid.lon))

    def field(k):
        return np.sin(lon - t + k + seed) * np.cos(lat) + 0.4 * np.sin(2 * lon + 0.3 * t + 3 * lat + k) + 0.3 * lat

    surface, upper = ("time", "latitude", "longitude"), ("time", "level", "latitude", "longitude")
    fixed = np.cos(lon[0] + 1) * np.cos(lat[0] - 0.3)
    variables = {
        Z: (upper, np.stack([54000 + 3000 * field(0), 14000 + 900 * field(1)], 1), dict(units="m2 s-2")),
        T2M: (surface, 280 + 15 * field(2), dict(units="K")),
        MSL: (surface, 101000 + 1200 * field(3), dict(units="Pa")),
        "land_sea_mask": (surface[1:], fixed.clip(0, 1), dict(units="1")),
        "geopotential_at_surface": (surface[1:], 2e4 * fixed.clip(0) ** 2, dict(units="m2 s-2")),
    }
    coords = dict(time=times.astype("datetime64[ns]"), level=[500, 850], latitude=grid.lat, longitude=grid.lon)
    return xr.Dataset(variables, coords).astype(np.float32)


def as_grib(dataset):
    """Its geopotential, temperature and pressure as ERA5's GRIB 1."""
    import eccodes

    grid = dict(Ni=32, Nj=17, iDirectionIncrement=11250, jDirectionIncrement=11250, latitudeOfFirstGridPoint=90000)
    grid |= dict(latitudeOfLastGridPoint=-90000, longitudeOfFirstGridPoint=0, longitudeOfLastGridPoint=348750)
    messages = []
    for when in dataset.time.values.astype("datetime64[h]").tolist():
        for name, parameter, level in (Z, 129, 500), (Z, 129, 850), (T2M, 167, 0), (MSL, 151, 0):
            message = eccodes.codes_grib_new_from_samples(f"regular_ll_{'pl' if level else 'sfc'}_grib1")
            keys = dict(paramId=parameter, level=level, dataDate=int(f"{when:%Y%m%d}"), dataTime=100 * when.hour)
            for key, value in (keys | grid | dict(bitsPerValue=16)).items():
                eccodes.codes_set(message, key, value)
            field = dataset[name].sel(time=when, **dict(level=level) if level else {})
            eccodes.codes_set_values(message, field.values[::-1].astype(float).ravel())
            messages.append(eccodes.codes_get_message(message))
            eccodes.codes_release(message)
    return b"".join(messages)


def write_files(datasets, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for i, dataset in enumerate([datasets] if isinstance(datasets, xr.Dataset) else datasets):
        dataset.to_netcdf(folder / f"{i}.nc")
    return folder


def convert(datasets, *flags, name="store"):
    run(data, write_files(datasets, Path(f"{name}-files")), "--out", Path(name), *flags)
    return Store(name)


def everything(store):
    return store.read(np.arange(len(store.times))).numpy()


def as_frames(dataset):
    return np.concatenate([dataset[Z].values, dataset[T2M].values[:, None], dataset[MSL].values[:, None]], 1)


def assert_holds(store, dataset, tolerance=1e-4):
    """The store is the clean dataset, to within a share of each field's range."""
    assert [channel[:2] for channel in store.channels] == [(Z, 500), (Z, 850), (T2M, None), (MSL, None)]
    assert [channel.name for channel in store.statics] == ["land_sea_mask", "geopotential_at_surface"]
    assert np.array_equal(store.times, hours(dataset.time.values))
    assert np.allclose(store.grid.lat, dataset.latitude, atol=1e-4)
    assert np.allclose(store.grid.lon, dataset.longitude, atol=1e-4)
    static = np.stack([dataset[channel.name].values for channel in store.statics])
    for got, expected in (everything(store), as_frames(dataset)), (store.static, static):
        assert (np.abs(got - expected).max((-2, -1)) < tolerance * np.ptp(expected, (-2, -1))).all()


def store_bytes(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # as in the spawned runs, which some tests must equal bit for bit
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waves")
    run(data, write_files(weather(120), folder / "files"), "--out", folder / "store")
    return Store(folder / "store")


@pytest.fixture(scope="session")
def trained(store):
    run(
        train,
        TINY,
        CPU,
        "--steps 40 --depths 1 4 1 --recipe tuned --data",
        store.path,
        "--out",
        store.path.parent / "otter",
    )
    return store.path.parent / "otter"


@pytest.fixture(scope="session")
def trained_fuxi(store):
    run(train, TINY, CPU, "--steps 8 --arch fuxi --depths 8 --data", store.path, "--out", store.path.parent / "fuxi")
    return store.path.parent / "fuxi"


@pytest.fixture(scope="session")
def ensemble(trained):
    run(train, CPU, "--ensemble 2 --steps 4 --init-from", trained, "--out", trained.parent / "ensemble")
    return trained.parent / "ensemble"


@pytest.fixture
def real():
    if not os.environ.get("OTTER_TEST_DATA"):
        pytest.skip("needs real ERA5: OTTER_TEST_DATA is not set")
    return HERE / os.environ["OTTER_TEST_DATA"]


@pytest.fixture(scope="session")
def base_run(store):
    run(train, TINY, CPU, "--steps 3 --data", store.path, "--out", store.path.parent / "base")
    return store.path.parent / "base"


@pytest.fixture
def disk_limit():
    """A function that makes writes fail beyond a file size, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)

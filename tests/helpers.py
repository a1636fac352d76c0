"""The tests' made-up weather, and their ways to run a command and to read what it wrote."""

import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import data
import model
import plot
from data import Store
from model import Design, Forecaster
from support.grids import Grid
from support.periods import hours
from support.variables import Channel
from workflow import conversion

torch.set_num_threads(1)  # as in the spawned runs, which some tests must equal bit for bit
HERE = Path(__file__).parent.parent
GRID = Grid.regular(32, 17)
TINY = "--dim 16 --heads 2 --depths 1 1 1 --batch-size 2 --accum 1 --lr 3e-3 --val-every 1000"
CPU = "--device cpu"
Z, T2M, MSL = "geopotential", "2m_temperature", "mean_sea_level_pressure"
RAIN, SST = "total_precipitation_6hr", "sea_surface_temperature"
COMMIT = "c0ffee" * 6 + "c0ff"
OPEN_DATA_NAMES = {
    Z: "gh", "temperature": "t", "specific_humidity": "q", "u_component_of_wind": "u", "v_component_of_wind": "v",
    "vertical_velocity": "w", T2M: "2t", "10m_u_component_of_wind": "10u", "10m_v_component_of_wind": "10v", MSL: "msl",
}  # fmt: skip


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


def forked(name, insertions):
    """One of the six files as a new module, with some code inserted before each of some lines."""
    source = (HERE / f"{name}.py").read_text()
    for line, code in insertions.items():
        assert source.count(line) == 1
        source = source.replace(line, code + line)
    sys.modules["fork"] = fork = types.ModuleType("fork")  # dataclasses look their module up
    exec(source, vars(fork))
    return fork


def weights(path):
    return model.read_checkpoint(path)["weights"]


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(weights(a).values(), weights(b).values(), strict=True))


def without_probe(folder):
    """A copy of a run that loads whatever a test does to the model's code."""
    copy = Path(shutil.copytree(folder, Path(folder).name))
    torch.save(torch.load(copy / "model.pt") | dict(probe=[]), copy / "model.pt")
    return copy


def log(folder):
    with Path(folder, "log.csv").open() as file:
        return list(csv.DictReader(file))


def csv_scores(folder):
    with Path(folder, "scores.csv").open() as file:
        reader = csv.reader(file)
        assert next(reader) == ["model", "variable", "level", "region", "lead_hours", "metric", "value"]
        return {tuple(row[:-1]): float(row[-1]) for row in reader}


def drawn(monkeypatch, *words):
    """The figures that plot.py saves, by name."""
    figures = {}
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda self, path: path.touch() or figures.update({path.stem: self})
    )
    monkeypatch.setattr(
        "matplotlib.animation.Animation.save",
        lambda self, path, **_: path.touch() or vars(self).update(_draw_was_started=True),
    )
    run(plot, *words)
    return figures


def curve(figure, title, name):
    (axes,) = [axes for axes in figure.axes if axes.get_title() == title]
    (line,) = [line for line in axes.lines if line.get_label() == name]
    return dict(zip(*line.get_data(), strict=True))


def new_cds(ds):
    names = {Z: "z", T2M: "t2m", MSL: "msl", "land_sea_mask": "lsm", "time": "valid_time", "level": "pressure_level"}
    ds = ds.rename({old: new for old, new in names.items() if old in ds.variables}).assign_coords(number=0)
    ds = ds.isel(latitude=slice(None, None, -1), pressure_level=slice(None, None, -1), missing_dims="ignore")
    return ds.assign_coords(expver=xr.full_like(ds.valid_time, "0001", "U4")) if "valid_time" in ds.coords else ds


def weather(frames=8, start="2001-01-01", every=6, grid=GRID, seed=0):
    """A clean dataset of drifting waves, with no symmetry in any axis."""
    times = np.datetime64(start, "h") + np.timedelta64(every, "h") * np.arange(frames)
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


def wet_weather():
    """With rain where the pressure is low, and a sea temperature that has holes on land."""
    dataset = weather(120)
    dataset[RAIN] = ((100800 - dataset[MSL]).clip(0) / 1e5).assign_attrs(units="m")
    dataset[SST] = (dataset[T2M] / 3 + 195).where(dataset.land_sea_mask < 0.5).assign_attrs(units="K")
    return dataset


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
    run(conversion, write_files(datasets, Path(f"{name}-files")), "--out", Path(name), *flags)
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


def store_of_values(name, times, values):
    """A store of the channel x, from (time, 1, latitude, longitude) values."""
    data.create_store(Path(name), Grid.regular(*values.shape[:1:-1]), [Channel("x", None, "1")], {})
    data.append(Path(name), [(times, values.astype(np.float32))])
    return Store(name)


def seasonal_store(name, first, end, grid=(4, 8)):
    """Of a seasonal cycle that is four times the size of the white noise on it."""
    times = np.arange(hours(first), hours(end), 6)
    season = 6 * np.cos(2 * np.pi * times[:, None, None, None] / 8766 + np.random.default_rng(0).uniform(0, 7, grid))
    return store_of_values(name, times, season + np.random.default_rng(1).normal(size=season.shape))


def store_bytes(path):
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def grib_message(field, start, sample="GRIB2", **keys):
    """A global map as ECMWF's open data has it: GRIB 2 from the north and from 180 E, with CCSDS packing."""
    import eccodes

    (rows, columns), when = field.transpose("latitude", ...).shape, np.datetime64(start, "h").item()
    keys = dict(tablesVersion=32, dataDate=int(f"{when:%Y%m%d}"), dataTime=100 * when.hour) | keys
    keys |= dict(Ni=columns, Nj=rows, latitudeOfFirstGridPointInDegrees=90, latitudeOfLastGridPointInDegrees=-90)
    keys |= dict(longitudeOfFirstGridPointInDegrees=180, longitudeOfLastGridPointInDegrees=180 - 360 / columns)
    keys |= dict(iDirectionIncrementInDegrees=360 / columns, jDirectionIncrementInDegrees=180 / (rows - 1))
    message = eccodes.codes_grib_new_from_samples(sample)
    for key, value in (keys | dict(packingType="grid_ccsds", bitsPerValue=16)).items():
        eccodes.codes_set(message, key, value)
    values = field.transpose("latitude", ...).values[::-1]
    eccodes.codes_set_values(message, np.roll(values, columns // 2, 1).astype(float).ravel())
    contents = eccodes.codes_get_message(message)
    eccodes.codes_release(message)
    return contents


def publish(folder, dataset, leave_out=()):
    """Write each time as a run of ECMWF's open data, with its index."""
    for when in dataset.time.values.astype("datetime64[h]").tolist():
        stream = "scda" if when.hour % 12 and f"{when:%F}" < "2026-05-12" else "oper"
        file = Path(folder, f"{when:%Y%m%d/%H}z/ifs/0p25/{stream}/{when:%Y%m%d%H}0000-0h-{stream}-fc.grib2")
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as grib, file.with_suffix(".index").open("w") as index:
            for name, short in OPEN_DATA_NAMES.items():
                if name not in dataset or short in leave_out:
                    continue
                for level in dataset.level.values.tolist() if "level" in dataset[name].dims else [None]:
                    own, kind = dict(level=level) if level else {}, "pl" if level else "sfc"
                    field = dataset[name].sel(time=when, **own) / (9.80665 if short == "gh" else 1)
                    entry = dict(type="fc", step="0", param=short, levtype=kind, _offset=grib.tell())
                    message = grib_message(field, when, f"regular_ll_{kind}_grib2", shortName=short, **own)
                    entry |= dict(_length=grib.write(message))
                    print(json.dumps(entry | (dict(levelist=str(level)) if level else {})), file=index)


def small(grid=GRID, channels=2, **changes):
    design = replace(Design(dim=16, heads=2, depths=(1, 1, 1, 1, 1), dropout=0, drop_path=0), **changes)
    return Forecaster(design, grid, [Channel(f"c{i}", None, "1") for i in range(channels)], [])


def step_once(net, past=None):
    past = torch.randn(2, net.history, len(net.channels), *net.grid.shape) if past is None else past
    return next(net.rollout(past, torch.full((len(past),), 400_000, device=past.device), 1))


def full_size(design, grid, channels, statics):
    maps = [Channel(str(i), None, "") for i in range(channels + statics)]
    with torch.device("meta"):
        return Forecaster(design, grid, maps[:channels], maps[channels:]).to("meta")


def store_of_times(times, values=None):
    return store_of_values("dates", times, np.zeros((len(times), 1, 2, 2)) if values is None else values)


def at_step(monkeypatch, steps, action):
    """Have `action(loss)` replace the loss in these steps of the next run, which must not accumulate."""
    backward, count = torch.Tensor.backward, itertools.count()
    monkeypatch.setattr(torch.Tensor, "backward", lambda loss: backward(action(loss) if next(count) in steps else loss))


def area_mean(x):
    return x.weighted(xr.DataArray(GRID.area()[:, 0], dims="latitude")).mean(("latitude", "longitude"))

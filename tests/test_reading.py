"""Tests of reading users' files, through `python data.py`: every form gives the same store, or a refusal."""

import itertools
import json
import math
import os
import re
import shutil
import signal
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import data
import forecast
import train
from data import Store
from formats import downloads
from formats.frames import regridder
from support.errors import UserError
from support.grids import Grid
from support.periods import Period, hours
from support.variables import OTTER_LEVELS, OTTER_VARIABLES, VARIABLES, Channel
from tests.helpers import (
    GRID,
    MSL,
    T2M,
    TINY,
    Z,
    as_frames,
    as_grib,
    assert_holds,
    convert,
    everything,
    log,
    new_cds,
    run,
    store_bytes,
    weather,
    write_files,
)
from workflow import conversion

# ---- Reading files: every form gives the same store


def legacy_cds(ds):
    ds = ds.astype(np.float64)
    for variable in ds.data_vars.values():
        low, high = np.nanmin(variable), np.nanmax(variable)
        variable.encoding = dict(
            dtype="int16", scale_factor=(high - low) / 65532, add_offset=(low + high) / 2, _FillValue=-32767
        )
    return ds.assign_coords(level=ds.level.assign_attrs(units="millibars")) if "level" in ds.coords else ds


def with_era5t(ds):
    """Final ERA5 for the first five frames, and ERA5T from the fourth on, where it differs at first."""
    final, early = ds[[Z, T2M, MSL]].where(ds.time < ds.time[5]), ds[[Z, T2M, MSL]].where(ds.time >= ds.time[3])
    early[T2M][3:5] += 1
    return [legacy_cds(xr.concat([early, final], "expver").assign_coords(expver=[5, 1])), ds.drop_dims("time")]


def era5t_files(ds):
    early = new_cds(ds.assign({T2M: ds[T2M] + (ds.time < ds.time[5])}))
    return [early.assign_coords(expver=xr.full_like(early.expver, "0005")), new_cds(ds.isel(time=slice(5)))]


def cmip_names(ds):
    names = {"latitude": "lat", "longitude": "lon", "level": "plev", Z: "Z", T2M: "T2M", MSL: "MSL"}
    ds = ds.assign_coords(level=(ds.level * 100.0).assign_attrs(units="Pa")) if "level" in ds.coords else ds
    return ds.rename({old: new for old, new in names.items() if old in ds.variables})


def other_units(ds):
    changes = {Z: (1 / 9.80665, 0, "gpm"), T2M: (1, -273.15, "degC"), MSL: (0.01, 0, "hPa")}
    return ds.assign(
        {n: (ds[n].astype(float) * a + b).assign_attrs(units=u) for n, (a, b, u) in changes.items() if n in ds}
    )


def static_with_time(ds):
    surface = ds.drop_vars([Z, "level"]).rename(geopotential_at_surface="z")
    return [ds[[Z]].rename({Z: "z"}), xr.broadcast(surface)[0]]


def pieces(ds):
    """By variable, level and time, with an overlap."""
    parts = [ds[[Z]].isel(level=[0]), ds[[Z]].isel(level=1), ds[[T2M]], ds[[MSL]]]
    return [part.isel(time=times) for times in (slice(3, None), slice(4)) for part in parts] + [
        ds.drop_dims(["time", "level"])
    ]


def with_units(ds, changes):
    return ds.assign({name: (ds[name] * scale).assign_attrs(units=units) for name, (scale, units) in changes.items()})


def by_cf_attributes(ds):
    attrs = dict(
        latitude=dict(units="degrees_north"), longitude=dict(standard_name="longitude"), level=dict(units="millibar")
    )
    ds = ds.assign_coords({axis: ds[axis].assign_attrs(attrs[axis]) for axis in attrs})
    ds[Z].attrs["standard_name"], ds[MSL].attrs["standard_name"] = "geopotential", "air_pressure_at_mean_sea_level"
    ds[T2M] = ds[T2M].assign_attrs(standard_name="air_temperature").expand_dims(above=[2.0])
    ds.above.attrs = dict(standard_name="height", units="m")
    return ds.rename({"latitude": "y", "longitude": "x", "level": "p", "time": "when", Z: "a", T2M: "b", MSL: "c"})


GEOMETRY = {
    "north first": lambda ds: ds.isel(latitude=slice(None, None, -1)),
    "from -180": lambda ds: ds.assign_coords(longitude=(ds.longitude + 180) % 360 - 180).sortby("longitude"),
    "360 repeated": lambda ds: ds.isel(longitude=[*range(32), 0]).assign_coords(
        longitude=[*ds.longitude.values, ds.longitude.values[0] + 360]
    ),
    "float32 coordinates": lambda ds: ds.assign_coords(
        {x: (ds[x] + 2e-5 * (x == "longitude")).astype("f4") for x in ("latitude", "longitude")}
    ),
    "weatherbench 2": lambda ds: ds.transpose(..., "longitude", "latitude"),
}
FORMS = GEOMETRY | {
    "new cds": new_cds,
    "legacy cds": lambda ds: [legacy_cds(ds.isel(time=part)) for part in (slice(5), slice(4, None))],
    "expver axis": with_era5t,
    "era5t in another file": era5t_files,
    "era5t in the last file": lambda ds: era5t_files(ds)[::-1],
    "cmip names": cmip_names,
    "pieces": pieces,
    "old and new": lambda ds: [legacy_cds(ds.isel(time=slice(5))), new_cds(ds.isel(time=slice(3, None)))],
    "scalar times": lambda ds: [new_cds(ds).isel(valid_time=i) for i in range(8)],
    "scalar level beside the surface": lambda ds: [ds.isel(level=0), ds.isel(level=1)],
    "times out of order": lambda ds: ds.isel(time=[5, 0, 7, 1, 2, 2, 3, 6, 4]),
    "hourly": lambda _: weather(47, "2000-12-31T22", every=1),
    "3-hourly": lambda _: weather(17, "2000-12-31T21", every=3),
    "static with time": static_with_time,
    "other units": other_units,
    "height": lambda ds: other_units(ds).rename({Z: "gh"}),
    "no units": lambda ds: ds.drop_attrs(),
    "cf attributes alone": by_cf_attributes,
    "units spelt out": lambda ds: with_units(
        ds, {Z: (1 / 98.0665, "gpdm"), T2M: (1, "degree_K"), MSL: (0.01, "hectopascal")}
    ),
    "beside soil layers and a daily mean": lambda ds: ds.assign(
        soil=ds[T2M].expand_dims(depth=2), mean=ds[T2M].assign_attrs(cell_methods="time: mean")
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_gives_the_same_store(form):
    assert_holds(
        convert(FORMS[form](weather())),
        weather(),
        5e-4 if "legacy" in form or form in ("expver axis", "old and new") else 1e-4,
    )


@pytest.mark.parametrize("seed", range(12))
def test_mixed_forms_give_the_same_store(seed):
    rng, files = np.random.default_rng(seed), []
    for part in pieces(weather()):
        for form in [*GEOMETRY.values(), other_units]:
            part = form(part) if rng.random() < 0.5 else part
        files.append(rng.choice([new_cds, legacy_cds, cmip_names, xr.Dataset.copy])(part))
    assert_holds(convert([files[i] for i in rng.permutation(len(files))]), weather())


def test_zip_zarr_classic_netcdf_and_a_cluttered_folder():
    clean, folder = weather(), Path("données météo")
    members = write_files([new_cds(clean[[Z]]), new_cds(clean[[T2M]])], Path("members"))
    (folder / "2001").mkdir(parents=True)
    with zipfile.ZipFile(folder / "2001/download.nc", "w") as archive:
        for member in members.iterdir():
            archive.write(member, member.name)
    clean[[MSL]].transpose(..., "latitude").to_zarr(folder / "pressure.zarr", zarr_format=2)
    clean.drop_dims("time").to_netcdf(folder / "fixed", format="NETCDF3_64BIT")
    for name in "README.md", "LICENSE", "._download.nc":
        (folder / name).write_text("not weather")
    run(conversion, folder, "--out", Path("un dépôt"))
    assert_holds(Store("un dépôt"), clean)


def test_grib():
    clean = weather()
    Path("era5.grib").write_bytes(b"\x01\r\r\n001\r\r\nHTXA50 ECMF 010000\r\r\n" + as_grib(clean))  # a WMO header
    run(conversion, "era5.grib", write_files(clean.drop_dims("time"), Path("fixed")), "--out store")
    assert_holds(Store("store"), clean)
    Path("era5.grib").write_bytes(Path("era5.grib").read_bytes()[:-300])
    with pytest.raises(UserError, match=r"era5\.grib.*truncated"):
        run(conversion, "era5.grib --out cut")


def test_selecting_variables_levels_and_dates():
    clean = weather()
    store = convert(
        clean.assign(ozone=clean[T2M].assign_attrs(units="DU")), "--vars Z ozone --levels 850 --period 2001-01-02"
    )
    assert store.channels == [Channel(Z, 850, "m2 s-2"), Channel("ozone", None, "DU")]
    assert np.allclose(everything(store), as_frames(clean)[4:, 1:3], rtol=1e-5)


def otter_weather(frames, grid):
    """Otter's variables on 14 levels, and one more variable."""
    base = weather(frames, "1959-01-01", grid=grid)
    wave, levels = (base[T2M] - 280) / 30, xr.DataArray([10.0, *OTTER_LEVELS], dims="level")
    base = base.drop_dims("level").assign_coords(level=levels.astype(int))
    upper = (wave + levels / 1e4).transpose("time", "level", ...)
    for name in OTTER_VARIABLES:
        if name not in base:
            known = VARIABLES[name]
            shape = dict(upper=upper, surface=wave, static=wave[0].drop_vars("time"))[known.kind]
            base[name] = (known.low + known.high) / 2 + shape * (known.high - known.low) / 4
    base[Z] = 7e4 * np.log(1013 / base.level) + 500 * upper
    return base.assign(total_cloud_cover=wave).drop_attrs().astype(np.float32)


def test_otters_variables_are_kept_where_all_are_there():
    dataset = otter_weather(2, Grid.regular(8, 5))
    store = convert(dataset)
    assert (len(store.channels), len(store.statics)) == (82, 5)
    assert len(convert(dataset.drop_vars(MSL), name="all").channels) == 6 * 14 + 4


def test_gaussian_latitudes_give_their_own_areas():
    mu, quadrature = np.polynomial.legendre.leggauss(32)
    clean = weather(grid=Grid(np.rad2deg(np.arcsin(mu)), GRID.lon))
    store = convert(new_cds(clean))
    assert_holds(store, clean)
    assert np.allclose(store.grid.area()[1:-1, 0], 16 * quadrature[1:-1], rtol=0.01)


def test_packing_error():
    clean = weather()
    assert_holds(convert(clean), clean, tolerance=1e-5)
    assert np.abs(everything(Store("store"))[:, 0] - clean[Z].values[:, 0]).max() < 0.2


@pytest.mark.parametrize("target", ["240x121", "64x32", "25x12"])
def test_regridding_is_conservative(target):
    fine, coarse = Grid.regular(1440, 721), Grid.parse(target)
    regrid, values = regridder(fine, coarse), np.random.default_rng(0).random(fine.shape, np.float32)
    assert (regrid(values) * coarse.area()).mean() == pytest.approx((values * fine.area()).mean(), rel=1e-6)
    assert (regrid(np.full(fine.shape, 287.3, np.float32)) == np.float32(287.3)).all()
    if target == "240x121":  # a cell takes five fine rows and columns whole, and half of the next ones
        part = np.array([0.5, 1, 1, 1, 1, 1, 0.5])
        cell = values[357:364][:, np.arange(-3, 4)]
        assert regrid(values)[60, 0] == pytest.approx(np.average(cell, weights=np.outer(part, part)), rel=1e-3)


def test_a_finer_grid_is_regridded():
    store = convert(new_cds(weather(grid=Grid.regular(96, 49))), "--grid 32x17")
    assert store.grid.matches(GRID)
    assert np.abs(everything(store) - as_frames(weather()))[:, 3, 4:-4].max() < 25  # cell means of a 1200 Pa wave


# ---- Reading files: every fault gets its result


def test_gaps_and_nan_frames_are_printed_and_never_crossed(capsys):
    dataset = weather(40)
    dataset[Z][20, 1, 3, 3] = np.nan
    store = convert([dataset.drop_vars(MSL).drop_isel(time=[10, 11]), dataset[[MSL]].drop_isel(time=[10, 11, 30])])
    printed = capsys.readouterr().out
    assert "4 frames: 2001-01-03T12:2001-01-03T18, 2001-01-06T00, 2001-01-08T12" in printed
    assert "NaN in geopotential 850 hPa: 2001-01-06T00" in printed and f"lack of {MSL}: 2001-01-08T12" in printed
    whole = dataset.drop_isel(time=[10, 11, 20, 30])
    assert_holds(store, whole)
    assert np.allclose(
        store.statistics(Period.parse("2001"), store.static)[0][:4], as_frames(whole).mean((0, 2, 3), float)
    )
    rows = store.samples(Period.parse("2001"), 4, 1)
    assert ((store.times[rows] - store.times[0]) // 6).tolist() == [
        *range(3, 9),
        *range(15, 19),
        *range(24, 29),
        *range(34, 39),
    ]


def test_a_channel_with_nan_in_every_frame(capsys):
    dataset = weather().assign(sst=lambda ds: ds[T2M].where(ds.land_sea_mask < 0.5))
    assert_holds(convert(dataset), weather())
    assert "left out sea_surface_temperature" in capsys.readouterr().out
    assert json.loads(Path("store/meta.json").read_text())["format"] == 1
    for holed in dataset.sst.where(dataset.sst > 280), np.nan * dataset.sst:
        with pytest.raises(UserError, match=r"sea_surface_temperature.*NaN"):
            convert(dataset.assign(sst=holed), "--vars sst msl", name="asked")
        assert not Path("asked").exists()


def test_holes_that_are_asked_for_survive_regridding_and_extending():
    fine = weather(grid=Grid.regular(96, 49))[[T2M, MSL]]
    fine["sst"] = xr.full_like(fine[T2M], 290).where(fine.longitude < 180)
    fine.sst[6, 9:20, :20] = np.nan  # not its usual holes
    convert(fine.isel(time=slice(4)), "--vars sst msl --grid 32x17")
    store = convert(fine.isel(time=slice(4, None)), "--grid 32x17")
    sea = everything(store)[:, 1]
    assert len(sea) == 7 and np.allclose(sea[..., :16], 290) and np.isnan(sea[..., 17:]).all()
    assert json.loads(Path("store/meta.json").read_text())["format"] == 2


def test_a_store_with_a_variable_under_its_own_name_still_extends_and_forecasts():
    dataset = weather(40)[[MSL]].rename({MSL: "psl"})
    data.create_store(Path("store"), GRID, [Channel("psl", None, "Pa")], {})  # as the first release named it
    data.append(Path("store"), [(hours(dataset.time.values[:30]), dataset.psl.values[:30, None])])
    assert len(convert(dataset).times) == 40
    run(train, TINY, "--data store --steps 1 --out run")
    assert list(forecast.forecast("run", dataset, lead_hours=6)) == ["psl"]


def test_a_constant_channel_trains():
    store = convert(
        weather(40).assign(flat=lambda ds: xr.full_like(ds[T2M], 0.1), slor=lambda ds: 0 * ds.land_sea_mask)
    )
    assert (everything(store)[:, 4] == np.float32(0.1)).all()
    run(train, TINY, "--recipe tuned --data store --steps 3 --out run")
    assert log("run")[-1]["skipped"] == "0" and math.isfinite(float(log("run")[-1]["val_loss"]))


def test_hourly_precipitation_is_summed_across_files():
    rain = (weather(26, every=1)[T2M] / 1e5).assign_attrs(units="m").to_dataset(name="tp")
    store = convert([rain.isel(time=slice(9)), rain.isel(time=slice(8, None))])
    assert store.channels == [Channel("total_precipitation_6hr", None, "m")]
    assert str(Period.spanning(store.times)) == "2001-01-01T06:2001-01-02T00"
    assert np.allclose(everything(store)[:, 0], rain.tp.rolling(time=6).sum()[6::6], rtol=1e-5)
    for i, broken in enumerate(
        [rain.drop_isel(time=9), rain.isel(time=slice(None, None, 6)), rain.isel(time=slice(None, None, 3))]
    ):
        with pytest.raises(UserError, match="hourly totals"):
            convert(broken, name=f"broken{i}")


def turned_at(ds, frame, turn):
    ds[MSL][frame] = turn(ds[MSL][frame].values.copy())
    return ds


FAULTS = {
    "regional crop": lambda ds: ds.isel(longitude=slice(20)),
    r"regional crop \(latitude -45": lambda ds: ds.sel(latitude=slice(-45, 45)),
    "ensemble members": lambda ds: ds.expand_dims(number=[0, 1]),
    "forecast steps": lambda ds: ds.expand_dims(step=np.array([0, 6], "timedelta64[h]").astype("timedelta64[ns]")),
    "holds forecast steps": lambda ds: ds.assign_coords(step=24),
    "different grids": lambda ds: [ds[[T2M]], ds[[MSL]].assign_coords(longitude=ds.longitude + 1)],
    r"0\.nc and .*1\.nc disagree on 2m_temperature": lambda ds: [ds, ds[[T2M]].isel(time=[2]) + 0.05],
    "land_sea_mask differs": lambda ds: [ds, ds[["land_sea_mask"]] / 2],
    "geopotential 500 hPa runs from .*height": lambda ds: ds.assign(
        {Z: (ds[Z] / 9.81).assign_attrs(units="m**2 s**-2")}
    ),
    "2m_temperature runs from": lambda ds: ds.assign({T2M: (ds[T2M] - 273).drop_attrs()}),
    "needs a level coordinate": lambda ds: [ds[[Z]].isel(level=0, drop=True).rename({Z: "z"}), ds[[MSL]]],
    "temperature has no pressure level": lambda ds: ds[[T2M]].rename({T2M: "t"}),
    "'furlongs'": lambda ds: ds.assign({MSL: ds[MSL].assign_attrs(units="furlongs")}),
    "not dates": lambda ds: ds.assign_coords(time=np.arange(8)),
    "unknown axis, depth": lambda ds: ds[[T2M]].expand_dims(depth=2),
    "no time .* has every variable": lambda ds: [ds[[T2M]].isel(time=[0]), ds[[MSL]].isel(time=[1])],
    "months or years": lambda ds: ds.assign_coords(time=("time", range(8), dict(units="months since 2001-01-01"))),
    "2001-01-01T18 is upside down": lambda ds: turned_at(ds, 3, lambda x: x[::-1]),
    "2001-01-01T18 is 180 degrees": lambda ds: turned_at(ds, 3, lambda x: np.roll(x, 16, -1)),
    r"0\.nc has no latitude": lambda _: xr.Dataset(dict(price=("day", [1.0, 2.0]))),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_fault_is_refused_for_its_cause(cause):
    with pytest.raises(UserError, match=cause):
        convert(FAULTS[cause](weather()))
    assert not Path("store").exists()


def test_all_that_is_missing_is_listed():
    with pytest.raises(UserError, match="lack q, rain, geopotential at 300 hPa, geopotential at 700 hPa"):
        convert(weather(), "--vars z q rain --levels 300 500 700")


@pytest.mark.parametrize(
    ("form", "keep", "cause"),
    [
        ("NETCDF4", 9000, "truncated"),
        ("NETCDF3_64BIT", 9000, "truncated"),
        ("NETCDF3_64BIT", -8, "truncated"),
        ("NETCDF4", 0, "empty"),
    ],
)
def test_a_damaged_file_is_named(form, keep, cause):
    weather().to_netcdf("era5.nc", format=form, unlimited_dims=["time"])
    Path("era5.nc").write_bytes(Path("era5.nc").read_bytes()[:keep])
    with pytest.raises(UserError, match=rf"era5\.nc.*{cause}"):
        run(conversion, "era5.nc")


def test_too_large_is_refused_before_writing(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="MB of memory"):
        patch.setattr(os, "sysconf", lambda _: 100)
        convert(weather())
    monkeypatch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(".")._replace(free=1000))
    with pytest.raises(UserError, match=r"needs .* free"):
        convert(weather())
    assert not Path("store").exists()


def test_a_folder_of_other_files_is_not_written_into():
    before = store_bytes(write_files(weather(), Path("files")))
    with pytest.raises(UserError, match="not a store"):
        run(conversion, "files --out files")
    assert store_bytes("files") == before


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cds-legacy_regional_members.nc", "ensemble members"),
        ("cds-new_regional.nc", "regional crop"),
        ("forecast_levels.grib", "forecast steps"),
        ("wb1_constants_64x32.nc", "only static fields"),
        ("cds-legacy_t2m_day1.nc", ("t2m", None, T2M)),
        ("cds-legacy_t2m_day2.nc", ("t2m", None, T2M)),
        ("cds-new_scalar-time_uv850.nc", ("v", 850, "v_component_of_wind")),
        ("legacy_int16_240x121_t.nc", ("t", 700, "temperature")),
        ("wb2-style_64x32_snapshot.nc", (Z, 500, Z)),
    ],
)
def test_real_layouts(name, expected, real):
    path = real / "layouts" / name
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            run(conversion, path)
        return
    run(conversion, path, "--out store")
    store, (key, level, long_name) = Store("store"), expected
    field = xr.load_dataset(path)[key].squeeze()
    field = (field.sel(level=level) if "level" in field.dims else field).sortby("latitude").transpose("latitude", ...)
    column = [channel[:2] for channel in store.channels].index((long_name, level))
    error = np.abs(everything(store)[0, column] - field.values).max()
    assert error < 1e-5 * np.ptp(field.values) and error < 0.2


def test_real_constants_join_a_store(real):
    constants = real / "layouts/wb1_constants_64x32.nc"
    run(
        conversion,
        constants,
        write_files(weather(grid=Grid.regular(64, 32))[[MSL]], Path("files")),
        "--vars msl orography --out store",
    )
    assert np.allclose(Store("store").static[0], 9.80665 * xr.load_dataset(constants).orography)


# ---- Other centres' files


def fields_of(store):
    return dict(zip((channel[:2] for channel in store.channels), everything(store).swapaxes(0, 1), strict=True))


def from_failing(real, *names, flags=""):
    run(conversion, *(real / "failing" / name for name in names), flags, "--out store")
    return fields_of(Store("store"))


def test_gfs_is_found_in_a_folder_and_its_other_surfaces_are_passed_over(real):
    Path("gfs").mkdir()
    shutil.copy(real / "failing/gfs.t00z.pgrb2.2p50.f000", "gfs")
    run(conversion, "gfs --out store")
    maps = fields_of(Store("store"))
    maxima = [maps[key].max() for key in [("temperature", 500), (Z, 500), (T2M, None), (MSL, None)]]
    assert maxima == pytest.approx([274.7, 5927.68 * 9.80665, 308.2, 103721.57], rel=2e-5)
    assert "geopotential_at_surface" in [channel.name for channel in Store("store").statics]
    assert ("v_component_of_wind", 500) in maps and ("trpp", None) not in maps


def test_a_model_level_beside_a_pressure_level_is_passed_over(real):
    ((key, values),) = from_failing(real, "t_on_different_level_types.grib").items()
    assert key == ("temperature", 100) and (values.min(), values.max()) == pytest.approx((187, 231), abs=1)


def test_ecmwfs_open_data_is_read(real):
    assert list(from_failing(real, "aifs-single-t500.grib2")) == [("temperature", 500)]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("reduced_gg.grib", "reduced Gaussian grid.*cdo setgridtype,regular"),
        ("tas_day_MIROC6_ssp119_r1i1p1f1_gn_20150101.nc", "means.*not snapshots"),
        ("rain_running_total.nc", "running total"),
        ("hybrid_levels.nc", "not pressure levels"),
    ],
)
def test_what_is_not_a_snapshot_on_our_grids_is_refused(name, cause, real):
    with pytest.raises(UserError, match=cause):
        from_failing(real, name)
    assert not Path("store").exists()


def test_era5_grib_with_rain(real):
    rain = from_failing(real, "era5_with_rain.grib")["total_precipitation_6hr", None]
    assert (
        len(rain) == 4
        and np.allclose(rain[..., ::2], 0.006, rtol=1e-3)
        and np.allclose(rain[..., 1::2], 0.012, rtol=1e-3)
    )
    shutil.rmtree("store")
    assert list(from_failing(real, "era5_with_rain.grib", flags="--vars t2m")) == [(T2M, None)]


def test_a_second_level_axis(real):
    assert list(from_failing(real, "two_level_axes.nc")) == [(Z, 1000), ("temperature", 500), ("temperature", 850)]


@pytest.mark.parametrize(
    ("names", "keys"),
    [(["ncep_levels.nc", "ncep_near_surface.nc"], ("air", "hgt", "slp")), (["cmip_names.nc"], ("ta", "zg", "psl"))],
)
def test_other_centres_names(names, keys, real, capsys):
    maps, source = from_failing(real, *names), xr.load_dataset(real / "failing" / names[0]).sortby("lat")
    assert np.allclose(maps["temperature", 850], source[keys[0]][:, 1], rtol=1e-5)
    assert np.allclose(maps[Z, 500], 9.80665 * source[keys[1]][:, 0], rtol=1e-5)
    assert np.allclose(maps[MSL, None], source[keys[2]], rtol=1e-5)
    if len(names) == 2:
        assert re.search(r"\nair +degK .* surface\n", capsys.readouterr().out)
        run(train, TINY, "--data store --train 2024 --steps 1 --out run")
        made = forecast.forecast("run", [real / "failing" / name for name in names], lead_hours=6)
        assert "level" in made.temperature.dims and "level" not in made.air.dims


def test_the_default_fill_value_is_a_gap(real):
    assert from_failing(real, "default_fill.nc")["tcwv", None].max() < 200
    assert ((Store("store").times - hours("2024")) // 6).tolist() == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize("flags", ["", "--levels 50"])
def test_weatherbenchs_humidity_is_a_fraction(flags, real):
    source = xr.load_dataset(real / "failing/humidity_fraction.nc").relative_humidity.sortby("latitude")
    stored = from_failing(real, "humidity_fraction.nc", flags=flags)["relative_humidity", 50]
    assert np.allclose(stored, 100 * source.sel(level=50), atol=1e-2)


@pytest.mark.parametrize("packed", [False, True])
def test_values_outside_the_valid_range_are_a_gap(packed):
    dataset = weather()[[T2M]].rename({T2M: "x"})
    dataset.x[2, 3, 3] = 345
    dataset.x.attrs["valid_range"] = np.array([-5000, 4000], "i2") if packed else np.array([250.0, 340])
    dataset.x.encoding = dict(dtype="i2", scale_factor=0.01, add_offset=300, _FillValue=32767) if packed else {}
    assert np.array_equal(convert(dataset).times, np.delete(hours(dataset.time.values), 2))


@pytest.mark.parametrize("spelling", ["m/sec", "meter second-1", "metres per second"])
def test_spellings_of_a_speed(spelling):
    wind = (weather()[T2M] - 280).assign_attrs(units=spelling)
    assert np.allclose(everything(convert(wind.to_dataset(name="u10")))[:, 0], wind, atol=1e-3)


def test_radiation_is_summed_in_every_layout():
    sun = (1e3 * weather(25, every=1)[T2M]).assign_attrs(units="J m**-2").to_dataset(name="ssrd")
    new = sun.isel(time=slice(13, None)).copy(deep=True)
    new.ssrd.attrs["GRIB_stepType"] = "accum"
    for name, files in dict(mixed=[sun.isel(time=slice(13)), new], legacy=sun).items():
        assert np.allclose(everything(convert(files, name=name))[:, 0], sun.ssrd.rolling(time=6).sum()[6::6], rtol=1e-5)


def test_six_hour_totals_that_say_so_are_taken():
    rain = (weather()[T2M] / 1e5).assign_attrs(units="m", cell_methods="time: sum").to_dataset(name="tp")
    rain["bounds"] = ("time", "two"), np.stack([rain.time - np.timedelta64(6, "h"), rain.time], 1)
    rain.time.attrs["bounds"], rain.time.encoding["units"] = "bounds", "hours since 2001-01-01"
    assert np.allclose(everything(convert(rain))[:, 0], rain.tp, rtol=1e-5)


def test_files_in_a_folder_are_known_by_their_contents(trained):
    folder, clean = write_files(weather().isel(time=slice(5)), Path("files")), weather()
    clean.isel(time=[5, 6]).to_netcdf(folder / "download.nc.1")
    (folder / "gfs.t18z.pgrb2.0p25.f000").write_bytes(as_grib(clean.isel(time=[7])))
    (folder / "notes.txt").write_text("GRIB files go here")
    np.savez(folder / "other.npz", x=np.ones(3))
    assert forecast.forecast(trained, folder, lead_hours=6).time == clean.time[-1].values


def test_a_coarse_grid_is_never_made_finer():
    with pytest.raises(UserError, match="32x17, coarser than 64x32"):
        convert(weather(), "--grid 64x32")


# ---- Continuing, extending and downloading


def test_extending_equals_converting_at_once_and_rewrites_nothing():
    clean = weather(20)
    convert(clean, name="whole")
    convert(clean.isel(time=slice(8)))
    inode = Path("store/frames.bin").stat().st_ino
    convert(clean.isel(time=slice(6, 14)))
    convert(clean.isel(time=slice(14, None))[[Z, T2M, MSL]])
    assert store_bytes("store") == store_bytes("whole") and Path("store/frames.bin").stat().st_ino == inode
    for dataset, cause in [
        (weather(24, seed=1), "has another"),
        (weather(24, "2000-12-31"), "before its end"),
        (weather(24).drop_vars(MSL), MSL),
        (weather(24, grid=Grid.regular(16, 9)), "16x9"),
    ]:
        with pytest.raises(UserError, match=cause):
            convert(dataset)
    assert store_bytes("store") == store_bytes("whole")


def test_an_extension_that_is_refused_late_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr("formats.frames.BLOCK_BYTES", 3 * 4 * 4 * 17 * 32)
    clean, wrong = weather(30), weather(30)
    wrong[T2M][8:] += 1
    wrong[T2M][25] = 1000
    before = store_bytes(convert(clean.isel(time=slice(8))).path)
    with pytest.raises(UserError, match="runs from"):
        convert(wrong.isel(time=slice(8, None)))
    assert store_bytes("store") == before
    assert_holds(convert(clean.isel(time=slice(8, None))), clean)


@pytest.mark.parametrize("then", ["the first files", "corrected files"])
def test_an_interrupted_extension_is_never_committed_by_other_files(then, monkeypatch):
    monkeypatch.setattr("formats.frames.BLOCK_BYTES", 3 * 4 * 4 * 17 * 32)
    clean, wrong = weather(30), weather(30)
    wrong[T2M][12:14] += 1
    convert(clean.isel(time=slice(8)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", lambda *_: signal.raise_signal(signal.SIGINT))
        convert(wrong)
    expected = clean if then == "corrected files" else clean.isel(time=slice(8))
    assert_holds(convert(expected), expected)


def test_a_file_corrected_in_any_frame_is_noticed():
    corrected = weather()
    convert(corrected)
    corrected[T2M][2] += 1
    with pytest.raises(UserError, match="another 2m_temperature at 2001-01-01T12"):
        convert(corrected)


def test_extending_with_hourly_rain_leaves_no_gap():
    rain = (weather(72, every=1)[T2M] / 1e5).assign_attrs(units="m").to_dataset(name="tp")
    whole = convert(rain, name="whole")
    for day in range(3):
        convert(rain.isel(time=slice(24 * day, 24 * day + 24)))
    assert len(whole.times) == 11 and store_bytes("store") == store_bytes("whole")
    convert(rain.isel(time=slice(24)), name="older")
    Path("older/hours.npz").unlink()  # as the first release left it
    with pytest.raises(UserError, match="2001-01-02T00 needs the 6 hours"):
        convert(rain.isel(time=slice(24, None)), name="older")


@pytest.mark.parametrize("extending", [False, True])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_conversion_killed_at_any_point_continues_to_the_same_bytes(extending, monkeypatch):
    monkeypatch.setattr("formats.frames.BLOCK_BYTES", 3 * 4 * 4 * 17 * 32)
    dataset = weather(9)
    dataset[T2M][4, 0, 0] = np.nan
    convert(dataset, name="whole")
    for point in itertools.count():  # each sync, rename and packed frame in turn
        shutil.rmtree("store", ignore_errors=True)
        if extending:
            run(conversion, "whole-files --out store --period 2001-01-01")
        if (child := os.fork()) == 0:
            calls = itertools.count()
            for owner, name in (os, "fsync"), (Path, "replace"), (data, "pack"):
                real_call = getattr(owner, name)
                setattr(
                    owner,
                    name,
                    lambda *a, call=real_call, calls=calls, point=point: (
                        os.kill(os.getpid(), 9) if next(calls) == point else call(*a)
                    ),
                )
            try:
                run(conversion, "whole-files --out store")
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        if extending:
            assert_holds(Store("store"), dataset.isel(time=slice(4)))
        else:
            with pytest.raises(UserError, match=r"unfinished|no store"):
                Store("store")
        run(conversion, "whole-files --out store")
        assert store_bytes("store") == store_bytes("whole")
    assert point > 7


def test_a_conversion_continues_after_a_full_disk(monkeypatch, disk_limit):
    monkeypatch.setattr("formats.frames.BLOCK_BYTES", 2**17)
    convert(weather(80), name="whole")
    disk_limit(250_001)
    with pytest.raises(OSError, match="too large"):
        run(conversion, "whole-files --out store")
    disk_limit(None)
    run(conversion, "whole-files --out store")
    assert store_bytes("store") == store_bytes("whole")


def test_conversion_memory_does_not_grow_with_the_period(monkeypatch):
    monkeypatch.setattr("formats.frames.BLOCK_BYTES", 2**20)
    peaks = []
    for frames in 40, 400:
        folder = write_files(weather(frames, grid=Grid.regular(128, 65)), Path(f"files{frames}"))
        tracemalloc.start()
        run(conversion, folder, f"--out store{frames}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """A small store in WeatherBench 2's layout."""
    folder = tmp_path_factory.mktemp("bucket")
    dataset = otter_weather(40, Grid.regular(64, 32)).transpose(..., "longitude", "latitude")
    dataset = dataset.transpose("time", ...)
    encoding = {name: dict(chunks=(8, *x.shape[1:])) for name, x in dataset.data_vars.items() if "time" in x.dims}
    encoding["time"] = dict(units="hours since 1959-01-01")
    dataset.to_zarr(folder / downloads.WEATHERBENCH["64x32"], zarr_format=2, consolidated=True, encoding=encoding)
    return folder, dataset


@pytest.fixture
def mirror(bucket, serve, monkeypatch):
    server = serve(bucket[0], key=lambda path: path.partition(".zarr/")[2])
    monkeypatch.setattr("formats.frames.BLOCK_BYTES", 20 * 82 * 4 * 64 * 32)
    return f"weatherbench2 --grid 64x32 --period 1959-01-02:1959 --mirror {server.url}", server.faults, server.requests


def test_download_reads_each_chunk_once_and_states_its_size(bucket, mirror, capsys):
    command, _, requests = mirror
    run(conversion, command)
    assert "the download is about 24.2 MB" in capsys.readouterr().out  # 36 frames x 82 x 2048 x 4 bytes
    store = Store("datasets/era5")
    expected = bucket[1]["temperature"].sel(level=850)[4:].transpose(..., "longitude")
    assert np.allclose(everything(store)[:, store.channels.index(("temperature", 850, "K"))], expected, atol=1e-3)
    chunks = {key: count for key, count in requests.items() if key.partition("/")[0] in bucket[1].data_vars}
    assert len(chunks) == 10 * 5 + 5 and set(chunks.values()) == {1}


def test_download_survives_errors_and_continues(mirror):
    command, faults, requests = mirror
    run(conversion, command, "--out whole")
    faults.update(
        {
            ".zmetadata": [503],
            "temperature/1.0.0.0": [500, "cut"],
            f"{MSL}/2.0.0": ["cut", 429],
            f"{T2M}/4.0.0": [500] * 4,
        }
    )
    with pytest.raises(UserError, match=r"500.*the same command continues"):
        run(conversion, command, "--out store")
    assert not any(faults.values())
    with pytest.raises(UserError, match="unfinished"):
        Store("store")
    requests.clear()
    run(conversion, command, "--out store")
    assert store_bytes("store") == store_bytes("whole") and not requests["temperature/1.0.0.0"]


def test_a_missing_chunk_is_a_gap(mirror, capsys):
    command, faults, _ = mirror
    faults["vertical_velocity/2.0.0.0"] = [404]
    run(conversion, command)
    assert "8 frames: 1959-01-05T00:1959-01-06T18" in capsys.readouterr().out
    assert len(Store("datasets/era5").times) == 28

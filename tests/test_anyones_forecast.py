"""Forecasts in other tools' layouts, with faults, scored and drawn. Each is the truth plus a known error."""

import bz2
import gzip
import lzma
import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import data
import evaluate
import forecast
import train
from data import Store
from support.errors import UserError
from support.grids import Grid
from tests.helpers import (
    GRID,
    MSL,
    RAIN,
    SST,
    T2M,
    TINY,
    Z,
    convert,
    csv_scores,
    drawn,
    everything,
    grib_message,
    run,
    weather,
    wet_weather,
    write_files,
)
from workflow import conversion

LEAD, HOUR = "prediction_timedelta", np.timedelta64(1, "h")
ERRORS = {Z: 10, T2M: 0.5, MSL: 40, RAIN: 2e-4, "cp": 1e-4, SST: 0.1}  # for each 6 hours
KNOWN = dict(z500=10, z850=10, t2m=0.5, msl=40, sst=0.1, tp=2e-4, cp=1e-4)


def truth(grid=GRID):
    dataset = weather(24, grid=grid)
    dataset[RAIN] = (np.sin(dataset[MSL] / 150).clip(0) / 200).assign_attrs(units="m")
    dataset["cp"] = (dataset[RAIN] / 2).assign_attrs(units="m", summed_hours=6)
    dataset[SST] = (dataset[T2M] / 3 + 195).where(dataset.land_sea_mask < 0.5).assign_attrs(units="K")
    return dataset[list(ERRORS)]


def theirs(starts=(4, 6, 8), leads=4, grid=GRID):
    """In WeatherBench's layout, with no attribute on its axes."""
    clean, steps = truth(grid), xr.DataArray(np.arange(1, leads + 1), dims=LEAD)
    made = clean.drop_vars("time").isel(time=xr.DataArray(list(starts), dims="start") + steps).rename(start="time")
    for name, error in ERRORS.items():
        made[name] = (made[name] + error * steps).astype("f4").drop_attrs(deep=False)
        made[name].attrs["units"] = clean[name].units
    return made.assign_coords(
        {"time": clean.time.values[list(starts)], LEAD: (6 * HOUR * steps).values.astype("m8[ns]")}
    )


@pytest.fixture(scope="module")
def analyses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("truth")
    run(conversion, write_files(truth(), folder / "files"), "--vars z t2m msl tp cp sst --out", folder / "store")
    return folder / "store"


def scored(made, store, *flags, name="made"):
    """The scores of a path, a dataset, or a folder of several."""
    path = made if isinstance(made, str) else write_files(made, Path(name))
    run(evaluate, path, "--data", store, *flags)
    return xr.load_dataset("scores/scores.nc")


def assert_known(scores, names=KNOWN, leads=(6, 12, 18, 24), region="global"):
    assert {*scores.channel.values} == {*names} and scores.lead_hours.values.tolist() == list(leads)
    for name in names:
        rmse = scores.rmse.isel(model=0).sel(channel=name, region=region)
        assert rmse.values == pytest.approx(KNOWN[name] * np.array(leads) / 6, rel=3e-3), name


def by_valid_time(made, join="inner", **attrs):
    parts = [made.sel({LEAD: [lead]}).assign_coords(time=made.time.values + lead) for lead in made[LEAD].values]
    made = xr.concat(parts, LEAD, join=join)
    return made.assign_coords(time=made.time.assign_attrs(attrs))


def along_valid_times(made):
    one = made.isel(time=0, drop=True)
    return one.assign_coords({LEAD: made.time.values[0] + one[LEAD].values}).rename({LEAD: "time"})


def running(made, names=(RAIN, "cp")):
    return made.assign({name: made[name].cumsum(LEAD, keep_attrs=True) for name in names})


def flat(made, pattern):
    levels = {pattern.format(level): made[Z].sel(level=level, drop=True) for level in (500, 850)}
    return made.drop_dims("level").assign(levels)


def with_lead(made, name, values, **attrs):
    return made.assign_coords({LEAD: (LEAD, values, attrs)}).rename({LEAD: name})


START = dict(standard_name="forecast_reference_time")
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.transpose("longitude", LEAD, "level", "latitude", "time").isel({LEAD: [2, 0, 3, 1]}),
    "from 180 W": lambda x: x.assign_coords(longitude=(x.longitude + 180) % 360 - 180).sortby("longitude"),
    "CF, under any name": lambda x: with_lead(
        x.rename(time="a").assign_coords(a=("a", x.time.values, START)),
        "b",
        [0.25, 0.5, 0.75, 1],
        standard_name="forecast_period",
        units="days",
    ),
    "lead in hr": lambda x: with_lead(x, "leadtime", [6, 12, 18, 24], units="hr"),
    "a duration under any name": lambda x: x.rename({LEAD: "horizon"}),
    "a start as digits": lambda x: x.isel(time=0, drop=True).assign_attrs(initial_time="2001010200"),
    "lead in minutes": lambda x: with_lead(x, "step", [360, 720, 1080, 1440], units="minutes"),
    "lead by its name": lambda x: with_lead(x.rename(time="init_time"), "forecast_hour", [6, 12, 18, 24]),
    "lead called time": lambda x: with_lead(x.rename(time="reftime"), "time", [6, 12, 18, 24], units="hours"),
    "valid_time": lambda x: by_valid_time(theirs(range(2, 12))).rename(time="valid_time"),
    "CF's time": lambda x: by_valid_time(theirs(range(2, 12)), standard_name="time"),
    "CF's time, padded": lambda x: by_valid_time(x, "outer", standard_name="time"),
    "a start and valid times": lambda x: along_valid_times(x).assign_coords(init_time=x.time.values[0]),
    "a start as an attribute": lambda x: along_valid_times(x).assign_attrs(init_time="2001-01-02 01:00+01:00"),
    "a lead along valid times": lambda x: along_valid_times(x).assign_coords(step=("time", x[LEAD].values)),
    "a batch": lambda x: x.assign_coords(datetime=x.time + x[LEAD]).drop_vars("time").rename({"time": "batch"}),
    "runs end to end": lambda x: x.rename(time="init").stack(n=("init", LEAD)).reset_index("n"),
    "a file a map": lambda x: [x.isel({"time": i, LEAD: j}) for i in range(3) for j in range(4)],
    "a file a variable": lambda x: [x[[name]] for name in x],
    "z500": lambda x: flat(x, "z{}").rename({RAIN: "tp06", T2M: "t2"}).drop_attrs(),
    "GH_500": lambda x: flat(x.assign({Z: (x[Z] / 9.80665).drop_attrs()}), "GH_{}"),
    "tp since the start": lambda x: running(x).rename({RAIN: "tp"}),
    "tp since the last lead": lambda x: x.rename({RAIN: "tp"}),
    "cp in kg m-2": lambda x: x.assign(cp=(1000 * x.cp).assign_attrs(units="kg m**-2")),
    "no pole": lambda x: x.isel(latitude=slice(None, 0, -1)),
    "with time bounds": lambda x: x.assign(time_bnds=x.time.expand_dims(bounds=2)),
    "with static fields": lambda x: x.assign(lsm=weather().land_sea_mask.expand_dims(time=x.time)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, analyses):
    assert_known(scored(LAYOUTS[layout](theirs()), analyses))


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_an_unmarked_valid_time_is_not_taken_for_a_start(join, analyses):
    with pytest.raises(UserError, match="valid time"):
        scored(by_valid_time(theirs(range(2, 12)), join), analyses)


def test_persistence_from_a_file_must_say_that_its_times_are_starts(analyses):
    still = truth()[[MSL]].isel(time=[4, 6]).expand_dims({LEAD: theirs()[LEAD].values})
    with pytest.raises(UserError, match="init_time"):  # a perfect forecast along its valid times is the same file
        scored(still, analyses)
    rmse = scored(still.rename(time="init_time"), analyses).rmse
    assert np.allclose(rmse.sel(model="made"), rmse.sel(model="persistence"), rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: along_valid_times(x), "does not say when it began"),
        (lambda x: along_valid_times(x).assign_coords(init=x.time.values[0], step=x[LEAD].values[-1]), "do not follow"),
        (lambda x: with_lead(x, "step", [1, 2, 3, 4]), "how long its step is"),
        (lambda x: x.assign({MSL: (x[MSL] / 100).assign_attrs(units="Pa")}), "pressure runs from.*units"),
        (lambda x: x.assign({RAIN: (x[RAIN] * 1000).drop_attrs()}), "precipitation_6hr runs from.*units"),
        (lambda x: [x.isel(time=0), x.isel(time=1).assign({T2M: x[T2M][1] - 273})], "1.nc: 2m_temperature runs from"),
        (lambda x: x.isel(latitude=slice(None, None, 2)), "coarser"),
        (lambda x: [x, x.assign({MSL: x[MSL] + 9})], "disagree"),
    ],
)
def test_refusals(change, cause, analyses):
    with pytest.raises(UserError, match=cause):
        scored(change(theirs()), analyses)


@pytest.mark.parametrize("axis", ["number", "ensemble", "member_id", "files", "unlabelled"])
def test_members(axis, analyses):
    made = theirs()[[MSL]]
    members = xr.concat([made + 40 * k for k in (-1, 0, 1)], "number").assign_coords(number=["c", "a", "b"])
    members = members.drop_vars("number") if axis == "unlabelled" else members
    made = [members.isel(number=i) for i in range(3)] if axis == "files" else members
    scores = scored(made if axis in ("files", "unlabelled") else made.rename(number=axis), analyses)
    assert_known(scores, ["msl"])
    assert scores.crps[0, 0, 0].values == pytest.approx(40 * np.arange(1, 5) - 80 / 3, rel=1e-3)
    assert scores.members == 3 and scores.ensemble_size.values.tolist()[:2] == [3, 1]


def as_grib(made, rain):
    """One run's messages, with 3-hourly steps among them. `rain` gives the first hour of the total up to each lead."""
    start, hourly = made.time.values, made[RAIN].values.repeat(6, 0) / 6
    for lead in range(3, 25, 3):
        maps = made.isel({LEAD: (lead - 1) // 6})
        yield grib_message(maps[MSL], start, paramId=151, step=lead)
        yield grib_message(maps[Z][0] / 9.80665, start, typeOfLevel="isobaricInhPa", level=500, paramId=156, step=lead)
        total = maps[RAIN].copy(data=1000 * hourly[rain(lead) : lead].sum(0))
        yield grib_message(total, start, paramId=228228, stepRange=f"{rain(lead)}-{lead}")


@pytest.mark.parametrize("rain", [lambda _: 0, lambda x: (x - 1) // 6 * 6, lambda x: x - 3], ids=["IFS", "GFS", "3 h"])
def test_grib_of_two_runs(rain, analyses):
    made = theirs()
    Path("run.grb.bz2").write_bytes(
        bz2.compress(b"".join([*as_grib(made.isel(time=0), rain), *as_grib(made.isel(time=2), rain)]))
    )
    scores = scored("run.grb.bz2", analyses)
    assert_known(scores, ["msl", "z500", "tp"])
    assert scores.starts == 2 and scores.model[0] == "run"


def test_whatever_is_not_scored_is_named(analyses, capsys):
    made = running(theirs().isel({LEAD: [1, 3]})).rename({RAIN: "tp"}).drop_vars(SST).assign(tcc=lambda x: x[T2M] * 0)
    made[T2M].attrs["units"], made[Z][:, :, 1] = "furlongs", np.nan
    made[MSL] = made[MSL].expand_dims(quantile=[0.1, 0.9])
    assert_known(scored(made, analyses), ["z500"], (12, 24))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("not scored")]
    for name, why in {
        "tcc": "store lacks it",
        SST: "made lacks it",
        T2M: "furlongs",
        MSL: "unknown axis",
        "geopotential (850 hPa)": "has no values",
        RAIN: "no totals over 6 hours",
        "cp": "no totals over 6 hours",
    }.items():
        assert any(name in line.rpartition(": ")[2] and why in line for line in lines), name


def test_a_short_file_a_damaged_one_and_a_missing_map_cost_only_themselves(analyses, capsys):
    made = theirs()
    made[T2M][1, 0] = np.nan
    folder = write_files([made.isel({"time": [0], LEAD: [0, 1]}), made.isel(time=[1, 2])], Path("made"))
    (folder / "2.nc").write_bytes((folder / "0.nc").read_bytes()[:3000])
    write_files(theirs(), Path("whole"))
    scores = scored("made whole", analyses)
    assert_known(scores)
    counts = scores.starts_scored.sel(region="global")
    assert counts.sel(channel="msl").values.tolist() == [3, 3, 2, 2] and counts.sel(channel="t2m")[0] == 2
    assert np.array_equal(scores.rmse[0], scores.rmse[1]) and not scores.difference.sel(model="whole").any()
    by_start = scored("whole", analyses).rmse_by_start.sel(model="persistence", shown="msl", lead_hours=24)
    expected = np.sqrt((by_start[1:] ** 2).mean()).item()
    assert scores.rmse.sel(model="persistence", channel="msl")[0, -1].item() == pytest.approx(expected, rel=1e-5)
    printed = capsys.readouterr().out
    assert "passed over a file: cannot read made/2.nc" in printed and "NOTE: made: lacks" in printed
    assert ["starts", "3", "2"] in [line.split() for line in printed.splitlines()]


def test_a_gap_in_the_truth_costs_only_the_maps_that_fall_in_it(trained):
    convert(truth().drop_isel(time=10), "--vars z t2m msl tp cp sst")
    scores = scored(theirs(), "store")
    assert_known(scores)
    assert scores.starts_scored[0, 0].values.tolist() == [3, 2, 3, 2]
    convert(weather(140).drop_isel(time=115), name="gappy")
    run(evaluate, trained, "--data gappy --test 2001-01-28 --lead-hours 48 --out model")
    convert(weather(140), name="whole")
    run(evaluate, trained, "--data whole --test 2001-01-28 --lead-hours 48 --out all")
    gappy, whole = (xr.load_dataset(f"{name}/scores.nc").rmse_by_start[0, 0].values for name in ("model", "all"))
    whole[[6, 4], [0, 1]] = np.nan
    assert np.allclose(gappy, whole, equal_nan=True)


def test_a_coast_that_differs_by_a_point(analyses, wet, capsys):
    made = theirs()
    made[SST][..., 8, 12] = np.nan
    scores = scored(made, analyses)
    assert_known(scores)
    sea = (made[SST][0, 0].notnull() * GRID.area()).mean().item()
    assert scores.area_scored.sel(channel="sst", region="global").values == pytest.approx(sea)
    assert f"{np.floor(1e4 * sea) / 100}%" in capsys.readouterr().out and not scores.non_finite_starts.any()
    other = wet_weather()
    other[SST] = other[SST].fillna(285)
    convert(other, name="wetter")
    run(evaluate, wet / "run", "--data wetter --lead-hours 6 --out model")
    assert csv_scores("model")["run", SST, "", "global", "6", "rmse"] < 1


@pytest.mark.parametrize("end", [1e9, np.inf, np.nan])
def test_a_blow_up_is_scored_as_one(end, analyses, capsys):
    made = theirs()
    made[MSL][1, 2] *= 30
    made[MSL][1, 3] = end
    scores = scored(made, analyses)
    assert_known(scores.isel(lead_hours=[0, 1]), leads=(6, 12))
    rmse, printed = scores.rmse.sel(channel="msl")[0, 0].values, capsys.readouterr().out
    assert rmse[2] > 1e6 and not rmse[3] < 1e8 and (scores.starts_scored[:, 0] == 3).all()
    assert "leaves the physical range in 1 of its runs, first with mean_sea_level_pressure at 18 h" in printed
    assert ("NOT FINITE: 1 of 3" in printed) == (end != 1e9)


@pytest.mark.parametrize("fine", [False, True])
def test_a_crop_is_scored_over_the_box_that_it_holds(fine, analyses, capsys):
    made = theirs(grid=Grid.regular(96, 49) if fine else GRID)[[MSL]]
    made = made.assign_coords(longitude=(made.longitude + 180) % 360 - 180).sortby("longitude")
    made = made.sel(latitude=slice(-30, 52), longitude=slice(-41, 30))
    store = convert(truth(Grid.regular(96, 49))[[MSL]], "--grid 32x17").path if fine else analyses
    scores = scored(made, store)
    assert_known(scores, ["msl"], region="box")
    assert scores.region.values.tolist() == ["box"] and scores.box == "-22.5 45.0 -33.75 22.5"
    run(
        evaluate,
        "persistence --test 2001-01-02:2001-01-03T00 --lead-hours 24 --out p --region",
        scores.box,
        "--data",
        store,
    )
    expected = xr.load_dataset("p/scores.nc").rmse.sel(model="persistence", channel="msl", region="box")
    assert np.allclose(scores.rmse[1, 0, 0], expected, rtol=1e-6)
    with pytest.raises(UserError, match=r"hold only --region -22\.5 45 -33\.75 22\.5"):
        scored("made", store, "--region europe")


def test_skill_is_left_out_where_the_reference_has_other_starts(analyses):
    made = theirs((4, 9, 14))
    scored(made, analyses, "--region europe", name="whole")
    shutil.move("scores", "reference")
    made[MSL][0, 3] = np.nan
    skill = scored(made, analyses, "--region europe --reference reference").skill[0]
    assert skill.values == pytest.approx([0, 0, 0, np.nan], nan_ok=True, abs=1e-6)


@pytest.mark.parametrize("folder", ["wet", "ensemble"])
def test_our_grib_scores_as_our_netcdf_and_knows_its_model(folder, wet, request):
    checkpoint = wet / "run" if folder == "wet" else request.getfixturevalue(folder)
    flags = wet / "store", "--lead-hours 18 --out out/{start}.nc --out out/{start}.grib2 --start"
    run(forecast, checkpoint, *flags, "2001-01-28T00")
    netcdf, grib, both = (scored(f"out{x}", wet / "store") for x in ("/2001-01-28T00.nc", "/2001-01-28T00.grib2", ""))
    assert np.allclose(grib.rmse[:, :, 0], netcdf.rmse[:, :, 0], rtol=1e-3, atol=0)
    assert np.array_equal(both.rmse, netcdf.rmse, equal_nan=True)
    assert grib.members == netcdf.members and ("tp" in grib.channel) == (folder == "wet")
    run(forecast, checkpoint, *flags, "2001-01-10T00")
    with pytest.raises(UserError, match="--allow-seen"):
        scored("out/2001-01-10T00.grib2", wet / "store")
    with pytest.raises(UserError, match="it is a forecast"):
        run(conversion, "out/2001-01-10T00.grib2 --out store")


@pytest.mark.parametrize("layout", ["no pole", "from 180 W", "z500", "with time bounds", "tp since the start"])
def test_other_layouts_are_drawn_and_read_at_places(layout, monkeypatch):
    made = theirs()
    path = write_files(LAYOUTS[layout](made), Path("made")) / "0.nc"
    maps = drawn(monkeypatch, path, "--vars z500 tp --lead-hours 12")["forecast"].axes
    assert maps[0].get_title() == "z500, +12 h: Tue 2001-01-02 12 UTC" and maps[0].get_ylim() == (-90, 90)
    assert maps[1].collections[0].zmax == pytest.approx(1000 * made[RAIN][0, 1].max().item(), rel=1e-4)
    expected = made[MSL][0].sel(latitude=45, longitude=[348.75, 0]).mean("longitude")
    for source in xr.load_dataset(path), path:
        assert np.allclose(np.ravel(forecast.at(source, 45, -5.625)[MSL])[:4], expected)


@pytest.mark.parametrize("box", [(20, 70, 10, 60), (20, 70, -30, 30), (-60, -10, 150, 210)])
def test_a_crop_is_interpolated_inside_and_refused_outside(box):
    (south, north, west, east), field = box, weather()[MSL][0]
    crop = field.assign_coords(longitude=(field.longitude - west) % 360 + west).sortby("longitude")
    crop = crop.sel(latitude=slice(south, north), longitude=slice(west, east)).isel(latitude=slice(None, None, -1))
    places = [(south + north) / 2, crop.latitude[0].item()], [(west + east) / 2 + 1, crop.longitude[-1].item()]
    for form in crop, crop.assign_coords(longitude=crop.longitude % 360).rename(latitude="lat", longitude="lon"):
        assert np.allclose(forecast.at(form, *places), forecast.at(field, *places), rtol=1e-6)
        for outside in (south - 5, west + 20), (north - 20, east + 5), (north - 20, west - 5):
            with pytest.raises(UserError, match="outside the forecast"):
                forecast.at(form, *outside)


# ---- Analyses


def test_rain_that_is_zero_everywhere_is_not_stored(capsys):
    dry = truth()[[MSL, RAIN]]
    dry[RAIN][:20] = 0
    assert len(convert(dry, name="some").times) == 4 and "only zeros" in capsys.readouterr().out
    dry[RAIN][:] = 0
    assert [channel.name for channel in convert(dry).channels] == [MSL]
    assert f"left out {RAIN}: it is zero everywhere" in capsys.readouterr().out
    with pytest.raises(UserError, match="zero everywhere"):
        convert(dry, "--vars msl tp", name="asked")


def test_an_earlier_store_of_no_rain_is_no_truth(capsys):
    store = convert(truth()[[MSL, RAIN]])
    data.create_store(Path("dry"), GRID, store.channels, {})
    data.append(Path("dry"), [(store.times, everything(store) * np.float32([1, 0])[:, None, None])])
    assert_known(scored(theirs(), "dry"), ["msl"])
    assert f"dry has only zeros: {RAIN}" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["a start and valid times", "a start as an attribute", "a batch", "CF's time"])
def test_a_forecast_is_not_stored_as_analyses(layout):
    with pytest.raises(UserError, match="it is a forecast"):
        convert(LAYOUTS[layout](theirs()))


@pytest.mark.parametrize("packer", [gzip, bz2, lzma, tarfile])
def test_compressed_files_are_found_and_read(packer):
    plain = convert([truth()[[MSL]].isel(time=half) for half in (slice(12), slice(12, None))])
    second = Path("store-files/1.nc")
    if packer is tarfile:
        with tarfile.open("store-files/part", "w:gz") as archive:
            archive.add(second)
    else:
        Path("store-files/part").write_bytes(packer.compress(second.read_bytes()))
    second.unlink(), Path("store-files/README.gz").write_bytes(gzip.compress(b"notes"))
    run(conversion, "store-files --out again")
    assert np.array_equal(everything(Store("again")), everything(plain))
    Path("store-files/more.nc.zst").write_bytes(b"(\xb5/\xfd")
    with pytest.raises(UserError, match=r"more\.nc\.zst"):
        run(conversion, "store-files --out refused")


@pytest.mark.parametrize(("celsius", "pascals"), [(20, 2339.3), (-30, 38.01)])  # over water and ice, by IAPWS
def test_specific_humidity_is_worked_out_from_relative(celsius, pascals):
    percent = (60 + (weather(40)[MSL] - 101000) / 60).expand_dims(level=[850], axis=1).assign_attrs(units="%")
    kelvin = xr.full_like(percent, 273.15 + celsius).assign_attrs(units="K")
    ratio = 0.622 * (vapour := percent / 100 * pascals) / (85000 - vapour)
    convert(xr.Dataset(dict(t=kelvin, q=(ratio / (1 + ratio)).assign_attrs(units="kg/kg"))))
    run(train, TINY, "--steps 1 --lr 0 --scaled-head --data store --out run")
    made = forecast.forecast("run", xr.Dataset(dict(t=kelvin, r=percent)), lead_hours=6)
    assert np.allclose(made.specific_humidity.squeeze(), (ratio / (1 + ratio))[-1, 0], rtol=3e-3)


# ---- Samples rebuilt from public bug reports


def test_the_samples(real, monkeypatch):
    runpy.run_path(real / "forecasts/make.py")["main"](Path())
    run(conversion, "truth.nc --out store")
    errors = dict(z500=20, z850=20, t500=0.2, t850=0.2, t2m=0.25, msl=50, tp=1e-4)
    others = ["truth.nc", "zero_rain.nc", "humid.nc", "valid_time_padded.nc", "running_rain.nc"]
    names = [x.name for x in Path().glob("*.nc") if x.name not in others]
    names += ["aifs.grib2", "ifs", "by_lead", "by_member"]
    assert len(names) >= 21
    for name in names:
        scores, expected = scored(name, "store"), np.outer(list(errors.values()), range(1, 5))
        expected[4, 3] = 2.0216 if name == "wild_point.nc" else 1
        assert np.allclose(scores.rmse[0].sel(channel=list(errors), region="global"), expected, rtol=1e-3, atol=0), name
        if "member" in name:
            assert np.allclose(scores.crps[0].sel(channel="msl")[0], [50 / 3, 200 / 3, 350 / 3, 500 / 3], rtol=1e-3)
    with pytest.raises(UserError, match="valid time"):
        scored("valid_time_padded.nc", "store")
    with pytest.raises(UserError, match="running total"):
        scored("running_rain.nc", "store")
    with pytest.raises(UserError, match="it is a forecast"):
        run(conversion, "aiwp.nc --out aiwp")
    for name in "truth.nc.gz", "gfs_humidity.grib2.bz2":
        run(conversion, name, "--out", f"{name}-packed"), run(conversion, Path(name).stem, "--out", f"{name}-plain")
        assert np.array_equal(*(everything(Store(f"{name}-{kind}")) for kind in ("packed", "plain")))
    run(conversion, "humid.nc --out humid"), run(train, TINY, "--steps 2 --data humid --out run")
    derived, direct = (forecast.forecast("run", x, lead_hours=6) for x in ("gfs_humidity.grib2", "humid.nc"))
    assert np.allclose(derived.specific_humidity, direct.specific_humidity, rtol=0.01)
    field = xr.load_dataset("native.nc")[T2M][0, 0]
    for form in field[::-1], field.sel(latitude=slice(30, 70), longitude=slice(0, 60)):
        assert forecast.at(form, 45, 15).item() == pytest.approx(288.34, abs=0.005)
    assert drawn(monkeypatch, "no_pole.nc")["forecast"].axes[0].get_ylim() == (-90, 90)
    with pytest.raises(UserError, match=r"blows up at 1\d\d h"):
        run(forecast, real / "format-1/paper", real / "format-1/store")

"""Labels decide what a file means. Its values may refuse it, and an unclear file gets a message."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import forecast
import train
from data import Store
from formats.places import parse_places
from support.errors import UserError
from tests.helpers import MSL, RAIN, T2M, TINY, Z, convert, everything, grib_message, run, weather, write_files
from tests.test_anyones_forecast import (
    HOUR,
    LEAD,
    analyses,  # noqa: F401
    assert_known,
    by_valid_time,
    running,
    scored,
    theirs,
    truth,
)
from workflow import conversion

pytestmark = pytest.mark.filterwarnings("ignore:Times can't be serialized", "ignore:Variable .* bounds")


@pytest.fixture
def score(analyses):  # noqa: F811
    return lambda made, *flags, name="made": scored(made, analyses, *flags, name=name)


# ---- Totals


def arriving(starts):
    """A truth whose rain grows at every point of a box in its first days, and a perfect forecast of that box."""
    clean, steps = truth()[[MSL, RAIN]], xr.DataArray(np.arange(1, 5), dims=LEAD)
    amount = xr.DataArray(np.r_[1:11, 14:0:-1] ** 3 * 1e-6, dims="time")
    clean[RAIN] = (amount * (2 + np.sin(np.deg2rad(clean.longitude))) + 0 * clean[MSL]).assign_attrs(units="m")
    clean = clean.transpose("time", "latitude", "longitude")
    made = clean.drop_vars("time").isel(time=xr.DataArray(starts, dims="init_time") + steps)
    made = made.assign_coords(
        {"init_time": clean.time.values[starts], LEAD: (6 * HOUR * steps).values.astype("m8[ns]")}
    )
    return convert(clean).path, made.sel(latitude=slice(0, 50), longitude=slice(20, 80))


@pytest.mark.parametrize("name", [RAIN, "tp06"])
def test_arriving_rain_that_is_named_as_six_hours_is_not_differenced(name):
    store, made = arriving([1])
    assert scored(made.rename({RAIN: name}), store).rmse.sel(channel="tp")[0].max() < 1e-7


def test_arriving_rain_in_grib_follows_its_step_ranges():
    store, made = arriving([1])
    start, rain = made.init_time.values[0], xr.load_dataset("store-files/0.nc")[RAIN]
    ranges = {i: f"{6 * i - 6}-{6 * i}" for i in range(1, 5)}
    messages = [grib_message(1000 * rain[1 + i], start, paramId=228228, stepRange=x) for i, x in ranges.items()]
    Path("run.grib2").write_bytes(b"".join(messages))
    assert scored("run.grib2", store).rmse.sel(channel="tp")[0].max() < 1e-6


def test_a_plain_total_is_running_only_if_it_never_falls_in_any_run(capsys):
    store, made = arriving([1, 12])
    assert scored(made.rename({RAIN: "tp"}), store).rmse.sel(channel="tp")[0].max() < 1e-7
    assert "is read as a total since the lead before" in capsys.readouterr().out
    assert scored(running(made, [RAIN]).rename({RAIN: "tp"}), store).rmse.sel(channel="tp")[0].max() < 1e-7
    assert "is read as a total since the start" in capsys.readouterr().out


@pytest.mark.parametrize("rows", [slice(None), slice(2, 7)])
@pytest.mark.parametrize("name", [RAIN, "tp"])
def test_a_running_total_that_its_labels_do_not_explain_is_refused(name, rows, score):
    made = running(theirs(), [RAIN]).isel(latitude=rows)
    made[RAIN][:, -1, 3, 4] = made[RAIN][:, -2, 3, 4] - 1e-3  # one point falls
    with pytest.raises(UserError, match=r"as a running total.*difference it"):
        score(made.rename({RAIN: name}))


def bounded(made, first, axis):
    """With CF's bounds on its lead or its valid time, from `first(lead)` hours."""
    leads = made[LEAD].values // HOUR
    pairs = xr.DataArray(np.stack([first(leads), leads], 1), dims=(LEAD, "two"))
    made = made.rename(time="init_time").assign_coords({LEAD: (LEAD, leads, dict(units="hours"))})
    if axis == "valid_time":
        made.coords["valid_time"] = (made.init_time + HOUR * made[LEAD]).variable.to_base_variable()
        made.valid_time.attrs.clear()
        pairs = made.init_time + HOUR * pairs
    made[axis].attrs["bounds"] = "edges"
    made["tp"].attrs["cell_methods"] = "time: sum"
    return made.assign(edges=pairs.variable)


@pytest.mark.parametrize("axis", [LEAD, "valid_time"])
def test_time_bounds_give_a_forecast_total_its_hours(axis, score, capsys):
    made = theirs()[[MSL, RAIN]].rename({RAIN: "tp"})
    assert_known(score(bounded(made, lambda lead: lead - 6, axis)), ["msl", "tp"])
    assert_known(score(bounded(running(made, ["tp"]), lambda lead: 0 * lead, axis)), ["msl", "tp"])
    assert_known(score(bounded(made, lambda lead: lead - 1, axis)), ["msl"])
    printed = capsys.readouterr().out
    assert "gives no totals over 6 hours" in printed and "does not say its hours" not in printed

    fine = made.isel({LEAD: np.arange(8) // 2}).assign_coords({LEAD: (3 * HOUR * np.arange(1, 9)).astype("m8[ns]")})
    fine["tp"][:, ::2] /= 3  # as GFS has it: 0 to 3 h, 0 to 6 h, 6 to 9 h
    assert_known(score(bounded(fine, lambda lead: (lead - 1) // 6 * 6, axis)), ["msl", "tp"])
    assert_known(score(bounded(made, lambda lead: lead - 1, axis).rename(tp=RAIN)), ["msl"])
    assert "differ from its name's hours" in capsys.readouterr().out


def test_time_bounds_give_an_unmarked_analysis_its_hours():
    clean = truth()[[MSL, RAIN]]
    files = clean.rename({RAIN: "tp"}).assign(
        edges=(("time", "two"), clean.time.values[:, None] + HOUR * np.array([-6, 0]))
    )
    files.time.attrs["bounds"], files.time.encoding["units"] = "edges", "hours since 2000-01-01"
    assert np.allclose(everything(convert(files))[:, 1], clean[RAIN], atol=1e-6)


def hourly(name, **attrs):
    values = weather(25, every=1)[MSL] / 100
    return xr.Dataset({name: values.drop_attrs().assign_attrs(attrs), T2M: weather(25, every=1)[T2M]})


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("es", dict(units="Pa")),
        ("e", dict(units="hPa")),
        ("sf", dict(units="m2 s-1")),
        ("cp", dict(units="J kg-1 K-1")),
        ("e", dict(units="m", cell_methods="time: point")),
        ("total_precipitation_24hr", dict(units="m", long_name="Total precipitation")),
        ("heat_content", dict(units="J m-2")),
    ],
)
def test_a_bare_name_makes_no_total(name, attrs):
    store = convert(files := hourly(name, **attrs))
    assert np.allclose(everything(store)[:, 1], files[name][::6], rtol=1e-5)
    run(train, TINY, "--steps 1 --train 2001-01-01:2001-01-02 --data store --out run")
    assert forecast.load("run").design.output_only == ()


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("es", dict(units="m of water equivalent")),
        ("ssrd", dict(units="J m**-2")),
        ("precip", dict(units="mm", cell_methods="time: sum")),
    ],
)
def test_a_labelled_total_is_summed_and_is_no_input(name, attrs):
    files = weather(49, every=1)[[T2M]].assign({name: (weather(49, every=1)[MSL] / 1e8).assign_attrs(attrs)})
    store = convert(files)
    assert np.allclose(everything(store)[:, 1], files[name].rolling(time=6).sum()[6::6], rtol=1e-4)
    run(train, TINY, "--steps 1 --train 2001-01-01:2001-01-03 --data store --out run")
    assert forecast.load("run").design.output_only == (name,)


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        (hourly("cp"), "cp", "has no units, so may be ERA5's total or a snapshot"),
        (hourly("tp", units="mm", cell_methods="time: point"), "tp", "a snapshot by its cell_methods"),
    ],
)
def test_a_total_that_may_be_a_snapshot_is_refused(files, name, cause):
    with pytest.raises(UserError, match=cause):
        convert(files, "--vars", name)


# ---- What `time` means


def weak(made, share):
    """A forecast of pressure whose error is this share of persistence's, as a bias."""
    clean = truth()[MSL]
    valid = clean.sel(time=made.time + made[LEAD]).assign_coords(time=made.time)
    error = np.sqrt(((valid - clean.sel(time=made.time)) ** 2).mean(("latitude", "longitude")))
    return (valid + share * error).assign_attrs(units="Pa").to_dataset(name=MSL)


def stacked(made):
    return made.stack(row=("time", LEAD)).reset_index("row")


MANY = range(2, 14)
VALID_TIMES = {
    "one lead": lambda: by_valid_time(theirs(MANY).isel({LEAD: [3]})),
    "little skill": lambda: by_valid_time(weak(theirs(MANY), 0.8)),
    "a poor first variable": lambda: by_valid_time(theirs(MANY).assign({Z: lambda x: 0 * x[Z] + x[Z].mean(LEAD)})),
    "stacked": lambda: stacked(by_valid_time(theirs(MANY))),
    "rain alone": lambda: by_valid_time(theirs(MANY)[[RAIN]]),
}


@pytest.mark.parametrize("kind", VALID_TIMES)
def test_unlabelled_valid_times_are_refused(kind, score):
    with pytest.raises(UserError, match="may be the valid time; rename it valid_time"):
        score(VALID_TIMES[kind]())


def test_starts_that_are_labelled_as_valid_times_are_refused_and_not_reinterpreted(score):
    made = theirs()
    with pytest.raises(UserError, match=r"may be the start.*init_time"):
        score(made.assign_coords(time=made.time.assign_attrs(standard_name="time")))


def test_stacked_starts_are_starts_and_the_reading_is_printed(score, capsys):
    assert_known(score(stacked(theirs())))
    assert "its `time` is read as the start" in capsys.readouterr().out
    assert score(weak(theirs(MANY), 1.5)).starts == len(MANY)  # worse than persistence, and still not refused


def test_three_times_that_disagree_are_refused(score):
    made = theirs().rename(time="init_time")
    with pytest.raises(UserError, match="not its start plus its lead"):
        score(made.assign_coords(valid_time=made.init_time + made[LEAD] + 6 * HOUR))


# ---- Members


def three_members():
    return xr.concat([theirs()[[MSL]] + 40 * k for k in (-1, 0, 1)], "number").assign_coords(number=[1, 2, 3])


@pytest.mark.parametrize("label", ["none", "a word", "cell_methods"])
def test_an_ensembles_mean_is_no_member(label, score):
    members = three_members()
    mean = members.mean("number", keep_attrs=True)
    if label != "none":
        mean = mean.assign_coords(number="ens_mean" if label == "a word" else 0)
        mean[MSL].attrs["cell_methods"] = "realization: mean" * (label == "cell_methods")
    with pytest.raises(UserError, match=r"made/1\.nc has a forecast with no member's number"):
        score([members, mean])
    assert_known(score(mean, name="alone"), ["msl"])


def test_an_ensembles_mean_in_grib_is_no_member(score):
    made = theirs()[MSL][0, 0]
    keys = [dict(productDefinitionTemplateNumber=1, perturbationNumber=i) for i in (1, 2)]
    keys += [dict(productDefinitionTemplateNumber=2, derivedForecast=0)]
    Path("made").mkdir()
    for name, own in zip(["a", "b", "mean"], keys, strict=True):
        Path(f"made/{name}.grib2").write_bytes(grib_message(made, made.time.values, paramId=151, **own, step=6))
    with pytest.raises(UserError, match=r"mean\.grib2 has a forecast with no member's number"):
        score("made")


def test_one_forecast_may_have_a_number_in_only_some_files(score):
    made = theirs()
    assert_known(score([made[[MSL]].assign_coords(number=0), made[[T2M]]]), ["msl", "t2m"])


@pytest.mark.parametrize("suffix", ["nc", "grib2"])
def test_two_jobs_members_are_joined(suffix, ensemble, store):
    flags = ensemble, store.path, "--start 2001-01-28T00 --lead-hours 6 --members 2"
    for seed in 0, 1:
        run(forecast, *flags, f"--seed {seed} --out jobs/{seed}.{suffix}")
    parts = [forecast.forecast(ensemble, store.path, "2001-01-28", 6, 2, seed) for seed in (0, 1)]
    whole = scored(xr.concat(parts, "number").assign_coords(number=range(4)), store.path)
    joined = scored("jobs", store.path)
    assert joined.members == 4 and np.allclose(joined.crps[0], whole.crps[0], rtol=2e-3)


def test_members_that_share_their_numbers_are_told_to_be_renumbered(score):
    with pytest.raises(UserError, match="give each member its own number"):
        score([three_members(), three_members() + 5])


@pytest.mark.parametrize(("place", "fill"), [(0, np.nan), (3, np.nan), (3, 9.96921e36)])  # netCDF's, if never written
def test_an_empty_member_is_left_out_and_named(place, fill, score, capsys):
    numbers = [1, 2, 3]
    numbers.insert(place, 9)
    scores = score(three_members().reindex(number=numbers, fill_value=fill))
    assert_known(scores, ["msl"])
    assert scores.members == 3 and "left out member 9, which has no values" in capsys.readouterr().out


# ---- Places, levels, names and addresses


@pytest.mark.parametrize("header", ["country_name,city", "region_name,Station name", "country_name,name"])
def test_the_column_of_places_is_the_one_that_says_so(header):
    Path("towns.csv").write_text(f"{header},lat,lon\nPeru,Lima,-12,-77\n")
    assert parse_places(["towns.csv"]) == dict(Lima=(-12, -77))


@pytest.mark.parametrize("header", ["city,station", "country_name,airport_name"])
def test_two_columns_that_may_name_the_places_are_refused(header):
    Path("towns.csv").write_text(f"{header},lat,lon\nLima,SPJC,-12,-77\n")
    with pytest.raises(UserError, match="call that one name"):
        parse_places(["towns.csv"])


def on_levels(name, values, **attrs):
    return weather()[[Z, MSL]].assign_coords(level=("level", values, attrs)).rename(level=name)


@pytest.mark.parametrize(
    "files",
    [
        on_levels("level", [500, 850], units="Hectopascal(hPa)"),
        on_levels("level", [50000, 85000], units="Pascal (Pa)"),
        on_levels("plev", [50000, 85000]),
    ],
)
def test_levels_by_their_labels(files):
    assert [channel.level for channel in convert(files).channels] == [500, 850, None]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (on_levels("level", [50000, 85000]), "hardly in hPa; set the levels' units"),
        (on_levels("plev", [500, 850]), "hardly in Pa; set the levels' units"),
        ((weather()[T2M] - 20).expand_dims(level=[134, 135, 136, 137]).to_dataset(name="t"), "not pressure levels"),
    ],
)
def test_levels_with_no_units_are_refused_and_not_reinterpreted(files, cause):
    with pytest.raises(UserError, match=cause):
        convert(files)


def test_a_standard_name_overrules_a_short_name():
    theta = (weather()[Z] / 1000 + 280).assign_attrs(units="K", standard_name="air_potential_temperature")
    assert {channel.name for channel in convert(theta.to_dataset(name="t")).channels} == {"t"}


@pytest.mark.parametrize("name", ["full.zarr-v3", "latest"])
def test_an_address_is_the_store_itself(name, serve):
    weather().to_zarr(f"server/{name}", zarr_format=2, consolidated=True)
    run(conversion, f"{serve('server').url}/{name} --out store")
    assert len(Store("store").times) == 8


# ---- Samples that were misread


def test_the_samples(real, monkeypatch):
    monkeypatch.setattr("sys.argv", ["make.py", "."])
    runpy.run_path(real / "misread/make.py")
    run(conversion, "truth.nc --out store")
    assert scored("box_rain.nc", "store").rmse.sel(channel="tp")[0].max() < 1e-7
    assert scored("stacked.nc", "store").rmse[0].max() < 0.05
    for name, cause in ("one_lead_valid.nc", "valid time; rename it"), ("with_mean", re.escape("with_mean/mean.nc")):
        with pytest.raises(UserError, match=cause):
            scored(name, "store")
    run(conversion, "vapour_pressure.nc --out vapour"), run(conversion, "arco_levels.nc --out arco")
    assert 1099 < everything(Store("vapour")).min() < everything(Store("vapour")).max() < 1701
    assert [channel[:2] for channel in Store("arco").channels][:2] == [("temperature", 500), ("temperature", 850)]
    write_files(xr.load_dataset("with_mean/members.nc"), Path("members"))
    assert scored("members", "store").members == 3

"""forecast.py as a service: several files from one run, cuts, lists of places, and what it exits with."""

import csv
import os
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import evaluate
import forecast
import train
from formats.places import parse_places
from model import Forecaster
from support.errors import UserError
from support.periods import dates
from tests.helpers import MSL, T2M, TINY, Z, convert, csv_scores, drawn, publish, run, spawn, weather

THREE = "--at Oslo=59.9,10.7 --out out/{start}.nc --out out/{start}.grib2 --out out/{start}.csv"
NAMES = [f"2001-01-30T18.{suffix}" for suffix in ("csv", "grib2", "nc")]


def counted_passes(monkeypatch, spoil=lambda count, frames: frames):
    passes, forward = [], Forecaster.forward

    def counted(net, *inputs):
        if not net.path:  # the narrow copy that checks a checkpoint's code
            return forward(net, *inputs)
        passes.append(1)
        return spoil(len(passes), forward(net, *inputs))

    monkeypatch.setattr(Forecaster, "forward", counted)
    return passes


def test_three_files_come_from_one_run_and_equal_each_alone(ensemble, store, monkeypatch):
    flags, passes = (ensemble, store.path, "--lead-hours 24 --members 3"), counted_passes(monkeypatch)
    run(forecast, *flags, THREE)
    assert len(passes) == 2 and sorted(os.listdir("out")) == NAMES
    for name in NAMES:
        run(forecast, *flags, "--out", name, "--at Oslo=59.9,10.7" * name.endswith("csv"))
    assert all(Path(name).read_bytes() == Path("out", name).read_bytes() for name in NAMES[:2])
    made = xr.load_dataset(f"out/{NAMES[2]}")
    xr.testing.assert_equal(made, forecast.forecast(ensemble, store.path, lead_hours=24, members=3))
    assert made[Z].encoding["zlib"] and made[Z].encoding["shuffle"]


def test_a_forecast_that_blows_up_names_its_lead_and_leaves_no_file(trained, store, monkeypatch):
    passes = counted_passes(monkeypatch, lambda count, frames: frames * (1.3 if count == 2 else 1))
    with pytest.raises(UserError, match=r"blows up at 24 h.*--lead-hours 18"):
        run(forecast, trained, store.path, THREE)
    assert not os.listdir("out") and len(passes) == 2
    passes.clear()
    with pytest.raises(UserError, match="blows up at 24 h"):
        forecast.forecast(trained, store.path)


@pytest.mark.parametrize(
    ("box", "longitudes"),
    [("-35 15 -90 -30", (270, 326.25)), ("30 90 -25 40", (-22.5, 33.75)), ("-50 0 160 -150", (168.75, 202.5))],
)
def test_a_cut_is_written_scored_and_drawn(box, longitudes, trained, store, monkeypatch):
    import cfgrib

    flags = trained, store.path, "--start 2001-01-28T00 --lead-hours 12 --at Pole=-90,0 --out"
    run(forecast, *flags, "whole.csv --out whole.nc")
    run(forecast, *flags, "cut.csv --out a.nc --out b.grib2 --vars msl z --levels 850 --region", box)
    cut, whole = xr.load_dataset("a.nc"), xr.load_dataset("whole.nc")
    assert tuple(cut.longitude[[0, -1]]) == longitudes and list(cut) == [Z, MSL] and cut.level.values.tolist() == [850]
    south, north = map(float, box.split()[:2])
    expected = whole[[Z, MSL]].sel(level=[850], latitude=slice(south, north), longitude=cut.longitude.values % 360)
    xr.testing.assert_equal(cut.assign_coords(longitude=cut.longitude % 360), expected)
    grib = cfgrib.open_dataset("b.grib2", indexpath="", filter_by_keys=dict(shortName="msl")).sortby("latitude")
    assert np.allclose(grib.longitude % 360, expected.longitude) and np.allclose(grib.msl, cut[MSL][0], atol=0.1)
    rows, kept = (
        [x.partition("[")[0] for x in Path(f"{name}.csv").read_text().splitlines()] for name in ("whole", "cut")
    )
    assert kept == [x for x in rows if T2M not in x and ",500," not in x]

    run(evaluate, "a.nc b.grib2 --out cut --data", store.path)
    run(evaluate, "whole.nc --out whole --region", box, "--data", store.path)
    scores, reference = csv_scores("cut"), csv_scores("whole")
    assert {key[3] for key in scores} <= {"box", "europe"} and {key[1] for key in scores} == {Z, MSL}
    for name in "a", "b", "persistence":
        key = Z, "850", "box", "12", "rmse"
        assert scores[name, *key] == pytest.approx(reference["whole" if name in "ab" else name, *key], rel=1e-3)
    for path in "a.nc", "b.grib2":
        axes = drawn(monkeypatch, path, "--vars msl --lead-hours 12")["forecast"].axes[0]
        assert np.array(axes.get_xlim()) % 360 == pytest.approx(np.array(longitudes) % 360)
        assert axes.collections[0].zmax == pytest.approx(cut[MSL][0, 1].max() / 100)
    assert "global" not in "".join(figure.get_suptitle() for figure in drawn(monkeypatch, "cut").values())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--vars rain", "no rain to write"), ("--levels 700", "have 500 850"), ("--region 1 2 1 2", "larger one")],
)
def test_a_cut_that_leaves_nothing_is_refused(flags, cause, trained, store):
    with pytest.raises(UserError, match=cause):
        run(forecast, trained, store.path, flags)


@pytest.mark.parametrize("source", ["store", "files", "named"])
def test_with_nothing_new_no_model_is_loaded(source, trained, store, capsys, monkeypatch):
    inputs = store.path.parent / ("store" if source == "store" else "files")
    flags = inputs, THREE, "--out latest.nc --lead-hours 6", "--start 2001-01-30T18" * (source == "named")
    run(forecast, trained, *flags)
    with monkeypatch.context() as patch:
        patch.delattr(forecast, "load")
        run(forecast, trained, *flags)
    assert capsys.readouterr().out.endswith("nothing new: the forecast from 2001-01-30T18 UTC is there already\n")
    Path("out", NAMES[1]).unlink()
    run(forecast, trained, *flags)
    assert sorted(os.listdir("out")) == NAMES
    weather().to_netcdf(Path("out", NAMES[2]))
    with pytest.raises(UserError, match="exists already"):
        run(forecast, trained, *flags)


def test_exit_codes_and_plain_lines(trained, serve):
    def morning(*more):
        prelude = "import support.errors; support.errors.PAUSES = (0,)"
        process = spawn(
            "forecast.py", trained, "ecmwf --lead-hours 6 --mirror", server.url, THREE, *more, prelude=prelude
        )
        lines = process.communicate()[0].splitlines()
        assert len(lines) <= 2 and not any("%|" in line for line in lines)
        return process.returncode, lines[0]

    now = int(time.time()) // 21600 * 6
    dataset, server = weather(9, dates(now - 54)), serve("server", key=lambda path: path.rpartition(".")[2])
    publish("server", dataset.isel(time=slice(4)))
    assert morning()[0] == 75  # stale
    publish("server", dataset)
    server.every = 1
    assert morning()[0] == 75  # down
    server.every = 0
    assert morning("--vars nothing")[0] == morning("--start 2001-01-01T00")[0] == 1
    assert morning(f"--start {dates(now + 6)}")[0] == 75  # yet to come
    assert morning()[0] == 0 and len(os.listdir("out")) == 3
    server.requests.clear()
    assert morning() == (0, f"nothing new: the forecast from {dates(now - 6)} UTC is there already")
    assert server.requests.keys() == {"index"}


TOWNS = {"São Paulo, SP": (-23.55, -46.633), "'s-Hertogenbosch": (51.7, 5.3), "NA": (0, 179)}


@pytest.mark.parametrize(
    "text",
    [
        'name,latitude,longitude\n"São Paulo, SP",-23.55,-46.633\n\'s-Hertogenbosch,51.7,5.3\nNA,0,179',
        "\ufeffMy towns;;\r\n\r\nLng;Lat (°N);Town;\r\n-46,633;\N{MINUS SIGN}23,55;São Paulo, SP;\r\n"
        "5,3;51,7;'s-Hertogenbosch\r\n;;;\r\n179;0; NA ;\r\n",
        "id\tStation name\tLAT\tLON\n1\tSão Paulo, SP\t23.55° S\t46.633W\n"
        "2\t's-Hertogenbosch\t51.7N\t5.3 e\n3\tNA\t0\t179",
    ],
)
def test_a_list_of_places_as_spreadsheets_save_it(text):
    Path("towns.csv").write_bytes(text.encode())
    assert parse_places(["towns.csv", "Lima=-12,-77"]) == TOWNS | dict(Lima=(-12, -77))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"Lima,-12,-77", "names its columns"),
        (b"name,lat,longitude (W)\nLima,-12,77", "names its columns"),
        (b"name,lat,lon\n", "lists no place"),
        (b"name,lat,lon\nLima,-12,05,-77,04", "line 2 has more cells"),
        (b"name,lat,lon\nLima,,-77", "line 2 needs"),
        (b"name,lat,lon\nQuito,-178,0", "line 2 needs"),
        (b"name,lat,lon\nLima,-12 S,-77", "line 2 needs"),
        (b"name,lat,lon\nLima,12 03 S,-77", "not a plain number"),
        (b"name,lat,lon\nA,1,2\nB,3,4\nTotal,4,6", "line 4 is a spreadsheet's Total"),
        (b"name,lat,lon\nA,1,2\nA,3,4", "line 3: A is listed twice"),
        ("name,lat,lon\nKöln,51,7".encode("cp1252"), "UTF-8"),
        ("name,lat,lon\nA,51,7".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_list_of_places_that_is_unclear(text, cause):
    Path("towns.csv").write_bytes(text)
    with pytest.raises(UserError, match=cause):
        parse_places(["towns.csv"])


def test_listed_names_reach_the_meteograms_unchanged(trained, store, monkeypatch):
    with open("towns.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("place", "lat", "lon"), ("=1+1", 1, 2), *((x, *TOWNS[x]) for x in TOWNS)])
    run(forecast, trained, store.path, "--lead-hours 6 --at towns.csv --out f.csv")
    assert "\n'=1+1," in Path("f.csv").read_text("utf-8")
    assert {figure.get_suptitle() for figure in drawn(monkeypatch, "f.csv").values()} == {"=1+1", *TOWNS}


def test_a_wrong_lead_is_refused_even_when_there_is_nothing_new(trained, store):
    run(forecast, trained, store.path, "--lead-hours 6 --out {start}.nc")
    with pytest.raises(UserError, match="multiple of 6"):
        run(forecast, trained, store.path, "--lead-hours 5 --out {start}.nc")


@pytest.mark.parametrize("suffix", ["nc", "grib2", "csv"])
def test_only_the_same_forecast_is_nothing_new(suffix, trained, base_run, store, capsys):
    def is_new(*flags, model=trained):
        run(forecast, model, store.path, f"--out {{start}}.{suffix}", "--at A=0,0" * (suffix == "csv"), *flags)
        return "nothing new" not in capsys.readouterr().out

    assert is_new("--lead-hours 6") and is_new("--lead-hours 12")
    assert not is_new("--lead-hours 12") and not is_new("--lead-hours 6")
    written = Path(f"2001-01-30T18.{suffix}").read_bytes()
    with pytest.raises(UserError, match="another model's forecast"):
        is_new("--lead-hours 12", model=base_run)
    assert Path(f"2001-01-30T18.{suffix}").read_bytes() == written
    assert is_new("--lead-hours 6 --vars msl") and is_new("--lead-hours 6")
    assert is_new("--lead-hours 6", "--at B=1,1" if suffix == "csv" else "--region 0 50 0 50")


def test_other_members_are_something_new(ensemble, store):
    for members in 2, 3:
        run(forecast, ensemble, store.path, f"--lead-hours 6 --members {members} --out {{start}}.nc")
        assert xr.load_dataset("2001-01-30T18.nc").sizes["number"] == members


def test_a_start_may_have_a_pattern_and_never_replaces_another(trained, store):
    flags = trained, store.path, "--lead-hours 6 --out {start:%Y/%m%d}.nc --start"
    for start in "2001-01-28T00", "2001-01-29T00":
        run(forecast, *flags, start)
    assert sorted(os.listdir("2001")) == ["0128.nc", "0129.nc"]
    with pytest.raises(UserError, match=r"is the forecast from 2001-01-29T00.*%H"):
        run(forecast, *flags, "2001-01-29T12")
    for name in "{date}.nc", "{start:YYYY}.nc", "{start.nc":
        with pytest.raises(UserError, match="has braces"):
            run(forecast, trained, store.path, "--out", name)


def test_a_channel_that_is_named_with_its_level_is_written():
    convert(weather(40).assign(u=lambda x: (x[Z] / 5000).assign_attrs(units="m s-1")))
    run(train, TINY, "--steps 1 --data store --out run")
    run(forecast, "run store --lead-hours 6 --vars u z850 --levels 500 --at A=0,0 --out f.csv")
    rows = csv.DictReader(Path("f.csv").read_text().splitlines())
    assert [(row["variable"], row["level"]) for row in rows] == [(Z, "850"), ("u_component_of_wind", "500")]

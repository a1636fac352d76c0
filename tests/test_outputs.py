"""Forecasts as other tools read them, and the ways to ask for one."""

import csv
import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import forecast
import model
import train
from support.errors import UserError
from support.grids import Grid
from support.testing import HERE, MSL, RAIN, SST, TINY, convert, drawn, run, spawn, weather


def test_the_name_picks_the_format_or_is_refused(trained, store):
    for name in "f.grb", "f.GRB2":
        run(forecast, trained, store.path, "--lead-hours 6 --out", name)
        assert Path(name).read_bytes()[:4] == b"GRIB"
    for name in "f.zarr", "f.tif", "f":
        with pytest.raises(UserError, match="does not name a format"):
            run(forecast, trained, store.path, "--lead-hours 6 --out", name)


def first_message(path, *keys):
    import cfgrib

    message = cfgrib.FileStream(path)[0]
    return [message[f"{key}:int"] for key in keys]


def test_grib_takes_as_many_members_as_it_can_number(ensemble, store):
    with pytest.raises(UserError, match="at most 255 members"):
        run(forecast, ensemble, store.path, "--lead-hours 6 --out f.grib2 --members 256")
    run(forecast, ensemble, store.path, "--lead-hours 6 --out f.grib2 --members 255")
    assert first_message("f.grib2", "numberOfForecastsInEnsemble") == [255]


def test_grib_is_of_no_centre_and_replaces_an_earlier_releases(trained, store):
    run(forecast, trained, store.path, "--lead-hours 6 --out f.grib2")
    assert first_message("f.grib2", "centre") == [65535]
    with open("f.grib2", "r+b") as file:
        file.seek(21), file.write((255).to_bytes(2))
    assert first_message("f.grib2", "centre") == [255]
    run(forecast, trained, store.path, "--lead-hours 6 --out f.grib2")


@pytest.mark.parametrize("tool", ["gdalinfo", "cdo"])
def test_other_tools_read_rain_as_an_amount(tool, wet):
    def output(*words):
        return subprocess.run([tool, *words, "f.grib2"], capture_output=True, text=True, check=True).stdout

    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    for name in "f.nc", "f.grib2":
        run(forecast, wet / "run", wet / "store", "--lead-hours 12 --out", name)
    if tool == "cdo":
        most = output("-s", "outputf,%g", "-fldmax", "-selparam,8.1.0").split()
        assert re.search(r"accum .* param8", output("sinfon"))
    else:
        bands = [band | band["metadata"][""] for band in json.loads(output("-json", "-mm"))["bands"]]
        rain = [band for band in bands if "precipitation" in band["GRIB_COMMENT"]]
        assert {band["GRIB_COMMENT"] for band in rain} == {"06 hr Total precipitation [kg/(m^2)]"}
        most = [band["computedMax"] for band in rain]
    expected = 1000 * xr.load_dataset("f.nc")[RAIN][0].max(["latitude", "longitude"])
    assert np.allclose(np.array(most, float), expected, atol=2e-3) and expected.min() > 1


@pytest.mark.parametrize("kind", ["last bit", "float32"])
def test_a_forecast_aligns_with_its_source_to_the_last_bit(kind):
    clean = weather(40, grid=Grid.regular(28, 15))[[MSL]]
    axes = {axis: clean[axis].values for axis in ("latitude", "longitude")}
    truth = clean.assign_coords(
        {axis: x.astype(np.float32) if kind == "float32" else np.nextafter(x, 0) for axis, x in axes.items()}
    )
    run(train, TINY, "--steps 1 --out run --data", convert(clean).path)
    north_first = truth.isel(latitude=slice(None, None, -1))
    for source in north_first, convert(north_first, "--grid 28x15", name="own").path, "own-files":
        run(forecast, "run", Path(source) if source is not north_first else "own-files", "--lead-hours 6 --out f.nc")
        for made in forecast.forecast("run", source, lead_hours=6), xr.load_dataset("f.nc"):
            assert (made[MSL].squeeze(drop=True) - truth[MSL][-1]).shape == (15, 28)


def test_many_places_equal_each_alone(wet):
    where = np.random.default_rng(0).uniform([-90, -180], [90, 360], (40, 2)).round(2).tolist()
    places = [f"p{i}={north},{east}" for i, (north, east) in enumerate(where)]
    run(forecast, wet / "run", wet / "store", "--lead-hours 12 --out f.csv --at", *places)
    whole = forecast.forecast(wet / "run", wet / "store", lead_hours=12)
    made = whole[SST][0, 1]
    xr.testing.assert_allclose(forecast.at(whole, *np.transpose(where)).isel(place=3), forecast.at(whole, *where[3]))
    with open("f.csv") as file:
        rows = {row["place"]: row for row in csv.DictReader(file) if row["variable"] == SST}
    expected = [forecast.at(made, *place).item() for place in where]
    written = [float(rows[f"p{i}"]["value"] or "nan") for i in range(40)]
    assert written == pytest.approx(expected, rel=1e-6, nan_ok=True) and 0 < np.isnan(expected).sum() < 40


def test_an_inland_place_stops_no_meteogram(wet, monkeypatch, capsys):
    run(forecast, wet / "run", wet / "store", "--lead-hours 12 --out f.csv --at Inland=17,303 Sea=0,120")
    figures = drawn(monkeypatch, "f.csv --vars msl sst")
    titles = {name: [axes.get_title() for axes in figure.axes] for name, figure in figures.items()}
    assert titles == {"meteogram-Inland": ["msl"], "meteogram-Sea": ["msl", "sst"]}
    assert set(drawn(monkeypatch, "f.csv --vars sst")) == {"meteogram-Sea"}
    assert "Inland has no sst" in capsys.readouterr().out


def test_a_missing_value_is_a_gap_in_a_meteogram(monkeypatch):
    rows = [f"A,2026-01-01T{lead:02},{lead},{MSL},,{value},Pa" for lead, value in [(6, 1e5), (12, ""), (18, 1e5)]]
    Path("f.csv").write_text("\n".join(["place,valid_time,lead_hours,variable,level,value,units", *rows]))
    (line,) = drawn(monkeypatch, "f.csv")["meteogram-A"].axes[0].lines
    assert line.get_ydata() == pytest.approx([1000, np.nan, 1000], nan_ok=True)


def test_python_picks_a_device_and_a_precision_and_leaves_a_model_as_it_was(trained, store):
    run(forecast, trained, store.path, "--lead-hours 6 --precision bfloat16 --out half.nc")
    net = model.load(trained)
    for checkpoint, precision in (trained, "bfloat16"), (net, torch.bfloat16):
        made = forecast.forecast(checkpoint, store.path, lead_hours=6, device="cpu", precision=precision)
        xr.testing.assert_equal(made, xr.load_dataset("half.nc"))
    torch.testing.assert_close(net.state_dict(), model.load(trained).state_dict(), rtol=0, atol=0)
    for wrong, cause in (dict(device="tpu"), "no device"), (dict(precision="int8"), "no precision"):
        with pytest.raises(UserError, match=cause):
            forecast.forecast(net, store.path, **wrong)


@pytest.mark.parametrize("script", ["data", "train", "distill", "evaluate", "forecast", "pretrained", "plot", "bench"])
def test_out_of_memory_names_only_the_commands_own_flags(script):
    prelude = "import argparse\ndef fail(self, *_): print(self.format_usage()); raise MemoryError\n"
    output = spawn(f"{script}.py", prelude=prelude + "argparse.ArgumentParser.parse_args = fail").communicate()[0]
    usage, advice = output.split("error: out of memory; ")
    assert set(re.findall(r"--[\w-]+", advice)) <= set(re.findall(r"--[\w-]+", usage))


def test_the_lower_bounds_have_what_the_code_uses():
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    needs = dict(x.split(">=") for x in project["dependencies"] + project["optional-dependencies"]["hub"] if ">=" in x)
    for name, least in dict(numpy=[2, 2], xarray=[2025, 7], safetensors=[0, 7]).items():  # older ones fail tests
        assert [int(part) for part in needs[name].split(".")] >= least

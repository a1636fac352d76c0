"""A forecast's files, as we and other tools read them."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import forecast
import train
from support.errors import UserError
from support.grids import Grid
from tests.helpers import (
    MSL,
    RAIN,
    SST,
    T2M,
    TINY,
    Z,
    as_grib,
    convert,
    run,
    spawn,
    weather,
)


def test_a_table_of_places_has_an_ensembles_quantiles(ensemble, store):
    flags = ensemble, store.path, "--lead-hours 12 --members 5 --out"
    run(forecast, *flags, "f.nc")
    for _ in "new", "replaced":
        run(forecast, *flags, "f.csv --at Lima=-11.25,-78.75", Path('=São "Tomé", PT=0,0'))
    with open("f.csv", encoding="utf-8") as file:
        rows = {(row["place"], row["variable"], row["level"], row["lead_hours"]): row for row in csv.DictReader(file)}
    row = rows["Lima", Z, "850", "12"]
    members = xr.load_dataset("f.nc")[Z].sel(level=850, latitude=-11.25, longitude=281.25)[0, 1].values
    assert (row["valid_time"], row["units"], len(rows)) == ("2001-01-31T06:00Z", "m2 s-2", 2 * 4 * 2)
    expected = [members.mean(), *np.quantile(members, [0.1, 0.5, 0.9])]
    assert [float(row[key]) for key in ("value", "q10", "q50", "q90")] == pytest.approx(expected, abs=0.01)
    assert ('\'=São "Tomé", PT', MSL, "", "6") in rows
    for words, cause in (
        ("f.csv", "go together"),
        ("f.csv --at Lima=-77,-12,1", "LAT,LON"),
        ("f.csv --at X=91,0", "LAT"),
    ):
        with pytest.raises(UserError, match=cause):
            run(forecast, *flags, words)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # cfgrib's own use of xarray
@pytest.mark.parametrize("folder", ["wet", "ensemble"])
def test_grib_holds_the_netcdfs_values(folder, wet, request):
    import cfgrib

    checkpoint = wet / "run" if folder == "wet" else request.getfixturevalue(folder)
    for name in "f.nc", "f.grib2", "f.grib2":
        run(forecast, checkpoint, wet / "store", "--lead-hours 12 --out", name)
    made = xr.load_dataset("f.nc").squeeze("time")
    assert made.model == checkpoint.name and made.valid_time[1] == np.datetime64("2001-01-31T06")
    read = {key: x for part in cfgrib.open_datasets("f.grib2", dict(indexpath="")) for key, x in part.items()}
    names = dict(z=Z, t2m=T2M, msl=MSL) | (dict(unknown=RAIN, sst=SST) if folder == "wet" else {})
    assert set(read) == set(names)
    for key, name in names.items():
        ours, theirs = made[name], read[key].transpose("step", ...).sortby("latitude") / (1000 if name == RAIN else 1)
        theirs = theirs.sortby("isobaricInhPa") if key == "z" else theirs
        assert np.array_equal(theirs.valid_time, made.valid_time) and np.allclose(theirs.longitude, made.longitude)
        assert np.allclose(theirs, ours, rtol=2e-7, atol=float(ours.max() - ours.min()) / 2**15, equal_nan=True)
    Path("analysis.grib2").write_bytes(as_grib(weather()))
    with pytest.raises(UserError, match="exists already"):
        run(forecast, checkpoint, wet / "store", "--out analysis.grib2")


@pytest.mark.skipif(not shutil.which("cdo"), reason="needs cdo")
def test_cdo_lists_all_of_a_grib_forecast(wet):
    run(forecast, wet / "run", wet / "store", "--lead-hours 12 --out f.grib2")
    listing = subprocess.run(["cdo", "sinfon", "f.grib2"], capture_output=True, text=True, check=True).stdout
    assert re.findall(r"P16 +: (\w+)", listing) == ["z", "2t", "msl", "sst", "param8"]
    assert "50000 to 85000" in listing and re.findall(r"2001-01-31 (\d\d)", listing) == ["00", "06"]


def test_a_failed_write_is_one_line_and_leaves_no_file(trained, store):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    output = spawn("forecast.py", trained, store.path, "--out f.nc", prelude=limit).communicate()[0]
    assert output == "error: could not write f.nc; is the disk full? An earlier one is untouched\n" and not os.listdir()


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

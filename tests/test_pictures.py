"""What plot.py draws."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import evaluate
import forecast
import plot
from support.errors import UserError
from support.grids import REGIONS
from tests.helpers import (
    MSL,
    RAIN,
    T2M,
    Z,
    csv_scores,
    curve,
    drawn,
    log,
    run,
    weather,
    write_files,
)
from workflow import drawing


def test_pictures_of_a_run_and_a_forecast(trained):
    from PIL import Image

    run(plot, trained, "--out pictures")
    run(forecast, trained, write_files(weather(), Path("files")), "--lead-hours 18 --out f.nc")
    run(plot, "f.nc --out pictures --region -40 40 300 60")
    assert {"training.png", "forecast.png", "forecast.gif"} <= set(os.listdir("pictures"))
    with Image.open("pictures/forecast.gif") as gif:
        assert gif.n_frames == 3
    with pytest.raises(UserError, match="not a forecast"):
        run(plot, "files/0.nc")


def test_plotted_scores_are_the_written_ones(trained, monkeypatch):
    run(evaluate, trained, "--lead-hours 12 --out scores")
    written, figures = csv_scores("scores"), drawn(monkeypatch, "scores --region europe")
    whole = drawn(monkeypatch, "scores")
    for lead in 6, 12:
        europe = written["otter", Z, "850", "europe", str(lead), "rmse"]
        assert curve(figures["rmse"], "z850", "otter")[lead] == pytest.approx(europe)
        for region, skill in ("europe", figures["skill"]), ("global", whole["skill"]):
            ours, baseline = (written[name, MSL, "", region, str(lead), "rmse"] for name in ("otter", "persistence"))
            assert curve(skill, "msl", "otter")[lead] == pytest.approx(100 - 100 * ours / baseline)


def test_maps_have_north_up_and_east_right():
    _, (axes,) = drawing.panels([""], "")
    field = xr.zeros_like(weather()[MSL][0])
    field.loc[dict(latitude=45, longitude=270)] = 1
    (peak,) = drawing.fill(axes, field, REGIONS["global"], dict(levels=[0.9, 1.1])).get_paths()
    drawing.frame_map(axes, REGIONS["global"], earth=True)
    assert peak.contains_point((-90, 45)) and (axes.get_xlim(), axes.get_ylim()) == ((-180, 180), (-90, 90))
    coast = np.concatenate(axes.collections[-1].get_segments())
    near = [np.hypot(*(coast - place).T).min() for place in [(18.5, -34.3), (-77.1, -12.1), (-30, 20), (20, 20)]]
    assert max(near[:2]) < 1.5 and min(near[2:]) > 4  # Cape Town and Lima; the Atlantic and the Sahara


def test_weather_maps_are_in_forecasters_units(wet, monkeypatch):
    run(forecast, wet / "run", wet / "store", "--start 2001-01-28T00 --lead-hours 6 --out f.nc")
    figure = drawn(monkeypatch, "f.nc --vars msl t2m tp")["forecast"]
    maps, bars = figure.axes[:3], figure.axes[3:]
    assert [axes.get_title() for axes in maps] == [f"{x}, +6 h: Sun 2001-01-28 06 UTC" for x in ("msl", "t2m", "tp")]
    assert [axes.get_ylabel() for axes in bars] == ["hPa", "°C", "mm in 6 h"]
    pressure, temperature, rain = (axes.collections[0] for axes in maps)
    assert 985 < pressure.zmin < pressure.zmax < 1035 and -20 < temperature.zmin < temperature.zmax < 35
    assert rain.zmax == pytest.approx(1000 * xr.load_dataset("f.nc")[RAIN].max().item(), rel=1e-4)
    assert (pressure.extend, rain.extend) == ("both", "max") and "1008" in [text.get_text() for text in maps[0].texts]


def test_an_ensembles_spread_as_pdf_and_its_meteograms(ensemble, store, monkeypatch):
    run(forecast, ensemble, store.path, "--lead-hours 12 --members 3 --out f.nc")
    run(plot, "f.nc --vars z500 --format pdf")
    assert Path("f/spread.pdf").read_bytes().startswith(b"%PDF")
    run(forecast, ensemble, store.path, "--lead-hours 12 --members 3 --out f.csv --at ../$a$=0,0 NA=45,90")
    figures = drawn(monkeypatch, "f.csv --vars t2m")
    expected = xr.load_dataset("f.nc")[T2M].sel(latitude=45, longitude=90).mean("number").squeeze() - 273.15
    assert set(figures) == {"meteogram-a", "meteogram-NA"}
    assert np.allclose(figures["meteogram-NA"].axes[0].lines[0].get_ydata(), expected, atol=1e-3)


def test_a_table_of_places_as_a_spreadsheet_saves_it(monkeypatch):
    rows = (
        "Place; Valid time;lead_hours;variable;level;value;units",
        f"Köln;2026-01-01 06:00;6;{T2M};;283,15;K",
        ";;;;;;",
    )
    Path("places.csv").write_text("\r\n".join(rows), "utf-8-sig")
    assert drawn(monkeypatch, "places.csv")["meteogram-Köln"].axes[0].lines[0].get_ydata() == pytest.approx([10])
    Path("places.csv").write_text("\n".join(rows).replace("283,15", "1,283"), "utf-8")
    with pytest.raises(UserError, match="decimals or thousands"):
        run(plot, "places.csv")


def test_runs_are_overlaid_and_their_settings_are_plain_json(trained, base_run, monkeypatch):
    figure = drawn(monkeypatch, trained, base_run)["training"]
    for folder in trained, base_run:
        last = log(folder)[-1]
        assert curve(figure, "loss", folder.name) == {int(last["step"]): float(last["val_loss"])}
    settings = json.loads((trained / "settings.json").read_text())
    assert [settings[key] for key in ("recipe", "lr", "steps", "depths")] == ["tuned", 3e-3, 40, [1, 4, 1, 4, 1]]


def test_a_box_has_its_own_curves_or_says_that_they_are_global(trained, monkeypatch):
    run(evaluate, trained, "--lead-hours 12 --region -30 10 -80 -40 --out scores")
    figures, written = drawn(monkeypatch, "scores"), csv_scores("scores")
    assert curve(figures["rmse"], "msl", "otter")[12] == pytest.approx(written["otter", MSL, "", "box", "12", "rmse"])
    scores = xr.load_dataset("scores/scores.nc").sel(model="otter", shown="msl", lead_hours=12, wavenumber=2)
    assert curve(figures["spectra"], "msl at 12 h", "otter")[2] == (scores.spectrum / scores.truth_spectrum).item()
    assert (
        "global, as this box was not scored" in drawn(monkeypatch, "scores --region 0 40 0 90")["rmse"].get_suptitle()
    )


def test_a_missing_extra_names_its_install_command(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=r'pip install "\.\[plot\]"'):
        run(plot, trained)


@pytest.mark.parametrize(
    ("box", "again", "edges"), [("330 40", "-30 40", (-30, 40)), ("170 -170", "170 190", (170, 190))]
)
def test_a_box_across_greenwich_or_the_date_line_is_drawn(box, again, edges, trained, monkeypatch):
    run(evaluate, trained, "--lead-hours 6 --out scores --region 20 70", box)
    for flags in "", f"--region 20 70 {again}":
        figures = drawn(monkeypatch, "scores --vars msl", flags)
        rmse = csv_scores("scores")["otter", MSL, "", "box", "6", "rmse"]
        assert curve(figures["rmse"], "msl", "otter")[6] == pytest.approx(rmse)
        assert np.allclose(figures["bias"].axes[0].get_xlim(), edges)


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

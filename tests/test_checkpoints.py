"""Checkpoints and stores: those of earlier releases, of later ones, and damaged ones."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import distill
import evaluate
import forecast
import model
import train
from support.errors import UserError
from tests.helpers import (
    CPU,
    GRID,
    Z,
    log,
    run,
)


def test_checkpoint_describes_itself(trained, store):
    saved = torch.load(trained / "model.pt", weights_only=True)
    assert (saved["format"], saved["design"]["dim"], saved["latitude"]) == (2, 16, GRID.lat.tolist())
    assert saved["channels"][0] == dict(name=Z, level=500, units="m2 s-2")
    assert saved["info"]["periods"]["test"] == "2001-01-28T00:2001-01-30T18"
    assert np.array_equal(saved["weights"]["static"], store.static)
    torch.save(saved | dict(format=3), "newer.pt")
    Path("cut.pt").write_bytes((trained / "model.pt").read_bytes()[:5000])
    torch.save(saved | dict(design=saved["design"] | dict(experts=8)), "new-design.pt")
    torch.save(saved | dict(design=saved["design"] | dict(arch="graph")), "new-backbone.pt")
    torch.save(saved | dict(info=saved["info"] | dict(mood=1)), "new-record.pt")
    torch.save(torch.zeros(3), "other.pt")
    for name, cause in (
        ("newer.pt", "format 3"),
        ("new-design.pt", "experts.*update nanoOtter"),
        ("new-backbone.pt", "graph.*update nanoOtter"),
        ("new-record.pt", "mood.*update nanoOtter"),
        ("cut.pt", "damaged"),
        ("other.pt", "damaged"),
        ("none", "no checkpoint"),
    ):
        with pytest.raises(UserError, match=cause):
            model.load(name)


@pytest.fixture
def released(version, real, monkeypatch):
    """A writable copy of the samples of a format, as the working folder."""
    shutil.copytree(real / f"format-{version}", "released", copy_function=shutil.copyfile)
    for folder, _, _ in os.walk("released"):
        os.chmod(folder, 0o755)
    monkeypatch.chdir("released")


def assert_forecasts_as_expected(folder, expected):
    members, expected = "--members 2" if folder == "ensemble" else "", xr.load_dataset(f"expected/{expected}.nc")
    start = expected.time.values[0].astype("datetime64[h]")
    run(forecast, folder, f"store --start {start} --lead-hours 12 --out made.nc", members, CPU)
    made = xr.load_dataset("made.nc")
    for name, values in expected.items():
        np.testing.assert_allclose(made[name], values, rtol=0, atol=1e-3 * values.std().item(), strict=True)


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in ("paper", "tuned", "fuxi", "ensemble", "student")]
    + [(2, name) for name in ("holes", "ensemble", "student")]
    + [("2-frames", name) for name in ("tuned", "ensemble", "student")],
)
def test_a_released_run_forecasts_as_it_did_and_has_children(name, released):
    assert_forecasts_as_expected(name, name)
    run(evaluate, name, "--lead-hours 6")
    for child, flags in ("child", ""), ("converted", "--frames 2"):
        run(train, "--init-from", name, flags, "--steps 1 --out", child)
        assert log(child)[-1]["skipped"] == "0"
    if name != "ensemble":
        run(distill, "--teacher", name, "--student-blocks 1 --out smaller")
        assert log("smaller")[-1]["skipped"] == "0"


@pytest.mark.parametrize("version", [2])
def test_a_released_import_forecasts_as_it_did(released, real):
    subprocess.run([sys.executable, real / "released/analysis.py", "analysis.nc"], check=True)
    run(forecast, "published analysis.nc --start 2020-07-01T00 --lead-hours 12 --at Lima=-12.05,-77.04 --out made.csv")
    made, expected = (csv.DictReader(Path(x).read_text().splitlines()) for x in ("made.csv", "expected/published.csv"))
    for ours, theirs in zip(made, expected, strict=True):
        assert float(ours["value"]) == pytest.approx(float(theirs["value"]), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(("version", "kind"), [(1, ""), (2, ""), ("2-frames", ""), ("2-frames", "-student")])
def test_a_released_run_resumes(kind, released):
    run(distill if kind else train, CPU, f"--resume --out stopped{kind}")
    assert [row["step"] for row in log(f"stopped{kind}")] == list("12345678")
    assert_forecasts_as_expected(f"stopped{kind}", f"finished{kind}")


def damage(path, position, change):
    contents = bytearray(Path(path).read_bytes())
    position = int(position * len(contents))
    new = change(contents[position])
    contents[position : position + len(new)] = new
    Path(path).write_bytes(contents)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("run/model.pt", lambda byte: [byte ^ 1]),
        ("store/frames.bin", lambda _: bytes(8192)),
        ("store/frames.bin", lambda byte: [byte ^ 1]),
        ("store/index.bin", lambda byte: [byte ^ 64] * 8),
    ],
)
def test_damage_to_a_model_or_a_store_is_an_error(file, change, trained, store):
    shutil.copytree(trained, "run"), shutil.copytree(store.path, "store")
    damage(file, 0.93, change)
    with pytest.raises(UserError, match="damaged"):
        run(evaluate, "run --data store --lead-hours 6")

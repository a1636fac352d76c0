"""The demo, and its toy planet."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import distill
import evaluate
import forecast
import model
import train
from data import Store
from support.errors import UserError
from tests.helpers import (
    run,
)
from workflow import toy


@pytest.mark.parametrize(("dim", "heads"), [(48, 3), (128, 8), (512, 16), (100, 5), (8, 1)])
def test_the_demos_heads_follow_its_width(dim, heads):
    assert train.pretraining_defaults(dict(dim=dim), demo=True)["heads"] == heads


def test_on_a_fresh_clone_the_two_commands_say_what_to_run_first(capsys):
    with pytest.raises(UserError, match=r"python data\.py weatherbench2"):
        run(train, "--dim 2304")
    with pytest.raises(UserError, match=r"train\.py or pretrained\.py"):
        run(distill, "--student-blocks 6")
    assert not capsys.readouterr().out and not Path("datasets").exists()


def test_the_demo_is_marked_synthetic_throughout(monkeypatch, capsys):
    monkeypatch.setattr(toy, "SPIN_UP", 4)
    monkeypatch.setattr(toy, "FRAMES", 100)
    run(train, "--steps 2")
    assert "demo" in capsys.readouterr().out.splitlines()[0]
    run(distill, "--student-blocks 6 --steps 1 --out runs/student")
    run(distill, "--student-blocks 2 --steps 1 --out runs/second")  # from the teacher again, not from the student
    assert "student" not in model.load("runs/second").record.settings["teacher"].rpartition("/")[2]
    capsys.readouterr()
    run(evaluate)
    assert "SYNTHETIC" in capsys.readouterr().out
    run(forecast, "runs/second datasets/toy --lead-hours 6 --out f.nc")
    assert Store("datasets/toy").synthetic and model.load("runs/second").record.synthetic
    assert xr.load_dataset("runs/second/scores/scores.nc").synthetic == xr.load_dataset("f.nc").synthetic == 1
    assert all("synthetic" in line for line in Path("runs/second/scores/scores.csv").read_text().splitlines()[1:])


def test_toy_planet_moves_a_rossby_wave_at_its_textbook_speed():
    planet, state = toy.Planet(0), np.zeros((2, 22, 22), complex)
    planet.background = planet.analyse(2 * toy.SPIN * planet.mu * np.ones((1, 1, 64)))[0]
    state[0, 3, 5] = 1
    rate = planet.tendency(state, 0.0)[0, 3, 5] - planet.tendency(0 * state, 0.0)[0, 3, 5]
    assert rate.imag == pytest.approx(2 * toy.SPIN * 3 / (5 * 6))


def test_toy_planet_with_seasons_has_a_warm_calm_summer_hemisphere():
    new_year = [np.mean(list(toy.Planet(0, seasons).frames(200))[-80:], (0, 3)) for seasons in (True, False)]
    _, wind, _, temperature = new_year[0] - new_year[1]  # by latitude, from the south
    assert temperature[:16].mean() > 5 > -5 > temperature[16:].mean() and wind[21:26].mean() > 0 > wind[6:11].mean()


def test_toy_planet_is_chaotic_and_no_shift_or_date_predicts_it():
    planet, twin = toy.Planet(0), toy.Planet(0)
    list(planet.frames(toy.SPIN_UP))
    twin.state = planet.state * np.array([1.001, 1])[:, None, None]
    frames, other = (np.stack(list(p.frames(280))) for p in (planet, twin))

    def error(a, b):
        return np.sqrt(((a - b) ** 2 * planet.grid.area()).mean((0, 2, 3)))

    climate = error(frames, frames.mean(0))
    assert (error(frames[:4], other[:4]) < 0.02 * climate).all()
    assert (error(frames[-20:], other[-20:]) > 0.3 * climate).all()  # on the same dates
    by_shift = [error(frames[4:], np.roll(frames[:-4], shift, -1)) for shift in range(-16, 17)]
    assert (np.min(by_shift, 0) > 0.7 * climate).all()

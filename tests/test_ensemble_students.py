"""Students that are ensembles: their stages, their data, and what they take from each kind of teacher."""

import re
import shutil
import weakref

import numpy as np
import pytest
import torch

import distill
import model
import train
from support.errors import UserError
from support.periods import Period
from tests.helpers import CPU, log, run, same_weights, weights
from tests.test_generated_frames import made_for

STUDENT = f"{CPU} --student-blocks 2 --steps 20"


def steps_of(monkeypatch, store, *flags):
    """A letter for each step: d with one member and no noise, and e with two and noise; a capital if it is all real."""
    letters, loss = [], train.rollout_loss

    def watched(net, objective, frames, times, members=1):
        if net.training:
            assert (members, objective.by_channel) == ((2, train.spectral_crps) if net.noisy else (1, train.rmse))
            real = frames.equal(store.read(np.searchsorted(store.times[:-1], times.numpy())))
            letters.append("deDE"[net.noisy + 2 * real])
        return loss(net, objective, frames, times, members)

    with monkeypatch.context() as patch:
        patch.setattr(train, "rollout_loss", watched)
        run(distill, STUDENT, "--out student", *flags)
    return "".join(letters), "".join(row["horizon"] for row in log("student"))


def test_on_a_long_store_the_student_learns_the_mean_and_then_the_spread(ensemble, store, monkeypatch, capsys):
    assert steps_of(monkeypatch, store, "--teacher", ensemble) == ("D" * 15 + "E" * 5, "3" * 16 + "6" * 4)
    output, student = capsys.readouterr().out, model.load("student")
    assert "the last 5 steps have 2 members" in output and re.search(r"(?s)global CRPS.*global SPREAD_SKILL", output)
    assert student.design.noise == 32 and len(student.blocks) == 2
    run(train, CPU, "--init-from student --steps 1 --out child")
    assert [model.load("child").record.settings[flag] for flag in ("loss", "ensemble_steps")] == ["crps", 0]


def test_a_deterministic_teachers_trajectories_never_teach_the_spread(base_run, store, monkeypatch):
    stages = steps_of(monkeypatch, store, "--ensemble 2 --made-frames 24 --teacher", base_run)
    assert stages == ("d" * 15 + "E" * 5, "3" * 12 + "6" * 8)


def test_an_ensembles_trajectories_do_and_the_real_frames_calibrate_it(ensemble, store, monkeypatch):
    stages = steps_of(monkeypatch, store, "--made-frames 24 --teacher", ensemble)
    assert stages == ("d" * 10 + "e" * 5 + "E" * 5, "3" * 12 + "6" * 8)


@pytest.mark.parametrize(("frames", "share"), [(10, 0.015), (14, 0.075), (40, 0.15)])
def test_fewer_real_frames_calibrate_at_a_lower_rate(frames, share, ensemble, store):
    """Five steps of four samples go 20 times over the one sample in 10 frames, and 4 times over the five in 14."""
    period = Period.spanning(store.times[:frames])
    flags = f"--made-frames 12 --lr 0.001 --batch-size 4 --accum 1 --train {period} --out student"
    run(distill, STUDENT, flags, "--teacher", ensemble)
    assert [float(row["lr"]) for row in log("student")[15:]] == pytest.approx(share * np.arange(5, 0, -1) / 5000)


def test_spells_too_short_for_the_calibration_are_refused_before_any_frame_is_generated(ensemble, store, monkeypatch):
    monkeypatch.setattr(distill, "prepare_store", lambda *_: pytest.fail("it began to generate"))
    nine_frames = Period.spanning(store.times[:9])
    with pytest.raises(UserError, match="has no 10 consecutive frames"):
        run(distill, STUDENT, f"--made-frames 24 --train {nine_frames} --teacher", ensemble)


@pytest.mark.parametrize("first_spread", [0.5, 2.0])
def test_resizing_finds_the_spread_that_is_best_for_the_crps(first_spread):
    """For a standard normal truth, that is 1."""
    weights = [torch.full((8, 1), first_spread / 4, requires_grad=True) for _ in range(2)]
    for step in range(100):
        members = torch.randn(64, 2, 16) @ torch.cat(weights)
        train.fair_crps(members - torch.randn(64, 1, 8)).mean().backward()
        with torch.no_grad():
            train.resize_noise(weights, train.noise_rate(train.Settings(ensemble_steps=100), step, 100))
        for weight in weights:
            weight.grad = None
    assert torch.cat(weights).norm().item() == pytest.approx(1, abs=0.07)


def test_trajectories_from_one_start_are_different_members(ensemble, store, monkeypatch):
    monkeypatch.setattr(distill, "varied_start", lambda *_: (store.read(np.arange(4)), int(store.times[3])))
    made = made_for(monkeypatch, "--made-frames 24 --teacher", ensemble)
    first, second = made.read(made.trajectories)
    assert first[:4].equal(second[:4]) and not first[4].equal(second[4])


def test_the_teachers_noise_waits_unchanged_for_the_last_stage_and_a_run_resumes_inside_that(ensemble, monkeypatch):
    save = train.Trainer.save

    def keep(self):
        save(self)
        shutil.copytree("whole", f"step-{self.model.record.step}", dirs_exist_ok=True)

    with monkeypatch.context() as patch:
        patch.setattr(train.Trainer, "save", keep)
        run(distill, STUDENT, "--anchors 1 2 --save-every 3 --out whole --teacher", ensemble)
    name = "backbone.blocks.1.layers.0.norm1.modulation.weight"
    assert weights("step-15")[name].equal(weights(ensemble)[name])
    assert not weights("step-18")[name].equal(weights(ensemble)[name])
    for step in 15, 18:
        run(distill, CPU, f"--resume --out step-{step}")
        assert same_weights("whole", f"step-{step}")


@pytest.mark.parametrize("flags", ["--recipe paper", "--recipe scratch", "--optimizer adamw --low-memory"])
def test_any_recipe_gives_an_ensemble(flags, trained_fuxi):
    run(distill, CPU, "--student-blocks 2 --steps 3 --ensemble 3 --out student --teacher", trained_fuxi, flags)
    assert model.load("student").design.noise and log("student")[-1]["skipped"] == "0"


def test_dropout_is_refused(ensemble):
    with pytest.raises(UserError, match="must come from its noise"):
        run(distill, STUDENT, "--dropout 0.1 --teacher", ensemble)


def test_a_wide_ensemble_trains_on_single_samples_unless_told_otherwise():
    typed = [{}, dict(dim=64), dict(batch_size=2)]
    every = [train.Settings.resolve(dict(ensemble=2, loss="crps"), flags) for flags in typed]
    assert [(settings.batch_size, settings.accum) for settings in every] == [(1, 16), (4, 4), (2, 4)]


@torch.no_grad()
def test_a_waiting_member_keeps_no_earlier_pass_in_memory(ensemble, store):
    net, outputs = model.load(ensemble), []
    net.register_forward_hook(lambda _, inputs, output: outputs.append(weakref.ref(output.untyped_storage())))
    for _ in model.forecast_members(net, store.read(np.arange(4)[None]), store.times[3:4], 7, 2, 0):
        assert outputs and all(output() is None for output in outputs)


def test_members_are_the_same_in_the_smaller_batches_of_a_large_model(ensemble, store, monkeypatch):
    net, sizes = model.load(ensemble), []
    net.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    args = net, store.read(np.arange(4)[None]), store.times[3:4], 1, 5, 0
    (together,) = model.forecast_members(*args)
    monkeypatch.setattr(model, "BYTES_AT_ONCE", 2 * model.pass_bytes(net))
    (apart,) = model.forecast_members(*args)
    assert sizes == [5, 2, 2, 1] and torch.allclose(together, apart, rtol=1e-6)

"""What --recipe tuned chooses from the width and the length, and what its runs hand on."""

import pytest
import torch

import distill
import model
import train
from tests.helpers import CPU, log, run


def started(store, **typed):
    return train.start_pretraining(dict(data=store.path, out="run", recipe="tuned", depths=[0, 0, 1]) | typed)


@pytest.mark.parametrize(
    ("dim", "heads", "samples"), [(8, 1, 4), (32, 2, 4), (100, 5, 4), (512, 16, 4), (1536, 16, 16), (2304, 16, 16)]
)
def test_heads_and_batch_follow_from_the_width(dim, heads, samples):
    typed = dict(recipe="tuned", dim=dim)
    settings = train.Settings.resolve(train.pretraining_defaults(typed), typed)
    assert (settings.heads, settings.samples_per_step) == (heads, samples)


def test_the_papers_recipe_is_untouched(store):
    assert train.pretraining_defaults(dict(dim=64)) == {}
    net, _, settings = started(store, recipe="paper", dim=64, steps=10)
    assert (settings.lr, settings.momentum, settings.loss_units, settings.heads) == (2e-4, 0.95, "std", 16)
    assert not any(part in name for name in net.state_dict() for part in ("mix", "bypass"))


def test_the_rate_falls_with_width_and_length_and_rises_with_the_batch(store):
    def rate(**typed):
        return started(store, **dict(dim=32, steps=1000) | typed)[2].lr

    assert max(rate(dim=128), rate(steps=4000)) < rate() < rate(accum=4)
    net, _, settings = train.start_pretraining(dict(data=store.path, out="run", recipe="tuned", dim=32, epochs=200))
    assert net.record.steps > 4000 and settings.lr == rate(steps=net.record.steps)
    assert (rate(lr=0.5), started(store, dim=32, momentum=0.1)[2].momentum) == (0.5, 0.1)


def test_a_width_and_a_length_are_enough_and_later_runs_get_what_was_chosen(store):
    run(train, CPU, "--recipe tuned --dim 32 --steps 20 --out parent --data", store.path)
    chosen, last = model.load("parent").record.settings, log("parent")[-1]
    assert max(float(row["lr"]) for row in log("parent")) == chosen["lr"] > 5e-3
    assert float(last["val_loss"]) < 0.5 * float(last["val_persistence"])
    run(train, "--init-from parent --steps 1 --out child")
    run(distill, "--teacher parent --student-blocks 2 --steps 1 --out student")
    for name, share in dict(child=0.1, student=0.6).items():
        settings = model.load(name).record.settings
        assert settings["lr"] == pytest.approx(share * chosen["lr"])
        assert (settings["momentum"], settings["loss_units"]) == (chosen["momentum"], "change")


@pytest.mark.parametrize("demo", [False, True])
def test_rollouts_take_a_hundredth_of_the_rate(store, demo):
    parent, _, settings = started(store, dim=32, steps=500)
    parent.record.synthetic = demo
    assert train.fine_tuning_defaults(parent, store, dict(rollout=(4, 12)))["lr"] == settings.lr / 100


@pytest.fixture
def fork(monkeypatch):
    """A backbone with a plain head, a matrix that is named as one of Otter's convolutions is, and its own demo."""

    class Fork(model.FuXi):
        ignores = ()
        demo = dict(heads=1, accum=2, lr=0.03, frames=1)  # noqa: RUF012

        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.mix = torch.nn.Linear(4, 4)

    monkeypatch.setitem(model.BACKBONES, "fork", Fork)
    return Fork


def test_a_backbones_demo_wins_over_the_recipe(fork):
    assert fork.demo.items() <= train.pretraining_defaults(dict(arch="fork"), demo=True).items()


def test_muon_takes_a_layer_for_what_it_is_and_not_for_its_name(fork, store):
    net, _, settings = started(store, arch="fork", dim=16, depths=[1], steps=1)
    muon, _ = train.make_optimisers(net, settings, torch.float32)
    taken = {weight for group in muon.param_groups for weight in group["params"]}
    assert net.backbone.mix.weight in taken and net.backbone.head.weight not in taken


def test_the_regression_start_fits_a_backbone_that_has_no_overlapping_head(fork, store):
    run(train, CPU, "--arch fork --recipe tuned --dim 16 --depths 2 --steps 2 --out parent --data", store.path)
    run(distill, "--teacher parent --student-blocks 1 --start regression --steps 1 --out student")
    student = model.load("student")
    assert student.design.overlap and student.backbone.head.kernel_size == student.backbone.embed.kernel_size

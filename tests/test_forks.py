"""What a fork adds to a model, a flag or an optimiser works at any size and precision, and old runs stay right."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import torch
from torch import nn

import distill
import evaluate
import model
import train
from muon import Muon
from support import cli, runs
from support.errors import UserError
from tests.helpers import CPU, HERE, TINY, forked, run, small, weights

NET = "--arch mine --dim 8 --steps 4 --batch-size 2 --accum 2 --lr 1e-2"


class Mine(model.Backbone):
    """With what our own backbones lack: a BatchNorm, a buffer that is replaced, one that is not saved, and a scalar."""

    history = 1

    def __init__(self, design, grid, inputs, outputs):
        super().__init__(design)
        self.embed, self.norm = nn.Conv2d(inputs, design.dim, 1), nn.BatchNorm2d(design.dim)
        self.head, self.gain = nn.ConvTranspose2d(design.dim, outputs, 1), nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("ramp", torch.linspace(0, 1, grid.shape[1]), persistent=False)

    def forward(self, maps, noise=None):
        if self.training:
            self.calls = self.calls + 1
        return self.gain * self.head(self.norm(self.embed(maps)) + self.ramp)


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setitem(model.BACKBONES, "mine", Mine)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_buffers_are_trained_in_half_precision(precision, mine, store):
    for name in "float32", precision:
        run(train, NET, f"--precision {name} --out {name} --data", store.path)
    full, half = weights("float32"), weights(precision)
    assert half["backbone.norm.num_batches_tracked"] == half["backbone.calls"] == 8
    torch.testing.assert_close(half["backbone.norm.running_var"], full["backbone.norm.running_var"], atol=0, rtol=0.02)
    assert (full["backbone.norm.running_var"] - 1).abs().max() > 0.1


def test_a_buffer_that_is_not_saved_is_there_after_loading(mine, store):
    run(train, NET, "--out run --data", store.path)
    assert torch.equal(model.load("run").backbone.ramp, torch.linspace(0, 1, 32))
    run(evaluate, "run --lead-hours 6")
    run(train, "--resume --out run")


def test_loading_draws_no_weights(base_run):
    before = torch.get_rng_state()
    model.load(base_run)
    assert torch.equal(torch.get_rng_state(), before)


# ---- Flags

flag = cli.flag_group("mine")


@dataclass(frozen=True, kw_only=True)
class Flags(train.Settings):
    alpha: float = flag(0.5, "50% of something")
    beta: float | None = flag(None, "")
    count: int = flag(3, "")
    word: str = flag("a", "")
    pair: tuple[float, float] = flag((0.9, 0.95), "")
    many: tuple[int, ...] = flag((), "")
    switch: bool = flag(True, "")


def test_a_flags_type_is_its_annotation(capsys):
    words = "--alpha 2 --beta 0 --count 4 --word 5 --pair 1 2 --many 1 2 3 --no-switch"
    typed = cli.parse_flags(Flags, "", words.split())
    expected = dict(alpha=2.0, beta=0.0, count=4, word="5", pair=[1.0, 2.0], many=[1, 2, 3], switch=False)
    assert repr(typed) == repr(expected)
    with pytest.raises(UserError, match="invalid int"):
        cli.parse_flags(Flags, "", ["--count", "1.5"])
    with pytest.raises(SystemExit):
        cli.parse_flags(Flags, "", ["--help"])
    assert "50% of something (default: 0.5)" in capsys.readouterr().out


def test_a_flag_that_a_checkpoint_could_not_hold_is_refused_at_once():
    @dataclass(frozen=True, kw_only=True)
    class WithPath(train.Settings):
        file: Path = flag(Path(), "")

    with pytest.raises(TypeError, match="Path"):
        cli.parse_flags(WithPath, "", [])


def test_a_flags_declared_default_is_its_real_one(store, base_run):
    assert train.Settings.resolve(train.pretraining_defaults({}), {}) == train.Settings()
    student = distill.student_settings(model.load(base_run), store, dict(teacher="", student_blocks=2))
    declared = {x.name: x.default for x in fields(distill.Settings) if x.metadata.get("group") == "distillation"}
    declared = {name: default for name, default in declared.items() if default is not cli.AUTO}
    assert len(declared) == 6 and declared.items() <= vars(student).items()


def test_the_banner_has_the_loss_the_optimiser_and_the_rate(base_run, capsys):
    run(distill, "--student-blocks 1 --steps 1 --teacher", base_run)
    assert "training: rmse loss, muon optimiser, learning rate 0.0018\n" in capsys.readouterr().out


# ---- Optimisers


def test_at_any_size_an_optimiser_steps_once_and_its_groups_keep_their_rates(monkeypatch):
    steps = []

    class Watched(torch.optim.SGD):
        def step(self):
            gradients = [weight.grad for group in self.param_groups for weight in group["params"]]
            steps.append(([group["lr"] for group in self.param_groups], {x is not None and x.dtype for x in gradients}))

    def optimisers(net, settings, _):
        first, *rest = net.parameters()
        return [Watched([dict(params=[first], lr=5 * settings.lr), dict(params=rest)], settings.lr)]

    monkeypatch.setattr(train, "make_optimisers", optimisers)
    monkeypatch.setattr(train.hardware, "pick_device", lambda _: torch.device("meta"))
    with torch.device("meta"):
        net = small(dim=2304, heads=16)
    trainer = train.Trainer(net, train.Settings(accum=1, precision="bfloat16"))
    for weight in trainer.working.parameters():
        weight.grad = torch.empty_like(weight)
    trainer.update(1e-4, 1.0)
    assert net.size() > 5e8 and steps == [(pytest.approx([5e-4, 1e-4]), {torch.float32})]


def test_muon_takes_a_closure_and_its_copies_step_as_it_does():
    start, x = torch.randn(8, 24), torch.randn(24, 5)
    first = Muon([start.clone().requires_grad_()], 0.1, dtype=torch.float32)
    results = []
    for optimiser in [first, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]:
        (weight,) = optimiser.param_groups[0]["params"]

        def closure(weight=weight):
            (loss := (weight @ x).square().sum()).backward()
            return loss

        with torch.no_grad():
            assert optimiser.step(closure) == (start @ x).square().sum()
        results.append(weight)
    assert not torch.equal(results[0], start) and all(torch.equal(weight, results[0]) for weight in results)


# ---- Checkpoints of other code


def test_a_forks_field_at_its_default_opens_and_resumes_upstream(store, base_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "model", forked("model", {"    noise: int = 0 ": "    experts: int = 1\n"}))
        fork = forked("train", {"    noise: int = Design": '    experts: int = network(Design.experts, "")\n'})
    run(fork, TINY, CPU, "--steps 3 --out plain --data", store.path)
    run(fork, TINY, CPU, "--steps 1 --experts 8 --out mixed --data", store.path)
    assert torch.load("plain/model.pt")["design"]["experts"] == 1
    assert model.load("plain").design == model.load(base_run).design
    run(train, "--resume --out plain")
    with pytest.raises(UserError, match=r"has experts, from a newer release or a fork"):
        model.load("mixed")


EDITS = {  # of model.py
    "the activation": ("F.silu(gate)", "F.gelu(gate)"),
    "the base of RoPE": ("10000.0", "1000.0"),
    "the shift of the windows": ("shifted * (cols // 2)", "shifted * (cols // 3)"),
    "the time": ("time + STEP)", "time)"),
    "the normalisation": ("- self.mean) / self.std", "- self.mean) / (2 * self.std)"),
    "the width of a layer": ("128 * math.ceil", "64 * math.ceil"),
}


@pytest.fixture(scope="module")
def wide(store):
    """A run that is wider than the copy which checks its code."""
    run(train, TINY, CPU, "--dim 96 --depths 1 0 1 --steps 1 --data", store.path, "--out", store.path.parent / "wide")
    return store.path.parent / "wide"


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("folder", ["trained", "wide"])
def test_a_checkpoint_is_refused_by_code_that_computes_something_else(edit, folder, request):
    folder, source = request.getfixturevalue(folder), (HERE / "model.py").read_text()
    assert source.count(EDITS[edit][0]) == 1
    exec(source.replace(*EDITS[edit]), scope := dict(__name__="model"))
    with pytest.raises(UserError, match=f"run the code that trained it, in {folder}/code/"):
        scope["load"](folder)


def test_an_equal_rewrite_another_precision_or_edited_weights_are_no_change(wide, ensemble, trained_fuxi, monkeypatch):
    saved = torch.load(wide / "model.pt")
    torch.save(saved | dict(weights={name: 0.9 * x for name, x in saved["weights"].items()}), "averaged.pt")
    monkeypatch.setattr(model, "attend", lambda q, k, v, _: (q @ k.mT / q.size(-1) ** 0.5).softmax(-1) @ v)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            nets = [model.load(path) for path in (wide, ensemble, trained_fuxi, "averaged.pt")]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert all(model.read_checkpoint(net.path)["probe"] for net in nets)


def test_after_a_change_only_fine_tuning_takes_an_old_run_and_its_own_code_still_scores_it(
    base_run, monkeypatch, capsys
):
    shutil.copytree(base_run, "old")
    run(evaluate, CPU, "old --lead-hours 6 --out before")
    monkeypatch.setattr(model, "attend", lambda q, k, v, mask: v)
    for script, flags in (train, "--resume --out old"), (distill, "--student-blocks 1 --teacher old"):
        with pytest.raises(UserError, match="code has changed"):
            run(script, flags)
    run(train, "--init-from old --steps 1 --out new")
    assert "code has changed" in capsys.readouterr().out and model.load("new").record.finished
    env = os.environ | dict(OMP_NUM_THREADS="1")
    subprocess.run(
        [sys.executable, "old/code/evaluate.py", "old", "--lead-hours", "6", *CPU.split()], check=True, env=env
    )
    assert Path("old/scores/scores.csv").read_bytes() == Path("before/scores.csv").read_bytes()


def test_a_model_that_cannot_run_on_a_cpu_is_saved_all_the_same(base_run, monkeypatch, capsys):
    net = model.load(base_run)
    monkeypatch.setattr(model, "attend", lambda *_: torch.zeros(1).view(2))
    model.save(net, Path("model.pt"))
    assert "cannot be detected" in capsys.readouterr().out and model.load("model.pt").design == net.design
    with pytest.raises(UserError, match="code has changed"):
        model.load(base_run)


def test_a_run_keeps_each_version_of_its_code_and_never_replaces_a_folder(store, monkeypatch):
    Path("run/code").mkdir(parents=True), Path("run/code/mine.txt").touch()
    for _ in range(2):
        run(train, TINY, "--steps 1 --resume --out run --data", store.path)
    edited = runs.source_code() | {Path("train.py"): b"edited"}
    monkeypatch.setattr(runs, "source_code", lambda: edited)
    run(train, "--resume --out run")
    assert sorted(path.name for path in Path("run").glob("code*")) == ["code", "code-2", "code-3"]
    assert os.listdir("run/code") == ["mine.txt"] and Path("run/code-3/train.py").read_text() == "edited"
    assert Path("run/code-2/train.py").read_bytes() == (HERE / "train.py").read_bytes()

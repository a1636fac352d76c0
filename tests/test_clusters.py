"""A job on a cluster: signals, a wrong flag, read-only folders, no locks, small cards and a failing compiler."""

import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import distill
import evaluate
import forecast
import model
import plot
import train
from support import hardware, processes
from support.errors import UserError
from support.grids import Grid
from support.variables import Channel
from tests.helpers import CPU, TINY, at_step, csv_scores, log, run, small, spawn, step_once


@pytest.mark.parametrize("flags", ["", "--train 2001-01"])  # with and without a validation period
def test_a_run_that_diverges_but_stays_finite_fails(flags, store, capsys):
    with pytest.raises(UserError, match=r"diverged.*lower --lr"):
        run(train, TINY, CPU, flags, "--optimizer adamw --lr 3 --final-lr 1 --steps 12 --out run --data", store.path)
    assert "saved" not in capsys.readouterr().out and not model.load("run/resume.pt").record.finished


def stopped(monkeypatch, script, *flags, signum=signal.SIGTERM):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        at_step(patch, [2], lambda loss: signal.raise_signal(signum) or loss)
        run(script, *flags)


def test_the_advice_after_out_of_memory_can_be_followed(store, monkeypatch):
    flags = TINY, CPU, "--batch-size 4 --dropout 0 --drop-path 0 --steps 6 --data", store.path
    run(train, *flags, "--out whole")
    stopped(monkeypatch, train, *flags, "--out run")
    run(train, CPU, "--resume --out run --batch-size 1 --accum 4")
    with pytest.raises(UserError, match="4 samples a step"):
        run(train, CPU, "--resume --out run --batch-size 2")
    losses = [[float(row["loss"]) for row in log(name)] for name in ("run", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("mistake", ["--loss-weights mls=1", "--region 1 2 1 2", "--val 2001-01-28T00"])
def test_a_mistake_is_found_before_any_frame_is_generated(mistake, trained, capsys):
    flags = CPU, "--student-blocks 2 --steps 2 --made-frames 24 --out student --teacher", trained
    with pytest.raises(UserError):
        run(distill, *flags, mistake)
    assert "generates" not in capsys.readouterr().out
    run(distill, *flags)
    assert model.load("student").record.finished


def test_generated_frames_outlive_a_failure_and_serve_the_mended_command(trained, monkeypatch, capsys):
    flags = CPU, "--student-blocks 2 --steps 2 --made-frames 24 --out student --teacher", trained
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, [0], lambda _: 1 / 0)
        run(distill, *flags)
    run(distill, *flags, "--lr 1e-3 --batch-size 1")
    assert capsys.readouterr().out.count("teacher generates") == 1 and model.load("student").record.finished


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGUSR2", "SIGHUP", "SIGXCPU"])
def test_a_schedulers_signal_saves_the_step(name, store):
    prelude = f"""
import itertools, signal, torch
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
backward, count = torch.Tensor.backward, itertools.count(1)
torch.Tensor.backward = lambda loss: (next(count) == 3 and signal.raise_signal(signal.{name})) or backward(loss)
"""
    process = spawn("train.py", TINY, CPU, "--steps 9 --out run --data", store.path, prelude=prelude)
    assert "--resume --out run" in process.communicate()[0] and process.returncode == 1
    assert model.load("run/resume.pt").record.step == 3


def test_under_nohup_a_lost_terminal_does_not_stop_the_run():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with processes.stop_requests() as requests:
        signal.raise_signal(signal.SIGHUP)
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN and not requests


@pytest.mark.parametrize(
    ("env", "said"),
    [(dict(WORLD_SIZE="2"), "start with torchrun"), (dict(WORLD_SIZE="1", RANK="3", LOCAL_RANK="3"), "saved")],
)
def test_some_of_torchruns_variables_without_it(env, said, store):
    output = spawn("train.py", TINY, CPU, "--steps 1 --out run --data", store.path, env=env).communicate()[0]
    assert said in output and "Traceback" not in output


def test_a_process_with_an_error_does_not_wait_for_the_others(monkeypatch):
    calls = []
    monkeypatch.setattr(processes, "WORLD", 2)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *_, **__: calls.append("joined"))
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: calls.append("waited"))
    with pytest.raises(MemoryError), processes.joined("cpu"):
        raise MemoryError
    assert calls == ["joined"]


# ---- File systems


@pytest.fixture
def read_only(monkeypatch):
    """A function that makes a folder refuse new files and folders, even for root."""
    folders = []

    def guarded(function, writes):
        def call(path, *args, **options):
            inside = isinstance(path, str | Path) and any(map(Path(path).resolve().is_relative_to, folders))
            if inside and writes(Path(path), *args, **options):
                raise OSError(errno.EROFS, "Read-only file system", str(path))
            return function(path, *args, **options)

        return call

    monkeypatch.setattr(os, "mkdir", guarded(os.mkdir, lambda path, *_, **__: not path.exists()))
    monkeypatch.setattr(os, "open", guarded(os.open, lambda _, flags, *__, **___: flags & (os.O_WRONLY | os.O_RDWR)))
    monkeypatch.setattr(Path, "open", guarded(Path.open, lambda _, mode="r", *__, **___: mode[0] != "r"))
    return lambda folder: folders.append(Path(folder).resolve())


def test_a_read_only_run_is_scored_and_drawn_in_the_working_folder(trained, read_only, capsys):
    read_only(shutil.copytree(trained, "theirs"))
    run(evaluate, "theirs --lead-hours 6")
    assert "persistence" in capsys.readouterr().out and csv_scores("scores")
    run(plot, "theirs")
    assert Path("plots/training.png").exists()


def test_a_read_only_out_is_refused_before_any_scoring(trained, read_only, monkeypatch):
    read_only("closed")
    os.makedirs("open"), monkeypatch.setattr(evaluate, "score", lambda *_, **__: 1 / 0)
    read_only(".")
    with pytest.raises(UserError, match=r"cannot write in .*Read-only.*--out"):
        run(evaluate, trained, "--out open")


def test_a_read_only_working_folder_needs_only_a_writable_out(store, read_only, tmp_path, monkeypatch):
    os.mkdir("here"), monkeypatch.chdir("here"), read_only(".")
    run(train, TINY, CPU, "--steps 1 --data", store.path, "--out", tmp_path / "run")
    run(evaluate, tmp_path / "run", "--lead-hours 6 --out", tmp_path / "scores")
    run(forecast, tmp_path / "run", store.path, "--lead-hours 6 --out", tmp_path / "f.nc")
    assert any(key[0] == "climatology" for key in csv_scores(tmp_path / "scores")) and not os.listdir()
    with pytest.raises(UserError, match="choose another --out"):
        run(train, TINY, CPU, "--steps 1 --data", store.path)


def test_a_file_system_without_locks_is_named(store, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(UserError, match=r"run has no file locks.*another file system"):
        run(train, TINY, CPU, "--steps 1 --out run --data", store.path)


# ---- Names that leave the machine


def test_no_home_folder_and_no_users_name_is_written(trained, store, tmp_path, monkeypatch):
    home = tmp_path / "home/maria"
    monkeypatch.setenv("HOME", str(home))
    for folder in home / "runs/base", tmp_path / "scratch/base":
        shutil.copytree(trained, folder)
    for name in "otter.pt", "model.pt":
        shutil.copy(trained / "model.pt", home / name)
    os.mkdir("work"), monkeypatch.chdir("work")
    paths = home / "runs/base", tmp_path / "scratch/base", home / "otter.pt", home / "model.pt"
    run(evaluate, *paths, "--lead-hours 6 --data", store.path)
    names = {key[0] for key in csv_scores("scores")} - {"persistence", "climatology"}
    assert names == {"base-1", "base-2", "otter", "model"}
    run(forecast, home / "otter.pt", store.path, "--lead-hours 6 --at A=0,0 --out f.csv")
    assert ",otter," in Path("f.csv").read_text() and "maria" not in Path("f.csv").read_text()
    shutil.rmtree(home)
    run(forecast, trained, store.path, "--start 2001-01-28 --lead-hours 6 --out", home / "f.nc")
    run(evaluate, home, "--data", store.path)
    assert "maria" not in Path("scores/scores.csv").read_text()


# ---- Cards


@pytest.mark.parametrize(
    ("gib", "flags", "fits"),
    [(39.4, {}, False), (44.4, {}, True), (23.6, dict(low_memory=True), True), (15.7, dict(low_memory=True), False)],
)
def test_which_cards_can_train_base(gib, flags, fits, monkeypatch):
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(hardware, "memory", lambda _: gib * 2**30)
    maps = [Channel(str(i), None, "") for i in range(87)]
    store = SimpleNamespace(grid=Grid.regular(240, 121), channels=maps[:82], statics=maps[82:])
    settings = train.Settings.resolve({}, flags | dict(precision="bfloat16"))
    try:
        train.check_memory(settings.design(), store, settings)
    except UserError as error:
        assert not fits and "--low-memory" in str(error)
    else:
        assert fits


def test_kernels_with_known_wrong_results_are_off():
    from torch._inductor import config

    small().compile_layers(backend="eager")
    assert not torch.backends.cuda.cudnn_sdp_enabled() and not config.triton.mix_order_reduction


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_layer_that_fails_to_compile_runs_uncompiled(failing):
    from torch._dynamo.backends.common import aot_autograd

    compilers = dict.fromkeys(["fw_compiler", "bw_compiler"], lambda graph, _: graph) | {failing: lambda *_: 1 / 0}
    net, past, gradients = small(depths=(0, 0, 1, 0, 0)), torch.randn(1, 4, 2, 17, 32), []
    for _ in range(2):
        net.zero_grad(), step_once(net, past).square().sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in net.parameters()]))
        torch.compiler.reset(), net.compile_layers(backend=aot_autograd(**compilers))
    torch.testing.assert_close(*gradients)

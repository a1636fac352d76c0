"""Saving, stopping and resuming a run."""

import math
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import distill
import model
import train
from support import cli, files
from support.errors import UserError
from tests.helpers import (
    CPU,
    TINY,
    at_step,
    convert,
    log,
    run,
    same_weights,
    spawn,
    store_bytes,
    weather,
)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("kind", ["pretraining", "rollout", "distillation", "made frames", "ensemble"])
def test_a_killed_run_resumes_to_the_same_bits(kind, store, base_run, capsys):
    script, *flags = {
        "pretraining": (train, TINY, "--steps 24 --data", store.path),
        "rollout": (train, "--rollout 1:3 --steps 15 --lr 1e-3 --init-from", base_run),
        "distillation": (distill, "--student-blocks 3 --recipe paper --lr 1e-3 --steps 24 --teacher", base_run),
        "made frames": (
            distill,
            "--student-blocks 3 --made-frames 30 --rollout-share 0.5 --steps 24 --teacher",
            base_run,
        ),
        "ensemble": (distill, "--student-blocks 2 --ensemble 2 --made-frames 30 --steps 24 --teacher", base_run),
    }[kind]
    flags += [CPU, "--save-every 4 --val-every 1000"]
    process = spawn(f"{script.__name__}.py", *flags, "--out broken")
    wait_for(lambda: Path("broken/log.csv").exists() and len(log("broken")) >= 6, process)
    process.kill()
    process.communicate()
    run(script, *flags, "--out whole")
    assert model.load("broken/resume.pt").record.step < len(log("whole"))
    run(script, *flags, "--out broken --resume")
    assert "resuming from step" in capsys.readouterr().out and same_weights("whole", "broken")
    assert [row["loss"] for row in log("whole")] == [row["loss"] for row in log("broken")]


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(signum, store, base_run, monkeypatch):
    at_step(monkeypatch, [1], lambda loss: signal.raise_signal(signum) or loss)
    with pytest.raises(SystemExit, match="saved at step 2"):
        run(train, TINY, CPU, "--steps 3 --out run --data", store.path)
    run(train, CPU, "--resume --out run")
    assert same_weights("run", base_run)


def test_a_run_killed_before_its_first_save_resumes_as_itself(store, base_run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, [2], lambda loss: 1 // 0)
        run(train, TINY, CPU, "--steps 3 --out run --data", store.path)
    run(train, CPU, "--resume --out run")
    assert same_weights("run", base_run)
    Path("run/resume.pt").unlink(), Path("run/model.pt").unlink()
    with pytest.raises(UserError, match=r"no resume\.pt"):
        run(train, "--resume --out run")
    assert len(log("run")) == 3


def test_a_run_is_saved_by_the_clock(store, monkeypatch):
    assert train.SAVE_SECONDS <= 1800
    monkeypatch.setattr(train, "SAVE_SECONDS", 0)
    at_step(monkeypatch, [2], lambda loss: 1 // 0)
    with pytest.raises(ZeroDivisionError):
        run(train, TINY, "--steps 3 --out run --data", store.path)
    assert model.load("run").record.step == 2


def test_a_non_finite_step_is_skipped_and_many_stop_the_run(store, monkeypatch):
    at_step(monkeypatch, [1, 5, *range(8, 99)], lambda loss: loss * math.nan)
    run(train, TINY, "--steps 4 --out few --data", store.path)
    assert [row["skipped"] for row in log("few")] == ["0", "1", "1", "1"]
    with pytest.raises(UserError, match="10 steps in a row"):
        run(train, TINY, "--steps 30 --save-every 6 --out many --data", store.path)
    for folder in "few", "many":
        saved = model.read_checkpoint(f"{folder}/resume.pt")
        moments = [x for state in saved["optimisers"] for entry in state["state"].values() for x in entry.values()]
        assert all(x.isfinite().all() for x in [*saved["weights"].values(), *moments])


def test_a_full_disk_leaves_the_last_checkpoint_whole(store, base_run, monkeypatch, disk_limit):
    with monkeypatch.context() as patch:
        at_step(patch, [1], lambda loss: disk_limit(200_000) or loss)
        with pytest.raises(UserError, match="disk full"):
            run(train, TINY, CPU, "--steps 3 --save-every 1 --out run --data", store.path)
    disk_limit(None)
    assert sorted(os.listdir("run")) == ["code", "log.csv", "model.pt", "resume.pt", "settings.json"]
    run(train, CPU, "--resume --out run")
    assert same_weights("run", base_run)


def test_a_run_is_never_overwritten_or_resumed_as_another(store, base_run):
    shutil.copytree(base_run, "run")
    convert(weather(120, seed=1), name="other")
    causes = {
        "": "already holds a run",
        "--resume --lr 1": "--lr 0.003, not --lr 1",
        "--resume --data other": "not the store",
    }
    for flags, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            run(train, "--out run", flags)
    with files.locked(Path("run")), pytest.raises(UserError, match="another process"):
        run(train, "--out run --resume")
    assert store_bytes("run") == store_bytes(base_run)
    run(train, TINY, CPU, "--steps 3 --resume --out new --data", store.path)  # a requeued job's first start
    assert same_weights("new", base_run)


def test_running_out_of_memory_names_the_flags():
    with pytest.raises(SystemExit, match=r"out of memory.*--batch-size.*--low-memory"):
        cli.command(lambda: torch.empty(2**60, dtype=torch.uint8), train.LESS_MEMORY)

"""One run as two processes."""

import os
import socket

import pytest
import torch

import distill
import model
import train
from tests.helpers import (
    CPU,
    TINY,
    log,
    run,
    spawn,
    weights,
)


def two_processes(script, *flags, prelude="", exit_code=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2", GLOO_SOCKET_IFNAME=socket.if_indextoname(1)
    )
    processes = [
        spawn(script, CPU, *flags, prelude=prelude, env=shared | dict(RANK=rank, LOCAL_RANK=rank)) for rank in "01"
    ]
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [exit_code] * 2, outputs
    assert "cpu x 2" in outputs[0] and "periods" not in outputs[1]
    return outputs


SLOW_SAVE_AND_A_WRONG_CLOCK = """
import atexit, glob, os, signal, time, torch
rank, save, backward = os.environ["RANK"], torch.save, torch.Tensor.backward
time.strftime = lambda *_: f"clock-{rank}"
torch.save = lambda *args: time.sleep(1) or save(*args)
torch.Tensor.backward = lambda loss: signal.raise_signal(signal.SIGTERM) or backward(loss)
leave = torch.distributed.destroy_process_group
torch.distributed.destroy_process_group = lambda: print("on leaving:", sorted(glob.glob("runs/*/*.pt"))) or leave()
"""


def test_on_sigterm_every_process_waits_for_the_save_and_names_one_folder(store):
    flags = TINY, "--steps 5 --data", store.path
    for output in two_processes("train.py", *flags, prelude=SLOW_SAVE_AND_A_WRONG_CLOCK, exit_code=1):
        assert "on leaving: ['runs/clock-0/model.pt', 'runs/clock-0/resume.pt']" in output
        assert "--resume --out runs/clock-0" in output
    assert os.listdir("runs") == ["clock-0"]


def test_a_save_by_one_process_clock_is_made_by_both(store):
    hurried = """
import itertools, os, time
if os.environ["RANK"] == "1":
    time.monotonic = itertools.count(0.0, 1000.0).__next__
"""
    two_processes("train.py", TINY, "--steps 4 --out run --data", store.path, prelude=hurried)
    assert model.load("run").record.step == 4


PRINT_PEAK_MEMORY = """
import atexit, itertools, torch
profile = torch.profiler.profile(profile_memory=True, acc_events=True)
profile.start()
@atexit.register
def report():
    profile.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    print("peak", max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))), "bytes")
"""


def test_two_processes_hold_the_gradients_once(store):
    flags = "--dim 192 --heads 2 --depths 0 0 3 --low-memory --batch-size 1 --accum 4 --steps 2 --optimizer adamw"
    flags = flags, "--train 2001-01-01:2001-01-29 --val 2001-01-30 --data", store.path
    one = spawn("train.py", CPU, *flags, "--out one", prelude=PRINT_PEAK_MEMORY).communicate()[0]
    two = two_processes("train.py", *flags, "--out two", prelude=PRINT_PEAK_MEMORY)[0]
    alone, together = (int(output.rpartition("peak ")[2].split()[0]) for output in (one, two))
    gradients = 4 * model.load("one").size()
    assert alone > 4 * gradients and together < alone + 0.25 * gradients


def test_two_processes_match_one(store):
    flags = TINY, "--steps 4 --accum 3 --dropout 0 --drop-path 0 --data", store.path
    two_processes("train.py", *flags, "--out two")
    run(train, CPU, *flags, "--out one")
    for key in "loss", "grad_norm", "samples":
        assert [float(row[key]) for row in log("two")] == pytest.approx(
            [float(row[key]) for row in log("one")], rel=1e-3
        )
    assert all(
        torch.allclose(a, b, atol=2e-4) for a, b in zip(weights("one").values(), weights("two").values(), strict=True)
    )


def test_two_processes_share_the_frames_that_one_makes(trained):
    flags = "--student-blocks 3 --frames 3 --made-frames 30 --steps 4 --teacher", trained
    two_processes("distill.py", *flags, "--out two")
    run(distill, CPU, *flags, "--out one")
    assert [float(row["loss"]) for row in log("two")] == pytest.approx([float(row["loss"]) for row in log("one")], 1e-3)


@pytest.mark.parametrize("script", ["train.py", "distill.py"])
def test_two_processes_train_with_dropped_layers(script, base_run):
    flags = "--rollout 2:2 --init-from" if script == "train.py" else "--student-blocks 3 --recipe paper --teacher"
    two_processes(
        script,
        flags,
        base_run,
        "--steps 8 --val-every 4 --batch-size 1 --accum 4 --lr 1e-2 --final-lr 1",
        "--drop-path 0.5 --low-memory --out run",
    )
    assert [row["skipped"] for row in log("run")] == ["0"] * 8
    first, last = (float(row["val_loss"]) for row in log("run") if row["val_loss"])
    assert last < 0.9 * first

"""Precision, compiling, memory and the loader."""

import itertools
import math
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import distill
import evaluate
import forecast
import model
import train
from model import Design, Forecaster
from support import hardware
from support.errors import UserError
from support.grids import Grid
from tests.helpers import (
    CPU,
    MSL,
    TINY,
    as_frames,
    at_step,
    full_size,
    log,
    run,
    same_weights,
    small,
    spawn,
    weather,
    weights,
)


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_each_card_gets_its_half_precision(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware.pick_precision(None, torch.device("cuda"), 48) == expected


@pytest.mark.parametrize(
    ("machine", "avx512_bf16", "amx", "onednn", "expected"),
    [
        ("x86_64", True, False, True, torch.bfloat16),  # Zen 4, Cooper Lake
        ("x86_64", True, True, True, torch.bfloat16),  # Sapphire Rapids
        ("x86_64", False, False, True, torch.float32),  # Ice Lake, where oneDNN emulates it
        ("aarch64", False, False, True, torch.bfloat16),  # Graviton 3
        ("aarch64", False, False, False, torch.float32),  # Graviton 2
        ("arm64", False, False, True, torch.bfloat16),  # a Mac, with a torch that has oneDNN
        ("arm64", False, False, None, torch.float32),  # and with one that has not, as its usual wheel
    ],
)
def test_each_cpu_gets_bfloat16_where_it_is_native(machine, avx512_bf16, amx, onednn, expected, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn + 0, raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: onednn is not None)
    assert hardware.pick_precision(None, torch.device("cpu"), 512) == expected


@pytest.mark.parametrize("cause", ["The NVIDIA driver on your system is too old", "CUDA error: no kernel image"])
def test_a_card_that_torch_cannot_use_is_named_with_the_way_out(cause, store, monkeypatch):
    def ones(*args, device=None, real=torch.ones, **options):
        if str(device) == "cuda":
            raise RuntimeError(f"{cause}\nand many more lines")
        return real(*args, device=device, **options)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(UserError, match=f"{cause}\nInstall .* --device cpu$"):
        run(train, TINY, "--steps 1 --data", store.path)


def test_a_macs_gpu_is_allowed_where_there_is_one_and_is_never_the_default(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="no device mps"):
        hardware.pick_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert hardware.pick_device(None).type == hardware.float64_device(mac := hardware.pick_device("mps")).type == "cpu"
    assert mac.type == "mps" and hardware.pick_precision(None, mac, 2304) == torch.float32
    monkeypatch.setattr(torch.mps, "synchronize", lambda: None)  # which, unlike CUDA's, takes no device
    assert hardware.seconds(list, mac) >= 0


class NoFloat64(TorchDispatchMode):
    """Makes `meta` stand for a Mac's GPU: it refuses float64, and every value that is read from it is 1."""

    used = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = func(*args, **kwargs)
        kinds = {x.dtype for x in tree_leaves([args, result]) if isinstance(x, torch.Tensor) and x.is_meta}
        assert not kinds & {torch.float64, torch.complex128}, func
        self.used |= bool(kinds)
        return result


@pytest.mark.parametrize("command", ["paper", "tuned", "fuxi", "ensemble", "distill", "evaluate", "forecast"])
def test_no_float64_reaches_a_macs_gpu(command, store, trained, ensemble, monkeypatch):
    monkeypatch.setattr(hardware, "NO_FLOAT64", "meta")
    monkeypatch.setattr(hardware, "pick_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(hardware, "seconds", lambda action, _: (action(), 1.0)[1])
    flags = dict(paper={}, tuned=dict(recipe="tuned"), fuxi=dict(arch="fuxi", depths=(2,)), ensemble=dict(ensemble=2))
    with NoFloat64() as device:
        if command in flags:
            net, _, settings = train.start_pretraining(flags[command] | dict(data=store.path, dim=16, heads=2, accum=1))
            trainer = train.Trainer(net, settings)
            trainer.gradient(store.batches(train.training_rows(net, store, settings), net.device), 0)
            trainer.update(1e-3, 1.0)
            trainer.validate(store, train.validation_rows(net, store, settings)[:1])
        elif command == "distill":
            teacher = model.load(trained)
            settings = distill.student_settings(
                teacher, store, dict(teacher=trained, student_blocks=2, start="regression")
            )
            distill.new_student(teacher, store, settings).to("meta")
        elif command == "evaluate":
            evaluate.score(ensemble, lead_hours=6, members=2)
        else:
            forecast.forecast(ensemble, store.path, lead_hours=6, members=2)
    assert device.used


def test_without_a_compiler_training_goes_on_and_says_so(store, base_run):
    missing = dict(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(Path("cache").resolve()))
    output = spawn("train.py", TINY, CPU, "--compile --steps 3 --out run --data", store.path, env=missing).communicate()
    assert "running uncompiled" in output[0] and "Python.h" in output[0] and same_weights("run", base_run)


@pytest.mark.parametrize(
    ("dim", "passes", "batch", "expected"),
    [(48, 3 * 500, 4, False), (2304, 40, 1, False), (2304, 183 * 40, 4, True), (2304, 3 * 4 * 75_000, 4, True)],
    ids=["the demo", "one forecast", "scoring a year", "Base"],
)
def test_only_work_that_repays_it_is_compiled_on_a_gpu(dim, passes, batch, expected, monkeypatch):
    net = full_size(Design(dim=dim, heads=3), Grid.regular(*(64, 32) if dim == 48 else (240, 121)), 1, 0)
    monkeypatch.setattr(Forecaster, "device", torch.device("cuda"))
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    assert net.maybe_compile(None, passes, batch) == expected


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32_and_saves_float32(precision, store, monkeypatch):
    flags = TINY, CPU, "--steps 4 --accum 2 --dropout 0 --clip 0.5 --data", store.path
    run(train, *flags, "--out full")
    monkeypatch.setattr(train, "LOSS_SCALE", 1024.0)
    run(train, *flags, "--out half --precision", precision)
    for key in "loss", "grad_norm":
        half, full = ([float(row[key]) for row in log(name)] for name in ("half", "full"))
        assert half == pytest.approx(full, rel=0.02) and half != full
    weight = weights("half")["backbone.blocks.0.layers.0.ffn.up.weight"]
    assert weight.dtype == torch.float32 and not torch.equal(weight, weight.half().float())


def test_a_long_accumulation_in_bfloat16_loses_nothing():
    net = small(Grid.regular(8, 4), depths=(0, 0, 1, 0, 0))
    batch = torch.randn(1, 5, 2, 4, 8), torch.zeros(1, 5, dtype=int)

    def gradient(accum):
        settings = train.Settings(batch_size=1, accum=accum, device="cpu", precision="bfloat16")
        trainer = train.Trainer(net, settings)
        trainer.gradient(itertools.repeat(batch), 0)
        return trainer.working.backbone.head.weight.grad.float()

    assert (gradient(600) - gradient(1)).norm() < 0.05 * gradient(1).norm()  # a plain sum stalls at about 256


def test_an_overflow_in_float16_is_no_failure_and_the_scale_resumes(store, monkeypatch):
    monkeypatch.setattr(train, "LOSS_SCALE", 2.0**29)
    flags = TINY, CPU, "--depths 0 0 1 --precision float16 --steps 18 --data", store.path
    run(train, *flags, "--out whole")
    finite = [math.isfinite(float(row["grad_norm"])) for row in log("whole")]
    assert not any(finite[:10]) and finite[-1] and log("whole")[-1]["skipped"] == "0"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        at_step(patch, [5], lambda loss: signal.raise_signal(signal.SIGTERM) or loss)
        run(train, *flags, "--out broken")
    run(train, *flags, "--out broken --resume")
    assert same_weights("whole", "broken")


def test_scores_and_forecasts_take_a_precision(trained, store):
    for precision in "float32", "bfloat16":
        run(evaluate, trained, f"--lead-hours 6 --precision {precision} --out {precision}")
        run(forecast, trained, store.path, f"--lead-hours 6 --precision {precision} --out {precision}.nc")
    for file, name, tolerance in ("{}/scores.nc", "rmse", dict(rtol=0.05)), ("{}.nc", MSL, dict(atol=10)):
        full, half = (xr.load_dataset(file.format(precision))[name] for precision in ("float32", "bfloat16"))
        assert np.allclose(half, full, **tolerance) and not half.equals(full)


def test_the_loader_has_several_reads_under_way(store, monkeypatch):
    together, read = threading.Barrier(10, timeout=60), os.preadv
    rows = np.arange(40, 50).reshape(2, 5)
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", lambda *args: (together.wait(), read(*args))[1])
        ((frames, _),) = store.batches([rows], torch.device("cpu"))
    assert np.allclose(frames, as_frames(weather(120))[rows], rtol=1e-5)


def test_the_progress_bar_says_when_the_disk_is_slow(store, monkeypatch, capsys):
    read, bar = os.preadv, tqdm
    monkeypatch.setattr("support.log.tqdm", lambda **options: bar(**options | dict(disable=False, ncols=200)))
    monkeypatch.setattr(os, "preadv", lambda *args: time.sleep(0.3) or read(*args))
    periods = "--train 2001-01-01:2001-01-02 --val 2001-01-03T00:2001-01-03T06"
    run(train, TINY, periods, "--depths 0 0 1 --steps 1 --data", store.path)
    assert "waiting for the disk" in capsys.readouterr().err


@pytest.mark.parametrize("changes", [{}, dict(arch="fuxi", depths=(2,), mask_poles=True)])
def test_compiled_bfloat16_agrees_with_float32_and_never_recompiles(changes):
    from torch._dynamo.testing import CompileCounterWithBackend

    device = hardware.pick_device(None)
    net = small(**dict(depths=(0, 2, 0, 0, 0), dim=32, drop_path=0.3) | changes).place(device, "float32")
    frames, times = torch.randn(2, 7, 2, 17, 32, device=device), torch.zeros(2, 7, dtype=int, device=device)

    def loss_and_gradient(steps):
        torch.manual_seed(steps)
        net.zero_grad()
        loss = train.rollout_loss(net, train.Loss(net, "rmse", []), frames[:, : net.history + steps], times)
        loss.backward()
        return loss.item(), torch.cat([w.grad.flatten() for w in net.parameters() if w.grad is not None])

    expected = [loss_and_gradient(steps) for steps in (1, 2, 3)]
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    net.place(device, "bfloat16").compile_layers(backend=counter, fullgraph=True)
    for steps, (loss, gradient) in zip((1, 2, 3), expected, strict=True):
        ours = loss_and_gradient(steps)
        assert ours[0] == pytest.approx(loss, rel=0.01) and (ours[1] - gradient).norm() < 0.03 * gradient.norm()
    assert counter.frame_count == 2  # one plain layer and one shifted, for all blocks and rollouts


def peak_bytes(profile):
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


def peak_saved_bytes(net, steps):
    """The most memory that autograd holds at once, in a rollout's forward and backward passes."""
    frames = torch.randn(1, 4 + steps, 2, 17, 32)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        train.rollout_loss(net, train.Loss(net, "rmse", []), frames, torch.zeros(1, 4 + steps, dtype=int)).backward()
    net.zero_grad()
    return peak_bytes(profile)


def test_twelve_steps_take_under_twice_the_memory_of_one():
    net = small(depths=(1, 0, 0, 0, 1))
    assert peak_saved_bytes(net, 12) < 2 * peak_saved_bytes(net, 1)


def test_an_update_in_half_precision_takes_no_more_memory_than_the_gradient_left():
    settings = train.Settings(batch_size=1, accum=1, device="cpu", precision="bfloat16", optimizer="adamw")
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        net = small(Grid.regular(8, 4), dim=256, depths=(0, 0, 4, 0, 0))
        trainer = train.Trainer(net, settings)
        trainer.gradient(iter([(torch.randn(1, 5, 2, 4, 8), torch.zeros(1, 5, dtype=int))]), 0)
        trainer.update(1e-3, 1.0)
    assert 16 * net.size() < peak_bytes(profile) < 17 * net.size()  # a weight, its gradient and two moments

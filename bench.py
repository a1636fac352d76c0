"""Measure training and forecasting speed on this machine. It needs no data.

    python bench.py --dim 2304                            Otter Base on the paper's grid and channels
    python bench.py --dim 512 --batch-size 2 --accum 2    a size for a CPU

It times train.py's own step, loader included, on a store of random numbers in the current folder. The
baseline is the same network, precision and regularisation in a textbook loop: uncompiled, under autocast,
with torch's own attention, dropout, Muon and AdamW. Both drop the same layers. Every figure is a median,
taken after warm-up.
"""

import gc
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import train
from data import Store, append, create_store
from model import Dropout, Forecaster, attend
from support import cli
from support.grids import Grid
from support.hardware import median_seconds, pick_device, pick_precision, precision_name, seconds
from support.periods import STEP
from support.variables import VARIABLES, otter_channels

PAPER_SAMPLES = 1.2e6


flag = cli.flag_group("benchmark")


@dataclass(frozen=True)
class Settings(train.Settings):
    grid: str = flag("240x121", "the grid", metavar="LONxLAT")
    repeats: int = flag(5, "steps to time", type=cli.COUNT)
    baseline: bool = flag(True, "time the baseline too")


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    x = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / median_seconds(lambda: x @ x, device, repeats=11)


def sample_flops(model: Forecaster) -> float:
    """Matrix-product work for one sample, forward and backward, with no layer dropped."""
    with torch.device("meta"):
        shell = Forecaster(model.design, model.grid, model.channels, model.statics).to("meta").eval()
        past = torch.zeros(1, model.history, len(model.channels), *model.grid.shape)
        now = torch.zeros(1, dtype=torch.int64)
    with FlopCounterMode(display=False) as counter:
        next(shell.rollout(past, now, 1)).sum().backward()
    return counter.get_total_flops()


def random_store(path: Path, grid: Grid, frames: int = 120) -> Store:
    """Otter's 82 channels and 5 static fields, filled with noise."""
    rng = np.random.default_rng(0)
    maps = {channel: rng.random(grid.shape) for channel in otter_channels()}
    static = {channel: values for channel, values in maps.items() if VARIABLES[channel.name].kind == "static"}
    channels = [channel for channel in maps if channel not in static]
    create_store(path, grid, channels, static, synthetic=True)
    append(
        path, ((np.array([STEP * i]), rng.random((1, len(channels), *grid.shape), np.float32)) for i in range(frames))
    )
    return Store(path)


class Baseline:
    """A textbook step, with the methods of `Trainer`."""

    def __init__(self, model: Forecaster, settings: Settings) -> None:
        device = pick_device(settings.device)
        self.working, self.settings = model.to(device).train(), settings
        model.precision = pick_precision(settings.precision, device, model.design.dim)  # the weights stay in float32
        for module in model.modules():
            if isinstance(dropout := getattr(module, "dropout", None), Dropout):
                module.dropout = nn.Dropout(dropout.p)
        for block in model.blocks:
            block.recompute = settings.low_memory
        self.loss = train.Loss(model, settings.loss, settings.loss_weights)
        muon = settings.optimizer != "adamw"
        matrices = [weight for weight in model.parameters() if muon and weight.ndim == 2]
        rest = [weight for weight in model.parameters() if not (muon and weight.ndim == 2)]
        self.optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(rest, settings.lr, (0.9, 0.95))]
        if muon:
            self.optimisers.append(torch.optim.Muon(matrices, settings.lr, adjust_lr_fn="match_rms_adamw"))

    def gradient(self, batches: Iterator[tuple[Tensor, Tensor]], step: int) -> None:
        self.working.zero_grad()
        for _ in range(self.settings.accum):
            (train.rollout_loss(self.working, self.loss, *next(batches)) / self.settings.accum).backward()
        nn.utils.clip_grad_norm_(self.working.parameters(), self.settings.clip)

    def update(self, rate: float, norm: float) -> None:
        for optimiser in self.optimisers:
            optimiser.step()


def peak_memory(device: torch.device) -> str:
    """GiB since the last call. For a CPU only Linux can say."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return f"{peak / 2**30:.1f}"
    if not (status := Path("/proc/self/status")).exists():
        return "unknown"
    kilobytes = int(status.read_text().partition("VmHWM:")[2].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    return f"{kilobytes / 2**20:.1f}"


def measure(store: Store, settings: Settings, plain: bool) -> dict[str, str]:
    """One column of the report."""
    model = train.build(settings.design(), store, settings)
    trainer = Baseline(model, settings) if plain else train.Trainer(model, settings)
    model = trainer.working
    compiled = not plain and model.speed_up(settings.compile, PAPER_SAMPLES / settings.batch_size, settings.batch_size)
    rng, ran = np.random.default_rng(settings.seed), 1 - np.mean([block.drop_path for block in model.blocks])
    for block in model.blocks:  # torch's generator also feeds dropout, which the two paths draw differently
        block.register_forward_pre_hook(lambda b, _, p=block.drop_path: setattr(b, "drop_path", rng.random() < p))

    device, per_step, steps = model.device, settings.samples_per_step, model.record.steps
    batches = store.batches(train.training_rows(model, store, settings), device)
    peak_memory(device)
    parts = lambda: trainer.gradient(batches, 0), lambda: trainer.update(settings.lr, 1.0)
    with patch(f"{attend.__module__}.attend", F.scaled_dot_product_attention) if plain else nullcontext():
        timings = np.array([[seconds(part, device) for part in parts] for _ in range(steps)])[1:]
    (network, optimiser), step = np.median(timings, 0), np.median(timings.sum(1))
    memory = peak_memory(device)
    peak = peak_flops(device, model.precision)
    return {
        "parameters": f"{model.size():,}",
        "precision": precision_name(model.precision) + (", compiled" if compiled else ""),
        "matrix-product peak, TFLOP/s": f"{peak / 1e12:.3f}",
        "forward and backward, s": f"{network:.3f}",
        "optimiser, s": f"{optimiser:.3f}",
        "optimiser's share of the step": f"{optimiser / step:.0%}",
        "samples/s": f"{per_step / step:.4g}",
        "network's share of the peak": f"{ran * sample_flops(model) * per_step / step / peak:.0%}",
        "peak memory, GiB": memory,
        "forecast step, ms": f"{1000 * model.step_seconds():.1f}",
        "hours for the paper's 1.2M samples": f"{PAPER_SAMPLES * step / per_step / 3600:,.1f}",
    }


def loader_rate(store: Store, device: torch.device, batch_size: int, cold: bool) -> float:
    """Samples of five frames per second, unpacked on the device. With `cold`, they come from the disk itself."""
    samples = np.random.default_rng(0).permutation(np.arange(len(store.times)).reshape(-1, 5))  # no frame twice
    requests = np.split(samples, range(batch_size, len(samples), batch_size))

    def load() -> None:
        for _ in store.batches(requests, device):
            pass

    timings = []
    with (store.path / "frames.bin").open("rb") as file:
        for _ in range(5):
            if cold:
                store.verified[:] = False
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            timings.append(seconds(load, device))
    return len(samples) / statistics.median(timings)


def main(argv: Sequence[str] | None = None) -> None:
    typed = cli.parse_flags(Settings, __doc__, argv, leave_out=("run", "schedule", "fine-tuning"))
    steps = 1 + typed.get("repeats", Settings.repeats)  # the first is the warm-up
    settings = train.scratch_settings(Settings, typed | dict(steps=steps))
    device = pick_device(settings.device)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=".") as folder:  # the system's may be in memory
        store = random_store(Path(folder), Grid.parse(settings.grid))
        columns = {}
        if settings.baseline:  # first, before `Trainer` tunes the allocator
            columns["baseline"] = measure(store, settings, plain=True)
            gc.collect()
        columns["nanoOtter"] = measure(store, settings, plain=False)
        warm = loader_rate(store, device, settings.batch_size, cold=False)
        loader = f"loader: {warm:.0f} samples/s from the page cache"
        if hasattr(os, "posix_fadvise"):  # macOS cannot empty its cache
            loader += f", {loader_rate(store, device, settings.batch_size, cold=True):.0f} with a cold cache"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{name}, torch {torch.__version__}, {store.grid}, steps of {settings.batch_size} x {settings.accum} samples")
    for row in ["", *columns["nanoOtter"]]:
        print(f"{row:36}" + "".join(f"{column.get(row, title):>20}" for title, column in columns.items()))
    print(loader)
    if settings.baseline:
        baseline, ours = (float(column["samples/s"]) for column in columns.values())
        print(f"speed-up: {ours / baseline:.2f} x")


if __name__ == "__main__":
    cli.command(main)

"""Measure training and forecasting speed on this machine. It needs no data.

    python bench.py --dim 2304                            Otter Base on the paper's grid and channels
    python bench.py --dim 512 --batch-size 2 --accum 2    a size for a CPU

It times train.py's own step, loader included, on a store of random numbers in the current folder. The
baseline is the same network, precision and regularisation in a textbook loop: uncompiled, under autocast,
with torch's own attention, dropout, Muon and AdamW, and one frame a pass. Both drop the same layers. They
take turns, so that a slow spell of the machine falls on both, and every figure is a median over the turns.
A third column has our step in int8, if the device has 8-bit units or --precision asks for it.
"""

import ctypes
import gc
import itertools
import math
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import train
from data import Store, append, create_store
from evaluate import TEN_DAYS, pass_flops, pass_seconds
from model import Forecaster, attend
from support import cli, int8
from support.files import is_writable
from support.grids import Grid
from support.hardware import Dropout, pick_device, pick_precision, precision_name, reuse_freed_memory, seconds
from support.periods import STEP
from support.variables import OTTER_STATICS, named_channels
from train import LESS_MEMORY

PAPER_SAMPLES = 1.2e6
STEPS = 3  # of each turn; the first is its warm-up
TRAINING, FORECAST = "samples/s", "ten-day forecast, s"

flag = cli.flag_group("benchmark")


@dataclass(frozen=True, kw_only=True)
class Settings(train.Settings):
    grid: str = flag("240x121", "the grid", metavar="LONxLAT")
    repeats: int = flag(3, "turns that each side takes", type=cli.COUNT)
    baseline: bool = flag(True, "time the baseline too")


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 2048
    x = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / statistics.median(seconds(lambda: x @ x, device) for _ in range(11))


def random_store(path: Path, grid: Grid, frames: int = 120) -> Store:
    """Otter's 82 channels and 5 static fields, filled with noise."""
    rng = np.random.default_rng(0)
    channels, static = named_channels(), {channel: rng.random(grid.shape) for channel in OTTER_STATICS}
    create_store(path, grid, channels, static, synthetic=True)
    shape = 1, len(channels), *grid.shape
    append(path, ((np.array([STEP * i]), rng.random(shape, np.float32)) for i in range(frames)))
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


def peak_memory(device: torch.device) -> float:
    """GiB since the last call. For a CPU only Linux can say."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak / 2**30
    if not (status := Path("/proc/self/status")).exists():
        return math.nan
    kilobytes = int(status.read_text().partition("VmHWM:")[2].split()[0])
    ctypes.CDLL(None).malloc_trim(0)  # or what the other side freed would count
    Path("/proc/self/clear_refs").write_text("5")
    return kilobytes / 2**20


def turn(store: Store, settings: Settings, plain: bool, seed: int) -> dict[str, float]:
    """One side's figures. Its model is built anew, so that the device holds only one side at a time."""
    model = train.build(settings.design(), store, settings)
    trainer = Baseline(model, settings) if plain else train.Trainer(model, settings)
    model = trainer.working
    forecast = model.passes(TEN_DAYS) * pass_seconds([model.eval()])[0]
    model.train()
    passes = PAPER_SAMPLES / settings.batch_size
    compiled = not plain and model.maybe_compile(settings.compile, passes, settings.batch_size)
    rng, ran = np.random.default_rng(seed), 1 - np.mean([block.drop_path for block in model.blocks])
    for block in model.blocks:  # torch's generator also feeds dropout, which the two paths draw differently
        block.register_forward_pre_hook(lambda b, _, p=block.drop_path: setattr(b, "drop_path", rng.random() < p))

    device, per_step = model.device, settings.samples_per_step
    batches = store.batches(train.training_rows(model, store, settings), device)
    peak_memory(device)
    parts = lambda: trainer.gradient(batches, 0), lambda: trainer.update(settings.lr, 1.0)
    with patch(f"{attend.__module__}.attend", F.scaled_dot_product_attention) if plain else nullcontext():
        network, optimiser = np.mean([[seconds(part, device) for part in parts] for _ in range(STEPS)][1:], 0)
    memory, peak, rate = peak_memory(device), peak_flops(device, model.precision), per_step / (network + optimiser)
    return {
        "parameters": model.size(),
        "compiled": compiled,
        "matrix-product peak, TFLOP/s": peak / 1e12,
        "forward and backward, s": network,
        "optimiser, s": optimiser,
        TRAINING: rate,
        "network's share of the peak, %": 100 * ran * 3 * pass_flops(model) * rate / peak,  # backward is twice forward
        "peak memory, GiB": memory,
        "hours for the paper's 1.2M samples": PAPER_SAMPLES / rate / 3600,
        FORECAST: forecast,
    }


def cell(values: np.ndarray) -> str:
    if values.dtype == bool:
        return "yes" if values.all() else "no"
    return f"{values[0]:,}" if values.dtype == int else f"{np.median(values):.4g}"


def compare(rows: dict[str, dict[str, np.ndarray]], side: str, other: str, words: str) -> float:
    """Print how much faster one side is than another, turn by turn. Returns the median for training."""
    training, forecast = rows[TRAINING][side] / rows[TRAINING][other], rows[FORECAST][other] / rows[FORECAST][side]
    for name, ratios in ("forecast", forecast), ("training", training):
        print(f"{name}: {np.median(ratios):.2f} x {words}, from {ratios.min():.2f} to {ratios.max():.2f}")
    return float(np.median(training))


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
    settings = Settings.resolve(train.pretraining_defaults(typed) | dict(steps=STEPS), typed)
    device = pick_device(settings.device)
    if device.type == "cpu" and not settings.low_memory:
        reuse_freed_memory()  # `Trainer` does, for the whole process, so the baseline has it from its first turn
    chosen = "int8" if settings.precision == "int8" else "nanoOtter"
    floats = replace(settings, precision=None) if chosen == "int8" else settings
    sides = dict(baseline=replace(floats, frames=1)) if settings.baseline else {}
    sides["nanoOtter"] = floats
    if chosen == "int8" or (device.type in int8.NATIVE and not settings.precision):
        sides["int8"] = replace(settings, precision="int8")
    turns: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    disk = "." if is_writable(Path()) else None  # the system's folder may be in memory
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=disk) as folder:
        store = random_store(Path(folder), Grid.parse(settings.grid))
        for repeat, side in tqdm(list(itertools.product(range(settings.repeats), sides)), "bench", disable=None):
            turns[side].append(turn(store, sides[side], side == "baseline", settings.seed + repeat))
            gc.collect()
        warm = loader_rate(store, device, settings.batch_size, cold=False)
        loader = f"loader: {warm:.0f} samples/s from the page cache"
        if hasattr(os, "posix_fadvise"):  # macOS cannot empty its cache
            loader += f", {loader_rate(store, device, settings.batch_size, cold=True):.0f} with a cold cache"

    name = f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else str(device)
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    precision = precision_name(pick_precision(settings.precision, device, settings.dim))
    steps = f"steps of {settings.batch_size} x {settings.accum} samples"
    print(f"{name}, torch {torch.__version__}, {precision}, {store.grid}, {steps}")
    print(f"{'':36}" + "".join(f"{side:>20}" for side in sides))
    rows = {row: {side: np.array([x[row] for x in turns[side]]) for side in sides} for row in turns[chosen][0]}
    for row, columns in rows.items():
        print(f"{row:36}" + "".join(f"{cell(values):>20}" for values in columns.values()))
    print(loader)
    if "int8" in sides:
        compare(rows, "int8", "nanoOtter", f"as fast in int8 as in {precision}")
    if settings.baseline:
        speed_up = compare(rows, chosen, "baseline", "the baseline's speed")
        print(f"speed-up: {speed_up:.2f} x")


if __name__ == "__main__":
    cli.command(main, LESS_MEMORY)

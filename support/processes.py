"""One run as several processes under torchrun, and stopping them cleanly. With one process, little happens."""

import itertools
import os
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from support.errors import UserError
from support.hardware import pick_device

UNSET = [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
RANK, WORLD = (0, 1) if UNSET else (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))  # torchrun sets them all
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
HIDE_BARS = None if RANK == 0 else True  # tqdm's `disable`: the first process shows them, if it has a terminal


@contextmanager
def joined(device_name: str | None) -> Iterator[None]:
    """Join the other processes. Only the first one prints."""
    if UNSET and (size := os.environ.get("WORLD_SIZE") or "1") != "1":
        raise UserError(f"WORLD_SIZE is {size}, but {UNSET[0]} is not set; start with torchrun, or unset WORLD_SIZE")
    if WORLD == 1:
        yield
        return
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))  # for slow saves
    # After an error this process just exits, and torchrun stops the others. Under NCCL, leaving the group would wait
    # for them while they wait for this one (pytorch/pytorch 141510).
    try:
        with redirect_stdout(None) if RANK else nullcontext():
            yield
    except SystemExit:  # they have all agreed to stop
        dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def agreed(value: Any) -> Any:
    """The first process's value."""
    values = [value]
    if WORLD > 1:
        dist.broadcast_object_list(values)
    return values[0]


def share_weights(weights: Iterable[Tensor]) -> None:
    if WORLD > 1:
        for weight in weights:
            dist.broadcast(weight.detach(), 0)


def sum_gradients(weights: Sequence[Tensor]) -> None:
    """In place, so none is held twice. A layer that all processes dropped keeps no gradient, as with one."""
    if WORLD == 1:
        return
    used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32, device=weights[0].device)
    dist.all_reduce(used)
    for weight in itertools.compress(weights, used.tolist()):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        dist.all_reduce(weight.grad)


def mean(first: Tensor, *others: Tensor | float) -> list[float]:
    """Each number's mean over the processes, in one wait for the device. So they all take the same decisions."""
    values = torch.stack([first, *(x if isinstance(x, Tensor) else torch.full_like(first, x) for x in others)])
    if WORLD > 1:
        dist.all_reduce(values)
    return (values / WORLD).tolist()


def wait_for_all() -> None:
    if WORLD > 1:
        dist.barrier()


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Turn Ctrl-C, a lost terminal or a scheduler's signal into an entry in a list, so that the step can be saved."""
    requests: list[int] = []

    def note(signum: int, _: object) -> None:
        requests.append(signum)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C stops at once

    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # the user wants the run to outlive its terminal
    before = {signum: signal.signal(signum, note) for signum in STOP_SIGNALS if signum != signal.SIGHUP or not nohup}
    try:
        yield requests
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)

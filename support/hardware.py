"""What this machine can do: its devices and their fastest precision, compiling, memory and random numbers."""

import ctypes
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from support.errors import UserError, first_line

PRECISIONS = "int8", "bfloat16", "float16", "float32"
PRODUCTS = nn.Linear, nn.Conv2d, nn.ConvTranspose2d  # the layers that run in half precision
LONGEST_SUM = 64  # of gradients in half precision. In bfloat16 it errs by under 1%, and one of 1,024 by 30%
CUDA_CONTEXT = 2**30  # bytes of a card that go to CUDA itself and to gaps between tensors
NO_FLOAT64 = "mps"  # a Mac's GPU
Device = str | torch.device | None  # as a user gives them; None is the default
Precision = str | torch.dtype | None

# cuDNN's attention has given wrong gradients for windows like ours (pytorch/pytorch 171627, 196678). Flash takes over.
torch.backends.cuda.enable_cudnn_sdp(False)


def pick_device(name: Device) -> torch.device:
    """The device of this name, or by default the CUDA card if there is one."""
    cards = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    known = ["cpu", "cuda", *cards] if cards else ["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"]
    if name and str(name) not in known:
        raise UserError(f"there is no device {name} here, only {', '.join(known)}")
    device = torch.device(name or ("cuda" if cards else "cpu"))
    if device.type == "cuda" and os.environ.keys() >= {"LOCAL_RANK", "WORLD_SIZE"}:  # torchrun gives each one a card
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        try:  # a card is counted even if the driver is too old, or this build of torch has no code for it
            with warnings.catch_warnings(action="ignore"):
                torch.ones(1, device=device).sum().item()
        except RuntimeError as error:
            raise UserError(
                f"torch {torch.__version__} cannot use the GPU: {first_line(error)}\n"
                "Install a build of torch for this card and its driver (pytorch.org/get-started), or add --device cpu"
            ) from error
    return device


def float64_device(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == NO_FLOAT64 else device


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")  # only CUDA is known to need no wait


def pick_precision(name: Precision, device: torch.device, width: int) -> torch.dtype:
    """The floats of this name. By default, and beside int8 products, the fastest for a network of this width."""
    if name and precision_name(name) != "int8":
        if precision_name(name) not in PRECISIONS:
            raise UserError(f"there is no precision {name!r}; choose from {', '.join(PRECISIONS)}")
        return getattr(torch, precision_name(name))
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if platform.machine() in ("aarch64", "arm64"):  # only oneDNN uses Arm's units; on x86 it also counts emulation
        native = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    pays = native and device.type != "mps" and width >= 256  # in a narrow network, casts eat the gain
    return torch.bfloat16 if pays else torch.float32


def precision_name(precision: Precision) -> str:
    return str(precision).removeprefix("torch.")


def accumulate_in_float32(network: nn.Module, batches: Iterable[Any]) -> Iterator[Any]:
    """Yield one step's batches. After every LONGEST_SUM, move half-precision gradients into float32 sums."""
    sums: dict[Tensor, Tensor] = {}  # on the host, so that they take none of a GPU's memory
    for i, batch in enumerate(batches):
        if i and i % LONGEST_SUM == 0:
            for weight in network.parameters():
                if weight.grad is not None and weight.dtype != torch.float32:
                    sums[weight], weight.grad = weight.grad.cpu().float() + sums.get(weight, 0), None
        yield batch
    for summed, total in sums.items():
        summed.grad = (total if summed.grad is None else total + summed.grad.cpu()).to(summed)


class SkipInit(TorchFunctionMode):
    """Inside this, new layers draw no weights, which is slow for a model about to be loaded. Buffers are as usual."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(kwargs.get("tensor"), nn.Parameter) and func.__module__ == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs)


def memory(device: torch.device | None = None) -> int:
    """The bytes that a GPU has, or else the machine."""
    if device and device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_fits(need: float, device: torch.device, what: str, advice: str) -> None:
    need += CUDA_CONTEXT * (device.type == "cuda")
    if need > (have := memory(device)):
        raise UserError(f"{what} need over {need / 2**30:,.0f} GiB, and {device} has {have / 2**30:.0f}; {advice}")


def can_compile(device: torch.device) -> bool:
    """Try it on something small, and say why if it fails."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # each missing tool has an error of its own
        print(f"running uncompiled, which is slower: {first_line(error)}")
        print("torch.compile needs a C compiler and Python.h (on Debian: apt install g++ python3-dev)")
        return False
    return True


def configure_compiler() -> None:
    """A layer that fails to compile runs uncompiled, after torch's warning."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    torch._dynamo.config.recompile_limit = 64  # stages x shifts x training or not x batch sizes
    torch._dynamo.config.suppress_errors = True
    autograd.force_non_lazy_backward_lowering = True  # or a backward pass fails later, where nothing catches it
    inductor.triton.mix_order_reduction = False  # it has given wrong gradients of norms (pytorch/pytorch 190796)


def reuse_freed_memory() -> None:
    """Have glibc keep what is freed. Otherwise every large tensor on a CPU is mapped afresh, a page fault at a time."""
    if sys.platform == "linux":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


class Dropout(nn.Dropout):
    """A CPU draws random numbers slowly and on one core, so there each 64-bit draw decides four values."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu) or torch.compiler.is_compiling():
            return super().forward(input)
        draws = torch.empty(input.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = draws[: input.numel()].view(input.shape).to(input.dtype).ge_((self.p - 0.5) * 2**16)
        return input * kept.div_(1 - self.p)


def seed_from(*key: int) -> int:
    """A seed for torch that depends on these numbers alone."""
    return int(np.random.SeedSequence(key).generate_state(1)[0])


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from this seed, and leave torch's generators as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def seconds(action: Callable[[], object], device: torch.device) -> float:
    """How long an action takes, including the work that it queues on a GPU."""
    module = torch.get_device_module(device)
    wait = module.synchronize if device.type == "mps" else lambda: module.synchronize(device)
    wait()
    began = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - began

"""A linear layer whose matrix products can run in 8 bits, forward and backward.

Each row of a matrix is divided by a scale of its own, and rounded to whole numbers from -127 to 127. One input channel
that is far larger than the others would set every token's scale, and round them away. So each channel is first
multiplied by the size of its weights, and its weights are divided by that. This is smoothing, and needs no data.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NATIVE = ("cuda", "cpu") if torch.cpu._is_vnni_supported() else ("cuda",)  # elsewhere, torch._int_mm is a slow loop
TILE = 1024  # rows and columns that a CPU rescales at a time, while they are still in its cache
LONGEST_SUM = 2**16  # of products that an int32 always holds, even where a CPU shifts one side to 0..255
TINY = 1e-20  # the scale of a row of zeros


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """A float32 matrix, which is overwritten, as int8 and the scale of each row."""
    scale = torch.maximum(x.amax(1), -x.amin(1)).clamp(min=TINY) / 127
    return x.div_(scale[:, None]).round_().to(torch.int8), scale


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T of int8 matrices, as float32. With no 8-bit units, floats do it."""
    if a.device.type not in NATIVE:
        with torch.autocast(a.device.type, enabled=False):
            return a.float() @ b.float().T
    (m, k), n = a.shape, len(b)
    if k > LONGEST_SUM:
        return multiply(a[:, : k // 2], b[:, : k // 2]) + multiply(a[:, k // 2 :], b[:, k // 2 :])
    if m <= 16 or k % 8 or n % 8:  # CUDA refuses those sizes
        a, b = F.pad(a, (0, -k % 8, 0, max(0, 17 - m))), F.pad(b, (0, -k % 8, 0, -n % 8))
    if a.is_cuda:  # and is slow in other layouts
        a, b = a.contiguous(), b.contiguous()
    return torch._int_mm(a, b.T)[:m, :n].float()


def product(x: Tensor, before: Tensor, weight: Tensor, after: Tensor, bias: Tensor | None = None) -> Tensor:
    """(x * before) @ weight.T * after + bias, in x's precision. `weight` is int8, and the left side is rounded here."""
    out = x.new_empty(len(x), len(weight))
    tile = TILE if x.is_cpu and not torch.compiler.is_compiling() else max(out.shape)
    for i in range(0, len(x), tile):
        rounded, scale = round_rows(x[i : i + tile] * before)
        for j in range(0, len(weight), tile):
            part = multiply(rounded, weight[j : j + tile]).mul_(scale[:, None]).mul_(after[j : j + tile])
            out[i : i + tile, j : j + tile] = part if bias is None else part.add_(bias[j : j + tile].float())
    return out


class Products(torch.autograd.Function):
    """A linear layer's three products. The last input is its float weight, which gets the rounded one's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, columns: Tensor, rounded: Tensor, rows: Tensor, bias: Any, _: Tensor) -> Tensor:
        ctx.save_for_backward(x, columns, rounded, rows)
        return product(x, columns, rounded, rows, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, columns, rounded, rows = ctx.saved_tensors
        of_weight = product(grad.T, rows.new_ones(1), *round_rows(x.T.to(torch.float32, copy=True)))
        of_bias = grad.sum(0) if ctx.needs_input_grad[4] else None
        return product(grad, rows, rounded.T, columns), None, None, None, of_bias, of_weight


class Linear(nn.Linear):
    """`nn.Linear`, until `round` is called. From then on its weight is rows[:, None] * rounded * columns."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        for name in "columns", "rounded", "rows":
            self.register_buffer(name, None, persistent=False)

    @torch.no_grad()
    def round(self, trains: bool) -> None:
        """Unless it trains, it then holds only the 8-bit weight."""
        squares = self.weight.float().square()
        self.columns = squares.div_(squares.mean(1, keepdim=True) + TINY).mean(0).sqrt() + TINY  # rows count alike
        self.rounded, self.rows = round_rows(torch.div(self.weight, self.columns, out=squares))
        if not trains:
            self.weight, self.rounded = nn.Parameter(self.rounded, requires_grad=False), None  # type: ignore

    def forward(self, input: Tensor) -> Tensor:
        if self.rows is None:
            return super().forward(input)
        device, rounded = input.device.type, self.weight if self.rounded is None else self.rounded
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else input.dtype
        x = input.flatten(0, -2).to(dtype)
        return Products.apply(x, self.columns, rounded, self.rows, self.bias, self.weight).view(*input.shape[:-1], -1)

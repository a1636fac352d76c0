"""Muon: momentum, orthogonalised by a Newton-Schulz iteration. Imports only torch.

The update is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, so it shares AdamW's rate
and decay. It differs in four ways:
- a convolution's weight is taken as a matrix, with all axes but the first joined;
- a weight may be `split` matrices stacked by rows (q, k and v), each orthogonalised alone;
- small matrices of one shape are orthogonalised as a batch;
- the iteration's dtype is a choice, because a type that the hardware has to emulate is slow. In
  float16 and float32, oblong matrices iterate on their small Gram matrix, which saves up to half the work.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

A, B, C = 3.4445, -4.7750, 2.0315  # a step is X <- (A + B G + C G^2) X, where G = X X^T
STEPS = 5
GRAM_STEPS = {torch.float32: (5,), torch.float16: (2, 3)}  # rounding makes G diverge unless it is formed anew
BATCH_ELEMENTS = 2**26  # bounds the scratch memory


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Some steps of the iteration. Their factors follow from G alone, so X is multiplied only once."""
    gram = x @ x.mT
    poly = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
    if steps == 1:
        return torch.baddbmm(x, poly, x, beta=A)
    factor = poly.clone()
    factor.diagonal(dim1=1, dim2=2).add_(A)
    for _ in range(steps - 1):
        gram = torch.baddbmm(gram, gram, poly, beta=A)
        gram = torch.baddbmm(gram, poly, gram, beta=A)
        poly = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        factor = torch.baddbmm(factor, poly, factor, beta=A)
    return factor @ x


def orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Push the singular values of each matrix in (batch, rows, cols) to about 1, working in `dtype`."""
    norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp(min=1e-7)
    x = torch.div(x, norm, out=torch.empty_like(x, dtype=dtype))
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x  # so that the Gram matrix is the smaller one
    on_gram = x.size(2) > 2 * x.size(1) and dtype in GRAM_STEPS  # it pays for an oblong matrix
    schedule = GRAM_STEPS[dtype] if on_gram else (1,) * STEPS
    for steps in schedule:
        x = newton_schulz(x, steps)
    return x.mT if tall else x


def same_shape_batches(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape].append(weight)
    for shape, alike in by_shape.items():
        size = max(1, BATCH_ELEMENTS // shape.numel())
        for i in range(0, len(alike), size):
            yield alike[i : i + size]


class Muon(torch.optim.Optimizer):
    """A weight with no gradient (a dropped layer's) is left as it is."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        split: int = 1,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, split=split))
        self.dtype = dtype
        if any(weight.ndim < 2 for group in self.param_groups for weight in group["params"]):
            raise ValueError("Muon takes matrices and convolutions; give gains and biases to AdamW")

    def __getstate__(self) -> dict[str, Any]:  # torch copies and pickles only the groups and the state
        return super().__getstate__() | dict(dtype=self.dtype)

    def nesterov(self, weights: list[Tensor], momentum: float) -> Tensor:
        """The weights' directions, stacked. In half precision they are bfloat16: float16 would underflow."""
        dtype = torch.float32 if self.dtype == torch.float32 else torch.bfloat16
        directions = weights[0].new_empty(len(weights), *weights[0].shape, dtype=dtype)
        for weight, direction in zip(weights, directions, strict=True):
            assert weight.grad is not None
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - momentum)
            torch.add(weight.grad, state["momentum"], alpha=momentum / (1 - momentum), out=direction)
        return directions

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weights in same_shape_batches([w for w in group["params"] if w.grad is not None]):
                rows, cols = weights[0].size(0) // group["split"], weights[0][0].numel()
                directions = self.nesterov(weights, group["momentum"])
                updates = orthogonalise(directions.view(-1, rows, cols), self.dtype).reshape(directions.shape)
                rate = group["lr"] * 0.2 * max(rows, cols) ** 0.5  # gives AdamW's typical step size
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)
        return loss

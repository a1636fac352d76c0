"""Muon: momentum, orthogonalised by a Newton-Schulz iteration. Imports only torch.

The update is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, so it shares AdamW's rate
and decay. It differs in four ways:
- a convolution's weight is taken as a matrix, with all axes but the first joined;
- a weight may be `split` matrices stacked by rows (q, k and v), each orthogonalised alone;
- small matrices of one shape are orthogonalised as a batch;
- the iteration's dtype is a choice, because bfloat16 is slow on hardware that has to emulate it.
  In float32, oblong matrices iterate on their small Gram matrix, which about halves the work.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

STEPS, A, B, C = 5, 3.4445, -4.7750, 2.0315  # a step is X <- (A + B G + C G^2) X, where G = X X^T
BATCH_ELEMENTS = 2**24  # bounds the scratch memory; larger matrices go one at a time


def polynomial(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=B, alpha=C)


def inverse_root(gram: Tensor) -> Tensor:
    """All the steps' factors in one, found from the Gram matrix alone. It diverges in half precision."""
    diagonal = A * torch.eye(gram.size(1), device=gram.device)
    total = step = diagonal + polynomial(gram)
    for _ in range(STEPS - 1):
        gram = step @ gram @ step
        step = diagonal + polynomial(gram)
        total = step @ total
    return total


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each matrix in (batch, rows, cols) to about 1."""
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x  # so that the Gram matrix is the smaller one
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.dtype == torch.float32 and x.size(2) > 2 * x.size(1):
        x = inverse_root(x @ x.mT) @ x
    else:
        for _ in range(STEPS):
            x = torch.baddbmm(x, polynomial(x @ x.mT), x, beta=A)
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

    def nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(state["momentum"], momentum).to(self.dtype)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in same_shape_batches([w for w in group["params"] if w.grad is not None]):
                rows, cols = weights[0].size(0) // group["split"], weights[0][0].numel()
                updates = torch.stack([self.nesterov(w, group["momentum"]) for w in weights])
                updates = orthogonalise(updates.reshape(-1, rows, cols)).reshape(updates.shape)
                rate = group["lr"] * 0.2 * max(rows, cols) ** 0.5  # gives AdamW's typical step size
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)

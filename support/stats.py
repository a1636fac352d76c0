"""Statistics that training and scoring share."""

from torch import Tensor


def fair_crps(errors: Tensor) -> Tensor:
    """The CRPS from the members' errors (B, M, ...), unbiased at any M. For one member, the absolute error."""
    members = errors.size(1)
    score = errors.abs().mean(1)
    for i in range(1, members):
        score = score - (errors[:, :i] - errors[:, i : i + 1]).abs().sum(1) / (members * (members - 1))
    return score

"""Losses, one value a sample."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

Loss = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(scores: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(scores, labels, reduction="none")


def squared(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores - functional.one_hot(labels, scores.shape[1])).square().mean(1)


LOSSES: dict[str, Loss] = {"cross-entropy": cross_entropy, "squared": squared}

"""An algorithm is a recipe: the client's rule, the weighting of updates, and the server's step."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from netfl.engine.learner import Update
from netfl.engine.orders import Order
from netfl.scenario.settings import Settings
from netfl.training.net import State
from netfl.training.settings import Training

Mu = Annotated[float, Field(ge=0, le=1e6)]
ServerStep = Annotated[float, Field(gt=0, le=1e35)]


class Algorithm(Settings):
    protocols: ClassVar[tuple[str, ...]]

    kind: str
    mu: Mu = 0.0
    """Clients add mu / 2 |y - x|^2 to their loss, where x is the model that they received."""

    def local_training(self, training: Training) -> Training:
        return training

    @property
    def updates_per_step(self) -> int:
        return 1

    def weigh(self, updates: Sequence[Update]) -> list[float]:
        raise NotImplementedError

    def aggregate(self, model: Order[State], updates: Sequence[Update], weights: Sequence[float]) -> Order[State]:
        raise NotImplementedError


class Averaging(Algorithm):
    """The server steps along the weighted sum of the updates' differences."""

    weights: Literal["samples", "equal"] = "samples"
    """What an update counts for. A device that did partial work keeps its weight."""
    server_lr: ServerStep | None = None
    """The server's step size. Default: 1."""

    def weigh(self, updates: Sequence[Update]) -> list[float]:
        sizes = [update.samples if self.weights == "samples" else 1 for update in updates]
        total = sum(sizes)
        return [size / total for size in sizes]

    def aggregate(self, model: Order[State], updates: Sequence[Update], weights: Sequence[float]) -> Order[State]:
        return Order(self.step, model, weighted_sum(model, [update.result for update in updates], weights))

    def step(self, model: State, total: State) -> State:
        lr = self.server_lr or 1 / self.updates_per_step
        return State(model.parameters.add(total.parameters, alpha=lr), total.buffers)


def weighted_sum(like: Order[State], terms: Sequence[Order[State]], weights: Sequence[float]) -> Order[State]:
    """A chain of orders, so that each term is freed as soon as it is added."""
    total: Order[State] = Order(_zero, like)
    for term, weight, seen in zip(terms, weights, accumulate(weights), strict=True):
        total = Order(partial(_add, weight, weight / seen), total, term)
    return total


def _zero(model: State) -> State:
    return State(torch.zeros_like(model.parameters), model.buffers)


def _add(weight: float, share: float, total: State, update: State) -> State:
    """Buffers take the weighted mean whatever the weights sum to: a step past it could make a variance negative."""
    return State(total.parameters.add_(update.parameters, alpha=weight), mix(total.buffers, update.buffers, share))


def mix(old: Tensor, new: Tensor, share: float) -> Tensor:
    """A convex combination that leaves constant buffers as they are, even infinite masks."""
    return old if old is new else torch.where(old == new, old, old.lerp(new, share))

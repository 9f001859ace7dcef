"""Xie, Koyejo and Gupta, "Asynchronous Federated Optimization", 2019."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from netfl.algorithms.base import Algorithm, Mu, mix
from netfl.algorithms.staleness import Polynomial, Staleness
from netfl.engine.learner import Update
from netfl.engine.orders import Order
from netfl.training.net import State


class FedAsync(Algorithm):
    """Each arriving model y is mixed in at once: x = (1 - alpha s) x + alpha s y (Xie et al., 2019)."""

    protocols = ("async",)

    kind: Literal["fedasync"] = "fedasync"
    mu: Mu = 0.005
    """Clients add mu / 2 |y - x|^2 to their loss; the paper calls it rho."""
    alpha: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The mixing weight of a fresh update."""
    staleness: Staleness = Polynomial()
    """The discount s."""

    def weigh(self, updates: Sequence[Update]) -> list[float]:
        return [self.alpha * self.staleness(update.staleness) for update in updates]

    def aggregate(self, model: Order[State], updates: Sequence[Update], weights: Sequence[float]) -> Order[State]:
        (update,), (weight,) = updates, weights
        return Order(partial(_mix_in, weight), model, update.base, update.result)


def _mix_in(weight: float, model: State, base: State, update: State) -> State:
    parameters = model.parameters.lerp(base.parameters, weight).add_(update.parameters, alpha=weight)
    return State(parameters, mix(model.buffers, update.buffers, weight))

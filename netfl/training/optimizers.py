"""`torch.optim`'s SGD and Adam for a stack of clients, each with its own step size and proximal anchor.

An optimiser aims each slot's gradient at a target before the first step, and finishes each step afterwards.
"""

import math

import torch
from torch import Tensor

from netfl.training.layers import Slot
from netfl.training.settings import Training

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Optimizer:
    """SGD with momentum: the gradient lands in the momentum buffer."""

    def __init__(self, slots: list[Slot], anchors: list[Tensor], lr: Tensor, training: Training, mu: float) -> None:
        self.slots, self.anchors, self.lr, self.mu = slots, anchors, lr, mu
        self.shrink = training.weight_decay + mu
        self.loss_scale = torch.ones_like(lr)  # for each client
        self._aim(training)

    def _aim(self, training: Training) -> None:
        for slot in self.slots:
            slot.target, slot.decay = torch.zeros_like(slot.value), training.momentum

    def narrow(self, clients: int) -> None:
        """The clients past these have finished."""
        for slot in self.slots:
            slot.value, slot.target = slot.value[:clients], slot.target[:clients]
        self.anchors, self.lr = [anchor[:clients] for anchor in self.anchors], self.lr[:clients]

    def step(self) -> None:
        for index, (slot, anchor) in enumerate(zip(self.slots, self.anchors, strict=True)):
            if self.shrink:
                slot.target.add_(slot.value, alpha=self.shrink)
            if self.mu:
                slot.target.sub_(anchor, alpha=self.mu)
            self._move(index, slot, self.lr.view(-1, *[1] * (anchor.ndim - 1)))

    def _move(self, index: int, slot: Slot, lr: Tensor) -> None:
        slot.value.addcmul_(slot.target, lr, value=-1)


class PlainSgd(Optimizer):
    """The gradient lands in the weights, already scaled: y = (1 - lr (decay + mu)) y - lr g + lr mu x."""

    def _aim(self, training: Training) -> None:
        self.loss_scale, self._pull = -self.lr, self.mu * float(self.lr[0])
        for slot in self.slots:
            slot.target, slot.decay = slot.value, 1 - self.shrink * float(self.lr[0])

    def step(self) -> None:
        if self._pull:
            for slot, anchor in zip(self.slots, self.anchors, strict=True):
                slot.value.add_(anchor, alpha=self._pull)


class Adam(Optimizer):
    def _aim(self, training: Training) -> None:
        super()._aim(training)
        self._moments = [(torch.zeros_like(slot.value), torch.zeros_like(slot.value)) for slot in self.slots]
        self._steps = 0

    def step(self) -> None:
        self._steps += 1
        super().step()

    def _move(self, index: int, slot: Slot, lr: Tensor) -> None:
        gradient, (mean, square) = slot.target, (moment[: len(lr)] for moment in self._moments[index])
        mean.lerp_(gradient, 1 - BETA1)
        square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        root = math.sqrt(1 - BETA2**self._steps)
        move = torch.div(mean, torch.sqrt(square, out=gradient).add_(EPSILON * root), out=gradient)
        slot.value.addcmul_(move, lr, value=-root / (1 - BETA1**self._steps))


def make_optimizer(
    slots: list[Slot], anchors: list[Tensor], lr: list[float], training: Training, mu: float
) -> Optimizer:
    shrink = training.weight_decay + mu
    one_decay = not shrink or (len(set(lr)) == 1 and shrink * lr[0] < 1)  # a matrix product takes a single one
    kind = Adam if training.optimizer == "adam" else PlainSgd if one_decay and not training.momentum else Optimizer
    return kind(slots, anchors, torch.tensor(lr, dtype=slots[0].value.dtype), training, mu)

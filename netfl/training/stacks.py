"""The two ways to hold clients' models during training. The training loop cannot tell them apart."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from netfl.training import single
from netfl.training.layers import ON_IMAGES, Slot, has_hooks, leaves, pooling_first, stacked
from netfl.training.net import Net, State, side_by_side

MOST = 2**20


class Stack(Protocol):
    slots: list[Slot]
    most: int  # clients that it can hold

    def load(self, models: Sequence[State], seeds: Sequence[int] | None = None) -> list[Tensor]:
        """Fill the slots with a copy of each model, and return the originals in the slots' shapes.

        A client's seed keys its dropout.
        """

    def shaped(self, flat: Tensor) -> list[Tensor]:
        """`[clients, values]` in the slots' shapes."""

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        """Scores for `[clients, batch, ...]` samples, of the first so many clients. `real` is False for padding."""

    @property
    def features(self) -> Tensor:
        """What the last dense layer was given in the latest forward pass, `[clients, batch, net.feature_size]`."""

    def backward(self, losses: Tensor, weights: Tensor) -> None:
        """Add the gradient of the weighted sum of the losses to each slot's target."""

    def buffers(self) -> Any:
        """A list with each loaded client's buffers."""


def make_stack(net: Net, frozen: bool = False) -> Stack:
    """A frozen stack only runs forward, in eval mode and without autograd."""
    return single.Single(net, frozen) if why_unstackable(net) else _Stacked(net, frozen)


def why_unstackable(net: Net) -> str | None:
    if net.plan is None:
        net.vacate()
        net.plan = _why_unstackable(net) or ""
    return net.plan or None


def _why_unstackable(net: Net) -> str | None:
    layers = list(leaves(net.module))
    used = [parameter for layer in layers for parameter in layer.parameters()]
    if len(used) != len(set(used)):
        return "it shares weights between layers"
    if len(used) != len(net.parameters):
        return "it has frozen layers"
    if any(parameter._backward_hooks for parameter in used):
        return "it has gradient hooks"
    slots: dict[Tensor, Slot] = {parameter: Slot(parameter, parameter) for parameter in used}
    x = net.pair()
    for layer in layers:
        if has_hooks(layer) or not stacked(layer, slots, torch.empty(0)):
            return f"{type(layer).__name__} has no stacked form"
        if isinstance(layer, ON_IMAGES) and x.ndim != 4:
            return f"{type(layer).__name__} is given samples without channels"
        x = layer(x)
    return "it has buffers" if len(net.initial.buffers) else None


class _Stacked:
    """Many clients at once, for a sequence of layers that all have a stacked form."""

    most = MOST
    features: Tensor

    def __init__(self, net: Net, frozen: bool = False) -> None:
        self._net, self._frozen, self.shaped = net, frozen, net.shaped
        slots: dict[Tensor, Slot] = {parameter: Slot(parameter, parameter) for parameter in net.parameters}
        hook = torch.empty(0, requires_grad=True)
        self.slots = list(slots.values())
        self._layers = [
            (module, layer) for module in pooling_first(leaves(net.module)) if (layer := stacked(module, slots, hook))
        ]

    def load(self, models: Sequence[State], seeds: Sequence[int] | None = None) -> list[Tensor]:
        self._starts = self.shaped(side_by_side([model.parameters for model in models]))
        for slot, start in zip(self.slots, self._starts, strict=True):
            slot.value = start if self._frozen else start.clone(memory_format=torch.contiguous_format)
        return self._starts

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        if self._frozen:
            for slot, start in zip(self.slots, self._starts, strict=True):
                slot.value = start[: len(x)]
        with torch.set_grad_enabled(not self._frozen):
            for module, layer in self._layers:
                if module is self._net.head:
                    self.features = x
                x = layer(x)
        return x

    def backward(self, losses: Tensor, weights: Tensor) -> None:
        losses.backward(weights)

    def buffers(self) -> Any:
        return [self._net.initial.buffers] * len(self._starts[0])


class Stacked(_Stacked):
    def buffers(self) -> Any:
        return super().buffers()[0]


class Single(single.Single):
    def buffers(self) -> Any:
        return super().buffers()[0]

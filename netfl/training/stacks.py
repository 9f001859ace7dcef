"""The two ways to hold clients' models during training. The training loop cannot tell them apart."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from netfl.training.layers import ON_IMAGES, Slot, has_hooks, leaves, pooling_first, stacked
from netfl.training.net import Net, State


class Stack(Protocol):
    slots: list[Slot]

    def load(self, models: Sequence[State]) -> list[Tensor]:
        """Fill the slots with a copy of each model, and return the originals in the slots' shapes."""

    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, losses: Tensor, weights: Tensor) -> None:
        """Add the gradient of the weighted sum of the losses to each slot's target."""

    def buffers(self) -> Tensor: ...


def why_unstackable(net: Net) -> str | None:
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


def _starts(net: Net, models: Sequence[State]) -> list[Tensor]:
    shared = all(model is models[0] for model in models)
    flat = models[0].parameters.expand(len(models), -1) if shared else torch.stack([m.parameters for m in models])
    return [
        part.unflatten(1, p.shape or (1,)) for p, part in zip(net.parameters, flat.split(net.sizes, 1), strict=True)
    ]


class Stacked:
    """Many clients at once, for a sequence of layers that all have a stacked form."""

    def __init__(self, net: Net) -> None:
        self._net = net
        slots: dict[Tensor, Slot] = {parameter: Slot(parameter, parameter) for parameter in net.parameters}
        hook = torch.empty(0, requires_grad=True)
        self.slots = list(slots.values())
        self._layers = [
            layer for module in pooling_first(leaves(net.module)) if (layer := stacked(module, slots, hook))
        ]

    def load(self, models: Sequence[State]) -> list[Tensor]:
        starts = _starts(self._net, models)
        for slot, start in zip(self.slots, starts, strict=True):
            slot.value = start.clone(memory_format=torch.contiguous_format)
        return starts

    def forward(self, x: Tensor) -> Tensor:
        for layer in self._layers:
            x = layer(x)
        return x

    def backward(self, losses: Tensor, weights: Tensor) -> None:
        losses.backward(weights)

    def buffers(self) -> Tensor:
        return self._net.initial.buffers


class Single:
    """One client at a time, on the module itself: any model at all."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self.slots = [Slot(parameter, parameter) for parameter in net.parameters]
        self._spared: list[nn.Module] = []
        for layer in net.module.modules():
            if isinstance(layer, _BatchNorm):
                layer.register_forward_pre_hook(self._spare_lone_sample)

    def _spare_lone_sample(self, layer: nn.Module, inputs: Any) -> None:
        """An epoch may end in a batch of one, which has no variance. It is normalised by the running statistics."""
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            self._spared.append(layer.eval())

    def load(self, models: Sequence[State]) -> list[Tensor]:
        (model,) = models
        self._net.load(model)
        self._net.module.train()
        for slot, parameter in zip(self.slots, self._net.parameters, strict=True):
            slot.value = torch.atleast_1d(parameter.detach()).unsqueeze(0)
        return _starts(self._net, models)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self._net.module(x[0])
        while self._spared:
            self._spared.pop().train()
        return scores.reshape(1, x.shape[1], -1)  # a model may squeeze a batch of one

    def backward(self, losses: Tensor, weights: Tensor) -> None:
        gradients = torch.autograd.grad(losses, self._net.parameters, weights, materialize_grads=True)
        for slot, parameter, gradient in zip(self.slots, self._net.parameters, gradients, strict=True):
            if parameter.data_ptr() != slot.value.data_ptr():  # the module rebound it, as a max-norm constraint does
                parameter.data = slot.value.copy_(parameter.detach()).view(parameter.shape)
            slot.accumulate(gradient)

    def buffers(self) -> Tensor:
        return self._net.read_buffers()

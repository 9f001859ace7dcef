"""Layers that run many clients at once. Activations are `[clients, batch, ...]`.

Their backward pass never stores a weight gradient. It adds it straight into a target, as
`target = decay * target + gradient`, which for a dense layer is one matrix product.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(slots=True)
class Slot:
    """One parameter of every client, and where its gradient goes: the weights themselves, or an optimiser's buffer."""

    value: Tensor
    target: Tensor
    decay: float = 1.0

    def accumulate(self, gradient: Tensor) -> None:
        if self.decay == 1:
            self.target.add_(gradient)
        else:
            torch.add(gradient, self.target, alpha=self.decay, out=self.target)


Layer = Callable[[Tensor], Tensor]


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, weight: Slot, bias: Slot | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.slots = weight, bias
        y = torch.bmm(x, weight.value.mT)
        return y.add_(bias.value.unsqueeze(1)) if bias else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, bias) = ctx.saved_tensors, ctx.slots
        dx = torch.bmm(dy, weight.value) if ctx.needs_input_grad[0] else None  # before the weights move
        weight.target.baddbmm_(dy.mT, x, beta=weight.decay)
        if bias:
            bias.accumulate(dy.sum(1))
        return dx, None, None, None


def _as_channels(x: Tensor) -> Tensor:
    """Clients side by side as channel groups, stored channels-last. Free between two image layers."""
    clients, batch, channels, height, width = x.shape
    return x.permute(1, 3, 4, 0, 2).contiguous().view(batch, height, width, clients * channels).permute(0, 3, 1, 2)


def _as_clients(x: Tensor, clients: int) -> Tensor:
    return x.unflatten(1, (clients, -1)).transpose(0, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, conv: nn.Conv2d, weight: Slot, bias: Slot | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.geometry = conv.stride, conv.padding, conv.dilation, False, (0, 0), conv.groups * len(weight.value)
        ctx.slots = weight, bias
        return torch.convolution(x, weight.value.flatten(0, 1), bias.value.flatten() if bias else None, *ctx.geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (weight, bias) = ctx.saved_tensors, ctx.slots
        wanted = ctx.needs_input_grad[0], True, bias is not None
        dx, dw, db = torch.ops.aten.convolution_backward(
            dy, x, weight.value.flatten(0, 1), [dy.shape[1]], *ctx.geometry, wanted
        )
        weight.accumulate(dw.unflatten(0, weight.value.shape[:2]))
        if bias:
            bias.accumulate(db.view_as(bias.value))
        return dx, None, None, None, None


def _dense(hook: Tensor, weight: Slot, bias: Slot | None, x: Tensor) -> Tensor:
    if x.ndim == 3:
        return _Dense.apply(x, hook, weight, bias)
    return _dense(hook, weight, bias, x.flatten(1, -2)).unflatten(1, x.shape[1:-1])


def _on_channels(layer: Layer, x: Tensor) -> Tensor:
    return _as_clients(layer(_as_channels(x)), len(x))


_ELEMENTWISE = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)


def leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and not has_hooks(module):
        for child in module:
            yield from leaves(child)
    else:
        yield module


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def stacked(module: nn.Module, slots: dict[Tensor, Slot], hook: Tensor) -> Layer | None:
    """The stacked form of a layer, if it has one. `hook` requires a gradient, so that autograd visits every layer.

    Types must match exactly, since a subclass may compute anything.
    """
    if type(module) is nn.Linear:
        return partial(_dense, hook, slots[module.weight], slots.get(module.bias))
    if type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
        weight, bias = slots[module.weight], None if module.bias is None else slots[module.bias]
        return partial(_on_channels, lambda x: _Convolution.apply(x, hook, module, weight, bias))
    if type(module) is nn.ReLU:
        return functional.relu
    if type(module) in _ELEMENTWISE and not getattr(module, "inplace", False):
        return module.forward
    if type(module) in _POOLS:
        return partial(_on_channels, module.forward)
    if type(module) is nn.Flatten and module.start_dim > 0:
        start, end = module.start_dim + 1, module.end_dim + (module.end_dim > 0)
        return lambda x: x.flatten(start, end)
    if type(module) is nn.Unflatten and isinstance(module.dim, int) and module.dim > 0:
        dim, sizes = module.dim + 1, module.unflattened_size
        return lambda x: x.unflatten(dim, sizes)
    return None

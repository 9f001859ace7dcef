"""Layers that run many clients at once. Activations are `[clients, batch, ...]`.

Their backward pass never stores a weight gradient. It adds it straight into a target, as
`target = decay * target + gradient`, which for a dense layer is one matrix product.
"""

from collections.abc import Callable, Iterable, Iterator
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
        elif self.decay == 0:  # whatever the target held, NaN included
            self.target.copy_(gradient)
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


class _Convolution(torch.autograd.Function):
    """A matrix product over unfolded patches. Images are stored `[clients, channels, height, width, batch]`, so that
    unfolding copies whole rows. For the few channels of a small model this beats a grouped convolution."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, conv: nn.Conv2d, weight: Slot, bias: Slot | None) -> Tensor:
        rows, columns = map(int, conv.padding)
        x = x.permute(0, 2, 3, 4, 1)
        x = (functional.pad(x, (0, 0, columns, columns, rows, rows)) if rows or columns else x).contiguous()
        patches = _windows(_windows(x, 3, conv, 1), 2, conv, 0).permute(0, 1, 6, 5, 2, 3, 4)
        ctx.shapes, ctx.layer = (x.shape, patches.shape), (conv, weight, bias)
        ctx.save_for_backward(matrix := patches.flatten(4).flatten(1, 3))
        y = torch.bmm(weight.value.flatten(2), matrix)
        return (y.add_(bias.value.unsqueeze(2)) if bias else y).unflatten(2, patches.shape[4:]).permute(0, 4, 1, 2, 3)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (matrix,), (conv, weight, bias), (padded, patches) = ctx.saved_tensors, ctx.layer, ctx.shapes
        dy, dx = dy.permute(0, 2, 3, 4, 1).flatten(2), None
        if ctx.needs_input_grad[0]:
            dx = torch.bmm(weight.value.flatten(2).mT, dy).view(patches)
            dx = _fold(_fold(dx, 3, padded[3], conv, 1), 2, padded[2], conv, 0)
            rows, columns = conv.padding
            dx = dx[:, :, rows : padded[2] - rows, columns : padded[3] - columns].permute(0, 4, 1, 2, 3)
        weight.target.flatten(2).baddbmm_(dy, matrix.mT, beta=weight.decay)
        if bias:
            bias.accumulate(dy.sum(2))
        return dx, None, None, None, None


def _windows(x: Tensor, dim: int, conv: nn.Conv2d, axis: int) -> Tensor:
    """A view in which `dim` counts the kernel's positions along an axis, and a new last dimension its taps."""
    return x.unfold(dim, conv.kernel_size[axis], conv.stride[axis])


def _fold(patches: Tensor, taps: int, size: int, conv: nn.Conv2d, axis: int) -> Tensor:
    """The adjoint of `_windows`: add each tap back where it came from. Positions lie two dimensions before the batch
    for rows, and one for columns."""
    parts, dim = patches.unbind(taps), axis - 3
    shape = list(parts[0].shape)
    shape[dim] = size
    folded = patches.new_zeros(shape)
    for window, part in zip(_windows(folded, dim, conv, axis).unbind(-1), parts, strict=True):
        window.add_(part)
    return folded


def _dense(hook: Tensor, weight: Slot, bias: Slot | None, x: Tensor) -> Tensor:
    if x.ndim == 3:
        return _Dense.apply(x, hook, weight, bias)
    return _dense(hook, weight, bias, x.flatten(1, -2)).unflatten(1, x.shape[1:-1])


def _pool(pool: Layer, x: Tensor) -> Tensor:
    """Pooling treats all planes alike, so the batch can stand in for the channels, which torch wants innermost."""
    return pool(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


_ELEMENTWISE = (nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Tanh)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
ON_IMAGES = (nn.Conv2d, *_POOLS)


def leaves(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and not has_hooks(module):
        for child in module:
            yield from leaves(child)
    else:
        yield module


def pooling_first(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """ReLU and max pooling commute, gradients included, and after pooling there is less to rectify."""
    ordered = list(layers)
    for i in range(len(ordered) - 1):
        if type(ordered[i]) is nn.ReLU and type(ordered[i + 1]) is nn.MaxPool2d:
            ordered[i], ordered[i + 1] = ordered[i + 1], ordered[i]
    return ordered


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def stacked(module: nn.Module, slots: dict[Tensor, Slot], hook: Tensor) -> Layer | None:
    """The stacked form of a layer, if it has one. `hook` requires a gradient, so that autograd visits every layer.

    Types must match exactly, since a subclass may compute anything.
    """
    if type(module) is nn.Linear:
        return partial(_dense, hook, slots[module.weight], slots.get(module.bias))
    if type(module) is nn.Conv2d:
        ordinary = (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
        if ordinary and not isinstance(module.padding, str):
            weight, bias = slots[module.weight], None if module.bias is None else slots[module.bias]
            return lambda x: _Convolution.apply(x, hook, module, weight, bias)
    if type(module) is nn.ReLU:
        return functional.relu
    if type(module) in _ELEMENTWISE and not getattr(module, "inplace", False):
        return module.forward
    if type(module) in _POOLS:
        return partial(_pool, module.forward)
    if type(module) is nn.Flatten and module.start_dim > 0:
        start, end = module.start_dim + 1, module.end_dim + (module.end_dim > 0)
        return lambda x: x.flatten(start, end)
    if type(module) is nn.Unflatten and isinstance(module.dim, int) and module.dim > 0:
        dim, sizes = module.dim + 1, module.unflattened_size
        return lambda x: x.unflatten(dim, sizes)
    return None

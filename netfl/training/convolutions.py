"""Convolution and pooling for many clients at once.

Wide layers are one grouped convolution of torch's. For a few channels that is slow, and a matrix product over unfolded
patches takes its place. Its images lie in memory as `[clients, channels, height, width, batch]`, so that unfolding
copies whole rows.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from netfl.training.layers import apart, batch_last, channels_last, flat

NARROW = 16  # input channels, below which unfolding wins
TINY = 16  # pixels, up to which it wins at any width
Sides = int | Sequence[int]


def pair(sides: Sides) -> tuple[int, int]:
    return (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    pooled: bool = False,
) -> Tensor:
    """With `pooled`, 2x2 max pooling follows."""
    stride, dilation, kernel = pair(stride), pair(dilation), weight.shape[3:]
    if isinstance(padding, str):
        spans = [d * (k - 1) if padding == "same" else 0 for d, k in zip(dilation, kernel, strict=True)]
        input, padding = _padded(input, 0, spans[1] % 2, 0, spans[0] % 2), [span // 2 for span in spans]
    rows, columns = padding = pair(padding)
    clients, _, channels, height, width = input.shape
    if groups > 1 or dilation != (1, 1) or (channels >= NARROW and height * width > TINY):
        x = channels_last(input)
        y = functional.conv2d(x, weight.flatten(0, 1), flat(bias), stride, padding, dilation, clients * groups)
        y = apart(y, clients)
    elif pooled and stride == (1, 1) and channels < NARROW:
        # Pooling drops an odd last row, and blocks of two reach one row past an even kernel.
        below = rows - (height + kernel[0] + 1) % 2 + 1 - kernel[0] % 2
        right = columns - (width + kernel[1] + 1) % 2 + 1 - kernel[1] % 2
        return _Pooled.apply(_padded(input, columns, right, rows, below), weight, bias)
    else:
        y = _Unfolded.apply(_padded(input, columns, columns, rows, rows), weight, bias, stride)
    return pool(functional.max_pool2d, y, 2) if pooled else y


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
) -> Tensor:
    padding = padding if isinstance(padding, str) else (0, pair(padding)[0])
    settings = (1, pair(stride)[0]), padding, (1, pair(dilation)[0]), groups
    return conv2d(input.unsqueeze(3), weight.unsqueeze(3), bias, *settings).squeeze(3)


def pool(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Pooling treats all planes alike, so the batch can stand in for the channels, which torch wants innermost."""
    if batch_last(x):
        return function(x.transpose(1, 2).flatten(0, 1), *args, **kwargs).unflatten(0, (len(x), -1)).transpose(1, 2)
    return apart(function(channels_last(x), *args, **kwargs), len(x))


def _padded(x: Tensor, *sides: int) -> Tensor:
    return functional.pad(x.movedim(1, -1), (0, 0, *sides)).movedim(-1, 1) if any(sides) else x


def _unfolded(images: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """From `[clients, ..., height, width, batch]`, a copy `[clients, channels, *kernel, rows, columns, batch]`."""
    clients, *channels, height, width, batch = images.shape
    row, plane = width * batch, height * width * batch
    rows, columns = (height - kernel[0]) // stride[0] + 1, (width - kernel[1]) // stride[1] + 1
    shape = clients, math.prod(channels), *kernel, rows, columns, batch
    steps = shape[1] * plane, plane, row, batch, stride[0] * row, stride[1] * batch, 1
    return images.contiguous().as_strided(shape, steps).contiguous()


def _folded(patches: Tensor, sides: Sequence[int], stride: Sequence[int]) -> Tensor:
    """The adjoint of `_unfolded`: add each tap back where it came from, one axis after the other."""
    for axis in 0, 1:
        parts, dim = patches.unbind(2), axis - 3
        shape = list(parts[0].shape)
        shape[dim] = sides[axis]
        patches = patches.new_zeros(shape)
        for window, part in zip(patches.unfold(dim, len(parts), stride[axis]).unbind(-1), parts, strict=True):
            window.add_(part)
    return patches


class _Unfolded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int]) -> Tensor:
        patches = _unfolded(x.movedim(1, -1), weight.shape[3:], stride)
        ctx.geometry = patches.shape, x.shape[3:], stride
        ctx.save_for_backward(matrix := patches.flatten(4).flatten(1, 3), weight)
        y = torch.bmm(weight.flatten(2), matrix)
        return (y if bias is None else y.add_(bias.unsqueeze(2))).unflatten(2, patches.shape[4:]).movedim(-1, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (matrix, weight), (patches, sides, stride), needed = ctx.saved_tensors, ctx.geometry, ctx.needs_input_grad
        dy, dx = dy.movedim(1, -1).contiguous().flatten(2), None
        if needed[0]:
            dx = _folded(torch.bmm(weight.flatten(2).mT, dy).view(patches), sides, stride).movedim(-1, 1)
        dw = torch.bmm(dy, matrix.mT).view(weight.shape) if needed[1] else None
        return dx, dw, dy.sum(2) if needed[2] else None, None


@cache
def _shifts(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[taps of blocks * 4, taps]`: puts a kernel at each corner of a 2x2 block, for `_Pooled`'s patches."""
    kernel = torch.eye(rows * columns, dtype=dtype, device=device).view(-1, 1, rows, columns)
    corners = [(x, 2 - columns % 2 - x, y, 2 - rows % 2 - y) for y in (0, 1) for x in (0, 1)]
    shifted = [functional.pixel_unshuffle(functional.pad(kernel, corner), 2) for corner in corners]
    return torch.stack(shifted, -1).flatten(1).T.contiguous()


class _Pooled(torch.autograd.Function):
    """A convolution and 2x2 max pooling.

    Blocks of 2x2 pixels become channels, and the kernel is applied at the four corners of a block at once. There is
    a third as much to unfold, the product has four times the rows, and pooling compares whole arrays.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        clients, batch, _, height, width = x.shape
        _, outputs, channels, rows, columns = weight.shape
        blocks = x.view(clients, batch, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 6, 3, 5, 1)
        patches = _unfolded(blocks, (rows // 2 + 1, columns // 2 + 1), (1, 1))
        matrix = patches.view(clients, -1, patches.stride(3))
        shifts = _shifts(rows, columns, x.dtype, x.device).expand(clients * channels, -1, -1)
        taps = weight.permute(0, 2, 3, 4, 1).reshape(clients * channels, -1, outputs)
        kernels = torch.bmm(shifts, taps).view(clients, -1, 4 * outputs)
        y, leads = torch.bmm(kernels.mT, matrix).view(clients, 2, 2, outputs, *patches.shape[4:]), []
        for dim in 2, 1:  # along rows first, so that a tie goes to the pixel that torch would choose
            first, second = y.unbind(dim)
            y = torch.maximum(first, second)
            if any(ctx.needs_input_grad):
                leads.append(second.sub_(first))
        ctx.shapes = blocks.shape, patches.shape, (clients, channels, rows, columns, outputs)
        ctx.save_for_backward(matrix, kernels, shifts, *leads)
        return (y if bias is None else y.add_(bias.view(clients, -1, 1, 1, 1))).permute(0, 4, 1, 2, 3)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (matrix, kernels, shifts, *leads), (blocks, patches, taps) = ctx.saved_tensors, ctx.shapes
        clients, outputs = taps[0], taps[4]
        dy, dx, dw = dy.permute(0, 2, 3, 4, 1).contiguous(), None, None
        db = dy.sum((2, 3, 4)) if ctx.needs_input_grad[2] else None
        for dim in 1, 2:
            both = dy.new_empty((*dy.shape[:dim], 2, *dy.shape[dim:]))
            first, second = both.unbind(dim)
            torch.ops.aten.threshold_backward.grad_input(dy, leads.pop(), 0, grad_input=second)
            torch.sub(dy, second, out=first)
            dy = both
        dy = dy.view(clients, 4 * outputs, -1)
        if ctx.needs_input_grad[1]:
            dw = torch.bmm(shifts.mT, torch.bmm(matrix, dy.mT).view(len(shifts), -1, outputs))
            dw = dw.view(taps).permute(0, 4, 1, 2, 3)
        if ctx.needs_input_grad[0]:
            dx = _folded(torch.bmm(kernels, dy).view(patches), blocks[4:6], (1, 1)).view(blocks)
            dx = dx.permute(0, 1, 4, 2, 5, 3, 6).reshape(*blocks[:2], 2 * blocks[4], 2 * blocks[5], -1)
            dx = dx.permute(0, 4, 1, 2, 3)
        return dx, dw, db

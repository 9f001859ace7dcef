"""Convolution as a matrix product over unfolded patches, which beats torch's own when there are few channels.

Images lie in memory as `[clients, channels, height, width, batch]`. Unfolding then gathers whole rows of a batch's
length by a table, and its adjoint sums them by another.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]


class _Tables(NamedTuple):
    """For so many planes. Fewer planes use the first part of each table."""

    sides: Pair  # of the output
    pixels: Tensor  # [planes, taps * positions]: the pixel at each place in the patches
    places: Tensor  # the same shape: the places, sorted by their pixel
    starts: Tensor  # [planes, pixels]: where each pixel's places start


@cache
def _tables(planes: int, sides: Pair, kernel: Pair, stride: Pair, device: torch.device) -> _Tables:
    area = sides[0] * sides[1]
    windows = torch.arange(area).view(sides).unfold(0, kernel[0], stride[0]).unfold(1, kernel[1], stride[1])
    pixels = windows.permute(2, 3, 0, 1).flatten()
    counts, plane = pixels.bincount(minlength=area), torch.arange(planes).unsqueeze(1)
    first = plane * len(pixels)
    tables = plane * area + pixels, first + pixels.argsort(stable=True), first + counts.cumsum(0) - counts
    return _Tables((windows.shape[0], windows.shape[1]), *(table.to(device, torch.int32) for table in tables))


@cache
def _corners(rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A kernel at the four corners of a window one pixel larger.

    First, the tap at each of the window's pixels and corners, or one past the last for none. Then each tap's places.
    """
    taps = torch.arange(rows * columns).view(rows, columns)
    corners = [functional.pad(taps, (x, 1 - x, y, 1 - y), value=taps.numel()) for y in (0, 1) for x in (0, 1)]
    spread = torch.stack(corners, 2).flatten()
    return spread.to(device), spread.argsort(stable=True)[: 4 * taps.numel()].to(device)


class Convolution(torch.autograd.Function):
    """With `pooled`, 2x2 max pooling follows, and with `rectified` a ReLU.

    The four outputs that are pooled come from one patch, a pixel larger than the kernel. So there is about a third as
    much to unfold, the product has four times the rows, and pooling compares whole arrays.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, pooled: bool, rectified: bool
    ) -> Tensor:
        clients, batch, channels, height, width = x.shape
        _, outputs, _, rows, columns = weight.shape
        planes, window = clients * channels, (rows + pooled, columns + pooled)
        tables = _tables(
            1 << (planes - 1).bit_length(), (height, width), window, (2, 2) if pooled else stride, x.device
        )
        pixels = x.permute(0, 2, 3, 4, 1).contiguous().view(-1, batch)
        patches = pixels.index_select(0, tables.pixels[:planes].view(-1))
        patches = patches.view(clients, channels * window[0] * window[1], -1)
        leads = []  # by how much the second of two pooled pixels exceeds the first
        if pooled:
            taps = functional.pad(weight.flatten(3).permute(0, 2, 3, 1), (0, 0, 0, 1))
            kernels = taps.index_select(2, _corners(rows, columns, x.device)[0]).view(clients, -1, 4 * outputs).mT
            y = torch.bmm(kernels, patches).view(clients, 2, 2, outputs, -1)
            for dim in 2, 1:  # along rows first, so that a tie goes to the pixel that torch would choose
                first, second = y.unbind(dim)
                y = torch.maximum(first, second)
                if any(ctx.needs_input_grad):
                    leads.append(second.sub_(first))
        else:
            y = torch.bmm(kernels := weight.flatten(2), patches)
        if bias is not None:
            y.add_(bias.unsqueeze(2))
        y = (y.relu_() if rectified else y).view(clients, outputs, *tables.sides, batch).permute(0, 4, 1, 2, 3)
        ctx.save_for_backward(patches, kernels, y if rectified else None, *leads)
        ctx.geometry = tables, x.shape, weight.shape
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        patches, kernels, y, *leads = ctx.saved_tensors
        tables, (clients, batch, channels, height, width), (_, outputs, _, rows, columns) = ctx.geometry
        if y is not None:
            dy = torch.ops.aten.threshold_backward.default(dy, y, 0)
        dy, dx, dw = dy.permute(0, 2, 3, 4, 1).contiguous().view(clients, outputs, -1), None, None
        db = dy.sum(2) if ctx.needs_input_grad[2] else None
        for dim, lead in enumerate(reversed(leads), 1):
            both = dy.new_empty((*dy.shape[:dim], 2, *dy.shape[dim:]))
            first, second = both.unbind(dim)
            torch.ops.aten.threshold_backward.grad_input(dy, lead, 0, grad_input=second)
            torch.sub(dy, second, out=first)
            dy = both
        dy = dy.flatten(1, -2)
        if ctx.needs_input_grad[1] and leads:
            spread = torch.bmm(patches, dy.mT).view(clients * channels, -1, outputs)
            taps = spread.index_select(1, _corners(rows, columns, dy.device)[1])
            dw = taps.view(clients, channels, rows, columns, 4, outputs).sum(4).permute(0, 4, 1, 2, 3)
        elif ctx.needs_input_grad[1]:
            dw = torch.bmm(dy, patches.mT).view(clients, outputs, channels, rows, columns)
        if ctx.needs_input_grad[0]:
            places, starts = (table[: clients * channels].view(-1) for table in (tables.places, tables.starts))
            dx = torch.embedding_bag(torch.bmm(kernels.mT, dy).view(-1, batch), places, starts)[0]
            dx = dx.view(clients, channels, height, width, batch).permute(0, 4, 1, 2, 3)
        return dx, dw, db, None, None, None

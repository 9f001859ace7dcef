"""The `[model]` table. Built-in models take flat samples, and start from torch's default initialisation."""

import math
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from netfl.errors import InputError
from netfl.scenario.settings import Count, Settings
from netfl.scenario.units import Size

MOST_PARAMETERS = 500_000_000


class ModelSettings(Settings):
    kind: str
    payload: Size | None = None
    """Charge the network for a model of this size. Default: 4 bytes a value."""

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        raise NotImplementedError


class Linear(ModelSettings):
    """Softmax regression."""

    kind: Literal["linear"] = "linear"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return nn.Sequential(*_dense(math.prod(shape), classes))


class Mlp(ModelSettings):
    """Dense layers with ReLU."""

    kind: Literal["mlp"] = "mlp"
    hidden: Annotated[list[Count], Field(min_length=1, max_length=100)] = [200, 200]
    """Widths of the hidden layers. The default is McMahan's 2NN."""

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return nn.Sequential(*_dense(math.prod(shape), *self.hidden, classes))


class LeNet(ModelSettings):
    """5x5 convolutions of 6 and 16 channels with pooling, then dense 120 and 84: 44,426 parameters on MNIST."""

    kind: Literal["lenet"] = "lenet"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return _convolutional(shape, (6, 16), 0, (120, 84, classes))


class Cnn(ModelSettings):
    """McMahan's CNN: padded 5x5 convolutions of 32 and 64 channels, then dense 512: 1,663,370 parameters on MNIST."""

    kind: Literal["cnn"] = "cnn"

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return _convolutional(shape, (32, 64), 2, (512, classes))


MODELS = (Linear, Mlp, LeNet, Cnn)


def _dense(*widths: int) -> list[nn.Module]:
    if (size := sum(a * b for a, b in pairwise(widths))) > MOST_PARAMETERS:
        raise InputError(f"would have {size:,} parameters; the limit is {MOST_PARAMETERS:,}")
    layers: list[nn.Module] = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return layers[:-1]


def _convolutional(
    shape: tuple[int, ...], channels: tuple[int, ...], padding: int, dense: tuple[int, ...]
) -> nn.Module:
    if len(shape) != 3:
        raise InputError(f"this kind needs images, but a sample has the shape {shape}; use linear or mlp")
    layers: list[nn.Module] = [nn.Unflatten(1, shape)]
    sides = list(shape[1:])
    for a, b in pairwise((shape[0], *channels)):
        layers += [nn.Conv2d(a, b, 5, padding=padding), nn.ReLU(), nn.MaxPool2d(2)]
        sides = [(side + 2 * padding - 4) // 2 for side in sides]
    if min(sides) < 1:
        raise InputError(f"images of {shape[1]}x{shape[2]} are too small for this kind; cnn takes 4x4, lenet 16x16")
    return nn.Sequential(*layers, nn.Flatten(), *_dense(channels[-1] * math.prod(sides), *dense))

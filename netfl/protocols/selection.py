"""Which devices a round invites."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from netfl.scenario.settings import Settings


class Selection(Settings):
    def rank(self, devices: NDArray[np.int64], samples: NDArray[np.int64], rng: np.random.Generator) -> Iterator[int]:
        """All the devices, in the order in which they would be invited. A round reads only as far as it needs."""
        raise NotImplementedError


class UniformSelection(Selection):
    """Every device is as likely."""

    kind: Literal["uniform"] = "uniform"

    def rank(self, devices: NDArray[np.int64], samples: NDArray[np.int64], rng: np.random.Generator) -> Iterator[int]:
        moved: dict[int, int] = {}  # a Fisher-Yates shuffle that stores only its swaps
        for last in reversed(range(len(devices))):
            drawn = int(rng.random() * (last + 1))
            yield devices.item(moved.get(drawn, drawn))
            moved[drawn] = moved.pop(last, last)


class SelectionBySize(Selection):
    """In proportion to samples held, without replacement. `algorithm.weights` then defaults to `equal`."""

    kind: Literal["by-size"] = "by-size"

    def rank(self, devices: NDArray[np.int64], samples: NDArray[np.int64], rng: np.random.Generator) -> Iterator[int]:
        # A race of exponential clocks, each at its device's rate, is successive sampling by size.
        return map(int, devices[np.argsort(rng.exponential(size=len(devices)) / samples[devices])])


SELECTIONS = (UniformSelection, SelectionBySize)

"""The unbiased quantizer, and the ranges that it works in."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netfl.channel.arrays import cast, library
from netfl.channel.bits import level_type

Values = NDArray[np.float32]
RANGE_BITS = 32  # in the header, for each tensor whose range is measured


def _precision(bits: int) -> str:
    return "float32" if bits <= 10 else "float64"


def dither(count: int, bits: int, rng: np.random.Generator) -> NDArray[Any]:
    return rng.random(count, _precision(bits))  # type: ignore[call-overload]


def quantize(x: NDArray[Any], low: float, high: float, bits: int, dither: NDArray[Any]) -> NDArray[Any]:
    """One of 2^bits evenly spaced levels, rounded up or down at random so that the mean is x. Outside, x is clipped."""
    top = 2**bits - 1
    place = cast(x, _precision(bits)) - low
    place *= top / (high - low)
    place += dither
    return cast(library(x).clip(place, 0, top, out=place), level_type(bits))


def dequantize(levels: NDArray[Any], low: float, high: float, bits: int) -> Values:
    x = cast(levels, _precision(bits), copy=True)
    x *= (high - low) / (2**bits - 1)
    x += low
    return cast(x, "float32")


def tensors(x: Values, sizes: Sequence[int]) -> list[Values]:
    return [x[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def peaks(x: Values, sizes: Sequence[int]) -> Values:
    """Each tensor's largest magnitude. In a range symmetric about zero, a wholly erased value is no bias."""
    return np.array([max(part.max(initial=0), -part.min(initial=0)) for part in tensors(x, sizes)], np.float32)


def scaled(x: Values, sizes: Sequence[int], factors: Values, divide: bool = False) -> Values:
    """Each tensor times, or over, its factor. A tensor of zeros stays one."""
    result = np.empty_like(x)
    for part, out, factor in zip(tensors(x, sizes), tensors(result, sizes), factors, strict=True):
        (np.divide if divide and factor else np.multiply)(part, factor, out=out)
    return result

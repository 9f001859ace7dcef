"""The unbiased quantizer, and the ranges that it works in."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]
RANGE_BITS = 32  # in the header, for each tensor whose range is measured


def quantize(x: NDArray[Any], low: float, high: float, bits: int, rng: np.random.Generator) -> NDArray[Any]:
    """One of 2^bits evenly spaced levels, rounded up or down at random so that the mean is x. Outside, x is clipped."""
    top, kind = 2**bits - 1, np.float32 if bits <= 10 else np.float64
    place = np.subtract(x, low, dtype=kind)
    place *= top / (high - low)
    place += rng.random(len(x), kind)
    return place.clip(0, top, out=place).astype(np.min_scalar_type(top))


def dequantize(levels: NDArray[Any], low: float, high: float, bits: int) -> Values:
    x = np.multiply(levels, (high - low) / (2**bits - 1), dtype=np.float32 if bits <= 10 else np.float64)
    x += low
    return x.astype(np.float32, copy=False)


def tensors(x: Values, sizes: Sequence[int]) -> list[Values]:
    return np.split(x, np.cumsum(sizes)[:-1])


def peaks(x: Values, sizes: Sequence[int]) -> Values:
    """Each tensor's largest magnitude. In a range symmetric about zero, a wholly erased value is no bias."""
    return np.array([max(part.max(initial=0), -part.min(initial=0)) for part in tensors(x, sizes)], np.float32)


def scaled(x: Values, sizes: Sequence[int], factors: Values, divide: bool = False) -> Values:
    """Each tensor times, or over, its factor. A tensor of zeros stays one."""
    result = np.empty_like(x)
    for part, out, factor in zip(tensors(x, sizes), tensors(result, sizes), factors, strict=True):
        (np.divide if divide and factor else np.multiply)(part, factor, out=out)
    return result

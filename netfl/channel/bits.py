"""Bit slicing: one 64-bit word holds the same bit of 64 codewords, so coding is a few whole-array XORs and ANDs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Planes = NDArray[np.uint64]  # [bits, words], the most significant bit first
LANES = 64
ONES = ~np.uint64(0)
DENSE_DIGITS = 10


def pack(levels: NDArray[Any], bits: int) -> Planes:
    """Unsigned integers, as many as fill whole words."""
    planes = np.empty((bits, len(levels) // 8), np.uint8)
    for low in range(0, bits, 8):
        byte = (levels >> low).astype(np.uint8)
        for bit in range(low, min(low + 8, bits)):
            planes[-1 - bit] = np.packbits(byte & (1 << (bit - low)))
    return planes.view(np.uint64)


def unpack(planes: Planes) -> NDArray[Any]:
    levels = np.zeros(planes.shape[1] * LANES, np.min_scalar_type(2 ** len(planes) - 1))
    for plane in planes:
        levels += levels
        levels |= np.unpackbits(np.ascontiguousarray(plane).view(np.uint8))
    return levels


def ones(planes: Planes) -> NDArray[np.int64]:
    """How many bits are set, along the last axis."""
    return np.bitwise_count(planes).sum(-1, dtype=np.int64)


def bernoulli(shape: tuple[int, int], p: float, rng: np.random.Generator) -> Planes:
    """Words whose bits are set independently with probability exactly p."""
    if p > 0.5:
        return ~bernoulli(shape, 1 - p, rng)
    # From the last binary digit to the first, a random word halves the probability (AND) or its complement (OR).
    digits, mask = int(p * 2**DENSE_DIGITS), np.zeros(shape, np.uint64)
    last_one = (digits & -digits).bit_length() - 1 if digits else DENSE_DIGITS
    for place in range(last_one, DENSE_DIGITS):
        if digits >> place & 1:
            mask |= rng.bit_generator.random_raw(shape)
        else:
            mask &= rng.bit_generator.random_raw(shape)
    # The digits after those add few bits: a Poisson number of hits, at uniform places.
    dense, size = digits / 2**DENSE_DIGITS, mask.size * LANES
    hits = rng.integers(size, size=rng.poisson(size * (math.log1p(-dense) - math.log1p(-p))), dtype=np.uint64)
    np.bitwise_or.at(mask.reshape(-1), hits >> 6, np.uint64(1) << (hits & 63))
    return mask

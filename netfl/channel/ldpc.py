"""Short LDPC codes: repeat-accumulate codes whose graph is grown edge by edge (Hu, Eleftheriou and Arnold, 2005)."""

from itertools import accumulate, pairwise
from operator import or_

import numpy as np
from numpy.typing import NDArray

from netfl.channel.arrays import OR, XOR, beside, fold, library, zeros
from netfl.channel.bits import Planes
from netfl.channel.codes import SHORT, Code

GROWTH_DEPTH = 3  # cycles shorter than 2 * (this + 1) are avoided wherever that is possible


class Ldpc(Code):
    """Systematic. Check i sums some message bits, and the parity bits i - 1 and i. The decoder peels."""

    name, decoder = "ldpc", "peeling"

    def __init__(self, length: int, bits: int, degree: int, seed: int) -> None:
        super().__init__(length, bits)
        checks, symbols = _grow(length, bits, degree, np.random.default_rng(seed))
        self._checks, self._symbols = _padded(checks, length), _padded(symbols, length - bits)
        self._sources = _padded([[symbol for symbol in check if symbol < bits] for check in checks], bits)

    def encode(self, message: Planes) -> Planes:
        sums = fold(XOR, _with_spare(message)[self._sources])
        for before, parity in pairwise(sums):
            parity ^= before
        return library(message).concatenate([message, sums])

    def decode(self, received: Planes, known: Planes) -> tuple[Planes, Planes]:
        values, unknown = _with_spare(received), _with_spare(~known)
        checks, symbols = beside(known, self._checks), beside(known, self._symbols)
        while unknown[: self.bits].any():
            missing = unknown[checks]
            seen = library(known).stack(list(accumulate(missing, or_)))
            solvable = seen[-1] & ~fold(OR, missing[1:] & seen[:-1])  # exactly one symbol is missing
            if not solvable.any():
                break
            answers = fold(XOR, values[checks]) & solvable
            values[:-1] |= fold(OR, _with_spare(answers)[symbols]) & unknown[:-1]
            unknown[:-1] &= ~fold(OR, _with_spare(solvable)[symbols])
        return values[: self.bits], ~unknown[: self.bits]


def best_ldpc(length: int, bits: int) -> Ldpc:
    """Of several graphs, the one that survives the most erasures. At short lengths, theory does not say which."""
    checks = length - bits
    degrees = (
        {3, 4} | {round(edges * checks / bits) for edges in (1, 1.5, 2)}
        if length <= SHORT
        else {max(4, round(2 * checks / bits))}
    )
    codes = [
        Ldpc(length, bits, min(max(degree, 2), checks), seed)
        for degree in sorted(degrees)
        for seed in range(1 + (length <= SHORT))
    ]
    return max(codes, key=Ldpc.resilience) if len(codes) > 1 else codes[0]


def _grow(length: int, bits: int, degree: int, rng: np.random.Generator) -> tuple[list[list[int]], list[list[int]]]:
    """Each new edge of a message bit goes to the least used of the checks that are farthest from it."""
    count = length - bits
    symbols: list[list[int]] = [[] for _ in range(bits)] + [[i, i + 1][: count - i] for i in range(count)]
    checks = [[bits + j for j in (i - 1, i) if j >= 0] for i in range(count)]
    load = rng.random(count)  # the fraction breaks ties
    for bit in np.tile(np.arange(bits), degree).tolist():
        near = frontier = set(symbols[bit])
        for _ in range(GROWTH_DEPTH - 1):
            frontier = {other for check in frontier for symbol in checks[check] for other in symbols[symbol]} - near
            if len(near) + len(frontier) == count:
                break
            near = near | frontier
        costs = load.copy()
        costs[list(near)] = np.inf
        check = int(costs.argmin())
        load[check] = int(load[check]) + 1 + rng.random()
        symbols[bit].append(check)
        checks[check].append(bit)
    return checks, symbols


def _padded(rows: list[list[int]], spare: int) -> NDArray[np.int64]:
    """`[place, row]`, with short rows pointing at a spare row of zeros."""
    width = max(map(len, rows))
    return np.array([row + [spare] * (width - len(row)) for row in rows]).T


def _with_spare(planes: Planes) -> Planes:
    return library(planes).concatenate([planes, zeros(planes, 1, planes.shape[1])])

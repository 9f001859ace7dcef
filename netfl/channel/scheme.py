"""Sending values over an erasure channel, one codeword each: quantize, encode, erase, decode, fill."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from netfl.channel.bits import LANES, Planes, bernoulli, pack, unpack
from netfl.channel.codes import Code
from netfl.channel.quantizer import Values, dequantize, quantize
from netfl.scenario.distributions import Floats

# Erasure rates, each with its share: of a message in the order sent, or of all time.
Mix = tuple[tuple[float, float], ...]
CHUNK_SYMBOLS = 2**22


def mean_rate(mix: Mix) -> float:
    return sum(share * erasure for share, erasure in mix)


def cuts(mix: Mix, count: int) -> NDArray[np.int64]:
    """Where each rate's part of `count` items begins, and where the last ends."""
    return np.round(np.cumsum([0] + [share for share, _ in mix]) * count).astype(np.int64)


@dataclass(frozen=True)
class Scheme:
    code: Code
    fill: str
    expected: Mix  # what sender and receiver know of the link
    equal: bool = False  # bits take turns on the code's positions, so all are protected alike

    def clean(self) -> float:
        return sum(share * self.code.clean(erasure) for share, erasure in self.expected)

    def lost_together(self) -> Floats:
        pairs = np.sum([share * self.code.lost_together(erasure) for share, erasure in self.expected], 0)
        return np.mean([np.roll(pairs, turn, (0, 1)) for turn in range(len(pairs))], 0) if self.equal else pairs

    def send(self, x: Values, low: float, high: float, met: Mix, rng: np.random.Generator) -> Values:
        """What the receiver makes of x, on a link that goes through the rates `met`."""
        words, received = -(-len(x) // LANES), np.empty_like(x)
        ends = cuts(met, words) * LANES
        step = max(CHUNK_SYMBOLS // max(self.code.length, 32) // LANES, 16) * LANES
        clean = self.clean() if self.fill == "drop" else 1.0
        for first, end, (_, erasure) in zip(ends, ends[1:], met, strict=False):
            for start in range(first, end, step):
                part = x[start : min(start + step, end)]
                padded = np.concatenate([part, np.zeros(-len(part) % LANES, np.float32)])
                message = pack(quantize(padded, low, high, self.code.bits, rng), self.code.bits)
                values = self._fill(*self.transmit(message, erasure, rng), low, high, clean, rng)
                received[start : start + len(part)] = values[: len(part)]
        return received

    def transmit(self, message: Planes, erasure: float, rng: np.random.Generator) -> tuple[Planes, Planes]:
        bits, words = message.shape
        known = bernoulli((self.code.length, words), 1 - erasure, rng)
        if not self.equal:
            return self.code.transmit(message, known)
        turns, places = rng.integers(bits, size=words), np.arange(bits)[:, None]
        decoded = self.code.transmit(np.take_along_axis(message, (places + turns) % bits, 0), known)
        message, found = (np.take_along_axis(planes, (places - turns) % bits, 0) for planes in decoded)
        return message, found

    def _fill(
        self, message: Planes, found: Planes, low: float, high: float, clean: float, rng: np.random.Generator
    ) -> Values:
        if self.fill == "random":
            message = message | rng.bit_generator.random_raw(message.shape) & ~found
        values = dequantize(unpack(message), low, high, len(message))
        if self.fill == "midpoint":
            values += dequantize(unpack(~found), 0, (high - low) / 2, len(message))
        elif self.fill == "drop":
            values *= unpack(np.bitwise_and.reduce(found)[None])
            values /= clean if clean > 1e-30 else 1
        return values

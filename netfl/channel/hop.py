"""One message on one link with a channel. The clock fixes its cost; the arithmetic later does its damage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netfl.channel import auto
from netfl.channel.quantizer import RANGE_BITS, Values, peaks, scaled
from netfl.channel.scheme import Mix, mean_rate
from netfl.channel.settings import Channel


class Payload(NamedTuple):
    """A model, as the network is charged for it."""

    values: int  # that are coded or compressed
    tensors: int
    exact_bits: int  # of buffers, which travel intact like a header


def uses(channel: Channel, length: int, payload: Payload) -> int:
    header = (0 if channel.range else RANGE_BITS * payload.tensors) + auto.CHOICE_BITS * (channel.code == "auto")
    return payload.values * length + header + payload.exact_bits


@dataclass(frozen=True)
class Coding:
    channel: Channel
    length: int
    bits: int
    expected: Mix
    met: Mix
    seed: int

    def apply(self, x: Values, sizes: Sequence[int]) -> tuple[Values, dict[str, Any]]:
        """What the receiver gets, and what was used to send it."""
        rng, channel, ranges = np.random.default_rng(self.seed), self.channel, peaks(x, sizes)
        if not np.isfinite(ranges).all():  # clipping would pass a diverged update off as a sound one
            return np.full_like(x, np.nan), {}
        clip, gain = np.nan, 1.0
        if channel.code == "auto":
            _, scheme, clip, ranges, gain = auto.choose(x, sizes, self.length, self.expected, rng)
        else:
            scheme = channel.scheme(self.length, self.bits, self.expected)
        low, high = channel.range or (-1, 1)
        sent = x if channel.range else scaled(x, sizes, ranges, divide=True)
        received = scheme.send(sent, low, high, self.met, rng)
        if not channel.range:
            received = scaled(received, sizes, ranges * gain)
        code = scheme.code
        return received, {
            "code": code.name,
            "length": code.length,
            "bits": code.bits,
            "decoder": code.decoder,
            "fill": scheme.fill,
            "clip_rms": clip,
            "clipped_share": (np.count_nonzero(sent < low) + np.count_nonzero(sent > high)) / len(x),
            "erasure": mean_rate(self.met),
        }

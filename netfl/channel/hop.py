"""One message on one link with a channel. The clock fixes its cost; the arithmetic later does its damage."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netfl.channel import auto
from netfl.channel.quantizer import RANGE_BITS, Values, peaks, scaled
from netfl.channel.scheme import Mix, mean_rate
from netfl.channel.sending import Transmission, send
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

    def prepare(self, x: Values, sizes: Sequence[int]) -> "Prepared | None":
        """None for an update that has diverged, which clipping would pass off as a sound one."""
        rng, channel, ranges = np.random.default_rng(self.seed), self.channel, peaks(x, sizes)
        if not np.isfinite(ranges).all():
            return None
        clip, gain = np.nan, 1.0
        if channel.code == "auto":
            _, scheme, clip, ranges, gain = auto.choose(x, sizes, self.length, self.expected, rng)
        else:
            scheme = channel.scheme(self.length, self.bits, self.expected)
        low, high = channel.range or (-1, 1)
        sent, code = x if channel.range else scaled(x, sizes, ranges, divide=True), scheme.code
        used = {
            "code": code.name,
            "length": code.length,
            "bits": code.bits,
            "decoder": code.decoder,
            "fill": scheme.fill,
            "clip_rms": clip,
            "clipped_share": (np.count_nonzero(sent < low) + np.count_nonzero(sent > high)) / len(x),
            "erasure": mean_rate(self.met),
        }
        return Prepared(
            Transmission(scheme, sent, low, high, self.met, rng), None if channel.range else ranges * gain, used
        )


class Prepared(NamedTuple):
    transmission: Transmission
    header: Values | None  # each tensor's range
    used: dict[str, Any]


def cross(
    messages: Sequence[tuple[Coding, Values, Sequence[int]]], gpu: Any = None
) -> list[tuple[Values, dict[str, Any]]]:
    """For each message and the sizes of its tensors: what the receiver gets, and what was used to send it."""
    prepared = [coding.prepare(x, sizes) for coding, x, sizes in messages]
    arrived, results = iter(send([own.transmission for own in prepared if own], gpu)), []
    for own, (_, x, sizes) in zip(prepared, messages, strict=True):
        received = next(arrived) if own else np.full_like(x, np.nan)
        if own and own.header is not None:
            received = scaled(received, sizes, own.header)
        results.append((received, own.used if own else {}))
    return results

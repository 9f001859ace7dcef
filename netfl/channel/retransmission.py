"""The conventional way: what is lost is sent again. Errors become delay, and a message that arrives is exact."""

import math
from functools import lru_cache
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from netfl.channel.catalogue import bit_counts, check_block, make_code
from netfl.channel.leg import Leg
from netfl.channel.scheme import cuts
from netfl.channel.weather import MOST_SPELLS, Weather
from netfl.engine.time import ticks
from netfl.scenario.settings import Count, Settings
from netfl.scenario.units import Delay

LONGEST_FRAME = 4096


class Retransmission(Settings):
    feedback_delay: Delay
    """From the end of an attempt until the sender knows how it went."""

    def deliver(self, bits: int, weather: Weather, rng: np.random.Generator) -> Leg:
        raise NotImplementedError


class Packets(Retransmission):
    """Plain packet loss: `channel.erasure` is the chance of losing a packet. An attempt resends all lost ones."""

    kind: Literal["packets"] = "packets"
    length: Count = 12_000
    """Bits in a packet."""
    retries: Annotated[int, Field(ge=0, le=1000)] = 7
    """Attempts after the first. If anything is then still missing, the task is `lost`."""

    def carries(self) -> int:
        return self.length

    def loss(self, design: float, erasure: float) -> float:
        return erasure

    def deliver(self, bits: int, weather: Weather, rng: np.random.Generator) -> Leg:
        missing, uses, delay = -(-bits // self.carries()), 0, 0
        first_attempt = missing * self.length
        for attempt in range(self.retries + 1):
            delay = attempt * ticks(self.feedback_delay)
            met = weather.met(uses, delay, missing * self.length)
            uses += missing * self.length
            counts = np.diff(cuts(met, missing))
            if not (missing := int(rng.binomial(counts, [self.loss(weather.mean, rate) for _, rate in met]).sum())):
                break
        return Leg(uses, delay, lost=missing > 0, repeated=uses - first_attempt)


class Frames(Packets):
    """Long coded frames. One is lost at the rate that its real decoder fails, measured once; each attempt resends
    all that were lost."""

    kind: Literal["frames"] = "frames"  # type: ignore[assignment]
    code: Literal["polar", "ldpc"] = "polar"
    """Decoded by successive cancellation, or by peeling."""
    length: Annotated[Count, Field(le=LONGEST_FRAME)] = 1024
    """Channel uses in a frame."""
    bits: Count | None = None
    """Bits that a frame carries. Default: what gives the most throughput at the link's mean erasure rate."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        check_block(self.code, self.length, self.bits)
        return self

    @lru_cache(1024)  # noqa: B019
    def designed(self, erasure: float) -> Self:
        if self.bits:
            return self
        # Downwards from capacity, in the steps of `_coarse`, for as long as throughput rises.
        sizes = (round(self.length * (1 - erasure) * 2 ** (-step / 12)) for step in range(1, 60))
        best, most, counts = self, 0.0, bit_counts(self.code, self.length)
        for bits in dict.fromkeys(max(min(size, counts[-1]), counts[0]) for size in sizes):
            option = self.model_copy(update={"bits": bits})
            if (throughput := bits * (1 - option.loss(erasure, erasure))) < most:
                break
            best, most = option, throughput
        return best

    def carries(self) -> int:
        assert self.bits
        return self.bits

    def loss(self, design: float, erasure: float) -> float:
        return 1 - make_code(self.code, self.length, self.carries(), _coarse(design)).clean(erasure)

    def deliver(self, bits: int, weather: Weather, rng: np.random.Generator) -> Leg:
        return Packets.deliver(self.designed(_coarse(weather.mean)), bits, weather, rng)


class Incremental(Retransmission):
    """Ideal incremental redundancy: the sender goes on until as many symbols have got through as the message has
    bits, and the message counts one feedback delay later."""

    kind: Literal["incremental"] = "incremental"

    def deliver(self, bits: int, weather: Weather, rng: np.random.Generator) -> Leg:
        delay, missing, uses = ticks(self.feedback_delay), bits, 0
        if weather.mean > 1 - 1e-6:
            return Leg(bits, delay, lost=True)
        for _ in range(MOST_SPELLS):
            erasure, lasts = weather.spell(uses, 0)
            if lasts > 2**62:
                break
            if (through := int(rng.binomial(int(lasts), 1 - erasure))) >= missing:
                # The symbols that got through lie uniformly in the spell, so the last one needed is an order statistic.
                uses += missing + round((lasts - through) * rng.beta(missing, through - missing + 1))
                return Leg(uses, delay, repeated=uses - bits)
            missing, uses = missing - through, uses + int(lasts)
        uses += missing + int(rng.negative_binomial(missing, 1 - weather.mean))
        return Leg(uses, delay, repeated=uses - bits)


def _coarse(erasure: float) -> float:
    """The nearest of some rates whose capacities lie 6% apart, so that a fleet needs few designs."""
    return 1 - 2 ** (round(12 * math.log2(max(1 - erasure, 1e-4))) / 12)


RETRANSMISSIONS = (Frames, Incremental, Packets)

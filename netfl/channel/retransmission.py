"""The conventional way: what is lost is sent again. Errors become delay, and a message that arrives is exact."""

from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from netfl.channel.catalogue import make_code
from netfl.channel.scheme import Mix
from netfl.engine.time import ticks
from netfl.errors import InputError
from netfl.scenario.settings import Count, Settings
from netfl.scenario.units import Delay

LONGEST_FRAME = 4096
Weather = Callable[
    [int, int, int], Mix
]  # (uses so far, nanoseconds waited so far, uses to come) -> the rates they meet


class Delivery(NamedTuple):
    uses: int
    delay: int = 0  # spent waiting for feedback
    lost: bool = False


class Retransmission(Settings):
    feedback_delay: Delay
    """From the end of an attempt until the sender knows how it went."""

    def deliver(self, bits: int, erasure: float, weather: Weather, rng: np.random.Generator) -> Delivery:
        """`erasure` is the link's mean rate, for which a code is designed."""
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

    def deliver(self, bits: int, erasure: float, weather: Weather, rng: np.random.Generator) -> Delivery:
        missing, uses, delay = -(-bits // self.carries()), 0, 0
        for attempt in range(self.retries + 1):
            delay = attempt * ticks(self.feedback_delay)
            met = weather(uses, delay, missing * self.length)
            uses += missing * self.length
            counts = np.diff(np.round(np.cumsum([0] + [share for share, _ in met]) * missing).astype(int))
            if not (missing := int(rng.binomial(counts, [self.loss(erasure, rate) for _, rate in met]).sum())):
                break
        return Delivery(uses, delay, missing > 0)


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
        check_block(self.code, self.length, self.bits or 1)
        return self

    @lru_cache(1024)  # noqa: B019
    def designed(self, erasure: float) -> Self:
        if self.bits:
            return self
        # Rates in 32nds, downwards from capacity, for as long as throughput rises.
        best, most = self.model_copy(update={"bits": max(self.length // 32, 1)}), 0.0
        for parts in range(min(int(32 * (1 - erasure)), 31), 0, -1):
            option = self.model_copy(update={"bits": max(min(self.length * parts // 32, self.length - 2), 1)})
            if (throughput := option.carries() * (1 - option.loss(erasure, erasure))) < most:
                break
            best, most = option, throughput
        return best

    def carries(self) -> int:
        assert self.bits
        return self.bits

    def loss(self, design: float, erasure: float) -> float:
        return 1 - make_code(self.code, self.length, self.carries(), round(design * 20) / 20).clean(erasure)

    def deliver(self, bits: int, erasure: float, weather: Weather, rng: np.random.Generator) -> Delivery:
        return Packets.deliver(self.designed(round(erasure, 2)), bits, erasure, weather, rng)


class Incremental(Retransmission):
    """Ideal incremental redundancy: the sender goes on until as many symbols have got through as the message has
    bits, and the message counts one feedback delay later. No code can do better."""

    kind: Literal["incremental"] = "incremental"

    def deliver(self, bits: int, erasure: float, weather: Weather, rng: np.random.Generator) -> Delivery:
        if erasure > 1 - 1e-6:
            return Delivery(bits, ticks(self.feedback_delay), lost=True)
        missing, uses = bits, 0
        while missing:  # it cannot end before this many more uses, so they can be drawn at once
            met = weather(uses, 0, missing)
            if len(met) == 1 and met[0][1] == erasure:
                uses += missing + int(rng.negative_binomial(missing, 1 - erasure))
                break
            if met == ((1.0, 1.0),):  # an outage: look ahead in steps that are small beside the time already spent
                uses += max(missing, uses // 1000)
                continue
            uses += missing
            missing = int(rng.binomial(missing, min(1, sum(share * rate for share, rate in met))))
        return Delivery(uses, ticks(self.feedback_delay))


def check_block(code: str, length: int, bits: int, key: str = "length") -> None:
    if code == "polar" and length & (length - 1):
        raise InputError(f"must be a power of two for a polar code, not {length}", key)
    if bits > length - (spare := 2 if code == "ldpc" else 0):
        raise InputError(
            f"{bits} bits do not fit a block of {length}{', which needs 2 checks' if spare else ''}",
            "bits" if key == "length" else key,
        )


RETRANSMISSIONS = (Frames, Incremental, Packets)

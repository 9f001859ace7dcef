"""Max-min fair sharing of a link, at a cost of about log n per event.

A transfer is limited either by its own access link (it is *capped*, and its end is known), or by a shared link.
All transfers of the second sort drain at the same rate, the *level*, so one counter holds their progress and a
change of level touches none of them. Only those whose cap the level crosses change sides.

All arithmetic is on integers: rates in nanobits per second, amounts in rate times nanoseconds. Rates round down,
so a link never carries more than its capacity and an end that falls on a whole nanosecond is met exactly.
"""

import math
from collections.abc import Callable
from typing import Final

from netfl.engine.clock import Clock, Phase, Timer
from netfl.network.heap import Entry, Heap

BYTE: Final = 8 * 10**18
UNLIMITED: Final = 10**60


def exact_rate(bit_per_s: float) -> int:
    """To the nearest millibit per second, which removes the binary error of a rate such as 20.8 kbit/s."""
    return UNLIMITED if bit_per_s == math.inf else (round(bit_per_s * 1e3) or 1) * 10**6


class Transfer:
    """A message on its way. It drains, then arrives after the latency."""

    by_cap: Entry
    timer: Timer

    def __init__(
        self,
        clock: Clock,
        size: int,
        cap: int,
        link: "Link | None",
        latency: int,
        device: int,
        arrive: Callable[[object], None],
    ) -> None:
        self._clock, self._latency, self._rank, self._arrive = clock, latency, Phase.ARRIVE + device, arrive
        self.size, self.cap, self.link = size, cap, link
        self.left, self.since = size * BYTE, clock.now  # what was left to drain, and when, while capped
        self.by_end: Entry | None = None  # set while it drains at the level
        if link:
            link.join(self)
        else:
            self.timer = Timer(clock, self.left // cap + latency, self._rank, arrive)

    def remaining(self) -> int:
        if self.link and self.by_end:
            return max(0, int(self.by_end[0]) - self.link.served())
        elapsed = self._clock.now - self.since
        return self.left - elapsed * self.cap if elapsed < self.left // self.cap else 0

    def drained_bytes(self) -> int:
        return self.size - -(-self.remaining() // BYTE)

    def drained(self, _: object = None) -> None:
        assert self.link
        self.link.leave(self)
        self.link, self.left = None, 0
        self.timer = Timer(self._clock, self._latency, self._rank, self._arrive)

    def cancel(self) -> None:
        if self.link:
            self.link.leave(self)
        else:
            self.timer.cancel()


class Link:
    """One direction of a shared link."""

    def __init__(self, clock: Clock, capacity: int) -> None:
        self._clock, self.capacity = clock, capacity
        self.level = UNLIMITED
        self._served = self._since = 0  # what a transfer that had always been at the level would have drained, and when
        self._capped_rate = 0
        self._capped, self._sharing, self._ends = Heap(), Heap(), Heap()  # by falling cap, rising cap, and end
        self._timer: Timer | None = None
        self._due = 0

    def served(self) -> int:
        return self._served + (self.level * (self._clock.now - self._since) if self._sharing.size else 0)

    def join(self, transfer: Transfer) -> None:
        self._served, self._since = self.served(), self._clock.now
        self._place(transfer, transfer.left, capped=transfer.cap < self.level)
        self._share()

    def leave(self, transfer: Transfer) -> None:
        self._served, self._since = self.served(), self._clock.now
        self._remove(transfer)
        self._share()

    def _place(self, transfer: Transfer, left: int, capped: bool) -> None:
        if capped:
            transfer.left, transfer.since = left, self._since
            transfer.by_cap = self._capped.push(-transfer.cap, transfer)
            transfer.timer = Timer(self._clock, left // transfer.cap, Phase.DRAIN, transfer.drained)
            self._capped_rate += transfer.cap
        else:
            transfer.by_cap = self._sharing.push(transfer.cap, transfer)
            transfer.by_end = self._ends.push(self._served + left, transfer)

    def _remove(self, transfer: Transfer) -> None:
        if transfer.by_end:
            self._sharing.remove(transfer.by_cap)
            self._ends.remove(transfer.by_end)
            transfer.by_end = None
        else:
            self._capped.remove(transfer.by_cap)
            transfer.timer.cancel()
            self._capped_rate -= transfer.cap

    def _share(self) -> None:
        capped, sharing = self._capped, self._sharing
        while True:
            room = self.capacity - self._capped_rate
            if capped.size and -capped.entries[0][0] * sharing.size > room:
                mover = capped.entries[0][2]
            elif sharing.size and sharing.entries[0][0] * sharing.size < room:
                mover = sharing.entries[0][2]
            else:
                break
            left, was_sharing = mover.remaining(), mover.by_end is not None
            self._remove(mover)
            self._place(mover, left, capped=was_sharing)
        self.level = room // sharing.size if sharing.size else UNLIMITED
        if sharing.size:
            self._wake_in(self._time_to_next_end())

    def _time_to_next_end(self) -> int:
        return max(0, int(self._ends.entries[0][0]) - self.served()) // self.level

    def _wake_in(self, delay: int) -> None:
        """A timer that is too early is kept, and looks again when it fires."""
        if self._timer:
            if self._due <= self._clock.now + delay:
                return
            self._timer.cancel()
        self._due, self._timer = self._clock.now + delay, Timer(self._clock, delay, Phase.DRAIN, self._wake)

    def _wake(self, _: object) -> None:
        self._timer = None
        if self._sharing.size:
            if delay := self._time_to_next_end():
                self._wake_in(delay)
            else:
                self._ends.entries[0][2].drained()

"""A message on its way: it drains, then arrives after its route's latency."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from netfl.engine.clock import Action, Clock, Phase, Timer
from netfl.network.sharing import BYTE, Flow
from netfl.network.traces import Trace

if TYPE_CHECKING:
    from netfl.network.routing import Route


class Playback(NamedTuple):
    """A trace as one device meets it."""

    trace: Trace
    offset: int


Access = int | Playback  # the rate of the sender's or receiver's own link


class Transfer(Protocol):
    def drained_bytes(self) -> int: ...
    def cancel(self) -> None: ...


class Unshared:
    """Nothing else can slow it, so its arrival is known from the start."""

    def __init__(self, clock: Clock, size: int, access: Access, latency: int, rank: int, arrive: Action) -> None:
        self._clock, self._size, self._access, self._start = clock, size, access, clock.now
        if isinstance(access, int):
            self._duration = size * BYTE // access
        else:
            self._duration = access.trace.time_for(self._start + access.offset, size * BYTE)
        self.cancel = Timer(clock, self._duration + latency, rank, arrive).cancel

    def drained_bytes(self) -> int:
        access, start, now = self._access, self._start, self._clock.now
        if now - start >= self._duration:
            return self._size
        if isinstance(access, int):
            return access * (now - start) // BYTE
        return access.trace.amount(start + access.offset, now + access.offset) // BYTE


class Shared(Flow):
    """It drains at its fair share of its route, which may change under it."""

    __slots__ = ("_access", "_arrival", "_arrive", "_clock", "_latency", "_rank", "_size", "_window", "done", "route")

    def __init__(
        self, clock: Clock, size: int, access: Access, latency: int, rank: int, arrive: Action, route: "Route"
    ) -> None:
        self._clock, self._size, self._access, self._latency = clock, size, access, latency
        self._rank, self._arrive, self.route = rank, arrive, route
        self._window: Timer | None = None
        self._arrival: Timer | None = None
        self.done = False  # all its bits have drained
        route.transfers[self] = None
        self._join(size * BYTE, may_finish=True)

    def _join(self, left: int, may_finish: bool) -> None:
        if isinstance(access := self._access, int):
            self.cap = access
        elif self.route.blocked:
            self.cap = 0
        else:
            start = self._clock.now + access.offset
            length = access.trace.window(start)
            amount = access.trace.amount(start, start + length)
            if may_finish and amount >= left:  # so that it ends when it would on its own, unless held back
                length, amount = access.trace.time_for(start, left) or 1, left
            self.cap = -(-amount // length)
            self._window = Timer(self._clock, length, Phase.DEPART, self.rejoin)
        self.route.path.join(self, left)

    def _leave(self) -> None:
        self.path.leave(self)
        if self._window:
            self._window.cancel()

    def rejoin(self, _: object = None) -> None:
        """Go on with what is left, after a change of rate or route."""
        left, held_back = self.path.remaining(self), self.by_end is not None
        self._leave()
        self._join(left, may_finish=not held_back)

    def drained(self, _: object = None) -> None:
        self._leave()
        del self.route.transfers[self]
        self.done = True
        if (latency := self._latency + self.route.latency) or not self._clock.quiet():
            self._arrival = Timer(self._clock, latency, self._rank, self._arrive)
        else:
            self._arrive(None)

    def drained_bytes(self) -> int:
        return self._size if self.done else self._size - -(-self.path.remaining(self) // BYTE)

    def cancel(self) -> None:
        if self._arrival:
            self._arrival.cancel()
        elif not self.done:
            self._leave()
            del self.route.transfers[self]

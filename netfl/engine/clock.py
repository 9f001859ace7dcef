"""Simulated time, in whole nanoseconds, and the order of events within one instant."""

from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Final

import simpy

SECOND: Final = 10**9
Process = Generator[simpy.Event, Any, None]


def ticks(seconds: float) -> int:
    return round(seconds * SECOND)


class Phase:
    """SimPy priorities, to which a device number is added. SimPy's own events rank 0 and 1, so a process
    reacts to one event before the next one happens."""

    DRAIN, ARRIVE, DEADLINE, APPLY, EVALUATE, STOP, START = (rank << 32 for rank in range(1, 8))


class Timer(simpy.Event):
    """A timeout with a rank in its instant. A process can yield it; a hot path gives it an action instead."""

    def __init__(self, clock: "Clock", delay: int, rank: Any, action: Callable[[Any], object] | None = None) -> None:
        self.env = clock
        self.callbacks = [action] if action else []  # type: ignore[list-item]
        self._ok, self._value = True, None
        clock.schedule(self, rank, delay)

    def cancel(self) -> None:
        self.callbacks = []


class Clock(simpy.Environment):
    now: int
    stop_reason: str | None = None

    def stop(self, reason: str) -> None:
        """End the run before the next event. The first reason stands."""
        self.stop_reason = self.stop_reason or reason

    def run_until_stopped(self) -> None:
        step = self.step
        while self.stop_reason is None:
            step()


class Inbox:
    """A queue with one reader: `simpy.Store` at a third of its cost."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._items: deque[Any] = deque()
        self._reader: simpy.Event | None = None

    def put(self, item: object) -> None:
        if reader := self._reader:
            self._reader = None
            reader.succeed(item)
        else:
            self._items.append(item)

    def get(self) -> simpy.Event:
        event = simpy.Event(self._clock)
        if self._items:
            return event.succeed(self._items.popleft())
        self._reader = event
        return event

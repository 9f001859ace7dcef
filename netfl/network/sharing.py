"""Max-min fair sharing of links. A shared bottleneck costs about log n per event.

A flow is limited either by its own access link (it is *capped*, and its end is known), or by a shared link. Flows of
the second sort that cross the same links drain at the same rate, their path's *level*, so one counter holds their
progress and a change of level touches none of them. Only the flows whose cap the level crosses change sides.

All arithmetic is on integers: rates in nanobits per second, amounts in rate times nanoseconds. Rates round down,
so a link never carries more than its capacity and an end that falls on a whole nanosecond is met exactly.
"""

import math
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import Final

from netfl.engine.clock import Clock, Phase, Timer
from netfl.network.heap import Entry, Heap

BYTE: Final = 8 * 10**18
UNLIMITED: Final = 10**60


def exact_rate(bit_per_s: float) -> int:
    """To the nearest millibit per second, which removes the binary error of a rate such as 20.8 kbit/s."""
    return UNLIMITED if bit_per_s == math.inf else (int(bit_per_s * 1e3 + 0.5) or 1) * 10**6


class Flow:
    """What a path knows of a transfer."""

    __slots__ = ("by_cap", "by_end", "cap", "left", "path", "since", "timer")
    path: "Path"
    cap: int
    left: int  # while capped: what was left to drain, and when
    since: int
    timer: Timer | None
    by_cap: Entry
    by_end: Entry | None  # set while it drains at the level

    def drained(self, _: object = None) -> None:
        raise NotImplementedError


class Link:
    """One direction of a shared link."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.demand = 0  # the caps of its flows; within the capacity, it holds nobody back
        self.paths: dict[Path, None] = {}  # those with flows
        self.crossings = 0  # paths that cross it, with or without flows


class Path:
    """The flows that cross one set of shared links."""

    def __init__(self, sharing: "Sharing", links: Sequence[Link]) -> None:
        self._sharing, self._clock, self.links = sharing, sharing.clock, links
        for link in links:
            link.crossings += 1
        self.level = UNLIMITED
        self.capped_rate = self._flows = 0
        self.capped, self.levelled, self._ends = Heap(), Heap(), Heap()  # by falling cap, rising cap, and end
        self._served = self._since = 0  # what a flow that had always been at the level would have drained, and when
        self._timer: Timer | None = None
        self._due = 0

    def remaining(self, flow: Flow) -> int:
        if flow.by_end:
            left = flow.by_end[0] - self._served - self.level * (self._clock.now - self._since)
        else:
            left = flow.left - flow.cap * (self._clock.now - flow.since)
        return left if left > 0 else 0

    def join(self, flow: Flow, left: int) -> None:
        if not self._flows:
            for link in self.links:
                link.paths[self] = None
        self._flows += 1
        flow.path = self
        self.advance()
        self._place(flow, left, flow.cap < self.level)
        self._sharing.changed(self, flow.cap)

    def leave(self, flow: Flow) -> None:
        self.advance()
        self._remove(flow)
        self._flows -= 1
        if not self._flows:
            self.set_level(UNLIMITED)
            for link in self.links:
                del link.paths[self]
        self._sharing.changed(self, -flow.cap)

    def advance(self) -> None:
        """Bring the counter up to now. This must come before any change of level or sides."""
        now = self._clock.now
        if self.levelled.size:
            self._served += self.level * (now - self._since)
        self._since = now

    def switch(self, flow: Flow) -> None:
        left, was_levelled = self.remaining(flow), flow.by_end is not None
        self._remove(flow)
        self._place(flow, left, was_levelled)

    def _place(self, flow: Flow, left: int, capped: bool) -> None:
        if capped:
            flow.left, flow.since, flow.by_end = left, self._since, None
            flow.by_cap = self.capped.push(-flow.cap, flow)
            flow.timer = Timer(self._clock, left // flow.cap, Phase.DRAIN, flow.drained) if flow.cap else None
            self.capped_rate += flow.cap
        else:
            flow.by_cap = self.levelled.push(flow.cap, flow)
            flow.by_end = self._ends.push(self._served + left, flow)

    def _remove(self, flow: Flow) -> None:
        if flow.by_end:
            self.levelled.remove(flow.by_cap)
            self._ends.remove(flow.by_end)
        else:
            self.capped.remove(flow.by_cap)
            self.capped_rate -= flow.cap
            if flow.timer:
                flow.timer.cancel()

    def set_level(self, level: int) -> None:
        """A timer that is too early is kept, and looks again when it fires."""
        self.level, timer = level, self._timer
        if level and self.levelled.size:
            delay = (self._ends.entries[0][0] - self._served) // level
            due = self._since + delay if delay > 0 else self._since
            if timer and self._due <= due:
                return
            self._due, self._timer = due, Timer(self._clock, due - self._since, Phase.DRAIN, self._wake)
        else:
            self._timer = None
        if timer:
            timer.cancel()

    def _wake(self, _: object) -> None:
        self._timer, ends = None, self._ends.entries
        self.advance()
        while ends and ends[0][0] - self._served < self.level:
            ends[0][2].drained()
        if not self._timer:
            self.set_level(self.level)


class Sharing:
    """Keeps every path at its max-min fair level."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._unsettled: dict[Link, None] = {}

    def changed(self, path: Path, demand: int) -> None:
        """A flow with this cap has joined the path, or if it is negative, has left."""
        for link in path.links:
            link.demand += demand
            if link.demand > link.capacity or link.demand - demand > link.capacity:
                if link.crossings == 1 == len(path.links):
                    path.set_level(_fill((path,), link.capacity))
                    return
                if not self._unsettled:  # no time passes before the end of the instant, so once is enough
                    Timer(self.clock, 0, Phase.SHARE, self._settle)
                self._unsettled[link] = None

    def _settle(self, _: object) -> None:
        """Progressive filling: the link that is full at the lowest level fixes the level of its paths, and so on."""
        room = {link: link.capacity for link in self._unsettled}
        self._unsettled.clear()
        links, rising = list(room), set()
        for link in links:  # grows to all the links that can be affected
            for path in link.paths:
                if path not in rising:
                    rising.add(path)
                    path.advance()
                    for other in path.links:
                        if other not in room and other.demand > other.capacity:
                            room[other] = other.capacity
                            links.append(other)
        queue = [(_at_least(list(link.paths), link.capacity), i, link) for i, link in enumerate(links)]
        heapify(queue)
        while rising:
            level, i, link = heappop(queue)
            if paths := [path for path in link.paths if path in rising]:
                level = max(level, _at_least(paths, room[link]))
                if not queue or level <= queue[0][0]:
                    level = _fill(paths, room[link])
                if queue and level > queue[0][0]:
                    heappush(queue, (level, i, link))
                    continue
                rising.difference_update(paths)
                for path in paths:
                    path.set_level(level)
                    rate = path.capped_rate + level * path.levelled.size
                    for other in path.links:
                        if other in room:
                            room[other] -= rate


def _at_least(paths: Sequence[Path], room: int) -> int:
    """A lower bound on the level that fills a link: a flow on the wrong side only overstates the load."""
    count = 0
    for path in paths:
        room -= path.capped_rate
        count += path.levelled.size
    return 0 if room < 0 else room // count if count else UNLIMITED


def _fill(paths: Sequence[Path], capacity: int) -> int:
    """The level that fills a link. Each flow that changes sides raises the bound, until it is exact."""
    while True:
        room, count, high, low = capacity, 0, None, None
        for path in paths:
            if path.capped.size:
                room -= path.capped_rate
                if high is None or path.capped.entries[0][0] < high[0]:
                    high = path.capped.entries[0]
            if path.levelled.size:
                count += path.levelled.size
                if low is None or path.levelled.entries[0][0] < low[0]:
                    low = path.levelled.entries[0]
        if high and -high[0] * count > room:
            high[2].path.switch(high[2])
        elif low and low[0] * count <= room:  # so a level exists only where demand exceeds capacity
            low[2].path.switch(low[2])
        else:
            return room // count if count else UNLIMITED

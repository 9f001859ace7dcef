"""Max-min fair sharing among peers, solved locally.

Peers' flows tie all access links into one web, which is too large to refill at each event. So each link keeps its
*level*: the rate at which it would be full, if no flow went faster than its other links allow. A flow drains at the
least level on its way. These equations have one solution, which is what progressive filling finds. An event refills the
links that it touches, and the change spreads only through flows whose rate changes, to links that are full.

The units and the rounding are those of `paths`.
"""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any

from netfl.engine.clock import Clock, Phase, Timer
from netfl.network.paths import UNLIMITED, Convoy, Flow

CROWD = 64  # bundles on a link


class Pipe:
    """One direction of a link. A flow takes its rate times its *cost*, which is above 1 where air time is shared."""

    __slots__ = ("bundles", "capacity", "cost", "level", "load", "queued")

    def __init__(self, capacity: int) -> None:
        self.capacity, self.level, self.queued = capacity, UNLIMITED, False
        self.cost = self.load = 0  # of all its flows
        self.bundles: dict[Bundle, list[Any]] = {}  # each one's cost, and what has the least level elsewhere on its way

    def fill(self) -> int:
        room, cost = self.capacity, self.cost
        for allowed, own in sorted([(elsewhere.level, own) for own, elsewhere in self.bundles.values()]):
            if allowed >= (even := room // cost):
                return even
            room -= allowed * own
            cost -= own
        return UNLIMITED

    def changed(self) -> None:
        """A flow has joined or left."""


class Least:
    """Stands for several pipes, or none."""

    __slots__ = ("_pipes",)

    def __init__(self, pipes: list[Pipe]) -> None:
        self._pipes = pipes

    @property
    def level(self) -> int:
        return min([pipe.level for pipe in self._pipes], default=UNLIMITED)


class Bundle(Convoy):
    """The flows that cross one set of pipes. It lives only while it has some."""

    __slots__ = ("_costs", "_levels", "pipes", "rate", "shares")

    def __init__(self, levels: "Levels", pipes: tuple[Pipe, ...]) -> None:
        super().__init__(levels.clock)
        self._levels, self.pipes = levels, pipes
        self._costs: dict[Flow, list[int]] = {}
        self.rate = min([pipe.level for pipe in pipes])  # becomes its level once the instant is settled
        self.shares: list[tuple[Pipe, list[Any]]] = []
        for pipe in pipes:
            others = [other for other in pipes if other is not pipe]
            pipe.bundles[self] = share = [0, others[0] if len(others) == 1 else Least(others)]
            self.shares.append((pipe, share))

    def join(self, flow: Flow, left: int, costs: list[int]) -> None:
        self.advance()
        flow.path, flow.by_end, self._costs[flow] = self, self._ends.push(self._served + left, flow), costs
        self._count(costs, 1)

    def leave(self, flow: Any) -> None:
        self.advance()
        self._ends.remove(flow.by_end)
        costs = self._costs.pop(flow)
        if not self._costs:
            self.set_level(0)
            del self._levels.bundles[self.pipes]
            for pipe in self.pipes:
                del pipe.bundles[self]
        self._count(costs, -1)

    def _count(self, costs: list[int], sign: int) -> None:
        for (pipe, share), cost in zip(self.shares, costs, strict=True):
            cost *= sign
            share[0] += cost
            pipe.cost += cost
            pipe.load += cost * self.rate
            pipe.changed()
        self._levels.changed(self)

    def least_remaining(self) -> int:
        return self.remaining(self._ends.entries[0][2])


class Levels:
    """Keeps every bundle at its max-min fair level."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.bundles: dict[tuple[Pipe, ...], Bundle] = {}
        self._touched: dict[Pipe, None] = {}
        self._moved: dict[Bundle, None] = {}  # their level or their next end may have changed
        self._order = count()

    def join(self, flow: Flow, left: int, pipes: tuple[Pipe, ...], costs: list[int]) -> None:
        if not (bundle := self.bundles.get(pipes)):
            bundle = self.bundles[pipes] = Bundle(self, pipes)
        bundle.join(flow, left, costs)

    def changed(self, bundle: Bundle) -> None:
        pipe = bundle.pipes[0]
        if len(bundle.pipes) == 1 and len(pipe.bundles) == (bundle in pipe.bundles):  # it affects no other bundle
            pipe.level = bundle.rate = pipe.capacity // pipe.cost if pipe.cost else UNLIMITED
            pipe.load = pipe.cost * bundle.rate
            bundle.set_level(bundle.rate)
            return
        self._moved[bundle] = None
        for pipe in bundle.pipes:
            self.touch(pipe)

    def touch(self, pipe: Pipe) -> None:
        """Its flows or its capacity have changed."""
        if not self._touched:  # no time passes before the end of the instant, so once is enough
            Timer(self.clock, 0, Phase.SHARE, self._settle)
        self._touched[pipe] = None

    def _settle(self, _: object) -> None:
        """A level depends only on lower ones, so pipes are refilled from the lowest up. That order is a guess from
        the old levels, and what it got wrong is put right in another sweep."""
        moved, order, unsettled = self._moved, self._order, list(self._touched)
        self._touched.clear()
        for pipe in unsettled:
            pipe.queued = True
        while unsettled:
            queue = [(_expected(pipe), next(order), pipe) for pipe in unsettled]
            heapify(queue)
            unsettled = []
            while queue:
                reached, _, pipe = heappop(queue)
                old = pipe.level
                if (old == UNLIMITED and pipe.load + pipe.cost <= pipe.capacity) or (level := pipe.fill()) == old:
                    pipe.queued = False
                    continue
                pipe.level = level
                for bundle, (_, elsewhere) in pipe.bundles.items():
                    rate = elsewhere.level
                    if rate > level:
                        rate = level
                    if not (change := rate - bundle.rate):
                        continue
                    bundle.rate, moved[bundle] = rate, None
                    for other, share in bundle.shares:
                        other.load += change * share[0]
                        if not other.queued and (other.level < UNLIMITED or other.load + other.cost > other.capacity):
                            other.queued = True
                            if (expected := _expected(other)) < reached:
                                unsettled.append(other)
                            else:
                                heappush(queue, (expected, next(order), other))
                pipe.queued = False
        for bundle in moved:
            bundle.advance()
            bundle.set_level(bundle.rate)
        moved.clear()


def _expected(pipe: Pipe) -> int:
    """Roughly its next level. A crowded pipe that was not full comes last, when it mostly proves to have room."""
    if pipe.level < UNLIMITED:
        return pipe.level
    return pipe.capacity // pipe.cost if 0 < len(pipe.bundles) < CROWD else UNLIMITED

"""Gossip learning: Ormandi, Hegedus and Jelasity, 2013, and Hegedus, Danner and Jelasity, DAIS 2019."""

from collections.abc import Iterable
from typing import Literal

from netfl.engine.clock import Phase, Process, Timer
from netfl.engine.learner import Handle
from netfl.engine.time import ticks
from netfl.protocols.copies import Copy
from netfl.protocols.nodes import Node, Serverless, Swarm
from netfl.scenario.settings import Count
from netfl.scenario.units import Duration


class Gossiper(Node):
    def __init__(self, swarm: Swarm, device: int) -> None:
        super().__init__(swarm, device)
        assert isinstance(swarm.protocol, Gossip)
        self._rules = swarm.protocol
        self._arrivals: list[Copy] = []
        self._next = int(ticks(self._rules.period or 0) * swarm.draws.uniform(device))  # staggered

    def turn(self) -> Process:
        if self._next > self.now:
            alarm = Timer(self.world.clock, self._next - self.now, Phase.START, self.wake)
            yield from self.until(lambda: alarm.callbacks is None)
            alarm.cancel()
        if self.present:
            self._next = self.now + ticks(self._rules.period or 0)
            yield from super().turn()

    def _merge(self, copy: Copy) -> None:
        by_age = copy.age / (self.age + copy.age) if self.age + copy.age else 0.5
        share = {"age": by_age, "mean": 0.5, "replace": 1.0}[self._rules.merge]
        self.age = copy.age if self._rules.merge == "replace" else max(self.age, copy.age)
        self.model = self.world.learner.average([self.model, copy.take()], [1 - share, share])

    def start_from(self, pulled: list[Copy]) -> tuple[Handle, float]:
        if self._arrivals:
            for copy in self._arrivals:
                self._merge(copy)
            self._arrivals = []
            self.adopt(self.model)
        return self.model, 0

    def targets(self) -> Iterable[Node]:
        return self.draw(self._rules.fanout, self.neighbours)

    def pushed(self, copy: Copy) -> None:
        if copy.arrived and isinstance(peer := copy.receiver, Gossiper):
            peer._arrivals.append(copy)


class Gossip(Serverless):
    """No server and no waiting. A node merges the models that have arrived, trains, and pushes to a random
    neighbour."""

    node = Gossiper

    kind: Literal["gossip"] = "gossip"
    merge: Literal["age", "mean", "replace"] = "age"
    """Weighted by the samples behind each model, the plain mean, or adopting the newcomer."""
    fanout: Count = 1
    """Online neighbours that get each model."""
    period: Duration | None = None
    """The least time between the starts of a node's turns. The first are staggered. Default: no pause."""

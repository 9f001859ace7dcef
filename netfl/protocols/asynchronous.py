"""Asynchronous training."""

from array import array
from random import Random
from typing import Literal

from netfl.engine.clock import Phase, Process, Timer
from netfl.engine.learner import Rule
from netfl.engine.log import Outcome
from netfl.engine.random import Stream
from netfl.protocols.server import Protocol, Server
from netfl.protocols.task import Task
from netfl.protocols.world import World
from netfl.scenario.settings import Count, Whole


class Async(Protocol):
    """No waiting: the server keeps tasks open, and applies or buffers each update as it arrives."""

    counts_devices = ("concurrency",)

    kind: Literal["async"] = "async"
    concurrency: Count | None = None
    """Tasks open at once. Default: all devices."""
    max_staleness: Whole | None = None
    """An update that is more rounds old than this is discarded as `stale`."""

    def run(self, world: World, rule: Rule) -> Process:
        server = Server(world, rule, self.aggregation_time)
        places = Places(server, self.concurrency or world.fleet.size)
        buffer = []
        while True:
            task = yield server.inbox.get()
            if self.max_staleness is not None and task.staleness > self.max_staleness:
                task.settle(Outcome.STALE)
            else:
                buffer.append(task)
                if len(buffer) == rule.updates_per_step:
                    yield from server.aggregate(buffer)
                    buffer = []
            places.release(task.device)


class Places:
    """Gives each free place to an idle device drawn uniformly, after all else that happens at that instant."""

    def __init__(self, server: Server, count: int) -> None:
        self._server, self._free = server, count
        self._idle = array("q", server.world.eligible.tobytes())
        self._random = Random(Stream(server.world.fleet.seed, "selection").bits()).random
        self._filling: Timer | None = Timer(server.world.clock, 0, Phase.START, self._fill)

    def release(self, device: int) -> None:
        self._idle.append(device)
        self._free += 1
        self._filling = self._filling or Timer(self._server.world.clock, 0, Phase.START, self._fill)

    def _fill(self, _: object) -> None:
        self._filling, idle = None, self._idle
        while self._free and idle:
            drawn = int(self._random() * len(idle))
            idle[drawn], idle[-1] = idle[-1], idle[drawn]
            self._free -= 1
            Task(self._server, idle.pop()).order_training()

"""Synchronous rounds."""

from itertools import islice
from typing import Annotated, Literal, Self

from pydantic import model_validator

from netfl.engine.clock import Clock, Phase, Process, Timer, ticks
from netfl.engine.learner import Rule
from netfl.engine.log import Outcome
from netfl.engine.random import Stream
from netfl.errors import InputError
from netfl.protocols.selection import SELECTIONS, Selection, SelectionBySize, UniformSelection
from netfl.protocols.server import Protocol, Server
from netfl.protocols.task import Task
from netfl.protocols.world import World
from netfl.scenario.settings import Count, Kinds
from netfl.scenario.units import Delay, Duration


class Sync(Protocol):
    """Rounds: the server invites devices, waits for them, and aggregates."""

    counts_devices = ("clients_per_round", "invite")

    kind: Literal["sync"] = "sync"
    clients_per_round: Count | None = None
    """Updates that a round waits for. Default: all devices."""
    invite: Count | None = None
    """Over-selection: invite this many, take the first `clients_per_round`, and cut the rest as `surplus`."""
    selection: Annotated[Selection, Kinds(*SELECTIONS)] = UniformSelection()
    """How devices are drawn."""
    deadline: Duration | None = None
    """Measured from the round's start."""
    stragglers: Literal["drop", "partial"] | None = None
    """At the deadline, `drop` (the default) cuts every open task; `partial` has devices upload their whole steps."""
    grace: Delay | None = None
    """With `partial`: further time for uploads. Default: the deadline again."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.deadline is None:
            self.refuse("stragglers", "grace", because="without a deadline")
        if self.stragglers != "partial":
            self.refuse("grace", because='unless stragglers = "partial"')
        if self.clients_per_round is None:
            self.refuse("invite", *["selection"] * self.draws_by_size, because="without clients_per_round")
        elif self.invite and self.invite < self.clients_per_round:
            raise InputError(f"must be at least clients_per_round, which is {self.clients_per_round}", "invite")
        return self

    @property
    def draws_by_size(self) -> bool:
        return isinstance(self.selection, SelectionBySize)

    def check_fleet(self, devices: int) -> None:
        super().check_fleet(devices)
        if self.draws_by_size and (self.invite or self.clients_per_round) == devices:
            raise InputError("has no effect when every device is invited", "protocol.selection")

    def run(self, world: World, rule: Rule) -> Process:
        server, draws = Server(world, rule, self.aggregation_time), Stream(world.fleet.seed, "selection")
        while True:
            yield Timer(world.clock, 0, Phase.START)
            ranked = self.selection.rank(world.eligible, world.workload.samples, draws.generator(server.round))
            tasks = [Task(server, device) for device in sorted(islice(ranked, self.invite or self.clients_per_round))]
            if self.deadline:
                world.clock.process(self._enforce(self.deadline, world.clock, tasks))
            updates = []
            for _ in tasks:
                task = yield server.inbox.get()
                if task.arrived:
                    updates.append(task)
                    if len(updates) == self.clients_per_round:
                        for other in tasks:
                            other.cut(Outcome.SURPLUS)
            tasks.clear()  # a deadline that is still to come has nothing to hold on to
            yield from server.aggregate(updates)

    def _enforce(self, deadline: float, clock: Clock, tasks: list[Task]) -> Process:
        yield Timer(clock, ticks(deadline), Phase.DEADLINE)
        if self.stragglers == "partial":
            for task in tasks:
                task.hand_in()
            yield Timer(clock, ticks(deadline if self.grace is None else self.grace), Phase.DEADLINE)
        for task in tasks:
            task.cut(Outcome.LATE)

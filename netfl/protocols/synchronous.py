"""Synchronous rounds."""

from itertools import islice
from typing import Annotated, Literal, Self

import numpy as np
import simpy
from numpy.typing import NDArray
from pydantic import model_validator

from netfl.engine.clock import Clock, Phase, Process, Timer
from netfl.engine.learner import Rule
from netfl.engine.log import Outcome
from netfl.engine.random import Stream
from netfl.engine.time import NEVER, ticks
from netfl.errors import InputError
from netfl.protocols.selection import SELECTIONS, Selection, SelectionBySize, UniformSelection
from netfl.protocols.server import Protocol, Server
from netfl.protocols.task import Task
from netfl.protocols.world import World
from netfl.scenario.settings import Count, Kinds
from netfl.scenario.units import Delay, Duration


class Rounds(Protocol):
    """How a server runs one round."""

    counts_devices = ("clients_per_round", "invite")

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
        if not self.has_deadline:
            self.refuse("stragglers", "grace", because="without a deadline")
        if self.stragglers != "partial":
            self.refuse("grace", because='unless stragglers = "partial"')
        if self.clients_per_round is None:
            self.refuse("invite", *["selection"] * self.draws_by_size, because="without clients_per_round")
        elif self.invite and self.invite < self.clients_per_round:
            raise InputError(f"must be at least clients_per_round, which is {self.clients_per_round}", "invite")
        return self

    @property
    def has_deadline(self) -> bool:
        return self.deadline is not None

    @property
    def draws_by_size(self) -> bool:
        return isinstance(self.selection, SelectionBySize)

    def updates_per_round(self, rule: Rule, devices: int) -> int:
        return self.clients_per_round or devices

    def check_fleet(self, devices: int) -> None:
        super().check_fleet(devices)
        if self.draws_by_size and (self.invite or self.clients_per_round) == devices:
            raise InputError("has no effect when every device is invited", "protocol.selection")

    def start_round(self, server: Server, devices: NDArray[np.int64], rng: np.random.Generator) -> list[Task]:
        """Invite among the devices that are online: all of them, if they are too few."""
        availability, samples = server.world.availability, server.world.workload.samples
        if (wanted := self.invite or self.clients_per_round) is None:
            chosen = list(filter(availability.online, availability.not_known_offline(devices).tolist()))
        else:
            # One ranking of the whole fleet pairs the variants' cohorts. When most devices are offline, reading on
            # would cost a pass over them all, so the rest is drawn from those not known to be.
            ranked = islice(self.selection.rank(devices, samples, rng), tries := 16 * wanted + 256)
            chosen = list(islice(filter(availability.online, ranked), wanted))
            if len(chosen) < wanted and len(devices) > tries:
                others = np.setdiff1d(availability.not_known_offline(devices), chosen, assume_unique=True)
                chosen += islice(
                    filter(availability.online, self.selection.rank(others, samples, rng)), wanted - len(chosen)
                )
        return [Task(server, device) for device in sorted(chosen)]

    def finish_round(self, server: Server, tasks: list[Task]) -> Process:
        deadlines, updates = self._deadlines(server.world.clock, tasks), []
        try:
            for _ in tasks:
                task = yield server.inbox.get()
                if task.arrived:
                    updates.append(task)
                    if len(updates) == self.clients_per_round:
                        for other in tasks:
                            other.cut(Outcome.SURPLUS)
        finally:
            for deadline in deadlines:
                deadline.cancel()
        yield from server.aggregate(updates)

    def _deadlines(self, clock: Clock, tasks: list[Task]) -> list[Timer]:
        def hand_in(_: object) -> None:
            for task in tasks:
                task.hand_in()

        def cut(_: object) -> None:
            for task in tasks:
                task.cut(Outcome.LATE)

        if self.deadline is None:
            return []
        deadline = ticks(self.deadline)
        if self.stragglers != "partial":
            return [Timer(clock, deadline, Phase.DEADLINE, cut)]
        grace = deadline if self.grace is None else ticks(self.grace)
        return [Timer(clock, deadline, Phase.DEADLINE, hand_in), Timer(clock, deadline + grace, Phase.DEADLINE, cut)]


class Sync(Rounds):
    """Rounds: the server invites devices, waits for them, and aggregates."""

    kind: Literal["sync"] = "sync"

    def run(self, world: World, rule: Rule) -> Process:
        server, draws = Server(world, rule, self), Stream(world.fleet.seed, "selection")
        while True:
            yield from until_online(world, world.eligible)
            yield from self.finish_round(
                server, self.start_round(server, world.eligible, draws.generator(server.round))
            )


def until_online(world: World, devices: NDArray[np.int64]) -> Process:
    """Wait until tasks may start and at least one of the devices is online."""
    yield Timer(world.clock, 0, Phase.START)
    while not world.anyone_online(devices):
        back = world.availability.first_return(devices)
        yield simpy.Event(world.clock) if back == NEVER else Timer(world.clock, back - world.clock.now, Phase.START)

"""A server: it holds a model, hands out tasks, and applies their updates."""

from collections.abc import Sequence
from typing import ClassVar

from netfl.engine.clock import Inbox, Phase, Process, Timer, ticks
from netfl.engine.learner import Rule
from netfl.engine.log import Outcome
from netfl.errors import InputError
from netfl.protocols.task import Task
from netfl.protocols.world import World
from netfl.scenario.settings import Settings
from netfl.scenario.units import Delay


class Server:
    def __init__(self, world: World, rule: Rule, aggregation_time: float) -> None:
        self.world, self.rule = world, rule
        self.model = world.model
        self.round = 0  # rounds completed
        self.accepted = 0  # updates applied
        self.inbox = Inbox(world.clock)  # tasks that have ended
        self._aggregation_ticks = ticks(aggregation_time)

    def aggregate(self, updates: Sequence[Task]) -> Process:
        """End a round. Without updates the model stays, and the round still counts."""
        if updates:
            if self._aggregation_ticks:
                yield Timer(self.world.clock, self._aggregation_ticks, Phase.APPLY)
            weights = self.rule.weigh(updates)
            self.model = self.world.learner.aggregate(self.model, updates, weights)
            for task, weight in zip(updates, weights, strict=True):
                task.settle(Outcome.AGGREGATED, weight)
            self.accepted += len(updates)
        self.round += 1
        self.world.publish(self.model, self.round, self.accepted)


class Protocol(Settings):
    counts_devices: ClassVar[tuple[str, ...]] = ()  # keys that cannot exceed the fleet

    kind: str
    aggregation_time: Delay = 0.0
    """Time that the server needs for each change of its model."""

    @property
    def draws_by_size(self) -> bool:
        return False

    def check_fleet(self, devices: int) -> None:
        for key in self.counts_devices:
            if (wanted := getattr(self, key)) and wanted > devices:
                raise InputError(f"is {wanted}, but the fleet has only {devices}", f"protocol.{key}")

    def run(self, world: World, rule: Rule) -> Process:
        raise NotImplementedError

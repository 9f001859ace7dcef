"""A server: it holds a model, hands out tasks, and applies their updates."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from netfl.engine.clock import Inbox, Phase, Process, Timer
from netfl.engine.learner import Rule
from netfl.engine.log import Outcome
from netfl.engine.time import ticks
from netfl.errors import InputError
from netfl.network.layout import Site
from netfl.protocols.task import Task
from netfl.protocols.world import World
from netfl.scenario.settings import Settings
from netfl.scenario.units import Delay


class Protocol(Settings):
    counts_devices: ClassVar[tuple[str, ...]] = ()  # keys that cannot exceed the fleet

    kind: str
    aggregation_time: Delay = 0.0
    """Time that a server needs for each change of its model."""
    detection_delay: Delay = 0.0
    """Time until the server learns that a task was lost."""

    @property
    def draws_by_size(self) -> bool:
        return False

    @property
    def sites(self) -> list[Site]:
        """The edge servers that it needs."""
        return []

    def updates_per_round(self, rule: Rule, devices: int) -> int:
        return rule.updates_per_step

    def check_fleet(self, devices: int) -> None:
        for key in self.counts_devices:
            if (wanted := getattr(self, key)) and wanted > devices:
                raise InputError(f"is {wanted}, but the fleet has only {devices}", f"protocol.{key}")

    def check_regions(self, sizes: list[int]) -> None:
        """Given how many devices each edge server has."""

    def run(self, world: World, rule: Rule) -> Process:
        raise NotImplementedError


class Server:
    def __init__(self, world: World, rule: Rule, protocol: Protocol) -> None:
        self.world, self.rule = world, rule
        self.model = world.model
        self.round = 0  # rounds completed
        self.accepted = 0  # updates applied
        self.inbox = Inbox(world.clock)  # tasks that have ended
        self._aggregation_ticks = ticks(protocol.aggregation_time)
        self.detection_ticks = ticks(protocol.detection_delay)

    def aggregate(self, updates: Sequence[Task]) -> Process:
        """End a round. Without updates the model stays, and the round still counts."""
        weights = []
        if updates:
            yield from self.take_time()
            weights = self.rule.weigh(updates)
            self.model = self.world.learner.aggregate(self.model, updates, weights)
        self.conclude(zip(updates, weights, strict=True))

    def take_time(self) -> Process:
        """What a change of the model costs."""
        if self._aggregation_ticks:
            yield Timer(self.world.clock, self._aggregation_ticks, Phase.APPLY)

    def conclude(self, applied: Iterable[tuple[Task, float]]) -> None:
        """The model now holds these updates, at these weights."""
        for task, weight in applied:
            task.settle(Outcome.AGGREGATED, weight)
            self.accepted += 1
        self.round += 1
        self.world.publish(self.model, self.round, self.accepted)

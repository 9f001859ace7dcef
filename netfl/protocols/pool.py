"""What a server knows of its devices, and what it can do to find out more. A selection sees nothing else."""

from array import array
from collections.abc import Generator, Iterable, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import simpy
from numpy.typing import NDArray

from netfl.devices.compute import nominal_seconds
from netfl.engine.clock import Phase, Timer
from netfl.engine.learner import Handle, NeedsTraining
from netfl.engine.log import Outcome
from netfl.engine.time import SECOND
from netfl.errors import InputError
from netfl.protocols.task import Probe, Task
from netfl.protocols.world import World

if TYPE_CHECKING:
    from netfl.protocols.selection import Selection
    from netfl.protocols.server import Server
    from netfl.protocols.synchronous import Rounds

Devices = NDArray[np.int64]


class Pool:
    server: "Server"
    rng: np.random.Generator
    wanted: int  # devices to choose now

    def __init__(self, world: World, selection: "Selection") -> None:
        self._world, self.selection, self._listens = world, selection, selection.listens
        self.learner = world.learner
        self.state: dict[Any, Any] = {}  # the selection's own. A resumed run rebuilds it, so it may hold anything.
        # Of each device's latest task that has ended. For one that never arrived, the time until the server gave up.
        self.durations_s: dict[int, float] = {}
        self.last_round: dict[int, int] = {}  # counted from 1
        self.probed: dict[int, tuple[Handle]] = {}  # the devices that hold the server's model
        self.round = 0  # those before this one; under `async`, the changes of the model
        self._reports: dict[int, Mapping[str, float]] = {}
        self._unread: dict[int, tuple[Handle, int]] = {}
        self._rounds: Rounds | None = None

    def begin(self, rng: np.random.Generator, wanted: int, rounds: "Rounds | None") -> None:
        self.round += self._rounds is not None
        self.rng, self.wanted, self._rounds = rng, wanted, rounds

    @property
    def time_s(self) -> float:
        return self._world.clock.now / SECOND

    @property
    def samples(self) -> NDArray[np.int64]:
        """By device."""
        return self._world.workload.samples

    @cached_property
    def declared_s(self) -> NDArray[np.float64]:
        """By device: a task's time on an idle network, had the device declared its speeds."""
        work = self._world.workload
        return nominal_seconds(self._world.fleet, work, work.steps, work.batch)

    @property
    def reports(self) -> Mapping[int, Mapping[str, float]]:
        """From each device's latest update that arrived: its mean training `loss`, its mean `squared_loss`, and the
        `samples` that it trained on."""
        if unread := self._unread:
            values = self.values([handle for handle, _ in unread.values()])
            for (device, (_, samples)), report in zip(unread.items(), values, strict=True):
                self._reports[device] = {**report, "samples": samples}
            unread.clear()
        return self._reports

    def values(self, handles: list[Handle]) -> list[Any]:
        try:
            return self.learner.values(handles)
        except NeedsTraining:
            problem = f"{self.selection.kind} needs learned numbers, so the run cannot be timing-only"
            raise InputError(problem, "protocol.selection") from None

    def observe(self, task: Task) -> None:
        if self.selection.remembers:
            self.durations_s[task.device] = self.time_s - task.start / SECOND
            self.last_round[task.device] = self.round + 1
            if self._listens and task.arrived and not task.withheld:
                self.learner.keep_up(report := self.learner.report(task.result))
                self._unread[task.device] = report, task.trained_samples
            self.selection.observe(task, self)

    def uploads(self, task: Task) -> bool:
        return self.selection.uploads(task, self)

    def predict(self, task: Task) -> bool:
        return self.selection.predict(task, self)

    def online(self, devices: Devices) -> list[int]:
        availability = self._world.availability
        return list(filter(availability.online, availability.not_known_offline(devices).tolist()))

    def first_online(self, ranked: Iterable[int], count: int) -> list[int]:
        return list(islice(filter(self._world.availability.online, ranked), count))

    def _ranked(self, devices: Devices) -> Iterable[int]:
        ranked = self.selection.rank(devices, self)
        if not self.selection.python:
            return ranked
        ranked = list(dict.fromkeys(map(int, ranked)))
        for stranger in np.setdiff1d(ranked, devices)[:1]:
            raise InputError(
                f"{self.selection.kind} ranked device {stranger}, which it was not given", "protocol.selection"
            )
        return ranked

    def choose(self, devices: Devices) -> list[int]:
        """The first `wanted` of the ranking that are online: all of them, if they are too few."""
        if self.selection.remembers:
            return self.first_online(self._ranked(np.array(self.online(devices), np.int64)), self.wanted)
        # One ranking of the whole fleet pairs the variants' cohorts. When most devices are offline, reading on
        # would cost a pass over them all, so the rest is drawn from those not known to be.
        chosen = self.first_online(islice(self._ranked(devices), tries := 16 * self.wanted + 256), self.wanted)
        if len(chosen) < self.wanted and len(devices) > tries:
            others = np.setdiff1d(self._world.availability.not_known_offline(devices), chosen, assume_unique=True)
            chosen += self.first_online(self._ranked(others), self.wanted - len(chosen))
        return chosen

    def pick(self, idle: "array[int]") -> int | None:
        """Under `async`: the place in `idle` of the device for a free place."""
        self.round = self.server.round
        if (place := self.selection.pick(idle, self)) is not None:
            return place
        device = next(iter(self._ranked(np.sort(idle))), None)
        return None if device is None else idle.index(device)

    def probe(
        self, devices: Iterable[int], one_batch: bool = False, model: Handle = None
    ) -> Generator[simpy.Event, Any, dict[int, float]]:
        """`losses = yield from pool.probe(devices)`: each online one downloads the server's model, or another, and
        reports its loss. That takes their time, and the round's deadline applies to it anew. Some may not answer."""
        server, own = self.server, self.server.model
        assert self._rounds
        server.model = own if model is None else model
        online = sorted(filter(self._world.availability.online, set(map(int, devices))))
        probes: list[Task] = [Probe(server, device, one_batch) for device in online]
        server.model = own
        answers = yield from self._rounds.collect(server, probes)
        losses = dict(
            zip((task.device for task in answers), self.values([task.result for task in answers]), strict=True)
        )
        self.probed = (
            self.probed | {task.device: (task.received,) for task in answers} if model is None else self.probed
        )
        yield from self._discard(answers)
        return losses

    def trial(self, devices: Iterable[int]) -> Generator[simpy.Event, Any, Handle]:
        """A round whose model, the plain mean, is returned and not applied."""
        assert self._rounds
        held = self.probed
        updates = yield from self._rounds.collect(self.server, self._rounds.start(self.server, sorted(devices)))
        self.probed, model = held, self.server.model
        model = self.learner.updated(model, *(task.result for task in updates)) if updates else model
        yield from self._discard(updates)
        return model

    def _discard(self, tasks: list[Task]) -> Generator[simpy.Event, Any, None]:
        for task in tasks:
            task.settle(Outcome.PROBE)
        yield Timer(self._world.clock, 0, Phase.START)

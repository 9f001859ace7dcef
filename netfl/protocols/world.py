"""Everything that the tasks of one run share."""

from array import array
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from netfl.devices.availability import Availability
from netfl.devices.compute import Compute, Workload
from netfl.devices.energy import Energy
from netfl.devices.fleet import Fleet
from netfl.engine.clock import Clock, Phase, Timer
from netfl.engine.learner import Handle, Learner, Score
from netfl.engine.log import Outcome, TaskLog
from netfl.engine.monitor import Evaluation, Monitor, Status, Stop
from netfl.network.channels import Channels
from netfl.network.layout import Layout
from netfl.network.routing import Network
from netfl.network.transfers import Transfer
from netfl.protocols.task import Task

PATIENCE = 100_000  # tasks in a row without an update before a run is stalled; twice the fleet, if that is more
BACKLOG = 4096  # updates whose arithmetic may wait for the next evaluation


class World:
    def __init__(
        self,
        fleet: Fleet,
        workload: Workload,
        layout: Layout,
        channels: Channels | None,
        learner: Learner,
        stop: Stop,
        evaluation: Evaluation,
        progress: Callable[[float], None],
    ) -> None:
        self.fleet, self.workload, self.layout, self.learner = fleet, workload, layout, learner
        self.channels = channels
        self.clock, self.log = Clock(), TaskLog()
        self.compute = Compute(fleet, workload)
        self.network = Network(self.clock, layout, fleet)
        self.availability, self.energy = Availability(self.clock, fleet), Energy(self.clock, fleet)
        self.monitor = Monitor(self.clock, stop, evaluation.every, self._measure, progress)
        self.eligible = np.flatnonzero(workload.samples)  # a device without samples gets no task
        self.model: Handle = learner.initial()  # the model that is evaluated
        self.bytes = [0, 0]  # down and up, in transfers that have ended
        self.relays: dict[Transfer, None] = {}  # open transfers between servers
        self.relayed_bytes = 0
        self.stall = ""  # who waited for what, if the run stalled
        self._round = self._updates = self._flushed = 0
        self._unsettled: dict[Task, None] = {}
        self._started = array("q", bytes(8 * fleet.size))
        self._fruitless: list[Outcome] = []
        self._patience = max(PATIENCE, 2 * fleet.size)

    def run(self) -> None:
        self.monitor.start()
        self.clock.advance()
        if self.clock.stop_reason is None:
            self._give_up(self._waiting())
            self.clock.advance()
        for transfer in list(self.relays):
            self.close_relay(transfer)
        for task in list(self._unsettled):
            if task.arrived:
                task.settle(Outcome.UNFINISHED)
            else:
                task.cut(Outcome.UNFINISHED)

    def _waiting(self) -> str:
        if stranded := self.network.stranded():
            return f"the server could not go on: {stranded}"
        flat = np.count_nonzero(self.energy.charge < self.fleet.battery * 1e-6)
        batteries = f", {flat:,} of them with a flat battery" if flat else ""
        return f"the server waited for a device, but all {len(self.eligible):,} are offline for good{batteries}"

    def anyone_online(self, devices: NDArray[np.int64]) -> bool:
        online = self.availability.online
        return any(map(online, devices[:64].tolist())) or any(map(online, self.availability.not_known_offline(devices)))

    def close_relay(self, transfer: Transfer) -> None:
        del self.relays[transfer]
        self.relayed_bytes += transfer.drained_bytes()

    def open(self, task: Task, device: int) -> int:
        """Returns how many tasks the device has had before, which keys this task's random draws."""
        self._unsettled[task] = None
        self._started[device] += 1
        return self._started[device] - 1

    def close(self, task: Task, outcome: Outcome) -> None:
        del self._unsettled[task]
        if outcome is Outcome.AGGREGATED:
            self._fruitless.clear()
            return
        self._fruitless.append(outcome)
        if len(self._fruitless) == self._patience:
            fates = ", ".join(f"{n:,} {fate.name.lower()}" for fate, n in Counter(self._fruitless).most_common())
            self._give_up(
                f"the server waited for an update, but {self._patience:,} tasks in a row brought none: {fates}"
            )

    def _give_up(self, why: str) -> None:
        def stop(_: object) -> None:
            self.stall = why
            self.monitor.end("stalled")

        Timer(self.clock, 0, Phase.STOP, stop)

    def publish(self, model: Handle, rounds: int, updates: int) -> None:
        """A round has ended, and this is now the model to evaluate."""
        self.model, self._round, self._updates = model, rounds, updates
        if updates - self._flushed >= BACKLOG:
            self._flush()
        self.monitor.round_ended(rounds)

    def _flush(self) -> None:
        self._flushed = self._updates
        self.learner.flush(self.model, (task.result for task in self._unsettled if task.result is not None))

    def _measure(self) -> tuple[Score, Status]:
        self._flush()
        sizes = self.bytes.copy()
        for task in self._unsettled:
            if task.transfer:
                sizes[task.compute_end is not None] += task.on_own_link(task.transfer.drained_bytes())
        down, up = sizes
        joules = self.energy.spent
        if self.energy.metered:
            joules += sum(task.meter.joules() for task in self._unsettled if task.meter and task.end is None)
        return self.learner.score(self.model), Status(self._round, self._updates, up, down, joules)

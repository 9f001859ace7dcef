"""A task: download, compute, upload.

It advances by callbacks, not as a SimPy process, because a run may hold millions of them.
"""

from math import nan
from typing import TYPE_CHECKING

from netfl.devices.energy import Meter
from netfl.engine.clock import Phase, Timer
from netfl.engine.learner import Handle
from netfl.engine.log import Outcome
from netfl.engine.time import NEVER, SECOND
from netfl.network.channels import Message
from netfl.network.transfers import Transfer

if TYPE_CHECKING:
    from netfl.protocols.server import Server


class Task:
    """For a device that is online. It goes to its server's inbox when the server learns that it has ended."""

    def __init__(self, server: "Server", device: int) -> None:
        self._server, self._world = server, (world := server.world)
        self.device, self.number = device, world.open(self, device)
        self.samples: int = world.workload.samples.item(device)
        self.steps: int = world.workload.steps.item(device)
        self.base, self.round, self._accepted = server.model, server.round, server.accepted
        self.result: Handle = None
        self.staleness = 0
        self.arrived = False
        self.start = now = world.clock.now
        self.download_end: int | None = None
        self.compute_end: int | None = None
        self.end: int | None = None
        self._pace = world.compute.pace(device, self.number)
        self._bytes = [0, 0]  # down, up
        self._computing: Timer | None = None
        self._detection: Timer | None = None
        leaves = world.availability.until(device)
        self._departure = (
            None if leaves == NEVER else Timer(world.clock, leaves - now, Phase.DEPART + device, self._lose)
        )
        self.meter = Meter(world.energy, device, self._lose) if world.energy.metered else None
        self._down = world.channels.message(device, self.number, False, self.round, now) if world.channels else None
        self._up: Message | None = None
        self._received = self.base
        self.transfer: Transfer | None = world.network.send(
            device, False, world.workload.message_bytes, self._downloaded, self._down
        )

    def order_training(self) -> None:
        """Called early by a protocol that never shortens a task, so that a batch may take the order along."""
        self.result = self._world.learner.train(self._received, self.device, self.number, self.steps, self._accepted)

    def _downloaded(self, _: object) -> None:
        world, device = self._world, self.device
        if message := self._down:
            if message.lost:
                return self._lose(None)
            if message.codings:
                self._received, self.result = world.learner.carry(self.base, message), None
        self._count(world.workload.message_bytes)
        self.download_end = world.clock.now
        if self.meter:
            self.meter.next_phase()
        duration = world.compute.duration(device, self._pace, self.steps)
        if world.compute.may_fail and (share := world.compute.fails_at(device, self.number)) < 1:
            self._computing = Timer(world.clock, int(share * duration) or 1, Phase.DEPART + device, self._lose)
        else:
            self._computing = Timer(world.clock, duration, Phase.ARRIVE + device, self._computed)

    def _computed(self, _: object = None) -> None:
        world = self._world
        self._computing, self.compute_end = None, world.clock.now
        if self.meter:
            self.meter.next_phase()
        if self.result is None:
            self.order_training()
        if world.channels:
            self._up = world.channels.message(self.device, self.number, True, self.round, world.clock.now)
        size = self._up.size if self._up else world.workload.message_bytes
        self.transfer = world.network.send(self.device, True, size, self._uploaded, self._up)

    def _uploaded(self, _: object) -> None:
        if message := self._up:
            if message.lost:
                return self._lose(None)
            self.result = self._world.learner.carry(self.result, message)
        self._count(message.size if message else self._world.workload.message_bytes)
        self._end()
        self.arrived, self.staleness = True, self._server.round - self.round
        self._server.inbox.deliver(self)

    def on_own_link(self, drained: int) -> int:
        message = self._up or self._down
        return message.on_own_link(drained) if message else drained

    def _count(self, drained: int) -> None:
        up, size = self.compute_end is not None, self.on_own_link(drained) if self._down else drained
        self.transfer = None
        self._bytes[up] = size
        self._world.bytes[up] += size

    def _end(self) -> None:
        self.end = self._world.clock.now
        if self._departure:
            self._departure.cancel()
        if self.meter and self.meter.close():
            self._world.availability.retire(self.device)

    def _stop_computing(self) -> None:
        if self.download_end is None:
            self.steps = 0
        elif self._computing:
            self._computing.cancel()
            self._computing = None
            elapsed = self._world.clock.now - self.download_end
            self.steps = self._world.compute.steps_within(self.device, self._pace, elapsed)

    def hand_in(self) -> None:
        """Upload the whole steps done so far. With none, the task is late."""
        if self.end is None and self.compute_end is None:
            self._stop_computing()
            if self.steps:
                self._computed()
            else:
                self.cut(Outcome.LATE)

    def cut(self, outcome: Outcome) -> None:
        """The server stops waiting: for a task that is open, or for a lost one that it has not missed yet."""
        if self.end is None:
            self._abort(outcome)
            self._server.inbox.put(self)
        elif self._detection:
            self._detection.cancel()
            self._detected(None)

    def _lose(self, _: object) -> None:
        self._abort(Outcome.LOST)
        self._detection = Timer(
            self._world.clock, self._server.detection_ticks, Phase.DEPART + self.device, self._detected
        )

    def _detected(self, _: object) -> None:
        self._detection = None
        self._server.inbox.put(self)

    def _abort(self, outcome: Outcome) -> None:
        self._stop_computing()
        if transfer := self.transfer:
            self._count(transfer.drained_bytes())
            transfer.cancel()
        self._end()
        self.settle(outcome)

    def release(self) -> None:
        """Let go of its models."""
        self.base = self._received = self.result = None

    def settle(self, outcome: Outcome, weight: float = 0.0) -> None:
        """Log what became of an ended task."""
        self.release()
        for message in (self._down, self._up) if self._down else ():
            if message:
                self._world.learner.settle(message, outcome is Outcome.AGGREGATED, self.start / SECOND)
        self._world.close(self, outcome)
        self._world.log.add(
            self.device,
            self.round,
            self.start,
            -1 if self.download_end is None else self.download_end,
            -1 if self.compute_end is None else self.compute_end,
            self.end or 0,
            self.steps,
            self.staleness if self.arrived else -1,
            outcome,
            weight,
            *self._bytes,
            self.meter.joules() if self.meter else nan,
        )

"""A task: download, compute, upload.

It advances by callbacks, not as a SimPy process, because a run may hold millions of them.
"""

import math
from bisect import bisect_right
from typing import TYPE_CHECKING

from netfl.devices.energy import Meter
from netfl.engine.clock import Action, Clock, Phase, Timer
from netfl.engine.learner import FORWARD, Handle
from netfl.engine.log import Outcome
from netfl.engine.time import SECOND
from netfl.network.channels import Message
from netfl.network.transfers import Transfer

if TYPE_CHECKING:
    from netfl.protocols.server import Desk

NUMBER_BYTES = 4  # a loss or a norm. It is sent uncoded, and always arrives.


class Nothing:
    """In place of a transfer, where there is nothing to send."""

    def __init__(self, clock: Clock, device: int, arrive: Action) -> None:
        self.cancel = Timer(clock, 0, Phase.ARRIVE + device, arrive).cancel

    def drained_bytes(self) -> int:
        return 0


class Task:
    """For a device that is online. It goes to its server's inbox when the server learns that it has ended.

    After a `probe`, the device still has the model, and downloads nothing.
    """

    __slots__ = (
        *("_server", "_world", "_work", "device", "stage", "number", "samples", "steps", "passes", "_pace", "_dropped"),
        *("base", "received", "result", "round", "accepted", "staleness", "arrived", "withheld", "settled"),
        *("start", "download_end", "compute_end", "end", "_computing", "_detection", "_departure", "meter"),
        *("transfer", "_down", "_up", "_size", "_bytes_down", "_bytes_up", "_resent"),
    )
    is_probe = False

    def __init__(self, server: "Desk", device: int, probe: "tuple[Handle] | None" = None) -> None:
        self._server, self._world = server, (world := server.world)
        self.device, self.stage, self._work = device, world.stage, (work := world.workload)
        self.number = world.open_probe(self) if self.is_probe else world.open(self, device)
        self.samples: int = work.samples.item(device)
        self.steps: int = 0 if self.is_probe else work.steps.item(device)
        self.base, self.round, self.accepted = server.model, server.round, server.accepted
        self.result: Handle = None  # before the rule is asked, since the arithmetic then looks at all open tasks
        if server.rule.shapes_tasks:
            self.steps = self.steps and server.rule.steps(device, self.steps, server)
            self.base = server.rule.send(server)
        self.received = probe[0] if probe else self.base
        self.passes, self._resent = work.cost.passes, 0.0
        self.arrived = self.withheld = self.settled = self._dropped = False
        self.staleness = self._size = self._bytes_down = self._bytes_up = 0
        self.start = world.clock.now
        self.download_end: int | None = None
        self.compute_end: int | None = None
        self.end: int | None = None
        self._computing: Timer | None = None
        self._detection: Timer | None = None
        self._down: Message | None = None
        self._up: Message | None = None
        self._pace = world.compute.pace(device, self.number)
        self._departure = world.availability.departure(device, self._lose)
        self.meter = Meter(world.energy, device, self._lose) if world.energy.metered else None
        self.transfer: Transfer | None = self._download(0 if probe else work.cost.down)

    def _download(self, models: float) -> Transfer:
        if (first := self._work.cost.first_bytes) and not self._world.equipped[self.device] and not self.is_probe:
            models += first / self._work.message_bytes
        return self._send(False, models, self._downloaded)

    def _upload(self) -> Transfer:
        if self.withheld:
            self._size = NUMBER_BYTES
            return self._world.network.send(self.device, True, NUMBER_BYTES, self._uploaded, None)
        return self._send(True, self._work.cost.up, self._uploaded)

    def _send(self, up: bool, models: float, arrive: Action) -> Transfer:
        world, message = self._world, None
        self._size = self._work.message_bytes if models == 1 else round(models * self._work.message_bytes)
        if not self._size:
            return Nothing(world.clock, self.device, arrive)
        if world.channels:
            message = world.channels.message(self.device, self.number, up, self.round, world.clock.now, models)
            self._size = message.size
            self._down, self._up = (self._down, message) if up else (message, None)
        return world.network.send(self.device, up, self._size, arrive, message)

    @property
    def trained_samples(self) -> int:
        return self._work.step_samples(self.device, self.steps)

    def straggle(self, draw: float, dropped: bool) -> None:
        """Do only some of its epochs, or of its steps if they make no whole epochs."""
        epoch = -(-self.samples // self._work.batch.item(self.device))
        unit = 1 if self.steps % epoch else epoch
        self.steps, self._dropped = unit * (1 + int(draw * (self.steps // unit))), dropped

    def order_training(self) -> None:
        """May be called early, so that a batch can take the order along."""
        self.result = self._world.learner.train(self.received, self)

    def _downloaded(self, _: object) -> None:
        world, device = self._world, self.device
        if message := self._down:
            if message.lost:
                return self._lose(None)
            if message.codings:
                self.received, self.result = world.learner.carry(self.base, message), None
        self._count(self._size)
        self.download_end = world.clock.now
        if not self.is_probe:
            world.equipped[device] = True
        if self.meter:
            self.meter.next_phase()
        duration = world.compute.duration(self._work, device, self._pace, self.steps, self.passes)
        if world.compute.may_fail and (share := world.compute.fails_at(device, self.number)) < 1:
            self._computing = Timer(world.clock, int(share * duration) or 1, Phase.DEPART + device, self._lose)
        else:
            self._computing = Timer(world.clock, duration, Phase.ARRIVE + device, self._computed)

    def _duration(self, steps: int) -> int:
        return self._world.compute.duration(self._work, self.device, self._pace, steps, self.passes)

    def _computed(self, _: object = None) -> None:
        world = self._world
        self._computing, self.compute_end = None, world.clock.now
        if self.meter:
            self.meter.next_phase()
        if world.learner.trains:
            if self.result is None:
                self.order_training()
            world.learner.computed(self)
        if self._dropped:
            return self.cut(Outcome.LATE)
        self.withheld = self.is_probe or (self._server.judges_each and self._server.withholds(self))
        self.transfer = self._upload()

    def _uploaded(self, _: object) -> None:
        if message := self._up:
            if message.lost:
                return self._lose(None)
            self.result = self._world.learner.carry(self.result, message)
        self._count(self._size)
        self._end()
        self.arrived, self.staleness = True, self._server.round - self.round
        self._server.inbox.deliver(self)

    def moving(self) -> tuple[int, int]:
        """The bytes down and up that its open transfer has drained."""
        assert self.transfer
        drained = self.transfer.drained_bytes()
        if self.compute_end is None:
            return self._down.on_own_link(drained) if self._down else drained, 0
        return 0, self._up.on_own_link(drained) if self._up else drained

    def _count(self, drained: int) -> None:
        self.transfer, up = None, self.compute_end is not None
        if message := self._up if up else self._down:
            drained = message.on_own_link(drained)
            self._resent += message.resent_share * (self._world.clock.now - (self.compute_end or self.start))
        if up:
            self._bytes_up = drained
        else:
            self._bytes_down = drained
        self._world.bytes[up] += drained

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
            self._computing, self.result = None, None
            elapsed = self._world.clock.now - self.download_end
            self.steps = bisect_right(range(1, self.steps + 1), elapsed, key=self._duration)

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
        self.base = self.received = self.result = None

    def settle(self, outcome: Outcome, weight: float = 0.0) -> None:
        """Log what became of an ended task."""
        world, accepted, self.settled = self._world, outcome is Outcome.AGGREGATED, True
        self.release()
        if world.learner.trains:
            world.learner.settle(self, accepted)
        for message in filter(None, (self._down, self._up)) if world.channels else ():
            world.learner.delivered(message, accepted, self.start / SECOND)
        world.close(self, outcome)
        world.log.add(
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
            self._bytes_down,
            self._bytes_up,
            self.meter.joules() if self.meter else math.nan,
            self._resent,
        )


class Probe(Task):
    """The device scores the model on its samples, or on one batch of them, and sends back the loss."""

    is_probe = True

    def __init__(self, server: "Desk", device: int, one_batch: bool, probe: "tuple[Handle] | None" = None) -> None:
        self._has_model = probe is not None
        super().__init__(server, device, probe)
        self._scored = self._work.batch.item(device) if one_batch else None
        self.passes = FORWARD * (self._scored or self.samples) / self.samples

    def _download(self, models: float) -> Transfer:
        return super()._download(0 if self._has_model else models or 1)

    def order_training(self) -> None:
        self.result = self._world.learner.loss(self.received, self.device, self.stage, self._scored)

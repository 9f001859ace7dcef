"""How long local training takes."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from netfl.devices.fleet import Fleet
from netfl.engine.random import Stream
from netfl.engine.time import SECOND


@dataclass(frozen=True)
class Workload:
    """What a task asks of each device."""

    samples: NDArray[np.int64]
    batch: NDArray[np.int64]
    steps: NDArray[np.int64]
    flop_per_sample: float
    message_bytes: int


def seconds_for(fleet: Fleet, batch: float, flop_per_sample: float) -> NDArray[np.float64]:
    """What one step on this many samples takes each device."""
    per_sample = np.where(np.isnan(fleet.flops), fleet.sample_time, flop_per_sample / fleet.flops)
    return np.where(np.isnan(fleet.step_time), batch * per_sample, fleet.step_time)


class Compute:
    def __init__(self, fleet: Fleet, workload: Workload) -> None:
        self._fleet, self._workload = fleet, workload
        self._per_step = ~np.isnan(fleet.step_time)
        self._unit_ticks = seconds_for(fleet, 1, workload.flop_per_sample) * SECOND
        self.may_fail = any(group.failure for group in fleet.groups)
        self._failure = Stream(fleet.seed, "failure")
        self._jitter, self._slowdown = Stream(fleet.seed, "jitter"), Stream(fleet.seed, "slowdown")

    def pace(self, device: int, task: int) -> float:
        """Nanoseconds per step or per sample, during the device's `task`-th task."""
        pace: float = self._unit_ticks.item(device)
        group = self._fleet.groups[self._fleet.group.item(device)]
        if sigma := group.jitter:
            pace *= math.exp(NormalDist(-sigma * sigma / 2, sigma).inv_cdf(self._jitter.uniform(device, task)))
        if group.slowdown and self._slowdown.uniform(device, task) < group.slowdown.probability:
            pace *= group.slowdown.factor
        return pace

    def fails_at(self, device: int, task: int) -> float:
        """The share of its compute after which the task fails; 1 or more if it does not."""
        chance = self._fleet.groups[self._fleet.group.item(device)].failure
        return self._failure.uniform(device, task) / chance if chance else 1

    def duration(self, device: int, pace: float, steps: int) -> int:
        units = steps
        if not self._per_step.item(device):
            samples, batch = self._workload.samples.item(device), self._workload.batch.item(device)
            epochs, batches = divmod(steps, -(-samples // batch))  # the short batch ends an epoch
            units = epochs * samples + batches * batch
        return round(units * pace) or 1

    def steps_within(self, device: int, pace: float, elapsed: int) -> int:
        steps = range(1, self._workload.steps.item(device) + 1)
        return bisect_right(steps, elapsed, key=lambda done: self.duration(device, pace, done))

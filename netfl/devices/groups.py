"""A `[devices.NAME]` table."""

import math
from typing import Annotated, Self

from pydantic import Field, model_validator

from netfl.errors import InputError
from netfl.scenario.distributions import PerDevice, Spread
from netfl.scenario.settings import Count, Fraction, Settings
from netfl.scenario.units import Delay, Duration, Rate, Speed


class Slowdown(Settings):
    """A transient slowdown, such as throttling or a foreground app, drawn for each task."""

    probability: Fraction
    """The chance that a task is slowed."""
    factor: Annotated[float, Field(ge=1, le=1e6)]
    """How many times longer its compute then takes."""


class DeviceGroup(Settings):
    """Devices are numbered from 0 in file order. Each time and rate is a value, a list or a distribution."""

    alternatives = ("step_time", "sample_time", "flops")

    count: Count = 1
    """Devices in the group."""
    step_time: Annotated[PerDevice, Spread(Duration)] | None = None
    """Time for one step, whatever its batch holds. One of `step_time`, `sample_time` and `flops` is required."""
    sample_time: Annotated[PerDevice, Spread(Duration)] | None = None
    """Time to train on one sample."""
    flops: Annotated[PerDevice, Spread(Speed)] | None = None
    """Sustained speed. torch counts the operations of the model's forward and backward pass."""
    jitter: Annotated[float, Field(ge=0, le=5)] = 0.0
    """Each task's compute time is multiplied by a log-normal factor with mean 1 and this sigma."""
    slowdown: Slowdown | None = None
    """See below."""
    uplink: Annotated[PerDevice, Spread(Rate)] = math.inf
    """Bandwidth from the device."""
    downlink: Annotated[PerDevice, Spread(Rate)] = math.inf
    """Bandwidth to the device."""
    latency: Annotated[PerDevice, Spread(Delay)] = 0.0
    """One way, on the device's link."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if all(getattr(self, key) is None for key in self.alternatives):
            raise InputError("needs a speed: step_time, sample_time or flops")
        for key, value in self:
            if isinstance(value, list) and len(value) > self.count:
                raise InputError(f"lists {len(value)} values, but count is {self.count}", key)
        return self

"""The devices of one run. Each is a row of these arrays; an idle device costs nothing else."""

from collections.abc import Mapping

import numpy as np

from netfl.devices.groups import DeviceGroup
from netfl.engine.random import Stream
from netfl.scenario.distributions import Floats, deal


class Fleet:
    def __init__(self, groups: Mapping[str, DeviceGroup], seed: int) -> None:
        self.names, self.groups, self.seed = list(groups), list(groups.values()), seed
        self.group = np.repeat(np.arange(len(groups)), [group.count for group in self.groups])
        self.size = len(self.group)
        # The three speeds share a stream, so a device keeps its rank when a variant states speed another way.
        self.step_time, self.sample_time, self.flops = (self._draw(key, "speed") for key in DeviceGroup.alternatives)
        self.uplink, self.downlink, self.latency = (self._draw(key, key) for key in ("uplink", "downlink", "latency"))

    def _draw(self, key: str, purpose: str) -> Floats:
        """NaN for the devices whose group does not give the key."""
        u = Stream(self.seed, purpose).uniform(np.arange(self.size, dtype=np.uint64))
        if key == "flops":
            u = 1 - u
        values, first = np.full(self.size, np.nan), 0
        for group in self.groups:
            devices = slice(first, first := first + group.count)
            if (quantity := getattr(group, key)) is not None:
                values[devices] = deal(quantity, u[devices])
        return values

    def columns(self) -> dict[str, Floats]:
        return {
            "step_time_s": self.step_time,
            "sample_time_s": self.sample_time,
            "flop_per_s": self.flops,
            "uplink_bit_per_s": self.uplink,
            "downlink_bit_per_s": self.downlink,
            "latency_s": self.latency,
        }

"""The physical network: each device's access link, and the server's link, which all transfers share."""

import math
from collections.abc import Callable

from netfl.devices.fleet import Fleet
from netfl.engine.clock import Clock, ticks
from netfl.network.sharing import Link, Transfer, exact_rate
from netfl.scenario.settings import Settings
from netfl.scenario.units import Rate


class NetworkSettings(Settings):
    """A star: every device reaches the server over its own link, then over the server's."""

    server_bandwidth: Rate = math.inf
    """In each direction, shared max-min fairly."""


class Network:
    def __init__(self, clock: Clock, settings: NetworkSettings, fleet: Fleet) -> None:
        self._clock, self._fleet = clock, fleet
        shared = settings.server_bandwidth < math.inf
        self._up, self._down = (Link(clock, exact_rate(settings.server_bandwidth)) if shared else None for _ in "ud")

    def send(self, device: int, up: bool, size: int, arrive: Callable[[object], None]) -> Transfer:
        rates, link = (self._fleet.uplink, self._up) if up else (self._fleet.downlink, self._down)
        latency = ticks(self._fleet.latency.item(device))
        return Transfer(self._clock, size, exact_rate(rates.item(device)), link, latency, device, arrive)

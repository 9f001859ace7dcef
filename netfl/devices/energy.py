"""Energy: each phase of a task draws its own power for as long as it lasts."""

import math

import numpy as np

from netfl.devices.fleet import Fleet
from netfl.engine.clock import Action, Clock, Phase, Timer
from netfl.engine.time import SECOND, ticks


class Energy:
    def __init__(self, clock: Clock, fleet: Fleet) -> None:
        self.clock = clock
        self.powers = fleet.download_power, fleet.compute_power, fleet.upload_power
        known = ~np.isnan(fleet.compute_power)
        self.metered = bool(known.any())
        self.spent = 0.0 if known.all() else math.nan  # by ended tasks; a part of the fleet gives no total
        self.serving: dict[int, float] = {}  # spent outside its tasks, by a peer's radio
        self.charge = fleet.battery.copy() if self.metered else fleet.battery


class Meter:
    """Measures one task, and calls `empty` if the battery runs out during it."""

    def __init__(self, energy: Energy, device: int, empty: Action, first_phase: int = 0) -> None:
        self._energy, self._device, self._empty = energy, device, empty
        self._powers = (power.item(device) for power in energy.powers[first_phase:])
        self._joules, self._watts, self._since = 0.0, 0.0, energy.clock.now
        self._timer: Timer | None = None
        self.next_phase()

    def joules(self) -> float:
        return self._joules + self._watts * (self._energy.clock.now - self._since) / SECOND

    def next_phase(self) -> None:
        self._pause()
        self._watts = next(self._powers)
        left = self._energy.charge.item(self._device) - self._joules
        if self._watts > 0 and left < math.inf:
            delay = max(0, ticks(left / self._watts))
            self._timer = Timer(self._energy.clock, delay, Phase.DEPART + self._device, self._empty)

    def _pause(self) -> None:
        self._joules, self._watts, self._since = self.joules(), 0.0, self._energy.clock.now
        if self._timer:
            self._timer.cancel()

    def close(self) -> bool:
        """Charge the task to the battery, and say whether that is now flat: it would not last a nanosecond."""
        last_tick = self._watts / SECOND
        self._pause()
        del self._empty
        self._energy.spent += self._joules
        self._energy.charge[self._device] -= self._joules
        return self._energy.charge.item(self._device) <= last_tick

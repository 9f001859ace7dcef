"""Cho, Wang and Joshi, "Towards Understanding Biased Client Selection in Federated Learning", AISTATS 2022."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from netfl.engine.clock import Process
from netfl.errors import InputError
from netfl.protocols.pool import Devices, Pool
from netfl.protocols.selection.base import Selection, greatest_first, in_proportion, looked_up
from netfl.scenario.settings import Count


class PowerOfChoice(Selection):
    """Of some candidates drawn by size, those with the highest loss (Cho et al., 2022). `algorithm.weights` then
    defaults to `equal`."""

    by_size = learned = True

    kind: Literal["power-of-choice"] = "power-of-choice"
    candidates: Count | None = None
    """The paper's d. Default: twice as many as are invited."""
    loss: Literal["full", "batch", "last"] = "full"
    """Candidates are probed for their loss on all their samples, or on one batch. `last` probes nobody, and takes the
    training loss that each last reported, or infinity. Only `last` runs under `async`."""

    def check_protocol(self, kind: str) -> None:
        if kind == "async" and self.loss != "last":
            raise InputError('must be "last" under the async protocol, which has no rounds to probe in', "loss")

    def check_fleet(self, wanted: int, devices: int) -> None:
        if self.candidates and not wanted <= self.candidates <= devices:
            raise InputError(
                f"must be from the {wanted} invited to the fleet's {devices}", "protocol.selection.candidates"
            )

    @property
    def listens(self) -> bool:
        return self.loss == "last"

    def _candidates(self, devices: Devices, pool: Pool) -> Devices:
        ranked = in_proportion(devices, pool.samples[devices], pool.rng)
        return np.array(pool.first_online(map(int, ranked), self.candidates or 2 * pool.wanted) or ranked[:1], np.int64)

    def prepare(self, devices: Devices, pool: Pool) -> Process:
        if self.loss != "last":
            pool.state = yield from pool.probe(self._candidates(devices, pool), one_batch=self.loss == "batch")

    def rank(self, devices: Devices, pool: Pool) -> Iterable[int]:
        if self.loss != "last":
            answered = devices[np.isin(devices, list(pool.state))]
            return map(int, greatest_first(answered, looked_up(pool.state, answered, 0), pool.rng))
        candidates, reports = self._candidates(devices, pool), pool.reports
        losses = [reports[device]["loss"] if device in reports else np.inf for device in candidates.tolist()]
        return map(int, greatest_first(candidates, np.array(losses), pool.rng))

"""Lai, Zhu, Madhyastha and Chowdhury, "Oort: Efficient Federated Learning via Guided Participant Selection", OSDI 2021,
with the constants of its authors' code."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from netfl.protocols.pool import Devices, Pool
from netfl.protocols.selection.base import Selection, greatest_first, in_proportion, looked_up
from netfl.scenario.settings import Count, Fraction

CLIP_PERCENTILE, CUT_OFF, WINDOW = 98, 0.7, 5
PACER_STEP, STEADY, SURGE = 5, 0.1, 5


class Oort(Selection):
    """Exploits devices with a high loss that are fast enough, and explores untried ones (Lai et al., 2021). Under
    `async` each place explores with the chance `exploration`, and a round is a change of the model."""

    learned = True

    kind: Literal["oort"] = "oort"
    penalty: Annotated[float, Field(ge=0, le=20)] = 2.0
    """A device slower than the preferred duration T has its score multiplied by (T / t)^penalty."""
    percentile: Annotated[float, Field(gt=0, le=100)] = 10.0
    """T starts at this percentile of the known durations. The pacer moves it in steps of 5."""
    pacer_rounds: Count = 20
    """The pacer compares the utility of the last two windows of this length."""
    exploration: Fraction = 0.9
    """The share of places for untried devices, at the start."""
    exploration_decay: Fraction = 0.95
    """Multiplies it each round."""
    least_exploration: Fraction = 0.2
    """Its floor, until every device has been tried."""
    declared: bool = False
    """Devices declare their speeds, so that untried ones have the penalty too."""

    @property
    def listens(self) -> bool:
        return True

    def rank(self, devices: Devices, pool: Pool) -> Iterable[int]:
        self._pace(pool)
        durations = (
            pool.declared_s[pool.samples > 0] if self.declared else list(pool.durations_s.values()) or [math.inf]
        )
        preferred = float(np.percentile(durations, pool.state["percentile"], method="lower"))
        known = np.isin(devices, list(pool.last_round))
        tried, untried = devices[known], devices[~known]
        share = max(
            self.exploration * self.exploration_decay ** (pool.round + 1), min(self.least_exploration, self.exploration)
        )
        places = (1 - share) * pool.wanted + (pool.rng.random() if pool.wanted == 1 else 1e-9)
        places = min(max(int(places), pool.wanted - len(untried)), len(tried))
        scores = self.scores(tried, preferred, pool)
        good = scores >= (CUT_OFF * np.sort(scores)[::-1][min(places, len(tried) - 1)] if len(tried) else 0)
        exploited = in_proportion(tried[good], scores[good], pool.rng)[:places]
        pool.state["exploited"].setdefault(pool.round, []).extend(exploited.tolist())
        promise = pool.samples[untried] * (self._slowed(pool.declared_s[untried], preferred) if self.declared else 1)
        best = greatest_first(np.arange(len(untried)), promise, pool.rng)[: WINDOW * (pool.wanted - places)]
        return map(int, chain(exploited, in_proportion(untried[best], promise[best], pool.rng)))

    def _utilities(self, devices: Iterable[int], pool: Pool) -> NDArray[np.float64]:
        """0 for a device that was invited, but never heard from."""
        reports = [pool.reports.get(device, {"samples": 0, "squared_loss": 0}) for device in devices]
        sizes = np.minimum([report["samples"] for report in reports], pool.samples[list(devices)])
        return np.nan_to_num(sizes * np.sqrt([report["squared_loss"] for report in reports]), posinf=1e30)

    def scores(self, tried: Devices, preferred: float, pool: Pool) -> NDArray[np.float64]:
        if not len(tried):
            return np.empty(0)
        utility = self._utilities(tried.tolist(), pool)
        clipped = np.minimum(utility, np.percentile(utility, CLIP_PERCENTILE))
        last = np.array([pool.last_round[device] for device in tried.tolist()])
        scores = (clipped - utility.min()) / (np.ptp(utility) or 1) + np.sqrt(0.1 * math.log(pool.round + 1) / last)
        return scores * self._slowed(looked_up(pool.durations_s, tried, 0), preferred)

    def _slowed(self, durations: NDArray[np.float64], preferred: float) -> NDArray[np.float64]:
        return np.minimum(preferred / np.maximum(durations, 1e-9), 1) ** self.penalty

    def _pace(self, pool: Pool) -> None:
        """When the utility that rounds collect stands still, slower devices are let in."""
        state, window = pool.state, self.pacer_rounds
        if not state:
            state.update(percentile=self.percentile, exploited={}, collected=[0.0], checked=0)
        for round in [round for round in state["exploited"] if round < pool.round]:
            state["collected"][-1] += float(self._utilities(state["exploited"].pop(round), pool).sum())
        if pool.round // window > state["checked"]:
            state["checked"], before, now = pool.round // window, *[math.nan, *state["collected"]][-2:]
            if abs(now - before) <= STEADY * before:
                state["percentile"] = min(state["percentile"] + PACER_STEP, 100)
            elif abs(now - before) >= SURGE * before:
                state["percentile"] = max(state["percentile"] - PACER_STEP, min(PACER_STEP, self.percentile))
            state["collected"] = [now, 0.0]

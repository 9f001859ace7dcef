"""Which variant is best, and how sure that is."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from netfl.results.intervals import Interval, mean_difference
from netfl.results.variants import Problem, Variant

MISHAPS = ("failed", "diverged", "stalled")  # among the reasons for a stop


@dataclass(frozen=True)
class Measure:
    """A cost, of which less is better and ratios are compared; or, without a unit, the final value of the metric."""

    name: str
    unit: str = ""
    totals: tuple[str, ...] = ()  # of a cost to the target: the columns that sum to what the whole run spent

    def of(self, variant: Variant) -> np.ndarray:
        """For each seed. NaN where the run failed or missed the target, so that no mean can leave it out."""
        if self is PACE:
            return variant.column("time_s") / np.where((updates := variant.column("updates")) > 0, updates, np.nan)
        return variant.column(variant.problem.metric if self is FINAL else self.name)

    def spent(self, variant: Variant) -> np.ndarray:
        return np.sum([variant.column(key) for key in self.totals], axis=0)

    def lead(self, interval: Interval) -> bool:
        """Whether an interval from `advantage` shows that the first variant is better."""
        return interval.low > (1 if self.unit else 0)


TIME = Measure("time_to_target_s", "s", ("time_s",))
BYTES = Measure("bytes_to_target", "B", ("bytes_up", "bytes_down"))
ENERGY = Measure("energy_to_target_j", "J", ("energy_j",))
STAY = Measure("time_to_stay_s", "s")
UPDATES = Measure("updates_to_target", "updates")
DURATION = Measure("time_s", "s")
PACE = Measure("time_per_update_s", "s")
FINAL = Measure("final")


def paired(a: Variant, b: Variant) -> bool:
    return (a.study == b.study or a.draws == b.draws) and a.seeds == b.seeds


def advantage(variant: Variant, other: Variant, measure: Measure) -> Interval:
    """The other's cost over the variant's, as a geometric mean; or by how much the variant's metric is better."""
    if variant is other or variant.problem != other.problem or variant.failures or other.failures:
        return Interval()
    own, others = measure.of(variant), measure.of(other)
    if measure is FINAL:
        better, worse = (own, others) if variant.problem.goal == "max" else (others, own)
        return mean_difference(better, worse, paired(variant, other))
    if measure.totals and np.isnan(own).any():
        if np.isnan(others).any():
            return Interval()
        value, low, high = advantage(other, variant, measure)
        return Interval(1 / value, 1 / high, 1 / low)
    missed = np.isnan(others)
    if measure.totals and missed.any():
        # A run that missed the target needs more than it spent. One that diverged or stalled needs more than any run.
        hopeless = [run["stop_reason"] in ("diverged", "stalled") for run in other.runs]
        spent = np.maximum(measure.spent(other), np.where(hopeless, measure.spent(variant).max(), 0))
        others = np.where(missed, spent, others)
    if not ((own > 0).all() and (others > 0).all()):
        return Interval()
    rounding = _rounding_variance(variant, other) if measure.totals else 0.0
    logs = mean_difference(np.log(others), np.log(own), paired(variant, other), rounding)
    value, low, high = np.exp(logs).tolist()
    return Interval(value, low, math.inf if missed.any() else high)


def _rounding_variance(a: Variant, b: Variant) -> float:
    """Of a log ratio of costs. A time to the target is a whole number of evaluation periods, and of a server's rounds.

    The period is taken as the longest that divides the times of these evaluations, which is never too short.
    """
    seen = {time for v in (a, b) for time in np.fmin(TIME.of(v), v.column("time_s")).tolist()}
    period = math.gcd(*(round(time * 1e6) for time in seen)) / 1e6 if len(seen) > 1 else 0
    variance = 0.0
    for variant in (a, b):
        has_server = np.isnan(variant.column("consensus_distance"))
        step = np.maximum(period, has_server * variant.column("time_s") / variant.column("rounds").clip(1))
        if (reached := (times := TIME.of(variant)) > 0).any():
            variance += float(np.mean((step[reached] / times[reached]).clip(max=1) ** 2)) / 12
    return variance


class Comparison:
    """Variants against a baseline: the named one, or else the first. Of a swept variant, its best point."""

    def __init__(self, variants: list[Variant], baseline: str | None = None, by: Measure | None = None) -> None:
        self.variants = variants
        self.ran = [variant for variant in variants if variant.finished]
        self.problem = self.ran[0].problem if self.ran else Problem(None, "max", None)
        self.differences = [key for key in Problem._fields if len({getattr(v.problem, key) for v in self.ran}) > 1]
        self._real = [variant for variant in self.ran if not variant.is_bound]
        self.measure = by or self._deciding()
        named = [variant for variant in self.ran if baseline and variant.is_called(baseline)]
        self.missing_baseline = None if named else baseline
        first = (named or self._real or self.ran or variants)[0]
        candidates = [v for v in named or self._real if v.family == first.family] or [first]
        self.baseline = first if self.differences else min(candidates, key=self.standing)

    def _deciding(self) -> Measure:
        if any(variant.problem.metric for variant in self.ran):
            reached = any(np.isfinite(TIME.of(variant)).all() for variant in self._real or self.ran)
            return TIME if reached else FINAL
        ends = {(run["stop_reason"], run["rounds"]) for variant in self.ran for run in variant.finished}
        return DURATION if len(ends) == 1 and ends.pop()[0] == "rounds" else PACE

    def standing(self, variant: Variant) -> tuple[float, ...]:
        """Less is better. Those without a mean come last, by the share of seeds that have a value."""
        sign = -1 if variant.problem.goal == "max" else 1
        values, final = self.measure.of(variant), sign * FINAL.of(variant).mean()
        means = final if self.measure is FINAL else values.mean(), final
        return (~np.isfinite(values)).mean(), *(mean if np.isfinite(mean) else math.inf for mean in means)

    @cached_property
    def ranked(self) -> list[Variant]:
        """The contenders, best first. A bound is none, and neither is a variant with a failed run."""
        return [] if self.differences else sorted((v for v in self._real if not v.failures), key=self.standing)

    @cached_property
    def leader(self) -> Variant | None:
        """The best on average. It is a winner only if it has no rivals."""
        return next((v for v in self.ranked[:1] if np.isfinite(self.measure.of(v)).all()), None)

    @cached_property
    def rivals(self) -> list[Variant]:
        """The contenders that the intervals do not put behind the leader."""
        return [v for v in self.ranked[1:] if not self.measure.lead(advantage(self.ranked[0], v, self.measure))]

    @cached_property
    def measures(self) -> list[Measure]:
        """Those that apply to this study."""
        if not any(variant.problem.metric for variant in self.ran):
            return [self.measure]
        if all(variant.problem.target is None for variant in self.ran):
            return [FINAL]
        known = (m for m in (BYTES, ENERGY) if any(np.isfinite(m.of(variant)).any() for variant in self.ran))
        return [TIME, *known, FINAL]

    def gain(self, variant: Variant, measure: Measure) -> Interval:
        return advantage(variant, self.baseline, measure)

    def frame(self) -> pd.DataFrame:
        """The rows of comparison.csv: one for each variant and measure."""
        return pd.DataFrame([self._row(variant, measure) for variant in self.variants for measure in self.measures])

    def _row(self, variant: Variant, measure: Measure) -> dict[str, Any]:
        values, gain = measure.of(variant), self.gain(variant, measure)
        whole = np.isfinite(values).all()
        reasons = [run["stop_reason"] for run in variant.runs]
        return {
            "variant": variant.label,
            "measure": f"final_{variant.problem.metric or self.problem.metric}" if measure is FINAL else measure.name,
            "seeds": len(values),
            "seeds_with_value": int(np.isfinite(values).sum()),
            **{reason: reasons.count(reason) for reason in MISHAPS},
            "mean": values.mean() if whole else math.nan,
            "std": values.std(ddof=1) if whole and len(values) > 1 else math.nan,
            "baseline": self.baseline.label,
            "paired": paired(variant, self.baseline),
            **dict(zip(("gain", "gain_low", "gain_high"), gain, strict=True)),
            "winner": measure is self.measure and variant is self.leader and len(self.ranked) > 1 and not self.rivals,
        }

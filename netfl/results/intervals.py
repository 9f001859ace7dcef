"""Student's confidence intervals for the difference of two means."""

import math
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
NO_SPREAD = 1e-9  # less is rounding


class Interval(NamedTuple):
    """NaN stands for what cannot be estimated. With one infinite limit, `value` is itself only a bound."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def mean_difference(a: np.ndarray, b: np.ndarray, paired: bool, least_variance: float = 0.0) -> Interval:
    """Of mean(a) - mean(b): the paired t interval, or Welch's.

    Rounded values can agree by chance on a few seeds, so the variance of a - b is taken as `least_variance` if the
    seeds show less. One seed, or no variance at all, gives no interval.
    """
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return Interval()
    value = float(a.mean() - b.mean())
    if min(len(a), len(b)) < 2:
        return Interval(value)
    samples = [a - b] if paired else [a, b]
    parts = [max(sample.var(ddof=1), least_variance / len(samples)) / len(sample) for sample in samples]
    if (error := math.sqrt(sum(parts))) < NO_SPREAD:
        return Interval(value)
    from scipy.special import stdtrit

    freedom = error**4 / sum(part**2 / (len(sample) - 1) for part, sample in zip(parts, samples, strict=True))
    half = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * error
    return Interval(value, value - half, value + half)

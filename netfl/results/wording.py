"""Numbers and comparisons in words."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from netfl.results.comparison import (
    BYTES,
    DURATION,
    ENERGY,
    FINAL,
    PACE,
    STAY,
    TIME,
    UPDATES,
    Comparison,
    Measure,
    advantage,
    paired,
)
from netfl.results.intervals import CONFIDENCE, Interval
from netfl.results.variants import Problem, Variant

TIMES = "\N{MULTIPLICATION SIGN}"
INTERVAL = f"{CONFIDENCE:.0%} interval"
FRACTIONS = ("accuracy", "top5")  # metrics that are shown in percent
DIFFERENCES = {"goal": "direction of the metric", "evaluation": "way of evaluating"}
MOST_REMARKS = 20


def digits(value: float, like: float | None = None) -> str:
    """Three significant digits, or the decimals that `like` would get."""
    size = abs(value if like is None else like)
    if not math.isfinite(size) or size >= 1e12 or 0 < size < 1e-6:
        return f"{value:.3g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(size))) if size else 0}f}"


def prefixed(size: float, unit: str) -> tuple[float, str]:
    """The multiple of bytes or joules that suits this size."""
    power = min(int(math.log10(max(size, 1)) // 3), 5) if unit in ("B", "J") else 0
    return 1000.0**power, ("", "k", "M", "G", "T", "P")[power] + unit


def amount(values: np.ndarray, unit: str = "", spread: bool = False) -> str:
    """The mean, in percent if the unit is %, and perhaps the standard deviation."""
    if not np.isfinite(values).all():
        return "-"
    scale, unit = (0.01, unit) if unit == "%" else prefixed(values.mean(), unit)
    numbers = [values.mean() / scale] + ([values.std(ddof=1) / scale] if spread and len(values) > 1 else [])
    text = " ± ".join(digits(number, 10 if unit == "%" else numbers[0]) for number in numbers)
    return text + (unit if unit in ("", "%") else f" {unit}")


def unit_of(measure: Measure, problem: Problem) -> str:
    return measure.unit or "%" * (problem.metric in FRACTIONS)


def metric_name(problem: Problem) -> str:
    return {"top5": "top-5 accuracy", "rmse": "RMSE"}.get(problem.metric or "", problem.metric or "")


def target_name(problem: Problem) -> str:
    name, target = metric_name(problem), problem.target or 0
    return f"{target * 100:g}% {name}" if problem.metric in FRACTIONS else f"{name} {target:g}"


def measure_name(measure: Measure, comparison: Comparison) -> str:
    target = "target" if comparison.differences else target_name(comparison.problem)
    return {
        TIME: f"Time to {target}",
        STAY: f"Time to stay at {target}",
        UPDATES: f"Updates to {target}",
        BYTES: "Bytes",
        ENERGY: "Energy",
        DURATION: "Duration",
        PACE: "Time per update",
        FINAL: "Final " + ("metric" if "metric" in comparison.differences else metric_name(comparison.problem)),
    }[measure]


def gain_parts(gain: Interval, measure: Measure, problem: Problem) -> tuple[str, str]:
    """The estimate and its interval, each empty where there is none."""
    value, low, high = gain
    if math.isnan(value) or (high == math.inf and value <= 1) or (low == 0 and value >= 1):  # a bound that says nothing
        return "", ""
    if measure.unit:
        value_text, *limits = (f"{x:.2f}" if 0.1 <= x < 10 else f"{x:.2g}" if x < 1 else digits(x) for x in gain)
        value_text = "≥ " * (high == math.inf) + "≤ " * (low == 0) + value_text + TIMES
    elif problem.metric in FRACTIONS:
        value_text, *limits = (f"{x * 100:+.1f}" for x in gain)
    else:
        value_text, *limits = (f"{x:+.3g}" for x in gain)
    if math.isnan(low) or math.isnan(high):
        return value_text, ""
    return value_text, " to ".join(limits).replace("inf", "∞")


def listed(names: Sequence[str], most: int = 3, word: str = "and") -> str:
    names = [*names[: most - 1], f"{len(names) - most + 1:,} others"] if len(names) > most else names
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def answer(comparison: Comparison) -> str:
    """The study's result in a sentence. It names a winner only where the intervals put every other variant behind."""
    measure, leader = comparison.measure, comparison.leader
    if not comparison.ran:
        return "Every run failed."
    if comparison.differences:
        differing = [DIFFERENCES.get(key, key) for key in comparison.differences]
        return f"These runs differ in their {listed(differing, 5)}, so they are not ranked."
    if not leader:
        return f"Nothing can be ranked: {_unranked(comparison)}."
    mean = amount(measure.of(leader), unit_of(measure, leader.problem))
    alone, won = len(comparison.ranked) == 1, not comparison.rivals
    average = "" if won or len(leader.runs) == 1 else " on average"
    if measure is TIME:
        target = target_name(leader.problem)
        if not TIME.of(leader).any():
            return f"The untrained model of {leader.quoted} already has {target}; set a harder target."
        said = (
            f"reached {target} after {mean}"
            if alone
            else f"is the fastest to {target}: {mean}"
            if won
            else f"reached {target} first{average}, after {mean}"
        )
    elif measure is FINAL:
        name = metric_name(leader.problem)
        said = f"ended with {name} {mean}" if alone else f"ended with the best {name}{average}, {mean}"
    elif measure is DURATION:
        said = (
            f"finished {counted(int(leader.runs[0]['rounds']), 'round')}{f' first{average},' * (not alone)} in {mean}"
        )
    else:
        said = f"applied an update every {mean}" if alone else f"applied updates fastest{average}, one every {mean}"
    said = f"{leader.quoted} {said}"
    if measure is FINAL and leader.problem.target is not None:
        seeds = " on every seed" * any(np.isfinite(TIME.of(variant)).any() for variant in comparison.ranked)
        who = "The run did not reach" if len(leader.runs) == 1 and alone else "No variant reached"
        said = f"{who} {target_name(leader.problem)}{seeds}; {said}"
    if not alone:
        said += _margin(comparison, leader) + _doubt(comparison, leader)
    if diverged := sum(run["stop_reason"] == "diverged" for run in leader.runs):
        said += f"; it diverged on {diverged} of {counted(len(leader.runs), 'seed')}"
    if failed := [variant.quoted for variant in comparison.variants if variant.failures]:
        said += f"; {listed(failed)} had failed runs and could not be ranked"
    return said + "."


def opponent(comparison: Comparison) -> Variant:
    """What the leader's margin is taken over: the baseline, or the runner-up if the baseline leads."""
    return comparison.ranked[1] if comparison.baseline is comparison.leader else comparison.baseline


def _margin(comparison: Comparison, leader: Variant) -> str:
    other, measure = opponent(comparison), comparison.measure
    if np.array_equal(measure.of(leader), measure.of(other)):
        return f", level with {other.quoted}"
    value, interval = gain_parts(gain := advantage(leader, other, measure), measure, leader.problem)
    if measure is TIME and not other.failures and (missed := int(np.isnan(TIME.of(other)).sum())):
        seeds = f" on {missed} of {len(other.runs)} seeds" * (missed < len(other.runs))
        bound = f" (with {CONFIDENCE:.0%} confidence a speed-up of at least {gain.low:.2f}{TIMES})"
        return f", while {other.quoted} missed it{seeds}{bound * measure.lead(gain)}"
    points = " points" * (leader.problem.metric in FRACTIONS)
    margin = f"{value} as fast as" if measure.unit else f"a gain of {value}{points} over"
    return f", {margin} {other.quoted}" + f" ({INTERVAL}: {interval})" * bool(interval) if value else ""


def _doubt(comparison: Comparison, leader: Variant) -> str:
    measure, other = comparison.measure, opponent(comparison)
    if not [v for v in comparison.rivals if v is not other or not np.array_equal(measure.of(leader), measure.of(v))]:
        return ""
    if len(leader.runs) == 1:
        return ", but one seed allows no interval, so that may be chance"
    rivals = listed([variant.quoted for variant in comparison.rivals], word="or")
    if all(_repeats(measure.of(variant)) for variant in (leader, *comparison.rivals)):
        return f", but the seeds do not differ, so no interval separates it from {rivals}"
    return f", but {len(leader.runs)} seeds do not separate it from {rivals}"


def _repeats(values: np.ndarray) -> bool:
    return len(values) > 1 and bool((values == values[0]).all())


def _unranked(comparison: Comparison) -> str:
    if all(variant.is_bound for variant in comparison.ran):
        return "the genie decoder gives a bound, not a result"
    return f"each variant has a run that failed or {'applied no update' if comparison.measure is PACE else 'diverged'}"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def incidents(comparison: Comparison) -> list[str]:
    """What went wrong in which runs, and the runs' notes. What all variants share is said once."""
    whom: dict[str, list[str]] = {}
    for variant in comparison.variants:
        said = Counter(
            ": ".join(filter(None, [reason * (reason in ("failed", "diverged", "stalled")), run["note"]]))
            for run in variant.runs
            for reason in [run["stop_reason"]]
        )
        for what, count in said.items():
            if what:
                whom.setdefault(f"{what} ({count} of {counted(len(variant.runs), 'seed')})", []).append(variant.quoted)
    lines = [
        f"{'Every variant' if len(names) == len(comparison.variants) > 1 else listed(names, 6)}: {what}"
        for what, names in whom.items()
    ]
    return lines[:MOST_REMARKS] + ["summary.csv has more notes."] * (len(lines) > MOST_REMARKS)


def end_times(comparison: Comparison) -> list[float]:
    return list({run["time_s"] for variant in comparison.ran for run in variant.finished})


def method(comparison: Comparison) -> list[str]:
    """How to read the tables."""
    baseline, others = comparison.baseline, [v for v in comparison.ran if v is not comparison.baseline]
    counts = sorted({len(variant.runs) for variant in comparison.variants})
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    lines = [f"Mean ± standard deviation over {seeds} seeds."] * (counts[-1] > 1)
    if len(ends := end_times(comparison)) == 1 and comparison.measure is not DURATION:
        lines.append(f"Every run ended at {amount(np.array(ends), 's')}.")
    if comparison.missing_baseline:
        lines.append(f"The baseline {comparison.missing_baseline} has no finished run.")
    if others and counts[-1] == 1:
        lines.append(f"Gains are over {baseline.quoted}. One seed allows no interval; set repeats.")
    elif others:
        unpaired = [variant.quoted for variant in others if not paired(variant, baseline)]
        how = "" if len(unpaired) == len(others) else ", paired by seed"
        lines.append(f"Gains are over {baseline.quoted}, each with its {INTERVAL}{how}.")
        if unpaired:
            lines.append(f"Not paired, as seeds, fleet or data differ from the baseline's: {listed(unpaired)}.")
    return lines

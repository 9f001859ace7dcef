"""The table that the command prints."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

GENIE_LABEL = " (genie bound)"
Rows = Sequence[Mapping[str, Any]]


def comparison(summaries: Mapping[str, Rows]) -> RenderableType:
    """A line for each variant, from the summary rows of its seeds."""
    everything = [row for rows in summaries.values() for row in rows]
    targets = {row["target_accuracy"] for row in everything if row["target_accuracy"] > 0}
    cells = {
        f"Time to {f'{min(targets) * 100:g}%' if len(targets) == 1 else 'target'}": _time_to_target
        if targets
        else None,
        "Final accuracy": _accuracy if everything[0]["accuracy"] >= 0 else None,
        "Update error": _nmse if any(row["update_nmse"] > 0 for row in everything) else None,
        "Work wasted": lambda rows: _spread(_column(rows, "wasted_share") * 100, ".1f", "%"),
        "Updates": lambda rows: f"{_column(rows, 'updates').mean():,.0f}",
        "Ended at": lambda rows: _seconds(_column(rows, "time_s").mean(keepdims=True)),
    }
    table = Table("Variant", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[0].overflow = "fold"
    for heading, cell in cells.items():
        if cell:
            table.add_column(heading, justify="right", overflow="fold")
    remarks = []
    for label, rows in summaries.items():
        table.add_row(Text(label), *(cell(rows) for cell in cells.values() if cell))
        said = Counter(row["note"] for row in rows if row["note"])
        said.update(row["stop_reason"] for row in rows if row["stop_reason"] in ("diverged", "stalled"))
        remarks += [f"{label}: {what} ({n} of {len(rows)} seeds)" for what, n in said.items()]
    if (seeds := max(map(len, summaries.values()))) > 1:
        remarks.append(f"Mean ± standard deviation over {seeds} seeds.")
    if len(targets) == 1:
        remarks += _winner({label: _column(rows, "time_to_target_s") for label, rows in summaries.items()})
    return Group(table, *map(Text, remarks))


def _winner(times: Mapping[str, np.ndarray]) -> list[str]:
    real = [label for label in times if not label.endswith(GENIE_LABEL)]
    ranked = sorted((label for label in real if np.isfinite(times[label]).all()), key=lambda label: times[label].mean())
    if len(real) < 2 or not ranked:
        return []
    close = len(ranked) > 1 and not (times[ranked[0]] < times[ranked[1]]).all()
    caveat = f", but not ahead of {ranked[1]} on every seed" if close else ""
    return [f"First to the target on average: {ranked[0]}{caveat}."]


def _column(rows: Rows, key: str) -> np.ndarray:
    return np.array([row[key] for row in rows], float)


def _spread(values: np.ndarray, form: str, unit: str) -> str:
    if np.isnan(values).any():
        return "-"
    return f"{values.mean():{form}}{f' ± {values.std(ddof=1):{form}}' if len(values) > 1 else ''}{unit}"


def _seconds(values: np.ndarray) -> str:
    decimals = np.clip(2 - np.floor(np.log10(values.mean() or 1)), 0, 9)  # three digits of the mean
    return _spread(values, f",.{decimals:.0f}f", " s")


def _time_to_target(rows: Rows) -> str:
    """A seed that missed the target is never left out of a mean."""
    times = _column(rows, "time_to_target_s")
    reached = int(np.isfinite(times).sum())
    return _seconds(times) if reached == len(rows) else f"{reached} of {len(rows)} seeds" if reached else "not reached"


def _nmse(rows: Rows) -> str:
    return _spread(_column(rows, "update_nmse").mean(keepdims=True), ".3g", "")


def _accuracy(rows: Rows) -> str:
    return _spread(_column(rows, "accuracy") * 100, ".1f", "%")

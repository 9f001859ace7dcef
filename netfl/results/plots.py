"""The look of every figure, and saving one."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.ticker import PercentFormatter

from netfl.results.files import replacing

DPI = 200
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
MOST_POINTS = 1000
MOST_CURVES = 35  # as many as the colours and dashes tell apart
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a variant's name is text, dollars and all
}


def plot_accuracy(folder: Path, curves: Mapping[str, Sequence[pd.DataFrame]], targets: set[float]) -> None:
    """For each variant, the mean over its seeds and a band from the worst seed to the best."""
    end = max(run.time_s.iloc[-1] for runs in curves.values() for run in runs)
    unit, seconds = ("h", 3600) if end > 5 * 3600 else ("min", 60) if end > 1200 else ("s", 1)
    seeds = max(map(len, curves.values()))
    shown = sorted(curves, key=lambda label: -np.mean([run.accuracy.iloc[-1] for run in curves[label]]))[:MOST_CURVES]
    outside = len(shown) > 7 or max(map(len, shown)) > 36
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((5.5, 3.5), layout="constrained")
        axes = figure.add_subplot()
        for index, label in enumerate(label for label in curves if label in shown):
            times, accuracy = _aligned(curves[label])
            colour, dash = COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]
            axes.plot(times / seconds, accuracy.mean(0), color=colour, linestyle=dash, linewidth=1.4, label=label)
            axes.fill_between(times / seconds, accuracy.min(0), accuracy.max(0), color=colour, alpha=0.15, linewidth=0)
        for target in targets:
            axes.axhline(target, color="0.35", linewidth=0.7, linestyle=(0, (2, 2)), zorder=1)
            axes.annotate(" target", (1, target), xycoords=("axes fraction", "data"), va="center", color="0.35")
        axes.set(xlabel=f"Simulated wall-clock time ({unit})", ylabel="Test accuracy", xlim=(0, end / seconds or None))
        axes.set_ylim(0, 1)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(color="0.92", linewidth=0.6)
        axes.set_axisbelow(True)
        notes = [f"mean and range of {seeds} seeds"] * (seeds > 1)
        notes += [f"the {len(shown)} most accurate of {len(curves)}"] * (len(shown) < len(curves))
        legend = axes.legend(
            title="; ".join(notes) or None,
            edgecolor="none",
            framealpha=0.9,
            alignment="left",
            handlelength=2.8,
            ncols=math.ceil(len(shown) / 18),
            loc="upper left" if outside else "best",
            bbox_to_anchor=(1.12, 1) if outside else None,
        )
        legend.set_in_layout(False)
        extra = [legend, *axes.get_default_bbox_extra_artists(), axes]
        save(figure, folder / "accuracy_vs_time", bbox_inches="tight" if outside else None, bbox_extra_artists=extra)


def save(figure: Figure, stem: Path, **options: Any) -> None:
    for suffix, content in encode(figure, **options).items():
        with replacing(stem.with_suffix(suffix)) as path:
            path.write_bytes(content)


def encode(figure: Figure, outlines: bool = False, **options: Any) -> dict[str, bytes]:
    """As PNG and as PDF, by suffix. With `outlines` the PDF embeds no font, which halves the whole cost."""
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, **options)
    for text in figure.findobj(Text) if outlines else ():
        text.set_path_effects([Normal()])
    figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None}, **options)  # so that files repeat
    return {".png": png.getvalue(), ".pdf": pdf.getvalue()}


def _aligned(runs: Sequence[pd.DataFrame]) -> tuple[np.ndarray, np.ndarray]:
    """Every seed's latest evaluation at common times. A seed that has stopped keeps its last value."""
    times = np.unique(np.concatenate([run.time_s for run in runs]))
    times = times[np.unique(np.linspace(0, len(times) - 1, MOST_POINTS).astype(int))]
    return times, np.array([run.accuracy.to_numpy()[np.searchsorted(run.time_s, times, "right") - 1] for run in runs])

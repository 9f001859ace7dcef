"""A study: every variant and sweep point of a scenario, for every seed."""

import math
import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import pandas as pd
import torch

from netfl.errors import blame
from netfl.inputs import Inputs, UserModel
from netfl.results.files import Results, claim_folder, folder_names, load_results, write_run, write_summary
from netfl.results.record import GENIE
from netfl.results.table import GENIE_LABEL
from netfl.run import Run
from netfl.scenario.reading import Study, Variant, read_study

Summaries = dict[str, list[dict[str, Any]]]  # for each variant's label, a row for each seed
Progress = Callable[[str, float], None]  # the run at hand, and how many runs are done, in fractions
SUMMARY_PERIOD_S = 5


def simulate(
    scenario: str | os.PathLike[str] | Mapping[str, Any],
    *,
    overrides: Mapping[str, Any] | None = None,
    model: UserModel | None = None,
    data: Any = None,
    network: nx.Graph | None = None,
    out: str | os.PathLike[str] | None = None,
    timing_only: bool = False,
) -> Results:
    """Run a study, write its files, and return its tables. Bad input raises `InputError` before any work.

    Args:
        scenario: a TOML file, or the same as a dict.
        overrides: dotted keys and their values, as `--set` takes them.
        model: replaces the scenario's model. A function that returns a module is called under each run's seed;
            a module is copied, so that every run starts from its weights.
        data: replaces the scenario's data set: `(x, y)`, of which a fifth is held out, or `((x, y), (test_x, test_y))`.
        network: a networkx graph that replaces the scenario's.
        out: a new or empty folder. Default: `results/<scenario>/<timestamp>`.
        timing_only: run the clock without training.
    """
    study = read_study(scenario, overrides, {"model": "linear"} if model is not None else None)
    inputs = Inputs(study.files, model, data, network)
    return load_results(run_study(study, inputs, out, timing_only)[0])


def check_study(study: Study, inputs: Inputs, timing_only: bool = False) -> None:
    """Build each variant once, so that no error waits for the runs before it."""
    with blame(study.file):
        inputs.check_replaced([variant.scenario for variant in study.variants])
    for variant in study.variants:
        s = variant.scenario
        # A graph, or the latencies that assign devices to edges, may be drawn, and then fail for some seeds only.
        drawn = s.network.graph or (s.network.default_link and s.protocol.sites)
        for seed in study.seeds if drawn else study.seeds[:1]:
            with blame(study.place(variant)):
                Run(variant.scenario, seed, inputs, timing_only)


def run_study(
    study: Study,
    inputs: Inputs,
    out: str | os.PathLike[str] | None,
    timing_only: bool,
    progress: Progress = lambda *_: None,
) -> tuple[Path, Summaries]:
    check_study(study, inputs, timing_only)
    folder = claim_folder(out, study.file.stem if study.file else "scenario")
    swept = dict.fromkeys((key for variant in study.variants for key in variant.point), math.nan)
    summaries: Summaries = {}
    curves: dict[str, list[pd.DataFrame]] = {}
    rows: list[dict[str, Any]] = []
    saved = -math.inf
    try:
        for variant, name in zip(study.variants, folder_names([v.label for v in study.variants]), strict=True):
            for seed in study.seeds:
                report = partial(_report, progress, f"{variant.label}, seed {seed}", len(rows))
                with blame(study.place(variant)):
                    record = Run(variant.scenario, seed, inputs, timing_only).execute(report)
                run = f"runs/{name}/seed-{seed}"
                write_run(folder / run, record, _identity(variant, seed, inputs))
                rows.append(
                    {"variant": variant.name, **swept, **variant.point, "seed": seed, **record.summary, "folder": run}
                )
                label = variant.label + GENIE_LABEL * (GENIE in record.summary["note"])
                summaries.setdefault(label, []).append(record.summary)
                curves.setdefault(label, []).append(record.metrics)
                if time.monotonic() - saved > SUMMARY_PERIOD_S:  # a killed study keeps its finished runs
                    write_summary(folder, pd.DataFrame(rows))
                    saved = time.monotonic()
    finally:
        if rows:
            write_summary(folder, pd.DataFrame(rows))
    if not timing_only:
        from netfl.results.plots import plot_accuracy

        plot_accuracy(folder, curves, {row["target_accuracy"] for row in rows if row["target_accuracy"] > 0})
    return folder, summaries


def _report(progress: Progress, run: str, done: int, fraction: float) -> None:
    progress(run, done + fraction)


def _identity(variant: Variant, seed: int, inputs: Inputs) -> dict[str, Any]:
    about = {"variant": variant.name, "sweep": variant.point, "seed": seed}
    return about | {"scenario": inputs.described(variant.scenario), "threads": torch.get_num_threads()}

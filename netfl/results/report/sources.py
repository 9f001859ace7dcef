"""Reading the folders that a report is about. A run's large files are read only when asked for."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from netfl.errors import InputError
from netfl.results.comparison import BYTES, ENERGY, FINAL, STAY, TIME, UPDATES, Comparison
from netfl.results.files import read_about, read_csv, reading
from netfl.results.variants import Problem, Variant, gather, shorten

TUNED_BY = {"time_to_stay": STAY, "updates_to_target": UPDATES, "bytes_to_target": BYTES, "metric": FINAL}


@dataclass
class Source:
    """One study's folder."""

    folder: Path
    about: dict[str, Any]  # study.json
    variants: list[Variant]
    title: str = ""  # only where several are compared
    _metrics: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def baseline(self) -> str | None:
        name = self.about.get("baseline")
        return f"{self.title}: {name}" if name and self.title else name

    def metrics(self, run: dict[str, Any]) -> pd.DataFrame:
        if run["folder"] not in self._metrics:
            self._metrics[run["folder"]] = self.table(run, "metrics.csv")
        return self._metrics[run["folder"]]

    def table(self, run: dict[str, Any], name: str) -> pd.DataFrame:
        with reading(self.folder):
            path = self.folder / run["folder"] / name
            return read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)

    def has(self, run: dict[str, Any], name: str) -> bool:
        return (self.folder / run["folder"] / name).exists()

    def run_json(self, variant: Variant) -> dict[str, Any]:
        with reading(self.folder):
            return read_about(self.folder / variant.finished[0]["folder"])

    def tuning(self) -> Comparison | None:
        """The runs that chose each variant's point, ranked as they were then."""
        if not (self.folder / "tuning/summary.csv").exists():
            return None
        variants = _read(self.folder / "tuning").variants
        by = next((choice.get("by") for choice in self._choices.values()), None)
        for variant in variants:
            variant.study = self.title
            if by == "loss":
                variant.problem = Problem("loss", "min", None)
        return Comparison(variants, by=TUNED_BY.get(by or ""))

    def choice(self, variant: Variant) -> dict[str, Any]:
        """What tuning chose for it. A choice is filed under the variant's name and the swept keys that it left."""
        own = (choice for name, choice in self._choices.items() if variant.without(choice["point"]).is_called(name))
        return next(own, {})

    @property
    def _choices(self) -> dict[str, Any]:
        return self.about.get("tuning") or {}


def read_sources(folders: Sequence[Path]) -> list[Source]:
    if not folders:
        raise InputError("a report needs a folder of results")
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("a folder is named twice")
    sources = [_read(folder) for folder in folders]
    for source, title in zip(sources, _titles(sources), strict=True):
        source.title = title
        for variant in source.variants:
            variant.study = title
            if variant.finished:
                about = source.run_json(variant)
                if title:
                    _identify(variant, about)
                _complete(source, variant)
        shorten(source.variants)
    return sources


def _read(folder: Path) -> Source:
    with reading(folder):
        about = json.loads(path.read_text("utf-8")) if (path := folder / "study.json").exists() else {}
        if not (variants := gather(read_csv(folder / "summary.csv"))):
            raise InputError("has no run yet")
    return Source(folder, about, variants)


def _titles(sources: list[Source]) -> list[str]:
    if len(sources) == 1:
        return [""]
    paths = [source.folder.resolve() for source in sources]
    choices = (
        [source.about.get("name") or "" for source in sources],
        [path.name for path in paths],
        [f"{path.parent.name}/{path.name}" for path in paths],
        [f"study {number}" for number, _ in enumerate(sources, 1)],
    )
    return next(names for names in choices if all(names) and len(set(names)) == len(names))


def _identify(variant: Variant, about: dict[str, Any]) -> None:
    """Within a study, equal seeds pair. Between studies they do only on the same data and fleet."""
    from netfl.data.sources import DEALING_KEYS

    scenario, hashes = about["scenario"], about.get("inputs", {})
    data = scenario["data"] | {key: hashes.get(path, path) for key, path in scenario["data"].items() if "path" in key}
    data |= {"given": hashes.get("data=")}
    data_set = json.dumps({key: value for key, value in data.items() if key not in DEALING_KEYS}, sort_keys=True)
    evaluation = scenario.get("evaluation", {}).get("on", "global")
    variant.problem = variant.problem._replace(data=data_set, evaluation=evaluation)
    variant.draws = json.dumps([data, list(scenario["devices"].items())], sort_keys=True)


def _complete(source: Source, variant: Variant) -> None:
    """Older summaries lack the bytes and energy to the target, which their curves hold."""
    for run in variant.finished:
        if BYTES.name not in run and not math.isnan(time := run.get(TIME.name, math.nan)):
            curve = source.metrics(run)
            met = curve[(curve.time_s >= time * (1 - 1e-12)) & (curve.accuracy >= variant.problem.target)].iloc[0]
            run.update({BYTES.name: met.bytes_up + met.bytes_down, ENERGY.name: met.energy_j})

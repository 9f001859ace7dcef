"""The runs in a study's folder: which have finished, which may go on, and which must not be mixed with new ones.

A run's folder gains `run.json` last, so that file alone says that the run has finished. Until then the folder may hold
a checkpoint, and `started.json` to say whose it is.
"""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from netfl.errors import InputError, blame
from netfl.results.files import FAILED, FORMAT, encode_csv, encode_json, read_about, read_csv, write_whole
from netfl.results.folder import folder_name
from netfl.scenario.overrides import Table
from netfl.scenario.reading import label
from netfl.study.identity import changed_inputs, differences, respelt
from netfl.study.work import Failed, Finished

CHECKPOINT, STARTED, ERROR, THREADS = "checkpoint.bin", "started.json", "error.txt", "unfinished.json"
MOST_SHOWN = 4
log = logging.getLogger("netfl")


@dataclass
class Entry:
    """A run. `about` is the head of its `run.json`, and `outcome` its columns of the summary."""

    about: Table
    folder: str = ""
    outcome: Table | None = None
    variant: int = -1  # its place among the study's

    @property
    def label(self) -> str:
        return f"{label(self.about['variant'], self.about['sweep'])}, seed {self.about['seed']}"

    @property
    def key(self) -> tuple[Any, int]:
        point = frozenset((key, str(value)) for key, value in self.about["sweep"].items())
        return (self.about["variant"], point), self.about["seed"]

    def row(self, values: Table) -> Table:
        about = self.about
        return {"variant": about["variant"], **about["sweep"], "seed": about["seed"], **values, "folder": self.folder}


class Logbook:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: list[Entry] = []  # the runs that the scenario names, in its order
        self.others: list[Entry] = []  # finished runs that it no longer names
        self._found: dict[tuple[Any, int], Entry] = {}
        self._old_rows: dict[str, Table] | None = None
        for run in sorted(folder.glob("runs/*/seed-*")):
            if (run / "run.json").exists() and (empty := _emptied(run)):
                log.warning("%s is empty, as after a power cut, so its run counts as unfinished", empty)
                (run / "run.json").unlink()
            if (run / "run.json").exists() or (run / STARTED).exists():
                entry = self._read(run)
                self._found[entry.key] = entry
        self.earlier = list(self._found.values())

    def check(self, entries: Sequence[Entry]) -> None:
        """Refuse runs that the folder holds in another form."""
        named = {entry.key[0]: entry for entry in entries}  # other seeds would join the same means
        hashes = {name: value for entry in entries for name, value in entry.about["inputs"].items()}
        for (key, _), old in self._found.items():
            if key not in named:
                changes = changed_inputs(old.about, hashes) if old.outcome and "inputs" in old.about else []
            elif old.outcome or not (self.folder / old.folder / ERROR).exists():  # a failed run may have been mended
                changes = _changes(old, named[key])
            else:
                continue
            if changes:
                shown = "; ".join(changes[:MOST_SHOWN]) + "; and more" * (len(changes) > MOST_SHOWN)
                raise InputError(
                    f"{self.folder} holds another version of {old.label}: {shown}. Undo that, or use a new --out"
                )

    def enter(self, entries: Sequence[Entry]) -> None:
        """Give each run its folder, and its outcome if it has finished."""
        self.check(entries)
        (self.folder / "runs").mkdir(parents=True, exist_ok=True)
        names = {key[0]: Path(old.folder).parent.name for key, old in self._found.items()}
        taken = {name.casefold() for name in names.values()}
        for entry in entries:
            (variant, seed), old = entry.key, self._found.pop(entry.key, None)
            if variant not in names:
                names[variant] = folder_name(label(entry.about["variant"], entry.about["sweep"]), taken)
            entry.folder, entry.outcome = f"runs/{names[variant]}/seed-{seed}", old.outcome if old else None
            if old and not old.outcome and _changes(old, entry):
                self.set_aside(entry, "the run has changed since it failed")
        self.entries = list(entries)
        self.others = sorted(
            (old for old in self._found.values() if old.outcome), key=lambda old: (Path(old.folder).parent, old.key[1])
        )

    def leave_out_other_points(self) -> None:
        """Of the variants that were entered, from the summary. Their files stay, and hold their rows."""
        points = {entry.key[0] for entry in self.entries}
        names = {name for name, _ in points}
        self.others = [
            old
            for old in self.others
            if old.key[0] in points or old.key[0][0] not in names or "summary" not in old.about
        ]

    def plan(self, entries: Sequence[Entry], threads: int) -> None:
        """Rounding depends on a run's threads, so they are settled once, when the run is first planned."""
        path = self.folder / THREADS
        planned = json.loads(path.read_bytes()) if path.exists() else {}
        for entry in entries:
            entry.about["threads"] = planned.setdefault(entry.folder, threads)
        write_whole(path, encode_json(planned))

    def checkpoint(self, entry: Entry) -> bytes | None:
        run = self.folder / entry.folder
        return (run / CHECKPOINT).read_bytes() if (run / CHECKPOINT).exists() and (run / STARTED).exists() else None

    def save(self, entry: Entry, checkpoint: bytes) -> None:
        run = self._made(entry)
        if not (run / STARTED).exists():
            (run / CHECKPOINT).unlink(missing_ok=True)  # nothing says whose it is
            write_whole(run / STARTED, encode_json(entry.about))
        write_whole(run / CHECKPOINT, checkpoint)
        (run / ERROR).unlink(missing_ok=True)

    def set_aside(self, entry: Entry, reason: str) -> None:
        run = self.folder / entry.folder
        if (run / CHECKPOINT).exists():
            aside = next(path for n in count(1) if not (path := run / f"unusable-{n}-{CHECKPOINT}").exists())
            (run / CHECKPOINT).rename(aside)
            log.warning("%s starts again: %s. Its checkpoint is kept as %s", entry.label, reason, aside)
        (run / STARTED).unlink(missing_ok=True)

    def finish(self, entry: Entry, finished: Finished) -> None:
        run = self._made(entry)
        for stale in (*run.glob(".partial-*"), *run.glob("*.parquet"), *run.glob("*.safetensors")):
            stale.unlink()
        outcome = {key: _as_json(value) for key, value in finished.summary.items()}
        about = {"format": FORMAT, **entry.about, **finished.details, "summary": outcome}
        # Waiting for the disk would cost a run too short for a checkpoint about as much as running it again.
        synced = (run / CHECKPOINT).exists()
        for name, content in (*finished.files.items(), ("run.json", encode_json(about))):
            write_whole(run / name, content, synced)
        entry.outcome = outcome
        _tidy(run)

    def fail(self, entry: Entry, failed: Failed) -> None:
        entry.outcome = {"stop_reason": FAILED, "note": failed.error}
        write_whole(self._made(entry) / ERROR, (failed.traceback or failed.error + "\n").encode(errors="replace"))

    def write_summary(self) -> None:
        rows = [entry.row(entry.outcome) for entry in self.entries if entry.outcome]
        for entry in self.others:
            outcome = entry.outcome or {}
            note = "; ".join(filter(None, [outcome["note"], "no longer in the scenario"]))
            rows.append(entry.row(outcome | {"note": note}))
        if rows:
            swept = dict.fromkeys(key for entry in (*self.entries, *self.others) for key in entry.about["sweep"])
            widest_first = sorted(rows, key=lambda row: row["stop_reason"] == FAILED)
            rest = dict.fromkeys(key for row in widest_first for key in row if key != "folder")
            columns = list({"variant": None} | swept | rest | {"folder": None})
            write_whole(self.folder / "summary.csv", encode_csv(pd.DataFrame(rows, columns=columns, dtype=object)))

    def close(self) -> None:
        self.write_summary()
        if all(entry.outcome and entry.outcome["stop_reason"] != FAILED for entry in self.entries):
            (self.folder / THREADS).unlink(missing_ok=True)

    def _made(self, entry: Entry) -> Path:
        (run := self.folder / entry.folder).mkdir(parents=True, exist_ok=True)
        return run

    def _read(self, run: Path) -> Entry:
        folder = run.relative_to(self.folder).as_posix()
        with blame(run):
            try:
                if not (run / "run.json").exists():
                    return Entry(json.loads((run / STARTED).read_bytes()), folder)
                about = read_about(run)
                _tidy(run)
                return Entry(about, folder, about["summary"]) if "summary" in about else self._unhashed(about, folder)
            except InputError:
                raise
            except (OSError, ValueError, KeyError) as error:
                raise InputError(f"is damaged ({error!r}); delete that folder to run it again") from None

    def _unhashed(self, about: Table, folder: str) -> Entry:
        """A run from before `run.json` held its row of the summary and the hashes of its inputs."""
        if self._old_rows is None:
            self._old_rows = {row["folder"]: row for row in read_csv(self.folder / "summary.csv").to_dict("records")}  # type: ignore[misc]
        row = self._old_rows[folder]
        keys = list(row)[list(row).index("seed") + 1 : -1]
        outcome = {key: _as_json(row[key]) for key in keys}
        outcome["note"] = (outcome["note"] or "").removesuffix("no longer in the scenario").removesuffix("; ")
        defaults = {"metric": "accuracy", "goal": "max", "target": outcome["target_accuracy"]}
        curve = read_csv(self.folder / folder / "metrics.csv")
        for met in curve[curve.accuracy >= (outcome["target_accuracy"] or math.inf)].head(1).to_dict("records"):
            defaults["bytes_to_target"] = met["bytes_up"] + met["bytes_down"]
            defaults["energy_to_target_j"] = _as_json(met["energy_j"])
        kind = {"timing_only": "timing only" in about["training"], "validation": False}
        return Entry(about | kind | {"scenario": respelt(about["scenario"])}, folder, outcome | defaults)


def _changes(old: Entry, new: Entry) -> list[str]:
    if "inputs" in old.about:
        return differences(old.about, new.about)
    unknown = [f"it does not record the content of {name}" for name in new.about["inputs"]]
    return unknown or differences(old.about | {"inputs": {}}, new.about)


def _emptied(run: Path) -> Path | None:
    written = (path for path in run.glob("[!.]*") if path.suffix in (".json", ".csv", ".parquet", ".safetensors"))
    return next((path for path in written if not path.stat().st_size), None)


def _tidy(run: Path) -> None:
    for name in (CHECKPOINT, STARTED, ERROR):
        (run / name).unlink(missing_ok=True)


def _as_json(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    value = value.item() if hasattr(value, "item") else value
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value

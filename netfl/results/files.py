"""A study's folder: writing it, and reading it back. Nothing in it is a pickle."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow.csv

from netfl.errors import InputError, blame

if TYPE_CHECKING:
    from netfl.results.record import Record

FORMAT = 1
LONGEST_FOLDER = 100
_TEXT = dict.fromkeys(("variant", "group", "at", "edge", "folder", "note"), str)  # a variant may be called "NA" or "1"


@dataclass(frozen=True, repr=False)
class Results:
    """A study's tables. The rows of each start with their run's `variant`, swept keys and `seed`."""

    folder: Path
    summary: pd.DataFrame
    metrics: pd.DataFrame
    tasks: pd.DataFrame
    clients: pd.DataFrame
    messages: pd.DataFrame

    def __repr__(self) -> str:
        return f"<Results of {len(self.summary)} runs in {self.folder}>"


def load_results(folder: str | os.PathLike[str]) -> Results:
    """The tables of a folder that `simulate` wrote."""
    folder = Path(folder)
    with blame(folder):
        try:
            summary = _read_csv(folder / "summary.csv")
            runs = [folder / run for run in summary["folder"]]
            for run in runs:
                if (found := json.loads((run / "run.json").read_text("utf-8"))["format"]) > FORMAT:
                    raise InputError(f"has format {found}, from a later netfl; this one reads up to {FORMAT}")
            tables = (
                [_read_csv(run / "metrics.csv") for run in runs],
                [pd.read_parquet(run / "tasks.parquet") for run in runs],
                [_read_csv(run / "clients.csv") for run in runs],
                [
                    pd.read_parquet(path) if (path := run / "messages.parquet").exists() else pd.DataFrame()
                    for run in runs
                ],
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"is not a whole folder of netfl results: {error}") from None
    keys = summary[[*run_keys(summary), "seed"]]
    return Results(folder, summary, *(_joined(keys, parts) for parts in tables))


def run_keys(summary: pd.DataFrame) -> list[str]:
    """The columns that tell apart the variants and sweep points: those before `seed`."""
    return list(summary.columns[: list(summary.columns).index("seed")])


def _joined(keys: pd.DataFrame, parts: list[pd.DataFrame]) -> pd.DataFrame:
    repeated = keys.loc[keys.index.repeat([len(part) for part in parts])].reset_index(drop=True)
    return pd.concat([repeated, pd.concat(parts, ignore_index=True)], axis=1)


def _read_csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, dtype=_TEXT, keep_default_na=False, na_values=[""])


def claim_folder(out: str | os.PathLike[str] | None, name: str) -> Path:
    """`out` if it is new or empty; by default a new `results/<name>/<timestamp>`."""
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in count(1):
        folder = Path(out) if out is not None else Path("results", name, stamp + f"_{attempt}" * (attempt > 1))
        try:
            if not (folder.exists() and any(folder.iterdir())):
                (folder / "runs").mkdir(parents=True)  # fails if another command got here first
                return folder
        except FileExistsError:
            pass
        except OSError as error:
            raise InputError(f"cannot write to {folder}: {error.strerror}") from None
        if out is not None:
            break
    raise InputError(f"{folder} is not empty; give --out a new folder")


def folder_names(labels: list[str]) -> list[str]:
    """A plain folder name for each label. One that is altered, or equals another but for case, gains a hash."""
    names, taken = [], set()
    for label in labels:
        spelt = label.replace(", ", ",").replace(" ", "_")
        name = re.sub(r"[^\w.,=+-]|\.$", "_", spelt).encode()[:LONGEST_FOLDER].decode(errors="ignore")
        if name != spelt or name.casefold() in taken:
            name += "-" + sha256(label.encode()).hexdigest()[:8]
        taken.add(name.casefold())
        names.append(name)
    return names


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write beside a file and then rename, so that it is never seen half written."""
    partial = path.with_name(f".partial-{path.name}")
    yield partial
    partial.replace(path)


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("netfl-sim", "torch", "numpy", "scipy", "simpy")}


def write_run(folder: Path, record: "Record", identity: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    record.metrics.to_csv(folder / "metrics.csv", index=False)
    record.tasks.to_parquet(folder / "tasks.parquet", index=False)
    if not record.messages.empty:
        record.messages.to_parquet(folder / "messages.parquet", index=False)
    # pandas needs ten seconds for a million rows.
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(record.clients, preserve_index=False), folder / "clients.csv")
    if record.weights is not None:
        from safetensors.torch import save

        (folder / "model.safetensors").write_bytes(save(record.weights))
    about = {"format": FORMAT, **identity, **record.details, "versions": _versions()}
    (folder / "run.json").write_text(json.dumps(about, indent=2, ensure_ascii=False) + "\n", "utf-8")


def write_summary(folder: Path, summary: pd.DataFrame) -> None:
    with replacing(folder / "summary.csv") as path:
        summary.to_csv(path, index=False)

"""A scenario file, or the same as a dict, expanded into its variants and sweep points."""

import itertools
import json
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from netfl.errors import InputError, blame, hint
from netfl.scenario.fairness import comparable
from netfl.scenario.files import Files, read_text
from netfl.scenario.overrides import Table, flatten, merge, nest
from netfl.scenario.schema import Scenario
from netfl.scenario.settings import Count, Settings, check_name, one_line_errors

MOST_BYTES = 16 * 2**20
MOST_DEPTH = 32
MOST_RUNS = 100_000


class StudyKeys(Settings):
    """These keys make a study of a scenario: every variant, at every sweep point, for every seed."""

    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    """The first seed."""
    repeats: Count = 1
    """Seeds to run, counting up from `seed`."""
    variants: dict[str, dict[str, Any]] = {}
    """`[variants.NAME]`: the scenario plus these overrides, and perhaps a `sweep` of its own. Default: one, `base`."""
    sweep: dict[str, Any] = {}
    """Dotted keys, each with a list of values. Every combination is run."""


@dataclass(frozen=True)
class Variant:
    """A variant at one sweep point."""

    name: str
    point: dict[str, Any]
    scenario: Scenario

    @property
    def label(self) -> str:
        return _label(self.name, self.point)


@dataclass(frozen=True)
class Study:
    file: Path | None
    seeds: range
    variants: list[Variant]
    files: Files

    def place(self, variant: Variant) -> str:
        """Where an error in a variant is."""
        return ": ".join(filter(None, [str(self.file or ""), _place(variant.label)]))


def read_study(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    defaults: Table | None = None,
) -> Study:
    """Later wins: defaults, file, variant, sweep, overrides."""
    file = None if isinstance(source, Mapping) else Path(source)
    files = Files(file.parent if file else Path())
    with blame(file), one_line_errors():
        document = merge(defaults or {}, _plain(_read_toml(file) if file else source))
        changes = nest(_plain(overrides or {}))
        known = [*Scenario.model_fields, *StudyKeys.model_fields]
        for key in (*document, *changes):
            if key not in known:
                raise InputError(f"unknown key; {hint(key, known)}", key)
        own_changes = _take_variant_changes(changes, document.get("variants"))
        keys = StudyKeys.model_validate(merge(_take_study_keys(document), _take_study_keys(changes)))
        variants: list[Variant] = []
        for name, table in (keys.variants or {"base": {}}).items():
            check_name(name, "variants")
            own = dict(table)
            with blame(_place(name)):
                sweep = _sweep(keys.sweep) | _sweep(own.pop("sweep", {}))
                for key in sorted(own.keys() & StudyKeys.model_fields):
                    raise InputError("holds for the whole study, so that variants are paired", key)
            if (len(variants) + math.prod(map(len, sweep.values()))) * keys.repeats > MOST_RUNS:
                raise InputError(f"variants, sweeps and repeats make more than {MOST_RUNS:,} runs")
            variants += _expand(
                name, merge(document, own), sweep, merge(changes, own_changes.get(name, {}), defaults=False), files
            )
        scenarios = comparable([variant.scenario for variant in variants], files)
        variants = [replace(variant, scenario=s) for variant, s in zip(variants, scenarios, strict=True)]
        return Study(file, range(keys.seed, keys.seed + keys.repeats), variants, files)


def _expand(name: str, base: Table, sweep: dict[str, list[Any]], changes: Table, files: Files) -> Iterator[Variant]:
    def settle(point: Table) -> Any:
        # The overrides also come first, or one that changes a table's kind would wipe out the sweep inside it.
        return merge(merge(merge(base, changes), nest(point)), changes)

    # A key that an override pins is no longer swept, or equal runs would carry different labels.
    sweep = {
        key: values for key, values in sweep.items() if any(settle({key: v}) != settle({}) for v in (..., *values))
    }
    first = {key: values[0] for key, values in sweep.items()}
    for key, values in sweep.items():
        if all(settle(first | {key: value}) == settle(first) for value in (..., *values)):
            raise InputError(f"is overruled by another key that {name} sweeps", f"sweep.{key}")
    for combination in itertools.product(*sweep.values()):
        point = dict(zip(sweep, combination, strict=True))
        shown = {
            key: json.dumps(v, ensure_ascii=False) if isinstance(v, list | dict) else v for key, v in point.items()
        }
        with blame(_place(_label(name, shown))), one_line_errors():
            scenario = Scenario.model_validate(settle(point), context=files).resolved(files)
        yield Variant(name, shown, scenario)


def _label(name: str, point: Table) -> str:
    return ", ".join([name, *(f"{key}={value}" for key, value in point.items())])


def _place(label: str) -> str:
    return "" if label == "base" else f"variant {label}"


def _sweep(table: Any) -> dict[str, list[Any]]:
    if not isinstance(table, dict):
        raise InputError("must be a table of keys, each with a list of values", "sweep")
    sweep = dict(flatten(table))
    for key, values in sweep.items():
        if key in StudyKeys.model_fields:
            raise InputError("cannot be swept; seeds are set by seed and repeats", f"sweep.{key}")
        if not isinstance(values, list) or not values:
            raise InputError("must be a list of one or more values", f"sweep.{key}")
        if len(set(map(str, values))) < len(values):
            raise InputError("lists a value twice", f"sweep.{key}")
    return sweep


def _take_variant_changes(changes: Table, known: Any) -> dict[str, Table]:
    """Overrides under `variants.NAME` win over that variant's sweeps, like any other."""
    taken = {}
    for name, table in changes["variants"].items() if isinstance(changes.get("variants"), dict) else ():
        if isinstance(known, dict) and known and name not in known:
            raise InputError(f"is not a variant of this scenario; {hint(name, known)}", f"variants.{name}")
        if isinstance(table, dict):
            taken[name] = {key: table.pop(key) for key in list(table) if key in Scenario.model_fields}
    return taken


def _take_study_keys(table: Table) -> Table:
    return {key: table.pop(key) for key in StudyKeys.model_fields if key in table}


def _read_toml(file: Path) -> Table:
    try:
        return tomllib.loads(read_text(file, MOST_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"is not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"is nested more than {MOST_DEPTH} deep") from None


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy in TOML's types: Python callers bring tuples, paths and NumPy values."""
    if depth > MOST_DEPTH:
        raise InputError(f"is nested more than {MOST_DEPTH} deep")
    if isinstance(value, Mapping):
        return {str(key): _plain(inner, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(inner, depth + 1) for inner in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value) if isinstance(value, os.PathLike) else value

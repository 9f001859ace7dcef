"""LEAF's JSON files (Caldas et al., 2018), which come split by user."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netfl.data.dataset import NOBODY, Dataset, Raw, Task, checked, from_arrays, gathered
from netfl.data.reading import content, subfolder, suffix_of, visible
from netfl.errors import InputError, blame


class User(NamedTuple):
    name: str
    samples: Raw
    characters: bool  # the features and the label are code points


def files_in(folder: Path) -> list[list[Path]]:
    """The training files, and the test files if there are any."""
    folder = subfolder(folder, "data") or folder
    train = subfolder(folder, "train")
    places = (train, subfolder(folder, "test")) if train else (folder,)
    found = [[path for path in visible(place) if suffix_of(path) == ".json"] for place in places if place]
    return [[path for path in paths if path.with_suffix("") not in paths] for paths in found]  # a zipped copy is none


def read_leaf(paths: Sequence[Path], task: Task | None) -> Dataset:
    parts = [part for path in paths for part in (files_in(path) if path.is_dir() else [[path]])]
    if len(parts) > 2:
        raise InputError(f"{paths[0]}: has a test set of its own, so data.test_path has no effect")
    users = [[user for path in part for user in _users(path)] for part in parts]
    with blame(paths[0]):
        if not all(users):
            raise InputError(f"has no {'test' if users[0] else 'training'} samples")
        numbers = {name: number for number, name in enumerate(dict.fromkeys(user.name for user in users[0]))}
        sets = [gathered([u.samples for u in part], [numbers.get(u.name, NOBODY) for u in part]) for part in users]
        if users[0][0].characters:
            sets = _numbered_characters(sets)
        return from_arrays(sets[0], sets[1] if sets[1:] else None, task)


def _users(path: Path) -> Iterator[User]:
    with blame(path):
        text = content(path)
        try:
            file = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"is cut short or no JSON: {error}") from None
        if not (isinstance(file, dict) and isinstance(data := file.get("user_data"), dict)):
            raise InputError('is not in LEAF\'s format: it has no "user_data" table')
        names, counts = file.get("users", list(data)), file.get("num_samples")
        if not isinstance(names, list) or sorted(map(str, names)) != sorted(data):
            raise InputError('"users" must list each user of "user_data" once')
        if counts is not None and not (isinstance(counts, list) and len(counts) == len(names)):
            raise InputError('"num_samples" must have a number for each user')
        for index, name in enumerate(map(str, names)):
            with blame(f"user {name!r}"):
                raw = _samples(data[name], counts[index] if counts else None)
            if raw:
                yield User(name, raw, isinstance(data[name]["x"][0], str))


def _samples(user: Any, count: Any) -> Raw | None:
    if not (isinstance(user, dict) and isinstance(x := user.get("x"), list) and isinstance(y := user.get("y"), list)):
        raise InputError('needs the lists "x" and "y"')
    if count not in (None, len(y)):
        raise InputError(f'has {len(y):,} labels, but "num_samples" says {count!r}')
    if not x and not y:
        return None
    if not (x and isinstance(x[0], str)):
        return checked(Raw(x, y))
    # Shakespeare: a line's characters, and the next one.
    if not all(isinstance(text, str) for text in (*x, *y)) or any(len(label) != 1 for label in y):
        raise InputError("has text as features, which works only with the next character as the label")
    return checked(Raw([list(map(ord, text)) for text in x], list(map(ord, y))))


def _numbered_characters(sets: list[Raw]) -> list[Raw]:
    alphabet = np.unique(np.concatenate([np.unique(codes) for raw in sets for codes in (raw.x, raw.y)]))
    return [Raw(alphabet.searchsorted(raw.x), alphabet.searchsorted(raw.y), raw.owner) for raw in sets]

"""Data handed over from Python. A tuple is a pair, and a list or a dict holds clients."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils import data as torch_data

from netfl.data.dataset import NOBODY, Dataset, Raw, check_size, checked, from_arrays, gathered
from netfl.data.sources import Data
from netfl.errors import InputError, blame

# The keys of `[data]` that still count when Python hands over the data.
KEPT_FROM_PYTHON = {"partition", "speed_correlation", "server", "long_tail", "task", "shape", "scale"}
_FORMS = "(x, y), a torch Dataset, a DataFrame, a (train, test) tuple of those, or a list or dict of clients"


def from_python(data: Any, settings: Data) -> Dataset:
    with blame("data"):
        train, test = _pair(data)
        if _holds_clients(train):
            return settings.prepared(from_arrays(*_clients(train, test), settings.task))
        return settings.prepared(from_arrays(_raw(train), None if test is None else _raw(test), settings.task))


def _is_set(data: Any) -> bool:
    """Samples with their labels, as opposed to features or labels alone."""
    if isinstance(data, Mapping | torch_data.Dataset | torch_data.DataLoader):
        return True
    return isinstance(data, tuple) and len(data) == 2


def _holds_clients(data: Any) -> bool:
    if isinstance(data, list):
        # A client is no row of numbers, as (0.5, 1.5) is.
        return any(_is_set(item) and not (isinstance(item, tuple) and np.isscalar(item[0])) for item in data[:2])
    return isinstance(data, Mapping)


def _pair(data: Any) -> tuple[Any, Any]:
    """The training data, and the test data or None."""
    if isinstance(data, Mapping) and set(data) == {"train", "test"}:
        return data["train"], data["test"]
    if isinstance(data, tuple) and len(data) == 2 and all(_is_set(part) or _holds_clients(part) for part in data):
        return data
    return data, None


def _named(clients: Any) -> dict[Any, Any]:
    return dict(clients if isinstance(clients, Mapping) else enumerate(clients))


def _clients(clients: Any, test: Any) -> tuple[Raw, Raw | None]:
    pairs = {name: _pair(client) for name, client in _named(clients).items()}
    if not pairs:
        raise InputError("has no clients")
    numbers = {name: number for number, name in enumerate(pairs)}
    tests = {name: own for name, (_, own) in pairs.items() if own is not None}
    if tests and test is not None:
        raise InputError("has test sets both inside the clients and beside them; give one of the two")
    if tests and (lacking := [name for name in pairs if name not in tests]):
        raise InputError(f"client {lacking[0]!r} has no test set, but others do; give one to all or to none")

    def together(sets: dict[Any, Any]) -> Raw:
        return gathered(list(_each(sets)), [numbers.get(name, NOBODY) for name in sets])

    train = together({name: own for name, (own, _) in pairs.items()})
    if tests or _holds_clients(test):
        with blame("test set"):
            return train, together(tests or _named(test))
    return train, None if test is None else _raw(test)


def _each(clients: dict[Any, Any]) -> Iterator[Raw]:
    for name, client in clients.items():
        with blame(f"client {name!r}"):
            raw = checked(_raw(client))
        yield raw


def _raw(data: Any) -> Raw:
    if isinstance(data, torch_data.DataLoader):
        raise InputError("is a DataLoader; pass its .dataset, since the scenario sets the batches")
    if type(data) is torch_data.TensorDataset:
        data = data.tensors
    elif isinstance(data, torch_data.Dataset):
        return _read(data)
    if not isinstance(data, tuple | list) or len(data) != 2 or _holds_clients(data):
        raise InputError(f"must be {_FORMS}")
    if isinstance(data[0], pd.DataFrame) and len(text := data[0].select_dtypes(["string", "category"]).columns):
        try:
            data[0][text].astype(float)
        except (TypeError, ValueError):
            raise InputError(
                f"has text among the columns {list(text)[:5]}; pass one DataFrame, with data.label"
            ) from None
    return Raw(data[0], data[1])


def _read(dataset: Any) -> Raw:
    """Each item once. A random transform is therefore drawn once, the same in every run."""
    streamed = isinstance(dataset, torch_data.IterableDataset)
    if not (streamed or hasattr(dataset, "__len__")):
        raise InputError("is a Dataset without a length; give it __len__")
    features: list[Any] = []
    labels = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for index, item in enumerate(dataset if streamed else (dataset[i] for i in range(len(dataset)))):
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise InputError(f"item {index} must be a pair (features, label), not a {type(item).__name__}")
            x, y = map(_copied, item)
            if features and x.shape != features[0].shape:
                raise InputError(f"item {index} has the shape {x.shape}, but item 0 has {features[0].shape}")
            # An item costs its overhead too, which also ends an endless stream of tiny ones.
            check_size(max(x.size, 200) * (index + 1 if streamed else len(dataset)))
            features.append(x)
            labels.append(y)
    return Raw(features, labels)


def _copied(value: Any) -> Any:
    """A copy, since a Dataset may reuse its buffer."""
    if isinstance(value, Image.Image):
        return np.atleast_3d(np.asarray(value)).transpose(2, 0, 1)
    return np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)

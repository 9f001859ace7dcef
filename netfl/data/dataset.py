"""A data set in memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netfl.engine.random import Stream
from netfl.errors import InputError

Ints = NDArray[np.int64]
MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Samples:
    x: NDArray[np.float32]  # one flat row a sample
    y: Ints
    owner: Ints | None = None  # the device that holds each sample, where the data come with their own split

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class Dataset:
    train: Samples
    test: Samples
    shape: tuple[int, ...]  # of one sample; images are (channels, height, width)
    classes: int


def from_arrays(train: tuple[Any, Any], test: tuple[Any, Any] | None = None) -> Dataset:
    """Without a test set, a fifth of each class is held out: the same fifth in every run."""
    x, y = _checked(*train)
    if test is None:
        held = np.zeros(len(y), bool)
        held[by_label(y, Stream(0, "holdout").generator())[::5]] = True
        return from_arrays((x[~held], y[~held]), (x[held], y[held]))
    test_x, test_y = _checked(*test)
    if test_x.shape[1:] != x.shape[1:]:
        raise InputError(f"training samples have the shape {x.shape[1:]}, but test samples {test_x.shape[1:]}")
    return Dataset(
        Samples(x.reshape(len(y), -1), y),
        Samples(test_x.reshape(len(test_y), -1), test_y),
        (1, *x.shape[1:]) if x.ndim == 3 else x.shape[1:] or (1,),
        int(max(y.max(), test_y.max())) + 1,
    )


def by_label(labels: Ints, rng: np.random.Generator) -> Ints:
    """Sample numbers sorted by label, in random order within each."""
    shuffled = rng.permutation(len(labels))
    return shuffled[np.argsort(labels[shuffled], kind="stable")]


def _checked(features: Any, labels: Any) -> tuple[NDArray[np.float32], Ints]:
    try:
        x, y = np.asarray(features), np.asarray(labels).astype(np.float64)
        pixels = x.dtype == np.uint8 and x.ndim > 2
        x = np.require(np.divide(x, 255, dtype=np.float32) if pixels else x, np.float32, ["C", "W"])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"features and labels must be arrays of numbers ({error})") from None
    if y.ndim != 1 or x.shape[:1] != y.shape or not x.size:
        raise InputError(f"needs samples with one label each, not features of shape {x.shape} and labels of {y.shape}")
    if not np.isfinite([x.min(), x.max()]).all():
        raise InputError(f"sample {np.argwhere(~np.isfinite(x))[0, 0]} has a value that is missing or infinite")
    if (wrong := ~((y == np.floor(y)) & (y >= 0) & (y < MOST_CLASSES))).any():
        raise InputError(f"labels must be whole numbers from 0 to {MOST_CLASSES - 1:,}, not {y[wrong][0]}")
    return x, y.astype(np.int64)

"""The shape and the scale of a data set's features."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from netfl.data.dataset import Dataset
from netfl.errors import InputError

Scale = Literal["standard", "max", "none"]


def shaped(dataset: Dataset, shape: Sequence[int]) -> Dataset:
    if math.prod(shape) != (values := dataset.train.x.shape[1]):
        raise InputError(f"data.shape {list(shape)} needs {math.prod(shape):,} values a sample, not {values:,}")
    return replace(dataset, shape=(1, *shape) if len(shape) == 2 else tuple(shape))


def scaled(dataset: Dataset, scale: Scale) -> Dataset:
    """By statistics of the training set alone, so that nothing of the test set leaks into training."""
    if scale == "none":
        return dataset
    train, test = dataset.train, dataset.test
    if scale == "max":
        largest = max(train.x.max(), -train.x.min()) or 1
        x, test_x = train.x / largest, test.x / largest
    else:
        x, test_x = _standardised(train.x, test.x)
    y, test_y = _standardised(train.y, test.y) if dataset.regression else (train.y, test.y)
    return replace(dataset, train=replace(train, x=x, y=y), test=replace(test, x=test_x, y=test_y))


def _standardised(train: NDArray[np.float32], test: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Columns of 0 and 1 stay as they are: dividing by its deviation would make a rare category huge."""
    flags = ((train == 0) | (train == 1)).all(0)
    mean = np.where(flags, 0, train.mean(0, np.float64)).astype(np.float32)
    centred = train - mean
    deviation = np.sqrt(np.einsum("ij,ij->j", centred, centred, dtype=np.float64) / len(train))
    deviation[flags | (np.ptp(train, axis=0) == 0)] = 1
    return [np.divide(part, deviation.astype(np.float32), out=part) for part in (centred, test - mean)]

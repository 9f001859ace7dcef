"""Quantizer and codes are written once, for NumPy's arrays and for torch's tensors on a GPU. This is all that
differs."""

import sys
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

HOST = np.empty(0)
AND, OR, XOR = np.bitwise_and, np.bitwise_or, np.bitwise_xor
_BIT_VALUES = 128 >> np.arange(8, dtype=np.uint8)


def library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def beside(other: Any, array: NDArray[Any]) -> Any:
    """The array, where the other one is. torch has no logic on unsigned words, so it gets signed ones."""
    if isinstance(other, np.ndarray):
        return array
    return library(other).asarray(array.view(np.int64) if array.dtype == np.uint64 else array, device=other.device)


def on_host(array: Any) -> NDArray[Any]:
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def cast(array: Any, dtype: str, copy: bool | None = None) -> Any:
    return (xp := library(array)).asarray(array, dtype=getattr(xp, dtype), copy=copy)


def zeros(like: Any, *shape: int) -> Any:
    return library(like).zeros(shape, dtype=like.dtype, device=like.device)


def fold(operation: np.ufunc, rows: Any) -> Any:
    """Along the first axis, which may be empty for OR and XOR."""
    if isinstance(rows, np.ndarray):
        return operation.reduce(rows)
    return reduce(getattr(library(rows), operation.__name__), rows) if len(rows) else zeros(rows, *rows.shape[1:])


def to_words(flags: Any) -> Any:
    """Bytes, of which each that is not zero becomes a set bit."""
    if isinstance(flags, np.ndarray):
        return np.packbits(flags).view(np.uint64)
    xp = library(flags)
    return ((flags != 0).view(-1, 8) * beside(flags, _BIT_VALUES)).sum(1, dtype=xp.uint8).view(xp.int64)


def to_flags(words: Any) -> Any:
    """A byte of 0 or 1 for each bit."""
    if isinstance(words, np.ndarray):
        return np.unpackbits(np.ascontiguousarray(words).view(np.uint8))
    return (words.contiguous().view(library(words).uint8)[:, None] & beside(words, _BIT_VALUES)).sign().flatten()

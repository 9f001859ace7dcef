"""The record of every task, packed as numbers so that millions fit."""

from array import array
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Outcome(IntEnum):
    AGGREGATED = 0
    LATE = 1
    LOST = 2
    STALE = 3
    SURPLUS = 4
    UNFINISHED = 5


class TaskLog:
    COLUMNS = (
        *("device", "round", "start_s", "download_end_s", "compute_end_s", "end_s"),
        *("steps", "staleness", "outcome", "weight", "bytes_down", "bytes_up", "energy_j"),
    )

    def __init__(self) -> None:
        self._cells = array("d")
        self.add = self._cells.extend  # one row, in the order of COLUMNS; times in nanoseconds, NaN if not reached

    def columns(self) -> dict[str, NDArray[Any]]:
        """In the order in which the tasks started, with times in seconds."""
        columns = dict(zip(self.COLUMNS, np.frombuffer(self._cells).reshape(-1, len(self.COLUMNS)).T, strict=True))
        order = np.lexsort((columns["device"], columns["start_s"]))
        return {name: cells[order] / 1e9 if name.endswith("_s") else cells[order] for name, cells in columns.items()}

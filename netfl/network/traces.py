"""Access links whose rate follows a recorded trace."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from netfl.engine.time import SECOND, ticks
from netfl.errors import InputError, blame
from netfl.network.paths import exact_rate
from netfl.scenario.files import Files
from netfl.scenario.settings import OneOrMore, Settings
from netfl.scenario.sheets import Row, Sheet, cell, is_number
from netfl.scenario.units import DELAY, RATE, SIZE, Delay

MILLISECOND = SECOND // 1000
PACKET_RATE = 1500 * 8 * 1000  # bit/s, of one Mahimahi packet in a millisecond
WINDOW = SECOND // 10


class Traced(Settings):
    """An `uplink` or `downlink` that follows a Mahimahi or two-column trace, in a loop."""

    trace: OneOrMore[str]
    """A file, a folder or a list of them. The files are dealt to the group's devices in turn."""
    offset: Delay | None = None
    """Where in the trace each device starts. Default: at random, alike for its two directions."""
    scale: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Multiplies the rates."""

    def load(self, files: Files, devices: int) -> list["Trace"]:
        names: list[Path] = []
        for name in self.trace:
            folder = files.path(name)
            inside = sorted(path.name for path in folder.glob("[!.]*") if path.is_file())
            names += [Path(name, file) for file in inside] or [Path(name)]
        return [files.read(read_trace, name, self.scale) for name in names[:devices]]


class Trace:
    """A rate that is constant between breakpoints, and repeats. In the integer units of `paths`."""

    def __init__(self, times: Sequence[int], bit_per_s: Sequence[float]) -> None:
        self._times = [time - times[0] for time in times]
        self._rates = [exact_rate(rate) if rate else 0 for rate in bit_per_s]
        amounts = (rate * (b - a) for rate, (a, b) in zip(self._rates, pairwise(times), strict=True))
        self._sums = [0, *accumulate(amounts)]
        self.period, self._total = self._times[-1], self._sums[-1]
        if not self._total:
            raise InputError("delivers nothing: its rate is zero throughout, or it lasts no time")
        self.mean = self._total / self.period / 1e9  # bit/s

    def amount(self, start: int, end: int) -> int:
        return self._until(end) - self._until(start)

    def _until(self, time: int) -> int:
        loops, time = divmod(time, self.period)
        i = bisect_right(self._times, time) - 1
        return loops * self._total + self._sums[i] + self._rates[i] * (time - self._times[i])

    def time_for(self, start: int, amount: int) -> int:
        """How long the amount takes, waiting out any outage."""
        loops, rest = divmod(self._until(start) + amount - 1, self._total)
        i = bisect_left(self._sums, rest + 1) - 1
        return max(0, loops * self.period + self._times[i] + (rest + 1 - self._sums[i]) // self._rates[i] - start)

    def window(self, start: int) -> int:
        """For how long the rate may be taken as constant: to the next breakpoint, or over several within 0.1 s."""
        following = self._times[bisect_right(self._times, start % self.period)] - start % self.period
        end = (start + WINDOW) % self.period
        return max(following, WINDOW - end + self._times[bisect_right(self._times, end) - 1])


def read_trace(path: Path, scale: float = 1.0) -> Trace:
    sheet = Sheet(path, spaces=True)
    first = next((i for i, (_, cells) in enumerate(sheet.rows) if all(map(is_number, filter(None, cells)))), None)
    if first is None:
        raise InputError("holds no trace: expected a millisecond on each line (Mahimahi), or seconds and Mbit/s")
    filled = [(line, list(filter(None, cells))) for line, cells in sheet.rows]
    width = len(filled[first][1])
    while first and len(above := filled[first - 1][1]) == width and any(map(is_number, above)):
        first -= 1  # a damaged row, not a title
    rows = filled[first:]
    for line, cells in rows:
        if len(cells) != width or width > 2:
            raise InputError(
                f"line {line} has {len(cells)} values; a trace has one on every line, or two on every line"
            )
    _, header = max((row for row in sheet.rows[:first] + sheet.comments if row[0] < rows[0][0]), default=(0, []))
    time_unit, rate_unit = _units(" ".join(header))
    if width == 1 and (rate_unit or DELAY.units.get(time_unit, 0) not in (0, DELAY.units["ms"])):
        raise InputError(f"one column is read as Mahimahi's milliseconds, but its header says {rate_unit or time_unit}")
    times, rates = _mahimahi(rows) if width == 1 else _two_columns(sheet, rows, time_unit or "s", rate_unit or "Mbit/s")
    return Trace(times, [rate * scale for rate in rates])


def _units(header: str) -> tuple[str, str]:
    """The units of time and of rate that the line above the data names, if any. "5 min" belongs to a title."""
    spelt = re.sub(
        r"(?i)[ _]per[ _]|(?<=bit)_(?=s)|(?<=bits)_(?=s)| ?/ ?", "/", re.sub(r"\d[\d.,]* ?[^\W\d_]+", "", header)
    )
    words = re.findall(r"[^\W\d_]+(?:/[^\W\d_]+)?", re.sub(r"(?i)/sec(ond)?s?", "/s", spelt))
    rate, size, time = (
        next((word for word in words if word.lower() in {unit.lower() for unit in dimension.units}), "")
        for dimension in (RATE, SIZE, DELAY)
    )
    if not rate and (unknown := size if len(size) > 1 else next((w for w in words if w.lower().endswith("/s")), "")):
        raise InputError(f"its header says {unknown}, which is no rate that netfl knows; write it as in Mbit/s")
    return time.lower(), rate


def _mahimahi(rows: list[Row]) -> tuple[list[int], list[float]]:
    """Each line is a millisecond in which one packet may leave. The packet drains over the millisecond before it."""
    for line, (text,) in rows:
        if not re.fullmatch(r"\d{1,12}", text):
            raise InputError(
                f"line {line}: a trace of one column lists whole milliseconds (Mahimahi), not {text[:20]!r}"
            )
    stamps = np.array([int(text) for _, (text,) in rows])
    _check_rising(rows, stamps)
    ends, packets = np.unique(np.where(stamps == 0, stamps[-1], stamps), return_counts=True)  # 0 closes the loop
    times = np.unique([0, *ends, *np.maximum(ends - 1, 0)])
    rates = np.zeros(len(times))
    rates[np.searchsorted(times, ends)] = packets * PACKET_RATE
    return [time * MILLISECOND for time in times.tolist()], rates[1:].tolist()


def _two_columns(sheet: Sheet, rows: list[Row], time_unit: str, rate_unit: str) -> tuple[list[int], list[float]]:
    """A row's rate covers the interval that ends at that row."""
    sheet.settle_decimal_mark(text for _, cells in rows for text in cells)
    with blame("column 1"):
        times = sheet.column(rows, 0, DELAY, time_unit)
        _check_rising(rows, np.array(times))
    with blame("column 2"):
        rates = sheet.column(rows, 1, replace(RATE, least=0, unlimited=False), rate_unit)
    return [ticks(time - times[0]) for time in times], rates[1:]


def _check_rising(rows: list[Row], times: np.ndarray) -> None:
    for i in np.flatnonzero(np.diff(times) < 0)[:1] + 1:
        raise InputError(f"line {rows[i][0]}: time runs backwards, to {cell(rows[i][1], 0)}")

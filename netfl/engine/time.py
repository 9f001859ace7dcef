"""Simulated time is a whole number of nanoseconds, so that ties are exact."""

from typing import Final

SECOND: Final = 10**9
NEVER: Final = 2**63 - 1


def ticks(seconds: float) -> int:
    return round(seconds * SECOND)

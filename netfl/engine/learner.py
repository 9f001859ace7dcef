"""All that the clock knows of the arithmetic. Models and updates are opaque handles here."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

Handle = Any


class Score(NamedTuple):
    accuracy: float
    loss: float
    diverged: bool = False


class Update(Protocol):
    """What the server knows of an update that has reached it."""

    device: int
    samples: int
    steps: int
    staleness: int
    base: Handle  # the model that the device received
    result: Handle  # its difference from that model


class Parcel(Protocol):
    """A message that has arrived, and what was done to it on the way."""

    key: tuple[int, int, bool]  # sender, its task's number, and whether it went up
    compression: Any

    @property
    def codings(self) -> list[Any]: ...


class Rule(Protocol):
    """The part of an algorithm that needs no tensor."""

    @property
    def updates_per_step(self) -> int:
        """Without rounds: how many arrivals change the model."""

    def weigh(self, updates: Sequence[Update]) -> list[float]: ...


class Learner:
    """Orders nothing, which is a timing-only run. `training.learner.TorchLearner` does the real work."""

    def initial(self) -> Handle:
        return None

    def train(self, model: Handle, device: int, task: int, steps: int, accepted: int) -> Handle:
        """Order the device's `task`-th local training; the server had accepted `accepted` updates when it began."""
        return None

    def aggregate(self, model: Handle, updates: Sequence[Update], weights: Sequence[float]) -> Handle:
        return None

    def average(self, models: Sequence[Handle], weights: Sequence[float]) -> Handle:
        return None

    def carry(self, sent: Handle, parcel: Parcel, bases: tuple[Handle, Handle] | None = None) -> Handle:
        """What the receiver gets. With `bases`, the difference from the first travels, and is added to the second."""
        return None

    def settle(self, parcel: Parcel, accepted: bool, start: float) -> None:
        """The fate of the task that the parcel belonged to, which started at this time."""

    def flush(self, model: Handle, spare: Iterable[Handle]) -> None:
        """Run the orders behind a model now, perhaps with some spare ones."""

    def score(self, model: Handle) -> Score:
        return Score(math.nan, math.nan)

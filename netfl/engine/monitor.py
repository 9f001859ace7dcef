"""When a run is evaluated, and when it stops."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, model_validator

from netfl.engine.clock import Clock, Phase, Process, Timer
from netfl.engine.learner import Score
from netfl.engine.time import SECOND, ticks
from netfl.errors import InputError
from netfl.scenario.settings import Count, Settings
from netfl.scenario.units import Duration

DEFAULT_EVALUATIONS = 100
MOST_EVALUATIONS = 10**6
Accuracy = Annotated[float, Field(gt=0, le=1)]


def _period(value: Any) -> TypeAdapter[Any]:
    return TypeAdapter(Count if isinstance(value, int) else Duration)


Period = Annotated[  # rounds as an int, seconds as a float
    int | float,
    PlainValidator(lambda value: _period(value).validate_python(value, strict=True)),
    PlainSerializer(lambda value: _period(value).dump_python(value)),
]


class Stop(Settings):
    """A run ends at the first of these that it meets. `time` or `rounds` is required."""

    time: Duration | None = None
    """Simulated time. Arrivals at exactly this time count."""
    rounds: Count | None = None
    """Rounds completed. Under `async` a round is one change of the server's model."""
    accuracy: Accuracy | None = None
    """A fraction, checked at each evaluation."""

    @model_validator(mode="after")
    def _ends(self) -> Self:
        if self.time is None and self.rounds is None:
            raise InputError("needs a time or a number of rounds; an accuracy alone may never be reached")
        return self


class Evaluation(Settings):
    """The server's model is scored at the start, at the end and periodically, in no simulated time."""

    every: Period | None = None
    """A time, or a number of rounds. Default: a hundredth of `stop.time`, or else of `stop.rounds`."""
    on: Literal["global", "clients"] = "global"
    """`global`: one test set. `clients`: the mean over clients, each on test data of its own distribution."""
    target_accuracy: Accuracy | None = None
    """The accuracy that `time_to_target_s` refers to. Default: `stop.accuracy`."""


class Status(NamedTuple):
    round: int
    updates: int
    bytes_up: int
    bytes_down: int
    energy_j: float


class Monitor:
    """Keeps the run's curve. The clock waits for each evaluation, so it never passes a stop."""

    def __init__(
        self,
        clock: Clock,
        stop: Stop,
        every: int | float | None,
        measure: Callable[[], tuple[Score, Status]],
        progress: Callable[[float], None],
    ) -> None:
        self.rows: list[dict[str, float]] = []
        self._clock, self._stop, self._measure, self._progress = clock, stop, measure, progress
        self._every_rounds = 0
        if isinstance(every, float):
            self._times: Iterable[int] = range(ticks(every), 2**100, ticks(every))
        elif every is None and stop.time:
            self._times = [ticks(stop.time) * i // DEFAULT_EVALUATIONS for i in range(1, DEFAULT_EVALUATIONS)]
        else:
            self._times = []
            self._every_rounds = every or math.ceil((stop.rounds or 1) / DEFAULT_EVALUATIONS)

    def start(self) -> None:
        self._clock.process(self._watch())
        if self._stop.time:
            Timer(self._clock, ticks(self._stop.time), Phase.STOP, lambda _: self.end("time")).passive()
        self.evaluate()

    def _watch(self) -> Process:
        for count, time in enumerate(self._times):
            if count == MOST_EVALUATIONS:
                raise InputError(
                    f"has evaluated {count:,} times, which is the limit; make it longer", "evaluation.every"
                )
            yield Timer(self._clock, time - self._clock.now, Phase.EVALUATE).passive()
            self.evaluate()

    def round_ended(self, rounds: int) -> None:
        if rounds == self._stop.rounds:
            self.end("rounds")
        elif self._every_rounds and rounds % self._every_rounds == 0:
            self.evaluate()

    def end(self, reason: str) -> None:
        """The last evaluation may give a better reason: the target, or divergence."""
        self.evaluate()
        self._clock.stop(reason)

    def evaluate(self) -> None:
        score, status = self._measure()
        time = self._clock.now / SECOND
        if self.rows and (self.rows[-1]["time_s"], self.rows[-1]["round"]) == (time, status.round):
            self.rows.pop()
        self.rows.append({"time_s": time, "accuracy": score.accuracy, "loss": score.loss, **status._asdict()})
        self._progress(max(time / (self._stop.time or math.inf), status.round / (self._stop.rounds or math.inf)))
        if score.diverged:
            self._clock.stop("diverged")
        elif score.accuracy >= (self._stop.accuracy or math.inf):
            self._clock.stop("accuracy")

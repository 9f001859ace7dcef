"""The settings of one run, and the rules that span its tables."""

from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import Field, model_validator

from netfl.algorithms import ALGORITHMS
from netfl.algorithms.base import Algorithm
from netfl.algorithms.fedavg import FedAvg
from netfl.channel.compression import Compression
from netfl.channel.settings import Channel
from netfl.data.sources import Data
from netfl.devices.groups import DeviceGroup
from netfl.engine.monitor import MOST_EVALUATIONS, Evaluation, Stop
from netfl.errors import InputError, under
from netfl.network.settings import NetworkSettings
from netfl.protocols.asynchronous import Async
from netfl.protocols.hierarchical import Hierarchical
from netfl.protocols.server import Protocol
from netfl.protocols.synchronous import Sync
from netfl.scenario.distributions import Spread
from netfl.scenario.files import Files
from netfl.scenario.settings import Kinds, Settings, Shape, check_name
from netfl.training.models import MODELS, ModelSettings
from netfl.training.settings import Training

MOST_DEVICES = 10_000_000


class Scenario(Settings):
    data: Data = Data()
    model: Annotated[ModelSettings, Kinds(*MODELS)]
    training: Training = Training()
    devices: Annotated[dict[str, DeviceGroup], Field(min_length=1)]
    network: NetworkSettings = NetworkSettings()
    channel: Channel | None = None
    compression: Compression | None = None
    protocol: Annotated[Protocol, Kinds(Sync, Async, Hierarchical, default="sync")] = Sync()
    algorithm: Annotated[Algorithm, Kinds(*ALGORITHMS, default="fedavg")] = FedAvg()
    stop: Stop
    evaluation: Evaluation = Evaluation()

    @property
    def size(self) -> int:
        return sum(group.count for group in self.devices.values())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.devices:
            check_name(name, "devices")
        if (kind := self.protocol.kind) not in self.algorithm.protocols:
            fitting = ", ".join(cls.model_fields["kind"].default for cls in ALGORITHMS if kind in cls.protocols)
            problem = f"{self.algorithm.kind} does not run under the {kind} protocol; these do: {fitting}"
            raise InputError(problem, "algorithm.kind")
        every = self.evaluation.every
        if isinstance(every, float) and (self.stop.time or 0) / every > MOST_EVALUATIONS:
            raise InputError(f"would evaluate more than {MOST_EVALUATIONS:,} times", "evaluation.every")
        return self

    def resolved(self, files: Files) -> Self:
        """With the defaults that one table takes from another, or from a file."""
        devices = {}
        for name, group in self.devices.items():
            with under(f"devices.{name}"):
                devices[name] = group.counted(files)
        if (size := sum(group.count for group in devices.values())) > MOST_DEVICES:
            raise InputError(f"the fleet has {size:,} devices; the limit is {MOST_DEVICES:,}", "devices")
        self.protocol.check_fleet(size)
        algorithm = self.algorithm
        if self.protocol.draws_by_size and "weights" not in algorithm.model_fields_set:
            algorithm = algorithm.model_copy(update={"weights": "equal"})  # or size would count twice
        target = self.evaluation.target_accuracy or self.stop.accuracy
        return self.model_copy(
            update={
                "devices": devices,
                "algorithm": algorithm,
                "training": algorithm.local_training(self.training),
                "evaluation": self.evaluation.model_copy(update={"target_accuracy": target}),
            }
        )


@cache
def shapes() -> dict[str, Shape]:
    """What each table of a scenario may be, by dotted key; `*` stands for a name of the user's."""
    return dict(_tables(Scenario, ""))


def _tables(cls: type[Settings], path: str) -> Iterator[tuple[str, Shape]]:
    for key, field in cls.model_fields.items():
        if shape := _shape(field.rebuild_annotation()):
            dotted = f"{path}{key}.*" if get_origin(field.annotation) is dict else path + key
            yield dotted, shape
            for option in shape.classes.values() if isinstance(shape, Kinds) else [shape]:
                yield from _tables(option, f"{dotted}.")


def _shape(annotation: Any) -> Shape | None:
    if isinstance(annotation, Kinds) or (isinstance(annotation, type) and issubclass(annotation, Settings)):
        return annotation
    if get_origin(annotation) is Annotated:  # a marker, which comes last, overrules the type that it marks
        marked, *markers = get_args(annotation)
        own = [marker for marker in markers if isinstance(marker, Kinds | Spread)]
        return _shape(own[0] if own else marked)
    return next(filter(None, map(_shape, get_args(annotation))), None)

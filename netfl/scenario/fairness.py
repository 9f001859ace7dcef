"""Refusing studies whose comparison would be unfair by construction."""

from collections.abc import Sequence

from netfl.errors import InputError
from netfl.scenario.files import Files
from netfl.scenario.schema import Scenario


def comparable(scenarios: Sequence[Scenario], files: Files) -> Sequence[Scenario]:
    """The scenarios, with the defaults that hold for a whole study."""
    if len({scenario.protocol.kind for scenario in scenarios}) > 1 and any(s.stop.rounds for s in scenarios):
        raise InputError("a study that mixes protocols must stop by time: their rounds are not alike", "stop.rounds")
    if len({scenario.evaluation.on for scenario in scenarios}) > 1:
        raise InputError("must be the same in every run of a study", "evaluation.on")
    steps: dict[str, set[object]] = {
        "batch size": {
            ("full", s.size) if s.training.batch_size == "full" else s.training.batch_size for s in scenarios
        },
        "model": {scenario.model.model_dump_json(exclude={"payload"}) for scenario in scenarios},
    }
    priced = [
        name
        for scenario in scenarios
        for name, group in scenario.devices.items()
        if "step_time" in group.quantities(files)
    ]
    for what, values in steps.items():
        if priced and len(values) > 1:
            problem = f"prices one step of one model at one batch size, but the runs differ in {what}"
            raise InputError(f"{problem}; use sample_time or flops", f"devices.{priced[0]}.step_time")
    return scenarios

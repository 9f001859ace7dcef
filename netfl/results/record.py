"""What one run produced, as tables."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from netfl.engine.log import Outcome
from netfl.protocols.world import World
from netfl.scenario.schema import Scenario
from netfl.training.learner import TorchLearner

GENIE = "the genie decoder is a bound that no receiver can reach"
OUTCOMES = [outcome.name.lower() for outcome in Outcome]


@dataclass(frozen=True)
class Record:
    summary: dict[str, Any]
    metrics: pd.DataFrame
    tasks: pd.DataFrame
    clients: pd.DataFrame
    messages: pd.DataFrame
    weights: dict[str, Tensor] | None
    details: dict[str, Any]  # for run.json


def make_record(scenario: Scenario, world: World, schedules: list[dict[str, Any]]) -> Record:
    columns = ["time_s", "round", "updates", "accuracy", "loss", "bytes_up", "bytes_down", "energy_j"]
    metrics, tasks = pd.DataFrame(world.monitor.rows)[columns], _tasks(world)
    clients, weights, path = _clients(world, tasks), None, "none: timing only"
    messages, nmse = pd.DataFrame(), math.nan
    if isinstance(learner := world.learner, TorchLearner):
        clients["accuracy"], weights = learner.client_accuracy(world.model), learner.state_dict(world.model)
        messages, nmse = pd.DataFrame(learner.carrier.report()), learner.carrier.update_nmse(world.fleet.size)
        path = f"client by client: {why}" if (why := learner.trainer.unstackable) else "stacked"
    last = world.monitor.rows[-1]
    summary = {
        "stop_reason": world.clock.stop_reason,
        "time_s": last["time_s"],
        "rounds": last["round"],
        **{key: last[key] for key in ("updates", "accuracy", "loss")},
        **_to_target(metrics, None if weights is None else scenario.evaluation.target_accuracy),
        **{key: last[key] for key in ("bytes_up", "bytes_down", "energy_j")},
        "bytes_relayed": world.relayed_bytes,
        "update_nmse": nmse,
        "tasks": len(tasks),
        "wasted_share": _wasted_share(tasks),
        "note": "; ".join(_notes(world, tasks)),
    }
    details: dict[str, Any] = {"training": path, "message_bytes": world.workload.message_bytes}
    if not world.layout.is_star:
        details["server_at"] = world.layout.topology.ids[world.layout.hubs[0].node]
    if schedules:
        details["allocation"] = schedules
    return Record(summary, metrics, tasks, clients, messages, weights, details)


def _tasks(world: World) -> pd.DataFrame:
    tasks = pd.DataFrame(world.log.columns(), copy=False)
    tasks["outcome"] = pd.Categorical.from_codes(tasks.outcome.astype("int8"), pd.Index(OUTCOMES))
    return tasks.astype(dict.fromkeys(("device", "round", "steps", "bytes_down", "bytes_up"), "int64"))


def _clients(world: World, tasks: pd.DataFrame) -> pd.DataFrame:
    fleet, layout = world.fleet, world.layout
    nodes = pd.Index(layout.topology.ids)
    edges = np.array([-1, *(hub.node for hub in layout.hubs[1:])])
    return pd.DataFrame(
        {
            "device": np.arange(fleet.size),
            "group": pd.Categorical.from_codes(fleet.group, pd.Index(fleet.names)),
            "at": pd.Categorical.from_codes(layout.node - layout.is_star, nodes),  # -1 is empty
            "edge": pd.Categorical.from_codes(edges[layout.hub], nodes),
            **fleet.columns(),
            "erasure": _erasures(world),
            "samples": world.workload.samples,
            "tasks": np.bincount(tasks.device, minlength=fleet.size),
            "aggregated": np.bincount(tasks.device[tasks.outcome == "aggregated"], minlength=fleet.size),
            "weight": np.bincount(tasks.device, tasks.weight, fleet.size),
            "energy_j": np.bincount(tasks.device, tasks.energy_j, fleet.size) + 0 * fleet.compute_power,  # or unknown
            "accuracy": math.nan,
        }
    )


def _erasures(world: World) -> np.ndarray:
    erasures = np.full(world.fleet.size, np.nan)
    for key, medium in world.channels.media.items() if world.channels else ():
        if isinstance(key, int):
            erasures[world.fleet.slices[key]] = medium.erasures
    return erasures


def _to_target(metrics: pd.DataFrame, target: float | None) -> dict[str, float]:
    reached = (metrics.accuracy >= (target or math.inf)).to_numpy()
    stays = np.logical_and.accumulate(reached[::-1])[::-1]

    def first(column: str, rows: Any) -> float:
        return float(metrics[column].iloc[rows.argmax()]) if rows.any() else math.nan

    return {
        "target_accuracy": target or math.nan,
        "time_to_target_s": first("time_s", reached),
        "time_to_stay_s": first("time_s", stays),
        "updates_to_target": first("updates", reached),
    }


def _wasted_share(tasks: pd.DataFrame) -> float:
    """Of compute time. Tasks that the stop cut short count on neither side: nothing is known of their fate."""
    computing = (tasks.compute_end_s.fillna(tasks.end_s) - tasks.download_end_s)[tasks.outcome != "unfinished"]
    return float(computing[tasks.outcome != "aggregated"].sum() / total) if (total := computing.sum()) else math.nan


def _notes(world: World, tasks: pd.DataFrame) -> list[str]:
    notes = [world.stall] if world.stall else []
    if not (tasks.outcome == "aggregated").any():
        notes.append("no update was applied")
    if idle := world.fleet.size - len(world.eligible):
        notes.append(f"{idle:,} of {world.fleet.size:,} devices hold no samples and got no task")
    if cut_off := world.layout.unreachable:
        notes.append(
            f"{cut_off:,} of {len(world.layout.topology.ids):,} nodes cannot reach the server and hold no device"
        )
    if world.channels and any(medium.channel.decoder == "genie" for medium in world.channels.media.values()):
        notes.append(GENIE)
    return notes

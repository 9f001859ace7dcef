"""The data, model and graph of a study's runs: what Python handed over, or else what each scenario names."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import networkx as nx
from torch import nn

from netfl.data.dataset import Dataset, from_arrays
from netfl.engine.random import Stream
from netfl.errors import InputError, blame
from netfl.scenario.files import Files
from netfl.scenario.schema import Scenario
from netfl.training.net import Net, seeded

UserModel = nn.Module | Callable[[], nn.Module]
# The keys of a table that still count when Python hands over the model, the data or the graph.
KEPT = {
    "model": {"payload"},
    "data": {"partition", "speed_correlation"},
    "network": {"server_bandwidth", "default_link", "server", "failures", "channels"},
}


class Inputs:
    def __init__(
        self, files: Files, model: UserModel | None = None, data: Any = None, graph: nx.Graph | None = None
    ) -> None:
        if not isinstance(graph, nx.Graph | None):
            raise InputError("must be a networkx graph", "network")
        self.files, self.model, self.graph = files, model, graph
        self.data = None if data is None else _dataset(data)
        self._replaced = [table for table, given in zip(KEPT, (model, data, graph), strict=True) if given is not None]
        self._made: set[nn.Parameter] = set()
        self._loaded: tuple[object, Dataset] | None = None

    def check_replaced(self, scenarios: Sequence[Scenario]) -> None:
        for table in self._replaced:
            if len({getattr(scenario, table).model_dump_json(exclude=KEPT[table]) for scenario in scenarios}) > 1:
                raise InputError(f"differs between the runs, but {table}= replaces it in all of them", table)

    def described(self, scenario: Scenario) -> dict[str, Any]:
        """The scenario's tables, without the keys that were replaced."""
        tables = scenario.as_table()
        for name in self._replaced:
            kept = {key: value for key, value in tables[name].items() if key in KEPT[name]}
            tables[name] = {"given": "from Python"} | kept
        return tables

    def dataset(self, scenario: Scenario, seed: int) -> Dataset:
        if self.data:
            return self.data
        source = scenario.data.source(scenario.size, seed)
        if not self._loaded or self._loaded[0] != source:
            self._loaded = source, scenario.data.load(self.files, scenario.size, seed)
        return self._loaded[1]

    def net(self, scenario: Scenario, dataset: Dataset, seed: int) -> Net:
        with blame("model"), seeded(Stream(seed, "model").bits()):
            if self.model is None:
                return Net(scenario.model.build(dataset.shape, dataset.classes), dataset)
            module = self.model if isinstance(self.model, nn.Module) or not callable(self.model) else self.model()
            if not isinstance(module, nn.Module):
                raise InputError("must be a torch module, or a function that returns one")
            # A module that outlives this run, or shares layers with an earlier one, must not be trained in place.
            parameters = set(module.parameters())
            reused, self._made = module is self.model or not parameters.isdisjoint(self._made), parameters
            return Net(_copy(module) if reused else module, dataset)


def _copy(module: nn.Module) -> nn.Module:
    advice = "pass a function that builds a new one"
    if any(parameter._backward_hooks for parameter in module.parameters()):
        raise InputError(f"has gradient hooks, which a copy would lose; {advice}")
    try:
        return copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"cannot be copied for each run ({str(error)[:80]}); {advice}") from None


def _dataset(data: Any) -> Dataset:
    with blame("data"):
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise InputError("must be (x, y) or ((x, y), (test_x, test_y))")
        split = all(isinstance(part, tuple) and len(part) == 2 for part in data)
        return from_arrays(*data) if split else from_arrays((data[0], data[1]))

"""One run: a scenario and a seed, with the clock and the arithmetic wired together."""

import copy
from collections.abc import Callable

import networkx as nx
import numpy as np
from torch import nn

from netfl.channel.hop import Payload
from netfl.data.dataset import Dataset
from netfl.devices.compute import Workload, seconds_for
from netfl.devices.fleet import Fleet
from netfl.engine.learner import Learner
from netfl.engine.random import Stream
from netfl.errors import InputError, blame
from netfl.network.layout import Layout
from netfl.protocols.world import World
from netfl.results.record import Record, make_record
from netfl.scenario.files import Files
from netfl.scenario.schema import Scenario
from netfl.training.learner import TorchLearner
from netfl.training.net import Net, seeded
from netfl.wiring import wire

UserModel = nn.Module | Callable[[], nn.Module]
BYTES_PER_VALUE = 4


class Inputs:
    """The data, model and graph of a study's runs: what Python handed over, or else what each scenario names."""

    def __init__(
        self, files: Files, model: UserModel | None = None, data: Dataset | None = None, graph: nx.Graph | None = None
    ) -> None:
        self.files, self.model, self.data, self.graph = files, model, data, graph
        self._made: set[nn.Parameter] = set()
        self._loaded: tuple[object, Dataset] | None = None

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


class Run:
    """Building a run raises whatever input errors it has; `execute` does the work."""

    def __init__(self, scenario: Scenario, seed: int, inputs: Inputs, timing_only: bool) -> None:
        if timing_only and scenario.stop.accuracy:
            raise InputError('needs training, so it cannot end a timing-only run; set it to "none"', "stop.accuracy")
        self.scenario, self.seed, self.timing_only = scenario, seed, timing_only
        self.fleet = Fleet(scenario.devices, seed, inputs.files)
        self.layout = Layout(scenario.network, inputs.graph, scenario.protocol.sites, self.fleet, inputs.files)
        scenario.protocol.check_regions(np.bincount(self.layout.hub)[1:].tolist())
        dataset = inputs.dataset(scenario, seed)
        self.split = scenario.data.split(dataset, scenario.size, seed)
        self.net = inputs.net(scenario, dataset, seed)
        flop = 0 if np.isnan(self.fleet.flops).all() else self.net.flop_per_sample()
        if correlation := scenario.data.speed_correlation:
            batch = float(scenario.training.batches(self.split.samples)[0].mean())
            correlation.apply(self.split, seconds_for(self.fleet, batch, flop), Stream(seed, "correlation").generator())
        self.workload = Workload(
            self.split.samples,
            *scenario.training.batches(self.split.samples),
            flop,
            round(scenario.model.payload or BYTES_PER_VALUE * sum(map(len, self.net.initial))),
        )
        size, (values, buffers) = self.workload.message_bytes, map(len, self.net.initial)
        if scenario.model.payload:
            values, buffers = -(-size // BYTES_PER_VALUE), 0
        payload = Payload(values, len(self.net.sizes), 8 * BYTES_PER_VALUE * buffers)
        self.channels, self.schedules = wire(scenario, self.fleet, self.layout, payload, size)

    def execute(self, progress: Callable[[float], None] = lambda _: None) -> Record:
        s = self.scenario
        learner = Learner()
        if not self.timing_only:
            per_client = s.evaluation.on == "clients"
            learner = TorchLearner(
                self.net, self.split, self.workload.batch, s.training, s.algorithm, per_client, self.seed
            )
        world = World(self.fleet, self.workload, self.layout, self.channels, learner, s.stop, s.evaluation, progress)
        world.clock.process(s.protocol.run(world, s.algorithm))
        world.run()
        return make_record(s, world, self.schedules)

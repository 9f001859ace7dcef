"""One run: a scenario and a seed, with the clock and the arithmetic wired together."""

from collections.abc import Callable

import numpy as np

from netfl.channel.hop import Payload
from netfl.devices.compute import Workload, seconds_for
from netfl.devices.fleet import Fleet
from netfl.engine.learner import Learner
from netfl.engine.random import Stream
from netfl.errors import InputError
from netfl.inputs import Inputs
from netfl.network.layout import Layout
from netfl.protocols.world import World
from netfl.results.record import Record, make_record
from netfl.scenario.schema import Scenario
from netfl.training.learner import TorchLearner
from netfl.wiring import wire

BYTES_PER_VALUE = 4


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

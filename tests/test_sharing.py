"""Bandwidth sharing against a slow, direct simulation in exact fractions."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from netfl.engine.clock import Clock, Phase, Timer
from netfl.engine.time import SECOND
from netfl.network.paths import AirLink, Link, Path, exact_rate
from netfl.network.sharing import Sharing
from netfl.network.transfers import Shared


def fair_rates(flows, capacities):
    """Progressive filling. A flow's cap is a link of its own."""
    room = dict(enumerate(map(Fraction, capacities))) | {
        ("own", i): Fraction(min(f.cap, 1e30)) for i, f in flows.items()
    }
    rising, rates = {i: {*flow.links, ("own", i)} for i, flow in flows.items()}, {}
    while rising:
        users = {link: [i for i in rising if link in rising[i]] for link in room}
        full = min((link for link in room if users[link]), key=lambda link: room[link] / len(users[link]))
        rate = room[full] / len(users[full])
        for i in users[full]:
            rates[i] = rate
            for link in rising.pop(i):
                room[link] -= rate
    return rates


def reference(flows, capacities):
    """Each flow's end and drained bytes."""
    now, left, ends = Fraction(0), {}, {}
    while len(ends) < len(flows):
        left |= {i: Fraction(8 * flow.size) for i, flow in enumerate(flows) if flow.start == now}
        for i in [i for i in left if left[i] == 0 or flows[i].cut == now]:
            ends[i] = (now, flows[i].size - left.pop(i) / 8)
        rates = fair_rates({i: flows[i] for i in left}, capacities)
        times = [t for flow in flows for t in (flow.start, flow.cut) if t > now]
        then = min(times + [now + left[i] / rates[i] for i in left], default=now)
        left = {i: bits - rates[i] * (then - now) for i, bits in left.items()}
        now = then
    return ends


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("count", [1, 2, 5])
def test_ends_and_drained_bytes_match_the_reference(seed, count):
    rng = np.random.default_rng(seed)
    capacities = rng.choice([3e6, 7e6, 1e7, 1.4e7, 2e7, 1e8], count).tolist()  # sums of caps often tie with these
    flows = [
        SimpleNamespace(
            start=start,
            cut=start + int(rng.choice([1, 2, 10**4])),
            size=int(rng.integers(1e5, 2e6)),
            cap=rng.choice([1e6, 3e6, 7e6, 5e7, np.inf], p=[0.3, 0.3, 0.2, 0.1, 0.1]),
            links=tuple(np.unique(rng.integers(count, size=3)).tolist()),
        )
        for start in rng.integers(0, 20, 30).tolist()
    ]
    clock, ends = Clock(), {}
    sharing, links = Sharing(clock), [Link(exact_rate(capacity)) for capacity in capacities]
    paths = {key: Path(sharing, [links[i] for i in key]) for key in {flow.links for flow in flows}}

    def send(i, flow):
        def arrive(_):
            ends[i] = (clock.now, flow.size)

        yield Timer(clock, flow.start * SECOND, Phase.START)
        route = SimpleNamespace(path=paths[flow.links], latency=0, transfers={})
        transfer = Shared(clock, flow.size, exact_rate(flow.cap), 0, Phase.ARRIVE + i, arrive, route, None)
        yield Timer(clock, (flow.cut - flow.start) * SECOND, Phase.DEADLINE)
        if i not in ends:
            ends[i] = (clock.now, transfer.drained_bytes())
            transfer.cancel()

    for i, flow in enumerate(flows):
        clock.process(send(i, flow))
    clock.advance()
    for i, (end, drained) in reference(flows, capacities).items():
        assert ends[i][0] / SECOND == pytest.approx(float(end), abs=1e-6)
        assert ends[i][1] == pytest.approx(float(drained), abs=2)


@pytest.mark.parametrize("seed", range(10))
def test_air_time_and_bits_are_shared_together(seed):
    """Max-min fair: no link is overfull, and that each flow is at its cap, or is the fastest on a full link."""
    rng, clock = np.random.default_rng(seed), Clock()
    sharing, links = Sharing(clock), [AirLink(), AirLink(), Link(exact_rate(rng.uniform(5e6, 3e7)))]
    paths = [Path(sharing, crossed) for crossed in (links[::2], links[1:], links[2:], links[:1])]
    routes = [SimpleNamespace(path=paths[i], latency=0, transfers={}) for i in rng.integers(4, size=12)]
    flows = [Shared(clock, 10**9, exact_rate(rng.uniform(1e6, 3e7)), 0, 0, print, route, None) for route in routes]
    clock.run(until=1)
    rates = {flow: flow.path.level if flow.by_end else flow.cap for flow in flows}
    crossing = {link: [flow for flow in flows if link in flow.path.links] for link in links}
    used = {link: sum(rates[f] / (f.cap if link.by_air else link.capacity) for f in crossing[link]) for link in links}
    assert max(used.values()) <= 1 + 1e-12
    for flow in flows:
        full = [link for link in flow.path.links if used[link] > 1 - 1e-9]
        assert rates[flow] == flow.cap or any(rates[flow] == max(map(rates.get, crossing[link])) for link in full)

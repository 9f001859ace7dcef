"""Bandwidth sharing against a slow, direct simulation in exact fractions."""

from fractions import Fraction

import numpy as np
import pytest

from netfl.engine.clock import SECOND, Clock, Phase, Timer
from netfl.network.sharing import Link, Transfer, exact_rate


def fair_rates(caps, capacity):
    rates, left = {}, Fraction(capacity)
    for rank, flow in enumerate(sorted(caps, key=caps.get)):
        rates[flow] = min(caps[flow], left / (len(caps) - rank))
        left -= rates[flow]
    return rates


def reference(flows, capacity):
    """Each flow's end and drained bytes. A flow is (start, cut, bytes, cap)."""
    now, left, ends = Fraction(0), {}, {}
    while len(ends) < len(flows):
        left |= {i: Fraction(8 * size) for i, (start, _, size, _) in enumerate(flows) if start == now}
        for i in [i for i in left if left[i] == 0 or flows[i][1] == now]:
            ends[i] = (now, flows[i][2] - left.pop(i) / 8)
        rates = fair_rates({i: flows[i][3] for i in left}, capacity)
        times = [t for flow in flows for t in flow[:2] if t > now] + [now + left[i] / rates[i] for i in left]
        then = min(times, default=now)
        left = {i: bits - rates[i] * (then - now) for i, bits in left.items()}
        now = then
    return ends


@pytest.mark.parametrize("seed", range(25))
def test_ends_and_drained_bytes_match_the_reference(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([3e6, 2e7, 1e8]))
    flows = [
        (
            start,
            start + int(rng.choice([1, 2, 10**4])),
            int(rng.integers(1e5, 2e6)),
            rng.choice([1e6, 3e6, 7e6, 5e7, np.inf]),
        )
        for start in rng.integers(0, 20, 30).tolist()
    ]
    clock, ends = Clock(), {}
    link = Link(clock, exact_rate(capacity))

    def send(i, start, cut, size, cap):
        yield Timer(clock, start * SECOND, Phase.START)
        transfer = Transfer(clock, size, exact_rate(cap), link, 0, i, lambda _: ends.update({i: (clock.now, size)}))
        yield Timer(clock, (cut - start) * SECOND, Phase.DEADLINE)
        if i not in ends:
            ends[i] = (clock.now, transfer.drained_bytes())
            transfer.cancel()

    for i, flow in enumerate(flows):
        clock.process(send(i, *flow))
    clock.run()
    exact = [(*flow[:3], Fraction(min(flow[3], 1e30))) for flow in flows]
    for i, (end, drained) in reference(exact, capacity).items():
        assert ends[i][0] / SECOND == pytest.approx(float(end), abs=1e-6)
        assert ends[i][1] == pytest.approx(float(drained), abs=2)

"""The clock alone, through `netfl simulate --timing-only`, beside bare SimPy. The status is 1 if a target is missed."""

import random
import sys
import tempfile
import time
from pathlib import Path

import simpy
from command import Targets, run

HERE = Path(__file__).parent
WORKLOADS = {
    "1,000 open, free server link": [],
    "1,000 open, 100 Mbit/s": ["network.server_bandwidth=100 Mbit/s"],
    "10,000 open, 1 Gbit/s": ["network.server_bandwidth=1 Gbit/s", "devices.all.count=10000"],
}
TASKS = 200_000
AT_LEAST_TASKS_PER_S, AT_MOST_START_S, AT_MOST_MB = 20_000, 5.0, 1000


def simulate(scenario, settings):
    with tempfile.TemporaryDirectory() as out:
        return run("simulate", scenario, "--timing-only", "--out", out, settings=settings)


def bare_simpy():
    """Tasks a second when a task is three timeouts and nothing else."""
    env, draw = simpy.Environment(), random.Random(0).random

    def device():
        for _ in range(3 * TASKS // 1000):
            yield env.timeout(draw())

    for _ in range(1000):
        env.process(device())
    start = time.perf_counter()
    env.run()
    return TASKS / (time.perf_counter() - start)


def main():
    targets, bare = Targets(), bare_simpy()
    print(f"bare SimPy: {bare:,.0f} tasks/s")
    for name, settings in WORKLOADS.items():
        short, long = (
            simulate(HERE / "clock.toml", [*settings, f"stop.rounds={n}"]).seconds for n in (100, 100 + TASKS)
        )
        rate = TASKS / (long - short)
        targets.judge(f"{name}: tasks/s ({rate / bare:.3f} of bare SimPy)", rate, least=AT_LEAST_TASKS_PER_S)
    million = HERE.parent / "scenarios/million_devices.toml"
    start = simulate(million, ["stop.time=1 s", "evaluation.every=1 s"])
    targets.judge(
        "a million devices: seconds to start, run 1 s and write the files", start.seconds, most=AT_MOST_START_S
    )
    whole = simulate(million, [])
    targets.judge(
        f"a million devices: peak MB of the whole run ({whole.seconds:.0f} s)", whole.peak_mb, most=AT_MOST_MB
    )
    return targets.status()


if __name__ == "__main__":
    sys.exit(main())

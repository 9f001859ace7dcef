"""Whole rounds through `netfl simulate`, beside pfl and a plain PyTorch loop, in one run.

    python benchmarks/training.py --peers DIR --peer-python PYTHON

DIR holds the drivers `pfl.py` and `plain.py`. Each takes `WORKLOAD 1|2` (processes or threads) and prints JSON with
`round_s`. Without them only netfl is timed. The exit status is 1 if a target is missed.
"""

import csv
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from command import Targets, peer_options, run

HERE = Path(__file__).parent
# name: overrides of fedavg.toml, clients a round, rounds timed
WORKLOADS = {
    "2nn": (["model.kind=mlp"], 10, 80),
    "logreg": (["devices.all.count=1000", "training.epochs=5"], 100, 120),
    "lenet": (["model.kind=lenet"], 10, 30),
}
MIXED = 'devices.all.sample_time={dist="lognormal", median="1 ms", sigma=1.0}'
AT_LEAST_PFL, AT_LEAST_PFL_MEAN, AT_MOST_ASYNC = 3.0, 5.0, 1.5
AT_MOST_DEMO_S, AT_MOST_HELP_S = 20.0, 0.3
WARM_ROUNDS = 2


def simulate(scenario, settings=()):
    with tempfile.TemporaryDirectory() as out:
        taken = run("simulate", scenario, "--out", out, settings=settings).seconds
        with Path(out, "summary.csv").open() as summary:
            return taken, float(next(csv.DictReader(summary))["accuracy"])


def round_time(settings, rounds, repeats, per_round=1):
    """A long command less a short one, so start-up, loading, the two evaluations and the plot cancel."""
    short, long = (
        [simulate(HERE / "fedavg.toml", [*settings, f"stop.rounds={n * per_round}"]) for _ in range(repeats)]
        for n in (WARM_ROUNDS, WARM_ROUNDS + rounds)
    )
    return (statistics.median(t for t, _ in long) - statistics.median(t for t, _ in short)) / rounds, long[0][1]


def peer_time(python, driver, workload):
    """At its best, of one and two processes or threads."""
    outputs = [subprocess.run([python, "-B", driver, workload, n], check=True, capture_output=True) for n in "12"]
    return min(json.loads(output.stdout.splitlines()[-1])["round_s"] for output in outputs)


def main():
    parser = peer_options(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    targets, ratios = Targets(), []
    for name, (settings, clients, rounds) in WORKLOADS.items():
        ours, accuracy = round_time([*settings, f"protocol.clients_per_round={clients}"], rounds, options.repeats)
        print(f"{name}: {ours * 1e3:.1f} ms a round, accuracy {accuracy:.3f} after {WARM_ROUNDS + rounds}", flush=True)
        if options.peers:
            pfl, plain = (peer_time(options.peer_python, options.peers / p, name) for p in ("pfl.py", "plain.py"))
            print(f"{name}: pfl {pfl * 1e3:.0f} ms, plain loop {plain * 1e3:.0f} ms ({plain / ours:.1f}x)")
            ratios.append(pfl / ours)
            targets.judge(f"{name}: pfl / netfl", pfl / ours, least=AT_LEAST_PFL)
        asynchronous = [*settings, "protocol.kind=async", f"protocol.concurrency={clients}", "algorithm.kind=fedasync"]
        same_work = [*asynchronous, "algorithm.mu=0"]
        equal, mixed = (round_time(s, rounds, options.repeats, clients)[0] for s in (same_work, [*same_work, MIXED]))
        targets.judge(f"{name}: async / sync per update, equal devices", equal / ours, most=AT_MOST_ASYNC)
        print(f"{name}: async / sync per update, mixed fleet: {mixed / ours:.2f}", flush=True)
    if ratios:
        targets.judge("geometric mean of pfl / netfl", statistics.geometric_mean(ratios), least=AT_LEAST_PFL_MEAN)
    demo = HERE.parent / "scenarios/stragglers.toml"
    targets.judge(
        "demo, seconds", statistics.median(simulate(demo)[0] for _ in range(options.repeats)), most=AT_MOST_DEMO_S
    )
    targets.judge("--help, seconds", statistics.median(run("--help").seconds for _ in range(5)), most=AT_MOST_HELP_S)
    return targets.status()


if __name__ == "__main__":
    sys.exit(main())

"""Peak memory of `netfl simulate` as the fleet and the rounds grow. The exit status is 1 if a target is missed."""

import sys
import tempfile
from pathlib import Path

from command import Targets, run

SCENARIO = Path(__file__).with_name("fedavg.toml")
AT_MOST_FLEET_MB, AT_MOST_ROUNDS_MB = 100, 20


def peak_mb(protocol, devices, rounds):
    settings = [
        "model.kind=mlp",
        "training.steps=5",
        f"devices.all.count={devices}",
        f"stop.rounds={rounds}",
        *protocol,
    ]
    with tempfile.TemporaryDirectory() as out:
        return run("simulate", SCENARIO, "--out", out, settings=settings).peak_mb


def main():
    targets = Targets()
    asynchronous = ["protocol.kind=async", "protocol.concurrency=10", "algorithm.kind=fedasync"]
    for name, protocol, rounds in (("sync", [], 100), ("async", asynchronous, 1000)):
        base = peak_mb(protocol, 100, rounds)
        print(f"{name}: {base:.0f} MB with 100 devices and 1,000 updates")
        targets.judge(
            f"{name}: MB more with 10,000 devices", peak_mb(protocol, 10_000, rounds) - base, most=AT_MOST_FLEET_MB
        )
        targets.judge(
            f"{name}: MB more with 10,000 updates", peak_mb(protocol, 100, 10 * rounds) - base, most=AT_MOST_ROUNDS_MB
        )
    return targets.status()


if __name__ == "__main__":
    sys.exit(main())

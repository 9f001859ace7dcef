"""The network and channel of Xiao, Kang and Liu at erasure 0.8. Usage: python benchmarks/polar_paper.py [MNIST_FOLDER]

Their local work is not known, so each client takes five steps of 0.05. The exit status is 1 if a target is missed.
"""

import sys
import tempfile
from pathlib import Path

from command import Targets
from torch import nn

import netfl

AT_MOST_NMSE = 0.4
CHANNELS = {
    "uncoded": {"code": "none", "bits": 32},
    "ldpc": {"code": "ldpc"},
    "polar": {"code": "polar"},
    "polar, equal protection": {"code": "polar", "protection": "equal"},
    "polar, genie": {"code": "polar", "decoder": "genie"},
    "polar, ml, drop": {"code": "polar", "decoder": "ml", "fill": "drop"},
    "auto": {"code": "auto"},
}


def network():
    features = [nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Dropout(), nn.Linear(50, 10))


def main():
    variants = {name: {"channel": {"erasure": 0.8} | keys} for name, keys in CHANNELS.items()}
    scenario = {
        "repeats": 3,
        "data": {"path": Path(sys.argv[1])} if len(sys.argv) > 1 else {"name": "mnist"},
        "training": {"steps": 5, "batch_size": 100, "lr": 0.05},
        "devices": {"all": {"count": 20, "sample_time": "1 ms"}},
        "protocol": {"clients_per_round": 4},
        "evaluation": {"every": 40},
        "stop": {"rounds": 40},
        "variants": {"no channel": {}} | variants,
    }
    with tempfile.TemporaryDirectory() as out:
        summary = netfl.simulate(scenario, model=network, out=out).summary
    table = summary.groupby("variant", sort=False)[["update_nmse", "accuracy"]].agg(["mean", "std"])
    print(table.round(3).to_string())
    targets = Targets()
    targets.judge("auto's error", table.loc["auto", ("update_nmse", "mean")], most=AT_MOST_NMSE)
    return targets.status()


if __name__ == "__main__":
    sys.exit(main())

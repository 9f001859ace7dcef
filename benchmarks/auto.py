"""`code = "auto"` against fixed schemes on MNIST. Usage: python benchmarks/auto.py [FOLDER_OF_IDX_FILES]

The exit status is 1 if a target is missed.
"""

import sys
import tempfile
from pathlib import Path

from command import Targets

import netfl

AT_MOST_NMSE, AT_MOST_POINTS = 0.4, 1.0


def main():
    overrides = {"data.path": Path(sys.argv[1]).resolve()} if len(sys.argv) > 1 else {}
    with tempfile.TemporaryDirectory() as out:
        summary = netfl.simulate(Path(__file__).with_name("auto.toml"), overrides=overrides, out=out).summary
    error, accuracy = (
        summary.groupby(["channel.erasure", "variant"])[column].mean(skipna=False).unstack()
        for column in ("update_nmse", "accuracy")
    )
    print(error.T.to_string(float_format="{:.3g}".format), (100 * accuracy.T).round(1).to_string(), sep="\n\n")
    targets = Targets()
    targets.judge("auto's error at erasure 0.8", error.auto[0.8], most=AT_MOST_NMSE)
    worst = (error.auto / error.drop(columns="auto").min(axis=1)).max()
    targets.judge("auto's error over the best fixed scheme's, at worst", worst, most=1)
    targets.judge(
        "points behind the best accuracy, at worst",
        100 * (accuracy.max(axis=1) - accuracy.auto).max(),
        most=AT_MOST_POINTS,
    )
    return targets.status()


if __name__ == "__main__":
    sys.exit(main())

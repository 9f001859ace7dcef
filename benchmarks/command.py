"""Timing the `netfl` command, and holding figures against their targets."""

import argparse
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

NETFL = Path(sys.executable).with_name("netfl")


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def run(*arguments, settings=()):
    command = [NETFL, *arguments, *(f"--set={setting}" for setting in settings)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(said)
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)  # Linux counts in KiB


def peer_options(about):
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    return parser


class Targets:
    def __init__(self):
        self.missed = []

    def judge(self, what, value, least=-math.inf, most=math.inf):
        print(
            f"{what}: {value:,.2f} (target: {f'at least {least:,}' if most == math.inf else f'at most {most:,}'})",
            flush=True,
        )
        if not least <= value <= most:
            self.missed.append(what)

    def status(self):
        return "missed: " + "; ".join(self.missed) if self.missed else 0

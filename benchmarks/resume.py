"""Kill studies with SIGKILL at random moments, resume them, and compare their files with an uninterrupted study's."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from command import NETFL, Targets, run

SHARED = """
repeats = 3
data = { name = "digits", partition = { kind = "dirichlet", alpha = 0.5 } }
model = { kind = "mlp", hidden = [32] }
training = { steps = 5, batch_size = 10, lr = 0.1 }
stop.time = "2 min"
checkpoint.every = "5 s"
devices.phone.count = 16
devices.phone.step_time = { dist = "lognormal", median = "100 ms", sigma = 0.5 }
devices.phone.jitter = 0.2
devices.phone.uplink = "1 Mbit/s"
"""
STUDIES = {
    "sync": 'protocol = { clients_per_round = 8, deadline = "1 s" }',
    "fedbuff": """
        protocol = { kind = "async", concurrency = 8 }
        algorithm = { kind = "fedbuff", buffer = 3 }
        channel = { erasure = 0.3, code = "polar" }
    """,
    "scaffold": 'protocol.clients_per_round = 8\nalgorithm.kind = "scaffold"',
    "pens": 'protocol.kind = "pens"',
}
POLL_S = 0.01


def start(file, out):
    """The command, once its runs are under way."""
    command = [NETFL, "simulate", file, "--out", out]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (out / "unfinished.json").exists():
        if process.poll() is not None:
            run("check", file)  # which says what is wrong
            sys.exit(f"{file.stem} ended at once, with status {process.returncode}")
        time.sleep(POLL_S)
    return process


def files(out):
    paths = [out / "summary.csv", *out.glob("runs/*/*/*")]
    return {path.relative_to(out): path.read_bytes() for path in paths}


def trial(file, out, moment, expected):
    with start(file, out) as process:
        time.sleep(moment)
        process.kill()
    finished, saved = (len(list(out.glob(f"runs/*/*/{name}"))) for name in ("run.json", "checkpoint.bin"))
    run("simulate", file, "--out", out, "--resume")
    found = files(out)
    differing = sorted(str(path) for path in expected.keys() | found.keys() if expected.get(path) != found.get(path))
    verdict = f"DIFFERS in {', '.join(differing)}" if differing else "identical"
    print(f"{file.stem}: killed at {moment:.2f} s with {finished} runs and {saved} checkpoints: {verdict}", flush=True)
    return not differing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5, help="for each study")
    parser.add_argument("--only", choices=STUDIES)
    options, moments, same = parser.parse_args(), random.Random(0), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.only] if options.only else STUDIES:
            (file := Path(scratch, f"{name}.toml")).write_text(SHARED + STUDIES[name])
            with start(file, whole := Path(scratch, name)) as process:
                begun = time.perf_counter()
                while (whole / "unfinished.json").exists() and process.poll() is None:
                    time.sleep(POLL_S)
                seconds = time.perf_counter() - begun
            if process.returncode:
                return f"{name} failed without being killed"
            for kill in range(options.kills):
                same.append(trial(file, Path(scratch, f"{name}-{kill}"), moments.uniform(0, seconds), files(whole)))
    targets = Targets()
    targets.judge(f"of {len(same)} resumed studies, those that differ", same.count(False), most=0)
    return targets.status()


if __name__ == "__main__":
    sys.exit(main())

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import scenario, weights
from distributed import Client
from pandas.testing import assert_frame_equal
from torch import nn

import netfl
from netfl.errors import RunsFailed
from netfl.study.local import Local

pytestmark = pytest.mark.usefixtures("no_report")
STUDY = """
repeats = 2
data.name = "digits"
model.python = "code/mine.py:build"
training = { steps = 5, lr = 0.1 }
devices.d = { table = "../fleet.csv", jitter = 0.5, uplink = { trace = "traces" } }
stop.rounds = 6
sweep."training.lr" = [0.1, 0.2]
"""


@pytest.fixture
def file(tmp_path):
    """A scenario with a table above it, a folder of traces, and code that imports more code."""
    for name, text in {
        "fleet.csv": "step_time_ms\n100\n200\n300\n",
        "study/mine.toml": STUDY,
        "study/traces/a": "1\n2\n",
        "study/traces/b": "5\n",
        "study/code/widths.py": "HIDDEN = 8",
        "study/code/mine.py": "from torch import nn\nfrom widths import HIDDEN\n"
        "def build():\n    return nn.Sequential(nn.Linear(64, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 10))",
    }.items():
        (path := tmp_path / "inputs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "inputs/study/mine.toml"


def assert_same(results, expected):
    for table in ("summary", "metrics", "tasks", "clients"):
        assert_frame_equal(getattr(results, table), getattr(expected, table), check_exact=table == "tasks")
    for run in range(len(expected.summary)):
        torch.testing.assert_close(weights(results, run), weights(expected, run))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_two_jobs_give_what_one_gives_and_call_back_here(file, tmp_path, monkeypatch, platform):
    monkeypatch.setattr("netfl.study.local.sys", SimpleNamespace(platform=platform, stdout=sys.stdout))
    rows = []
    results = netfl.simulate(file, out=tmp_path / "two", jobs=2, callback=rows.append)
    assert_same(results, netfl.simulate(file, out=tmp_path / "one", jobs=1))
    columns = ["training.lr", "seed", "time_s", "accuracy"]
    assert sorted([row[key] for key in columns] for row in rows) == results.metrics[columns].to_numpy().tolist()


def test_the_cores_are_shared_and_a_lone_run_has_them_all(threads, monkeypatch):
    monkeypatch.setattr("netfl.study.local.cpu_count", lambda: 8)
    threads(8)
    assert [Local(4, "cpu").threads(runs) for runs in (1, 2, 3, 100)] == [8, 4, 2, 2]
    assert [Local(jobs, "cpu").threads(100) for jobs in (1, 3, 8, 16)] == [8, 2, 1, 1]


def test_workers_use_several_threads_after_this_process_has(threads, monkeypatch, tmp_path):
    monkeypatch.setattr("netfl.study.local.cpu_count", lambda: 4)
    threads(4)
    torch.ones(2**22).sum()  # starts OpenMP's threads
    results = netfl.simulate(scenario(repeats=2, model={"kind": "mlp"}), out=tmp_path, jobs=2)
    assert {json.loads((tmp_path / run / "run.json").read_text())["threads"] for run in results.summary.folder} == {2}


def test_a_worker_that_dies_takes_only_its_run(tmp_path):
    def deadly(x):
        if len(x) == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    sweep = {"training.batch_size": [7, 8, 9, 10]}
    tables = scenario(d={"sample_time": "1 ms"}, training={"augment": deadly}, sweep=sweep)
    with pytest.raises(RunsFailed, match="worker died"):
        netfl.simulate(tables, out=tmp_path, jobs=2)
    assert netfl.load_results(tmp_path).summary.stop_reason.tolist() == ["failed", *["rounds"] * 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jobs": 0}, "--jobs: must be"),
        ({"jobs": 2, "cluster": "unused"}, "no effect"),
        ({"callback": "wandb"}, "must be a function"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(netfl.InputError, match=message):
        netfl.simulate(scenario(), out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler and two workers, each a process with a folder of its own."""
    home = tmp_path_factory.mktemp("cluster")
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", home / "scheduler.json"]
    with ExitStack() as cleanup:

        def start(role, *options):
            command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *common, *options]
            process = cleanup.enter_context(subprocess.Popen(command, cwd=home, env=os.environ | {"TMPDIR": str(home)}))
            cleanup.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "1", "--no-nanny")
        client = cleanup.enter_context(Client(scheduler_file=home / "scheduler.json", set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        yield client


def test_a_cluster_needs_none_of_this_machines_files(cluster, file, tmp_path, monkeypatch):
    from netfl.study import cluster as module

    def pack_and_hide(*arguments, pack=module.pack, **options):
        parcel = pack(*arguments, **options)
        (tmp_path / "inputs").rename(tmp_path / "hidden")
        return parcel

    expected = netfl.simulate(file, out=tmp_path / "here", jobs=1)
    monkeypatch.setattr(module, "pack", pack_and_hide)
    assert_same(netfl.simulate(file, out=tmp_path / "there", cluster=cluster.scheduler.address), expected)


def mortal(folder, study, x):
    """From a module that no worker can import. It notes each step, and kills the first worker to make 50 of them."""
    if os.getpid() != study:
        with (steps := folder / f"{os.getpid()}.steps").open("a") as log:
            log.write(".")
        if steps.stat().st_size == 50 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)  # or the run would end before the study had heard that it began again
    return x


def test_a_worker_killed_mid_run_loses_nothing(cluster, tmp_path):
    x, rows = torch.rand(100, 4, generator=torch.Generator().manual_seed(0)), []
    training = {"augment": partial(mortal, tmp_path, os.getpid())}
    tables = scenario(training=training, stop={"rounds": 8}, checkpoint={"every": 1})
    simulate = partial(netfl.simulate, tables, model=lambda: nn.Linear(4, 2), data=(x, x[:, 0] > 0.5))
    results = simulate(out=tmp_path / "there", cluster=cluster.scheduler.address, callback=rows.append)
    assert_same(results, simulate(out=tmp_path / "here"))
    assert len(cluster.nthreads()) == 1
    assert [row["round"] for row in rows] == list(range(9))
    assert sum(file.stat().st_size for file in tmp_path.glob("*.steps")) < 50 + 80  # which starting again would take

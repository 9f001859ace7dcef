import itertools

import pytest

import netfl
from netfl.scenario.overrides import merge

# Ten steps of 0.1 s: a task computes for 1 s. The payload is 8 Mbit, so a transfer takes 1 s at 8 Mbit/s.
BASE = {
    "data": {"name": "digits"},
    "model": {"kind": "linear", "payload": "1 MB"},
    "training": {"steps": 10, "batch_size": 10, "lr": 0.1},
    "devices": {"d": {"step_time": "100 ms"}},
    "stop": {"rounds": 1},
}


def scenario(**tables):
    """BASE with these tables merged in. `d` is its device group; `stop` and `devices` replace BASE's."""
    if "d" in tables:
        tables["devices"] = merge(BASE, {"devices": {"d": tables.pop("d")}})["devices"]
    return merge({key: value for key, value in BASE.items() if key not in tables.keys() & {"stop", "devices"}}, tables)


@pytest.fixture
def no_report(monkeypatch):
    """The report takes longer than most runs."""
    monkeypatch.setattr("netfl.study.conduct.build_report", lambda *_: None)


@pytest.fixture
def simulate(tmp_path, no_report):
    """Runs `scenario(**tables)` through the API, in this process."""
    folders = (tmp_path / f"out-{i}" for i in itertools.count())

    def run(timing_only=False, module=None, arrays=None, graph=None, **tables):
        given = {"model": module, "data": arrays, "network": graph}
        return netfl.simulate(scenario(**tables), out=next(folders), timing_only=timing_only, jobs=1, **given)

    return run


@pytest.fixture
def timeline(simulate):
    return lambda **tables: simulate(timing_only=True, **tables)


def weights(results, run=0):
    from safetensors.torch import load_file

    return load_file(results.folder / results.summary.folder[run] / "model.safetensors")


def run_files(folder):
    """The content of a study's summaries and of its runs' files, by path."""
    paths = [
        path for path in folder.rglob("*") if path.name == "summary.csv" or "runs" in path.relative_to(folder).parts
    ]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}

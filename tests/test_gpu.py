"""A GPU must give the processor's timeline, and its numbers to rounding. Without one, these run on a pretence."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from conftest import scenario
from pandas.testing import assert_frame_equal
from pretend_gpu import Graph, pretend_gpu
from torch import nn

from netfl import InputError
from netfl.channel.hop import Coding, cross
from netfl.channel.scheme import Scheme
from netfl.channel.settings import Channel
from netfl.inputs import Inputs
from netfl.run import Run
from netfl.scenario.reading import read_study

REAL = torch.cuda.is_available()
BASE = {
    "data": {"partition": {"kind": "resample", "samples_per_client": [80, 80, 95]}},
    "model": {"kind": "mlp", "hidden": [8]},
    "training": {"epochs": 1},
    "d": {"count": 3},
    "stop": {"rounds": 2},
}


@pytest.fixture
def gpu(monkeypatch):
    return nullcontext if REAL else lambda: pretend_gpu(monkeypatch)


def execute(device, module=None, **tables):
    study = read_study(scenario(**BASE | tables))
    return Run(study.variants[0].scenario, 0, Inputs(study.files, module), False, device=device).execute()


class Unstackable(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        return super().forward(x if x.max() > 0 else -x)


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 10))


@pytest.mark.parametrize(
    ("tables", "replayed"),
    [
        *(
            ({"algorithm": kind}, True)
            for kind in ("fedavg", "scaffold", "feddyn", "moon", "feddecorr", "pfedme", "glfc")
        ),
        ({"algorithm": {"kind": "perfedavg", "hessian_free": True, "delta": 0.1}}, True),
        ({"algorithm": "vhl"}, False),
        ({"algorithm": "fedbn", "model": {"kind": "mlp", "hidden": [8], "norm": "batch"}}, True),
        ({"protocol": "pens"}, True),
        ({"protocol": {"clients_per_round": 2, "selection": "oort"}, "training": {"momentum": 0.5}}, True),
        ({"training": {"optimizer": "adam", "lr": 0.001}}, False),
        ({"training": {"augment": lambda x: x + torch.rand_like(x)}, "data": {"partition": "noise"}}, True),
        ({"module": convolutional}, True),
        ({"module": lambda: nn.Sequential(nn.Dropout(), nn.Linear(64, 10))}, False),
        ({"module": Unstackable}, False),
    ],
)
def test_a_gpu_gives_the_processors_results(gpu, tables, replayed):
    wanted, before = execute("cpu", **tables), Graph.replays
    with gpu():
        got = execute("cuda", **tables)
    assert got.details["device"] == "cuda"
    assert REAL or (Graph.replays - before > 6) == replayed  # the trial replays six steps
    assert_frame_equal(got.tasks, wanted.tasks)
    torch.testing.assert_close(got.weights, wanted.weights, rtol=0, atol=1e-4)
    assert got.metrics.loss.tolist() == pytest.approx(wanted.metrics.loss.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"decoder": "ml", "fill": "drop", "bits": 12, "erasure": 0.5},
        {"decoder": "genie", "protection": "equal", "fill": "random"},
        {"code": "ldpc", "length": 24},
        {"code": "ldpc", "length": 24, "decoder": "ml"},
        {"code": "repetition", "length": 13},
        {"code": "none", "bits": 16},
        {"code": "none", "bits": 32, "range": [-3.0, 2.0]},
    ],
)
def test_a_gpu_decodes_the_processors_bits(gpu, monkeypatch, keys):
    monkeypatch.setattr("netfl.channel.sending.CHUNK_SYMBOLS", 2**15)  # 1,024 values
    channel, rng = Channel(**{"erasure": 0.7} | keys), np.random.default_rng(0)
    mix = channel.expected(channel.erasure)
    messages = [
        (Coding(channel, *channel.block, mix, mix, size), rng.laplace(size=size).astype("f4"), [size])
        for size in (1500, 77)
    ]
    wanted, places, receive = cross(messages), [], Scheme.receive
    monkeypatch.setattr(Scheme, "receive", lambda self, x, *rest: places.append(x.device) or receive(self, x, *rest))
    with gpu():
        got = cross(messages, torch.empty(0, device="cuda"))
    assert [place.type for place in places] == ["cuda"]
    for (_, x, _), (here, _), (there, _) in zip(messages, wanted, got, strict=True):
        assert np.abs(here - x).max() > 0.3  # bits were lost
        np.testing.assert_allclose(there, here, rtol=1e-6, atol=1e-6)


def test_a_run_codes_on_the_gpu_and_tries_that_first(gpu, monkeypatch):
    monkeypatch.setattr("netfl.channel.sending.CHUNK_SYMBOLS", 2**15)
    monkeypatch.setattr("netfl.training.carrier.BATCH_VALUES", 2**10)
    tables = {"channel": {"erasure": 0.7, "downlink": True}, "stop": {"rounds": 1}}
    wanted = execute("cpu", **tables)
    with gpu():
        got = execute("cuda", **tables)
        monkeypatch.setattr(
            "netfl.channel.sending.on_host", lambda x: -x.numpy(force=True) if torch.is_tensor(x) else x
        )
        with pytest.raises(InputError, match="did not give the processor's numbers"):
            execute("cuda", **tables)
    assert_frame_equal(got.tasks, wanted.tasks)
    assert got.summary["update_nmse"] == pytest.approx(wanted.summary["update_nmse"], rel=0.01)


def test_a_gpu_that_fails_its_trial_is_not_used(gpu):
    tables = {"training": {"loss": nn.CrossEntropyLoss(torch.ones(10))}}  # whose weights stay on the host
    with gpu():
        record = execute("auto", **tables)
        with pytest.raises(InputError, match="cuda cannot be used, since a trial failed"):
            execute("cuda", **tables)
    assert (record.details["device"], "GPU was not used" in record.summary["note"]) == ("cpu", True)


@pytest.mark.skipif(REAL, reason="there is a GPU")
def test_without_a_gpu():
    assert execute("auto").details["device"] == "cpu"
    with pytest.raises(InputError, match="finds no GPU"):
        execute("cuda")

"""Shang, Lu, Cheung and Wang, "Federated Learning on Non-IID and Long-Tailed Data via Calibrated Distillation",
ICME 2022."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from netfl.algorithms.averaging import Averaging, ServerStep
from netfl.algorithms.base import SYNC
from netfl.algorithms.views import Server, Update
from netfl.engine.learner import FORWARD, Work
from netfl.engine.orders import Order
from netfl.errors import InputError
from netfl.scenario.settings import Count, Fraction, Positive
from netfl.training.batches import Delta, Job, shuffled
from netfl.training.local import Batch, Local
from netfl.training.losses import MEASURES
from netfl.training.net import State
from netfl.training.settings import Training
from netfl.training.setup import Setup
from netfl.training.trainer import Trainer
from netfl.training.vectors import moved

ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0,
    "amsgrad": False,
    "maximize": False,
}


class FedIc(Averaging):
    """The server calibrates the ensemble of the clients' models on a balanced set of its own, and distils it into their
    mean (Shang et al., 2022). The set is `data.server`, and the work takes `protocol.server_sample_time`."""

    protocols, keeps = SYNC, "server: the calibration"

    kind: Literal["fedic"] = "fedic"
    server_steps: Annotated[int, Field(ge=0, le=100_000)] = 100
    """Of Adam, in each of fine-tuning, calibration and distillation. 0 is FedAvg."""
    adam_lr: ServerStep = 0.001
    """Their size."""
    labelled_batch: Count = 20
    """From the labelled set."""
    unlabelled_batch: Count = 128
    """From the unlabelled set."""
    temperature: Positive = 2.0
    """Of the distillation."""
    distillation: Fraction = 0.5
    """The share of the student's loss that follows the teacher. The rest follows the labels."""

    @property
    def needs_server_data(self) -> bool:
        return True

    @property
    def needs_features(self) -> bool:
        return True

    def check(self, setup: Setup) -> None:
        super().check(setup)
        dataset = setup.split.dataset
        if dataset.regression or len(setup.stages.starts) > 1:
            raise InputError("needs labels, and all classes from the start")
        if not dataset.server or dataset.unlabelled is None or not len(dataset.unlabelled):
            raise InputError("needs both labelled and unlabelled samples in data.server")

    def server_samples(self, updates: int, setup: Setup) -> float:
        labelled, unlabelled = map(len, _sets(setup))
        trained = 2 * min(self.labelled_batch, labelled) + min(self.unlabelled_batch, unlabelled)
        return self.server_steps and self.server_steps * trained + FORWARD * (updates + 1) * (labelled + unlabelled)

    def aggregate(
        self, model: Order[State], tasks: Sequence[Work], updates: Sequence[Update], server: Server
    ) -> Order[State]:
        mean = super().aggregate(model, tasks, updates, server)
        if not self.server_steps:
            return mean
        return Order(partial(self._distilled, server), mean, model, *(task.result for task in tasks))

    def _distilled(self, server: Server, mean: State, model: State, *updates: Delta) -> State:
        setup, rng = server.setup, server.rng
        held = setup.split.dataset.server
        assert held
        trainer = setup.once(
            "server", lambda: Trainer(setup.net, held, Training(optimizer="adam"), MEASURES["cross-entropy"])
        )

        def job(samples: int, batch: int) -> Job:
            return Job(
                np.arange(samples), min(batch, samples), self.server_steps, self.adam_lr, int(rng.integers(2**62))
            )

        def trained(rule: "_Student | None") -> State:
            return moved(mean, trainer.run([job(len(held), self.labelled_batch)._replace(rule=rule)], [[mean]])[0])

        x, clients = torch.cat(_sets(setup)), [moved(model, update) for update in updates]
        outputs = setup.forward.outputs([*clients, trained(None)], x).transpose(0, 1)
        features = setup.forward.outputs(clients, x, features=True).mean(0)
        batches = torch.from_numpy(shuffled(job(len(held), self.labelled_batch)))
        calibration = self._calibrated(server.state, outputs, features, torch.from_numpy(held.y), batches)
        teacher = (_teacher(calibration, outputs, features)[len(held) :] / self.temperature).softmax(1)
        rows = torch.from_numpy(shuffled(job(len(teacher), self.unlabelled_batch)))
        return trained(_Student(self, x[len(held) :].view(-1, *setup.net.shape), teacher, rows))

    def _calibrated(
        self, state: dict[str, Any], outputs: Tensor, features: Tensor, y: Tensor, batches: Tensor
    ) -> Tensor:
        """The calibration and its Adam moments carry over from round to round."""
        from torch.optim.adam import adam

        if "calibration" not in state:
            start = torch.cat([torch.ones(2 * outputs.shape[2]), torch.zeros(outputs.shape[2] + features.shape[1] + 2)])
            state["calibration"] = start, torch.zeros_like(start), torch.zeros_like(start), torch.zeros(())
        calibration, mean, square, step = state["calibration"]
        for batch in batches:
            rows = batch[batch >= 0]
            with torch.enable_grad():
                leaf = calibration.detach().requires_grad_()
                loss = functional.cross_entropy(_teacher(leaf, outputs[rows], features[rows]), y[rows])
                gradient = list(torch.autograd.grad(loss, leaf))
            adam([calibration], gradient, [mean], [square], [], [step], lr=self.adam_lr, **ADAM)
        return calibration


def _sets(setup: Setup) -> tuple[Tensor, Tensor]:
    dataset = setup.split.dataset
    assert dataset.server and dataset.unlabelled is not None
    return torch.from_numpy(dataset.server.x), torch.from_numpy(dataset.unlabelled)


def _teacher(calibration: Tensor, outputs: Tensor, features: Tensor) -> Tensor:
    """`outputs` is `[samples, clients + 1, classes]`, and the last is the fine-tuned model's."""
    a, scale, shift, u, b, u0 = calibration.split([outputs.shape[2]] * 3 + [features.shape[1], 1, 1])
    clients, tuned = outputs[:, :-1], outputs[:, -1]
    trust = functional.logsigmoid(clients @ a + b).softmax(1)  # normalised sigmoids, without 0 / 0
    return tuned.lerp(scale * (trust[..., None] * clients).sum(1) + shift, (features @ u + u0).sigmoid()[:, None])


@dataclass(frozen=True)
class _Student:
    settings: FedIc
    unlabelled: Tensor
    teacher: Tensor
    rows: Tensor  # for each step
    draws = 1

    def local_step(self, local: Local, batch: Batch, *more: Batch) -> None:
        rows, share = (drawn := self.rows[local.step])[drawn >= 0], self.settings.distillation
        outputs = local.forward(torch.cat([batch.x, self.unlabelled[rows][None]], 1), None)
        labelled, guessed = outputs.split([batch.x.shape[1], len(rows)], 1)
        guessed = (guessed[0] / self.settings.temperature).log_softmax(1)
        gap = functional.kl_div(guessed, self.teacher[rows], reduction="batchmean")
        local.descend((1 - share) * local.losses(batch, labelled) + share * gap, batch)

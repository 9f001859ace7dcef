"""Scoring a model on the test set."""

import math

import numpy as np
import torch

from netfl.data.split import Split
from netfl.engine.learner import Score
from netfl.scenario.distributions import Floats
from netfl.training.losses import Loss
from netfl.training.net import Net, State, seeded

BLOW_UP = 1e6  # a loss this many times the first one (or 1, if that is more) has diverged, finite or not
CHUNK_VALUES = 2_000_000


class Evaluator:
    def __init__(self, net: Net, split: Split, loss: Loss, per_client: bool) -> None:
        self._net, self._split, self._loss, self._per_client = net, split, loss, per_client
        test = split.dataset.test
        chunk = max(CHUNK_VALUES // net.activations, 16)
        self._x, self._y = torch.from_numpy(test.x).view(-1, *net.shape).split(chunk), torch.from_numpy(test.y)
        self._last: tuple[State, Score, Floats] | None = None
        self._loss_limit = math.nan

    def score(self, model: State) -> Score:
        return self._evaluated(model)[1]

    def client_accuracy(self, model: State) -> Floats:
        return self._split.per_client(self._evaluated(model)[2])

    @torch.no_grad()
    def _evaluated(self, model: State) -> tuple[State, Score, Floats]:
        if self._last and self._last[0] is model:
            return self._last
        self._net.load(model)
        with seeded(0):
            module = self._net.module.eval()
            scores = torch.cat([module(x) for x in self._x])
        best = scores.max(1)
        correct = ((best.indices == self._y) & best.values.isfinite()).double().numpy()  # NaN predicts nothing
        accuracy, loss = self._mean(correct), self._mean(self._loss(scores, self._y).double().numpy())
        if self._last is None:
            self._loss_limit = BLOW_UP * max(loss, 1)
        sound = loss < self._loss_limit and bool(model.parameters.abs().max().isfinite())
        self._last = model, Score(accuracy, loss, not sound), correct
        return self._last

    def _mean(self, per_sample: Floats) -> float:
        if self._per_client and np.isfinite(per_sample).all():
            return float(np.nanmean(self._split.per_client(per_sample)))
        return float(per_sample.mean())

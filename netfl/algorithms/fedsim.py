"""Palihawadana, Wiratunga, Wijekoon and Kalutarage, Neurocomputing 483, 2022."""

import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from netfl.algorithms.averaging import Averaging
from netfl.algorithms.base import SYNC
from netfl.algorithms.views import Server, Update
from netfl.data.dataset import Ints
from netfl.engine.learner import Cost
from netfl.engine.orders import Order
from netfl.scenario.settings import Count
from netfl.training.batches import Delta
from netfl.training.client import Client, attached
from netfl.training.setup import Setup

VARIANCE_KEPT = 0.95


class FedSim(Averaging):
    """Devices are clustered by their gradients, and every cluster counts the same (Palihawadana et al., 2022)."""

    protocols = SYNC
    plain_updates = False

    kind: Literal["fedsim"] = "fedsim"
    clusters: Count = 5
    """At most. 1 is FedAvg."""

    def cost(self, setup: Setup, stage: int) -> Cost:
        return Cost(up=2, passes=1)

    def train(self, client: Client) -> Order[Delta]:
        return attached(client.descend(), client.gradient())

    def weigh(self, updates: Sequence[Update], server: Server) -> list[float]:
        cluster = np.argsort(np.argsort([update.device for update in updates])) % self.clusters
        if server.round and 1 < self.clusters < len(updates):
            cluster = _clustered(torch.stack([update.extra[0] for update in updates]), self.clusters, server.rng)
        shares = np.array(super().weigh(updates, server))
        totals = np.bincount(cluster, shares)
        return (shares / np.where(totals, totals, 1)[cluster] / np.count_nonzero(totals)).tolist()


def _clustered(gradients: Tensor, clusters: int, rng: np.random.Generator) -> Ints:
    from sklearn.cluster import KMeans

    centred = (gradients - gradients.mean(0)).double().nan_to_num(0, 0, 0)
    few = len(centred) <= centred.shape[1]  # PCA on the smaller side
    variances, axes = (part.flip(-1) for part in torch.linalg.eigh(centred @ centred.T if few else centred.T @ centred))
    kept = 1 + int((variances.cumsum(0) < VARIANCE_KEPT * variances.sum()).sum())
    scores = axes[:, :kept] * variances[:kept].clamp(min=0).sqrt() if few else centred @ axes[:, :kept]
    with warnings.catch_warnings(action="ignore"):  # that there are fewer distinct points than clusters
        return KMeans(clusters, n_init=3, random_state=rng.integers(2**32)).fit_predict(scores.numpy(force=True))

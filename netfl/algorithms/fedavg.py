"""McMahan, Moore, Ramage, Hampson and Aguera y Arcas, AISTATS 2017."""

from typing import Literal

from netfl.algorithms.base import Averaging
from netfl.errors import InputError
from netfl.training.settings import Training


class FedAvg(Averaging):
    """Local SGD, then the mean of the models (McMahan et al., 2017)."""

    protocols = ("sync", "hierarchical")

    kind: Literal["fedavg"] = "fedavg"


class FedSgd(Averaging):
    """One gradient from each device, on all its samples or on one batch of `training.batch_size`."""

    protocols = ("sync", "hierarchical")

    kind: Literal["fedsgd"] = "fedsgd"

    def local_training(self, training: Training) -> Training:
        batch = training.batch_size if "batch_size" in training.model_fields_set else "full"
        if (training.steps or training.epochs or 1) > 1 or (training.epochs and batch != "full"):
            key = "training.steps" if training.steps else "training.epochs"
            raise InputError("fedsgd takes a single step; set training.steps = 1", key)
        for key, given in {
            "training.momentum": training.momentum,
            "training.optimizer": training.optimizer != "sgd",
            "algorithm.mu": self.mu,
        }.items():
            if given:
                raise InputError("does not apply to fedsgd, which sends one plain gradient", key)
        return training.model_copy(update={"epochs": None, "steps": 1, "batch_size": batch})

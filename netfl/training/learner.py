"""The arithmetic's side of the seam: it turns the clock's requests into orders."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from netfl.algorithms.base import Algorithm, weighted_sum
from netfl.data.dataset import Ints
from netfl.data.split import Split
from netfl.engine.learner import Learner, Parcel, Score, Update
from netfl.engine.orders import Batched, Order, resolve
from netfl.engine.random import Stream
from netfl.scenario.distributions import Floats
from netfl.training.batches import Job
from netfl.training.carrier import Carrier
from netfl.training.evaluation import Evaluator
from netfl.training.losses import LOSSES
from netfl.training.net import Net, State
from netfl.training.settings import Training
from netfl.training.trainer import Trainer


class TorchLearner(Learner):
    def __init__(
        self, net: Net, split: Split, batch: Ints, training: Training, algorithm: Algorithm, per_client: bool, seed: int
    ) -> None:
        self._net, self._split, self._batch, self._training, self._algorithm = net, split, batch, training, algorithm
        self._shuffles = Stream(seed, "batches")
        self.trainer = Trainer(net, split.dataset.train, training, algorithm.mu)
        self.carrier = Carrier(net.sizes, seed)
        self._evaluator = Evaluator(net, split, LOSSES[training.loss], per_client)

    def initial(self) -> Order[State]:
        return Order(lambda: self._net.initial)

    def train(self, model: Order[State], device: int, task: int, steps: int, accepted: int) -> Order[State]:
        lr, seed = self._training.step_size(accepted), self._shuffles.bits(device, task)
        return Order(
            Batched(self.trainer, Job(self._split.rows(device), self._batch.item(device), steps, lr, seed)), model
        )

    def aggregate(self, model: Order[State], updates: Sequence[Update], weights: Sequence[float]) -> Order[State]:
        return self._algorithm.aggregate(model, updates, weights)

    def average(self, models: Sequence[Order[State]], weights: Sequence[float]) -> Order[State]:
        return weighted_sum(models[0], models, weights)

    def carry(
        self, sent: Order[State], parcel: Parcel, bases: tuple[Order[State], Order[State]] | None = None
    ) -> Order[State]:
        return self.carrier.carry(sent, parcel, bases or ())

    def settle(self, parcel: Parcel, accepted: bool, start: float) -> None:
        self.carrier.settle(parcel, accepted, start)

    def flush(self, model: Order[State], spare: Iterable[Order[State]]) -> None:
        resolve(model, spare)

    def score(self, model: Order[State]) -> Score:
        return self._evaluator.score(resolve(model))

    def client_accuracy(self, model: Order[State]) -> Floats:
        return self._evaluator.client_accuracy(resolve(model))

    def state_dict(self, model: Order[State]) -> dict[str, Tensor]:
        return self._net.state_dict(resolve(model))

"""The training loop. There is only this one."""

from collections.abc import Iterator, Sequence

import torch

from netfl.data.dataset import Samples
from netfl.training.batches import Job, stacked_batches
from netfl.training.losses import LOSSES
from netfl.training.net import Net, State, seeded
from netfl.training.optimizers import make_optimizer
from netfl.training.settings import Training
from netfl.training.stacks import Single, Stack, Stacked, why_unstackable

STACK_VALUES = 4_000_000  # weights and activations in one stack; beyond the processor's cache, wider is slower
MOST_CLIENTS = 256


class Trainer:
    """Turns jobs and their start models into updates."""

    def __init__(self, net: Net, samples: Samples, training: Training, mu: float) -> None:
        # glibc hands a freed block back to the system, and pays a fault for every page of the next one, unless it has
        # seen a larger block freed. Without this line half of a convolutional step is page faults.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        self._net, self._training, self._mu = net, training, mu
        self._x, self._y = torch.from_numpy(samples.x), torch.from_numpy(samples.y)
        self._loss = LOSSES[training.loss]
        self._divisor = int(training.batch_size) if training.scale_short_batches else None
        self.unstackable = why_unstackable(net)
        self._stack: Stack = Single(net) if self.unstackable else Stacked(net)
        self.capacity = self._width(batch=0)

    def _width(self, batch: int) -> int:
        values = len(self._net.initial.parameters) + batch * self._net.activations
        return 1 if self.unstackable else min(max(STACK_VALUES // values, 1), MOST_CLIENTS)

    def run(self, jobs: Sequence[Job], models: Sequence[State]) -> list[State]:
        updates: dict[int, State] = {}
        for group in self._groups(jobs):
            group.sort(key=lambda i: -jobs[i].steps)
            with seeded(jobs[group[0]].seed), torch.enable_grad():  # only an unstacked model draws random numbers
                trained = self._train([jobs[i] for i in group], [models[i] for i in group])
            updates.update(zip(group, trained, strict=True))
        return [updates[i] for i in range(len(jobs))]

    def _groups(self, jobs: Sequence[Job]) -> Iterator[list[int]]:
        """Stacks that fit the budget, and in which padding at most doubles a batch that is worth trimming."""
        group: list[int] = []
        for i in sorted(range(len(jobs)), key=lambda i: (-jobs[i].batch, -jobs[i].steps)):
            widest = jobs[group[0]].batch if group else 0
            if len(group) == self._width(widest) or widest > 2 * jobs[i].batch + 32:
                yield group
                group = []
            group.append(i)
        yield group

    def _train(self, jobs: list[Job], models: list[State]) -> list[State]:
        stack = self._stack
        starts = stack.load(models)
        weights = [slot.value for slot in stack.slots]
        optimizer = make_optimizer(stack.slots, starts, [job.lr for job in jobs], self._training, self._mu)
        for rows, shares in stacked_batches(jobs, optimizer.loss_scale, self._divisor):
            if len(rows) < len(optimizer.lr):
                optimizer.narrow(len(rows))
            flat = rows.flatten()
            scores = stack.forward(self._x.index_select(0, flat).view(*rows.shape, *self._net.shape))
            stack.backward(self._loss(scores.flatten(0, 1), self._y.index_select(0, flat)), shares.flatten())
            optimizer.step()
        differences = [(end - start).flatten(1).unbind() for end, start in zip(weights, starts, strict=True)]
        # Each update gets storage of its own, or one that waits would keep the whole stack alive.
        return [State(torch.cat(parts), stack.buffers()) for parts in zip(*differences, strict=True)]

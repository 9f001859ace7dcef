"""Which samples each client of a stack sees at each step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netfl.data.dataset import Ints


class Job(NamedTuple):
    """One task's local training."""

    rows: Ints  # the device's samples
    batch: int
    steps: int
    lr: float
    seed: int


def shuffled(job: Job) -> Ints:
    """`[steps, batch]` sample numbers, with -1 after a short batch. Fewer steps give a prefix of more."""
    per_epoch = -(-len(job.rows) // job.batch)
    rows = np.full((-(-job.steps // per_epoch), per_epoch * job.batch), -1)
    epochs = rows[:, : len(job.rows)]
    epochs[:] = job.rows
    np.random.default_rng(job.seed).permuted(epochs, axis=1, out=epochs)
    return rows.reshape(-1, job.batch)[: job.steps]


def stacked_batches(jobs: Sequence[Job], scale: Tensor, divisor: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """For each step, `[clients, batch]` sample numbers and the weight of each in the loss.

    Jobs come longest first, so the stack only shrinks. Padding repeats one of the client's samples at weight zero.
    """
    steps = np.array([job.steps for job in jobs])
    active = np.searchsorted(-steps, -np.arange(steps[0]))
    first = np.cumsum(active) - active
    rows = np.full((steps.sum(), max(job.batch for job in jobs)), -1)
    scales = np.empty(len(rows), scale.numpy().dtype)
    for client, (job, client_scale) in enumerate(zip(jobs, scale.tolist(), strict=True)):
        mine = first[: job.steps] + client
        rows[mine, : job.batch], scales[mine] = shuffled(job), client_scale
    real = rows >= 0
    sizes = real.sum(1)
    weights = torch.from_numpy(real * (scales / (divisor or sizes)).astype(scales.dtype)[:, None])
    samples = torch.from_numpy(np.where(real, rows, rows[:, :1]))
    for start, count, width in zip(
        first.tolist(), active.tolist(), np.maximum.reduceat(sizes, first).tolist(), strict=True
    ):
        yield samples[start : start + count, :width], weights[start : start + count, :width]

"""Training on a GPU. Samples and stacks live there. Models between tasks stay on the host, so no algorithm knows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from netfl.errors import InputError, first_line
from netfl.training.local import Batch
from netfl.training.net import State

TOLERANCE = 0.03  # of a trial's norm; rounding can tip a ReLU
WARM_STEPS = 2  # before a capture, in which libraries set up their workspaces
LEAST_REPLAYS = 4  # below this a capture costs more than it saves


def processor(device: str) -> str:
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"must be auto, cpu or cuda, not {device!r}", "--device")
    found = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not found:
        raise InputError("cuda was asked for, but torch finds no GPU", "--device")
    return "cuda" if found else "cpu"


def why_not_gpu(trial: Callable[[str], Sequence[Tensor]]) -> str:
    """Empty if the trial gives the processor's numbers there."""
    wanted = trial("cpu")
    try:
        got = trial("cuda")
    except (RuntimeError, TypeError) as error:
        return f"a trial failed with: {first_line(error)}"
    agrees = all(torch.dist(a, b) <= TOLERANCE * a.norm() for a, b in zip(wanted, got, strict=True))
    return "" if agrees else "a trial did not give the processor's numbers"


def moved_to(device: torch.device, values: Sequence[Any]) -> list[Any]:
    """Models or vectors. What is shared is copied once."""

    def copy(value: Tensor | State) -> Tensor | State:
        if isinstance(value, Tensor):
            return value.to(device)
        return State(value.parameters.to(device), value.buffers.to(device))

    if device.type == "cpu":
        return list(values)
    copies = {key: copy(value) for key, value in {id(value): value for value in values}.items()}
    return [copies[id(value)] for value in values]


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # always the same, since each stream caches memory of its own


@contextmanager
def exactly(device: torch.device, seed: int) -> Iterator[None]:
    """In full 32-bit precision, seeded, and on a stream of its own, since the default one cannot be captured."""
    if device.type == "cpu":
        yield
        return
    stream = _stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with (
        torch.random.fork_rng([device]),
        torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False),
        torch.cuda.stream(stream),
    ):
        torch.cuda.manual_seed(seed)
        yield
        stream.synchronize()


class Replayed:
    """Runs steps. Launching kernels takes longer than running them, so a step that has come with the same shapes a few
    times is captured as a CUDA graph, which is then replayed on each further batch.

    The step must do the same to its tensors each time, whatever Python has counted or drawn in between.
    """

    _latest: torch.cuda.CUDAGraph | None = None  # keeps one pool of memory alive for all captures

    def start(self, step: Callable[..., None], steps: int) -> Self:
        self._step, self._left = step, steps
        self._shape: torch.Size | None = None
        self._seen = 0
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, list[Batch]]] = {}
        return self

    def __call__(self, *batches: Batch) -> None:
        shape = None if any(batch.real is not None for batch in batches) else batches[0].x.shape
        self._seen, self._shape, self._left = self._seen + 1 if shape == self._shape else 0, shape, self._left - 1
        if shape and shape not in self._graphs and self._seen >= WARM_STEPS and self._left >= LEAST_REPLAYS:
            graph, inputs = (
                torch.cuda.CUDAGraph(),
                [Batch(b.x.clone(), b.y.clone(), b.shares.clone(), None) for b in batches],
            )
            # Relaxed, since the collector may free an earlier run's graph meanwhile.
            graph.capture_begin(pool=self._latest.pool() if self._latest else None, capture_error_mode="relaxed")
            try:
                self._step(*inputs)
            finally:
                graph.capture_end()
            self._graphs[shape], self._latest = (graph, inputs), graph
        if not shape or shape not in self._graphs:
            return self._step(*batches)
        graph, inputs = self._graphs[shape]
        for fixed, batch in zip(inputs, batches, strict=True):
            fixed.x.copy_(batch.x)
            fixed.y.copy_(batch.y)
            fixed.shares.copy_(batch.shares)
        graph.replay()

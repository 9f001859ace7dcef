"""Handles to values that do not exist yet.

The clock only orders arithmetic. `resolve` runs what one value depends on and nothing else, gathering the orders
that can share a batch. Batches follow from the orders alone, never from the host, so runs repeat exactly.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")

WIDE_ENOUGH = 16  # past this width a batch gains too little to risk work that nobody may need


class Worker(Protocol):
    """Runs several jobs at once."""

    capacity: int

    def run(self, jobs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]: ...


@dataclass(frozen=True, slots=True)
class Batched:
    """Work for a worker: a job on one input."""

    worker: Worker
    job: Any


class Order(Generic[T]):
    """`work(*values of inputs)`, later. Once done it holds its value only, so that old models can be freed."""

    __slots__ = ("inputs", "value", "work")
    value: T

    def __init__(self, work: Any, *inputs: "Order[Any]") -> None:
        self.work, self.inputs = work, inputs

    @property
    def done(self) -> bool:
        return self.work is None


def resolve(target: Order[T], spare: Iterable[Order[Any]] = ()) -> T:
    """The target's value. Spare orders will probably be needed later, and may fill up a narrow batch."""
    if not target.done:
        plan = _Plan(target, spare)
        while not target.done:
            plan.advance()
    return target.value


class _Plan:
    def __init__(self, target: Order[Any], spare: Iterable[Order[Any]]) -> None:
        self.place: dict[Order[Any], int] = {}  # depth-first, so an update is made just before it is summed
        self.missing: dict[Order[Any], int] = {}
        self.users: dict[Order[Any], list[Order[Any]]] = {}
        self.plain: list[Order[Any]] = []
        self.batched: list[tuple[int, Order[Any]]] = []
        self._add(target)
        self.needed = len(self.place)
        for order in spare:
            if all(source.done or source in self.place for source in order.inputs):
                self._add(order)

    def _add(self, root: Order[Any]) -> None:
        path = [root]
        while path:
            order = path[-1]
            sources = [source for source in order.inputs if not source.done]
            if unplaced := [source for source in sources if source not in self.place]:
                path += reversed(unplaced)
            elif not path.pop().done and order not in self.place:
                self.place[order] = len(self.place)
                self.missing[order] = len(sources)
                for source in sources:
                    self.users.setdefault(source, []).append(order)
                self._offer(order)

    def _offer(self, order: Order[Any]) -> None:
        if self.missing[order] == 0:
            if isinstance(order.work, Batched):
                heapq.heappush(self.batched, (self.place[order], order))
            else:
                self.plain.append(order)

    def advance(self) -> None:
        """Plain orders go first: they free memory, and make the start models that widen the next batch."""
        if self.plain:
            order = self.plain.pop()
            self._finish(order, order.work(*(source.value for source in order.inputs)))
            return
        worker = self.batched[0][1].work.worker
        batch: list[Order[Any]] = []
        while self.batched and len(batch) < worker.capacity:
            place, order = self.batched[0]
            if order.work.worker is not worker or (place >= self.needed and len(batch) >= WIDE_ENOUGH):
                break
            batch.append(heapq.heappop(self.batched)[1])
        values = worker.run([order.work.job for order in batch], [order.inputs[0].value for order in batch])
        for order, value in zip(batch, values, strict=True):
            self._finish(order, value)

    def _finish(self, order: Order[Any], value: Any) -> None:
        order.value, order.work, order.inputs = value, None, ()
        del self.place[order], self.missing[order]
        for user in self.users.pop(order, ()):
            self.missing[user] -= 1
            self._offer(user)

"""Runs on a Dask cluster, which need share no disk with this machine."""

import pickle
import threading
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from typing import Any

from netfl.errors import InputError
from netfl.study.parcel import pack, unpack
from netfl.study.work import Failed, Finished, Hear, Message, Saved, Started, Ticket, Work, failure, perform

CONNECT_S = 10
POLL_S = 0.02
MOST_SUBMITTED = 2000
_TURN = threading.Lock()  # torch's generator and thread count belong to the process, so its runs take turns


class Cluster:
    def __init__(self, address: str, cleanup: ExitStack) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("needs Dask: install netfl with its extra, `cluster`", "--cluster") from None
        try:
            self._client = cleanup.enter_context(Client(address, timeout=CONNECT_S, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"found no Dask scheduler at {address} ({error})", "--cluster") from None

    def threads(self, runs: int) -> int:
        """A worker performs one run at a time, with its threads."""
        return min(self._client.nthreads().values(), default=1)

    def run(self, work: Work, tickets: Iterable[Ticket], threads: Sequence[int], hear: Hear) -> None:
        from distributed import Queue

        inbox = Queue(client=self._client)
        # A task's result, unlike scattered data, can be made again after every worker has died.
        parcel = self._submit(bytes, pack(work, with_files=True))
        waiting = iter(tickets)
        flying: dict[str, tuple[Any, Ticket]] = {}
        saved: dict[str, bytes] = {}

        def submit(ticket: Ticket) -> None:
            future = self._submit(_perform, parcel, pickle.dumps(ticket), inbox)
            flying[future.key] = future, ticket

        try:
            while True:
                for ticket in islice(waiting, MOST_SUBMITTED - len(flying)):
                    submit(ticket)
                if not flying:
                    return
                time.sleep(POLL_S)
                done = [key for key, (future, _) in flying.items() if future.done()]  # before their last messages
                for key, message in map(pickle.loads, inbox.get(batch=True)):
                    if key not in flying:
                        continue
                    future, ticket = flying[key]
                    if isinstance(message, Started) and key in saved and not future.done():
                        # Its worker died, and Dask has begun the task afresh. It can go on from its checkpoint.
                        flying.pop(key)[0].cancel()
                        submit(ticket._replace(checkpoint=saved.pop(key)))
                    elif isinstance(message, Saved):
                        saved[key] = message.checkpoint
                    hear(ticket, message)
                for key in filter(flying.__contains__, done):
                    future, ticket = flying.pop(key)
                    saved.pop(key, None)
                    hear(ticket, _outcome(future))
        finally:
            inbox.close()

    def _submit(self, *call: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(*call, pure=False)


def _outcome(future: Any) -> Finished | Failed:
    try:
        return future.result()
    except Exception as error:  # the run killed one worker after another, or a worker could not unpack the study
        return failure(error)


_unpacked = lru_cache(maxsize=1)(unpack)


def _perform(parcel: bytes, ticket: bytes, inbox: Any) -> Finished | Failed:
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()

    def tell(message: Message) -> None:
        if worker.state.tasks[key].state == "cancelled":  # Dask cannot stop a thread
            raise ConnectionError("the study no longer waits for this run")
        inbox.put(pickle.dumps((key, message)))

    with _TURN:
        return perform(_unpacked(parcel), pickle.loads(ticket), tell)

"""Lian et al., "Can Decentralized Algorithms Outperform Centralized Algorithms?", NeurIPS 2017, with local steps."""

from collections.abc import Iterable
from functools import partial
from typing import Literal

import numpy as np

from netfl.engine.clock import Phase, Process, Timer
from netfl.engine.learner import Handle
from netfl.errors import InputError
from netfl.network.overlay import Overlay
from netfl.protocols.copies import Copy
from netfl.protocols.nodes import Node, Serverless, Swarm

MOST_COPIES = 5_000_000


class Mixer(Node):
    """A link counts in a round only if both its copies arrive, so the mixing stays symmetric and keeps the mean."""

    def __init__(self, swarm: Swarm, device: int) -> None:
        super().__init__(swarm, device)
        self._since = 0  # the round in which it last joined
        self._sent = False  # it has finished this round's training
        self._awaited: set[int] = set()
        self._heard: dict[int, dict[int, Copy]] = {}  # by round and sender; a fast neighbour is one round ahead
        self._pushes: dict[int, Copy] = {}

    def _peers(self) -> list["Mixer"]:
        return [peer for d in self.neighbours if isinstance(peer := self.swarm.nodes.get(d), Mixer) and peer.present]

    def joined(self) -> None:
        """It skips the rounds that have gone on without it."""
        self._since = self.round = max(self.round, self.world.rounds, *(p.round + p._sent for p in self._peers()))
        self._heard = {}
        self.counted(0)

    def absent(self, for_good: bool) -> None:
        self.swarm.count(self.device, None)

    def counted(self, updates: int) -> None:
        self.swarm.count(self.device, self.round if self.present else None, updates)

    def left(self) -> None:
        for peer in self._peers():
            if self.device in peer._awaited:
                missed = partial(peer._missed, peer._awaited, self.device)
                Timer(self.world.clock, self.missed_after, Phase.DEPART + self.device, missed)

    def _missed(self, awaited: set[int], device: int, _: object = None) -> None:
        awaited.discard(device)
        if not awaited:
            self.wake()

    def trained(self, model: Handle, samples: int) -> None:
        self.model, self._sent = model, True  # it is evaluated once it is mixed

    def targets(self) -> Iterable[Node]:
        peers = [peer for peer in self._peers() if peer._since <= self.round]
        self._awaited = {peer.device for peer in peers} - self._heard.get(self.round, {}).keys()
        return peers

    def pushed(self, copy: Copy) -> None:
        peer = copy.receiver
        assert isinstance(peer, Mixer)
        self._pushes[peer.device] = copy
        if copy.round >= peer.round:
            peer._heard.setdefault(copy.round, {})[self.device] = copy
        if copy.round == peer.round and self.device in peer._awaited:
            peer._missed(peer._awaited, self.device)

    def turn(self) -> Process:
        task = yield from self.work()
        if self._sent:
            yield from self.until(lambda: not self._awaited)
            self._mix()
        self.complete(task)

    def _mix(self) -> None:
        heard, pushes, degree = self._heard.pop(self.round, {}), self._pushes, self.swarm.degree
        both = [peer for peer in sorted(heard.keys() & pushes.keys()) if heard[peer].arrived and pushes[peer].arrived]
        weights = [1 / (1 + max(degree(self.device), degree(peer))) for peer in both]
        models = [self.model, *(heard[peer].take() for peer in both)]
        self.adopt(self.world.learner.average(models, [1 - sum(weights), *weights]) if both else self.model)
        self._sent, self._pushes, self._awaited = False, {}, set()


class Dpsgd(Serverless):
    """No server. A node trains, sends to every neighbour, waits for theirs, and mixes with Metropolis weights."""

    node = Mixer

    kind: Literal["dpsgd"] = "dpsgd"

    def check_run(self, overlay: Overlay, devices: int, groups: np.ndarray | None) -> None:
        if (copies := sum(map(overlay.degree, range(devices)))) > MOST_COPIES:
            raise InputError(f"would send {copies:,} copies a round; the limit is {MOST_COPIES:,}", "protocol.graph")

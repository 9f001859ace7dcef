"""The channels of one run's links, and what they make of each message on the clock: air time, delay and loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netfl.channel.compression import Compression
from netfl.channel.hop import Coding, Payload, uses
from netfl.channel.scheme import Mix
from netfl.channel.settings import Channel
from netfl.channel.weather import Bursty, Weather
from netfl.devices.fleet import Fleet
from netfl.engine.random import Stream
from netfl.engine.spells import Spells
from netfl.engine.time import ticks
from netfl.scenario.distributions import Floats, deal

Schedule = list[tuple[int, int]]  # each round's block length and bits


@dataclass(frozen=True)
class Medium:
    """A channel as a group of devices, or a link of the graph, has it."""

    channel: Channel
    erasures: Floats  # one for each device of the group, or one
    first: int  # the number of its first link: a device's, or one past the fleet
    schedule: Schedule | None = None

    def mean_mix(self) -> Mix:
        return self.channel.expected(float(self.erasures.mean()))


class Leg(NamedTuple):
    """What one link does to one message."""

    uses: int
    delay: int = 0
    lost: bool = False
    coding: Coding | None = None  # set if values arrive damaged


def media_of(
    channels: Mapping[int, Channel], links: Mapping[frozenset[int], Channel], fleet: Fleet
) -> dict[object, Medium]:
    """By group number, and by link."""
    stream = Stream(fleet.seed, "erasure")

    def medium(channel: Channel, first: int, count: int) -> Medium:
        assert channel.erasure is not None
        draws = stream.uniforms(first, first + count)
        return Medium(channel, deal(channel.erasure, draws).clip(0, 1), first)

    media: dict[object, Medium] = {link: medium(links[link], fleet.size + i, 1) for i, link in enumerate(links)}
    for number, channel in channels.items():
        first, faded = fleet.slices[number].start, fleet.cell_erasures.get(number)
        media[number] = (
            medium(channel, first, fleet.groups[number].count) if faded is None else Medium(channel, faded, first)
        )
    return media


class Channels:
    def __init__(
        self, media: dict[object, Medium], compression: Compression | None, payload: Payload, size: int, fleet: Fleet
    ) -> None:
        self.media, self.compression, self._payload, self._size, self._fleet = media, compression, payload, size, fleet
        self._draws, self._spells = Stream(fleet.seed, "channel"), Spells(fleet.seed, "bursts")
        self._compressed = compression and -(
            -(compression.size(payload.values, payload.tensors) + payload.exact_bits) // 8
        )

    def message(self, sender: int, number: int, up: bool, round: int, now: int) -> "Message":
        """Of a device's `number`-th task; senders past the fleet are edge servers."""
        is_device = sender < self._fleet.size
        compressed = self._compressed if up and is_device else None
        message = Message(self, (sender, number, up), round, now, compressed or self._size, bool(compressed))
        if is_device and (medium := self.media.get(self._fleet.group.item(sender))):
            message.own = self.leg(
                message, medium, sender, (self._fleet.uplink if up else self._fleet.downlink).item(sender)
            )
        return message

    def leg(self, message: "Message", medium: Medium, link: int, bit_per_s: float) -> Leg | None:
        channel, erasure = medium.channel, medium.erasures.item(link - medium.first)
        if not (message.up or channel.downlink):
            return None
        seed, weather = self._draws.bits(*message.key, link), Weather(channel.expected(erasure))
        if bursts := channel.bursts:
            means = ticks(bursts.good), ticks(bursts.bad)
            weather = Bursty(weather.expected, self._spells, link, means, message.start, bit_per_s)
        if channel.retransmission:
            return Leg(*channel.retransmission.deliver(8 * message.size, weather, np.random.default_rng(seed)))
        length, bits = medium.schedule[message.round] if medium.schedule else channel.block
        total = uses(channel, length, self._payload)
        return Leg(total, coding=Coding(channel, length, bits, weather.expected, weather.met(0, 0, total), seed))


class Message:
    """Each relay decodes and forwards, so a code slows only its own link."""

    def __init__(
        self, channels: Channels, key: tuple[int, int, bool], round: int, start: int, size: int, compressed: bool
    ) -> None:
        self._channels, self.key, self.up, self.round, self.start = channels, key, key[2], round, start
        self.size = size  # in bytes, on a link without a channel
        self.compression = channels.compression if compressed else None
        self.own: Leg | None = None  # on the device's link
        self.legs: dict[frozenset[int], Leg | None] = {}  # on links of the graph, from the device's side
        self.crossed: list[Leg] = []  # in order

    def take(self, links: Mapping[frozenset[int], float]) -> None:
        """Set out on a route whose links with channels are these. After a reroute it has met those of both routes."""
        for link in links.keys() - self.legs.keys():
            medium = self._channels.media[link]
            self.legs[link] = self._channels.leg(self, medium, medium.first, links[link])
        self.legs = {link: self.legs[link] for link in (*links, *self.legs)}
        places = [None, *self.legs]
        self.crossed = []
        for place in places if self.up else reversed(places):
            if self.lost:  # a relay cannot forward what it never got
                if place:
                    self.legs[place] = Leg(0)
                else:
                    self.own = Leg(0)
            elif leg := self.legs[place] if place else self.own:
                self.crossed.append(leg)

    @property
    def delay(self) -> int:
        return sum(leg.delay for leg in self.crossed)

    @property
    def lost(self) -> bool:
        return any(leg.lost for leg in self.crossed)

    @property
    def codings(self) -> list[Coding]:
        return [leg.coding for leg in self.crossed if leg.coding]

    def on_own_link(self, drained: int) -> int:
        """The bytes that have crossed the device's link, when this many of the message's have drained."""
        return -(-drained * self.own.uses // (8 * self.size)) if self.own else drained

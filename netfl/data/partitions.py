"""Ways to deal a training set to devices. Each ends in bounded time."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from netfl.data.dataset import Dataset, Ints, by_label
from netfl.data.split import Disjoint, Resampled, Split
from netfl.engine.random import Stream
from netfl.errors import InputError
from netfl.scenario.distributions import PerDevice, Spread, deal
from netfl.scenario.settings import Count, Settings, Whole

DRAW_BUDGET = 1_000_000  # Dirichlet shares drawn in all before short devices are topped up instead
MOST_DRAWS = 200
MOST_SAMPLES = 10**7


class Partition(Settings):
    needs_labels: ClassVar[bool] = False

    def split(self, dataset: Dataset, devices: int, stream: Stream) -> Split:
        return Disjoint(dataset, self.owners(dataset.train.y, devices, stream.generator()), devices, stream)

    def owners(self, labels: Ints, devices: int, rng: np.random.Generator) -> Ints:
        raise NotImplementedError


class Iid(Partition):
    """Shuffled, in equal parts."""

    kind: Literal["iid"] = "iid"

    def owners(self, labels: Ints, devices: int, rng: np.random.Generator) -> Ints:
        # Shuffling the devices too keeps the larger parts, or the only ones, from all going to the first group.
        return rng.permutation(devices)[rng.permutation(len(labels)) % devices]


class Shards(Partition):
    """Sorted by label, cut into equal shards, and dealt at random (McMahan et al., 2017)."""

    needs_labels = True

    kind: Literal["shards"] = "shards"
    shards_per_client: Count = 2
    """Most devices then see this many labels."""

    def owners(self, labels: Ints, devices: int, rng: np.random.Generator) -> Ints:
        shards, samples = devices * self.shards_per_client, len(labels)
        if shards > samples:
            raise InputError(f"{devices:,} devices need {shards:,} shards, but there are only {samples:,} samples")
        owners = np.empty(samples, np.int64)
        owners[by_label(labels, rng)] = rng.permutation(shards)[np.arange(samples) * shards // samples] % devices
        return owners


class Dirichlet(Partition):
    """Each label is shared out by a Dirichlet draw over the devices, as in NIID-Bench (Li et al., 2022)."""

    needs_labels = True

    kind: Literal["dirichlet"] = "dirichlet"
    alpha: Annotated[float, Field(ge=1e-6, le=1e9)] = 0.5
    """Smaller is more skewed."""
    min_samples: Whole | None = None
    """The least that a device holds. Default: 10, or half the mean if that is less."""

    def owners(self, labels: Ints, devices: int, rng: np.random.Generator) -> Ints:
        mean = len(labels) // devices
        least = min(10, (mean + 1) // 2) if self.min_samples is None else self.min_samples
        if least > mean:
            raise InputError(
                f"min_samples is {least}, but {len(labels):,} samples give {devices:,} devices {mean} each"
            )
        class_sizes = np.unique(labels, return_counts=True)[1]
        for _ in range(np.clip(DRAW_BUDGET // (devices * len(class_sizes)), 1, MOST_DRAWS)):
            owners = self._draw(class_sizes, devices, rng)
            if np.bincount(owners, minlength=devices).min() >= least:
                break
        else:
            _top_up(owners, devices, least, rng)
        return owners[np.argsort(by_label(labels, rng))]

    def _draw(self, class_sizes: Ints, devices: int, rng: np.random.Generator) -> Ints:
        """Owners of the samples in label order. A device that already holds the mean gets no further label."""
        held, owners = np.zeros(devices, np.int64), []
        for size in class_sizes:
            # The cuts round down, which favours the last device, so their order is random.
            takers = rng.permutation(np.flatnonzero(held < class_sizes.sum() / devices))
            cuts = (np.cumsum(rng.dirichlet(np.full(len(takers), self.alpha))) * size).astype(np.int64)
            counts = np.diff(cuts[:-1], prepend=0, append=size)
            held[takers] += counts
            owners.append(np.repeat(takers, counts))
        return np.concatenate(owners)


def _top_up(owners: Ints, devices: int, least: int, rng: np.random.Generator) -> None:
    """Move samples that others can spare to the short devices. Each gets a run in label order, so skew survives."""
    held = np.bincount(owners, minlength=devices)
    rank = np.arange(len(owners)) - np.repeat(np.cumsum(held) - held, held)
    spare = by_label(owners, rng)[rank >= least]
    short = rng.permutation(np.flatnonzero(held < least))
    takers = np.repeat(short, least - held[short])
    owners[np.sort(rng.choice(spare, len(takers), replace=False))] = takers


class Resample(Partition):
    """Each device draws its own IID samples from the whole set, with replacement. For fleets larger than the data."""

    kind: Literal["resample"] = "resample"
    samples_per_client: Annotated[PerDevice, Spread(Annotated[float, Field(ge=1, le=MOST_SAMPLES)])]
    """A number, a list or a distribution; rounded."""

    def split(self, dataset: Dataset, devices: int, stream: Stream) -> Split:
        sizes = deal(self.samples_per_client, stream.branch(0).uniforms(0, devices))
        return Resampled(dataset, sizes.round().clip(1, MOST_SAMPLES).astype(np.int64), stream)


PARTITIONS = (Iid, Shards, Dirichlet, Resample)

"""A data set as one run's devices hold it."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from netfl.data.dataset import Dataset, Ints
from netfl.engine.random import Stream

Floats = NDArray[np.float64]


class Split:
    """The training set cut into as many parts as there are devices."""

    def __init__(self, dataset: Dataset, sizes: Ints) -> None:
        self.dataset, self.samples = dataset, sizes
        self._sizes, self._part = sizes, np.arange(len(sizes))

    def deal(self, parts: Ints) -> None:
        """Give device i the part `parts[i]`."""
        self._part, self.samples = parts, self._sizes[parts]

    def rows(self, device: int) -> Ints:
        return self._rows(self._part.item(device))

    def per_client(self, per_test_sample: Floats) -> Floats:
        """Each device's mean of a score on its own distribution; NaN where it has none."""
        return self._per_part(per_test_sample)[self._part]

    def mean_labels(self) -> Floats:
        raise NotImplementedError

    def _rows(self, part: int) -> Ints:
        raise NotImplementedError

    def _per_part(self, per_test_sample: Floats) -> Floats:
        raise NotImplementedError


class Disjoint(Split):
    """Every sample has one owner."""

    def __init__(self, dataset: Dataset, owners: Ints, devices: int) -> None:
        super().__init__(dataset, np.bincount(owners, minlength=devices))
        self._owners, self._sorted, self._ends = owners, np.argsort(owners, kind="stable"), np.cumsum(self._sizes)
        # A device's own distribution is a mix of strata of the test set: its own test samples where the data
        # come split, and otherwise the labels, in the proportions in which it holds them.
        natural = dataset.test.owner
        self._stratum = dataset.test.y if natural is None else natural
        self._stratum_sizes = np.bincount(self._stratum, minlength=dataset.classes if natural is None else devices)
        held = dataset.train.y if natural is None else owners
        testable = (self._stratum_sizes[held] > 0).astype(float)
        self._mix = csr_array((testable, (owners, held)), shape=(devices, len(self._stratum_sizes)))
        self._mix_total = self._mix.sum(axis=1)

    def mean_labels(self) -> Floats:
        return np.bincount(self._owners, self.dataset.train.y, len(self._sizes)) / np.maximum(self._sizes, 1)

    def _rows(self, part: int) -> Ints:
        end = self._ends.item(part)
        return self._sorted[end - self._sizes.item(part) : end]

    def _per_part(self, per_test_sample: Floats) -> Floats:
        sums = np.bincount(self._stratum, per_test_sample, len(self._stratum_sizes))
        with np.errstate(invalid="ignore"):
            return self._mix @ (sums / np.maximum(self._stratum_sizes, 1)) / self._mix_total


class Resampled(Split):
    """Each part is drawn from the whole set when it is needed, the same every time, and is never stored."""

    def __init__(self, dataset: Dataset, sizes: Ints, stream: Stream) -> None:
        super().__init__(dataset, sizes)
        self._stream = stream

    def _rows(self, part: int) -> Ints:
        return self._stream.generator(part).integers(len(self.dataset.train), size=self._sizes.item(part))

    def _per_part(self, per_test_sample: Floats) -> Floats:
        return np.full(len(self._sizes), per_test_sample.mean())

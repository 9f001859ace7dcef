"""A data set as one run's devices hold it."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from netfl.data.dataset import Dataset, Ints


class Split:
    def __init__(self, dataset: Dataset, owners: Ints, devices: int) -> None:
        self.dataset = dataset
        self.samples = np.bincount(owners, minlength=devices)
        self._rows, self._ends = np.argsort(owners, kind="stable"), np.cumsum(self.samples)
        # A device's own distribution is a mix of strata of the test set: its own test samples where the data
        # come split, and otherwise the labels, in the proportions in which it holds them.
        natural = dataset.test.owner
        self._stratum = dataset.test.y if natural is None else natural
        self._stratum_sizes = np.bincount(self._stratum, minlength=dataset.classes if natural is None else devices)
        held = dataset.train.y if natural is None else owners
        testable = (self._stratum_sizes[held] > 0).astype(float)
        self._mix = csr_array((testable, (owners, held)), shape=(devices, len(self._stratum_sizes)))
        self._mix_total = self._mix.sum(axis=1)

    def rows(self, device: int) -> Ints:
        end = self._ends.item(device)
        return self._rows[end - self.samples.item(device) : end]

    def per_client(self, per_test_sample: NDArray[np.float64]) -> NDArray[np.float64]:
        """Each device's mean of a score on its own distribution; NaN where it has none."""
        sums = np.bincount(self._stratum, per_test_sample, len(self._stratum_sizes))
        with np.errstate(invalid="ignore"):
            return np.asarray(self._mix @ (sums / np.maximum(self._stratum_sizes, 1)) / self._mix_total)

"""The `[data]` table."""

from dataclasses import replace
from importlib.metadata import distribution
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from netfl.data import synthetic
from netfl.data.correlation import SpeedCorrelation
from netfl.data.dataset import Dataset, Task, from_arrays, hold_out
from netfl.data.downloads import FASHION_MNIST, MNIST
from netfl.data.idx import read_folder
from netfl.data.partitions import PARTITIONS, Iid, Partition, Resample
from netfl.data.scaling import Scale, scaled, shaped
from netfl.data.split import Disjoint, Split
from netfl.data.thinning import ServerData, long_tail
from netfl.engine.random import Stream
from netfl.errors import InputError, blame, under
from netfl.scenario.files import Files
from netfl.scenario.settings import Count, Kinds, Settings

Deviation = Annotated[float, Field(ge=0, le=1e3)]


class Data(Settings):
    """The data set, and how it is dealt to the devices."""

    alternatives = ("name", "path")

    name: Literal["digits", "mnist", "fashion-mnist", "synthetic"] | None = None
    """A built-in data set."""
    path: str | None = None
    """A folder of IDX files, relative to the scenario file."""
    task: Task | None = None
    """Default: `classification`."""
    shape: Annotated[list[Count], Field(min_length=1, max_length=4)] | None = None
    """Of one sample, for images stored as rows: `[28, 28]`, or channels first, `[3, 32, 32]`."""
    scale: Scale | None = None
    """`standard` gives each feature mean 0 and deviation 1; `max` divides all by the largest; or `none`."""
    partition: Annotated[Partition, Kinds(*PARTITIONS)] | None = None
    """Default: `iid`. `synthetic` is drawn per device and takes no partition."""
    long_tail: Annotated[float, Field(ge=1, le=1e9)] | None = None
    """Thins the training set so that label sizes fall exponentially, the last to the first's over this factor."""
    server: ServerData | None = None
    """See below."""
    speed_correlation: SpeedCorrelation | None = None
    """See below."""
    alpha: Deviation | None = None
    """`synthetic`: the paper's alpha (default 1). It shifts all logits alike, so it changes no sample or label."""
    beta: Deviation | None = None
    """`synthetic`: how far the devices' features lie apart (default 1)."""
    iid: bool | None = None
    """`synthetic`: one labelling rule and one feature mean for all devices."""
    size_sigma: Annotated[float, Field(ge=0, le=4)] | None = None
    """`synthetic`: sigma of the log-normal device sizes (default 2)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.name == "synthetic":
            self.refuse("partition", because='on synthetic data, which are drawn per device; set it to "none"')
        else:
            self.refuse("alpha", "beta", "iid", "size_sigma", because='unless name = "synthetic"')
        if isinstance(self.partition, Resample) and self.speed_correlation and self.speed_correlation.by == "label":
            self.refuse("speed_correlation", because="by label when all devices resample the same labels")
        if self.iid:
            self.refuse("alpha", "beta", because="with iid = true")
        return self

    def source(self, devices: int, seed: int) -> object:
        """Equal for two runs exactly when `load` gives them the same data."""
        return (self, devices, seed) if self.name == "synthetic" else (self.name, self.path)

    def load(self, files: Files, devices: int, seed: int) -> Dataset:
        with blame("data.path" if self.path else "data.name"):
            if self.path:
                return read_folder(files.path(self.path))
            if self.name == "synthetic":
                alpha, beta = (1.0 if value is None else value for value in (self.alpha, self.beta))
                sigma = 2.0 if self.size_sigma is None else self.size_sigma
                return synthetic.generate(devices, alpha, beta, bool(self.iid), sigma, seed)
            if self.name == "digits":
                return _digits()
            if self.name:
                return read_folder((MNIST if self.name == "mnist" else FASHION_MNIST).folder())
            raise InputError("is required, or else data.path")

    def split(self, dataset: Dataset, devices: int, seed: int, validation: bool = False) -> Split:
        """With `validation`, a fifth of the training set plays the test set."""
        if validation:
            with blame("data"):
                train, test = hold_out(dataset.train)
            dataset = replace(dataset, train=train, test=test)
        if self.server:
            with under("data.server"):
                dataset = self.server.apply(dataset, Stream(seed, "server data").generator())
        if self.long_tail:
            with under("data.long_tail"):
                dataset = long_tail(dataset, self.long_tail, Stream(seed, "long tail").generator())
        stream, partition = Stream(seed, "partition"), self.partition or Iid()
        if self.partition is None and dataset.train.owner is not None:
            if dataset.clients != devices:
                raise InputError(f"has {dataset.clients:,} clients, but the fleet has {devices:,} devices", "data")
            return Disjoint(dataset, dataset.train.owner, devices, stream)
        with blame("data.partition"):
            if partition.needs_labels and dataset.regression:
                raise InputError("needs labels, which regression lacks")
            return partition.split(dataset.pooled(), devices, stream)

    def prepared(self, dataset: Dataset) -> Dataset:
        return scaled(shaped(dataset, self.shape) if self.shape else dataset, self.scale or "none")


def _digits() -> Dataset:
    """The file behind scikit-learn's `load_digits`. Importing scikit-learn would add a second to every small run."""
    table = np.loadtxt(
        str(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")), delimiter=","
    )
    return from_arrays((table[:, :-1].reshape(-1, 8, 8) / 16, table[:, -1]))

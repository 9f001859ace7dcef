"""One paper, one file. An algorithm states only how it differs from `base.Algorithm`."""

from netfl.algorithms.fedasync import FedAsync
from netfl.algorithms.fedavg import FedAvg, FedSgd
from netfl.algorithms.fedbuff import FedBuff
from netfl.algorithms.fedprox import FedProx

ALGORITHMS = (FedAvg, FedSgd, FedProx, FedAsync, FedBuff)

"""Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, MLSys 2020."""

from typing import Literal

from netfl.algorithms.base import Averaging, Mu


class FedProx(Averaging):
    """FedAvg with a proximal term (Li et al., 2020). Partial work is `protocol.stragglers = "partial"`."""

    protocols = ("sync", "hierarchical")

    kind: Literal["fedprox"] = "fedprox"
    mu: Mu = 0.01
    """Clients add mu / 2 |y - x|^2 to their loss. The paper tunes it from 0.001 to 1."""

"""netfl: a discrete-event network co-simulator for federated learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from netfl.errors import InputError

if TYPE_CHECKING:
    from netfl.results.files import Results, load_results
    from netfl.study import simulate

__all__ = ["InputError", "Results", "load_results", "simulate"]


def __getattr__(name: str) -> Any:
    # torch and pandas take seconds to import, which `netfl --help` must not pay.
    if name not in __all__:
        raise AttributeError(f"module 'netfl' has no attribute {name!r}")
    return getattr(import_module("netfl.study" if name == "simulate" else "netfl.results.files"), name)

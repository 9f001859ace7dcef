"""Codes by name. Each is built and measured once: it depends on nothing but its arguments."""

from functools import cache, lru_cache

from netfl.channel.codes import SHORT, Code, MaximumLikelihood, Repetition, copies_for
from netfl.channel.ldpc import best_ldpc
from netfl.channel.polar import Genie, Polar, best_channels
from netfl.errors import InputError

SPARSEST_LDPC = 16  # uses for each bit of a long block; below that rate the graph is dense, and peeling crawls


def bit_counts(name: str, length: int) -> range:
    """The numbers of bits for which there is such a code."""
    if name == "ldpc":
        return range(1 if length <= SHORT else -(-length // SPARSEST_LDPC), length - 1)
    return range(1, 1 if name == "polar" and length & (length - 1) else length + 1)


def check_block(name: str, length: int, bits: int | None) -> None:
    if not (counts := bit_counts(name, length)):
        raise InputError(
            f"must be {'a power of two' if name == 'polar' else 'at least 3'} for {name}, not {length}", "length"
        )
    if bits and bits not in counts:
        raise InputError(f"{bits} bits do not fit a block of {length}, which takes {counts[0]} to {counts[-1]}", "bits")


@lru_cache(4096)
def make_code(
    name: str, length: int, bits: int, erasure: float, decoder: str | None = None, equal: bool = False
) -> Code:
    """Designed for an erasure rate. Rates that lead to the same design share one code."""
    if name == "polar":
        return _polar(length, best_channels(length, bits, erasure), decoder)
    if name == "ldpc":
        return _ldpc(length, bits, decoder)
    return _repetition(copies_for(length, bits, None if equal else erasure))


@cache
def _polar(length: int, channels: tuple[int, ...], decoder: str | None) -> Code:
    code = (Genie if decoder == "genie" else Polar)(length, channels)
    return MaximumLikelihood(code) if decoder == "ml" else code


@cache
def _ldpc(length: int, bits: int, decoder: str | None) -> Code:
    return MaximumLikelihood(_ldpc(length, bits, None)) if decoder == "ml" else best_ldpc(length, bits)


_repetition = cache(Repetition)

"""Codes by name. Each is built and measured once: it depends on nothing but its arguments."""

from functools import cache, lru_cache

from netfl.channel.codes import Code, MaximumLikelihood, Repetition, copies_for
from netfl.channel.ldpc import best_ldpc
from netfl.channel.polar import Genie, Polar, best_channels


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

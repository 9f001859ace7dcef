"""`code = "auto"`: for each message, the sender picks the scheme and clipping range with the least squared error.

It uses only what it can know: its own update, and each real decoder's loss rates on this link.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from netfl.channel.catalogue import make_code
from netfl.channel.codes import Floats
from netfl.channel.quantizer import Values, peaks, tensors
from netfl.channel.scheme import Mix, Scheme

CHOICE_BITS = 16  # in the header
MOST_BITS = 24  # all that a 32-bit float holds
CLIPS = np.array([1, 1.5, 2, 3, 4, 6, 8, 12, 16, np.inf])  # in each tensor's root mean square
SAMPLE = 512
# Maximum likelihood never loses a bit that another decoder finds, so it stands in for those.
FAMILIES = (("polar", "ml"), ("ldpc", "ml"), ("repetition", None))


class Options(NamedTuple):
    """The codes for one number of bits."""

    schemes: list[Scheme]
    clean: Floats
    lost_together: Floats


@lru_cache(256)
def _options(length: int, expected: Mix) -> list[Options]:
    erasure = sum(share * rate for share, rate in expected)

    def schemes(bits: int) -> Iterator[Scheme]:
        usable = {"polar": length & (length - 1) == 0, "ldpc": 1 < bits < length - 1, "repetition": True}
        for name, decoder in FAMILIES:
            if usable[name]:
                yield Scheme(make_code(name, length, bits, erasure, decoder), "midpoint", expected)

    # Rounding costs about 4^-bits, and a lost block about 1. Far from where the two meet there is nothing to find.
    counts = range(1, min(MOST_BITS, length) + 1)
    too_many = bisect_left(counts, True, key=lambda bits: 1 - next(schemes(bits)).clean() > min(0.8, 4.0 ** (6 - bits)))
    found = [list(schemes(bits)) for bits in counts[: too_many + 1][-6:]]
    return [
        Options(row, np.array([s.clean() for s in row]), np.array([s.lost_together() for s in row])) for row in found
    ]


def choose(
    x: Values, sizes: Sequence[int], length: int, expected: Mix, rng: np.random.Generator
) -> tuple[Scheme, float, Values]:
    """The scheme, the clip in root mean squares, and each tensor's range."""
    parts = tensors(x, sizes)
    rms = np.array([np.sqrt(np.square(part, dtype=float).mean()) for part in parts])
    ranges = np.minimum(np.outer(np.minimum(CLIPS, 1e30), rms), peaks(x, sizes))  # [clip, tensor]
    # The few largest values make the clipping error, so that is summed over all; the rest is judged on a sample.
    beyond = [np.abs(part[np.abs(part) > least]) for part, least in zip(parts, ranges[0], strict=True)]
    clipping = np.array(
        [sum(np.square(b[b > r] - r).sum() for b, r in zip(beyond, row, strict=True)) for row in ranges]
    ) / len(x)
    drawn = rng.integers(len(x), size=SAMPLE) if len(x) > SAMPLE else np.arange(len(x))
    reach = ranges[:, np.searchsorted(np.cumsum(sizes), drawn, "right")]  # [clip, sample]
    place = (np.divide(x[drawn], reach, out=np.zeros_like(reach), where=reach > 0).clip(-1, 1) + 1) / 2
    dither, best = rng.random(len(drawn)), []
    for options in _options(length, expected):
        errors = clipping + _errors(options, place, reach, dither)
        fill, code, clip = np.unravel_index(errors.argmin(), errors.shape)
        best.append((errors.min(), Scheme(options.schemes[code].code, ("midpoint", "drop")[fill], expected), clip))
    _, scheme, clip = min(best, key=lambda choice: choice[0])
    return scheme, float(CLIPS[clip]), ranges[clip].astype(np.float32)


def _errors(options: Options, place: Floats, reach: Floats, dither: Floats) -> Floats:
    """`[fill, code, clip]`: the mean squared error, of values at these places in their ranges, over all erasures."""
    bits = options.schemes[0].code.bits
    top, worth = 2**bits - 1, 2 ** np.arange(bits)[::-1]
    levels, step = np.minimum(place * top + dither, top).astype(np.int64), 2 * reach / top
    rounding = np.square((levels - place * top) * step).mean(1)
    # A lost bit becomes one half, and so errs by half its worth, upwards or downwards.
    halves = ((levels[..., None] & worth) - worth / 2) * step[..., None]
    midpoint = np.einsum("sij,cij->sc", options.lost_together, halves.swapaxes(1, 2) @ halves) / place.shape[1]
    odds = (1 - options.clean) / np.maximum(options.clean, 1e-30)
    drop = np.outer(odds, np.square(levels * step - reach).mean(1))
    return rounding + np.stack([midpoint, drop])

"""The one error that bad input raises, and the one that failed runs raise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from textwrap import shorten


class InputError(ValueError):
    """Something is wrong with what the user gave. Reads as one line: `file: dotted.key: problem`."""

    def __init__(self, problem: str, key: str = "") -> None:
        super().__init__(problem, key)
        self.problem, self.key = problem, key

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem


class RunsFailed(RuntimeError):
    """Some runs of a study failed. The others have finished, and `load_results(error.folder)` has them."""

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message, folder)
        self.message, self.folder = message, folder

    def __str__(self) -> str:
        return self.message


@contextmanager
def blame(place: object) -> Iterator[None]:
    """Put a file, variant or key in front of the input errors raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}" if place else str(error)) from None


@contextmanager
def under(table: str) -> Iterator[None]:
    """The keys of the input errors raised inside belong to this table."""
    try:
        yield
    except InputError as error:
        raise InputError(error.problem, f"{table}.{error.key}".rstrip(".")) from None


def hint(word: object, known: Iterable[str]) -> str:
    """The nearest known word, or all of them when none is near."""
    names = {name.lower(): name for name in known}
    near = get_close_matches(str(word).lower(), names, n=1, cutoff=0.7)
    listed = ", ".join(names.values())
    return f"did you mean {names[near[0]]}?" if near else f"choose from {shorten(listed, 220, placeholder=' ...')}"


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:150] or type(error).__name__

"""The files that a scenario names. Each is read once for a whole study."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from netfl.errors import InputError, blame

T = TypeVar("T")
MOST_BYTES = 256 * 2**20


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Hashable, Any] = {}

    def path(self, name: str | Path) -> Path:
        if "\0" in str(name) or any(len(part.encode()) > 255 for part in Path(name).parts):
            raise InputError("is not a valid path")
        return self._folder / os.path.expanduser(name)  # noqa: PTH111  # unlike Path's, it leaves an unknown ~name alone

    def read(self, reader: Callable[..., T], name: str | Path, *options: Hashable) -> T:
        """`reader(path, *options)`, with the file's name on its errors."""
        if (key := (reader, name, options)) not in self._read:
            with blame(name):
                self._read[key] = reader(self.path(name), *options)
        return self._read[key]


@contextmanager
def _reading(path: Path, most: int) -> Iterator[None]:
    try:
        if path.stat().st_size > most:
            raise InputError(f"is larger than the limit of {most // 2**20} MiB")
        yield
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text; save it as UTF-8") from None


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    with _reading(path, most):
        return path.read_bytes()


def read_text(path: Path, most: int = MOST_BYTES) -> str:
    with _reading(path, most):
        return path.read_text("utf-8-sig")

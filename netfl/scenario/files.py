"""The files that a scenario names. Each is read once for a whole study."""

from collections.abc import Callable, Hashable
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
        return self._folder / Path(name).expanduser()

    def read(self, reader: Callable[..., T], name: str | Path, *options: Hashable) -> T:
        """`reader(path, *options)`, with the file's name on its errors."""
        if (key := (reader, name, options)) not in self._read:
            with blame(name):
                self._read[key] = reader(self.path(name), *options)
        return self._read[key]


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    try:
        if path.stat().st_size > most:
            raise InputError(f"is larger than the limit of {most // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None


def read_text(path: Path, most: int = MOST_BYTES) -> str:
    try:
        return read_bytes(path, most).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text; save it as UTF-8") from None

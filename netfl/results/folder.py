"""The folder that a command writes to: choosing it, keeping other commands out, and naming what is in it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from hashlib import sha256
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from netfl.errors import InputError

LOCK = ".lock"
LONGEST_NAME = 100


@contextmanager
def claimed(out: str | os.PathLike[str] | None, name: str, resume: bool = False) -> Iterator[Path]:
    """`out`, by default a new `results/<name>/<timestamp>`. It is empty, unless `resume` finds a study there."""
    with _writable():
        folder = Path(out) if out is not None else _default(Path("results", name), resume)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / LOCK).exists():
            _check_unused(folder, resume)  # a refused folder does not even gain a lock file
    with _locked(folder):
        _check_unused(folder, resume)
        yield folder


def claimed_for_report(sources: Sequence[Path], out: Path | None) -> AbstractContextManager[Path]:
    """A report may replace its own study's, or one that stands alone."""
    for source in sources:
        if not (source / "summary.csv").is_file():
            raise InputError(f"{source} is not a folder of netfl results: it has no summary.csv")
    if len(sources) == 1 and (out is None or out.resolve() == sources[0].resolve()):
        return _locked(sources[0])
    if out and (out / "comparison.csv").exists() and not is_study(out):
        return _locked(out)
    if out and is_study(out):
        raise InputError(f"{out} holds a study, whose own report would be lost; give --out a new folder")
    return claimed(out, "report")


@contextmanager
def _locked(folder: Path) -> Iterator[Path]:
    """The lock is the operating system's, so it ends with the process however that ends."""
    lock = FileLock(folder / LOCK, blocking=False)
    with _writable():
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another command is writing to {folder}") from None
    try:
        yield folder
    finally:
        lock.release()


@contextmanager
def _writable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {error.filename}: {error.strerror}") from None


def is_study(folder: Path) -> bool:
    return (folder / "runs").is_dir() and any((folder / name).exists() for name in (LOCK, "summary.csv"))


def _default(parent: Path, resume: bool) -> Path:
    if resume and (earlier := list(filter(is_study, parent.glob("[0-9]*")))):
        return max(earlier, key=lambda folder: [int(number) for number in re.findall(r"\d+", folder.name)])
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    parent.mkdir(parents=True, exist_ok=True)
    folder, attempts = parent / stamp, count(2)
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = parent / f"{stamp}_{next(attempts)}"


def _check_unused(folder: Path, resume: bool) -> None:
    if is_study(folder):
        if not resume:
            raise InputError(f"{folder} is not empty; give --out a new folder, or go on with its study with --resume")
    elif any(path.name != LOCK for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty{', and holds no study to resume' * resume}; give --out a new folder")


def folder_name(label: str, taken: set[str]) -> str:
    """A plain name, which joins `taken`. One that is altered, or equals another but for case, gains a hash."""
    spelt = label.replace(", ", ",").replace(" ", "_")
    name = re.sub(r"[^\w.,=+-]|\.$", "_", spelt).encode()[:LONGEST_NAME].decode(errors="ignore")
    if name != spelt or name.casefold() in taken:
        name += "-" + sha256(label.encode()).hexdigest()[:8]
    taken.add(name.casefold())
    return name

"""Showing how far a study has come, and what it has to say on the way."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

REFRESH_S = 0.25


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, float, int], None]]:
    """A bar on a terminal; in a log, a line as each run starts."""
    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # No thread refreshes it: a forked worker could inherit that thread's lock, held.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading", total=None)
        seen: set[str] = set()
        shown = 0.0

        def show(run: str, number: int, done: float, runs: int) -> None:
            nonlocal shown
            if run not in seen and not console.is_terminal:
                print(f"[{number}/{runs}] {run}", file=sys.stderr)
            seen.add(run)
            if time.monotonic() - shown > REFRESH_S:
                shown = time.monotonic()
                bar.update(task, description=run, completed=done, total=runs, refresh=True)

        log, handler = logging.getLogger("netfl"), logging.StreamHandler(sys.stderr)
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            yield show
        finally:
            log.removeHandler(handler)
            log.setLevel(level)

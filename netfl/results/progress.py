"""Showing how far a study has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


@contextmanager
def showing_progress(runs: int) -> Iterator[Callable[[str, float], None]]:
    """A bar on a terminal; in a log, a line as each run starts."""
    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("loading", total=runs)

        def show(run: str, done: float) -> None:
            if not console.is_terminal and run != bar.tasks[0].description:
                print(f"[{int(done) + 1}/{runs}] {run}", file=sys.stderr)
            bar.update(task, description=run, completed=done)

        yield show

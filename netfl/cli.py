"""The `netfl` command. Slow imports wait inside the commands, so that `--help` is instant."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from netfl.errors import InputError, blame

if TYPE_CHECKING:
    from netfl.scenario.reading import Study

app = typer.Typer(
    help="Simulate federated learning on modelled devices and links, and really train the models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A scenario in TOML.", show_default=False)]
Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key in every run. May be repeated.")
]
OutFolder = Annotated[
    Path | None, typer.Option(metavar="DIR", help="A new or empty folder. Default: results/<name>/<timestamp>.")
]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        typer.echo("error: " + " ".join(str(error).splitlines()), err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _read(scenario: Path, assignments: list[str] | None) -> "Study":
    gc.disable()
    from netfl.scenario.overrides import read_assignment
    from netfl.scenario.reading import read_study

    gc.freeze()  # the collector would search torch's objects during the imports, the run and the exit: 0.7 s in all
    gc.set_threshold(20_000)  # open tasks are many, long-lived and free of cycles
    gc.enable()
    with blame(scenario):
        overrides = dict(map(read_assignment, assignments or ()))
    return read_study(scenario, overrides)


@app.command()
def simulate(
    scenario: ScenarioFile,
    assignments: Assignments = None,
    out: OutFolder = None,
    timing_only: Annotated[bool, typer.Option("--timing-only", help="Run the clock without training.")] = False,
) -> None:
    """Run a scenario and write its results."""
    with _plain_errors():
        study = _read(scenario, assignments)
        from rich.console import Console

        from netfl.inputs import Inputs
        from netfl.results.progress import showing_progress
        from netfl.results.table import comparison
        from netfl.study import run_study

        with showing_progress(len(study.variants) * len(study.seeds)) as progress:
            folder, summaries = run_study(study, Inputs(study.files), out, timing_only, progress)
        console = Console()
        if not console.is_terminal:
            console.width = 200
        console.print(comparison(summaries))
        typer.echo(f"Results are in {folder}")


@app.command()
def check(scenario: ScenarioFile, assignments: Assignments = None) -> None:
    """Check a scenario and its data, and list its runs."""
    with _plain_errors():
        study = _read(scenario, assignments)
        from netfl.inputs import Inputs
        from netfl.study import check_study

        check_study(study, Inputs(study.files))
    for variant in study.variants:
        s = variant.scenario
        typer.echo(f"{variant.label}: {s.algorithm.kind} under {s.protocol.kind} on {s.size:,} devices")
    typer.echo(f"{scenario} is valid. Runs: {len(study.variants) * len(study.seeds)} (seeds: {len(study.seeds)}).")


@app.command()
def channel(
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="code, bits, length, decoder, fill or protection. May be repeated."
        ),
    ] = None,
    out: OutFolder = None,
) -> None:
    """Print and plot a code's bit losses and error against the erasure rate."""
    from netfl.results import channel_chart
    from netfl.results.files import claim_folder
    from netfl.scenario.overrides import read_assignment

    with _plain_errors():
        settings = channel_chart.read_settings(dict(map(read_assignment, assignments or ())))
        folder = claim_folder(out, "channel")
        table, title = channel_chart.measure(settings), channel_chart.title(settings)
        table.to_csv(folder / "channel.csv", index=False)
        channel_chart.plot(table, title, folder)
        (folder / "runs").rmdir()
    typer.echo(f"{title}\n{table.to_string(index=False, float_format='{:.3g}'.format)}\nResults are in {folder}")


@app.command("list")
def list_kinds(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the manual's page of all keys.")] = False,
) -> None:
    """List the algorithms, protocols, models, data sets and partitions."""
    from netfl.scenario import reference

    typer.echo(reference.page() if markdown else reference.catalogue())

"""What the commands share: the application, and output."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from logs.jobs import JobStatus

app = typer.Typer(
    help="Tunes an ONNX model's kernels for an AMD GPU, and exports them as a runnable bundle.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
log_app = typer.Typer(help="Merge or prune logs.", no_args_is_help=True, rich_markup_mode=None)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"gfxtune {version('gfxtune')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declares the options that come before a command's name."""


def console(stderr: bool = False) -> Console:
    """Without markup, since names from models and GPUs pass through it."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, default=asdict))


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: range) -> Table:
    """The columns at `numbers` are set flush right."""
    result = Table(box=None, pad_edge=False)
    for position, header in enumerate(headers):
        result.add_column(
            header, justify="right" if position in numbers else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*map(str, row))
    return result


def print_job(job: "JobStatus", as_json: bool) -> None:
    if as_json:
        print_json(job)
    else:
        print(f"job {job.id} is {job.state}")

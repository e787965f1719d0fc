"""What the commands share: options, their parsing, and output."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from tuner.errors import InputError

app = typer.Typer(
    help="Tunes an ONNX model's kernels for an AMD GPU, and exports them as a runnable bundle.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
log_app = typer.Typer(help="Merge or prune logs.", no_args_is_help=True, rich_markup_mode=None)

LogOption = Annotated[str, typer.Option("--log", metavar="PATH-or-URL", help="The log of trials.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
DeviceOption = Annotated[
    str | None, typer.Option(metavar="[hip:|cuda:]N", help="Default: the first discrete AMD GPU.")
]

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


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


def parse_seconds(text: str | None) -> float | None:
    if text is None:
        return None
    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"
    parts = re.findall(part, text.lower())
    if (
        not parts
        or re.sub(part, "", text.lower()).strip()
        or any(u not in _SECONDS for _, u in parts)
    ):
        raise InputError(f"the time {text!r} is not of the form 90s, 5m or 1h30m")
    if len(parts) > 1 and not all(unit for _, unit in parts):
        raise InputError(f"the time {text!r} is ambiguous: give each number its unit, as in 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_shapes(texts: Sequence[str]) -> dict[str, list[list[int]]]:
    shapes: dict[str, list[list[int]]] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        extents = re.split(r"\s*[xX\u00d7,]\s*", sizes.strip(" []()"))
        if not name or not all(re.fullmatch(r"[0-9]{1,12}", extent) for extent in extents):
            raise InputError(f"the shape {text!r} is not of the form input=1x3x224x224")
        shapes.setdefault(name, []).append([int(extent) for extent in extents])
    return shapes

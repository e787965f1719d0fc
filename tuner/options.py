"""The tuning options, declared once.

`tuner.tune`, the commands `tune`, `submit` and `resume`, the daemon's client, its form and its
dashboard all take their options from `TuningOptions`. To add one, declare it there. If a run must
remember it, also give `tuner.choices.Choices` a field of the same name.

`gfxtune --help` imports this, so it imports next to nothing.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, TypedDict, TypeVar, cast, get_args

from tuner import parsing

StrPath = str | PathLike[str]
MAX_NUMBER = 2**31 - 1
"""That an integer column of the log holds."""


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Kind:
    """How a value is written on the command line and in the daemon's form."""

    written_as: Any
    """`str`, `int`, `list[str]` if it may be repeated, or `Path` for a file."""
    parse: Callable[[Any], Any] = _unchanged
    write: Callable[[Any], Any] = _unchanged
    """The inverse of `parse`."""
    normalise: Callable[[Any], Any] = _unchanged
    """From any form that Python may give to the one that `parse` gives."""


TEXT = Kind(str, normalise=str)
NUMBER = Kind(int)
FILE = Kind(Path)
PRECISION = Kind(str, parsing.parse_precision, normalise=parsing.parse_precision)
SECONDS = Kind(str, parsing.parse_seconds, parsing.write_seconds)
NAMES = Kind(list[str], normalise=parsing.listed_names)
SHAPES = Kind(list[str], parsing.parse_shapes, parsing.write_shapes, parsing.listed_shapes)


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    metavar: str | None = None
    default: Any = None
    flag: str | None = None
    """Its name on the command line and in the form, if that is not its name in Python."""
    file_field: str | None = None
    """For a name that may also be a path: the field of the form that then takes the file."""
    schema: Mapping[str, Any] = field(default_factory=dict)
    """What the form's field has besides, as keywords of pydantic's `Field`."""


class TuningOptions(TypedDict, total=False):
    """What a user asks for, in the order of `--help`."""

    target: Annotated[
        StrPath | None,
        Option(
            TEXT,
            "Estimate for this GPU, or saved rocminfo output.",
            "NAME-or-FILE",
            file_field="rocminfo",
        ),
    ]
    device: Annotated[
        str | int | None,
        Option(
            TEXT,
            "Measure on this GPU, or on all identical ones.",
            "[hip:|cuda:]N|all",
            schema={"description": "Default: all twins of the first discrete GPU."},
        ),
    ]
    shapes: Annotated[
        Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None,
        Option(
            SHAPES,
            "Binds symbolic dimensions; repeat it for several batch sizes.",
            "input=1x3x224x224",
            flag="shape",
            schema={"examples": [["input=1x3x224x224"]]},
        ),
    ]
    inputs: Annotated[
        StrPath | Mapping[str, Any] | None,
        Option(
            FILE,
            "Real inputs: for shapes, checks and precision.",
            "sample.npz",
            schema={"description": "Real inputs, as an .npz file."},
        ),
    ]
    outputs: Annotated[
        Sequence[str] | None,
        Option(
            NAMES,
            "Cuts the model at this tensor; repeat it for several.",
            "NAME",
            flag="output",
        ),
    ]
    dtype: Annotated[str | None, Option(PRECISION, "Lowers the precision.", "fp16|bf16")]
    max_threads: Annotated[
        int | None, Option(NUMBER, "Caps the workgroup.", "N", schema={"le": MAX_NUMBER})
    ]
    trials: Annotated[int | None, Option(NUMBER, "A budget of trials, over all tasks.", "N")]
    time_s: Annotated[
        float | None,
        Option(SECONDS, "A budget of time.", "5m", flag="time", schema={"examples": ["90s", "5m"]}),
    ]
    strategy: Annotated[str | None, Option(TEXT, "Use it where it applies.", "NAME")]
    seed: Annotated[int, Option(NUMBER, "Seeds the search.", default=0, schema={"le": MAX_NUMBER})]
    schedules: Annotated[
        StrPath | None,
        Option(FILE, "Start from a schedules.json; with no budget, only rebuild it.", "FILE"),
    ]


OPTIONS: dict[str, Option] = {
    name: get_args(annotated)[1] for name, annotated in TuningOptions.__annotations__.items()
}
FLAGS = {name: option.flag or name for name, option in OPTIONS.items()}
BUDGET_OPTIONS = "trials", "time_s"
"""Those that resuming takes too."""


def normalised(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, each in its one form."""
    if unknown := [name for name in given if name not in OPTIONS]:
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    return {
        name: OPTIONS[name].kind.normalise(value)
        for name, value in given.items()
        if value is not None
    }


def parsed(written: Mapping[str, Any]) -> TuningOptions:
    """The options among a command's arguments or a form's fields."""
    values = {
        name: OPTIONS[name].kind.parse(written[flag])
        for name, flag in FLAGS.items()
        if written.get(flag) is not None
    }
    return cast(TuningOptions, values)


def as_written(options: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `parsed`."""
    return {
        FLAGS[name]: OPTIONS[name].kind.write(value) for name, value in normalised(options).items()
    }


Function = TypeVar("Function", bound=Callable[..., Any])


def listing_options(function: Function) -> Function:
    """Spells its `**options: Unpack[TuningOptions]` out for `help` and `inspect.signature`, as
    editors and type checkers do by themselves."""
    signature = inspect.signature(function)
    own = signature.parameters.values()
    declared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=OPTIONS[name].default,
            annotation=get_args(annotated)[0],
        )
        for name, annotated in TuningOptions.__annotations__.items()
    ]
    positional = [each for each in own if each.kind is each.POSITIONAL_OR_KEYWORD]
    keywords = [each for each in own if each.kind is each.KEYWORD_ONLY]
    spelled_out = signature.replace(parameters=[*positional, *declared, *keywords])
    function.__signature__ = spelled_out  # type: ignore[attr-defined]
    return function

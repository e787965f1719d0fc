"""The options that several commands have."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tuner.options import FLAGS, OPTIONS, parsed

Command = Callable[..., None]

Json = Annotated[bool, Option("--json", help="Report as JSON.")]
Log = Annotated[str, Option("--log", metavar="PATH-or-URL", help="The log of trials.")]
Run = Annotated[int | None, Option(metavar="N", min=1, help="Its number; default: the latest.")]
Device = Annotated[
    str | None, Option(metavar="[hip:|cuda:]N", help="Default: the first that the kernels are for.")
]

Server = Annotated[str, Option(metavar="URL", envvar="GFXTUNE_SERVER", help="The daemon.")]
MaybeServer = Annotated[str | None, Option(metavar="URL", help="A daemon, in place of --log.")]
Job = Annotated[int | None, Option(metavar="N", min=1, help="With --server: this job.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Ray cluster.")]

Model = Annotated[str, Argument(help="An ONNX file, or a built-in model such as resnet50.")]
Export = Annotated[Path | None, Option(metavar="DIR", help="Then export the bundle.")]


def _parameter(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    for_typer = Option(metavar=option.metavar, help=option.help)
    return inspect.Parameter(
        FLAGS[name],
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=option.default,
        annotation=Annotated[option.kind.written_as | None, for_typer],
    )


def taking(names: Iterable[str]) -> Callable[[Command], Command]:
    """Shows typer these tuning options in place of a command's parameter `options`, and gives
    the command their values there."""
    declared = [_parameter(name) for name in names]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**arguments: Any) -> None:
            written = {parameter.name: arguments.pop(parameter.name) for parameter in declared}
            command(options=parsed(written), **arguments)

        parameters = []
        for own in inspect.signature(command).parameters.values():
            parameters += declared if own.name == "options" else [own]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_options

    return decorate

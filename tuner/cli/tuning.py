"""The commands that work on a log."""

import sys
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import tuner
from tuner.cli.common import (
    DeviceOption,
    JsonOption,
    LogOption,
    console,
    parse_seconds,
    parse_shapes,
    print_json,
)

if TYPE_CHECKING:
    from tuner.job.report import Report

TrialsOption = Annotated[
    int | None, Option(metavar="N", help="A budget of trials, over all tasks.")
]
RunOption = Annotated[int | None, Option(metavar="N", help="Its number; default: the latest.")]
TimeOption = Annotated[str | None, Option(metavar="5m", help="A budget of time.")]


def _print_report(report: "Report", as_json: bool) -> None:
    from tuner.cli.views import full_view

    if as_json:
        print_json(report)
    else:
        console().print(full_view(report))


def tune(
    model: Annotated[str, Argument(help="An ONNX file, or a built-in model such as resnet50.")],
    target: Annotated[
        str | None,
        Option(metavar="NAME-or-FILE", help="Estimate for this GPU, or saved rocminfo output."),
    ] = None,
    device: DeviceOption = None,
    shape: Annotated[
        list[str] | None,
        Option(
            metavar="input=1x3x224x224",
            help="Binds symbolic dimensions; repeat it for several batch sizes.",
        ),
    ] = None,
    dtype: Annotated[str | None, Option(metavar="fp16|bf16", help="Lowers the precision.")] = None,
    max_threads: Annotated[int | None, Option(metavar="N", help="Caps the workgroup.")] = None,
    trials: TrialsOption = None,
    time: TimeOption = None,
    strategy: Annotated[str | None, Option(metavar="NAME", help="Use it where it applies.")] = None,
    seed: Annotated[int, Option(help="Seeds the search.")] = 0,
    schedules: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Start from a schedules.json; with no budget, only rebuild it."
        ),
    ] = None,
    export: Annotated[Path | None, Option(metavar="DIR", help="Then export the bundle.")] = None,
    log: LogOption = tuner.DEFAULT_LOG,
    json: JsonOption = False,
) -> None:
    """Search for a model's fastest kernels, reusing what the log knows."""
    from tuner.cli.views import watching

    if export:
        from tuner.bundle.folder import refuse_foreign_folder

        refuse_foreign_folder(export)
    with watching() as listener:
        report = tuner.tune(
            model,
            target=target,
            device=device,
            shapes=parse_shapes(shape or []),
            dtype=dtype,
            max_threads=max_threads,
            trials=trials,
            time_s=parse_seconds(time),
            strategy=strategy,
            seed=seed,
            schedules=schedules,
            log=log,
            listener=listener,
        )
        if export:
            report = tuner.export(export, run=report.run, log=log, listener=listener)
    _print_report(report, json)


def resume(
    trials: TrialsOption = None,
    time: TimeOption = None,
    log: LogOption = tuner.DEFAULT_LOG,
    json: JsonOption = False,
) -> None:
    """Continue the latest run to its budget; --trials or --time adds to it."""
    from tuner.cli.views import watching

    with watching() as listener:
        report = tuner.resume(trials=trials, time_s=parse_seconds(time), log=log, listener=listener)
    _print_report(report, json)


def show(
    run: RunOption = None, log: LogOption = tuner.DEFAULT_LOG, json: JsonOption = False
) -> None:
    """The task table of a run."""
    _print_report(tuner.show(log=log, run=run), json)


def replay(
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it: PNG, SVG or PDF.")] = None,
    tsv: Annotated[Path | None, Option(metavar="FILE", help="Write it as a table.")] = None,
    measure: Annotated[
        bool, Option("--measure", help="Time the whole model at points along it.")
    ] = False,
    device: DeviceOption = None,
    overlay: Annotated[
        list[str] | None,
        Option(metavar="N-or-LOG", help="Also draw this run, or another log's latest."),
    ] = None,
    by: Annotated[Literal["trials", "time"], Option(help="The horizontal axis.")] = "trials",
    run: RunOption = None,
    log: LogOption = tuner.DEFAULT_LOG,
    json: JsonOption = False,
) -> None:
    """The tuning curve of a run."""
    from tuner.cli.curves import Curve, terminal_curves, write_plot, write_tsv

    others = [Curve.of(log, int(x)) if x.isdecimal() else Curve.of(x, None) for x in overlay or []]
    curves = [Curve.of(log, run, measure, device), *others]
    if tsv:
        write_tsv(curves, tsv)
    if plot:
        write_plot(curves, by, plot)
    if json:
        print_json(curves[0].points)
    elif any(curve.points for curve in curves):
        print(terminal_curves(curves, by))
    for curve in curves:
        if not curve.points:
            print(
                f"{curve.name} has no curve until every task has a result: `gfxtune resume`",
                file=sys.stderr,
            )


def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="New, empty, or an earlier bundle.")],
    log: LogOption = tuner.DEFAULT_LOG,
    json: JsonOption = False,
) -> None:
    """Write the latest run's winners as a bundle."""
    from tuner.cli.views import headline, watching

    with watching() as listener:
        report = tuner.export(folder, log=log, listener=listener)
    if json:
        print_json(report)
    else:
        print(f"exported {folder} for {headline(report)}")


def merge(
    sources: Annotated[list[str], Argument(metavar="LOG...", help="The logs to take from.")],
    log: LogOption = tuner.DEFAULT_LOG,
    json: JsonOption = False,
) -> None:
    """Add other logs to --log, without duplicates."""
    results = tuner.merge(*sources, log=log)
    if json:
        print_json(results)
        return
    runs, trials, duplicates = map(sum, zip(*map(astuple, results), strict=True))
    print(f"added {runs} runs and {trials} trials; {duplicates} trials were there already")


def prune(log: LogOption = tuner.DEFAULT_LOG, json: JsonOption = False) -> None:
    """Shrink the log. Winners, counts and curves stay as they are."""
    pruned = tuner.prune(log=log)
    if json:
        print_json(pruned)
    else:
        print(
            f"dropped {pruned.trials} trials that never led, and {pruned.binaries} beaten binaries"
        )


LOG_COMMANDS = (merge, prune)
COMMANDS = (tune, resume, show, replay, export)

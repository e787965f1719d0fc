"""The commands that work on a log."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import tuner
from tuner.cli import options as opt
from tuner.cli.common import print_job, print_json
from tuner.cli.sources import LocalLog, chosen_run
from tuner.errors import InputError
from tuner.options import BUDGET_OPTIONS, OPTIONS, TuningOptions


@opt.taking(OPTIONS)
def tune(
    model: opt.Model,
    options: TuningOptions,
    export: opt.Export = None,
    ray: opt.Ray = None,
    log: opt.Log = tuner.DEFAULT_LOG,
    json: opt.Json = False,
) -> None:
    """Search for a model's fastest kernels, reusing what the log knows."""
    from tuner.cli.views import print_report, watching

    with watching() as listener:
        report = tuner.tune(model, ray=ray, log=log, listener=listener, export=export, **options)
        listener.finish(report)
    print_report(report, json)


@opt.taking(BUDGET_OPTIONS)
def resume(
    options: TuningOptions,
    run: opt.Run = None,
    ray: opt.Ray = None,
    log: opt.Log = tuner.DEFAULT_LOG,
    server: opt.MaybeServer = None,
    job: opt.Job = None,
    json: opt.Json = False,
) -> None:
    """Continue a run to its budget, or queue a daemon's job again; --trials or --time adds."""
    from tuner.cli.views import print_report, watching

    trials = options.get("trials")
    time_s = options.get("time_s")
    if server is not None or job is not None:
        if server is None or job is None or run is not None:
            raise InputError("give --server and --job together, and no --run")
        print_job(tuner.connect(server).resume(job, trials=trials, time_s=time_s), json)
        return
    with watching() as listener:
        report = tuner.resume(
            trials=trials, time_s=time_s, run=run, ray=ray, log=log, listener=listener
        )
        listener.finish(report)
    print_report(report, json)


def show(
    in_full: Annotated[
        bool, Option("--all", help="Every task, and every node of the model in it.")
    ] = False,
    run: opt.Run = None,
    log: opt.Log = tuner.DEFAULT_LOG,
    server: opt.MaybeServer = None,
    job: opt.Job = None,
    json: opt.Json = False,
) -> None:
    """The task table of a run."""
    from tuner.cli.views import print_report

    source, run = chosen_run(log, server, run, job)
    print_report(source.show(run=run), json, in_full)


def replay(
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw it: PNG, SVG or PDF.")] = None,
    tsv: Annotated[Path | None, Option(metavar="FILE", help="Write it as a table.")] = None,
    measure: Annotated[
        bool, Option("--measure", help="Time the whole model at points along it.")
    ] = False,
    device: opt.Device = None,
    overlay: Annotated[
        list[str] | None,
        Option(metavar="N-or-LOG", help="Also draw this run, or another log's latest."),
    ] = None,
    by: Annotated[Literal["trials", "time"], Option(help="The horizontal axis.")] = "trials",
    run: opt.Run = None,
    log: opt.Log = tuner.DEFAULT_LOG,
    server: opt.MaybeServer = None,
    job: opt.Job = None,
    json: opt.Json = False,
) -> None:
    """The tuning curve of a run."""
    from tuner.cli.curves import Curve, terminal_curves, write_plot, write_tsv

    if measure and server is not None:
        raise InputError("--measure needs the log and the GPU here, so not --server")
    source, run = chosen_run(log, server, run, job)
    curves = [Curve.of(LocalLog(log, measure, device) if measure else source, run)]
    for other in overlay or []:
        if other.isdecimal():
            curves.append(Curve.of(source, int(other)))
        else:
            curves.append(Curve.of(LocalLog(other), None))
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
    run: opt.Run = None,
    log: opt.Log = tuner.DEFAULT_LOG,
    server: opt.MaybeServer = None,
    job: opt.Job = None,
    json: opt.Json = False,
) -> None:
    """Write a run's winners as a bundle."""
    from tuner.cli.views import headline

    source, run = chosen_run(log, server, run, job)
    report = source.export(folder, run=run)
    if json:
        print_json(report)
    else:
        print(f"exported {folder} for {headline(report)}")


def merge(
    sources: Annotated[list[str], Argument(metavar="LOG...", help="The logs to take from.")],
    log: opt.Log = tuner.DEFAULT_LOG,
    json: opt.Json = False,
) -> None:
    """Add other logs to --log, without duplicates."""
    results = tuner.merge(*sources, log=log)
    if json:
        print_json(results)
        return
    runs = sum(result.runs for result in results)
    trials = sum(result.trials for result in results)
    duplicates = sum(result.duplicates for result in results)
    print(f"added {runs} runs and {trials} trials; {duplicates} trials were there already")


def prune(log: opt.Log = tuner.DEFAULT_LOG, json: opt.Json = False) -> None:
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

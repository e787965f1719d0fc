"""The daemon, and the commands that talk to one."""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tuner
from tuner.cli import options as opt
from tuner.cli.common import console, print_job, print_json, table
from tuner.errors import GfxtuneError
from tuner.options import OPTIONS, TuningOptions


def serve(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any.")] = tuner.DEFAULT_PORT,
    host: Annotated[str, Option(help="The address to listen on.")] = tuner.DEFAULT_HOST,
    folder: Annotated[
        Path | None, Option(metavar="DIR", help="For uploads; default: the log's name + .daemon.")
    ] = None,
    max_queue: Annotated[int, Option(metavar="N", min=1, help="Unfinished jobs.")] = 256,
    max_upload: Annotated[int, Option(metavar="MiB", min=1, help="A job's files.")] = 2048,
    ray: opt.Ray = None,
    log: opt.Log = tuner.DEFAULT_LOG,
) -> None:
    """Run the daemon: a queue of jobs, its API, and a dashboard on the log."""
    from tuner.daemon import access, app
    from tuner.daemon.service import Settings

    if not (token := os.environ.get(access.TOKEN_VARIABLE)):
        token = access.own_token()
        print(f"the token is in {access.token_file()}", file=sys.stderr)
    folder = folder or Path(f"{'gfxtune' if '://' in log else log}.daemon")
    app.serve(Settings(log, folder, max_queue, max_upload, ray), host, port, access.usable(token))


@opt.taking(OPTIONS)
def submit(
    model: opt.Model,
    options: TuningOptions,
    wait: Annotated[bool, Option("--wait", help="Follow it to its end.")] = False,
    export: opt.Export = None,
    server: opt.Server = tuner.DEFAULT_SERVER,
    json: opt.Json = False,
) -> None:
    """Send a model to a daemon, with the options of tune."""
    from tuner.cli.views import print_report, watching

    if export:
        from tuner.exporting.folder import refuse_foreign_folder

        refuse_foreign_folder(export)
    client = tuner.connect(server)
    job = client.submit(model, **options)
    if not (wait or export):
        print_job(job, json)
        return
    print(f"job {job.id} is {job.state}", file=sys.stderr)
    with watching(f"job {job.id} goes on; `gfxtune cancel {job.id}` stops it") as listener:
        job = client.wait(job.id, listener)
    if job.state != "done":
        outcome = f"failed: {job.error}" if job.error else "was cancelled"
        raise GfxtuneError(f"job {job.id} {outcome}")
    report = client.export(export, run=job.run) if export else client.show(run=job.run)
    listener.finish(report)
    if json:
        print_json(asdict(job) | asdict(report))
    else:
        print_report(report, as_json=False)


def jobs(server: opt.Server = tuner.DEFAULT_SERVER, json: opt.Json = False) -> None:
    """A daemon's jobs, the latest first."""
    from tuner.daemon.summary import settings_of

    listed = tuner.connect(server).jobs()
    if json:
        print_json(listed)
        return
    rows = [
        (
            job.id,
            job.run or "-",
            job.state,
            job.name,
            job.options.get("target") or job.options.get("device") or "-",
            ", ".join(settings_of(job.options, job.budget)),
            job.submitted,
            job.error or "",
        )
        for job in listed
    ]
    headers = "job", "run", "state", "model", "for", "settings", "submitted", "error"
    console().print(table(headers, rows, numbers=range(2)))


def cancel(
    job: Annotated[int, Argument(min=1, help="Its number.")],
    server: opt.Server = tuner.DEFAULT_SERVER,
    json: opt.Json = False,
) -> None:
    """Stop a daemon's job. Its trials stay, and `resume --server URL --job N` goes on."""
    print_job(tuner.connect(server).cancel(job), json)


def delete(
    job: Annotated[int, Argument(min=1, help="Its number.")],
    server: opt.Server = tuner.DEFAULT_SERVER,
) -> None:
    """Delete a daemon's job that has ended, and its upload if no other job needs that."""
    tuner.connect(server).delete(job)
    print(f"job {job} is deleted")


COMMANDS = (serve, submit, jobs, cancel, delete)

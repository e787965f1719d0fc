"""Checks that what a log holds of a run or a job is enough to go on with it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hwparams.gpu import Gpu
from logs.records import Run
from logs.store import Log
from tuner.frontend.kept import Kept
from tuner.job.options import Options

_ALWAYS_STORED = {"shapes", "dtype", "max_threads", "seed", "schedules"}
"""The options that every release has written, and that are read by name."""
_OPTIONS = TypeAdapter(Options)
_GPU = TypeAdapter(Gpu)


@contextmanager
def _as_damage(log: Log, what: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"{part}: " for part in fault["loc"])
        raise log.database.damaged(f"in {what}, {where}{fault['msg']}") from error
    except TypeError as error:
        raise log.database.damaged(f"in {what}, {error}") from error


def stored_options(log: Log, options: dict[str, Any], owner: str) -> Options:
    """`owner` names the run or the job that they belong to."""
    if missing := _ALWAYS_STORED - options.keys():
        raise log.database.damaged(f"the options of {owner} lack {', '.join(sorted(missing))}")
    with _as_damage(log, f"the options of {owner}"):
        _OPTIONS.validate_json(json.dumps(options), strict=True)
        Kept.from_json(options.get("kept_in_fp32", {}))
        return Options(**options)


def stored_gpu(log: Log, run: Run) -> Gpu:
    with _as_damage(log, f"the GPU of run {run.id}"):
        _GPU.validate_json(json.dumps(run.setup.gpu), strict=True)
        return Gpu.from_json(run.setup.gpu)


def intact_run(log: Log, number: int | None) -> Run:
    """A run to resume or export, which takes more of it than showing it does."""
    run = log.run(number)
    stored_options(log, run.options, f"run {run.id}")
    stored_gpu(log, run)
    log.verify_leaders(run)
    return run

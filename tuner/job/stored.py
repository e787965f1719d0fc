"""Checks that what a log holds of a run or a job is enough to go on with it."""

from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from hwparams.gpu import Gpu
from logs.records import Run
from logs.store import Log
from tuner.frontend.kept import Kept
from tuner.job.options import Options

_ALWAYS_STORED = {"shapes", "dtype", "max_threads", "seed", "schedules"}
"""The options that every release has written, and that are read by name."""


def _has_type(value: Any, wanted: Any) -> bool:
    """For plain JSON. Tuning must work without pydantic, which only the daemon needs."""
    kind, parameters = get_origin(wanted) or wanted, get_args(wanted)
    if kind is UnionType:
        return any(_has_type(value, option) for option in parameters)
    if kind in (list, dict) and type(value) is kind:
        items = value.values() if kind is dict else value
        return all(_has_type(item, parameters[-1]) for item in items)
    return type(value) is kind or (kind, type(value)) == (float, int)


def _fault(data: Any, record: Any) -> str | None:
    """Why `data` does not hold the fields of that dataclass, if it does not."""
    if not isinstance(data, dict):
        return "it is not an object"
    declared = {field.name: field for field in fields(record)}
    for name, field in declared.items():
        if name not in data and field.default is field.default_factory is MISSING:
            return f"{name} is missing"
    for name, value in data.items():
        if name not in declared:
            return f"{name} is unknown"
        if not is_dataclass(wanted := declared[name].type):
            if not _has_type(value, wanted):
                return f"{name} has the wrong type"
        elif fault := _fault(value, wanted):
            return f"{name}: {fault}"
    return None


def stored_options(log: Log, options: dict[str, Any], owner: str) -> Options:
    """`owner` names the run or the job that they belong to."""
    if missing := _ALWAYS_STORED - options.keys():
        raise log.database.damaged(f"the options of {owner} lack {', '.join(sorted(missing))}")
    if fault := _fault(options, Options):
        raise log.database.damaged(f"in the options of {owner}, {fault}")
    if fault := _fault(dict.fromkeys(options.get("kept_in_fp32", {}), frozenset()), Kept):
        raise log.database.damaged(f"in the options of {owner}, kept_in_fp32: {fault}")
    return Options(**options)


def stored_gpu(log: Log, run: Run) -> Gpu:
    if fault := _fault(run.setup.gpu, Gpu):
        raise log.database.damaged(f"in the GPU of run {run.id}, {fault}")
    return Gpu.from_json(run.setup.gpu)


def intact_run(log: Log, number: int | None) -> Run:
    """A run to resume or export, which takes more of it than showing it does."""
    run = log.run(number)
    stored_options(log, run.options, f"run {run.id}")
    stored_gpu(log, run)
    log.verify_leaders(run)
    return run

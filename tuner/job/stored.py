"""The options that a log holds of a run or a job, and checks that they are enough to go on."""

from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

from hwparams.gpu import Gpu, without_retired_fields
from logs.records import Run
from logs.store import Log
from tuner.choices import Choices
from tuner.frontend.interface import Findings
from tuner.frontend.kept import Kept

_ALWAYS_STORED = {"shapes", "dtype", "max_threads", "seed", "schedules"}
"""The options that every release has written, and that are read by name."""


@dataclass(frozen=True)
class _OptionsJson(Choices):
    """The keys and types of that column of the log."""

    schedules: str | None = None
    sample_sha256: str | None = None
    kept_in_fp32: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class RunOptions:
    choices: Choices
    findings: Findings
    rebuild_digest: str | None = None
    """Of the schedules that the run rebuilds, if it is a rebuild."""

    def to_json(self) -> dict[str, Any]:
        return asdict(self.choices) | {
            "schedules": self.rebuild_digest,
            "sample_sha256": self.findings.sample_sha256,
            "kept_in_fp32": self.findings.kept_in_fp32.to_json(),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "RunOptions":
        findings = Findings(Kept.from_json(data.get("kept_in_fp32", {})), data.get("sample_sha256"))
        return RunOptions(Choices.among(data), findings, data["schedules"])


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
    declared = {each.name: each for each in fields(record)}
    for name, each in declared.items():
        if name not in data and each.default is each.default_factory is MISSING:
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


def require_intact_options(log: Log, options: dict[str, Any], owner: str) -> None:
    """`owner` names the run or the job that they belong to."""
    if missing := _ALWAYS_STORED - options.keys():
        raise log.database.damaged(f"the options of {owner} lack {', '.join(sorted(missing))}")
    if fault := _fault(options, _OptionsJson):
        raise log.database.damaged(f"in the options of {owner}, {fault}")
    if fault := _fault(dict.fromkeys(options.get("kept_in_fp32", {}), frozenset()), Kept):
        raise log.database.damaged(f"in the options of {owner}, kept_in_fp32: {fault}")


def stored_options(log: Log, run: Run) -> RunOptions:
    require_intact_options(log, run.options, f"run {run.id}")
    return RunOptions.from_json(run.options)


def stored_gpu(log: Log, run: Run) -> Gpu:
    if fault := _fault(without_retired_fields(run.setup.gpu), Gpu):
        raise log.database.damaged(f"in the GPU of run {run.id}, {fault}")
    return Gpu.from_json(run.setup.gpu)


def intact_run(log: Log, number: int | None) -> Run:
    """A run to resume or export, which takes more of it than showing it does."""
    run = log.run(number)
    stored_options(log, run)
    stored_gpu(log, run)
    log.verify_leaders(run)
    return run

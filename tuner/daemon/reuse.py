"""Finds a finished run that already answers a job, so that it need not wait in the queue."""

from contextlib import suppress
from dataclasses import asdict, replace

from hwparams.gpu import Gpu
from logs.database import DamagedLogError
from logs.records import Budget, Run
from logs.store import Log
from tuner.compiler.identity import compiler_identity
from tuner.job.options import Options
from tuner.job.stored import stored_options
from tuner.measure.devices import Device

_RUNS_CONSIDERED = 50
_TIME_SLACK = 0.95


def _has_spent(log: Log, run: Run, budget: Budget) -> bool:
    if budget == Budget():
        return run.budget == budget
    has_trials = budget.trials is not None and log.trials_for_same_model(run) >= budget.trials
    has_time = budget.seconds is not None and log.spent(run)[1] >= _TIME_SLACK * budget.seconds
    return has_trials or has_time


def _answering_run(
    log: Log, sha256: str, options: Options, budget: Budget, place: Gpu | Device
) -> Run | None:
    device = place if isinstance(place, Device) else None
    gpu = options.capped(place.gpu if isinstance(place, Device) else place)
    wanted = gpu.identity_json(), bool(device), device.gfx_override if device else ""
    for run in log.finished_runs(sha256, _RUNS_CONSIDERED):
        setup, then = run.setup, stored_options(log, run.options, f"run {run.id}")
        is_alike = (
            (setup.gpu, setup.measured, setup.gfx_override) == wanted
            and setup.compiler == compiler_identity()
            and replace(then, target=options.target, device=options.device, seed=options.seed)
            == options
        )
        if is_alike and _has_spent(log, run, budget) and len(log.winners(run)) == len(run.tasks):
            left = budget if budget == Budget() else Budget(trials=0)
            own = asdict(replace(options, kept_in_fp32=then.kept_in_fp32))
            stopped = "the log already holds its result"
            return replace(run, options=own, budget=left, stopped=stopped)
    return None


def answering_run(
    log: Log, sha256: str, options: Options, budget: Budget, place: Gpu | Device
) -> Run | None:
    """One to store as the job's own: it has the winners of the earlier, and nothing to spend."""
    with suppress(DamagedLogError):  # A damaged run answers nothing, and need not stop a new one.
        return _answering_run(log, sha256, options, budget, place)
    return None

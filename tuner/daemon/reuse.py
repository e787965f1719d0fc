"""Finds a finished run that already answers a job, so that it need not wait in the queue."""

from contextlib import suppress
from dataclasses import replace

from hwparams.gpu import Gpu
from logs.database import DamagedLogError
from logs.records import Budget, Run, Setup
from logs.store import Log
from tuner.choices import Choices
from tuner.compiler.identity import compiler_identity
from tuner.daemon.job_options import JobOptions
from tuner.job.stored import RunOptions, stored_options
from tuner.measure.devices import Device

_RUNS_CONSIDERED = 50
_TIME_SLACK = 0.95


def _has_spent(log: Log, run: Run, budget: Budget) -> bool:
    if budget == Budget():
        return run.budget == budget
    _, spent_s = log.spent(run)
    has_trials = budget.trials is not None and log.trials_for_same_model(run) >= budget.trials
    has_time = budget.seconds is not None and spent_s >= _TIME_SLACK * budget.seconds
    return has_trials or has_time


def _is_for(setup: Setup, place: Gpu | Device, choices: Choices) -> bool:
    """Whether a job on that GPU, or an estimate for it, would have this set-up."""
    device = place if isinstance(place, Device) else None
    gpu = choices.capped(place.gpu if isinstance(place, Device) else place)
    return (
        setup.gpu == gpu.identity_json()
        and setup.measured == (device is not None)
        and setup.gfx_override == (device.gfx_override if device else "")
        and setup.compiler == compiler_identity()
    )


def _asked_the_same(then: RunOptions, now: JobOptions) -> bool:
    """However the GPU was named, and whatever the seed."""
    wanted = now.choices
    choices = replace(then.choices, target=wanted.target, device=wanted.device, seed=wanted.seed)
    return (
        choices == wanted
        and then.findings.sample_sha256 == now.sample_sha256
        and then.rebuild_digest is None
        and not now.has_schedules
    )


def answering_run(
    log: Log, sha256: str, options: JobOptions, budget: Budget, place: Gpu | Device
) -> Run | None:
    """One to store as the job's own: it has the winners of the earlier, and nothing to spend."""
    with suppress(DamagedLogError):  # A damaged run answers nothing, and need not stop a new one.
        for run in log.finished_runs(sha256, _RUNS_CONSIDERED):
            then = stored_options(log, run)
            if (
                _is_for(run.setup, place, options.choices)
                and _asked_the_same(then, options)
                and _has_spent(log, run, budget)
                and len(log.winners(run)) == len(run.tasks)
            ):
                return replace(
                    run,
                    options=replace(then, choices=options.choices).to_json(),
                    budget=budget if budget == Budget() else Budget(trials=0),
                    stopped="the log already holds its result",
                )
    return None

"""Starts a search from all that the log knows."""

from collections import Counter
from collections.abc import Sequence

from logs.records import Run, Trial
from logs.store import Log
from tuner.choices import Choices
from tuner.search.bounded import BoundedSearch, BoundedSpace
from tuner.search.candidates import Candidates
from tuner.search.interface import AskAndTell

HINTS_A_TASK = 3
RECALLED_TRIALS = 5000
"""The latest of a run's own tasks; older ones are looked up if the search asks for them."""


def _new_search(log: Log, run: Run, spaces: Sequence[Candidates], choices: Choices) -> AskAndTell:
    spent_trials, _ = log.spent(run)
    seed = choices.seed + spent_trials
    if run.setup.measured:
        from tuner.job.lessons import taught_search  # XGBoost and SciPy are slow to import.

        return taught_search(log, run, spaces, choices.strategy, seed)
    described = [
        BoundedSpace(
            candidates.estimates_us,
            candidates.floors_us,
            entry.weight,
            candidates.of_strategy(choices.strategy),
        )
        for entry, candidates in zip(run.tasks, spaces, strict=True)
    ]
    return BoundedSearch(described, seed)


def recalled_search(
    log: Log, run: Run, spaces: Sequence[Candidates], choices: Choices, hints: Sequence[Trial]
) -> AskAndTell:
    """The first few `hints` of each task are tried before any other of its candidates."""
    search = _new_search(log, run, spaces, choices)
    positions = {entry.key: position for position, entry in enumerate(run.tasks)}
    for trial in log.trials(run, RECALLED_TRIALS):
        task = positions.get(trial.task)
        if task is not None and (number := spaces[task].number_of_trial(trial)) is not None:
            search.tell(task, number, trial.latency_us)
    hinted = Counter[int]()
    for hint in hints:
        task = positions.get(hint.task)
        if task is None or hinted[task] == HINTS_A_TASK:
            continue
        if (number := spaces[task].number_of_trial(hint)) is not None:
            search.hint(task, number)
            hinted[task] += 1
    return search

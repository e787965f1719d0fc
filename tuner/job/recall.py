"""Starts a search from all that the log knows."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hwparams.gpu import Gpu
from logs.records import Run, TaskEntry, Trial
from logs.related import lessons
from logs.store import Log
from strategies.tasks.serial import from_json
from tuner.choices import Choices
from tuner.search.candidates import Candidate, Candidates
from tuner.search.progress import Space
from tuner.search.search import Search

HINTS_A_TASK = 3
RECALLED_TRIALS = 5000
"""The latest of a run's own tasks; older ones are looked up if the search asks for them."""
MAX_LESSONS = 40
"""How many other tasks the cost model learns from."""
TRIALS_A_LESSON = 200


def _number(candidates: Candidates, trial: Trial) -> int | None:
    return candidates.number_of(Candidate(trial.strategy, trial.knobs))


def _teach(search: Search, candidates: Candidates, trials: Sequence[Trial]) -> None:
    found = {_number(candidates, trial): trial.latency_us or math.inf for trial in trials}
    numbers = [number for number in found if number is not None]
    if any(found[number] < math.inf for number in numbers):
        latencies_us = np.array([found[number] for number in numbers])
        features = candidates.features(np.array(numbers))
        search.teach(features, candidates.estimates_us[numbers], latencies_us)


def _space(entry: TaskEntry, candidates: Candidates, strategy: str | None) -> Space:
    preferred = candidates.of_strategy(strategy or "")
    return Space(
        candidates.features,
        candidates.feature_names,
        candidates.estimates_us,
        entry.weight,
        entry.roofline_us,
        preferred if preferred.any() else None,
    )


def recalled_search(
    log: Log, run: Run, spaces: Sequence[Candidates], choices: Choices, hints: Sequence[Trial]
) -> Search:
    """The first few `hints` of each task are tried before any other of its candidates."""
    described = [
        _space(entry, candidates, choices.strategy)
        for entry, candidates in zip(run.tasks, spaces, strict=True)
    ]
    spent_trials, _ = log.spent(run)
    search = Search(described, choices.seed + spent_trials)
    positions = {entry.key: position for position, entry in enumerate(run.tasks)}
    for trial in log.trials(run, RECALLED_TRIALS):
        task = positions.get(trial.task)
        if task is not None and (number := _number(spaces[task], trial)) is not None:
            search.tell(task, number, trial.latency_us)
    hinted = Counter[int]()
    for hint in hints:
        task = positions.get(hint.task)
        if task is None or hinted[task] == HINTS_A_TASK:
            continue
        if (number := _number(spaces[task], hint)) is not None:
            search.hint(task, number)
            hinted[task] += 1
    if run.setup.measured:
        for lesson in lessons(log, run, MAX_LESSONS, TRIALS_A_LESSON):
            # Another release may have described its tasks in other terms, which teach nothing.
            with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
                candidates = Candidates(from_json(lesson.definition), Gpu.from_json(lesson.gpu))
                _teach(search, candidates, lesson.trials)
    return search

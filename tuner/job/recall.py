"""Starts a search from all that the log knows."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hwparams.gpu import Gpu
from logs.records import Run, Trial
from logs.related import lessons, related_winners
from logs.store import Log
from strategies.tasks.serial import from_json
from tuner.search.candidates import Candidate, Candidates
from tuner.search.progress import Space
from tuner.search.search import Search

HINTS_A_TASK = 3
RECALLED_TRIALS = 5000
"""The latest of a run's own tasks; older ones are looked up if the search asks for them."""
MAX_LESSONS, TRIALS_A_LESSON = 40, 200
"""How many other tasks, and how many of their latest trials, the cost model learns from."""


def _number(candidates: Candidates, trial: Trial) -> int | None:
    return candidates.number_of(Candidate(trial.strategy, trial.knobs))


def _teach(search: Search, candidates: Candidates, trials: Sequence[Trial]) -> None:
    found = {_number(candidates, trial): trial.latency_us or math.inf for trial in trials}
    numbers = [number for number in found if number is not None]
    if any(found[number] < math.inf for number in numbers):
        latencies_us = np.array([found[number] for number in numbers])
        features = candidates.features(np.array(numbers))
        search.teach(features, candidates.estimates_us[numbers], latencies_us)


def recalled_search(log: Log, run: Run, spaces: Sequence[Candidates], hints: list[Trial]) -> Search:
    described = []
    for entry, candidates in zip(run.tasks, spaces, strict=True):
        preferred = candidates.of_strategy(run.setup.preferred_strategy)
        about = entry.weight, entry.roofline_us, preferred if preferred.any() else None
        described.append(
            Space(candidates.features, candidates.feature_names, candidates.estimates_us, *about)
        )
    search = Search(described, run.options["seed"] + log.spent(run)[0])
    positions = {entry.key: position for position, entry in enumerate(run.tasks)}
    for trial in log.trials(run, RECALLED_TRIALS):
        if (number := _number(spaces[task := positions[trial.task]], trial)) is not None:
            search.tell(task, number, trial.latency_us)
    hinted = Counter[str]()
    for trial in [hint for hint in hints if hint.task in positions] + related_winners(log, run):
        task = positions[trial.task]
        if (
            hinted[trial.task] < HINTS_A_TASK
            and (number := _number(spaces[task], trial)) is not None
        ):
            search.hint(task, number)
            hinted[trial.task] += 1
    if run.setup.measured:
        for lesson in lessons(log, run, MAX_LESSONS, TRIALS_A_LESSON):
            # Another release may have described its tasks in other terms, which teach nothing.
            with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
                candidates = Candidates(from_json(lesson.definition), Gpu.from_json(lesson.gpu))
                _teach(search, candidates, lesson.trials)
    return search

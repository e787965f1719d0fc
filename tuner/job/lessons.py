"""Starts the search of a measured run, and teaches its cost model the log's other tasks."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from hwparams.gpu import Gpu
from logs.records import Run, Trial
from logs.related import lessons
from logs.store import Log
from strategies.tasks.serial import from_json
from tuner.search.candidates import Candidates
from tuner.search.progress import Space
from tuner.search.search import Search

MAX_LESSONS = 40
"""How many other tasks the cost model learns from."""
TRIALS_A_LESSON = 200


def _teach(search: Search, candidates: Candidates, trials: Sequence[Trial]) -> None:
    found = {candidates.number_of_trial(trial): trial.latency_us or math.inf for trial in trials}
    numbers = [number for number in found if number is not None]
    if any(found[number] < math.inf for number in numbers):
        latencies_us = np.array([found[number] for number in numbers])
        features = candidates.features(np.array(numbers))
        search.teach(features, candidates.estimates_us[numbers], latencies_us)


def taught_search(
    log: Log, run: Run, spaces: Sequence[Candidates], strategy: str | None, seed: int
) -> Search:
    described = [
        Space(
            candidates.features,
            candidates.feature_names,
            candidates.estimates_us,
            entry.weight,
            entry.roofline_us,
            candidates.of_strategy(strategy),
        )
        for entry, candidates in zip(run.tasks, spaces, strict=True)
    ]
    search = Search(described, seed)
    for lesson in lessons(log, run, MAX_LESSONS, TRIALS_A_LESSON):
        # Another release may have described its tasks in other terms, which teach nothing.
        with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
            candidates = Candidates(from_json(lesson.definition), Gpu.from_json(lesson.gpu))
            _teach(search, candidates, lesson.trials)
    return search

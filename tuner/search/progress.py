"""What the search knows about one task, and which of its candidates it would try next."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.search.cost_model import FOLDS, CostModel, Examples
from tuner.search.results import Results
from tuner.search.surrogate import Surrogate, as_scores, coordinates_of

MIN_RESULTS = 8
"""Working candidates that every task gets before any task gets more."""
FAILURE_SLOWDOWN = 2
"""To the models, a failure looks this many times slower than the task's best."""
SHORTLIST, WILD_CARDS, LEADERS = 1500, 1500, 3
MAX_MODELLED_RESULTS = 150


Features = Mapping[str, Array]
"""Those named knob.* and strategy.* are the choices; the others follow from them."""


@dataclass(frozen=True)
class Space:
    features_of: Callable[[Array], Features]
    """Of the candidates with these numbers; one that none of them has may be left out."""
    names: Collection[str]
    estimates_us: Array
    weight: float = 1
    floor_us: float = 0
    """No candidate is expected to be faster."""
    preferred: Array | None = None
    """Candidates to keep to, unless they all fail."""

    @staticmethod
    def of_table(features: Features, estimates_us: Array, **rest: Any) -> "Space":
        return Space(partial(rows_of, features), list(features), estimates_us, **rest)


def rows_of(features: Features, numbers: Array) -> Features:
    return {name: values[numbers] for name, values in features.items()}


def as_matrix(features: Features, names: Sequence[str]) -> Array:
    missing = np.zeros(len(next(iter(features.values()))), np.float32)
    return np.stack([features.get(name, missing) for name in names], axis=1, dtype="f")


def examples_of(
    features: Array, estimates_us: Array, latencies_us: Array, numbers: Array
) -> Examples:
    """A task's results, with infinity for a failure. The fast ones matter most."""
    best_us = latencies_us.min()
    latencies_us = np.where(np.isinf(latencies_us), FAILURE_SLOWDOWN * best_us, latencies_us)
    return Examples(
        features, np.log(latencies_us / estimates_us), best_us / latencies_us, numbers % FOLDS
    )


class Progress(Results):
    def __init__(self, space: Space, names: Sequence[str]) -> None:
        super().__init__(len(space.estimates_us), space.preferred)
        self.space, self._names = space, names
        self._prior = np.log(space.estimates_us)
        self._model: CostModel | None = None
        self._guide = self._prior.copy()
        self._guided = np.ones(len(self._prior), bool)

    @cached_property
    def _features(self) -> Features:
        """Large, so not made before the task is asked for a candidate."""
        return self.space.features_of(np.arange(len(self.asked)))

    @cached_property
    def _choices(self) -> Array:
        return np.stack(
            [v for n, v in self._features.items() if n.startswith(("knob.", "strategy."))]
        )

    @cached_property
    def _coordinates(self) -> Array:
        return coordinates_of(self._choices)

    @cached_property
    def _surrogate(self) -> Surrogate:
        return Surrogate(self._coordinates.shape[1])

    @property
    def urgency(self) -> tuple[int, float]:
        """Larger goes first: the fewest results, then the largest possible gain a trial."""
        started = self.worked + len(self.pending)
        best_us = self.best_us if self.worked else float(self.space.estimates_us.min())
        gain_us = self.space.weight * max(best_us - self.space.floor_us, 0.25 * best_us)
        return -min(started, MIN_RESULTS), gain_us / (
            started + self.since_gain + len(self.pending) + 1
        )

    def examples(self) -> Examples:
        numbers, latencies_us = np.array(list(self.results)), np.array(list(self.results.values()))
        is_made = "_features" in vars(self)
        rows = rows_of(self._features, numbers) if is_made else self.space.features_of(numbers)
        features = as_matrix(rows, self._names)
        return examples_of(
            features,
            self.space.estimates_us[numbers],
            latencies_us,
            numbers,
        )

    def _predicted(self, numbers: Array, model: CostModel | None) -> Array:
        """Log latencies. Those of other candidates stay as an older model gave them."""
        if model is not self._model:
            self._model, self._guided[:] = model, False
        if model is not None and (stale := numbers[~self._guided[numbers]]).size:
            folds = model.predict(as_matrix(rows_of(self._features, stale), self._names))
            unseen = folds[stale % FOLDS, np.arange(stale.size)]
            self._guide[stale] = self._prior[stale] + np.where(
                self.asked[stale], unseen, folds.mean(axis=0)
            )
            self._guided[stale] = True
        return np.asarray(self._guide[numbers])

    def _near_leaders(self, knobs_apart: int, leaders: int) -> Array:
        best = sorted(self.results, key=self.results.__getitem__)[:leaders]
        apart = [(self._choices != self._choices[:, leader, None]).sum(axis=0) for leader in best]
        return np.asarray(np.min(apart, axis=0) <= knobs_apart)

    def _shortlist(self, is_open: Array, random: np.random.Generator) -> Array:
        """The best ranked, the leaders' neighbours, and some at random, which get ranked anew."""
        numbers = np.flatnonzero(is_open)
        if len(numbers) <= SHORTLIST + WILD_CARDS or not self.asked.any():
            return numbers
        ranked = self._guide[numbers] + random.random(len(numbers)) * 1e-6
        chosen = self._near_leaders(1, LEADERS) & is_open if self.worked else np.zeros_like(is_open)
        chosen[numbers[np.argpartition(ranked, SHORTLIST)[:SHORTLIST]]] = True
        chosen[random.choice(numbers, WILD_CARDS)] = True
        return np.flatnonzero(chosen)

    def _merits(
        self, numbers: Array, model: CostModel | None, random: np.random.Generator
    ) -> Array:
        predicted = self._predicted(numbers, model)
        if not self.asked.any():
            return -predicted + random.random(len(numbers)) * 1e-9
        if self.worked < MIN_RESULTS or not self._coordinates.size:
            # Too few results to model: follow the ranking, but keep away from what was asked.
            asked = self._coordinates[self.asked][-MIN_RESULTS:]
            gaps = (
                np.abs(self._coordinates[numbers, None] - asked).sum(axis=2).min(axis=1)
                if asked.size
                else 0
            )
            return np.asarray(
                0.03 * np.minimum(gaps, 1.5) + random.normal(0, 0.01, len(numbers)) - predicted
            )
        tried = np.array(sorted(self.results, key=self.results.__getitem__)[:MAX_MODELLED_RESULTS])
        latencies_us = np.array([self.results[number] for number in tried])
        failed_us = max(
            FAILURE_SLOWDOWN * self.best_us, latencies_us[np.isfinite(latencies_us)].max()
        )
        both = np.concatenate([self._predicted(tried, model), predicted])
        scores, expected = as_scores(np.log(np.minimum(latencies_us, failed_us)), both)
        # The ranking counts for as much as it has been right; an estimate starts with some credit.
        fitted, credit = (
            expected[: len(tried)] - expected[: len(tried)].mean(),
            np.ptp(self._prior) > 0,
        )
        trust = np.clip((fitted @ scores + 8 * credit) / (fitted @ fitted + 8), 0.3 * credit, 1)
        return self._surrogate.expected_gain(
            tried=self._coordinates[tried],
            residuals=scores - trust * expected[: len(tried)],
            pending=self._coordinates[sorted(self.pending)],
            candidates=self._coordinates[numbers],
            margins=scores.min() - trust * expected[len(tried) :],
            told=len(self.results),
        )

    def ask(self, model: CostModel | None, random: np.random.Generator, local: bool) -> int:
        """With `local`, one knob away from the best so far, while such a candidate is left."""
        if (chosen := self.next_hint()) is None:
            is_open = self.open
            near = is_open & self._near_leaders(1, 1) if local and self.worked else None
            if near is not None and near.any():
                numbers = np.flatnonzero(near)
            else:
                numbers = self._shortlist(is_open, random)
            chosen = int(numbers[np.argmax(self._merits(numbers, model, random))])
        self.start(chosen)
        return chosen

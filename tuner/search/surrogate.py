"""A Gaussian process over one task's knobs: what the cost model missed, and how unsure it is."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import ndtr, ndtri

from strategies.tasks.dtypes import Array

USUAL_RELEVANCE = 0.6
"""By this exponent the correlation falls over a knob's whole range, until results say otherwise."""
NOISE = 0.01
_SIDES: tuple[Literal["left", "right"], ...] = "left", "right"


def coordinates_of(knobs: Iterable[Array]) -> Array:
    """Each knob on a logarithmic scale from 0 to 1, and whether it is a power of two, which on a
    GPU often matters more than its size."""
    columns = []
    for values in knobs:
        if (low := values.min()) < values.max():
            scale = np.log2(values - min(low - 1, 0) if low <= 0 else values)
            columns.append((scale - scale.min()) / np.ptp(scale))
            irregular = (values > 0) & (np.frexp(values)[0] != 0.5)
            columns += [irregular] if 0 < irregular.mean() < 1 else []
    return np.array(columns, np.float32).T


def as_scores(observed: Array, predicted: Array) -> tuple[Array, Array]:
    """Log latencies by their rank, as normal scores, so that slow outliers do not drown the
    small differences among the fast; and predictions on the same scale."""
    order = np.argsort(observed)
    # scipy.stats has this too, but is slow to import.
    middle_ranks = sum(np.searchsorted(observed[order], observed, side) for side in _SIDES) / 2
    scores = ndtri(middle_ranks / len(observed))
    slope = np.ptp(scores) / max(np.ptp(observed), 0.05)
    beyond = predicted - np.clip(predicted, observed.min(), observed.max())
    return scores, np.interp(predicted, observed[order], scores[order]) + slope * beyond


class Surrogate:
    def __init__(self, dimensions: int) -> None:
        self._log_relevance = np.full(dimensions, np.log(USUAL_RELEVANCE))
        self._fitted_to = 0

    def _fit(self, points: Array, residuals: Array) -> None:
        """The likeliest relevance of each knob, held near the usual one."""
        count, gaps = len(points), np.abs(points[:, None] - points[None]).astype(np.float64)

        def misfit(log_relevance: Array) -> tuple[float, Array]:
            relevance, drift = np.exp(log_relevance), log_relevance - np.log(USUAL_RELEVANCE)
            correlation = np.exp(-gaps @ relevance)
            inverse = np.linalg.inv(correlation + NOISE * np.eye(count))
            weights = inverse @ residuals
            variance = residuals @ weights / count + 1e-9
            pull = (inverse - np.outer(weights, weights) / variance) * correlation
            value = count * np.log(variance) - np.linalg.slogdet(inverse)[1] + drift @ drift
            return value / 2, drift - np.tensordot(pull, gaps, 2) * relevance / 2

        fit = minimize(
            misfit, self._log_relevance, jac=True, method="L-BFGS-B", options={"maxiter": 12}
        )
        self._log_relevance = fit.x

    def expected_gain(
        self,
        tried: Array,
        residuals: Array,
        pending: Array,
        candidates: Array,
        margins: Array,
        told: int,
    ) -> Array:
        """Each candidate's expected improvement. `margins` says by how much the cost model alone
        has it beat the best; `pending` are under way, so little is left to learn near them."""
        if told >= max(1.15 * self._fitted_to, self._fitted_to + 6):
            self._fit(tried, residuals - residuals.mean())
            self._fitted_to = told
        relevance, count = np.exp(self._log_relevance), len(tried)
        known = np.concatenate([tried, pending]) * relevance
        among = np.exp(-cdist(known, known, "cityblock")) + NOISE * np.eye(len(known))
        towards = np.exp(-cdist(known, candidates * relevance, "cityblock")).astype(np.float32)
        inverse = np.linalg.inv(among[:count, :count])
        level = inverse.sum(axis=0) @ residuals / inverse.sum()
        weights = inverse @ (residuals - level)
        variance = (residuals - level) @ weights / count + 1e-4
        explained = ((np.linalg.inv(among).astype(np.float32) @ towards) * towards).sum(axis=0)
        deviation = np.sqrt(variance * np.maximum(1 - explained, 1e-6))
        lead = (margins - level - weights @ towards[:count]) / deviation
        return np.asarray(
            deviation * (lead * ndtr(lead) + np.exp(-lead * lead / 2) / np.sqrt(2 * np.pi))
        )

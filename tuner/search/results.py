"""Which of one task's candidates were tried, and what came of them."""

import math

import numpy as np

from strategies.tasks.dtypes import Array

MAX_PREFERRED_FAILURES = 8
MAX_FRUITLESS_FAILURES = 24


class Results:
    def __init__(self, count: int, preferred: Array | None) -> None:
        """`preferred` marks the candidates to keep to, unless they all fail."""
        self._preferred = preferred
        self.asked = np.zeros(count, bool)
        self.pending: set[int] = set()
        self.results: dict[int, float] = {}
        """Latencies by candidate, with infinity for a failure."""
        self.hints: list[int] = []
        self.best_us = math.inf
        self.worked = 0
        self.since_gain = 0
        """Results since the last that beat the best by 1%."""

    @property
    def open(self) -> Array:
        """Marks the candidates that may be asked for."""
        may_work = self.worked or len(self.results) < MAX_PREFERRED_FAILURES
        if self._preferred is not None and may_work:
            return np.asarray(self._preferred & ~self.asked)
        return ~self.asked

    @property
    def hopeless(self) -> bool:
        failures = min(MAX_FRUITLESS_FAILURES, len(self.asked))
        return not self.worked and len(self.results) >= failures

    def next_hint(self) -> int | None:
        is_open = self.open
        self.hints = [number for number in self.hints if is_open[number]]
        return self.hints[0] if self.hints else None

    def start(self, number: int) -> None:
        self.asked[number] = True
        self.pending.add(number)

    def tell(self, number: int, latency_us: float) -> None:
        self.asked[number] = True
        self.results[number] = latency_us
        self.pending.discard(number)
        self.worked += latency_us < math.inf
        self.since_gain = 0 if latency_us < 0.99 * self.best_us else self.since_gain + 1
        self.best_us = min(self.best_us, latency_us)

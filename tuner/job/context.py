"""Where a job works, and whom it tells. Unlike its choices, none of it is stored."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from logs.records import Run
from logs.store import Location, Log
from tuner.job.crew import Crew, start_crew
from tuner.job.listener import Listener
from tuner.job.report import report_of

REPORT_INTERVAL_S = 0.5


@dataclass(frozen=True)
class Context:
    log: Location
    listener: Listener
    ray: str | None = None
    started: float = field(default_factory=time.monotonic)

    def crew(self, measuring: bool) -> AbstractContextManager[Crew]:
        if self.ray is None:
            return start_crew(measuring)
        from tuner.job.cluster import cluster_crew  # Ray is optional.

        return cluster_crew(self.ray)

    def reporter(self, log: Log, run: Run) -> Callable[[], None]:
        """However often it is called, the listener hears of the run about twice a second."""
        next_report = 0.0

        def report_if_due() -> None:
            nonlocal next_report
            if time.monotonic() >= next_report:
                self.listener.progress(report_of(log, run))
                next_report = time.monotonic() + REPORT_INTERVAL_S

        return report_if_due

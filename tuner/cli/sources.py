"""Where a command finds its run: in a log, or with a daemon."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import tuner
from tuner.errors import GfxtuneError, InputError

if TYPE_CHECKING:
    from logs.records import CurvePoint
    from tuner.job.report import Report


class Source(Protocol):
    def show(self, *, run: int | None) -> Report: ...

    def replay(self, *, run: int | None) -> Sequence[CurvePoint]: ...

    def export(self, folder: Path, *, run: int | None) -> Report: ...


@dataclass(frozen=True)
class LocalLog:
    log: str
    measure: bool = False
    device: str | None = None

    def __str__(self) -> str:
        """Of a URL only the last part, which leaves out any password."""
        return Path(self.log.partition("?")[0]).name if "://" in self.log else self.log

    def show(self, *, run: int | None) -> Report:
        return tuner.show(log=self.log, run=run)

    def replay(self, *, run: int | None) -> Sequence[CurvePoint]:
        return tuner.replay(log=self.log, run=run, measure=self.measure, device=self.device)

    def export(self, folder: Path, *, run: int | None) -> Report:
        from tuner.cli.views import watching

        with watching() as listener:
            report = tuner.export(folder, run=run, log=self.log, listener=listener)
            listener.finish(report)
        return report


def chosen_run(
    log: str, server: str | None, run: int | None, job: int | None
) -> tuple[Source, int | None]:
    if job is not None and (server is None or run is not None):
        raise InputError("--job needs --server, and stands in place of --run")
    if server is None:
        return LocalLog(log), run
    client = tuner.connect(server)
    if job is not None and (run := (status := client.job(job)).run) is None:
        raise GfxtuneError(f"job {job} is {status.state}, and has no results")
    return client, run

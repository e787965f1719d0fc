"""A run as text: the task table, and the same table kept live while tuning."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar

from tuner.cli.common import console, print_json, table
from tuner.job.listener import Listener

if TYPE_CHECKING:
    from tuner.job.report import Report, TaskReport

PLAIN_INTERVAL_S = 10


def basis(report: Report) -> str:
    return "measured" if report.measured else "estimated"


def _row(task: TaskReport) -> list[object]:
    if task.latency_us is None:
        return [task.name, task.weight, "-", "-", "-", task.trials, "-"]
    gflops = task.flops / task.latency_us / 1e3
    distance = task.latency_us / task.roofline_us
    figures = f"{task.latency_us:.1f}", f"{gflops:.0f}", f"{distance:.1f}x"
    return [task.name, task.weight, *figures, task.trials, task.strategy]


def headline(report: Report) -> str:
    solved = sum(task.latency_us is not None for task in report.tasks)
    total = f"{solved} of {len(report.tasks)} tasks have a result"
    if report.latency_us is not None:
        total = f"{report.latency_us:.1f} us {basis(report)} in total"
    return f"{report.gpu} ({report.arch}): {total}, after {report.trials} trials"


def _task_table(report: Report, tasks: list[TaskReport]) -> RenderableType:
    mark = "" if report.measured else "est. "
    headers = [
        "task",
        "weight",
        f"{basis(report)} us",
        f"{mark}GFLOPS",
        "roofline",
        "trials",
        "strategy",
    ]
    return table(headers, map(_row, tasks), numbers=range(1, 6))


def full_view(report: Report) -> RenderableType:
    lines = [headline(report)]
    for title, counts in (
        ("rejected before compiling", report.rejected),
        ("failed trials", report.failed),
    ):
        if counts:
            lines.append(
                f"{title}: " + ", ".join(f"{rule} {count}" for rule, count in counts.items())
            )
    state = (
        f"stopped: {report.stopped}"
        if report.stopped
        else "is not finished: `gfxtune resume` goes on"
    )
    lines.append(f"run {report.run} {state}")
    return Group(_task_table(report, report.tasks), "", *lines)


def print_report(report: Report, as_json: bool) -> None:
    if as_json:
        print_json(report)
    else:
        console().print(full_view(report))


def _fraction_done(report: Report) -> float | None:
    """Unknown for a run that goes on until it converges."""
    budget, spent = report.budget, report.spent
    pairs = ((spent.trials, budget.trials), (spent.seconds, budget.seconds))
    return max((min((used or 0) / limit, 1) for used, limit in pairs if limit), default=None)


class _Progress(Listener):
    def __init__(self, live: Live | None) -> None:
        self.live = live
        self.next_line = 0.0

    def note(self, text: str) -> None:
        print(f"note: {text}", file=sys.stderr)

    def progress(self, report: Report) -> None:
        done = _fraction_done(report)
        status = f"{report.spent.seconds:.0f} s" + ("" if done is None else f" ({done:.0%})")
        status += f", {headline(report)}"
        if self.live:
            # The tasks that matter most, in the model's order, as many as the terminal holds.
            by_time = sorted(report.tasks, key=lambda task: -task.weight * (task.latency_us or 0))
            shown = by_time[: max(self.live.console.height - 5, 1)]
            tasks = _task_table(report, [task for task in report.tasks if task in shown])
            # On its own, the bar does not end its line.
            bar = Padding(ProgressBar(1, done or 0, pulse=done is None), 0)
            self.live.update(Group(tasks, bar, status), refresh=True)
        elif time.monotonic() >= self.next_line:
            print(status, file=sys.stderr)
            self.next_line = time.monotonic() + PLAIN_INTERVAL_S


@contextmanager
def watching(
    if_interrupted: str = "finished trials are in the log, and `gfxtune resume` goes on",
) -> Iterator[Listener]:
    """Progress on stderr: a live table on a terminal, and a line now and then elsewhere."""
    errors = console(stderr=True)
    try:
        if errors.is_terminal:
            with Live(console=errors, transient=True, auto_refresh=False) as live:
                yield _Progress(live)
        else:
            yield _Progress(None)
    except KeyboardInterrupt:
        print(f"interrupted; {if_interrupted}", file=sys.stderr)
        raise

"""A run as text: its report, and its progress while it is tuned."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar

from tuner.cli.common import console, print_json
from tuner.cli.task_table import nodes_table, task_table
from tuner.job.listener import Listener
from tuner.job.report import Report

PLAIN_INTERVAL_S = 10


def basis(report: Report) -> str:
    return "measured" if report.measured else "estimated"


def headline(report: Report) -> str:
    solved = sum(task.latency_us is not None for task in report.tasks)
    total = f"{solved} of {len(report.tasks)} tasks have a result so far"
    if report.latency_us is not None:
        total = f"{report.latency_us:.1f} us {basis(report)} in total"
    return f"{report.gpu} ({report.arch}): {total}, after {report.trials} trials"


def _counts(by_cause: dict[str, int]) -> str:
    return ", ".join(f"{cause} {count}" for cause, count in by_cause.items())


def _closing_lines(report: Report) -> Iterator[str]:
    yield headline(report)
    if report.rejected:
        yield f"as usual, candidates beyond a limit were left out: {_counts(report.rejected)}"
    if report.failed:
        yield f"trials that gave no usable kernel: {_counts(report.failed)}"
    if report.stopped:
        yield f"run {report.run} stopped: {report.stopped}"
    else:
        yield f"run {report.run} is not finished: `gfxtune resume` goes on"


def print_report(report: Report, as_json: bool, in_full: bool = False) -> None:
    """`in_full` folds no task away, and lists every node."""
    if as_json:
        print_json(report)
        return
    output = console()
    has_nodes = any(task.nodes for task in report.tasks)
    row_count = sum(in_full or not task.in_tail for task in report.tasks)
    output.print(task_table(report, row_count, output), "")
    if in_full and has_nodes:
        output.print(nodes_table(report), "")
    elif has_nodes or row_count < len(report.tasks):
        output.print("`gfxtune show --all` lists every task, and the model's nodes in each")
    output.print(*_closing_lines(report), sep="\n")


def _status(report: Report) -> str:
    done = "" if report.progress is None else f" ({report.progress:.0%})"
    return f"{report.spent.seconds:.0f} s{done}, {headline(report)}"


class Progress(Listener):
    def __init__(self, live: Live | None) -> None:
        self._live = live
        self._next_line = 0.0
        self._last_line: str | None = None

    def note(self, text: str) -> None:
        print(f"note: {text}", file=sys.stderr)

    def progress(self, report: Report) -> None:
        if self._live:
            output = self._live.console
            tasks = task_table(report, max(output.height - 6, 1), output)
            bar = ProgressBar(1, report.progress or 0, pulse=report.progress is None)
            # On its own, the bar does not end its line.
            self._live.update(Group(tasks, Padding(bar, 0), _status(report)), refresh=True)
        elif time.monotonic() >= self._next_line:
            self._print_status(report)

    def finish(self, report: Report) -> None:
        """Lines stay where they are printed, so the last must not be an outdated one."""
        if self._last_line not in (None, _status(report)):
            self._print_status(report)

    def _print_status(self, report: Report) -> None:
        self._last_line = _status(report)
        self._next_line = time.monotonic() + PLAIN_INTERVAL_S
        print(self._last_line, file=sys.stderr)


@contextmanager
def watching(
    if_interrupted: str = "finished trials are in the log, and `gfxtune resume` goes on",
) -> Iterator[Progress]:
    """Progress on stderr: a live table on a terminal, and a line now and then elsewhere."""
    errors = console(stderr=True)
    try:
        if errors.is_terminal:
            with Live(console=errors, transient=True, auto_refresh=False) as live:
                yield Progress(live)
        else:
            yield Progress(None)
    except KeyboardInterrupt:
        print(f"interrupted; {if_interrupted}", file=sys.stderr)
        raise

"""The task table in a terminal: the slowest tasks first, with the columns that fit."""

import sys

from rich.console import Console
from rich.table import Table

from tuner.cli.common import table
from tuner.job.report import Report, TaskReport, slowest_first

_NUMBERS = "share", "uses", "us", "GFLOPS", "roofline", "trials"
_EXPENDABLE = "nodes", "GFLOPS", "trials", "strategy"
"""In the order in which a narrow terminal loses them."""
_ESTIMATED_HEADERS = {"us": "estimated us", "GFLOPS": "est. GFLOPS"}
_MEASURED_HEADERS = {"us": "measured us"}

Row = dict[str, object]
"""By column."""


def _row(task: TaskReport) -> Row:
    row: Row = {"task": task.name, "uses": task.weight, "trials": task.trials}
    if task.nodes:
        first, *others = task.nodes
        row["nodes"] = f"{first} +{len(others)}" if others else first
    if not task.latency_us:
        return row | {"share": "-", "us": "-"}
    return row | {
        "share": f"{task.share:.1%}" if task.share else "-",
        "us": f"{task.latency_us:.1f}",
        "GFLOPS": f"{task.flops / task.latency_us / 1e3:.0f}",
        "roofline": f"{task.roofline_ratio:.1f}x" if task.roofline_ratio else "-",
        "strategy": task.strategy,
    }


def _tail_row(tail: list[TaskReport]) -> Row:
    shares = [task.share for task in tail if task.share is not None]
    return {
        "task": f"{len(tail)} more tasks",
        "share": f"{sum(shares):.1%}" if shares else "-",
        "uses": sum(task.weight for task in tail),
        "trials": sum(task.trials for task in tail),
    }


def task_table(report: Report, row_count: int, output: Console) -> Table:
    """With a row each for so many tasks, and one for all others."""
    ranked = slowest_first(report.tasks)
    rows = [_row(task) for task in ranked[:row_count]]
    if tail := ranked[row_count:]:
        rows.append(_tail_row(tail))
    headers = _MEASURED_HEADERS if report.measured else _ESTIMATED_HEADERS
    columns = ["task", *_NUMBERS, "strategy"]
    if any(task.nodes for task in ranked):
        columns.append("nodes")

    def built() -> Table:
        return table(
            [headers.get(column, column) for column in columns],
            ([row.get(column, "") for column in columns] for row in rows),
            numbers=range(1, 1 + sum(column in _NUMBERS for column in columns)),
        )

    unlimited = output.options.update_width(sys.maxsize)
    for expendable in _EXPENDABLE:
        if output.measure(built(), options=unlimited).maximum <= output.width:
            break
        columns = [column for column in columns if column != expendable]
    return built()


def nodes_table(report: Report) -> Table:
    rows = [(task.name, "\n".join(task.nodes)) for task in slowest_first(report.tasks)]
    return table(("task", "nodes"), rows, numbers=range(0))

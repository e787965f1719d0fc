"""Tuning curves: in the terminal, as a picture, and as a table."""

import csv
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from itertools import cycle
from pathlib import Path

import numpy as np

from logs.records import CurvePoint
from tuner.cli.sources import Source
from tuner.cli.views import basis
from tuner.errors import InputError, writing

_COLUMNS, _ROWS = 60, 12
_MARKS = "*+x#%"
_WHOLE_MODEL_MARK = "O"
_WHOLE_MODEL = "the whole model, measured"
_AXIS_FIELDS = {"trials": "trial", "time": "seconds"}
_AXIS_UNITS = {"trials": "trials", "time": "s"}


@dataclass(frozen=True)
class Curve:
    name: str
    subject: str
    basis: str
    points: Sequence[CurvePoint]

    @staticmethod
    def of(source: Source, run: int | None) -> "Curve":
        report = source.show(run=run)
        return Curve(
            name=f"run {report.run} of {source}",
            subject=f"{Path(report.model).name} on {report.gpu}",
            basis=basis(report),
            points=source.replay(run=report.run),
        )

    @property
    def label(self) -> str:
        return f"{self.name}, {self.subject}: {self.basis} latency"

    def series(self, by: str, value: str = "latency_us") -> tuple[list[float], list[float]]:
        known = [point for point in map(asdict, self.points) if point.get(value) is not None]
        return [point[_AXIS_FIELDS[by]] for point in known], [point[value] for point in known]


def terminal_curves(curves: Sequence[Curve], by: str) -> str:
    series = [curve.series(by) for curve in curves]
    whole_xs, whole_ys = curves[0].series(by, "whole_model_us")
    all_xs = [x for xs, _ in series for x in xs]
    all_ys = [y for _, ys in series for y in ys] + whole_ys
    left, right, bottom, top = min(all_xs), max(all_xs), min(all_ys), max(all_ys)
    canvas = np.full((_ROWS if top > bottom else 1, _COLUMNS), " ")

    def draw(x: float, y: float, mark: str) -> None:
        row = round((top - y) / (top - bottom or 1) * (_ROWS - 1))
        canvas[row, round((x - left) / (right - left or 1) * (_COLUMNS - 1))] = mark

    legend = []
    for curve, (xs, ys), mark in zip(curves, series, cycle(_MARKS)):
        legend.append(f"{mark} {curve.label}, us")
        for x in np.linspace(xs[0], xs[-1], 2 * _COLUMNS) if xs else ():
            draw(x, ys[bisect_right(xs, x) - 1], mark)
    for x, y in zip(whole_xs, whole_ys, strict=True):
        draw(x, y, _WHOLE_MODEL_MARK)
    if whole_ys:
        legend.append(f"{_WHOLE_MODEL_MARK} {_WHOLE_MODEL}")
    heights = np.linspace(top, bottom, len(canvas))
    lines = [f"{y:10.1f} |{''.join(row)}".rstrip() for y, row in zip(heights, canvas, strict=True)]
    start, end = (f"{x:.0f} {_AXIS_UNITS[by]}" for x in (left, right))
    axis = [" " * 11 + "+" + "-" * _COLUMNS, " " * 12 + start + end.rjust(_COLUMNS - len(start))]
    return "\n".join([*legend, *lines, *axis])


def write_tsv(curves: Sequence[Curve], path: Path) -> None:
    record = curves[0].points[0] if curves[0].points else CurvePoint
    columns = [*(field.name for field in fields(record)), "basis", "curve"]
    with writing(path), path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter="\t", lineterminator="\n")
        writer.writeheader()
        for curve in curves:
            about = {"basis": curve.basis, "curve": curve.name}
            writer.writerows(asdict(point) | about for point in curve.points)


def write_plot(curves: Sequence[Curve], by: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for curve in curves:
        axes.step(*curve.series(by), where="post", label=curve.label)
    whole_xs, whole_ys = curves[0].series(by, "whole_model_us")
    if whole_ys:
        axes.plot(whole_xs, whole_ys, "ko", label=_WHOLE_MODEL)
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    axes.set(xlabel=_AXIS_UNITS[by], ylabel="µs")
    axes.grid(alpha=0.3)
    try:
        with writing(path):
            figure.savefig(path, dpi=120, format=path.suffix[1:] or "png")
    except ValueError as error:
        raise InputError(f"cannot write {path}: {error}") from error

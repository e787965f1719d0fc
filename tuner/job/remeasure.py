"""Holds a tuning curve against the real thing: the whole model, as it stood at some points."""

from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from gfxtune_runtime.bundle import Bundle, variants_of
from gfxtune_runtime.devices import device_for
from gfxtune_runtime.gpu_model import GpuModel
from logs.curve import points_by_row
from logs.records import CurvePoint, Run
from logs.store import Log
from tuner.benching.latency import bench
from tuner.errors import InputError
from tuner.exporting.writer import BundleWriter
from tuner.job.opening import reopened
from tuner.job.workload import workload_of_run
from tuner.measure.exclusion import sole_use

MEASURED_POINTS = 6


@dataclass(frozen=True)
class MeasuredPoint(CurvePoint):
    whole_model_us: float | None
    """Measured; None at the points in between."""


def measured_curve(log: Log, run: Run, device: str | None) -> list[MeasuredPoint]:
    device_for(run.setup.arch, device)
    with TemporaryDirectory() as scratch:
        workload = workload_of_run(reopened(run, None), run, note=lambda _: None)
        points = points_by_row(log, run)
        folder = Path(scratch) / "bundle"
        if not workload.is_that_of(run):
            raise InputError(
                "the compiler has changed since this run, so its kernels cannot be run again"
            )
        writer = BundleWriter(workload.graphs, log, run)

        def latency_us(bundle: Bundle) -> float:
            with closing(GpuModel([bundle], device)) as loaded, sole_use(loaded.device):
                return bench(loaded).latency_us

        def whole_model_us(row: int) -> float:
            writer.write(folder, log.winners(run, row), compilers=None)
            return sum(map(latency_us, variants_of(folder)))

        chosen = set(np.linspace(0, len(points) - 1, MEASURED_POINTS).round())
        return [
            MeasuredPoint(
                **asdict(point), whole_model_us=whole_model_us(row) if number in chosen else None
            )
            for number, (row, point) in enumerate(points.items())
        ]

"""gfxtune's Python API. Each function imports only what it needs: `load` takes no TVM."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import gfxtune_runtime
from tuner.errors import GfxtuneError, InputError, writing
from tuner.job.listener import Listener
from tuner.options import StrPath, TuningOptions, listing_options

if TYPE_CHECKING:
    from gfxtune_runtime.gpu_model import GpuModel
    from logs.merging import Merged
    from logs.pruning import Pruned
    from logs.records import CurvePoint
    from tuner.benching.latency import Benchmark
    from tuner.daemon.client import Client
    from tuner.emulator.cpu_model import CpuModel
    from tuner.frontend.interface import Model
    from tuner.job.report import Report

__all__ = [
    "GfxtuneError",
    "InputError",
    "bench",
    "connect",
    "export",
    "load",
    "merge",
    "prune",
    "replay",
    "resume",
    "show",
    "tune",
]

DEFAULT_LOG = "gfxtune.db"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8765
DEFAULT_SERVER = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


@listing_options
def tune(
    model: StrPath | Model,
    *,
    ray: str | None = None,
    log: StrPath = DEFAULT_LOG,
    listener: Listener | None = None,
    export: StrPath | None = None,
    **options: Unpack[TuningOptions],
) -> Report:
    """Tunes an ONNX file, a built-in model or another front end's: by estimate for `target`, or
    else on `device`. `inputs` are real ones, by name or in an .npz file, for the shapes, checks
    and precision. `export` names a folder to write the bundle to at the end."""
    started = time.monotonic()  # The imports count against the budget too.
    from tuner.job import lifecycle
    from tuner.job.context import Context
    from tuner.job.request import Request

    context = Context(log, listener or Listener(), ray, started)
    folder = None if export is None else Path(export)
    return lifecycle.tune(model, Request.of(options), context, folder)


def resume(
    *,
    trials: int | None = None,
    time_s: float | None = None,
    run: int | None = None,
    ray: str | None = None,
    log: StrPath = DEFAULT_LOG,
    listener: Listener | None = None,
    model: StrPath | Model | None = None,
) -> Report:
    """Continues a run, by default the latest, to its budget, to which `trials` or `time_s` adds.
    `model` is by default the file that the run names."""
    started = time.monotonic()
    from tuner.job import lifecycle
    from tuner.job.context import Context
    from tuner.job.request import budget_of

    context = Context(log, listener or Listener(), ray, started)
    return lifecycle.resume(run, budget_of(trials, time_s), context, model)


def show(*, log: StrPath = DEFAULT_LOG, run: int | None = None) -> Report:
    """Where a run stands; by default, the latest."""
    from tuner.job.report import reading_log, report_of

    with reading_log(log) as opened:
        return report_of(opened, opened.run(run))


def replay(
    *,
    log: StrPath = DEFAULT_LOG,
    run: int | None = None,
    measure: bool = False,
    device: str | int | None = None,
) -> Sequence[CurvePoint]:
    """A run's tuning curve. With `measure`, the whole model is timed at some of its points."""
    from logs.curve import curve
    from tuner.job.report import reading_log

    with reading_log(log) as opened:
        if not measure:
            return curve(opened, opened.run(run))
        from tuner.job.remeasure import measured_curve
        from tuner.job.stored import intact_run

        spec = None if device is None else str(device)
        return measured_curve(opened, intact_run(opened, run), spec)


def export(
    folder: StrPath,
    *,
    run: int | None = None,
    log: StrPath = DEFAULT_LOG,
    listener: Listener | None = None,
    model: StrPath | Model | None = None,
) -> Report:
    """Writes a run's winners as a bundle; by default, the latest's. `model` is by default the
    file that the run names."""
    from tuner.job import lifecycle
    from tuner.job.context import Context

    return lifecycle.export(Path(folder), run, Context(log, listener or Listener()), model)


def connect(server: str = DEFAULT_SERVER, token: str | None = None) -> Client:
    """A daemon, with `submit`, `wait`, `show`, `export` and so on."""
    from tuner.daemon.client import Client

    return Client(server, token)


def merge(*sources: StrPath, log: StrPath = DEFAULT_LOG) -> list[Merged]:
    """Adds what other logs know to `log`, which is made if need be. They stay as they are."""
    from logs import merging
    from tuner.job.report import reading_log, using_log

    with ExitStack() as stack:
        opened = [stack.enter_context(reading_log(source)) for source in sources]
        target = stack.enter_context(using_log(log, create=True))
        return [merging.merge(source, target) for source in opened]


def prune(*, log: StrPath = DEFAULT_LOG) -> Pruned:
    """Drops all that no winner, count or curve needs."""
    from logs import pruning
    from tuner.job.report import using_log

    with using_log(log) as opened:
        return pruning.prune(opened)


def load(
    folder: StrPath, *, device: str | int | None = None, cpu: bool = False
) -> GpuModel | CpuModel:
    """A bundle as a function from named arrays to named arrays."""
    if not cpu:
        return gfxtune_runtime.load(folder, device=device)
    if device is not None:
        raise InputError("give a device, or ask for the CPU, but not both")
    from gfxtune_runtime.bundle import variants_of
    from tuner.emulator.cpu_model import CpuModel

    return CpuModel(variants_of(Path(folder)))


def bench(
    folder: StrPath,
    *,
    device: str | int | None = None,
    trace: StrPath | None = None,
    against: str | None = None,
    model: StrPath | None = None,
    log: StrPath = DEFAULT_LOG,
) -> Benchmark:
    """A bundle's latency on a GPU. `trace` names a file for each kernel's share, for Perfetto.
    `against` names a library to time on `model`, which is by default that of the latest run."""
    from gfxtune_runtime.bundle import Bundle
    from gfxtune_runtime.gpu_model import GpuModel
    from tuner.benching.latency import bench
    from tuner.benching.trace import write_trace
    from tuner.measure.exclusion import sole_use

    bundle = Bundle(Path(folder))
    if against is not None:
        from tuner.peers.comparison import job_for, time_peer

        job = job_for(against, bundle, None if model is None else str(model), log)
    loaded = GpuModel([bundle], None if device is None else str(device))
    with sole_use(loaded.device):
        with closing(loaded):
            result = bench(loaded)
            if trace is not None:
                with writing(trace):
                    write_trace(loaded, result.latency_us, Path(trace))
        if against is None:
            return result
        return replace(result, peer=time_peer(against, job, loaded.device))

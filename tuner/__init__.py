"""gfxtune's Python API. Each function imports only what it needs: `load` takes no TVM."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gfxtune_runtime
from tuner.errors import GfxtuneError, InputError, writing
from tuner.job.listener import Listener

if TYPE_CHECKING:
    from gfxtune_runtime.gpu_model import GpuModel
    from logs.merging import Merged
    from logs.pruning import Pruned
    from logs.records import CurvePoint
    from tuner.benching.latency import Benchmark
    from tuner.daemon.client import Client
    from tuner.emulator.cpu_model import CpuModel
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
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8765
DEFAULT_SERVER = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
StrPath = str | PathLike[str]


def tune(
    model: StrPath,
    *,
    target: StrPath | None = None,
    device: str | int | None = None,
    shapes: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None = None,
    inputs: StrPath | Mapping[str, Any] | None = None,
    dtype: str | None = None,
    max_threads: int | None = None,
    trials: int | None = None,
    time_s: float | None = None,
    strategy: str | None = None,
    seed: int = 0,
    schedules: StrPath | None = None,
    ray: str | None = None,
    log: StrPath = DEFAULT_LOG,
    listener: Listener | None = None,
) -> Report:
    """Tunes an ONNX file or a built-in model: by estimate for `target`, or else on `device`.
    `inputs` are real ones, by name or in an .npz file, for the shapes, checks and precision."""
    started = time.monotonic()  # The imports count against the budget too.
    from tuner.job import lifecycle
    from tuner.job.options import Options, budget_of
    from tuner.job.sample import Sample

    options = Options.of(
        target=target,
        device=device,
        shapes=shapes,
        dtype=dtype,
        max_threads=max_threads,
        strategy=strategy,
        seed=seed,
        schedules=schedules,
    )
    context = lifecycle.Context(log, listener or Listener(), ray, started)
    sample = None if inputs is None else Sample.of(inputs)
    return lifecycle.tune(str(model), options, budget_of(trials, time_s), context, sample)


def resume(
    *,
    trials: int | None = None,
    time_s: float | None = None,
    run: int | None = None,
    ray: str | None = None,
    log: StrPath = DEFAULT_LOG,
    listener: Listener | None = None,
) -> Report:
    """Continues a run, by default the latest, to its budget, to which `trials` or `time_s` adds."""
    started = time.monotonic()
    from tuner.job import lifecycle
    from tuner.job.options import budget_of

    context = lifecycle.Context(log, listener or Listener(), ray, started)
    return lifecycle.resume(run, budget_of(trials, time_s), context)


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
) -> Report:
    """Writes a run's winners as a bundle; by default, the latest's."""
    from tuner.job import lifecycle

    return lifecycle.export(Path(folder), run, lifecycle.Context(log, listener or Listener()))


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

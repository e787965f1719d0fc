"""Times a whole model."""

import time
from dataclasses import dataclass

import numpy as np

from gfxtune_runtime.gpu_model import GpuModel

BUDGET_S = 0.5
MIN_SAMPLES, MAX_SAMPLES = 5, 500


@dataclass(frozen=True)
class PeerTime:
    name: str
    version: str
    latency_us: float


@dataclass(frozen=True)
class Benchmark:
    gpu: str
    measured: bool
    samples: int
    latency_us: float
    """The median between device events around the kernels, with the input already on the GPU."""
    p10_us: float
    p90_us: float
    call_us: float
    """The median of whole calls from Python, copies included."""
    launches: int
    graph: bool
    peer: PeerTime | None = None


def bench(model: GpuModel) -> Benchmark:
    """Of a model with one set of shapes."""
    (variant,) = model.variants
    inputs, _ = variant.bundle.self_check()

    def call_us() -> float:
        started = time.perf_counter()
        model(**inputs)
        return (time.perf_counter() - started) * 1e6

    samples = int(np.clip(BUDGET_S * 1e6 / call_us(), MIN_SAMPLES, MAX_SAMPLES))
    calls_us = [call_us() for _ in range(samples)]
    low, middle, high = np.percentile(
        model.stream.time_us(variant.kernels, variant.kernels, samples), [10, 50, 90]
    )
    return Benchmark(
        gpu=model.device.name,
        measured=True,
        samples=samples,
        latency_us=float(middle),
        p10_us=float(low),
        p90_us=float(high),
        call_us=float(np.median(calls_us)),
        launches=len(variant.launches),
        graph=variant.uses_graph,
    )

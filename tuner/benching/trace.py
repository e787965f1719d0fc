"""Each kernel's share of a model's time, in the Trace Event format that Perfetto opens."""

import json
from pathlib import Path
from statistics import median

import numpy as np

from gfxtune_runtime.gpu_model import GpuModel
from gfxtune_runtime.gpu_variant import GpuVariant

BUDGET_S = 3
MIN_SAMPLES, MAX_SAMPLES = 3, 31


def _ends_us(variant: GpuVariant, samples: int) -> list[float]:
    """Times ever longer beginnings of the model, since an event between two kernels would cost
    as much as a small one of them."""
    stream = variant.stream
    ends = []
    for count in range(1, len(variant.launches) + 1):
        with stream.scope():
            beginning = stream.graph(variant.launches[:count])
            ends.append(median(stream.time_us(beginning, variant.kernels, samples)))
    return [float(end) for end in np.maximum.accumulate(ends)]


def write_trace(model: GpuModel, latency_us: float, path: Path) -> None:
    (variant,) = model.variants
    affordable = BUDGET_S * 1e6 / (latency_us * len(variant.launches))
    ends = _ends_us(variant, int(np.clip(affordable, MIN_SAMPLES, MAX_SAMPLES)))
    track = {"pid": 1, "tid": 1}
    events = [{"ph": "M", "name": "process_name", "args": {"name": model.device.name}, **track}]
    for launch, start, end in zip(model.manifest.launches, [0, *ends], ends, strict=False):
        details = {"kernel": launch.kernel, "grid": launch.grid[0], "block": launch.block[0]}
        # Whole nanoseconds, or rounding would make neighbours overlap.
        start, end = round(start, 3), round(end, 3)
        span = {"ts": start, "dur": round(end - start, 3)}
        events.append({"ph": "X", "name": launch.task, "args": details, **span, **track})
    path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))

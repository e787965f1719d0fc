"""PyTorch at its best: the library's benchmark mode, the better layout, one graph, no TF32."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from gfxtune_runtime.devices import AttachedGpu
from tuner.errors import InputError
from tuner.peers.comparison import Job
from tuner.peers.torch_model import TorchModel, simplified

LAYOUTS = torch.contiguous_format, torch.channels_last

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch.set_grad_enabled(False)


def _captured(function: Callable[[], Any]) -> Any:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def graph_us(
    function: Callable[[], Any], samples: int = 100, lead_in: Callable[[], Any] | None = None
) -> float:
    """The median between device events around a replay, as `gfxtune bench` times a bundle."""
    graph = _captured(function)
    before = _captured(lead_in) if lead_in else graph
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(samples)]
    for start, stop in pairs:
        before.replay()
        start.record()
        graph.replay()
        stop.record()
    torch.cuda.synchronize()
    return float(median(start.elapsed_time(stop) for start, stop in pairs)) * 1000


def latency_us(job: Job, device: AttachedGpu) -> float:
    if not (torch.version.hip if device.backend == "hip" else torch.version.cuda):
        raise InputError(f"PyTorch {torch.__version__} was not built for {device.name}")
    torch.cuda.set_device(device.index)
    graph = simplified(job.opened(), {name: x.shape for name, x in job.inputs.items()})

    def in_layout(layout: Any) -> float:
        model = TorchModel(graph, "cuda", getattr(torch, job.precision), layout)
        inputs = {name: model.tensor(array) for name, array in job.inputs.items()}
        results = model(inputs).items()
        job.require_same_work("PyTorch", {name: x.float().cpu().numpy() for name, x in results})
        return graph_us(lambda: model(inputs))

    return min(map(in_layout, LAYOUTS))

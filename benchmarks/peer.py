"""PyTorch at its best, as the peer: the better of eager and `torch.compile`, as one CUDA graph.

Both have their batch norms folded and cuDNN's benchmark mode on. Eager takes an image in either
layout. `torch.compile` is Inductor with frozen weights, on channels-last.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.fx.experimental.optimization import fuse

from benchmarks.networks import Network
from tuner.measure.timing import REPEATS
from tuner.peers.with_torch import LAYOUTS, graph_us

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


def inputs_on(device: str, network: Network, dtype: str) -> list[Any]:
    return [x.to(device, DTYPES[dtype] if x.is_floating_point() else None) for x in network.inputs]


def module_on(device: str, network: Network, dtype: str) -> Any:
    module = copy.deepcopy(network.module)
    if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in module.modules()):
        module = fuse(module)
    return module.to(device, DTYPES[dtype])


def forms_on(
    device: str, network: Network, dtype: str, compiles: bool
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The ways to run the network, by name."""
    module, inputs = module_on(device, network, dtype), inputs_on(device, network, dtype)
    yield "eager", partial(module, *inputs)
    if network.takes_an_image:
        module = copy.deepcopy(module).to(memory_format=torch.channels_last)
        inputs = [image.contiguous(memory_format=torch.channels_last) for image in inputs]
        yield "eager_nhwc", partial(module, *inputs)
    if compiles:
        torch.compiler.reset()
        yield "compiled", partial(torch.compile(module, options={"freezing": True}), *inputs)


@contextmanager
def with_tf32() -> Iterator[None]:
    """Lets PyTorch round fp32 operands to ten bits of mantissa, which we never do."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def network_us(network: Network, dtype: str, compiles: bool) -> dict[str, float]:
    """Of each form."""
    return {name: graph_us(run) for name, run in forms_on("cuda", network, dtype, compiles)}


def copy_gbps() -> float:
    """Counting the bytes read and the bytes written."""
    source = torch.randn(1 << 28, device="cuda")
    target = torch.empty_like(source)
    copies = lambda: target.copy_(source), lambda: torch.neg(source, out=target)
    return float(2 * source.nbytes / min(graph_us(copy, 10) for copy in copies) / 1000)


@cache
def _sample_overhead_us() -> float:
    """What the events and the start of a graph add to a sample."""
    counter = torch.zeros(1, device="cuda")
    short = graph_us(lambda: counter.add_(1))
    long = graph_us(lambda: [counter.add_(1) for _ in range(REPEATS + 1)])
    return max(short - (long - short) / REPEATS, 0)


def _layer_us(form: Callable[[Any], Any], weight: Any, evicted_bytes: int) -> float:
    """As we time a task: warm activations, and for each launch its own weights, evicted."""
    first, *others = (weight.clone() for _ in range(REPEATS + 1))
    filler = torch.zeros(evicted_bytes // 4, device="cuda")
    lead_in = (lambda: (filler.sum(), form(first))) if evicted_bytes else None
    sample_us = graph_us(lambda: [form(own) for own in others], 10, lead_in)
    return (sample_us - _sample_overhead_us()) / REPEATS


def convolution_us(
    image: Sequence[int],
    kernel: Sequence[int],
    stride: int,
    pad: int,
    residual: bool,
    relu: bool,
    dtype: str,
    evicted_bytes: int,
) -> float:
    """With bias; in either layout, as separate operators or as cuDNN's fused one."""
    groups = image[1] // kernel[1]
    geometry = [stride] * 2, [pad] * 2, [1, 1], groups

    def in_layout(layout: Any) -> float:
        x, weight = (
            torch.randn(*s, device="cuda").to(DTYPES[dtype], memory_format=layout)
            for s in (image, kernel)
        )
        bias = torch.randn(kernel[0], device="cuda", dtype=DTYPES[dtype])
        z = torch.conv2d(x, weight, bias, *geometry)

        def separate(w: Any) -> Any:
            y = torch.conv2d(x, w, bias, *geometry)
            y = y.add_(z) if residual else y
            return y.relu_() if relu else y

        def fused(w: Any) -> Any:
            if residual:
                return torch.cudnn_convolution_add_relu(x, w, z, 1, bias, *geometry)
            return torch.cudnn_convolution_relu(x, w, bias, *geometry)

        forms = [separate, fused] if relu and groups == 1 and torch.version.cuda else [separate]
        return min(_layer_us(form, weight, evicted_bytes) for form in forms)

    return min(map(in_layout, LAYOUTS))


def linear_us(rows: int, depth: int, columns: int, dtype: str, evicted_bytes: int = 0) -> float:
    """With the weights stored either way round."""
    shapes = (rows, depth), (columns, depth), (depth, columns), (columns,)
    x, by_column, by_depth, bias = (
        torch.randn(*s, device="cuda", dtype=DTYPES[dtype]) for s in shapes
    )
    return min(
        _layer_us(lambda w: torch.addmm(bias, x, w), weight, evicted_bytes)
        for weight in (by_column.T, by_depth)
    )

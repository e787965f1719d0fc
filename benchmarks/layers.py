"""Single layers: as ONNX models for us, and as PyTorch calls for the peer."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strategies.tasks.expression import Load, Op, find_in, largest_load
from strategies.tasks.index import volume
from strategies.tasks.task import Contraction, Task

Layer = tuple[int, ...]
"""A matmul is (rows, depth, columns); a square convolution with bias, ReLU and "same" padding is
(batch, size, inputs, outputs, kernel, stride, groups)."""


def layer_model(layers: Sequence[Layer], dtype: str) -> onnx.ModelProto:
    """The layers side by side. Images are NHWC, as they are inside a network."""
    random, code = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes, weights, inputs, outputs = [], [], [], []
    for n, layer in enumerate(layers):
        x, w, b, y = (f"{role}{n}" for role in "xwby")
        if len(layer) == 3:
            shape, kernel, fan_in, columns = list(layer[:2]), list(layer[1:]), layer[1], layer[2]
            nodes.append(helper.make_node("Gemm", [x, w, b], [y]))
        else:
            batch, size, channels, columns, taps, stride, groups = layer
            shape, kernel = [batch, size, size, channels], [columns, channels // groups, taps, taps]
            fan_in, pads, strides = math.prod(kernel[1:]), [(taps - 1) // 2] * 4, [stride] * 2
            nodes += [
                helper.make_node("Transpose", [x], [f"{x}t"], perm=[0, 3, 1, 2]),
                helper.make_node(
                    "Conv", [f"{x}t", w, b], [f"{y}c"], pads=pads, strides=strides, group=groups
                ),
                helper.make_node("Relu", [f"{y}c"], [f"{y}r"]),
                helper.make_node("Transpose", [f"{y}r"], [y], perm=[0, 2, 3, 1]),
            ]
        for name, sizes in ((w, kernel), (b, [columns])):
            values = random.standard_normal(sizes, np.float32) / math.sqrt(fan_in)
            weights.append(numpy_helper.from_array(values.astype(dtype), name))
        inputs.append(helper.make_tensor_value_info(x, code, shape))
        outputs.append(helper.make_tensor_value_info(y, code, None))
    graph = helper.make_graph(nodes, "layers", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def peer_layer_us(task: Task, dtype: str, evicted_bytes: int) -> float | None:
    """PyTorch on a task that is a matmul, or a square convolution with "same" padding."""
    from benchmarks import peer

    body = task.body
    if not isinstance(body, Contraction):
        return None
    groups, rows, columns, depth = body.sizes
    if len(body.depth) == 1:
        return peer.linear_us(rows, depth, columns, dtype, evicted_bytes) if groups == 1 else None
    if len(body.rows) != 3 or len(body.depth) != 3:
        return None
    (batch, side, _), (taps, _, channels) = (
        [a.extent for a in axes] for axes in (body.rows, body.depth)
    )
    pixels = task.buffers[largest_load(body.left).buffer].size // (
        batch * channels * volume(body.batch)
    )
    size = math.isqrt(pixels)
    image, kernel = [batch, channels * groups, size, size], [columns * groups, channels, taps, taps]
    residual = any(not task.buffers[load.buffer].constant for load in find_in(body.values, Load))
    relu = any(op.name == "max" for op in find_in(body.values, Op))
    return peer.convolution_us(
        image, kernel, round(size / side), (taps - 1) // 2, residual, relu, dtype, evicted_bytes
    )

"""How large a model may be."""

import math

import onnx

from hwparams.dtypes import DTYPES
from hwparams.validation import size_check
from strategies.tasks.expression import find_in
from strategies.tasks.index import Index
from strategies.tasks.task import Task
from tuner.errors import InputError

MAX_NODES = 50_000
MAX_WEIGHT_BYTES = 16 << 30
MAX_FILE_BYTES = 2**31 - 1
"""Protobuf's own limit; larger models keep their weights in other files."""


def require_size(name: str, elements: int, element_bits: int = 8) -> None:
    if (check := size_check(elements, element_bits)).broken:
        name = name.partition("\0")[0]
        raise InputError(f"the tensor {name!r} has too many {check.message}")


def require_addressable(task: Task, name: str) -> None:
    """`name` is what the user's model calls its result."""
    for buffer in task.buffers.values():
        require_size(name, buffer.size, DTYPES[buffer.dtype].bits)
    # A view may be larger than what it is a view of.
    for index in find_in(task.body.expressions, Index):
        require_size(name, index.high - index.low)


def require_within_limits(graph: onnx.GraphProto) -> None:
    """From what the graph declares, before any external weight is read."""
    if len(graph.node) > MAX_NODES:
        raise InputError(f"the model has {len(graph.node)} nodes (limit: {MAX_NODES})")
    weight_bytes = 0
    for tensor in graph.initializer:
        require_size(tensor.name, elements := math.prod(tensor.dims))
        weight_bytes += elements * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise InputError(
            f"the model has {weight_bytes} bytes of weights (limit: {MAX_WEIGHT_BYTES})"
        )

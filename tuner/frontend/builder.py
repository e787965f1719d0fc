"""The way in for every front end: it defines tensors here, and gets their graph of tasks.

    builder = GraphBuilder()
    x = builder.input("x", (8, 64))
    product = builder.matmul(x, builder.constant(weights))
    relu = builder.compute(product.shape, lambda *at: apply("max", product.read(at), Const(0)))
    builder.output("y", relu)
    graph = builder.graph()

A tensor is defined by its element at given coordinates, as an expression over `read`s of others.
One that only picks elements, such as a transpose, is a view and costs nothing. What depends on
constants alone is computed at once. Fusion, layout and naming happen in `graph`.
"""

from collections.abc import Callable, Sequence

import numpy as np

from strategies.tasks.dtypes import Array
from strategies.tasks.expression import Const, Reduce, apply
from strategies.tasks.index import Axis, Index
from strategies.tasks.node import Node
from tuner.frontend import contractions
from tuner.frontend.concatenation import concatenation
from tuner.frontend.constants import constant_tensor, fold_constant
from tuner.frontend.contractions import ConvolutionAttributes
from tuner.frontend.extraction import extract
from tuner.frontend.graph import Graph, Origin
from tuner.frontend.score_slices import MAX_WHOLE_ELEMENTS
from tuner.frontend.tensors import Storage, Tensor, computed, fresh_axes, reads_of


def _is_large_mask(tensor: Tensor) -> bool:
    """Whether it is square in the length, but made of what is not: of a band and a padding, say."""
    value = tensor.value
    if tensor.size <= MAX_WHOLE_ELEMENTS or not isinstance(value, Node) or value.find(Reduce):
        return False
    longest_side = max(tensor.shape)
    return all(read.tensor.size * longest_side <= tensor.size for read in reads_of(value))


class GraphBuilder:
    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []

    def input(self, name: str, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        """Row-major, as outputs are."""
        self._inputs.append(Tensor(fresh_axes(shape), dtype, "input", name=name))
        return self._inputs[-1]

    def constant(self, data: Array) -> Tensor:
        return constant_tensor(data)

    def define(
        self,
        axes: tuple[Axis, ...],
        value: Node,
        operator: str,
        dtype: str,
        storage: Storage = Storage.AS_FUSION_DECIDES,
    ) -> Tensor:
        """`value` is its element at `axes`, which come from `fresh_axes`. Tasks are named after
        their operators."""
        tensor = computed(axes, dtype, operator, value)
        tensor.storage = storage
        tensor = fold_constant(tensor)
        if storage is Storage.AS_FUSION_DECIDES and _is_large_mask(tensor):
            tensor.storage = Storage.IN_EACH_READER
        return tensor

    def compute(
        self,
        shape: Sequence[int],
        element: Callable[..., Node],
        operator: str = "compute",
        storage: Storage = Storage.AS_FUSION_DECIDES,
    ) -> Tensor:
        """`element` is called with one coordinate for each axis."""
        axes = fresh_axes(shape)
        value = element(*(axis.index for axis in axes))
        return self.define(axes, value, operator, value.kind, storage)

    def reduction(self, combine: str, shape: Sequence[int], term: Callable[..., Node]) -> Node:
        """For `compute`: the terms at all coordinates of `shape`, under add, mul, max or min."""
        axes = fresh_axes(shape)
        return Reduce(combine, axes, term(*(axis.index for axis in axes)))

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """As NumPy's."""
        leading = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        columns = right.shape[-1:] if len(right.shape) > 1 else ()
        return contractions.matmul(left, right, (*leading, *left.shape[-2:-1], *columns))

    def convolution(
        self,
        image: Tensor,
        weights: Tensor,
        shape: Sequence[int],
        attributes: ConvolutionAttributes,
        transposed: bool = False,
    ) -> Tensor:
        """NCHW by OIHW, or by IOHW if transposed. `shape` is that of the result."""
        build = contractions.transposed_convolution if transposed else contractions.convolution
        return build(image, weights, shape, attributes)

    def batch_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
    ) -> Tensor:
        """Over axis 1, as one scale and one shift for each channel."""

        def scale_of(*channel: Index) -> Node:
            deviation = apply("sqrt", apply("add", variance.read(channel), Const(epsilon)))
            return apply("div", gain.read(channel), deviation)

        def shift_of(*channel: Index) -> Node:
            scaled_mean = apply("mul", mean.read(channel), scale_of(*channel))
            return apply("sub", bias.read(channel), scaled_mean)

        def normalised(*at: Index) -> Node:
            channel = at[1:2]
            return apply("add", apply("mul", x.read(at), scale.read(channel)), shift.read(channel))

        scale = self.compute(gain.shape, scale_of, "batch_norm")
        shift = self.compute(gain.shape, shift_of, "batch_norm")
        return self.compute(x.shape, normalised, "batch_norm")

    def concatenate(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return fold_constant(concatenation(tensors, axis % len(tensors[0].shape)))

    def label(
        self,
        tensor: Tensor,
        name: str,
        layer: str,
        dtype: str = "float32",
        keeps_fp32: bool = False,
    ) -> None:
        """Says what the user's model calls the tensor, and its layer, and which type it has there.
        That goes for all that was made on the way to it since the last label, too."""
        origin, pending = Origin(name, layer, dtype, dtype, keeps_fp32), [tensor]
        while pending:
            if (tensor := pending.pop()).origin is None:
                tensor.origin = origin
                pending += [read.tensor for read in reads_of(tensor.value)]

    def output(self, name: str, tensor: Tensor, dtype: str | None = None) -> None:
        """By default in the tensor's own type."""
        axes = fresh_axes(tensor.shape)
        value = tensor.read([axis.index for axis in axes])
        self._outputs.append(Tensor(axes, dtype or tensor.dtype, "output", value, name=name))

    def graph(self) -> Graph:
        """Call it once. The graph has yet to be `lowered`."""
        return extract(self._inputs, self._outputs)

"""One node of an ONNX graph that is being written out in simpler operators."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.nodes import label_of, operator_of, result_of
from tuner.frontend.onnx_model import attributes_of

STORED = "\0stored"
"""Ends the name of a tensor that fusion must leave in memory."""


def static_shape(of: onnx.TypeProto | None) -> list[int] | None:
    if of is None or not of.tensor_type.HasField("shape"):
        return None
    dimensions = of.tensor_type.shape.dim
    is_static = all(dimension.HasField("dim_value") for dimension in dimensions)
    return [dimension.dim_value for dimension in dimensions] if is_static else None


class UnsupportedFormError(InputError):
    """A node that is valid, and that we cannot compute."""

    def __init__(self, form: str) -> None:
        super().__init__(f"unsupported operator: {form}")
        self.form = form


class Surroundings(Protocol):
    """The graph so far."""

    opset: int
    types: dict[str, onnx.TypeProto]
    small: dict[str, onnx.TensorProto]
    """The small constants."""

    def add(self, part: onnx.NodeProto | onnx.TensorProto) -> None: ...

    def value(self, name: str) -> Array | None:
        """Of a tensor of any size that depends on no input."""

    def check_indices(self, site: "Site", position: int, low: Any, high: Any) -> None:
        """Makes a call an error unless that input of the node lies in low..high."""


class Site:
    def __init__(self, node: onnx.NodeProto, graph: Surroundings) -> None:
        self.node, self.graph, self.opset, self.types = node, graph, graph.opset, graph.types
        self.attributes = attributes_of(node)
        self._stem = result_of(node)
        self._made = 0

    def refusal(self, what: str) -> InputError:
        return UnsupportedFormError(f"{operator_of(self.node)} with {what}")

    def fault(self, what: str) -> InputError:
        """For a node that is itself invalid."""
        return InputError(f"{label_of(self.node)} is invalid: {what}")

    def refuse_all_but(self, *attributes: str, **harmless: Collection[object]) -> None:
        """ONNX Runtime adds attributes to its operators without giving them a new version.
        `harmless` holds the values at which some others change nothing."""
        for name, value in self.attributes.items():
            if name not in attributes and value not in harmless.get(name, ()):
                raise self.refusal(f"the attribute {name}")

    def refuse_inputs_from(self, position: int, what: str) -> None:
        if any(self.node.input[position:]):
            raise self.refusal(what)

    def check_indices(self, position: int, low: Any, high: Any) -> None:
        """Both ends are included. Vectors of them go with the last axis of that input."""
        self.graph.check_indices(self, position, low, high)

    def input(self, position: int) -> str:
        """Empty if it is left out."""
        return self.node.input[position] if position < len(self.node.input) else ""

    def text(self, attribute: str, default: str) -> str:
        return str(self.attributes.get(attribute, default.encode()).decode(errors="replace"))

    def shape(self, name: str) -> list[int]:
        if (shape := static_shape(self.types.get(name))) is None:
            raise self.refusal("a shape that depends on the input's values, or is invalid")
        return shape

    def rank(self, name: str) -> int | None:
        shape = static_shape(self.types.get(name))
        return None if shape is None else len(shape)

    def is_empty(self, name: str) -> bool:
        return 0 in (static_shape(self.types.get(name)) or ())

    def dtype(self, name: str) -> np.dtype[Any]:
        if name not in self.types:
            raise self.refusal("an input whose type cannot be told")
        return helper.tensor_dtype_to_np_dtype(self.types[name].tensor_type.elem_type)

    def _type_name(self, name: str) -> str | None:
        """None for what is no tensor, or if it cannot be told: an earlier node is at fault."""
        is_typed = name in self.types and self.types[name].tensor_type.elem_type
        return self.dtype(name).name if is_typed else None

    def is_one_of(self, name: str, *dtypes: str) -> bool:
        return self._type_name(name) in dtypes

    def has_foreign_type(self, name: str) -> bool:
        """One that no kernel has, such as float64."""
        return self._type_name(name) not in (None, *DTYPES)

    def constant(self, name: str) -> Array | None:
        """None unless it is small, and the model fixes it."""
        small = self.graph.small
        return numpy_helper.to_array(small[name]) if name in small else None

    def value(self, position: int, what: str) -> Array | None:
        """An input that must be constant; None if it is left out or empty."""
        if not (name := self.input(position)):
            return None
        if (array := self.constant(name)) is None:
            raise self.refusal(f"{what} that the model does not fix")
        return array if array.size else None

    def whole_number(self, position: int, what: str) -> int:
        """An input that must be one constant."""
        if (array := self.value(position, what)) is None or array.size != 1:
            raise self.fault(f"{what} must be one number")
        return int(array.item())

    def axis(self, axis: int, rank: int) -> int:
        """Counted from the first."""
        if not -rank <= axis < rank:
            raise self.fault(f"it names the axis {axis} of a tensor with {rank}")
        return axis % rank

    def fresh_name(self) -> str:
        self._made += 1
        return f"{self._stem}\0{self._made}"

    def emit(self, operator: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        """Inputs are names, or else constants."""
        names = [value if isinstance(value, str) else self.literal(value) for value in inputs]
        out = out or self.fresh_name()
        self.graph.add(helper.make_node(operator, names, [out], **attributes))
        return out

    def stored(self, x: str) -> str:
        """The same values, computed once and put in memory. No float that this node stores is then
        rounded to 16 bits. `x` has at least one axis."""
        # Adding -0 changes no number, not even -0.
        return self.emit("Add", x, -np.zeros(1, self.dtype(x)), out=self.fresh_name() + STORED)

    def literal(self, value: Any) -> str:
        self.graph.add(numpy_helper.from_array(np.asarray(value), name := self.fresh_name()))
        return name

    def cast(self, name: str, dtype: Any, out: str = "") -> str:
        return self.emit("Cast", name, out=out, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reduce(self, operator: str, x: str, axes: Iterable[int], keepdims: int = 1) -> str:
        """In the form that the model's opset has."""
        numbers = np.array(list(axes), np.int64)
        if self.opset >= (13 if operator == "ReduceSum" else 18):
            return self.emit(operator, x, numbers, keepdims=keepdims)
        return self.emit(operator, x, axes=numbers.tolist() or None, keepdims=keepdims)

    def as_int64(self, name: str) -> str:
        return name if self.is_one_of(name, "int64") else self.cast(name, np.int64)

    def reshape(self, x: str, shape: Iterable[int]) -> str:
        extents = list(shape)
        return (
            x if extents == self.shape(x) else self.emit("Reshape", x, np.array(extents, np.int64))
        )

    def transpose(self, x: str, *order: int) -> str:
        return x if list(order) == sorted(order) else self.emit("Transpose", x, perm=order)

    def as_rows(self, x: str, axis: int) -> str:
        """A matrix whose rows run along that axis."""
        before, length, after = around(self.shape(x), axis)
        moved = self.transpose(self.reshape(x, [before, length, after]), 0, 2, 1)
        return self.reshape(moved, [before * after, length])

    def from_rows(self, rows: str, axis: int, shape: Sequence[int]) -> str:
        """The inverse of `as_rows`, for a result of that shape."""
        before, length, after = around(shape, axis)
        moved = self.transpose(self.reshape(rows, [before, after, length]), 0, 2, 1)
        return self.reshape(moved, shape)

    def slice(self, x: str, axis: int, start: int, end: int, step: int = 1) -> str:
        shape = self.shape(x)
        if (start, end, step) == (0, shape[axis], 1):
            return x
        return self.emit("Slice", x, [start], [end], [axis % len(shape)], [step])

    def split(self, x: str, axis: int, lengths: Sequence[int]) -> list[str]:
        if sum(lengths) != self.shape(x)[axis]:
            raise self.fault(f"an axis of {self.shape(x)[axis]} cannot hold parts of {lengths}")
        bounds = pairwise(accumulate(lengths, initial=0))
        return [self.slice(x, axis, start, end) for start, end in bounds]

    def concat(self, parts: Sequence[str], axis: int) -> str:
        return parts[0] if len(parts) == 1 else self.emit("Concat", *parts, axis=axis)

    def padded(self, x: str, axis: int, length: int, value: Any) -> str:
        """To that length, with the value at its end."""
        shape = self.shape(x)
        shape[axis] = length - shape[axis]
        if not shape[axis]:
            return x
        return self.concat([x, self.emit("Expand", np.array(value, self.dtype(x)), shape)], axis)

    def flipped(self, x: str, axis: int) -> str:
        length = self.shape(x)[axis]
        return self.emit("Slice", x, [length - 1], [-length - 1], [axis], [-1])

    def clamped(self, x: str, low: float, high: float) -> str:
        """Unlike Clip, this has one form in all opsets, and takes integers in all."""
        lowest, highest = (np.array(bound, self.dtype(x)) for bound in (low, high))
        x = self.emit("Where", self.emit("Less", x, lowest), lowest, x)
        return self.emit("Where", self.emit("Greater", x, highest), highest, x)

    def gives(self, position: int) -> bool:
        """Whether the node has that output."""
        return any(self.node.output[position : position + 1])

    def finish(self, result: str) -> None:
        """Gives the node's first output."""
        self.emit("Identity", result, out=self.node.output[0])

    def finish_all(self, *results: str) -> None:
        """Gives the node's outputs, as far as it has them. An empty name is one that we lack."""
        for position, (out, result) in enumerate(zip_longest(self.node.output, results)):
            if out and not result:
                raise self.refusal(f"its output number {position + 1}")
            if out:
                self.emit("Identity", result, out=out)


def around(shape: Sequence[int], axis: int) -> list[int]:
    """The elements before an axis, its length, and the elements after it."""
    return [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]


def along(axis: int, rank: int, values: Array) -> Array:
    """A vector, shaped to broadcast along that axis."""
    return values.reshape(-1, *[1] * (rank - 1 - axis))

"""One node of an ONNX graph that is being written out in simpler operators."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.onnx_model import attributes_of


def static_shape(of: onnx.TypeProto | None) -> list[int] | None:
    if of is None or not of.tensor_type.HasField("shape"):
        return None
    dimensions = of.tensor_type.shape.dim
    is_static = all(dimension.HasField("dim_value") for dimension in dimensions)
    return [dimension.dim_value for dimension in dimensions] if is_static else None


class Site:
    def __init__(
        self,
        node: onnx.NodeProto,
        opset: int,
        types: Mapping[str, onnx.TypeProto],
        constants: Mapping[str, onnx.TensorProto],
        add: Callable[[onnx.NodeProto | onnx.TensorProto], None],
    ) -> None:
        self.node, self.opset, self.types, self.add = node, opset, types, add
        self.attributes, self._constants, self._made = attributes_of(node), constants, 0

    def refusal(self, what: str) -> InputError:
        return InputError(f"unsupported operator: {self.node.op_type} with {what}")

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

    def is_one_of(self, name: str, *dtypes: str) -> bool:
        """False if the type cannot be told: an earlier node is then at fault."""
        return name in self.types and self.dtype(name).name in dtypes

    def constant(self, name: str) -> Array | None:
        """None unless it is small, and the model fixes it."""
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def value(self, position: int, what: str) -> Array | None:
        """An input that must be constant; None if it is left out or empty."""
        if not (name := self.input(position)):
            return None
        if (array := self.constant(name)) is None:
            raise self.refusal(f"{what} that the model does not fix")
        return array if array.size else None

    def fresh_name(self) -> str:
        self._made += 1
        return f"{self.node.output[0]}\0{self._made}"

    def emit(self, operator: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        """Inputs are names, or else constants."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        out = out or self.fresh_name()
        self.add(helper.make_node(operator, names, [out], **attributes))
        return out

    def _constant(self, value: Any) -> str:
        self.add(numpy_helper.from_array(np.asarray(value), name := self.fresh_name()))
        return name

    def cast(self, name: str, dtype: Any, out: str = "") -> str:
        return self.emit("Cast", name, out=out, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reduce(self, operator: str, x: str, axes: Iterable[int], keepdims: int = 1) -> str:
        """In the form that the model's opset has."""
        numbers = np.array(list(axes), np.int64)
        if self.opset >= (13 if operator == "ReduceSum" else 18):
            return self.emit(operator, x, numbers, keepdims=keepdims)
        return self.emit(operator, x, axes=numbers.tolist() or None, keepdims=keepdims)

    def finish(self, result: str) -> None:
        self.emit("Identity", result, out=self.node.output[0])


def along(axis: int, rank: int, values: Array) -> Array:
    """A vector, shaped to broadcast along that axis."""
    return values.reshape(-1, *[1] * (rank - 1 - axis))

"""Element types, a row each. Tasks, tensors and files refer to a type by its name."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from hwparams.occupancy import Count, ceil_div

Kind = Literal["float32", "int64", "bool"]
"""The types that kernels compute in."""


@dataclass(frozen=True)
class ElementType:
    name: str
    bits: int
    """That one element takes in memory."""
    computed_as: Kind
    tir: str
    """The scalar that holds an element's bits in TIR."""
    llvm: str
    """The same in LLVM IR."""
    numpy: np.dtype[Any]
    option: str | None = None
    """What `--dtype` calls it, if a whole model can be lowered to it."""

    @property
    def is_float(self) -> bool:
        return self.computed_as == "float32"

    def bytes_of(self, count: Count) -> Count:
        """The whole bytes that hold so many elements."""
        return ceil_div(count * self.bits, 8)

    def count_in(self, size_bytes: Count) -> Count:
        """The elements that fit in so many bytes."""
        return size_bytes * 8 // self.bits


FLOAT32 = ElementType("float32", 32, "float32", "float32", "float", np.dtype("float32"), "fp32")
FLOAT16 = ElementType("float16", 16, "float32", "float16", "half", np.dtype("float16"), "fp16")
BFLOAT16 = ElementType(
    "bfloat16", 16, "float32", "uint16", "i16", np.dtype(ml_dtypes.bfloat16), "bf16"
)
INT64 = ElementType("int64", 64, "int64", "int64", "i64", np.dtype("int64"))
INT32 = ElementType("int32", 32, "int64", "int32", "i32", np.dtype("int32"))
INT16 = ElementType("int16", 16, "int64", "int16", "i16", np.dtype("int16"))
INT8 = ElementType("int8", 8, "int64", "int8", "i8", np.dtype("int8"))
UINT8 = ElementType("uint8", 8, "int64", "uint8", "i8", np.dtype("uint8"))
BOOL = ElementType("bool", 8, "bool", "uint8", "i8", np.dtype("bool"))

DTYPES = {
    row.name: row for row in (FLOAT32, FLOAT16, BFLOAT16, INT64, INT32, INT16, INT8, UINT8, BOOL)
}
PRECISIONS = {row.option: row.name for row in DTYPES.values() if row.option}
"""The type that each value of `--dtype` stands for."""
LLVM_SCALAR_BYTES = {row.llvm: row.bytes_of(1) for row in DTYPES.values()}

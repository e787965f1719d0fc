"""Element types in memory. Kernels compute every float in fp32 and every integer in int64."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    **{
        name: np.dtype(name)
        for name in ("float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
    },
}


def kind_of(dtype: str) -> str:
    if "float" in dtype:
        return "float32"
    return "bool" if dtype == "bool" else "int64"


def stored_as(values: Array, dtype: str) -> Array:
    """What memory of that type would hold; a value that is too large becomes infinite."""
    with np.errstate(all="ignore"):
        return values.astype(DTYPES[dtype], copy=False)


def itemsize(dtype: str) -> int:
    return DTYPES[dtype].itemsize

"""What `hwparams.dtypes` says of a type, for code that holds its name."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwparams.dtypes import DTYPES
from hwparams.occupancy import Count

Array = NDArray[Any]


def kind_of(dtype: str) -> str:
    """Kernels compute every float in fp32 and every integer in int64."""
    return DTYPES[dtype].computed_as


def bytes_of(count: Count, dtype: str) -> Count:
    return DTYPES[dtype].bytes_of(count)


def count_in(size_bytes: Count, dtype: str) -> Count:
    return DTYPES[dtype].count_in(size_bytes)


def stored_as(values: Array, dtype: str) -> Array:
    """What memory of that type would hold; a value that is too large becomes infinite."""
    with np.errstate(all="ignore"):
        return values.astype(DTYPES[dtype].numpy, copy=False)

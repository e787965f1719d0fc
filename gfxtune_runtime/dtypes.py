"""The element types that a bundle's buffers may have, by their names in the manifest."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_NUMPYS_OWN = "float32", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NUMPYS_OWN}
DTYPES["bfloat16"] = np.dtype(ml_dtypes.bfloat16)

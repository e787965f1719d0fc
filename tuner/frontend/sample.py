"""Real inputs, from `--inputs`. They are private: no log or bundle holds more than their hash."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array, kind_of
from tuner.arrays import read_arrays
from tuner.errors import InputError


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the sample's {name!r} is not an array: {error}") from error
    if array.dtype.kind not in "biuf" and array.dtype != "bfloat16":
        raise InputError(f"the sample's {name!r} must hold numbers, but is {array.dtype}")
    return array


def _converted(name: str, array: Array, dtype: str) -> Array:
    """Floats may be rounded, as from NumPy's default float64. Nothing else may change."""
    with np.errstate(all="ignore"):
        converted = array.astype(DTYPES[dtype].numpy)
    if kind_of(dtype) == "float32":
        changed = np.isfinite(array) & ~np.isfinite(converted)
    else:
        changed = converted != array
    if changed.any():
        raise InputError(f"the sample's {name!r} holds {array[changed][0]}, which is no {dtype}")
    return converted


@dataclass(frozen=True)
class Sample:
    arrays: dict[str, Array]

    @staticmethod
    def of(given: str | PathLike[str] | Mapping[str, Any]) -> "Sample":
        """From an .npz file, or from arrays by name."""
        if isinstance(given, str | PathLike):
            given = read_arrays(Path(given))
        if not isinstance(given, Mapping):
            kind = type(given).__name__
            raise InputError(f"inputs must be arrays by name or an .npz file, not a {kind}")
        return Sample({str(name): _as_array(name, value) for name, value in given.items()})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in self.arrays.items()}

    @property
    def sha256(self) -> str:
        digest = hashlib.sha256(repr(self.shapes).encode())
        for array in self.arrays.values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def converted(self, dtypes: Mapping[str, str]) -> "Sample":
        """In the order and the types of a model's inputs."""
        if self.arrays.keys() != dtypes.keys():
            held = ", ".join(self.arrays) or "nothing"
            raise InputError(f"the model takes {', '.join(dtypes)}, but the sample holds {held}")
        return Sample({name: _converted(name, self.arrays[name], dtypes[name]) for name in dtypes})

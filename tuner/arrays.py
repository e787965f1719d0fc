"""Named arrays in .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.errors import InputError

_DAMAGE = OSError, ValueError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            arrays = dict(stored)
    except _DAMAGE as error:
        raise InputError(f"cannot read {path} as an .npz file of named arrays: {error}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{name} in {path} is not a NumPy array")
        # This is how `numpy.savez` writes bf16, which the format has no name for.
        if array.dtype == "V2":
            arrays[name] = array.view("bfloat16")
    return arrays


def write_arrays(file: Path | IO[bytes], arrays: Mapping[str, Array]) -> None:
    """bf16 is written as float32. `numpy.savez` would take "file" for its own parameter."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype == "bfloat16" else array)

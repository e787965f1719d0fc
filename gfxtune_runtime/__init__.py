"""Runs gfxtune's bundles on a GPU. It needs NumPy and ml-dtypes, and nothing of the tuner.

A bundle has a variant for each set of input shapes. Read `manifest` for what a variant says of
itself, `arena` for where its buffers lie, and `gpu_model` for a load and a call. `stream` does the
work on a GPU, through `driver`, which is `hip` or `cuda`.
"""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gfxtune_runtime.errors import GfxtuneError, InputError

if TYPE_CHECKING:
    from gfxtune_runtime.gpu_model import GpuModel

__all__ = ["GfxtuneError", "InputError", "load"]


def load(folder: str | PathLike[str], *, device: str | int | None = None) -> GpuModel:
    """A bundle as a function from named arrays to named arrays.

    `device` is N, hip:N or cuda:N. By default it is the first GPU that the kernels are for.
    """
    # Only now, so that a program that wants just the errors does not wait for NumPy.
    from gfxtune_runtime.bundle import variants_of
    from gfxtune_runtime.gpu_model import GpuModel

    return GpuModel(variants_of(Path(folder)), None if device is None else str(device))

"""Runs gfxtune's bundles on a GPU. It needs NumPy and ml-dtypes, and nothing of the tuner.

Read `manifest` for what a bundle says, `arena` for where its buffers lie, and `gpu_model` for a
load and a call. `stream` does the work on a GPU, through `driver`, which is `hip` or `cuda`.
"""

from __future__ import annotations

from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from gfxtune_runtime.errors import GfxtuneError, InputError

if TYPE_CHECKING:
    from gfxtune_runtime.gpu_model import GpuModel
    from gfxtune_runtime.variants import Variants

__all__ = ["GfxtuneError", "InputError", "load"]


def load(folder: str | PathLike[str], *, device: str | int | None = None) -> GpuModel | Variants:
    """A bundle as a function from named arrays to named arrays.

    `device` is N, hip:N or cuda:N. By default it is the first GPU that the kernels are for.
    """
    # Only now, so that a program that wants just the errors does not wait for NumPy.
    from gfxtune_runtime.gpu_model import GpuModel
    from gfxtune_runtime.manifest import variants_of
    from gfxtune_runtime.variants import Variants

    spec = None if device is None else str(device)
    models = [GpuModel(bundle, spec) for bundle in variants_of(Path(folder))]
    return models[0] if len(models) == 1 else Variants(models)

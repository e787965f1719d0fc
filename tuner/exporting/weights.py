"""Collects the weights of all layers and shapes of a bundle, and keeps equal ones once."""

import zlib
from collections.abc import Collection
from itertools import count
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from gfxtune_runtime.manifest import BufferEntry
from strategies.tasks.dtypes import Array


class DistinctWeights:
    """Two weights are equal if they have one type and the same bytes, as kernels read them."""

    def __init__(self, reserved: Collection[str]) -> None:
        """`reserved` are the names of other buffers."""
        self._arrays: dict[str, Array] = {}
        self._names_by_checksum: dict[int, list[str]] = {}
        self._free_names = (name for n in count() if (name := f"weight{n}") not in reserved)

    def add(self, weight: Array) -> str:
        """Its name in the bundle."""
        flat = np.ascontiguousarray(weight).reshape(-1)
        content = flat.view(np.uint8)
        alike = self._names_by_checksum.setdefault(zlib.crc32(content.data), [])
        for name in alike:
            known = self._arrays[name]
            if known.dtype == flat.dtype and np.array_equal(known.view(np.uint8), content):
                return name
        name = next(self._free_names)
        alike.append(name)
        self._arrays[name] = flat
        return name

    def entries(self) -> dict[str, BufferEntry]:
        arrays = self._arrays.items()
        return {name: BufferEntry(each.dtype.name, [each.size], "weight") for name, each in arrays}

    def save(self, path: Path) -> None:
        # safetensors writes for its owner alone, where other files go by the umask.
        path.touch()
        mode = path.stat().st_mode
        save_file(self._arrays, path)
        path.chmod(mode)

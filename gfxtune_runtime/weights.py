"""Reads a safetensors file once, in parts that threads load and checksum side by side."""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gfxtune_runtime.dtypes import Array

PART_BYTES = 4 << 20
_LENGTH_BYTES = 8


def _read(path: Path, content: Array | None) -> list[int]:
    """The CRC-32 of each part. `content`, if given, receives the file."""
    size = path.stat().st_size if content is None else content.size

    def read_part(start: int) -> int:
        part = np.empty(PART_BYTES, np.uint8) if content is None else content[start:][:PART_BYTES]
        with path.open("rb") as file:
            file.seek(start)
            return zlib.crc32(part.data[: file.readinto(part.data)])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return list(threads.map(read_part, range(0, size, PART_BYTES)))


def checksums_of(path: Path) -> list[int]:
    return _read(path, None)


def read_tensors(path: Path, checksums: list[int] | None) -> dict[str, Array]:
    """Each tensor's bytes, as views of the one copy that was checked.

    The safetensors library would copy them again. A mapping of the file would change with it.
    """
    content = np.empty(path.stat().st_size, np.uint8)
    found = _read(path, content)
    if checksums is not None and found != checksums:
        raise ValueError("its checksums are not those of the file that was exported")
    # The length of a JSON header, the header, and the data that its offsets count from.
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    if data_start > content.size:
        raise ValueError("it ends within its header")
    header = json.loads(content[_LENGTH_BYTES:data_start].tobytes())
    header.pop("__metadata__", None)
    data = content[data_start:]
    return {name: data[slice(*tensor["data_offsets"])] for name, tensor in header.items()}

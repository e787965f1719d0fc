"""Compiled kernels as plain data, which is how workers, the log and bundles pass them on."""

import hashlib
import zlib
from dataclasses import asdict, dataclass
from typing import Any

import msgpack

from hwparams.validation import Resources
from strategies.tasks.task import Buffer


@dataclass(frozen=True)
class Binary:
    code: bytes
    llvm_ir: str
    """What the code was emitted from, for AMD GPUs."""
    workgroups: int
    threads: int
    args: tuple[str, ...]
    writes: tuple[str, ...]
    resources: Resources
    dynamic_lds_bytes: int = 0


def _stored_binary(fields: dict[str, Any]) -> Binary:
    fields["resources"] = Resources(**fields["resources"])
    # An older log names a kernel's one output, and keeps that record while the code is the same.
    if isinstance(fields["writes"], str):
        fields["writes"] = (fields["writes"],)
    return Binary(**fields)


@dataclass(frozen=True)
class Compiled:
    """The kernels of one candidate, in launch order."""

    kernels: tuple[Binary, ...]
    workspaces: tuple[Buffer, ...]

    @property
    def sha256(self) -> str:
        launches = [(k.code, k.workgroups, k.threads, k.args) for k in self.kernels]
        return hashlib.sha256(msgpack.packb(launches)).hexdigest()

    def to_bytes(self) -> bytes:
        return zlib.compress(msgpack.packb(asdict(self)), level=1)

    @staticmethod
    def from_bytes(stored: bytes) -> "Compiled":
        data = msgpack.unpackb(zlib.decompress(stored), use_list=False)
        return Compiled(
            tuple(map(_stored_binary, data["kernels"])),
            tuple(Buffer(**workspace) for workspace in data["workspaces"]),
        )

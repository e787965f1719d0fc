"""Teams: threads of a workgroup that share one reduction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from tvm import tirx

from hwparams.occupancy import Count
from strategies.kernels.builder import KernelBuilder, Lds, Value
from strategies.kernels.functions import FUNCTIONS
from strategies.tasks.dtypes import bytes_of
from strategies.tasks.index import Index, as_index


def exchange_bytes(threads: Count, span: Count, wave_size: int, values: Count, kind: str) -> Count:
    """The LDS that `Teams.combine` needs, for teams whose threads lie `span` apart at most."""
    return np.where((span > wave_size) | (kind != "float32"), bytes_of(threads * values, kind), 0)


def shuffle_xor(value: Value, mask: int) -> Value:
    """The float of the lane whose number differs from this one's in the bits of `mask`."""
    return tirx.call_extern("float32", "gfx_shuffle_xor", value, tirx.const(mask, "int32"))


@dataclass(frozen=True)
class Teams:
    kernel: KernelBuilder
    members: int
    neighbours: bool
    """Whether the members are adjacent threads. Otherwise adjacent threads differ in team."""
    wave_size: int

    @property
    def count(self) -> int:
        return self.kernel.threads // self.members

    @property
    def team(self) -> Index:
        thread = self.kernel.thread
        return thread // self.members if self.neighbours else thread % self.count

    @property
    def member(self) -> Index:
        thread = self.kernel.thread
        return thread % self.members if self.neighbours else thread // self.count

    def combine(self, how: str, values: Sequence[Value], kind: str) -> list[Value]:
        """Each value combined over the team. Every member gets the same bits."""
        kernel, function = self.kernel, FUNCTIONS[how]
        first = 1 if self.neighbours else self.count
        distance, end = first, first * self.members
        values = [kernel.bind(value) for value in values]
        while kind == "float32" and distance < min(end, self.wave_size):
            theirs = [shuffle_xor(value, distance) for value in values]
            values = [kernel.bind(function(*pair)) for pair in zip(values, theirs, strict=True)]
            distance *= 2
        if distance == end:
            return values
        exchange = Lds(kind, as_index(0))
        for slot, value in enumerate(values):
            kernel.store_lds(exchange, kernel.thread + slot * kernel.threads, value, 1)
        kernel.barrier()
        leader = self.team * (self.members if self.neighbours else 1)
        combined = []
        for slot in range(len(values)):
            places = (leader + at + slot * kernel.threads for at in range(0, end, distance))
            parts = [kernel.load_lds(exchange, place, 1) for place in places]
            combined.append(kernel.bind(reduce(function, parts)))
        kernel.barrier()
        return combined

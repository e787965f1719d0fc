"""Reads code objects with LLVM's own tools, as a judge that shares nothing with the compiler."""

import math
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

_LDS_STORE = re.compile(r"ds_(write|store)")
_LDS_DRAINED = re.compile(
    r"s_waitcnt .*lgkmcnt\(0\)|s_wait_dscnt 0x0$|s_wait_\w+_dscnt 0x(\w*0)?0$"
)
_LOAD_TO_LDS = re.compile(r"buffer_load_.* lds$|global_load_lds")
_LOADS_DRAINED = re.compile(r"s_waitcnt .*vmcnt\(0\)")
_GLOBAL_LOAD = re.compile(r"(global|flat|buffer)_load_(\w+)")
_MATRIX = ("v_mfma", "v_wmma")


def llvm_tool(name: str) -> str | None:
    return shutil.which(f"{name}-22")


def run_tool(name: str, code: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        return subprocess.check_output([f"{name}-22", *options, file.name], text=True)


def declared(code: bytes) -> dict[str, int]:
    """The numbers in a kernel's metadata, by `llvm-readelf`."""
    notes = run_tool("llvm-readelf", code, "--notes")
    return {name: int(value) for name, value in re.findall(r"\.(\w+): +(\d+)$", notes, re.M)}


def _loads_left(instruction: str) -> int | None:
    """How many global loads a wait lets stay in flight."""
    if found := re.search(r"vmcnt\((\d+)\)", instruction):
        return int(found[1])
    if found := re.match(r"s_wait_loadcnt(_dscnt)? (\w+)", instruction):
        return int(found[2], 0) >> (8 if found[1] else 0)
    return None


def _load_widths(instructions: list[str]) -> Counter[str]:
    return Counter(m[2] for text in instructions if (m := _GLOBAL_LOAD.match(text)))


@dataclass(frozen=True)
class MainLoop:
    positions: list[int]
    """In the kernel."""
    instructions: list[str]

    def count(self, *prefixes: str) -> int:
        return sum(text.startswith(prefixes) for text in self.instructions)

    @property
    def matrix_instructions(self) -> int:
        return self.count(*_MATRIX)

    @property
    def multiply_adds(self) -> int:
        """Of a wave's matrix instructions."""
        shapes = re.findall(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)", "\n".join(self.instructions))
        return sum(math.prod(map(int, shape)) for shape in shapes)

    @property
    def other_vector_instructions(self) -> int:
        return self.count("v_") - self.matrix_instructions

    @property
    def barriers(self) -> int:
        """gfx12 takes two instructions for one."""
        return self.count("s_barrier") - self.count("s_barrier_wait")

    @property
    def load_widths(self) -> Counter[str]:
        return _load_widths(self.instructions)

    @cached_property
    def _loads_in_flight(self) -> list[int]:
        """Global loads, as each instruction is reached once the loop is under way."""
        counts, in_flight = [], 0
        for text in self.instructions * 3:
            counts.append(in_flight)
            in_flight += bool(_GLOBAL_LOAD.match(text))
            in_flight = in_flight if (left := _loads_left(text)) is None else min(in_flight, left)
        return counts[-len(self.instructions) :]

    def _with_loads_in_flight(self) -> list[str]:
        pairs = zip(self.instructions, self._loads_in_flight, strict=True)
        return [text for text, in_flight in pairs if in_flight]

    @property
    def covered(self) -> int:
        """Matrix instructions that issue while global loads are in flight."""
        return sum(text.startswith(_MATRIX) for text in self._with_loads_in_flight())

    @property
    def full_waits(self) -> int:
        """Waits that let no global load stay in flight."""
        return sum(_loads_left(text) == 0 for text in self._with_loads_in_flight())


class Assembly:
    def __init__(self, code: bytes) -> None:
        self.instructions: list[str] = []
        self._labels: dict[str, int] = {}
        for line in run_tool("llvm-objdump", code, "-d", "--symbolize-operands").splitlines():
            if label := re.match(r"\w+ <(\w+)>:", line):
                self._labels[label[1]] = len(self.instructions)
            elif line.startswith("\t"):
                self.instructions.append(line.partition("//")[0].strip())

    def _successors(self, position: int) -> list[int]:
        name, _, operand = self.instructions[position].partition(" ")
        jumps = [self._labels[operand]] if name.startswith(("s_branch", "s_cbranch")) else []
        return jumps if name in ("s_branch", "s_endpgm") else [position + 1, *jumps]

    def _reachable(self, starts: list[int], stop: re.Pattern[str] | None = None) -> set[int]:
        seen, pending = set[int](), [after for start in starts for after in self._successors(start)]
        while pending:
            position = pending.pop()
            if position not in seen and not (stop and stop.match(self.instructions[position])):
                seen.add(position)
                pending += self._successors(position)
        return seen

    def _positions(self, *prefixes: str) -> list[int]:
        return [n for n, text in enumerate(self.instructions) if text.startswith(prefixes)]

    def unguarded_barriers(self) -> int:
        """Barriers that some path reaches from an LDS store, or from a load to LDS, without
        waiting for it."""
        reached = set[int]()
        for write, wait in ((_LDS_STORE, _LDS_DRAINED), (_LOAD_TO_LDS, _LOADS_DRAINED)):
            writes = [n for n, text in enumerate(self.instructions) if write.match(text)]
            reached |= self._reachable(writes, wait)
        return len(reached & set(self._positions("s_barrier")))

    def uses_scratch(self) -> bool:
        """Older chips spill with buffer stores, which no kernel uses for anything else."""
        return bool(self._positions("scratch_", "buffer_store"))

    def load_widths(self) -> Counter[str]:
        return _load_widths(self.instructions)

    @cached_property
    def main_loop(self) -> MainLoop | None:
        """The loop around the matrix instructions, with every branch inside it counted as taken."""
        for first in self._positions(*_MATRIX):
            if first in (ahead := self._reachable([first])):
                break
        else:
            return None
        behind, grew = {first}, True
        while grew:
            more = {n for n in ahead - behind if behind.intersection(self._successors(n))}
            behind, grew = behind | more, bool(more)
        positions = sorted(behind)
        return MainLoop(positions, [self.instructions[position] for position in positions])

"""Reads code objects with LLVM's own tools, as a judge that shares nothing with the compiler."""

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


@dataclass(frozen=True)
class MainLoop:
    matrix_instructions: int
    other_vector_instructions: int
    covered: int
    """Matrix instructions that issue while global loads are in flight."""
    load_widths: Counter[str]


def _load_widths(instructions: list[str]) -> Counter[str]:
    return Counter(m[2] for text in instructions if (m := _GLOBAL_LOAD.match(text)))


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
        """Barriers that some path reaches from an LDS store without waiting for it."""
        stores = [n for n, text in enumerate(self.instructions) if _LDS_STORE.match(text)]
        return len(self._reachable(stores, _LDS_DRAINED) & set(self._positions("s_barrier")))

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
        texts = [self.instructions[position] for position in sorted(behind)]
        matrix = sum(text.startswith(_MATRIX) for text in texts)
        in_flight = covered = 0
        for lap in range(3):
            for text in texts:
                in_flight += bool(_GLOBAL_LOAD.match(text))
                in_flight = (
                    in_flight if (left := _loads_left(text)) is None else min(in_flight, left)
                )
                covered += lap == 2 and in_flight > 0 and text.startswith(_MATRIX)
        others = sum(text.startswith("v_") for text in texts) - matrix
        return MainLoop(matrix, others, covered, _load_widths(texts))

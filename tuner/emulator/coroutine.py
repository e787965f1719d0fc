"""The host's LLVM IR for one work-item, as it is being written."""

import re

from hwparams.architectures import Architecture
from tuner.errors import TrialError

CROSS_LANE, BARE_BARRIER, FENCED_BARRIER = 1, 2, 3
"""What a suspended work-item waits for."""


def refuse(what: str) -> TrialError:
    return TrialError("emulation", f"the CPU cannot run {what}")


def are_zero(arguments: list[str]) -> bool:
    return all(argument.split()[1:] == ["0"] for argument in arguments)


class Coroutine:
    def __init__(self, arch: Architecture, addresses_only: bool) -> None:
        self.arch, self.addresses_only = arch, addresses_only
        self.lines: list[str] = []
        self.block = ""
        self.last_part: dict[str, str] = {}
        """For each block, the label of its end once it has been split at suspensions."""
        self.released = False
        """Whether a fence has come since the last access to LDS."""

    def emit(self, instruction: str) -> str:
        name = f"%cpu.{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def suspend(self, reason: int) -> None:
        place = len(self.lines) << 2 | reason
        self.lines.append(f"store i64 {place}, ptr %cpu.place")
        resumed = self.emit(
            f"icmp eq i8 {self.emit('call i8 @llvm.coro.suspend(token none, i1 0)')}, 0"
        )
        self.last_part[self.block] = label = f"cpu.after{place}"
        self.lines += [f"br i1 {resumed}, label %{label}, label %cpu.exit", f"{label}:"]

    def body(self) -> str:
        def renamed(edge: re.Match[str]) -> str:
            return f", %{self.last_part.get(edge[1], edge[1])} ]"

        text = re.sub(r", %(\S+) ]", renamed, "\n".join(self.lines))
        return re.sub(r" addrspace\(\d\)", "", text)

"""Counts the cycles that a main loop's LDS accesses lose to bank conflicts.

LDS serves a group of lanes in one cycle, unless two of them want different words of one bank.
The groups of `ds_read_b128` on gfx942 and gfx950 are published measurements. All other groups
are taken to be as many neighbouring lanes as fill the banks once.
"""

import re
from collections import Counter

from benchmarks.assembly import Assembly
from benchmarks.wave_integers import Lanes, WaveIntegers
from hwparams.architectures import Architecture

BANK_BYTES = 4
_ACCESS = re.compile(r"ds_(read|load|write|store)(2|_2addr)?(st64|_stride64)?_[biu](\d+)")
# Of the first 32 lanes, as the first lane of each four. The other 32 do the same.
_WIDE_READ_GROUPS = {
    "gfx942": ((0, 20), (4, 16), (8, 28), (12, 24)),
    "gfx950": ((0, 12, 20, 24), (4, 8, 16, 28)),
}


def conflict_cycles(arch: Architecture, addresses: Lanes, size_bytes: int, reads: bool) -> int:
    """Beyond one for each group, of an access with a byte address for each lane."""
    # gfx950's second 32 banks serve only wide reads.
    banks = (arch.lds_bytes_per_clock if reads and size_bytes >= 8 else 128) // BANK_BYTES
    words = max(size_bytes // BANK_BYTES, 1)
    together = banks // words
    groups = [list(range(first, first + together)) for first in range(0, arch.wave_size, together)]
    if reads and size_bytes == 16 and arch.name in _WIDE_READ_GROUPS:
        groups = [
            [half + four + lane for four in fours for lane in range(4)]
            for half in (0, 32)
            for fours in _WIDE_READ_GROUPS[arch.name]
        ]
    cycles = 0
    for lanes in groups:
        wanted = {addresses[lane] // BANK_BYTES + word for lane in lanes for word in range(words)}
        cycles += max(Counter(word % banks for word in wanted).values()) - 1
    return cycles


def main_loop_conflicts(assembly: Assembly, arch: Architecture) -> int | None:
    """In one lap of one wave. None if an address cannot be worked out."""
    assert assembly.main_loop
    in_loop, wave, cycles = set(assembly.main_loop.positions), WaveIntegers(arch.wave_size), 0
    for position, text in enumerate(assembly.instructions[: max(in_loop) + 1]):
        if position in in_loop and (access := _ACCESS.match(text)):
            reads = access[1] in ("read", "load")
            operands = re.split(r",? +", text)[1:]
            addresses = wave.value(operands[1] if reads else operands[0])
            if addresses is None:
                return None
            # An offset moves all lanes alike, so it changes no conflict.
            accesses = 2 if access[2] else 1
            cycles += accesses * conflict_cycles(arch, addresses, int(access[4]) // 8, reads)
        wave.execute(text)
    return cycles

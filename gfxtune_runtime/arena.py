"""Lays all of a bundle's buffers out in one allocation, reusing what is no longer needed."""

from dataclasses import dataclass

from gfxtune_runtime.manifest import Manifest
from gfxtune_runtime.stream import ALIGNMENT


@dataclass(frozen=True)
class Arena:
    offsets: dict[str, int]
    inputs: range
    """The inputs lie together, so that one copy moves them."""
    outputs: range
    """Likewise the outputs, and with them the flags of the index checks."""
    size: int


def plan_arena(manifest: Manifest) -> Arena:
    sizes = {
        name: entry.bytes + -entry.bytes % ALIGNMENT for name, entry in manifest.buffers.items()
    }
    roles = {name: entry.role for name, entry in manifest.buffers.items()}
    roles |= {check.buffer: "output" for check in manifest.computed_checks}
    offsets: dict[str, int] = {}

    def lay_out(role: str, start: int) -> int:
        for name in roles:
            if roles[name] == role:
                offsets[name], start = start, start + sizes[name]
        return start

    inputs = range(lay_out("input", 0))
    outputs = range(inputs.stop, lay_out("output", inputs.stop))
    size = base = lay_out("weight", outputs.stop)
    last_use = {name: n for n, launch in enumerate(manifest.launches) for name in launch.args}
    live: list[str] = []
    for number, launch in enumerate(manifest.launches):
        for name in launch.args:
            if name in offsets:
                continue
            start = base
            for other in sorted(live, key=offsets.__getitem__):
                if start + sizes[name] <= offsets[other]:
                    break
                start = offsets[other] + sizes[other]
            offsets[name], size = start, max(size, start + sizes[name])
            live.append(name)
        live = [name for name in live if last_use[name] > number]
    return Arena(offsets, inputs, outputs, size)

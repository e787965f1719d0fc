"""Plans where a bundle's buffers lie in one allocation, and validates such a plan.

An intermediate is live from the first launch that names it to the last, however many of them write
it. Inputs, outputs and the buffers of index checks are live throughout. Buffers that are never live
together may share memory.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gfxtune_runtime.manifest import Arena, BufferEntry, Launch, Manifest
from gfxtune_runtime.stream import ALIGNMENT

KERNEL_ALIGNMENT = 16
"""What kernels rely on. They may also read up to the next multiple of it."""
_MAX_BYTES = 1 << 48


def padded(size: int, alignment: int = ALIGNMENT) -> int:
    return size + -size % alignment


def _arrivals(
    buffers: Mapping[str, BufferEntry], launches: Sequence[Launch], checked: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Each buffer as it becomes live, with those that are live already."""
    inputs = [name for name, entry in buffers.items() if entry.role == "input"]
    outputs = [name for name, entry in buffers.items() if entry.role == "output"]
    # In this order, so that one copy moves all inputs, and another all results.
    lasting = dict.fromkeys([*inputs, *outputs, *checked])
    live: list[str] = []
    for name in lasting:
        yield name, live
        live = [*live, name]
    last_use = {name: number for number, launch in enumerate(launches) for name in launch.args}
    for number, launch in enumerate(launches):
        for name in launch.args:
            if buffers[name].role != "weight" and name not in live:
                yield name, live
                live = [*live, name]
        live = [name for name in live if name in lasting or last_use[name] > number]


def plan_arena(
    buffers: Mapping[str, BufferEntry], launches: Sequence[Launch], checked: Collection[str]
) -> Arena:
    """Each buffer takes the first gap that it fits. `checked` are the buffers of index checks."""
    starts: dict[str, int] = {}
    ends: dict[str, int] = {}
    for name, live in _arrivals(buffers, launches, checked):
        size = padded(buffers[name].bytes)
        start = 0
        for other in sorted(live, key=starts.__getitem__):
            if start + size <= starts[other]:
                break
            start = max(start, ends[other])
        starts[name] = start
        ends[name] = start + size
    return Arena(max(ends.values(), default=0), starts)


def validate_arena(manifest: Manifest) -> None:
    """Raises ValueError unless each buffer is aligned, inside the arena and alone while live."""
    arena, buffers = manifest.arena, manifest.buffers
    if type(arena.bytes) is not int or not 0 <= arena.bytes < _MAX_BYTES:
        raise ValueError(f"{arena.bytes!r} is no size of an arena")
    checked = [check.buffer for check in manifest.index_checks]
    starts = arena.offsets
    ends: dict[str, int] = {}
    for name, live in _arrivals(buffers, manifest.launches, checked):
        start = starts.get(name)
        if type(start) is not int:
            raise ValueError(f"the buffer {name!r} has no offset in the arena")
        end = ends[name] = start + padded(buffers[name].bytes, KERNEL_ALIGNMENT)
        where = f"the buffer {name!r}, at bytes {start}..{end},"
        if start % KERNEL_ALIGNMENT:
            raise ValueError(f"{where} does not start at a multiple of {KERNEL_ALIGNMENT}")
        if start < 0 or end > arena.bytes:
            raise ValueError(f"{where} lies outside the arena of {arena.bytes} bytes")
        for other in live:
            if max(start, starts[other]) < min(end, ends[other]):
                raise ValueError(f"{where} overlaps {other!r} while both are needed")
    if strays := starts.keys() - ends.keys():
        raise ValueError(f"the arena has an offset for {min(strays)!r}, which does not lie in it")


def span_of(manifest: Manifest, names: Collection[str]) -> slice:
    """The least part of the arena that holds these buffers."""
    offsets = manifest.arena.offsets
    start = min((offsets[name] for name in names), default=0)
    stop = max((offsets[name] + manifest.buffers[name].bytes for name in names), default=0)
    return slice(start, stop)

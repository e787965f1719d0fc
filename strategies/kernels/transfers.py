"""Loads of an operand's vectors that need no branch, to registers or straight to LDS.

AMD's buffer loads take a base that the whole wave shares, in scalar registers, and an offset for
each lane; an offset out of range reads zeros. So an address and its guard are each split in two:
what all threads share, which costs no vector instruction, and what is a thread's own, which
mostly stays the same from step to step.
"""

from functools import reduce

from tvm import tirx

from strategies.kernels.builder import WORD, Lds, Value, vector_type
from strategies.kernels.layouts import WORD_BYTES
from strategies.kernels.values import Vectors, at_lane
from strategies.tasks.dtypes import bytes_of
from strategies.tasks.expression import TRUE, Load, Op, both
from strategies.tasks.index import Index, substitute
from strategies.tasks.node import Node


def held_as(size_bytes: int) -> tuple[str, int]:
    """The type and number of the integers that a load of this size gives. They are whole words
    where it has any: LLVM would take a vector of halves apart and put it together again."""
    if size_bytes < WORD_BYTES:
        return f"int{size_bytes * 8}", 1
    return WORD, size_bytes // WORD_BYTES


def _conditions(guard: Node) -> list[Node]:
    """Those that must all hold."""
    if isinstance(guard, Op) and guard.name == "and":
        return [condition for part in guard.args for condition in _conditions(part)]
    return [guard]


def _all_of(conditions: list[Node]) -> Node:
    return reduce(both, conditions) if conditions else TRUE


def _source_arguments(vectors: Vectors, load: Load) -> list[Value]:
    """What `tuner.compiler.transfer_calls` needs to know of where a vector comes from."""
    kernel, start = vectors.kernel, at_lane(load.index, vectors.lane, 0)
    shared = Index(tuple(term for term in start.terms if kernel.is_uniform(term[0])))
    own = start - shared
    element_bytes = int(bytes_of(1, load.dtype))
    conditions = _conditions(substitute(load.guard, {vectors.lane: Index()}))
    all_want = _all_of([c for c in conditions if kernel.is_uniform(c)])
    this_wants = _all_of([c for c in conditions if not kernel.is_uniform(c)])
    return [
        kernel.pointer(load.buffer),
        tirx.const(kernel.buffers[load.buffer].bytes, "int64"),
        tirx.const(element_bytes, "int32"),
        vectors.address(shared - shared.low),
        vectors.address(own - own.low),
        tirx.const((shared.low + own.low) * element_bytes, "int64"),
        vectors(all_want)[0],
        vectors(this_wants)[0],
    ]


def load_vector(vectors: Vectors, load: Load) -> Value:
    """The bits of a load that runs along the lane, as `held_as` says. Nothing waits for them."""
    size_bytes = int(bytes_of(vectors.lane.extent, load.dtype))
    result_type = vector_type(*held_as(size_bytes))
    arguments = _source_arguments(vectors, load)
    return tirx.call_extern(result_type, f"gfx_load_{size_bytes}", *arguments)


def load_to_lds(vectors: Vectors, load: Load, window: Lds) -> None:
    """Starts a load that puts the threads' vectors in `window`, one after the other. They may be
    read after `KernelBuilder.wait_for_loads_to_lds` and a barrier."""
    kernel, size_bytes = vectors.kernel, int(bytes_of(vectors.lane.extent, load.dtype))

    def slot() -> Value:
        own_bytes = kernel.integer(kernel.thread * size_bytes)
        return kernel.bind(tirx.call_extern("int32", "gfx_lds_slot", own_bytes))

    target = kernel.once(("slot", size_bytes), slot) + kernel.integer(window.byte_offset)
    kernel.call(f"gfx_load_to_lds_{size_bytes}", *_source_arguments(vectors, load), target)

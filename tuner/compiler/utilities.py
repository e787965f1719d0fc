"""A small kernel that belongs to no model."""

from hwparams.gpu import Gpu
from strategies.tasks.expression import Load, Reduce
from strategies.tasks.index import Axis, ravel
from strategies.tasks.task import OUTPUT, Buffer, LoopNest, Task
from tuner.compiler.binary import Compiled
from tuner.compiler.pipeline import compile_candidate

_ROW = 4096


def compile_eviction(gpu: Gpu, size: int) -> Compiled:
    """Reads `size` bytes. Writing them would leave the cache dirty, which a model does not."""
    row, term = Axis("row", max(size // (4 * _ROW), 1)), Axis("term", _ROW)
    total = Reduce("add", (term,), Load("cold", ravel((row, term)), "float32"))
    cold, sums = Buffer("cold", "float32", row.extent * _ROW), Buffer(OUTPUT, "float32", row.extent)
    task = Task(LoopNest.filling(sums, [row], total), (cold,), (sums,), "eviction")
    knobs = {"threads": gpu.arch.wave_size, "members": gpu.arch.wave_size, "width": 4, "along": 1}
    return compile_candidate(task, gpu, "loop-nest", knobs)

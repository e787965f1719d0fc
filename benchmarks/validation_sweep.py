"""Our verdict on candidates from both sides of the limits, against `llvm-readelf`'s. No GPU.

    python -m benchmarks.validation_sweep --candidates 1000 gfx803 gfx908 gfx942 gfx1030 gfx1201

The judge knows the limits from AMD's documents, and sees only the code object.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from benchmarks.assembly import declared
from benchmarks.layers import layer_model
from hwparams.gpu import Gpu
from hwparams.products import find_product
from strategies.interface import cross, keep, product
from strategies.kernels.matrix_engine import matrix_tiles
from strategies.kernels.tiling import Tiling
from strategies.kernels.vector_engine import vector_tiles
from strategies.registry import STRATEGIES
from strategies.tasks.task import Task
from tuner.compiler import amdgpu
from tuner.compiler.pipeline import compile_candidate
from tuner.errors import TrialError
from tuner.frontend.pipeline import default_graph
from tuner.search.candidates import Candidate
from tuner.workers import Pool, usable_cores

LAYERS = [(4, 28, 128, 256, 3, 1, 1), (1024, 2048, 1024)]
DEADLINE_S = 300


def sample(gpu: Gpu, count: int) -> Iterator[tuple[Task, Candidate]]:
    """From the tilings before any of the search's filters. One in five is past a limit for sure."""
    random, families = np.random.default_rng(0), []
    for dtype in ("float32", "float16"):
        model = layer_model(LAYERS, dtype)
        for task in default_graph(model).tasks:
            for name, tiles in (("tiled", vector_tiles), ("matrix", matrix_tiles)):
                for knobs in tiles(gpu.arch, dtype):
                    knobs = cross(knobs, product(splits=(1,), buffers=(1, 2), prefetch=(1, 2, 3)))
                    tiled = Tiling.of(task).tiled(gpu, knobs)
                    near = (tiled.threads <= 2048) & (
                        tiled.lds_bytes <= 3 * gpu.arch.lds_bytes // 2
                    )
                    past = (tiled.threads > gpu.arch.max_threads) | (
                        tiled.lds_bytes > gpu.arch.lds_bytes
                    )
                    wanted = tiled.is_sensible & near
                    families.append((task, name, keep(knobs, wanted), past[wanted]))
    for number in range(count):
        task, name, knobs, past = families[number % len(families)]
        choices = np.flatnonzero(past) if number % 5 == 0 and past.any() else len(past)
        chosen = keep(knobs, random.choice(choices))
        yield task, Candidate.of(name, chosen)


def our_verdict(task: Task, gpu: Gpu, candidate: Candidate) -> str:
    try:
        compile_candidate(task, gpu, candidate.strategy, candidate.knobs)
    except TrialError as error:
        return error.cause
    return "valid"


def broken_limits(task: Task, gpu: Gpu, candidate: Candidate) -> set[str]:
    """Compiles with no validation at all."""
    (kernel,) = STRATEGIES[candidate.strategy].build(task, gpu, candidate.knobs).kernels
    numbers, name = declared(amdgpu.assemble(kernel, gpu.arch).code), gpu.arch.name
    wave, is_unified = numbers["wavefront_size"], name in ("gfx90a", "gfx942", "gfx950")
    large = name in ("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201")
    register_file = 512 if is_unified else 256 if wave == 64 else 1536 if large else 1024
    waves_a_simd = -(-kernel.threads // (4 * wave))
    broken = {
        "workgroup": kernel.threads > min(numbers["max_flat_workgroup_size"], 1024),
        "wave": kernel.threads % wave != 0,
        "lds": numbers["group_segment_fixed_size"] > (160 if name == "gfx950" else 64) * 1024,
        "registers": numbers["vgpr_count"] * waves_a_simd > register_file,
        "spills": numbers["vgpr_spill_count"] + numbers["sgpr_spill_count"] > 0,
        "scratch": numbers["private_segment_fixed_size"] > 0,
    }
    return {rule for rule, is_broken in broken.items() if is_broken}


def sweep(target: str, count: int, pool: Pool) -> tuple[Counter[str], list[str]]:
    """Our verdicts, counted, and the candidates on which the judge differs."""
    gpu = find_product(target)

    def compare(case: tuple[Task, Candidate]) -> tuple[str, set[str]]:
        what = case[0], gpu, case[1]
        ours = pool.call(our_verdict, *what, deadline_s=DEADLINE_S)
        try:
            return ours, pool.call(broken_limits, *what, deadline_s=DEADLINE_S)
        except TrialError as error:
            # LLVM writes no object whose LDS is too large, and ends the process instead.
            if not re.search(r"local memory \(\d+\) exceeds limit", error.message):
                raise
            return ours, {"lds", ours} - {"valid"}

    cases = list(sample(gpu, count))
    with ThreadPoolExecutor(pool.size) as threads:
        verdicts = list(threads.map(compare, cases))
    differences = [
        f"{case[1]}: we say {ours}, the judge {theirs or 'valid'}"
        for case, (ours, theirs) in zip(cases, verdicts, strict=True)
        if ours not in (theirs or {"valid"})
    ]
    return Counter(ours for ours, _ in verdicts), differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--candidates", type=int, default=1000)
    options = parser.parse_args()
    with closing(Pool(usable_cores(), [])) as pool:
        for target in options.targets:
            verdicts, differences = sweep(target, options.candidates, pool)
            print(
                target,
                dict(verdicts.most_common()),
                f"{len(differences)} disagreements",
                *differences,
                flush=True,
            )


if __name__ == "__main__":
    # By its own name, so that the workers can find its functions.
    from benchmarks import validation_sweep

    validation_sweep.main()

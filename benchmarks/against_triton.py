"""Our main loops beside Triton's, for the same AMD chips. Needs LLVM 22's tools, and no GPU.

python -m benchmarks.against_triton [--triton-python PYTHON] [CHIP...]

The work is a 4096^3 GEMM, and attention with 16 heads of 2048 x 128, both in fp16. Ours is the
candidate with the best estimate, which may take a smaller tile to fill the chip evenly. So there is
also the leanest of the next best, for the GEMM among those with Triton's tile. Counts are of a
wave, for each 2^20 multiply-adds of its matrix instructions. A full wait is one for all global
loads; conflicts are the cycles that LDS loses, or `?` where an address passes through memory or an
instruction that is not known.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.assembly import Assembly, declared
from benchmarks.bank_conflicts import main_loop_conflicts
from hwparams.gpu import Gpu
from hwparams.products import find_product
from strategies.kernels.matrix_engine import MAX_SUMS
from strategies.kernels.tiling import engine_of
from strategies.tasks.task import Task
from tuner.compiler.pipeline import compile_candidate
from tuner.errors import TrialError
from tuner.frontend.pipeline import default_graph
from tuner.search.candidates import Candidate, Candidates

CHIPS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
WORK = 2**20
TRIED_FOR_THE_LEANEST = 12
Built = tuple[Candidate, bytes]
"""With the code of its kernel that has the matrix loop."""
_HEADS = "float16[1, 16, 2048, 128]"
_GRAPHS = {
    "gemm": "(float16[4096, 4096] x) => (float16[4096, 4096] y) { y = MatMul(x, w) }",
    "attention": f"""({_HEADS} q, {_HEADS} k, {_HEADS} v) => ({_HEADS} y) {{
        transposed = Transpose<perm = [0, 1, 3, 2]>(k)
        products = MatMul(q, transposed)
        scores = Mul(products, scale)
        weights = Softmax<axis = -1>(scores)
        y = MatMul(weights, v)
    }}""",
}
COLUMNS = ("vector", "LDS", "barriers", "full waits", "conflicts", "registers", "scratch")


def task_named(name: str) -> Task:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {_GRAPHS[name]}')
    constants = {"w": np.random.default_rng(0).random((4096, 4096), "f"), "scale": 128**-0.5}
    used = {name for node in model.graph.node for name in node.input}
    for constant in used & constants.keys():
        value = np.asarray(constants[constant], np.float16)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, constant))
    return max(default_graph(model, None).tasks, key=lambda task: task.flops)


def has_tile(choice: Candidate, gpu: Gpu, tile: list[int]) -> bool:
    """Whether it has these rows and columns, and like Triton's the most sums a thread."""
    if choice.strategy != "matrix":
        return False
    engine = engine_of(gpu.arch, choice.knobs)
    is_full = engine.pieces * engine.piece_width == MAX_SUMS
    return is_full and [engine.left.outer, engine.right.outer] == tile


def by_estimate(task: Task, gpu: Gpu, tile: list[int] | None = None) -> Iterator[Built]:
    """The candidates that pass validation and have a matrix loop, the best first."""
    candidates = Candidates(task, gpu)
    for number in np.argsort(candidates.estimates_us, kind="stable"):
        choice = candidates[number]
        if tile and not has_tile(choice, gpu, tile):
            continue
        try:
            compiled = compile_candidate(task, gpu, choice.strategy, choice.knobs)
        except TrialError:
            continue
        yield from ((choice, k.code) for k in compiled.kernels if Assembly(k.code).main_loop)


def leanest(task: Task, gpu: Gpu, tile: list[int] | None) -> Built:
    """Chosen by its counts, as Triton's settings were."""

    def cost(built: Built) -> float:
        vector, lds, barriers = map(float, counts(built[1], gpu)[:3])
        return vector + lds + barriers

    return min(islice(by_estimate(task, gpu, tile), TRIED_FOR_THE_LEANEST), key=cost)


def counts(code: bytes, gpu: Gpu) -> list[str]:
    """As in COLUMNS."""
    assembly, numbers = Assembly(code), declared(code)
    loop = assembly.main_loop
    assert loop is not None
    in_a_lap = (
        loop.other_vector_instructions,
        loop.count("ds_"),
        loop.barriers,
        loop.full_waits,
        main_loop_conflicts(assembly, gpu.arch),
    )
    scaled = ["?" if n is None else f"{n * WORK / loop.multiply_adds:.1f}" for n in in_a_lap]
    return [*scaled, str(numbers["vgpr_count"]), str(numbers["private_segment_fixed_size"])]


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:36}", *(f"{cell:>10}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", default=CHIPS)
    parser.add_argument("--triton-python", default=sys.executable, help="one that has Triton")
    options = parser.parse_args()
    tasks, choices = {name: task_named(name) for name in _GRAPHS}, []
    script = Path(__file__).with_name("triton_kernels.py")
    print_row("", list(COLUMNS))
    for chip in options.chips:
        gpu = find_product(chip)
        with tempfile.TemporaryDirectory() as folder:
            command = [options.triton_python, "-W", "ignore", str(script), chip, folder]
            tile = [int(side) for side in subprocess.check_output(command).split()]
            for name, task in tasks.items():
                ours = {
                    "gfxtune": next(by_estimate(task, gpu)),
                    "gfxtune, leanest": leanest(task, gpu, tile if name == "gemm" else None),
                }
                for label, (choice, code) in ours.items():
                    choices.append(f"{chip} {name} {label}: {choice.strategy} {choice.knobs}")
                    print_row(f"{chip} {name} {label}", counts(code, gpu))
                theirs = Path(folder, f"{name}.hsaco").read_bytes()
                print_row(f"{chip} {name} Triton", counts(theirs, gpu))
    print(*choices, sep="\n")


if __name__ == "__main__":
    main()

"""Compiles a GEMM and an attention with Triton for an AMD chip. Needs Triton alone, and no GPU.

python benchmarks/triton_kernels.py CHIP FOLDER

The kernels are those of Triton's tutorials, with all sizes known when compiling, as ours are.
It prints the rows and columns of the GEMM's tile.
"""

# Triton reads the annotations of a kernel's parameters, and has no type for a pointer.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
import sys
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

GEMM_SIZE = 4096
KEYS, HEAD_SIZE = 2048, 128


@triton.jit
def gemm(a, b, out, size: tl.constexpr, tile: tl.constexpr):
    """`b` is transposed, which is the fastest layout."""
    rows = tl.program_id(0) * tile[0] + tl.arange(0, tile[0])
    columns = tl.program_id(1) * tile[1] + tl.arange(0, tile[1])
    depth = tl.arange(0, tile[2])
    left = rows[:, None] * size + depth[None, :]
    right = columns[None, :] * size + depth[:, None]
    sums = tl.zeros((tile[0], tile[1]), tl.float32)
    for _ in range(0, size, tile[2]):
        sums = tl.dot(tl.load(a + left), tl.load(b + right), sums)
        a += tile[2]
        b += tile[2]
    tl.store(out + rows[:, None] * size + columns[None, :], sums.to(tl.float16))


@triton.jit
def attention(
    q, k, v, out, keys: tl.constexpr, size: tl.constexpr, scale: tl.constexpr, tile: tl.constexpr
):
    head = tl.program_id(1) * keys * size
    rows = tl.program_id(0) * tile[0] + tl.arange(0, tile[0])
    block, channels = tl.arange(0, tile[1]), tl.arange(0, size)
    own = head + rows[:, None] * size + channels[None, :]
    queries = tl.load(q + own)
    largest = tl.full((tile[0],), -float("inf"), tl.float32)
    total = tl.zeros((tile[0],), tl.float32)
    sums = tl.zeros((tile[0], size), tl.float32)
    k += head
    v += head
    for _ in range(0, keys, tile[1]):
        scores = tl.dot(queries, tl.load(k + block[None, :] * size + channels[:, None]))
        new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
        weights = tl.math.exp2(scores * scale - new_largest[:, None])
        shrink = tl.math.exp2(largest - new_largest)
        total = total * shrink + tl.sum(weights, 1)
        values = tl.load(v + block[:, None] * size + channels[None, :])
        sums = tl.dot(weights.to(tl.float16), values, sums * shrink[:, None])
        largest = new_largest
        k += tile[1] * size
        v += tile[1] * size
    tl.store(out + own, (sums / total[:, None]).to(tl.float16))


_EIGHT_WAVES = {"num_warps": 8, "num_stages": 2}
_MFMA_16 = _EIGHT_WAVES | {"matrix_instr_nonkdim": 16}
# For each chip, the tile and the options of the GEMM and of the attention. Of the GEMM's that we
# tried, these have the fewest LDS accesses and vector instructions without spilling.
SETTINGS: dict[str, list[tuple[tuple[int, ...], dict[str, int]]]] = {
    "gfx942": [((256, 256, 64), _MFMA_16), ((128, 64), {"num_stages": 1})],
    "gfx950": [((256, 256, 64), _MFMA_16), ((128, 64), {"num_stages": 2})],
    "gfx1100": [((128, 256, 32), _EIGHT_WAVES), ((64, 32), {"num_stages": 1})],
    "gfx1201": [((128, 256, 64), _EIGHT_WAVES), ((64, 32), {"num_stages": 1})],
}


def code_object(
    kernel: Any, chip: str, constants: dict[str, Any], options: dict[str, int]
) -> bytes:
    """As Triton compiles it at a call with aligned tensors of less than 2 GB."""
    signature = {name: "constexpr" if name in constants else "*fp16" for name in kernel.arg_names}
    promises = [["tt.divisibility", 16], ["tt.pointer_range", 32]]
    pointers = {(number,): promises for number in range(len(signature) - len(constants))}
    source = triton.compiler.ASTSource(kernel, signature, constants, pointers)
    target = GPUTarget("hip", chip, 64 if chip.startswith("gfx9") else 32)
    return bytes(triton.compile(source, target, options).asm["hsaco"])


if __name__ == "__main__":
    chip, folder = sys.argv[1:]
    scale = math.log2(math.e) / math.sqrt(HEAD_SIZE)
    sizes: tuple[dict[str, float], ...]
    sizes = {"size": GEMM_SIZE}, {"keys": KEYS, "size": HEAD_SIZE, "scale": scale}
    for kernel, size, (tile, options) in zip((gemm, attention), sizes, SETTINGS[chip], strict=True):
        code = code_object(kernel, chip, {**size, "tile": tile}, options)
        Path(folder, f"{kernel.__name__}.hsaco").write_bytes(code)
    print(*SETTINGS[chip][0][0][:2])

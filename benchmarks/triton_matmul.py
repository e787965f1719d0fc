"""A plain tiled matmul in Triton, as in its tutorial, to be timed as a peer."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

BAND_TILES = 8
"""Neighbouring programs take so many rows of tiles, so that they share their operands in L2."""


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    waves: int
    stages: int


TILINGS = (
    Tiling(128, 256, 64, waves=8, stages=3),
    Tiling(256, 128, 64, waves=8, stages=3),
    Tiling(128, 128, 64, waves=4, stages=3),
    Tiling(128, 128, 32, waves=4, stages=4),
    Tiling(128, 256, 32, waves=8, stages=4),
)


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(
    left: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    columns: tl.constexpr,
    depth: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
    band_tiles: tl.constexpr,
) -> None:
    tiles_in_a_band = band_tiles * (columns // tile_columns)
    band = tl.program_id(0) // tiles_in_a_band
    place = tl.program_id(0) % tiles_in_a_band
    row = (band * band_tiles + place % band_tiles) * tile_rows + tl.arange(0, tile_rows)
    column = place // band_tiles * tile_columns + tl.arange(0, tile_columns)
    sums = tl.zeros((tile_rows, tile_columns), tl.float32)
    for start in range(0, depth, tile_depth):
        term = start + tl.arange(0, tile_depth)
        left_tile = tl.load(left + row[:, None] * depth + term[None, :])
        right_tile = tl.load(weights + column[None, :] * depth + term[:, None])
        sums = tl.dot(left_tile, right_tile, sums)
    tl.store(result + row[:, None] * columns + column[None, :], sums.to(tl.float16))


def matmul(left: Any, weights: Any, result: Any, tiling: Tiling) -> Any:
    """Launches result = left @ weights.T in fp16, and returns the compiled kernel."""
    (rows, depth), columns = left.shape, len(weights)
    if rows % (BAND_TILES * tiling.rows) or columns % tiling.columns or depth % tiling.depth:
        raise ValueError(f"the kernel has no masks, and {tiling} does not divide the matrices")
    programs = rows // tiling.rows * (columns // tiling.columns)
    sizes = columns, depth, tiling.rows, tiling.columns, tiling.depth, BAND_TILES
    return _kernel[(programs,)](
        left, weights, result, *sizes, num_warps=tiling.waves, num_stages=tiling.stages
    )

"""The `--target` estimate beside matmul times that others measured on AMD GPUs. No GPU.

    python -m benchmarks.amd_timings FOLDER [--fit]

None of those times is of our kernels, so this tests the estimate's scale and not its ranking: the
estimate of our best schedule stands beside the best kernel that was measured for the shape.

Half of the weight shapes, chosen by a hash, are for fitting: `--fit` prints the reachable bandwidth
and the clocks under matrix load that suit them best. The errors are those of the other half.

FOLDER holds these tables, each from a repository on github.com, all under the MIT licence:

    aiter_gfx950_bf16_gemm.csv   ROCm/aiter, by AMD
    hipblaslt_gemm.csv           ROCm/hipBLASLt, by AMD
    gluon_mi300x_fp16_gemm.csv   ROCm/gfx950-gluon-tutorials, by AMD
    hipkittens.csv               HazyResearch/HipKittens, by HazyResearch
    rocm_wmma_gemm_fp16.csv      adelj88/rocm_wmma_gemm, by Adel Johar

It also holds dispatch_us.csv, with figures from the issue threads of ROCm that it names.
"""

import argparse
import csv
import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hwparams.dtypes import PRECISIONS
from hwparams.gpu import Gpu
from hwparams.products import PRODUCTS
from hwparams.validation import MAX_ELEMENTS
from strategies.interface import Footprint
from strategies.registry import STRATEGIES
from strategies.tasks.dtypes import Array
from strategies.tasks.task import Task
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.precision import lowered
from tuner.search.candidates import Candidates
from tuner.search.estimate import REACHABLE_BANDWIDTH, breakdown, roofline_us

LONG_US = 10
"""From this roofline on, a time says more of the GPU's rates than of how it was taken."""
MIN_MI210_US = 150
"""Its times seem to include about 30 µs of overhead, so the shorter ones are left out."""
MIN_ROWS_TO_FIT = 5
MATRIX, MEMORY, SHORT = "matrix", "memory", "short"
"""What bounds a matmul."""


@dataclass(frozen=True, order=True)
class Matmul:
    product: str
    dtype: str
    rows: int
    depth: int
    columns: int

    @property
    def gpu(self) -> Gpu:
        return PRODUCTS[self.product]

    @property
    def is_for_fitting(self) -> bool:
        """By the weights' shape alone, since tables repeat that for many numbers of rows."""
        return hashlib.sha256(f"{self.depth}x{self.columns}".encode()).digest()[0] % 2 == 0

    @cached_property
    def task(self) -> Task:
        dtype, builder = PRECISIONS[self.dtype], GraphBuilder()
        left = builder.input("x", (self.rows, self.depth), dtype)
        weights = builder.constant(np.broadcast_to(np.float32(1), (self.depth, self.columns)))
        builder.output("y", builder.matmul(left, weights), dtype)
        (task,) = lowered(builder.graph(), dtype).tasks
        return task

    @cached_property
    def bound(self) -> str:
        floor_us = roofline_us(self.task, self.gpu)
        if floor_us < LONG_US:
            return SHORT
        with_faster_memory = replace(self.gpu, memory_gbps=2 * self.gpu.memory_gbps)
        return MEMORY if roofline_us(self.task, with_faster_memory) < floor_us else MATRIX

    @cached_property
    def _best_schedule(self) -> list[Footprint]:
        candidates = Candidates(self.task, self.gpu)
        best = candidates[int(candidates.estimates_us.argmin())]
        return STRATEGIES[best.strategy].footprints(self.task, self.gpu, best.knobs)

    def estimate_us(self, gpu: Gpu) -> float:
        """`gpu` is its own, or that with other rates."""
        return float(sum(breakdown(need, gpu).latency_us for need in self._best_schedule))

    def us_at(self, tflops: float) -> float:
        return 2 * self.rows * self.depth * self.columns / tflops / 1e6


Timing = tuple[Matmul, float]
"""In µs."""


def _table(folder: Path, name: str) -> Iterable[dict[str, str]]:
    return csv.DictReader((folder / f"{name}.csv").read_text().splitlines())


def _recorded(folder: Path) -> Iterator[Timing]:
    def sizes(line: dict[str, str], columns: Iterable[str]) -> list[int]:
        return [int(line[column]) for column in columns]

    def fastest(matmul: Matmul, line: dict[str, str]) -> Timing:
        rates = [float(text) for name, text in line.items() if name.endswith("_tflops") and text]
        return matmul, matmul.us_at(max(rates))

    # Neither of these two names its product, so the first of the architecture stands in.
    for line in _table(folder, "aiter_gfx950_bf16_gemm"):
        yield Matmul("mi355x", "bf16", *sizes(line, "mkn")), float(line["us"])
    for line in _table(folder, "hipblaslt_gemm"):
        product = {"gfx90a": "mi210", "gfx942": "mi300x"}[line["arch"]]
        if line["batch"] == "1" and (product != "mi210" or float(line["us"]) >= MIN_MI210_US):
            yield Matmul(product, line["dtype"], *sizes(line, "nkm")), float(line["us"])
    for line in _table(folder, "gluon_mi300x_fp16_gemm"):
        yield fastest(Matmul("mi300x", "fp16", *sizes(line, "mkn")), line)
    for line in _table(folder, "hipkittens"):
        if (line["op"], line["dtype"]) == ("gemm", "bf16"):
            yield Matmul(line["gpu"], "bf16", *sizes(line, ["size"] * 3)), float(line["us"])
    for line in _table(folder, "rocm_wmma_gemm_fp16"):
        product = {"gfx1100": "rx-7900-gre", "gfx1151": "radeon-8060s"}[line["arch"]]
        yield fastest(Matmul(product, "fp16", *sizes(line, "mkn")), line)


def best_timings(folder: Path) -> list[Timing]:
    """Of each matmul, the fastest kernel in any layout. A few are larger than we can tune."""
    best_us: dict[Matmul, float] = {}
    for matmul, us in _recorded(folder):
        if math.prod(sorted((matmul.rows, matmul.depth, matmul.columns))[1:]) <= MAX_ELEMENTS:
            best_us[matmul] = min(us, best_us.get(matmul, us))
    return sorted(best_us.items())


def grouped(timings: Iterable[Timing], most: int) -> dict[tuple[str, str], list[Timing]]:
    """By product and bound, with a seeded sample of each larger group."""
    groups = defaultdict(list)
    for matmul, us in timings:
        groups[matmul.product, matmul.bound].append((matmul, us))
    return {
        key: [group[n] for n in np.random.default_rng(0).permutation(len(group))[:most]]
        for key, group in sorted(groups.items())
    }


def log_ratios(timings: Iterable[Timing], adjusted: Callable[[Gpu], Gpu] = replace) -> Array:
    """Of estimate to measurement."""
    return np.log([matmul.estimate_us(adjusted(matmul.gpu)) / us for matmul, us in timings])


def _with_bandwidth(share: float) -> Callable[[Gpu], Gpu]:
    return lambda gpu: replace(
        gpu, memory_gbps=round(gpu.memory_gbps * share / REACHABLE_BANDWIDTH)
    )


def _with_matrix_clock(mhz: float) -> Callable[[Gpu], Gpu]:
    return lambda gpu: replace(gpu, matrix_clock_mhz=int(mhz))


def _best_fit(
    timings: Sequence[Timing],
    values: Iterable[float],
    adjustment: Callable[[float], Callable[[Gpu], Gpu]],
) -> float:
    """By the mean absolute error, which a few slow library kernels do not sway."""
    return min(values, key=lambda value: np.abs(log_ratios(timings, adjustment(value))).mean())


def print_fit(groups: dict[tuple[str, str], list[Timing]]) -> None:
    streamed = [each for (_, bound), group in groups.items() if bound == MEMORY for each in group]
    share = _best_fit(streamed, (n / 100 for n in range(100, 30, -1)), _with_bandwidth)
    print(f"reachable bandwidth: {share:.2f} of the peak, from {len(streamed)} rows")
    for (product, bound), group in groups.items():
        if bound == MATRIX and len(group) >= MIN_ROWS_TO_FIT:
            peak_mhz = PRODUCTS[product].clock_mhz
            mhz = _best_fit(group, range(peak_mhz, peak_mhz // 3, -10), _with_matrix_clock)
            print(f"{product}: {mhz} MHz of {peak_mhz} under matrix load, from {len(group)} rows")


def _at_peak_rates(gpu: Gpu) -> Gpu:
    return _with_matrix_clock(0)(_with_bandwidth(1)(gpu))


def print_errors(groups: dict[tuple[str, str], list[Timing]]) -> None:
    print("estimate / measured, on rows that nothing was fitted to")
    print("product      bound  rows  geometric mean  least   most  median error  at peak rates")
    everything = [each for group in groups.values() for each in group]
    for (product, bound), group in (groups | {("all", ""): everything}).items():
        ratios, unfitted = log_ratios(group), log_ratios(group, _at_peak_rates)
        mean, least, most = np.exp([ratios.mean(), ratios.min(), ratios.max()])
        error, unfitted_error = (np.median(np.abs(np.expm1(each))) for each in (ratios, unfitted))
        figures = f"{mean:15.2f} {least:6.2f} {most:6.2f} {error:13.0%}"
        before = f"{np.exp(unfitted.mean()):9.2f} {unfitted_error:4.0%}"
        print(f"{product:12} {bound:6} {len(group):4} {figures} {before}", flush=True)


def print_dispatches(folder: Path) -> None:
    """The table of architectures has the first of these for each, and a guess for the others."""
    print("\nµs from one near-empty kernel to the next: estimate, measured")
    for line in _table(folder, "dispatch_us"):
        launch_us = PRODUCTS[line["gpu"]].arch.launch_us
        print(f"{line['gpu']:12} {line['method']:12} {launch_us:5.2f} {line['us_per_kernel']:>6}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true", help="print the rates that fit best instead")
    parser.add_argument("--rows", type=int, default=40, help="at most, for a product and a bound")
    options = parser.parse_args()
    half = [each for each in best_timings(options.folder) if each[0].is_for_fitting == options.fit]
    groups = grouped(half, options.rows)
    if options.fit:
        print_fit(groups)
    else:
        print_errors(groups)
        print_dispatches(options.folder)


if __name__ == "__main__":
    main()

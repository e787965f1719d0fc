"""The estimate's scale, beside what GPUs can do."""

from dataclasses import replace

import numpy as np

from benchmarks import amd_timings
from benchmarks.amd_timings import Matmul
from hwparams.report import Report, profile
from tuner.search.candidates import Candidates
from tuner.search.estimate import roofline_us


def test_the_power_limit_slows_a_large_matmul_and_not_one_that_streams_its_weights():
    large, streaming = (Matmul("mi300x", "fp16", rows, 4096, 4096) for rows in (4096, 1))
    gpu = large.gpu
    unlimited = replace(gpu, matrix_clock_mhz=0)
    at_the_lower_clock = replace(gpu, clock_mhz=gpu.matrix_clock_mhz)
    assert large.estimate_us(gpu) > roofline_us(large.task, at_the_lower_clock)
    assert large.estimate_us(gpu) > 1.2 * large.estimate_us(unlimited)
    assert streaming.estimate_us(gpu) < 1.05 * streaming.estimate_us(unlimited)


def test_the_power_limit_does_not_drive_fp32_off_the_matrix_cores():
    matmul = Matmul("mi300x", "fp32", 3136, 1024, 256)
    candidates = Candidates(matmul.task, matmul.gpu)
    assert candidates[int(candidates.estimates_us.argmin())].strategy == "matrix"


def test_a_queried_gpu_has_the_power_limit_of_its_product():
    mi300x, mi325x = (profile(Report("hip", "gfx942", name, {})) for name in ("MI300X", "MI325X"))
    assert 0 < mi300x.matrix_clock_mhz < mi300x.clock_mhz
    assert mi325x.matrix_clock_mhz == 0


def test_long_matmuls_that_it_was_not_fitted_to(recorded):
    timings = [
        (matmul, us)
        for matmul, us in amd_timings.best_timings(recorded / "amd-timings")
        if matmul.product == "mi300x" and not matmul.is_for_fitting
    ]
    long = amd_timings.grouped(timings, most=8)["mi300x", amd_timings.MATRIX]
    assert 0.85 < np.exp(amd_timings.log_ratios(long).mean()) < 1.25

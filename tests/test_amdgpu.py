"""The self-test for a real AMD GPU: `pytest -m amdgpu -rA > report.txt`, in under 5 minutes."""

import platform

import pytest

import tuner
from hwparams.matrix import instructions_of
from tests import models
from tuner.doctor import examine
from tuner.measure.devices import find_devices

pytestmark = pytest.mark.amdgpu

CONVOLUTION = [2, 64, 28, 28], [96, 64, 3, 3]
CASES = {
    "tiled": lambda dtype: models.conv(*CONVOLUTION, dtype, pads=[1] * 4, strides=[2, 1]),
    "matrix": lambda dtype: models.gemm(200, 520, 300, dtype),
    "winograd": lambda dtype: models.conv(*CONVOLUTION, dtype, pads=[1] * 4),
    "stem": lambda dtype: models.conv(
        [2, 3, 64, 64], [32, 3, 7, 7], dtype, pads=[3] * 4, strides=[2, 2]
    ),
    "window": lambda dtype: models.conv(
        [1, 96, 28, 28], [96, 1, 3, 3], dtype, pads=[1] * 4, group=96
    ),
    "matvec": lambda dtype: models.gemm(1, 2048, 1000, dtype),
    "attention": lambda dtype: models.attention(4, 100, 130, 64, dtype),
}


def tuned_and_checked(model, folder, tolerance, **options):
    log, inputs = folder / "log.db", models.random_inputs(model)
    report = tuner.tune(models.saved(model, folder), log=log, time_s=20, **options)
    print(*report.tasks, f"failed: {report.failed}", sep="\n")
    assert set(report.failed) <= {"spills", "registers"}
    if strategy := options.get("strategy"):
        won = [task.strategy for task in report.tasks]
        assert strategy in won, f"{strategy} won no task, so it was not tested: {won}"
    tuner.export(folder / "bundle", log=log)
    models.assert_close(
        tuner.load(folder / "bundle", cpu="target" in options)(**inputs),
        models.onnx_runtime(model, inputs),
        tolerance,
    )


def test_describe_the_machine():
    gpu = find_devices(None)[0].gpu
    print(platform.platform(), gpu, *examine(), sep="\n")
    assert gpu.arch.vendor == "amd"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 8e-3)])
@pytest.mark.parametrize("strategy", CASES)
def test_a_strategy(strategy, dtype, tolerance, tmp_path):
    model, gpu = CASES[strategy](dtype), find_devices(None)[0].gpu
    if strategy == "matrix" and not instructions_of(gpu.arch, dtype):
        pytest.skip(f"{gpu.arch.name} has no matrix instruction for {dtype}")
    tuned_and_checked(model, tmp_path, tolerance, strategy=strategy, trials=12)


def test_a_whole_model(tmp_path):
    tuned_and_checked(models.small_network(), tmp_path, 1e-4, trials=15)
    result = tuner.bench(tmp_path / "bundle")
    print(result)
    assert 0 < result.p10_us <= result.latency_us <= result.p90_us

"""What ships, as AMD kernels on the CPU, against ONNX Runtime on inputs that no check has seen."""

import os

import pytest

from tests import models
from tests.kernels import compiled_graph
from tests.random_models import random_model, unusual_inputs
from tuner.frontend.verification import verified_graph

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SEEDS = range(int(os.environ.get("GFXTUNE_TEST_SEEDS", "8")))
TARGETS = "gfx942", "gfx1100", "gfx90a", "gfx1201", "gfx906"


@pytest.mark.parametrize(
    ("in_file", "dtype", "tolerance"),
    [
        ("float32", None, 1e-3),
        ("float32", "float16", 1e-2),
        ("float32", "bfloat16", 6e-2),
        ("float16", None, 1e-2),
    ],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_on_unusual_inputs(seed, in_file, dtype, tolerance):
    model, target = random_model(seed, in_file), TARGETS[seed % len(TARGETS)]
    run = compiled_graph(verified_graph(model, dtype), target)
    cases = unusual_inputs(seed, in_file)
    huge = cases.pop("huge")
    for inputs in cases.values():
        models.assert_close(run(inputs), models.onnx_runtime(model, inputs), tolerance)
    # Only a sample can tell of such values.
    shown = verified_graph(model, dtype, huge)
    models.assert_close(shown.evaluate(huge), models.onnx_runtime(model, huge), tolerance)

"""Whole networks: tuned, exported, run, and compared with ONNX Runtime.

The AMD kernels run on the CPU, unless GFXTUNE_TEST_DEVICE names a GPU to tune and run on.
"""

import math
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tuner
from tests import models
from tests.conftest import ROOT

EXPORTED = sorted((ROOT / "tests" / "data" / "exported").glob("*.onnx"))
LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet vgg19 zfnet512"
TARGETS = "mi300x", "rx-7900-xtx", "r9-nano", "mi210", "rx-9070-xt"


@pytest.fixture
def through_gfxtune(tmp_path, request):
    """Each task gets its first working candidate, on a target that varies with the test."""

    def run(path, inputs):
        device, log = os.environ.get("GFXTUNE_TEST_DEVICE"), tmp_path / "log.db"
        target = None if device else TARGETS[sum(request.node.name.encode()) % len(TARGETS)]
        shapes = {name: array.shape for name, array in inputs.items()}
        tuner.tune(path, target=target, device=device, shapes=shapes, trials=1, log=log)
        report = tuner.export(tmp_path / "bundle", log=log)
        return tuner.load(tmp_path / "bundle", device=device, cpu=not device)(**inputs), report

    return run


def light_network(name):
    """With random weights in place of its constant ones, and logits in place of its softmax."""
    folder = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
    model, random = onnx.load(folder / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, (out,) = shapes[node.input[0]], node.output
        fan_in = math.prod(shape[1:]) if shape[0] > 1 else shape[-1]
        values = random.standard_normal(shape, "f") / np.float32(max(fan_in, 4) ** 0.5)
        graph.initializer.append(
            numpy_helper.from_array(abs(values) + 0.5 if out in variances else values, out)
        )
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
    model.ir_version = 7
    return model


@pytest.mark.parametrize(
    "name", ["squeezenet", *(pytest.param(n, marks=pytest.mark.slow) for n in LIGHT.split())]
)
def test_onnxs_light_networks(name, tmp_path, through_gfxtune):
    model = light_network(name)
    inputs = models.random_inputs(model)
    results, _ = through_gfxtune(models.saved(model, tmp_path), inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs))


@pytest.mark.parametrize("path", EXPORTED, ids=lambda path: path.stem)
def test_networks_from_both_of_pytorchs_exporters(path, through_gfxtune):
    model = onnx.load(path)
    inputs = models.random_inputs(model)
    results, report = through_gfxtune(path, inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs))
    assert any(task.strategy == "attention" for task in report.tasks) == ("vit" in path.stem)


@pytest.mark.slow
def test_minilm(through_gfxtune):
    path = os.environ.get("GFXTUNE_TEST_MINILM") or pytest.importorskip(
        "huggingface_hub"
    ).hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    random = np.random.default_rng(0)
    inputs = {
        "input_ids": random.integers(0, 30000, (2, 48)),
        "attention_mask": (np.arange(48) < [[48], [29]]).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (2, 48)),
    }
    results, report = through_gfxtune(path, inputs)
    models.assert_close(results, models.onnx_runtime(onnx.load(path), inputs))
    assert [task.weight for task in report.tasks if task.strategy == "attention"] == [6]
    # A layer: four matmuls, of which one has the GELU, attention, and two normalisations.
    assert sum(task.weight for task in report.tasks) <= 6 * 7 + 2


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 4e-3), (ml_dtypes.bfloat16, 3e-2)])
def test_an_nhwc_input_with_sixteen_bit_weights(dtype, tolerance, tmp_path, through_gfxtune):
    def network(stored, computed):
        net = models.Builder(dtype=computed)
        weights = net.random.normal(size=[16, 8, 3, 3]).astype(stored).astype(computed)
        image = net("Transpose", net.input("bild/0 \u00e4", [1, 9, 9, 8]), perm=[0, 3, 1, 2])
        y = net("Transpose", net("Conv", image, net.constant(weights)), perm=[0, 2, 3, 1])
        return net.model(opset=22, **{"\u51fa\u529b 1": net("Relu", y)})

    inputs = models.random_inputs(network(dtype, dtype))
    results, report = through_gfxtune(models.saved(network(dtype, dtype), tmp_path), inputs)
    wide = models.onnx_runtime(network(dtype, "f"), {n: x.astype("f") for n, x in inputs.items()})
    models.assert_close(results, {n: y.astype(dtype) for n, y in wide.items()}, tolerance)
    assert len(report.tasks) == 1

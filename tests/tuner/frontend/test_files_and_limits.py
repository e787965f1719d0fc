"""Models from strangers, and models that are too large."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

from hwparams.products import find_product
from hwparams.validation import MAX_ELEMENTS
from tests import models
from tests.kernels import compiled_choice
from tuner.choices import Choices
from tuner.emulator.machine import UNWRITTEN, Argument, CpuKernel
from tuner.errors import InputError
from tuner.frontend.example import example_inputs
from tuner.frontend.interface import Findings
from tuner.frontend.limits import MAX_NODES
from tuner.frontend.onnx_front_end import OnnxModel
from tuner.job.workload import checked_workload


def read(path, gpu=None, **options):
    gpu = gpu or find_product("r9-nano")
    return checked_workload(OnnxModel(str(path)), Choices(**options), Findings(), None, gpu, print)


def with_weights_in(location, folder, dims=(4, 4)):
    model = models.gemm(4, 4, 4)
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location, weight.dims[:] = onnx.TensorProto.EXTERNAL, dims
    weight.external_data.add(key="location", value=location)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("location", ["../secret", "inner/../../secret", "{}/secret", "link"])
def test_weights_outside_the_models_folder_are_not_read(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    (folder / "inner").mkdir()
    (tmp_path / "secret").write_bytes(bytes(64))
    (folder / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(InputError, match="outside its own folder"):
        read(with_weights_in(location.format(tmp_path), folder))


def test_weights_in_a_folder_below_are_read(tmp_path):
    (tmp_path / "inner").mkdir()
    np.eye(4, dtype="f").tofile(tmp_path / "inner" / "w")
    (graph,) = read(with_weights_in("inner/w", tmp_path)).graphs
    outputs = graph.evaluate(inputs := example_inputs(graph))
    bias = onnx.numpy_helper.to_array(models.gemm(4, 4, 4).graph.initializer[1])
    np.testing.assert_allclose(outputs["y"], inputs["x"] + bias, atol=1e-6)


def test_a_models_own_functions_are_written_out(tmp_path):
    net = models.Builder()
    model = net.model(y=net("Twice", net.input("x", [3]), domain="mine"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("mine", "Twice", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.add(domain="mine", version=1)
    (graph,) = read(models.saved(model, tmp_path)).graphs
    outputs = graph.evaluate(inputs := example_inputs(graph))
    np.testing.assert_array_equal(outputs["y"], 2 * inputs["x"])


def test_too_many_nodes(tmp_path):
    net = models.Builder()
    x = net.input("x", [4])
    for _ in range(MAX_NODES):
        x = net("Relu", x)
    with pytest.raises(InputError, match=rf"{MAX_NODES + 1} nodes \(limit: {MAX_NODES}\)"):
        read(models.saved(net.model(y=x), tmp_path))


def test_too_large_a_tensor_is_refused_before_it_is_made(tmp_path):
    limit = r"\(limit: 1000000000\)"
    with pytest.raises(InputError, match=f"'w0' has too many elements: 4294967296 {limit}"):
        read(with_weights_in("missing", tmp_path, dims=(1 << 16, 1 << 16)))
    net = models.Builder()
    outer = net("Add", net.input("a", ["n", 1]), net.input("b", [1, 1 << 16]))
    path = models.saved(net.model(y=net("ReduceMax", outer)), tmp_path)
    with pytest.raises(InputError, match=f"'v0' has too many elements: 2147549184 {limit}"):
        read(path, shapes={"a": [[(1 << 15) + 1, 1]]})
    with pytest.raises(InputError, match=f"'a' has too many elements: 100000000000 {limit}"):
        read(path, shapes={"a": [[10**11, 1]]})


def test_the_last_elements_of_the_largest_tensor_are_right():
    net, gpu = models.Builder(), find_product("mi300x")
    task = models.main_task(net.model(y=net("Neg", net.input("x", [MAX_ELEMENTS]))))
    (kernel,) = compiled_choice(task, gpu)[1].kernels
    # Only the pages that are touched take memory.
    x, y, writers = (np.zeros(MAX_ELEMENTS, dtype) for dtype in ("f", "f", "i"))
    x[-9000:], writers[-9000:] = np.arange(9000), UNWRITTEN
    arguments = [
        Argument(n, y, writers) if n in kernel.writes else Argument(n, x) for n in kernel.args
    ]
    last = np.array([kernel.workgroups - 1])
    CpuKernel(kernel.llvm_ir, kernel.resources.kernel, gpu.arch).launch(
        arguments, last, kernel.threads
    )
    np.testing.assert_array_equal(y[-64:], -x[-64:])
    net = models.Builder(dtype="int64")
    with pytest.raises(InputError, match=r"limit: 500000000"):
        models.graph_of(net.model(y=net("Neg", net.input("x", [MAX_ELEMENTS]))))


def test_more_than_the_gpus_memory(tmp_path):
    path = models.saved(models.small_network(batch="n"), tmp_path)
    small = replace(find_product("r9-nano"), memory_mib=1024)
    with pytest.raises(InputError, match=r"at least 2\d\d\d MiB .* r9-nano has 1024 MiB"):
        read(path, small, shapes={"image": [[200_000, 3, 16, 16]]})


def test_a_size_of_zero_can_be_bound_but_not_to_nothing(tmp_path, capsys):
    path = models.saved(models.small_network(batch=0), tmp_path)
    assert not read(path).tasks and "--shape can bind" in capsys.readouterr().out
    assert len(read(path, shapes={"image": [[2, 3, 16, 16]]}).tasks) == 5
    with pytest.raises(InputError, match="no input has any element"):
        read(path, shapes={"image": [[0, 3, 16, 16]]})

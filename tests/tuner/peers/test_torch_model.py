"""Needs PyTorch, which is no dependency of ours, and skips without it."""

import pytest

from tests import models
from tuner.errors import InputError
from tuner.frontend.builtin import BUILTIN_MODELS
from tuner.frontend.example import example_inputs

torch = pytest.importorskip("torch")

MODELS = {
    **{name: BUILTIN_MODELS[name] for name in ("resnet50", "mobilenetv2", "bert-base")},
    "uneven-padding": lambda: models.conv([2, 8, 9, 7], [4, 4, 3, 2], pads=[0, 1, 2, 0], group=2),
    "attention": lambda: models.attention(2, 5, 7, 8),
    "fp16": lambda: models.gemm(5, 16, 8, "float16"),
}


def run(model, inputs, layout=torch.contiguous_format):
    from tuner.peers.torch_model import TorchModel, simplified

    graph = simplified(model, {name: array.shape for name, array in inputs.items()})
    peer = TorchModel(graph, "cpu", torch.float32, layout)
    results = peer({name: peer.tensor(array) for name, array in inputs.items()})
    return {name: result.numpy() for name, result in results.items()}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", MODELS)
def test_the_peer_does_the_same_work(name, layout):
    model = MODELS[name]()
    inputs = example_inputs(models.graph_of(model))
    references = models.onnx_runtime(model, inputs)
    results = {n: x.astype(references[n].dtype) for n, x in run(model, inputs, layout).items()}
    models.assert_close(results, references, 2e-3 if name == "fp16" else 1e-4)


def test_an_operator_that_it_lacks_is_named():
    net = models.Builder()
    model = net.model(y=net("Atan", net.input("x", [3])))
    with pytest.raises(InputError, match="lacks the operators Atan"):
        run(model, models.random_inputs(model))

"""Models that need no download: the real architectures, with seeded random weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strategies.tasks.dtypes import Array


class _Network:
    def __init__(self, dtype: str = "float32") -> None:
        self.random, self.dtype = np.random.default_rng(0), np.dtype(dtype)
        # Built in place, since joining the parts at the end would copy the weights twice.
        self.whole = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)])
        graph = self.whole.graph
        self.inputs, self.nodes, self.weights = graph.input, graph.node, graph.initializer

    def input(self, name: str, shape: list[int | str], dtype: str | None = None) -> str:
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def scalar(self, value: float) -> str:
        return self.constant(np.array(value, self.dtype))

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, array: Array) -> str:
        name = f"weight{len(self.weights)}"
        self.weights.add().CopyFrom(numpy_helper.from_array(array, name))
        return name

    def uniform(self, shape: Sequence[int], deviation: float, mean: float = 0) -> str:
        unit = self.random.random(shape, np.float32) - np.float32(0.5)
        values = unit * np.float32(deviation * math.sqrt(12)) + np.float32(mean)
        return self.constant(values.astype(self.dtype, copy=False))

    def linear(self, x: str, inputs: int, outputs: int, bias: bool = True) -> str:
        x = self.node("MatMul", x, self.uniform((inputs, outputs), 1 / math.sqrt(inputs)))
        return self.node("Add", x, self.uniform([outputs], 0.1)) if bias else x

    def layer_norm(self, x: str, size: int) -> str:
        weights = self.uniform([size], 0.05, 1), self.uniform([size], 0.05)
        return self.node("LayerNormalization", x, *weights, epsilon=1e-12)

    def conv_norm(
        self,
        x: str,
        channels: tuple[int, int],
        size: int,
        stride: int = 1,
        gain: float = 1,
        groups: int = 1,
    ) -> str:
        shape = channels[1], channels[0] // groups, size, size
        kernel, outputs = self.uniform(shape, math.sqrt(2 / math.prod(shape[1:]))), channels[1]
        x = self.node("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)
        statistics = [self.uniform([outputs], 0.05, mean) for mean in (gain, 0, 0, 1)]
        return self.node("BatchNormalization", x, *statistics)

    def classify(self, x: str, channels: int) -> str:
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weights = self.uniform((1000, channels), 1 / math.sqrt(channels))
        return self.node("Gemm", x, weights, self.uniform([1000], 0.1), transB=1)

    def model(self, **outputs: str) -> onnx.ModelProto:
        code, graph = helper.np_dtype_to_tensor_dtype(self.dtype), self.whole.graph
        graph.name = "builtin"
        for name, x in outputs.items():
            graph.node.append(helper.make_node("Identity", [x], [name]))
            graph.output.append(helper.make_tensor_value_info(name, code, None))
        return self.whole


def resnet(depths: Sequence[int] = (3, 4, 6, 3)) -> onnx.ModelProto:
    """Version 1.5, which strides in the 3x3 convolution, as torchvision's does."""
    net = _Network()
    x = net.node(
        "Relu", net.conv_norm(net.input("input", ["batch", 3, 224, 224]), (3, 64), 7, stride=2)
    )
    x, channels = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in zip((64, 128, 256, 512), depths, strict=True):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = net.node("Relu", net.conv_norm(x, (channels, width), 1))
            y = net.node("Relu", net.conv_norm(y, (width, width), 3, stride))
            y = net.conv_norm(y, (width, 4 * width), 1, gain=(sum(depths)) ** -0.5)
            if block == 0:
                x = net.conv_norm(x, (channels, 4 * width), 1, stride, gain=0.7)
            x, channels = net.node("Relu", net.node("Add", y, x)), 4 * width
    return net.model(logits=net.classify(x, channels))


def mobilenetv2() -> onnx.ModelProto:
    net = _Network()

    def relu6(x: str) -> str:
        return net.node("Clip", x, net.scalar(0), net.scalar(6))

    x, channels = (
        relu6(net.conv_norm(net.input("input", ["batch", 3, 224, 224]), (3, 32), 3, 2)),
        32,
    )
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, blocks, stride in stages:
        for block in range(blocks):
            hidden = channels if width == 16 else 6 * channels
            y = x if hidden == channels else relu6(net.conv_norm(x, (channels, hidden), 1))
            y = relu6(net.conv_norm(y, (hidden, hidden), 3, 1 if block else stride, groups=hidden))
            y = net.conv_norm(y, (hidden, width), 1, gain=0.3 if block else 0.7)
            x, channels = net.node("Add", x, y) if block else y, width
    return net.model(logits=net.classify(relu6(net.conv_norm(x, (channels, 1280), 1)), 1280))


def bert_base() -> onnx.ModelProto:
    """The encoder, on 128 tokens."""
    net, tokens, size, heads = _Network(), 128, 768, 12
    ids, mask = (
        net.input(name, ["batch", tokens], "int64") for name in ("input_ids", "attention_mask")
    )
    words = net.node("Gather", net.uniform((30522, size), 1), ids)
    x = net.layer_norm(net.node("Add", words, net.uniform((tokens, size), 1)), size)
    hidden = net.node("Sub", net.scalar(1), net.node("Cast", mask, to=onnx.TensorProto.FLOAT))
    penalty = net.node("Unsqueeze", net.node("Mul", hidden, net.scalar(-10000)), net.integers(1, 2))

    def by_head(x: str, *order: int) -> str:
        x = net.node("Reshape", net.linear(x, size, size), net.integers(0, tokens, heads, -1))
        return net.node("Transpose", x, perm=order)

    for _ in range(12):
        scores = net.node("MatMul", by_head(x, 0, 2, 1, 3), by_head(x, 0, 2, 3, 1))
        scores = net.node(
            "Add", net.node("Mul", scores, net.scalar((size // heads) ** -0.5)), penalty
        )
        y = net.node("MatMul", net.node("Softmax", scores, axis=-1), by_head(x, 0, 2, 1, 3))
        y = net.node(
            "Reshape", net.node("Transpose", y, perm=[0, 2, 1, 3]), net.integers(0, tokens, size)
        )
        x = net.layer_norm(net.node("Add", net.linear(y, size, size), x), size)
        y = net.linear(x, size, 4 * size)
        gate = net.node(
            "Add", net.node("Erf", net.node("Mul", y, net.scalar(0.5**0.5))), net.scalar(1)
        )
        y = net.node("Mul", net.node("Mul", y, gate), net.scalar(0.5))
        x = net.layer_norm(net.node("Add", net.linear(y, 4 * size, size), x), size)
    return net.model(last_hidden_state=x)


def mistral_7b_decode() -> onnx.ModelProto:
    """The linear layers of one decoder block, for one token, in fp16. The attention between them
    needs a cache, so its result is an input and the queries, keys and values are outputs."""
    net, size, inner = _Network("float16"), 4096, 14336
    x, attended = (net.input(name, ["batch", size]) for name in ("hidden", "attended"))
    q, k, v = (net.linear(x, size, outputs, bias=False) for outputs in (size, 1024, 1024))
    x = net.node("Add", net.linear(attended, size, size, bias=False), x)
    gate, up = (net.linear(x, size, inner, bias=False) for _ in range(2))
    y = net.node("Mul", net.node("Mul", gate, net.node("Sigmoid", gate)), up)
    return net.model(
        query=q, key=k, value=v, output=net.node("Add", net.linear(y, inner, size, bias=False), x)
    )


BUILTIN_MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    "resnet50": resnet,
    "mobilenetv2": mobilenetv2,
    "bert-base": bert_base,
    "mistral-7b-decode": mistral_7b_decode,
}

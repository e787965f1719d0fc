"""The norms, activations and products that ONNX Runtime's optimiser makes of several nodes."""

import math
from typing import Any

import numpy as np

from tuner.frontend.normalisations import root_mean_square, root_mean_square_norm
from tuner.frontend.site import Site

_SKIP_EPSILON = 1e-12
_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "HardSwish": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
"""Of the activations that may follow a convolution or a Gemm."""


def _plus(site: Site, x: str, term: str) -> str:
    """The term may be left out."""
    return site.emit("Add", x, term) if term else x


def _layer_norm(site: Site, x: str, gain: str, shift: str) -> str:
    epsilon = site.attributes.get("epsilon", _SKIP_EPSILON)
    shift = shift or site.literal(np.zeros(site.shape(gain), np.float32))
    return site.emit("LayerNormalization", x, gain, shift, axis=-1, epsilon=epsilon)


def simplified_norm(site: Site) -> None:
    if site.gives(1):
        raise site.refusal("its output number 2")
    root_mean_square_norm(site)


def skip_norm(site: Site) -> None:
    site.refuse_all_but("epsilon")
    is_simplified = site.node.op_type == "SkipSimplifiedLayerNormalization"
    x = _plus(site, site.input(0), site.input(3 if is_simplified else 4))
    total = site.emit("Add", x, site.input(1))
    if is_simplified:
        epsilon = site.attributes.get("epsilon", _SKIP_EPSILON)
        deviation = root_mean_square(site, total, [len(site.shape(total)) - 1], epsilon)
        result = site.emit("Mul", site.emit("Div", total, deviation), site.input(2))
    else:
        result = _layer_norm(site, total, site.input(2), site.input(3))
    site.finish_all(result, "", "", total)


def embedding_norm(site: Site) -> None:
    site.refuse_all_but("epsilon", "mask_index_type")
    batch, length = site.shape(site.input(0))

    def looked_up(indices: int, table: int) -> str:
        site.check_indices(indices, 0, site.shape(site.input(table))[0] - 1)
        return site.emit("Gather", site.input(table), site.input(indices))

    if site.input(8):
        positions = looked_up(8, 3)
    elif length > (rows := site.shape(site.input(3))[0]):
        raise site.fault(f"it has {rows} positions for {length} tokens")
    else:
        positions = site.slice(site.input(3), 0, 0, length)
    total = site.emit("Add", looked_up(0, 2), positions)
    total = _plus(site, total, site.input(1) and looked_up(1, 4))
    if mask := site.input(7):
        is_token = site.emit("Equal", mask, np.int32(1))
        lengths = site.reduce("ReduceSum", site.cast(is_token, np.int32), [1], keepdims=0)
    else:
        lengths = site.literal(np.zeros(batch, np.int32))
    site.finish_all(_layer_norm(site, total, site.input(5), site.input(6)), lengths, total)


def gelu(site: Site) -> None:
    """Gelu and BiasGelu, and FastGelu, which approximates them."""
    site.refuse_all_but()
    x = _plus(site, site.input(0), site.input(1))
    if site.node.op_type == "FastGelu":
        slope = math.sqrt(2 / math.pi)
        bend = site.emit("Mul", site.emit("Mul", x, x), np.float32(0.044715 * slope))
        curve = site.emit("Tanh", site.emit("Mul", x, site.emit("Add", bend, np.float32(slope))))
    else:
        curve = site.emit("Erf", site.emit("Mul", x, np.float32(math.sqrt(0.5))))
    share = site.emit("Mul", site.emit("Add", curve, np.float32(1)), np.float32(0.5))
    site.finish(site.emit("Mul", x, share))


def quick_gelu(site: Site) -> None:
    site.refuse_all_but("alpha")
    x, alpha = site.input(0), np.float32(site.attributes.get("alpha", 1.702))
    site.finish(site.emit("Mul", x, site.emit("Sigmoid", site.emit("Mul", x, alpha))))


def fused_matmul(site: Site) -> None:
    site.refuse_all_but("alpha", "transA", "transB", "transBatchA", "transBatchB")
    operands = []
    for x, side in zip(site.node.input, "AB", strict=True):
        order = list(range(len(site.shape(x))))
        if site.attributes.get(f"transBatch{side}"):
            order.insert(-1, order.pop(0))
        if site.attributes.get(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        operands.append(site.transpose(x, *order))
    product, alpha = site.emit("MatMul", *operands), site.attributes.get("alpha", 1)
    site.finish(product if alpha == 1 else site.emit("Mul", product, np.float32(alpha)))


def _activated(site: Site, x: str) -> str:
    """A convolution lists its activation's parameters, and a Gemm has an attribute for each."""
    name, listed = site.text("activation", ""), site.attributes.get("activation_params", [])
    if name == "Clip" and len(listed) == 2:
        return site.clamped(x, *listed)
    if name not in _PARAMETERS:
        if name:
            raise site.refusal(f"the activation {name}")
        return x
    given: dict[str, Any] = dict(zip(_PARAMETERS[name], listed, strict=False))
    for parameter in _PARAMETERS[name]:
        if f"activation_{parameter}" in site.attributes:
            given[parameter] = site.attributes[f"activation_{parameter}"]
    return site.emit(name, x, **given)


def with_activation(site: Site) -> None:
    """FusedConv, which may add a fourth input first, and FusedGemm."""
    own = {name: x for name, x in site.attributes.items() if not name.startswith("activation")}
    inputs = filter(None, site.node.input[:3])
    product = site.emit(site.node.op_type.removeprefix("Fused"), *inputs, **own)
    site.finish(_activated(site, _plus(site, product, site.input(3))))

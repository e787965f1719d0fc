"""The rows that `against_pytorch.py` times: each a network, a precision, and its ONNX file."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch

from benchmarks import networks, peer, same_features
from benchmarks.networks import Network
from strategies.tasks.dtypes import Array
from tuner.frontend.builtin import bert_base


@dataclass(frozen=True)
class Row:
    build: Callable[[], Network]
    dtype: str = "fp16"
    is_exported_in_dtype: bool = False
    """Then its inputs and outputs have that type too. Otherwise `--dtype` lowers an fp32 file."""
    same_features_us: Callable[[Any, list[Any]], float] | None = None
    """Times a peer that keeps to what AMD GPUs have too, given the module and its inputs."""
    built_in: Callable[[], onnx.ModelProto] | None = None
    """Stands in for the export: the same layers and inputs, with other weights."""
    streams_its_weights: bool = False
    """Whether to report the rate at which it reads them."""

    def network(self) -> Network:
        torch.manual_seed(0)
        network = self.build()
        # No trained model has biases of zero or gains of one, and an exporter may drop them.
        for weight in network.module.eval().parameters():
            if (weight == 0).all() or (weight == 1).all():
                weight.data += torch.randn_like(weight) * 0.05
        return network

    def write_onnx(self, network: Network, path: Path, legacy_exporter: bool) -> dict[str, Array]:
        """Returns the inputs, by their names in the file."""
        dtype = self.dtype if self.is_exported_in_dtype else "fp32"
        inputs = tuple(peer.inputs_on("cpu", network, dtype))
        names = [f"x{number}" for number in range(len(inputs))]
        if self.built_in:
            onnx.save(model := self.built_in(), path)
            names = [value.name for value in model.graph.input]
        else:
            module = copy.deepcopy(network.module).to(peer.DTYPES[dtype])
            torch.onnx.export(
                module, inputs, path, input_names=names, dynamo=not legacy_exporter, verbose=False
            )
        return {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}


def in_fp16(build: Callable[[], Network], **others: Any) -> Row:
    """As a part of a model that is in fp16 already."""
    return Row(build, "fp16", is_exported_in_dtype=True, **others)


def _vision(name: str, dtype: str, batch: int) -> Row:
    return Row(lambda: networks.vision(name, batch), dtype)


MODELS = {
    "efficientnet-fp16-b1": _vision("efficientnet_b0", "fp16", 1),
    "resnet50-fp16-b1": _vision("resnet50", "fp16", 1),
    "convnext-fp16-b1": _vision("convnext_tiny", "fp16", 1),
    "swin-fp16-b1": _vision("swin_t", "fp16", 1),
    "bert-fp16-1x128": Row(lambda: networks.bert(1, 128)),
    "resnet50-fp16-b64": _vision("resnet50", "fp16", 64),
    "llama-fp16-decode": in_fp16(lambda: networks.llama(tokens=1, past_tokens=2047)),
    "whisper-fp16-encoder": Row(networks.whisper_encoder),
    "vit-fp16-b16": _vision("vit_b_16", "fp16", 16),
    "bert-fp16-8x512": Row(lambda: networks.bert(8, 512)),
    "llama-fp16-prefill": in_fp16(lambda: networks.llama(tokens=1024, past_tokens=0)),
    "vae-fp16-decoder": Row(networks.vae_decoder),
}
"""The twelve whose geometric mean sums up how we stand."""
_OTHER_MODELS = {
    "resnet50-fp32-b1": _vision("resnet50", "fp32", 1),
    "resnet50-fp32-b16": _vision("resnet50", "fp32", 16),
    "resnet50-fp16-b16": _vision("resnet50", "fp16", 16),
    "mobilenetv2-fp32-b1": _vision("mobilenet_v2", "fp32", 1),
    "bert-base-fp16-b1": Row(lambda: networks.bert(1, 128, padding=28), built_in=bert_base),
}
_LAYERS = {
    "gemm-fp16-4096": in_fp16(
        lambda: networks.linear(4096, 4096, 4096, bias=False),
        same_features_us=same_features.triton_matmul_us,
    ),
    "matvec-fp16": in_fp16(lambda: networks.linear(1, 4096, 14336), streams_its_weights=True),
    "attention-fp16-causal": in_fp16(
        lambda: networks.attention(
            heads=16, queries=2048, keys=2048, head_size=128, is_causal=True
        ),
        same_features_us=same_features.flash_attention_us,
    ),
    "attention-fp16-decode": in_fp16(
        lambda: networks.attention(heads=32, key_heads=8, queries=1, keys=2048, head_size=64),
        same_features_us=same_features.flash_attention_us,
    ),
    "groupnorm-fp16-nchw": in_fp16(lambda: networks.group_norm(1, 128, 256, 256, is_nhwc=False)),
    "groupnorm-fp16-nhwc": in_fp16(lambda: networks.group_norm(1, 128, 256, 256)),
}
ROWS = MODELS | _OTHER_MODELS | _LAYERS

"""Peers that, like us, keep to what AMD GPUs have too: operands pass through registers.

On an H100, PyTorch's own matmul and attention use `wgmma` and TMA instead.
"""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tuner.peers.with_torch import graph_us


def flash_attention_us(module: Any, inputs: Sequence[Any]) -> float:
    """FlashAttention 2, which is on `mma.sync`."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return graph_us(lambda: module(*inputs))


def triton_matmul_us(layer: Any, inputs: Sequence[Any]) -> float:
    """The best of some tilings on `mma.sync`, for a linear layer with no bias."""
    os.environ["DISABLE_MMA_V3"] = "1"
    from benchmarks.triton_matmul import TILINGS, matmul

    (left,) = inputs
    wanted = layer(left)
    times_us = []
    for tiling in TILINGS:
        result = torch.zeros_like(wanted)
        launch = partial(matmul, left, layer.weight, result, tiling)
        if "wgmma" in launch().asm.get("ptx", ""):
            raise RuntimeError("this version of Triton ignores DISABLE_MMA_V3")
        torch.testing.assert_close(result, wanted, rtol=1e-2, atol=1e-2)
        times_us.append(graph_us(launch))
    return min(times_us)

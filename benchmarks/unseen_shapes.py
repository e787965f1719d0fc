"""Attention, norms and matmuls from other networks, with odd lengths and head sizes, in fp16.

    python -m benchmarks.unseen_shapes --time 10 [NAME...]
    python -m benchmarks.unseen_shapes --target mi300x [NAME...]

The first times each beside PyTorch, as `against_pytorch` does a row. The second needs no GPU and
measures nothing: it checks the winners on the CPU, and prints their estimates and rooflines.
"""

import argparse
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn

import tuner
from benchmarks.against_pytorch import parser_of, run_rows
from benchmarks.networks import Network, attention, group_norm, in_nhwc, linear, one_layer
from benchmarks.rows import Row, in_fp16

SHAPES: dict[str, Callable[[], Network]] = {
    "dinov2-attention": lambda: attention(heads=12, queries=1370, keys=1370, head_size=64),
    "siglip-attention": lambda: attention(batch=2, heads=16, queries=729, keys=729, head_size=72),
    "clip-text-attention": lambda: attention(
        batch=8, heads=12, queries=77, keys=77, head_size=64, is_causal=True
    ),
    "unet-self-attention": lambda: attention(heads=8, queries=4096, keys=4096, head_size=40),
    "unet-cross-attention": lambda: attention(
        batch=2, heads=8, queries=256, keys=77, head_size=160
    ),
    "phi2-prefill-attention": lambda: attention(
        heads=32, queries=611, keys=611, head_size=80, is_causal=True
    ),
    "gemma-prefill-attention": lambda: attention(
        heads=8, key_heads=1, queries=1021, keys=1021, head_size=256, is_causal=True
    ),
    "qwen2-decode-attention": lambda: attention(
        heads=28, key_heads=4, queries=1, keys=3001, head_size=128
    ),
    "whisper-cross-attention": lambda: attention(heads=20, queries=5, keys=1500, head_size=64),
    "unet-group-norm": lambda: group_norm(2, 320, 64, 96),
    "sdxl-group-norm": lambda: group_norm(2, 1920, 38, 26),
    "style-instance-norm": lambda: in_nhwc(nn.InstanceNorm2d(32, affine=True), 1, 32, 360, 638),
    "wav2vec2-group-norm": lambda: one_layer(nn.GroupNorm(512, 512), 1, 512, 15999),
    "falcon-layer-norm": lambda: one_layer(nn.LayerNorm(4544), 333, 4544),
    "gpt2-log-softmax": lambda: one_layer(nn.LogSoftmax(-1), 5, 50257),
    "siglip-mlp": lambda: linear(729, 1152, 4304),
    "falcon-qkv": lambda: linear(333, 4544, 4672, bias=False),
    "qwen2-batched-decode": lambda: linear(7, 18944, 3584, bias=False),
    "whisper-logits": lambda: linear(5, 1280, 51866, bias=False),
    "bert-masked-words": lambda: linear(77, 768, 30522),
}


def print_estimates(rows: Mapping[str, Row], options: argparse.Namespace) -> None:
    print(f"{'shape':24} {'estimate, us':>12} {'roofline':>8} {'ratio':>5}  strategies")
    for name, row in rows.items():
        with tempfile.TemporaryDirectory() as scratch:
            path, log = Path(scratch, "model.onnx"), Path(scratch, "log.db")
            row.write_onnx(row.network(), path, options.legacy_exporter)
            report = tuner.tune(path, target=options.target, time_s=options.time, log=log)
        assert report.latency_us
        roofline_us = sum(task.weight * task.roofline_us for task in report.tasks)
        ratio = report.latency_us / roofline_us
        figures = f"{report.latency_us:12.1f} {roofline_us:8.1f} {ratio:5.1f}"
        print(f"{name:24} {figures} ", *(task.strategy for task in report.tasks), flush=True)


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SHAPES))
    parser.add_argument("--target", help="estimate for this GPU, with no peer")
    options = parser.parse_args()
    if unknown := sorted(set(options.names) - set(SHAPES)):
        parser.error(f"unknown shapes: {', '.join(unknown)}")
    rows = {name: in_fp16(SHAPES[name]) for name in options.names or SHAPES}
    if options.target:
        print_estimates(rows, options)
    else:
        run_rows(rows, options)


if __name__ == "__main__":
    main()

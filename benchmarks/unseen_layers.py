"""Layers of other networks, which no strategy and no constant of the estimate was shaped on.

    python -m benchmarks.unseen_layers fp32 --time 60

Prints each beside PyTorch, and how the estimate's first pick compares with the best found.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean

import onnx

import tuner
from benchmarks.layers import Layer, layer_model, peer_layer_us
from hwparams.dtypes import PRECISIONS
from hwparams.gpu import Gpu
from logs.store import open_log
from tuner.frontend.pipeline import default_graph
from tuner.search.candidates import Candidate, Candidates

LAYERS: dict[str, Layer] = {
    "VGG-16 conv1_2": (1, 224, 64, 64, 3, 1, 1),
    "VGG-16 conv4_2": (4, 28, 512, 512, 3, 1, 1),
    "AlexNet conv2": (8, 27, 64, 192, 5, 1, 1),
    "Inception-v3 1x1": (1, 35, 288, 48, 1, 1, 1),
    "Inception-v3 5x5": (8, 35, 48, 64, 5, 1, 1),
    "DenseNet-121 3x3": (1, 28, 128, 32, 3, 1, 1),
    "DenseNet-121 1x1": (4, 14, 992, 128, 1, 1, 1),
    "YOLOv5 stem": (1, 640, 3, 32, 6, 2, 1),
    "YOLOv8 down": (1, 80, 128, 256, 3, 2, 1),
    "YOLOv3 head": (1, 26, 512, 255, 1, 1, 1),
    "U-Net bottom": (1, 32, 1024, 1024, 3, 1, 1),
    "Stable Diffusion 3x3": (2, 64, 320, 320, 3, 1, 1),
    "ResNeXt-50 grouped": (8, 28, 256, 256, 3, 1, 32),
    "ConvNeXt depthwise": (8, 28, 192, 192, 7, 1, 192),
    "EfficientNet depthwise": (1, 56, 144, 144, 5, 2, 144),
    "ViT-B MLP": (197, 768, 3072),
    "Whisper encoder": (1500, 512, 2048),
    "GPT-2 head": (1, 768, 50257),
    "Llama prefill": (512, 4096, 4096),
    "DLRM top": (2048, 479, 1024),
}


def run(dtype: str, device: str, time_s: float, log: Path) -> None:
    model = layer_model(list(LAYERS.values()), PRECISIONS[dtype])
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        report = tuner.tune(file.name, device=device, time_s=time_s, log=log)
    with open_log(log) as opened:
        gpu = Gpu.from_json((latest := opened.run()).setup.gpu)
        trials = [trial for trial in opened.trials(latest) if trial.latency_us]
    print("layer                         us roofline    peer ratio first trials strategy")
    ratios, first_picks = [], []
    tasks = default_graph(model).tasks
    for name, task, line in zip(LAYERS, tasks, report.tasks, strict=True):
        ours, theirs = line.latency_us, peer_layer_us(task, dtype, latest.setup.evicted_bytes)
        candidates = Candidates(task, gpu)
        first = min(
            (trial for trial in trials if trial.task == task.key),
            key=lambda trial: candidates.estimates_us[
                candidates.number_of(Candidate(trial.strategy, trial.knobs))
            ],
        )
        assert ours and theirs and first.latency_us
        ratios.append(theirs / ours)
        first_picks.append(first.latency_us / ours)
        figures = f"{ours:7.1f} {line.roofline_us:8.1f} {theirs:7.1f} {ratios[-1]:5.2f}"
        print(f"{name:24} {figures} {first_picks[-1]:5.2f} {line.trials:6} {line.strategy}")
    print(
        f"{dtype} on {report.gpu}: {geometric_mean(ratios):.2f}x the peer; failed: {report.failed}"
    )
    print(f"the first pick is within {geometric_mean(first_picks):.2f}x of the best", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", choices=("fp32", "fp16"))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--time", type=float, default=60, help="seconds of tuning")
    parser.add_argument("--log", type=Path, default=Path("unseen.db"))
    options = parser.parse_args()
    run(options.dtype, options.device, options.time, options.log)

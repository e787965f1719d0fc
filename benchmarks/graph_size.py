"""Time and memory of tune and export, for ResNet-50 and for deeper ones with ten times its nodes.

python -m benchmarks.graph_size
"""

import onnx

from benchmarks.features import afresh, in_new_process
from benchmarks.large_log import time_and_memory
from tuner.frontend.builtin import resnet


def save_model(factor: int) -> None:
    model = resnet([factor * blocks for blocks in (3, 4, 6, 3)])
    print(f"{len(model.graph.node)} nodes, {model.ByteSize() >> 20} MiB of weights", flush=True)
    onnx.save(model, "model.onnx")


def main() -> None:
    for factor in (1, 5, 11):
        with afresh():
            # Not here, since a child's peak memory starts from its parent's.
            in_new_process(save_model, factor)
            time_and_memory("tune", "model.onnx", "--target", "mi300x", "--trials", "27")
            time_and_memory("export", "bundle")


if __name__ == "__main__":
    main()

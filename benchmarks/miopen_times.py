"""Our estimates for ResNet-50's convolutions beside the times in MIOpen's find databases. No GPU.

    python -m benchmarks.miopen_times FILE.csv

This checks the estimate's order of magnitude. It measures nothing, and shows no speed-up.
"""

import argparse
import csv
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from benchmarks.layers import Layer, layer_model
from hwparams.dtypes import PRECISIONS
from hwparams.products import PRODUCTS
from strategies.tasks.task import Task
from tuner.frontend.pipeline import default_graph
from tuner.search.candidates import Candidates
from tuner.search.estimate import roofline_us

BATCHES = 1, 16
FAR = 10


@cache
def task_of(layer: Layer, dtype: str) -> Task:
    model = layer_model([layer], PRECISIONS[dtype])
    (task,) = default_graph(model).tasks
    return task


def recorded_us(path: Path) -> dict[tuple[str, str], dict[Layer, float]]:
    """By product and type, each layer in its better layout."""
    names = {(gpu.arch.name, gpu.compute_units): name for name, gpu in reversed(PRODUCTS.items())}
    times: dict[tuple[str, str], dict[Layer, float]] = defaultdict(dict)
    for row in csv.DictReader(path.read_text().splitlines()):
        layer = (*(int(row[key]) for key in ("n", "h", "c", "k", "r", "stride")), 1)
        if layer[0] in BATCHES:
            layers = times[names[row["arch"], int(row["cus"])], row["dtype"]]
            layers[layer] = min(float(row["best_ms"]) * 1000, layers.get(layer, float("inf")))
    return times


def main(path: Path) -> None:
    print(
        "product     type layers  MIOpen / estimate: least  mean  most  estimate / roofline: least"
    )
    for (name, dtype), layers in recorded_us(path).items():
        gpu, ratios, distances, outliers = PRODUCTS[name], [], [], []
        for layer, theirs in layers.items():
            task = task_of(layer, dtype)
            ours, floor = float(Candidates(task, gpu).estimates_us.min()), roofline_us(task, gpu)
            ratios.append(theirs / ours)
            distances.append(ours / floor)
            if not 1 / FAR < ratios[-1] < FAR:
                outliers.append(
                    f"  {task.name}: {theirs:.0f} us, estimate {ours:.1f}, roofline {floor:.1f}"
                )
        figures = f"{min(ratios):25.1f} {geometric_mean(ratios):5.1f} {max(ratios):5.1f}"
        print(
            f"{name:11} {dtype} {len(layers):6} {figures} {min(distances):27.2f}",
            *outliers,
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    main(parser.parse_args().file)

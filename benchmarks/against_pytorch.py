"""Whole models and large layers beside PyTorch on one GPU, in one run, a row at a time.

    python -m benchmarks.against_pytorch resnet50-fp32-b1 --time 60 --layers

Without --time, a row's kept schedules are rebuilt and nothing is searched. If it has none, or with
--fresh, the search runs until it converges. The row `models` stands for the twelve fp16 models.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

import tuner
from benchmarks import peer
from benchmarks.layers import peer_layer_us
from benchmarks.networks import Network
from benchmarks.rows import MODELS, ROWS, Row
from hwparams.dtypes import PRECISIONS
from logs.store import open_log
from strategies.tasks.dtypes import Array
from tuner.frontend.pipeline import default_graph

KEPT_SCHEDULES = Path(__file__).parent / "schedules"


def peer_figures(row: Row, network: Network, compiles: bool) -> dict[str, float]:
    """In µs. `pytorch_us` is the best form that computes in the row's precision."""
    forms = peer.network_us(network, row.dtype, compiles)
    figures = {"pytorch_us": min(forms.values())} | {f"{name}_us": us for name, us in forms.items()}
    if row.dtype == "fp32":
        with peer.with_tf32():
            figures["pytorch_tf32_us"] = min(peer.network_us(network, "fp32", compiles).values())
    if row.same_features_us:
        place = "cuda", network, row.dtype
        figures["same_features_us"] = row.same_features_us(
            peer.module_on(*place), peer.inputs_on(*place)
        )
    return {name: round(us, 1) for name, us in figures.items()}


def worst_error(path: Path, bundle: Path, inputs: Mapping[str, Array], device: str) -> float:
    """The largest |error| / (|reference| + rms(reference)) against ONNX Runtime."""
    references = onnxruntime.InferenceSession(path).run(None, inputs)
    results = tuner.load(bundle, device=device)(**inputs).values()
    errors = []
    for result, reference in zip(results, references, strict=True):
        wide = reference.astype(np.float64)
        errors.append(np.max(np.abs(result - wide) / (np.abs(wide) + np.sqrt(np.mean(wide**2)))))
    return float(np.max(errors))


def peer_layers_us(path: Path, log: Path, dtype: str) -> dict[str, float | None]:
    """By the names of the tasks."""
    with open_log(log) as opened:
        evicted_bytes = opened.run().setup.evicted_bytes
    tasks = default_graph(onnx.load(path), PRECISIONS[dtype]).tasks
    return {task.name: peer_layer_us(task, dtype, evicted_bytes) for task in tasks}


def print_tasks(log: Path, peers_us: Mapping[str, float | None]) -> None:
    print(f"{'task':44} {'n':>2} {'us':>7} {'roofline':>8} {'peer':>7} {'ratio':>5}  strategy")
    for line in tuner.show(log=log).tasks:
        ours, theirs = line.latency_us or np.nan, peers_us.get(line.name) or np.nan
        figures = f"{ours:7.1f} {line.roofline_us:8.1f} {theirs:7.1f} {theirs / ours:5.1f}"
        print(f"{line.name:44} {line.weight:2} {figures}  {line.strategy}")


def run_row(name: str, row: Row, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    path, bundle = scratch / "model.onnx", scratch / "bundle"
    log, kept = options.out / f"{name}.db", KEPT_SCHEDULES / f"{name}.json"
    network = row.network()
    inputs = row.write_onnx(network, path, options.legacy_exporter)
    peers = peer_figures(row, network, compiles=not options.eager_only)
    torch.cuda.empty_cache()
    started = time.monotonic()
    tuner.tune(
        path,
        device=options.device,
        dtype=row.dtype,
        time_s=options.time,
        schedules=kept if kept.exists() and not options.fresh else None,
        seed=options.seed,
        log=log,
    )
    tuning_s = time.monotonic() - started
    report = tuner.export(bundle, log=log)
    shutil.copy(bundle / "schedules.json", options.out / f"{name}.json")
    result = tuner.bench(bundle, device=options.device)
    print_tasks(log, peer_layers_us(path, log, row.dtype) if options.layers else {})
    summary = {
        "row": name,
        "gpu": result.gpu,
        "gfxtune_us": round(result.latency_us, 1),
        **peers,
        "speedup": round(peers["pytorch_us"] / result.latency_us, 2),
        "sum_of_tasks_us": round(report.latency_us or 0, 1),
        "launches": result.launches,
        "call_us": round(result.call_us, 1),
        "error": float(f"{worst_error(path, bundle, inputs, options.device):.2g}"),
        "trials": report.trials,
        "failed": report.failed,
        "tuning_s": round(tuning_s),
    }
    if row.streams_its_weights:
        elements = sum(weight.numel() for weight in network.module.parameters())
        gbps = elements * peer.DTYPES[row.dtype].itemsize / (report.latency_us or np.nan) / 1000
        summary |= {"cold_gbps": round(gbps), "copy_gbps": round(peer.copy_gbps())}
    return summary


def run_rows(rows: Mapping[str, Row], options: argparse.Namespace) -> None:
    """Prints each row's tasks and a line of JSON, and then the speed-ups, the worst first."""
    options.out.mkdir(parents=True, exist_ok=True)
    speedups = {}
    for name, row in rows.items():
        with tempfile.TemporaryDirectory() as scratch:
            summary = run_row(name, row, options, Path(scratch))
        print(json.dumps(summary), flush=True)
        speedups[name] = summary["speedup"]
    for name in sorted(speedups, key=speedups.__getitem__):
        print(f"{name:32} {speedups[name]:5.2f}x")
    print(f"{'geometric mean':32} {geometric_mean(speedups.values()):5.2f}x")


def parser_of(description: str) -> argparse.ArgumentParser:
    """With the options that `run_rows` reads."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda:0" if torch.version.cuda else "hip:0")
    parser.add_argument("--time", type=float, help="seconds of tuning a row")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="do not start from the kept schedules")
    parser.add_argument("--layers", action="store_true", help="also time PyTorch layer by layer")
    parser.add_argument("--eager-only", action="store_true", help="do not wait for torch.compile")
    parser.add_argument(
        "--legacy-exporter", action="store_true", help="TorchScript's ONNX exporter"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="for logs and schedules")
    return parser


def main() -> None:
    parser, choices = parser_of(__doc__), ["models", *ROWS]
    parser.add_argument("rows", nargs="+", choices=choices, metavar="ROW", help=", ".join(choices))
    options = parser.parse_args()
    names = [name for given in options.rows for name in (MODELS if given == "models" else [given])]
    run_rows({name: ROWS[name] for name in names}, options)


if __name__ == "__main__":
    main()

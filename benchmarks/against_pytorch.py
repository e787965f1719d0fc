"""Whole models beside PyTorch on one GPU, in one run, a row at a time.

    python -m benchmarks.against_pytorch resnet50-fp32-b1 --time 60 --layers

Without --time, the kept schedules are rebuilt and nothing is searched; with --fresh as well,
the search runs until it converges.
"""

import argparse
import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

import tuner
from benchmarks import peer
from benchmarks.layers import layer_model, peer_layer_us
from hwparams.dtypes import PRECISIONS
from logs.store import open_log
from tuner.frontend.builtin import bert_base
from tuner.frontend.pipeline import default_graph

KEPT_SCHEDULES = Path(__file__).parent / "schedules"
MATVEC = 1, 4096, 14336


@dataclass(frozen=True)
class Row:
    model: str
    dtype: str
    batch: int


ROWS = {
    "resnet50-fp32-b1": Row("resnet50", "fp32", 1),
    "resnet50-fp16-b1": Row("resnet50", "fp16", 1),
    "resnet50-fp32-b16": Row("resnet50", "fp32", 16),
    "resnet50-fp16-b16": Row("resnet50", "fp16", 16),
    "mobilenetv2-fp32-b1": Row("mobilenet_v2", "fp32", 1),
    "bert-base-fp16-b1": Row("bert-base", "fp16", 1),
    "matvec-fp16": Row("matvec", "fp16", 1),
}


def prepare(row: Row, path: Path, legacy_exporter: bool) -> tuple[dict[str, Any], float]:
    """Writes the ONNX model. Returns inputs for it, and the peer's latency."""
    random = np.random.default_rng(0)
    if row.model == "bert-base":
        onnx.save(bert_base(), path)
        mask = (np.arange(128) < 100).astype(np.int64)[None]
        return {
            "input_ids": random.integers(0, 30000, (1, 128)),
            "attention_mask": mask,
        }, peer.bert_us(128, row.dtype)
    if row.model == "matvec":
        onnx.save(layer_model([MATVEC], "float16"), path)
        return {"x0": random.normal(size=MATVEC[:2]).astype(np.float16)}, peer.linear_us(
            *MATVEC, row.dtype
        )
    model, image = (
        peer.vision_model(row.model),
        random.normal(size=(row.batch, 3, 224, 224)).astype("f"),
    )
    example = (torch.from_numpy(image),)
    torch.onnx.export(
        model, example, path, input_names=["x"], dynamo=not legacy_exporter, verbose=False
    )
    return {"x": image}, peer.vision_us(model, row.batch, row.dtype)


def worst_error(path: Path, bundle: Path, inputs: dict[str, Any], device: str) -> float:
    """The largest |error| / (|reference| + rms(reference)) against ONNX Runtime."""
    (reference,) = onnxruntime.InferenceSession(path).run(None, inputs)
    (result,) = tuner.load(bundle, device=device)(**inputs).values()
    reference = reference.astype(np.float64)
    return float(
        np.max(np.abs(result - reference) / (np.abs(reference) + np.sqrt(np.mean(reference**2))))
    )


def print_layers(path: Path, log: Path, dtype: str, with_peer: bool) -> None:
    with open_log(log) as opened:
        evicted_bytes = opened.run().setup.evicted_bytes
    model = onnx.load(path)
    tasks = default_graph(model, PRECISIONS[dtype]).tasks
    print(f"{'task':44} {'n':>2} {'us':>7} {'roofline':>8} {'peer':>7} {'ratio':>5}  strategy")
    for task, line in zip(tasks, tuner.show(log=log).tasks, strict=True):
        ours, theirs = (
            line.latency_us or np.nan,
            (peer_layer_us(task, dtype, evicted_bytes) if with_peer else None) or np.nan,
        )
        figures = f"{ours:7.1f} {line.roofline_us:8.1f} {theirs:7.1f} {theirs / ours:5.1f}"
        print(f"{line.name:44} {line.weight:2} {figures}  {line.strategy}")


def run_row(name: str, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    row, path, bundle, log = (
        ROWS[name],
        scratch / "model.onnx",
        scratch / "bundle",
        options.out / f"{name}.db",
    )
    inputs, peer_us = prepare(row, path, options.legacy_exporter)
    kept, started = KEPT_SCHEDULES / f"{name}.json", time.monotonic()
    report = tuner.tune(
        path,
        device=options.device,
        dtype=row.dtype,
        time_s=options.time,
        schedules=kept if kept.exists() and not options.fresh else None,
        seed=options.seed,
        log=log,
    )
    tuning_s = time.monotonic() - started
    tuner.export(bundle, log=log)
    shutil.copy(bundle / "schedules.json", options.out / f"{name}.json")
    result = tuner.bench(bundle, device=options.device)
    print_layers(path, log, row.dtype, options.layers)
    summary = {
        "row": name,
        "gpu": result.gpu,
        "gfxtune_us": round(result.latency_us, 1),
        "pytorch_us": round(peer_us, 1),
        "speedup": round(peer_us / result.latency_us, 2),
        "sum_of_tasks_us": round(report.latency_us or 0, 1),
        "call_us": round(result.call_us, 1),
        "error": float(f"{worst_error(path, bundle, inputs, options.device):.2g}"),
        "trials": report.trials,
        "failed": report.failed,
        "tuning_s": round(tuning_s),
    }
    if row.model == "matvec":
        gbps = 2 * MATVEC[1] * MATVEC[2] / (report.latency_us or np.nan) / 1000
        summary |= {"cold_gbps": round(gbps), "copy_gbps": round(peer.copy_gbps())}
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="+", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--device", default="cuda:0" if torch.version.cuda else "hip:0")
    parser.add_argument("--time", type=float, help="seconds of tuning a row")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="do not start from the kept schedules")
    parser.add_argument("--layers", action="store_true", help="also time PyTorch layer by layer")
    parser.add_argument(
        "--legacy-exporter", action="store_true", help="TorchScript's ONNX exporter"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="for logs and schedules")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(run_row(name, options, Path(scratch))), flush=True)


if __name__ == "__main__":
    main()

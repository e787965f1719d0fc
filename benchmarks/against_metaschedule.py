"""Three of ResNet-50's layers, tuned together by TVM's MetaSchedule and by us, on an NVIDIA GPU.

    python -m benchmarks.against_metaschedule --out results

It takes nine minutes. MetaSchedule's records are kept in --out, and reused if they are there.
"""

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tvm
import tvm_ffi
from tvm import te, topi
from tvm.s_tir import meta_schedule

import tuner
from benchmarks.layers import Layer, layer_model
from gfxtune_runtime.bundle import Bundle
from gfxtune_runtime.gpu_model import GpuModel
from gfxtune_runtime.stream import Stream, Work

LAYERS: dict[str, Layer] = {
    "3x3, 14x14, 256 to 256": (1, 14, 256, 256, 3, 1, 1),
    "3x3, 7x7, 512 to 512": (1, 7, 512, 512, 3, 1, 1),
    "1x1, 56x56, 64 to 256": (1, 56, 64, 256, 1, 1, 1),
}
TARGET = "nvidia/nvidia-h100"
BUILD_TIMEOUT_S = 120
"""With the default of 30 s, its builders time out while they are still importing."""
LAUNCHES, SAMPLES = 50, 51


def layer_function(layer: Layer) -> Any:
    batch, size, channels, columns, taps, stride, _ = layer
    x = te.placeholder((batch, size, size, channels), name="x")
    w = te.placeholder((taps, taps, channels, columns), name="w")
    b = te.placeholder((columns,), name="b")
    y = topi.nn.relu(topi.nn.conv2d_nhwc(x, w, stride, (taps - 1) // 2, 1) + b)
    return te.create_prim_func([x, w, b, y])


def search(folder: str) -> None:
    """With MetaSchedule's defaults, until it is killed."""
    functions = {f"layer{n}": layer_function(layer) for n, layer in enumerate(LAYERS.values())}
    cores = os.cpu_count()
    meta_schedule.tune_tir(
        tvm.IRModule({n: f.with_attr("global_symbol", "main") for n, f in functions.items()}),
        TARGET,
        folder,
        max_trials_global=1_000_000,
        builder=meta_schedule.builder.LocalBuilder(max_workers=cores, timeout_sec=BUILD_TIMEOUT_S),
        num_tuning_cores=cores,
        seed=1,
    )


def launch_us(stream: Stream, launches: list[Work]) -> float:
    """For both sides: back to back in one graph, with a warm cache, between device events."""
    graph = stream.graph(launches * LAUNCHES)
    return median(stream.time_us(graph, graph, SAMPLES)) / LAUNCHES


def their_winner_us(database: Any, layer: Layer, stream: Stream) -> float:
    model = layer_model([layer], "float32")
    kernel, bias = map(onnx.numpy_helper.to_array, model.graph.initializer)
    image = np.random.default_rng(0).normal(size=(layer[0], layer[1], layer[1], layer[2]))
    inputs = [image.astype("f"), kernel.transpose(2, 3, 1, 0).copy(), bias]
    runner = onnxruntime.InferenceSession(model.SerializeToString())
    (reference,) = runner.run(None, {"x0": inputs[0]})
    schedule = meta_schedule.tir_integration.compile_tir(database, layer_function(layer), TARGET)
    function, device = tvm.tirx.build(schedule.mod, TARGET)["main"], tvm.cuda(stream.index)
    arrays = [tvm.runtime.tensor(a, device) for a in (*inputs, np.zeros_like(reference))]
    function(*arrays)
    np.testing.assert_allclose(arrays[-1].numpy(), reference, rtol=1e-4, atol=1e-4)
    with tvm_ffi.use_raw_stream(device, stream.handle):
        return launch_us(stream, [lambda: function(*arrays)])


def our_winners(seconds: float, scratch: Path) -> tuple[GpuModel, list[float], int]:
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    path, log = scratch / "layers.onnx", scratch / "log.db"
    onnx.save(layer_model(list(LAYERS.values()), "float32"), path)
    tuner.tune(path, device="cuda:0", time_s=seconds, log=log)
    report = tuner.export(scratch / "bundle", log=log)
    model = GpuModel([Bundle(scratch / "bundle")], "cuda:0")
    (variant,) = model.variants
    owners = list(zip(model.manifest.launches, variant.launches, strict=True))
    latencies = [
        launch_us(model.stream, [work for launch, work in owners if launch.task == task.name])
        for task in report.tasks
    ]
    return model, latencies, report.trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--theirs", type=float, default=480, help="MetaSchedule's seconds")
    parser.add_argument("--ours", type=float, default=24, help="our seconds")
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    if not (options.out / "database_tuning_record.json").exists():
        process = multiprocessing.get_context("spawn").Process(
            None, search, args=[str(options.out)]
        )
        process.start()
        process.join(options.theirs)
        process.kill()
    database = meta_schedule.database.JSONDatabase(work_dir=str(options.out))
    with tempfile.TemporaryDirectory() as scratch:
        model, ours, trials = our_winners(options.ours, Path(scratch))
    print(f"trials: MetaSchedule {len(database)}, gfxtune {trials}; gfxtune's winners: {ours}")
    theirs = [their_winner_us(database, layer, model.stream) for layer in LAYERS.values()]
    for name, their_us, our_us in zip(LAYERS, theirs, ours, strict=True):
        print(f"{name:24} MetaSchedule {their_us:6.1f} us, gfxtune {our_us:6.1f} us")
    print(f"{geometric_mean(np.divide(theirs, ours)):.2f}x faster on {model.device.name}")


if __name__ == "__main__":
    main()

"""The commands that work on a bundle."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tuner
from tuner.cli import options as opt
from tuner.cli.common import print_json
from tuner.errors import InputError, writing

BundleArgument = Annotated[Path, Argument(metavar="DIR", help="An exported bundle.")]


def run(
    folder: BundleArgument,
    inputs: Annotated[Path, Option(metavar="in.npz", help="Arrays named as in the ONNX model.")],
    outputs: Annotated[Path, Option(metavar="out.npz", help="Where the results go.")],
    cpu: Annotated[bool, Option("--cpu", help="Run the AMD kernels on the CPU.")] = False,
    device: opt.Device = None,
) -> None:
    """Run a bundle once. In .npz files, which have no bf16, such arrays are float32."""
    from tuner.arrays import read_arrays, write_arrays

    if outputs.resolve() == inputs.resolve():
        raise InputError(f"--outputs would overwrite the inputs, {inputs}")
    if not outputs.parent.is_dir():
        raise InputError(f"the folder of {outputs} does not exist")
    arrays = read_arrays(inputs)
    model = tuner.load(folder, device=device, cpu=cpu)
    in_bf16 = {name for name, entry in model.manifest.buffers.items() if entry.dtype == "bfloat16"}
    for name in in_bf16 & set(arrays):
        arrays[name] = (
            arrays[name].astype("bfloat16") if arrays[name].dtype == "f" else arrays[name]
        )
    with writing(outputs):
        write_arrays(outputs, model(**arrays))


def bench(
    folder: BundleArgument,
    device: opt.Device = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write each kernel's time, for Perfetto.")
    ] = None,
    against: Annotated[str | None, Option(metavar="torch|migraphx", help="Time this too.")] = None,
    model: Annotated[
        str | None, Option(metavar="FILE-or-NAME", help="For --against; default: the latest run's.")
    ] = None,
    log: opt.Log = tuner.DEFAULT_LOG,
    json: opt.Json = False,
) -> None:
    """Measure a bundle's latency, and its spread."""
    result = tuner.bench(folder, device=device, trace=trace, against=against, model=model, log=log)
    if json:
        print_json(result)
        return
    how = "as one graph" if result.graph else "launched one by one"
    print(
        f"{result.latency_us:.1f} us measured on {result.gpu}: the median of {result.samples},"
        f" with 80% between {result.p10_us:.1f} and {result.p90_us:.1f}\n"
        f"{result.launches} kernels {how}; {result.call_us:.1f} us a call from Python, with copies"
    )
    if peer := result.peer:
        ratio = peer.latency_us / result.latency_us
        print(f"{peer.name} {peer.version}: {peer.latency_us:.1f} us, {ratio:.2f} times as long")


COMMANDS = (run, bench)

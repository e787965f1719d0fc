"""Seconds for each feature, through the command line, Python and the daemon.

    python -m benchmarks.features layer resnet50 model.onnx --target mi300x

Each interface starts from an empty log and kernel cache. `layer` is one convolution.
"""

import argparse
import json
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing, contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import tuner
from tuner.workers import Result

COMMAND = str(Path(sys.executable).with_name("gfxtune"))
Times = dict[str, float]


def timed(times: Times, name: str, work: Callable[[], Any]) -> Any:
    started = time.monotonic()
    result = work()
    times[name] = time.monotonic() - started
    return result


def command(*args: object) -> str:
    return subprocess.check_output([COMMAND, *map(str, args)], stderr=subprocess.DEVNULL, text=True)


@contextmanager
def afresh() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["XDG_CACHE_HOME"] = folder
        yield


@contextmanager
def daemon() -> Iterator[str]:
    """Its URL, once it is idle."""
    os.environ["GFXTUNE_TOKEN"] = os.urandom(16).hex()
    with Path("daemon.txt").open("w") as errors:
        process = subprocess.Popen(
            [COMMAND, "serve", "--port", "0"], stderr=errors, start_new_session=True
        )
        try:
            time.sleep(6)
            yield re.findall(r"http://\S+", Path("daemon.txt").read_text())[0]
        finally:
            process.terminate()
            process.wait()


def first_trial_s(*args: object) -> float:
    """Runs the command to its end, and says when the log first had a trial."""
    started, seconds = time.monotonic(), 0.0
    quiet = subprocess.DEVNULL
    with subprocess.Popen([COMMAND, *map(str, args)], stdout=quiet, stderr=quiet) as process:
        while not seconds and process.poll() is None:
            time.sleep(0.05)
            with (
                suppress(sqlite3.Error),
                closing(sqlite3.connect("file:gfxtune.db?mode=ro", uri=True)) as log,
            ):
                if log.execute("select 1 from trials limit 1").fetchone():
                    seconds = time.monotonic() - started
    assert process.returncode == 0
    return seconds


def save_inputs() -> dict[str, Any]:
    import numpy as np

    manifest = json.loads(Path("bundle/manifest.json").read_text())
    buffers = {name: manifest["buffers"][name] for name in manifest["inputs"]}
    inputs = {name: np.ones(b["shape"], b["dtype"]) for name, b in buffers.items()}
    np.savez("in.npz", **inputs)  # type: ignore[arg-type]
    return inputs


def by_command(model: str, target: str, server: str | None = None) -> Times:
    times: Times = {}
    start = ["submit", "--wait"] if server else ["tune"]
    where = ["--server", server] if server else []
    job = model, "--target", target, *where
    times["first trial"] = timed(times, "tune", lambda: first_trial_s(*start, *job))
    timed(times, "tune again", lambda: command(*start, *job))
    for name, args in {"show": [], "replay": [], "export": ["bundle"]}.items():
        timed(times, name, partial(command, name, *args, *where))
    if server:
        client = tuner.connect(server)
        timed(times, "resume for 1 trial", lambda: client.wait(client.resume(1, trials=1).id))
        return times
    timed(times, "resume for 1 trial", lambda: command("resume", "--trials", 1))
    save_inputs()
    arrays = "--inputs", "in.npz", "--outputs", "out.npz"
    timed(times, "run --cpu", lambda: command("run", "bundle", "--cpu", *arrays))
    return times


def by_python(model: str, target: str) -> Times:
    """In a new process, so the first step pays for the imports."""
    times: Times = {}
    timed(times, "tune", lambda: tuner.tune(model, target=target))
    timed(times, "tune again", lambda: tuner.tune(model, target=target))
    timed(times, "show", tuner.show)
    timed(times, "replay", tuner.replay)
    timed(times, "export", lambda: tuner.export("bundle"))
    timed(times, "resume for 1 trial", lambda: tuner.resume(trials=1))
    from tuner.frontend.onnx_model import open_model
    from tuner.frontend.pipeline import default_graph

    opened = timed(times, "reading the model", lambda: open_model(model))
    timed(times, "task extraction", lambda: default_graph(opened))
    return times


def by_loading() -> Times:
    times: Times = {}
    loaded, inputs = (
        timed(times, "load, cpu", lambda: tuner.load("bundle", cpu=True)),
        save_inputs(),
    )
    timed(times, "first inference, cpu", lambda: loaded(**inputs))
    return times


def in_new_process(function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *args).result()


def report(model: str, target: str) -> None:
    with afresh():
        columns = {"command": by_command(model, target)}
    with afresh():
        columns["python"] = in_new_process(by_python, model, target) | in_new_process(by_loading)
    with afresh(), daemon() as server:
        columns["daemon"] = by_command(model, target, server)
    print(f"{Path(model).name:24}", *(f"{name:>8}" for name in columns))
    for feature in dict.fromkeys(name for times in columns.values() for name in times):
        cells = (f"{t[feature]:8.2f}" if feature in t else " " * 8 for t in columns.values())
        print(f"{feature:24}", *cells, flush=True)


def main() -> None:
    import onnx

    from benchmarks.layers import layer_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--target", default="mi300x")
    options, times = parser.parse_args(), Times()
    for name in ("--help", "targets", "devices"):
        timed(times, name, partial(command, name))
    print(", ".join(f"{name} {seconds:.2f}" for name, seconds in times.items()))
    with tempfile.NamedTemporaryFile(suffix=".onnx") as layer:
        onnx.save(layer_model([(1, 56, 64, 64, 3, 1, 1)], "float32"), layer.name)
        for model in options.models:
            source = str(Path(model).resolve()) if Path(model).exists() else model
            report(layer.name if model == "layer" else source, options.target)


if __name__ == "__main__":
    main()

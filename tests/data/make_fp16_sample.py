"""Writes `released/fp16-0.2.0.tar.xz`. Run it with a checkout of 0.2.0 on PYTHONPATH."""

import json
import shutil
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from tests import models
from tests.conftest import Shell
from tests.daemons import Daemon

CHOICES = "--target", "mi210", "--dtype", "fp16"


def classifier(convolutions):
    net = models.Builder()
    x = net.input("x", [2, 16, 8, 8])
    for _ in range(convolutions):
        x = net("Relu", net.conv(x, [16, 16, 3, 3], pads=[1] * 4))
    x = net("Flatten", net("GlobalAveragePool", x))
    return net.model(y=net("Gemm", x, net.weight([16, 10], 16), net.weight([10])))


def fill(shell):
    network = models.saved(classifier(convolutions=2), shell.folder)
    head = models.saved(classifier(convolutions=0), shell.folder, "head.onnx")
    shell("tune", network, *CHOICES, "--strategy", "matrix", "--trials", 24, "--export", "bundle")
    shell("tune", head, *CHOICES, "--trials", 4, "--export", "head")
    schedules = shutil.copy(shell.folder / "head" / "schedules.json", shell.folder / "head.json")
    with Daemon(shell) as daemon:
        client = daemon.client
        client.wait(client.submit(network, target="rx-7900-xtx", dtype="fp16", trials=8).id)
        client.cancel(client.submit(head, schedules=schedules).id)
    expected = [
        {command: shell.json(command, "--run", run) for command in ("show", "replay")}
        for run in (1, 2, 3)
    ]
    text = json.dumps(expected).replace(f"{shell.folder}/", "")
    (shell.folder / "expected.json").write_text(text)
    with closing(sqlite3.connect(shell.folder / "gfxtune.db", isolation_level=None)) as log:
        for table in ("runs", "jobs"):
            log.execute(f"update {table} set model = replace(model, ?, '')", [f"{shell.folder}/"])
        log.execute("vacuum")


if __name__ == "__main__":
    kept = "model.onnx head.onnx head.json bundle gfxtune.db gfxtune.db.daemon expected.json"
    path = Path(__file__).parent / "released" / "fp16-0.2.0.tar.xz"
    with tempfile.TemporaryDirectory() as folder, tarfile.open(path, "w:xz") as archive:
        fill(Shell(Path(folder)))
        for name in kept.split():
            archive.add(Path(folder) / name, name)

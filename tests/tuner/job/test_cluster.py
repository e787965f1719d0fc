"""A real Ray cluster of two nodes, on loopback."""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests import fake_hip, models
from tests.conftest import ROOT, rows
from tests.daemons import Daemon, wait_until
from tuner.errors import InputError

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a-token-for-tests"}
QUICK_TO_NOTICE = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@pytest.fixture
def cluster(gfxtune, rocm):
    """Each node has one CPU and an MI210 of its own. The machine that tunes has no GPU."""
    pytest.importorskip("ray")
    gfxtune.environment |= LOOPBACK_ONLY | TOKEN | QUICK_TO_NOTICE
    with ExitStack() as stack:
        address, nodes = f"127.0.0.1:{(port := free_port())}", []
        short_path = stack.enter_context(tempfile.TemporaryDirectory())
        head = "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short_path}"
        for number, role in enumerate((head, [f"--address={address}"])):
            (folder := gfxtune.folder / f"node{number}").mkdir()
            shell = type(gfxtune)(folder).with_gpu(rocm[6], diary=str(folder / "diary"))
            command = [
                *(sys.executable, ROOT / "tests" / "ray_node.py", "start", "--block", *role),
                *("--num-cpus=1", "--num-gpus=1", "--object-store-memory=100000000"),
            ]
            environment = shell.environment | LOOPBACK_ONLY | TOKEN | QUICK_TO_NOTICE
            environment["PYTHONUNBUFFERED"] = "1"
            with (folder / "output").open("w") as output:
                node = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            stack.callback(kill_tree, node)
            said = (folder / "output").read_text
            wait_until(lambda s=said, n=node: n.poll() is not None or "runtime started" in s(), 90)
            assert node.poll() is None, said()
            nodes.append(node)
        yield address, nodes


def test_a_run_uses_both_nodes_and_outlives_one(gfxtune, cluster):
    (address, nodes), path = cluster, models.saved(models.gemm(40, 64, 48), gfxtune.folder)
    diaries = [gfxtune.folder / f"node{number}" / "diary" for number in range(2)]
    process = gfxtune.start("tune", path, "--ray", address, "--trials", 30)
    wait_until(lambda: process.poll() is not None or all(diary.exists() for diary in diaries))
    assert process.poll() is None, process.communicate()
    kill_tree(nodes[1])
    before = len(rows(gfxtune))
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 0 and f"2 x {fake_hip.MI210['name']}" in errors, errors
    report = gfxtune.json("show")
    assert (report["measured"], report["trials"]) == (True, 30) and before < 25
    assert not {"crash", "hang", "error"} & set(report["failed"])
    assert len({row[1:] for row in rows(gfxtune)}) == 30
    with Daemon(gfxtune, "--ray", address) as daemon:
        for options, trials in (({}, 32), ({"target": "mi50"}, 3)):
            job = daemon.client.wait(daemon.client.submit(path, trials=trials, **options).id)
            assert (job.error, daemon.client.show(run=job.run).trials) == (None, trials)


def test_a_cluster_that_is_not_there_is_one_quick_error(gfxtune):
    pytest.importorskip("ray")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot reach a Ray cluster" in gfxtune.error("tune", "resnet50", "--ray", address)


def test_a_cluster_that_counts_no_gpu_is_told_how_to(monkeypatch):
    ray = pytest.importorskip("ray")
    from tuner.job.cluster import _Cluster

    for name in ("cluster_resources", "available_resources"):
        monkeypatch.setattr(ray, name, lambda: {"CPU": 2})
    with pytest.raises(InputError, match=r"amdsmi.*ray start --num-gpus"):
        _Cluster().post(None)

"""One daemon, shared by all these tests, through HTTP, the client and the command line."""

import io
import json
import re
import shutil
import socket
import subprocess
import sys

import httpx
import numpy as np
import onnx
import pytest

import tuner
from logs.jobs import Queue, QueuedJob, State
from logs.records import Budget
from logs.store import open_log
from tests import models
from tests.conftest import Shell, rows
from tests.daemons import TOKEN, Daemon

MODEL = models.small_network()
LAYER = models.gemm(8, 16, 8).SerializeToString()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tuned):
    shell = Shell(tmp_path_factory.mktemp("daemon"))
    shutil.copy(tuned.folder / "gfxtune.db", shell.folder)
    with Daemon(shell, "--max-upload", 1) as started:
        yield started


@pytest.fixture
def user(gfxtune, daemon):
    gfxtune.environment |= {"GFXTUNE_TOKEN": TOKEN, "GFXTUNE_SERVER": daemon.url}
    return gfxtune


def test_a_job_from_upload_to_bundle(user, daemon):
    model = models.small_network(batch="n", seed=3)
    inputs = models.random_inputs(model)
    reference = models.onnx_runtime(model, inputs)
    onnx.save(model, user.folder / "my net.onnx", save_as_external_data=True, size_threshold=0)
    done = user("submit", "my net.onnx", "--target", "mi50", "--trials", 12, "--wait", "--json")
    job, server = json.loads(done.stdout), ("--server", daemon.url)
    assert (job["state"], job["trials"], job["measured"]) == ("done", 12, False)
    assert "taking 1 for 'n'" in done.stderr and "my net.onnx" in user("jobs").stdout

    shown = user.json("show", *server, "--job", job["id"])
    local = daemon.shell.json("show", "--run", job["run"])
    assert shown == local | {"model": "my net.onnx"}
    assert user.json("replay", *server, "--run", job["run"])[-1]["latency_us"] == job["latency_us"]
    user("export", "bundle", *server, "--job", job["id"])
    models.assert_close(tuner.load(user.folder / "bundle", cpu=True)(**inputs), reference)

    user("resume", *server, "--job", job["id"], "--trials", 3)
    assert daemon.client.wait(job["id"]).state == "done"
    assert daemon.client.show(run=job["run"]).trials == 15
    assert "is done already" in user.error("cancel", job["id"], status=1)


def test_a_model_that_the_log_has_comes_back_at_once(daemon, tuned, tmp_path):
    before = len(rows(daemon.shell))
    job = daemon.client.submit(models.saved(MODEL, tmp_path), target="gfx90a")
    assert job.state == "done" and len(rows(daemon.shell)) == before
    assert (
        daemon.client.show(run=job.run).tasks == tuner.show(log=tuned.folder / "gfxtune.db").tasks
    )
    for change in ({"dtype": "fp16"}, {"trials": 5000}, {"max_threads": 64}):
        other = daemon.client.submit(tmp_path / "model.onnx", target="mi210", **change)
        assert other.state == "queued"
        assert daemon.client.cancel(other.id).state == "cancelled"


def test_a_rocminfo_and_schedules_travel_as_files(daemon, tuned, tmp_path):
    path, schedules = models.saved(MODEL, tmp_path), tuned.folder / "bundle" / "schedules.json"
    job = daemon.client.wait(daemon.client.submit(path, schedules=schedules).id)
    assert daemon.client.show(run=job.run).stopped == "the schedules are rebuilt"
    (tmp_path / "gpu.txt").write_text("no GPU in here")
    with pytest.raises(tuner.InputError, match="rocminfo"):
        daemon.client.submit(path, target=tmp_path / "gpu.txt")


def test_a_winner_has_its_schedule_registers_and_assembly(daemon):
    task = daemon.client.show(run=1).tasks[0]
    winner = daemon.client.schedule(task.name, run=1)
    assert (winner["knobs"], winner["latency_us"]) == (task.knobs, task.latency_us)
    for kernel in winner["kernels"]:
        assert "s_endpgm" in kernel["assembly"]
        assert f".vgpr_count:     {kernel['registers']}\n" in kernel["assembly"]


def test_a_model_that_fails_to_import_harms_no_other_job(daemon, tmp_path):
    net = models.Builder()
    bad = net.model(y=net("MatMul", net.input("x", [2, 3]), net.weight([4, 5])))
    paths = models.saved(bad, tmp_path, "bad.onnx"), models.saved(models.gemm(4, 5, 6), tmp_path)
    jobs = [daemon.client.submit(path, target="mi50", trials=2) for path in paths]
    first, second = (daemon.client.wait(job.id) for job in jobs)
    assert (first.state, second.state) == ("failed", "done") and "MatMul" in first.error


def test_an_upload_goes_with_the_last_job_that_needs_it(user, daemon):
    folder = daemon.shell.folder / "gfxtune.db.daemon"
    before = set(folder.glob("*/*"))
    path = models.saved(models.gemm(3, 5, 7), user.folder)
    first, second = (daemon.client.submit(path, target="mi50", trials=n) for n in (1, 9000))
    assert "cancel it first" in user.error("delete", second.id, status=1)
    daemon.client.cancel(second.id)
    run = daemon.client.wait(first.id).run
    user("delete", second.id)
    assert len(set(folder.glob("models/*")) - before) == 1
    daemon.client.delete(first.id)
    assert set(folder.glob("*/*")) == before
    assert not {first.id, second.id} & {job.id for job in daemon.client.jobs()}
    for verb in ("cancel", "resume"):
        assert daemon.http.post(f"/api/jobs/{first.id}/{verb}").status_code == 404
    with pytest.raises(tuner.GfxtuneError, match=r"no longer has model\.onnx, the model of run"):
        daemon.client.export(user.folder / "bundle", run=run)

    again = daemon.client.submit(path, target="mi50", trials=1)
    assert again.state == "done" and again.id > second.id
    assert len(set(folder.glob("models/*")) - before) == 1


def test_errors_and_notes_show_no_path_of_the_server(daemon):
    folder = daemon.shell.folder / "gfxtune.db.daemon"
    text = f"cannot write {folder}/jobs/a/b.json for MatMul '/encoder/MatMul': see /usr/lib/c.so"
    with open_log(daemon.shell.folder / "gfxtune.db") as log:
        failed = QueuedJob(
            "old", "n", {}, Budget(), State.FAILED, None, text, [text], home="h", model="/m"
        )
        number = Queue(log).add(failed, 1).id
    told = "cannot write b.json for MatMul '/encoder/MatMul': see c.so"
    for route in ("jobs", "history/jobs"):
        job = daemon.http.get(f"/api/{route}/{number}").json()
        assert (job["error"], job["notes"]) == (told, [told])
    assert "with the daemon that took it" in daemon.http.delete(f"/api/jobs/{number}").text
    refused = daemon.http.post("/api/jobs", files={"model": LAYER, "schedules": b"{"})
    assert refused.json()["detail"].startswith("cannot read schedules.json as")


def test_a_repeated_request_makes_one_job(daemon):
    form = {"data": {"target": "mi50", "trials": 1, "key": "k"}, "files": {"model": LAYER}}
    assert len({daemon.http.post("/api/jobs", **form).json()["id"] for _ in range(2)}) == 1


@pytest.mark.parametrize("token", [None, "", "wrong", TOKEN[:-1]])
def test_nothing_but_the_page_is_given_without_the_token(daemon, token):
    headers = {} if token is None else {"authorization": f"Bearer {token}".strip()}
    with httpx.Client(base_url=daemon.url, headers=headers, trust_env=False) as stranger:
        for path, methods in stranger.get("/openapi.json").json()["paths"].items():
            for method in methods:
                response = stranger.request(method, path.format(job=1, run=1, task="t"))
                assert response.status_code == (200 if path == "/healthz" else 401)
        assert "default-src 'self'" in stranger.get("/").headers["content-security-policy"]


def test_no_route_takes_a_path_on_the_server(daemon, tuned):
    there, before = str(tuned.folder / "model.onnx"), len(daemon.client.jobs())
    escaping = models.gemm(4, 4, 4)
    escaping.graph.initializer[0].external_data.add(key="location", value="../../../gfxtune.db")
    for form, files, cause in (
        ({"builtin": there}, [], "upload a model"),
        ({"model": there}, [], "model: "),
        ({"target": there}, [("model", LAYER)], "unknown target"),
        ({"schedules": there}, [("model", LAYER)], "schedules: "),
        ({"log": "other.db"}, [("model", LAYER)], "log: "),
        ({}, [("model", LAYER), ("weights", ("../../out", b"x"))], "leads out"),
        ({}, [("model", LAYER), ("weights", (f"{daemon.shell.folder}/out", b"x"))], "leads out"),
        ({}, [("model", escaping.SerializeToString())], "outside its own folder"),
        ({}, [("model", ("notes.txt", b"my notes"))], "notes.txt is not an ONNX model"),
        ({"dtype": "fp8"}, [("model", LAYER)], "unknown dtype"),
        ({"target": ""}, [("model", LAYER)], "the daemon has no hip GPU"),
    ):
        response = daemon.http.post("/api/jobs", data={"target": "mi50"} | form, files=files)
        assert response.status_code in (400, 422) and cause in response.json()["detail"]
    assert len(daemon.client.jobs()) == before and not list(daemon.shell.folder.rglob("out"))


def test_an_upload_is_limited_whether_or_not_it_declares_its_size(daemon):
    request = daemon.http.build_request("POST", "/api/jobs", files={"model": bytes(2 << 20)})
    body, kind = request.read(), {"content-type": request.headers["content-type"]}
    for content in (body, iter([body])):
        assert daemon.http.post("/api/jobs", content=content, headers=kind).status_code == 413


def test_metrics(daemon):
    worked = "select * from trials where cause is null"
    before = len(rows(daemon.shell, worked))
    text = daemon.http.get("/metrics").text
    assert 'gfxtune_jobs{state="failed"}' in text
    counted = float(text.partition('gfxtune_trials_total{outcome="ok"} ')[2].split()[0])
    assert 0 < before <= counted <= len(rows(daemon.shell, worked))


def test_the_clients_errors(user, daemon):
    assert "there is no job 999" in user.error("cancel", 999)
    assert "there is no run 999" in user.error("show", "--server", daemon.url, "--run", 999)
    user.environment["GFXTUNE_TOKEN"] = "wrong"
    assert "token is missing or wrong" in user.error("jobs")
    assert "cannot listen" in user.error("serve", "--port", daemon.port)


def test_a_client_gives_up_on_a_frozen_daemon(monkeypatch):
    monkeypatch.setattr("tuner.daemon.client.QUICK", httpx.Timeout(0.1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = tuner.connect(f"127.0.0.1:{silent.getsockname()[1]}", TOKEN)
        with pytest.raises(tuner.GfxtuneError, match="no answer from"):
            client.jobs()


# Schemathesis trips over its own files when it draws a wrong form at random. Its coverage phase
# still sends wrong ones.
ONLY_VALID_FORMS = """
[[operations]]
include-name = "POST /api/jobs"
phases.fuzzing.generation.mode = "positive"

[phases.stateful.generation]
mode = "positive"
"""


def test_schemathesis_finds_no_server_error(gfxtune, tuned):
    (gfxtune.folder / "schemathesis.toml").write_text(ONLY_VALID_FORMS)
    shutil.copy(tuned.folder / "gfxtune.db", gfxtune.folder)
    with Daemon(gfxtune) as own:
        command = [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{own.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {TOKEN}", "--checks", "not_a_server_error"),
            *("--max-examples", "25", "--seed", "1", "--exclude-path-regex", "bundle"),
        ]
        result = subprocess.run(command, cwd=gfxtune.folder, capture_output=True, text=True)
        assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_a_sample_binds_the_shapes_and_stays_private(user, daemon):
    path = models.saved(models.small_network(batch="n", seed=4), user.folder)
    image = np.random.default_rng(0).normal(size=(2, 3, 16, 16)).astype("f")
    np.savez(user.folder / "sample.npz", image=image)
    options = "--target", "mi50", "--trials", 5, "--inputs", "sample.npz"
    job = user.json("submit", path, *options, "--export", "bundle")
    assert tuner.load(user.folder / "bundle", cpu=True).manifest.buffers["image"].shape[0] == 2

    same, other = (
        daemon.client.submit(path, target="mi50", trials=5, inputs={"image": array})
        for array in (image, image + 1)
    )
    assert (same.state, other.state) == ("done", "queued")
    daemon.client.cancel(other.id)
    for number in (job["id"], other.id):
        assert daemon.client.wait(daemon.client.resume(number, trials=1).id).state == "done"

    with open_log(daemon.shell.folder / "gfxtune.db") as log:
        hashes = {
            log.run(daemon.client.job(n).run).options["sample_sha256"] for n in (same.id, other.id)
        }
    assert len(hashes - {None}) == 2
    shared = [*daemon.shell.folder.glob("gfxtune.db"), *(user.folder / "bundle").iterdir()]
    assert not any(image.tobytes()[:32] in file.read_bytes() for file in shared)
    assert str(daemon.shell.folder) not in daemon.http.get("/api/jobs").text


def test_what_a_sample_kept_in_fp32_holds_for_a_job_that_reuses_it(daemon, tmp_path):
    net = models.Builder()
    large = net("Relu", net("MatMul", net.input("x", [4, 16]), net.weight([16, 16], 1e-4)))
    model = net.model(y=net("MatMul", large, net.weight([16, 16], 1e6)))
    inputs = {"x": 1000 * models.random_inputs(model)["x"]}
    choices = {"target": "mi50", "dtype": "fp16", "trials": 2, "inputs": inputs}
    path = models.saved(model, tmp_path)
    first = daemon.client.wait(daemon.client.submit(path, **choices).id)
    again = daemon.client.submit(path, **choices)
    assert again.state == "done" and any("kept in fp32" in note for note in first.notes)
    daemon.client.export(tmp_path / "bundle", run=again.run)
    wanted = models.onnx_runtime(model, inputs)["y"]
    got = tuner.load(tmp_path / "bundle", cpu=True)(**inputs)["y"]
    np.testing.assert_allclose(got, wanted, atol=0.01 * np.abs(wanted).max())


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def nested_graphs(depth):
    def field(number, content):
        size, length = len(content), b""
        while size > 127:
            length += bytes([size & 127 | 128])
            size >>= 7
        return bytes([number << 3 | 2]) + length + bytes([size]) + content

    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))  # a node, its attribute, and that one's graph
    return LAYER + field(7, graph)


DEEP = b"[" * 30_000 + b"]" * 30_000
BAD_UPLOADS = {
    "the sample as an .npz": {"inputs": b"my notes"},
    "the sample holds other": {"inputs": npz(other=np.zeros(3))},
    "the sample does not fit": {"inputs": npz(x=np.zeros(3))},
    "allow_pickle": {"inputs": npz(x=np.array([{}]))},
    "is not an ONNX model": {"model": nested_graphs(3000)},
    "folders deep": {"weights": ("a/" * 1500 + "w", b"x")},
    "schedules.json|nested too deeply": {"schedules": DEEP},
}


@pytest.mark.parametrize("cause", BAD_UPLOADS)
def test_a_bad_upload_is_refused_with_its_cause(daemon, cause):
    files = {"model": LAYER} | BAD_UPLOADS[cause]
    response = daemon.http.post("/api/jobs", data={"target": "mi50"}, files=files)
    assert response.status_code == 400 and re.search(cause, response.json()["detail"])
    assert not list((daemon.shell.folder / "gfxtune.db.daemon" / "scratch").iterdir())


def test_a_deeply_nested_body_is_refused(daemon):
    kind = {"content-type": "application/json"}
    response = daemon.http.post("/api/jobs/1/resume", content=DEEP, headers=kind)
    assert response.status_code == 400 and "nested too deeply" in response.json()["detail"]

"""Logs and bundles that earlier releases wrote, kept in `data/released`, must open whole."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np
import onnx
import pytest

import tuner
from gfxtune_runtime.manifest import FORMAT
from logs import migrations
from logs.instruction_numbers import with_instruction_named
from logs.store import open_log
from tests import models
from tests.conftest import ROOT, rows
from tests.daemons import Daemon

RELEASED = ROOT / "tests" / "data" / "released"
SAMPLES = sorted(RELEASED.glob("log*.tar.xz"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def old(request, gfxtune):
    shutil.unpack_archive(request.param, gfxtune.folder, filter="data")
    return gfxtune


def assert_runs_right(shell, bundle):
    model = onnx.load(shell.folder / "model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    inputs = models.random_inputs(model)
    results = tuner.load(shell.folder / bundle, cpu=True)(**inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs))


def structure(path):
    with closing(sqlite3.connect(path)) as log:
        names = log.execute("select type, name from sqlite_master").fetchall()
        return {
            name: log.execute(f"pragma {kind}_info('{name}')").fetchall() for kind, name in names
        }


def as_it_was(report, then):
    """Without the keys that have been added since."""
    pairs = zip(report["tasks"], then["tasks"], strict=True)
    tasks = [{key: task[key] for key in earlier} for task, earlier in pairs]
    return {key: report[key] for key in then} | {"tasks": tasks}


def test_each_format_has_a_sample():
    kept = {part for path in SAMPLES for part in path.name.partition(".")[0].split("-")}
    logs = {f"log{version + 1}" for version in range(migrations.FORMAT_VERSION)}
    assert kept == logs | {f"bundle{version + 1}" for version in range(FORMAT)}


def test_it_shows_what_it_showed_then(old):
    for run, then in enumerate(json.loads((old.folder / "expected.json").read_text()), 1):
        now, curve = (old.json(command, "--run", run) for command in ("show", "replay"))
        assert now.pop("spent") == pytest.approx(then["show"].pop("spent"))
        assert as_it_was(now, then["show"]) == then["show"]
        assert all(task["roofline_ratio"] < 10 for task in now["tasks"])
        assert curve == [pytest.approx(point) for point in then["replay"]]
    with open_log(old.folder / "gfxtune.db"), open_log(old.folder / "new.db", create=True):
        assert structure(old.folder / "gfxtune.db") == structure(old.folder / "new.db")


def test_its_bundle_runs_and_its_run_goes_on(old):
    assert_runs_right(old, "bundle")
    shutil.copy(old.folder / "gfxtune.db", old.folder / "copy.db")
    assert old.json("log", "merge", "copy.db") == [{"runs": 0, "trials": 0, "duplicates": 18}]
    old("resume", "--trials", 2)
    old("export", "again")
    assert_runs_right(old, "again")


def test_its_bundle_runs_on_a_gpu(old, rocm):
    model = onnx.load(old.folder / "model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    inputs = models.random_inputs(model)
    np.savez(old.folder / "in.npz", **inputs)
    old.with_gpu(rocm[6])("run", "bundle", "--inputs", "in.npz", "--outputs", "out.npz")
    models.assert_close(dict(np.load(old.folder / "out.npz")), models.onnx_runtime(model, inputs))


def test_each_shape_of_a_released_bundle_runs_with_its_own_weights(gfxtune, rocm):
    archive = ROOT / "tests/data/released/bundles/several-shapes.tar.xz"
    shutil.unpack_archive(archive, gfxtune.folder, filter="data")
    on_cpu = tuner.load(gfxtune.folder / "bundle", cpu=True)
    for batch in (1, 3):
        model = models.small_network(batch)
        models.assert_close(
            on_cpu(**(inputs := models.random_inputs(model))), models.onnx_runtime(model, inputs)
        )
    np.savez(gfxtune.folder / "in.npz", **inputs)
    gfxtune.with_gpu(rocm[6])("run", "bundle", "--inputs", "in.npz", "--outputs", "out.npz")
    models.assert_close(
        dict(np.load(gfxtune.folder / "out.npz")), models.onnx_runtime(model, inputs)
    )


def test_a_migration_that_fails_leaves_the_log_as_it_was(tmp_path, monkeypatch):
    shutil.unpack_archive(SAMPLES[0], tmp_path, filter="data")
    before = structure(tmp_path / "gfxtune.db")
    monkeypatch.setattr(migrations, "recount", lambda connection: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tuner.prune(log=tmp_path / "gfxtune.db")
    assert structure(tmp_path / "gfxtune.db") == before


@pytest.fixture
def in_fp16(gfxtune):
    """What `data/make_fp16_sample.py` made with 0.2.0. Its transpose added a zero then, and its
    pool gave the matmul fp16. So of its four tasks, only the convolution is still the same."""
    shutil.unpack_archive(RELEASED / "fp16-0.2.0.tar.xz", gfxtune.folder, filter="data")
    return gfxtune


def assert_runs_right_in_fp16(shell, bundle, model="model.onnx"):
    model = onnx.load(shell.folder / model)
    inputs = models.random_inputs(model)
    results = tuner.load(shell.folder / bundle, cpu=True)(**inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs), 1e-2)


def schedules_in(path):
    """The strategy and the knobs of each task, by its name."""
    tasks = json.loads(path.read_text())["tasks"]
    return {t["name"]: (t["strategy"], with_instruction_named(t["knobs"])) for t in tasks}


def assert_only_the_changed_tasks_were_tuned(shell, said, bundle):
    then = schedules_in(shell.folder / "bundle" / "schedules.json")
    now = schedules_in(shell.folder / bundle / "schedules.json")
    transpose, convolution, pool, matmul = now
    assert f"are tuned again: {transpose}, {pool}, {matmul}\n" in said and "not tuned" not in said
    assert now[convolution][0] == "matrix"
    for task in shell.json("show")["tasks"]:
        name = task["name"]
        if name == convolution:
            assert now[name] == then[name] and task["trials"] == 1
        else:
            assert task["latency_us"] is not None
    assert_runs_right_in_fp16(shell, bundle)


def test_fp16_runs_show_what_they_showed_then_and_their_bundle_runs(in_fp16):
    log = in_fp16.folder / "gfxtune.db"
    for run, then in enumerate(json.loads((in_fp16.folder / "expected.json").read_text()), 1):
        for task in then["show"]["tasks"]:
            task["knobs"] = with_instruction_named(task["knobs"])
        assert as_it_was(asdict(tuner.show(log=log, run=run)), then["show"]) == then["show"]
        assert list(map(asdict, tuner.replay(log=log, run=run))) == then["replay"]
    assert_runs_right_in_fp16(in_fp16, "bundle")


def test_an_fp16_run_exports_with_its_changed_tasks_tuned_again(in_fp16):
    # Another run has faster winners for the same tasks, which must not take their place.
    with open_log(in_fp16.folder / "gfxtune.db") as log:
        run = log.run(1)
        other = log.start_run(replace(run, setup=replace(run.setup, preferred_strategy="")))
        winners = log.winners(run)
        for trial in log.trials(run):
            if trial.knobs != winners[trial.task].knobs:
                log.add_trial(other, replace(trial, latency_us=0.1, kept=True))
    said = in_fp16("export", "again", "--run", 1).stderr
    assert_only_the_changed_tasks_were_tuned(in_fp16, said, "again")


def test_an_fp16_run_resumes_from_its_winners(in_fp16):
    then = schedules_in(in_fp16.folder / "bundle" / "schedules.json")
    said = in_fp16("resume", "--run", 1, "--trials", 2).stderr
    assert "these tasks have changed since run 1" in said
    assert in_fp16.json("show")["spent"]["trials"] == len(then) + 2
    tried = rows(in_fp16, "select strategy, knobs from trials where run_id = 4 order by id")
    first = [(strategy, json.loads(knobs)) for strategy, knobs in tried[: len(then)]]
    assert then["conv3x3_2x8x8_16to16_add_relu"] in first


def test_a_finished_fp16_run_has_its_changed_tasks_tuned_with_no_budget_left(in_fp16):
    resumed = in_fp16.json("resume", "--run", 1)["tasks"]
    options = {"target": "mi210", "dtype": "fp16", "strategy": "matrix"}
    anew = tuner.tune(in_fp16.folder / "model.onnx", log=in_fp16.folder / "new.db", **options).tasks
    for changed in (0, 2, 3):
        assert resumed[changed]["latency_us"] == pytest.approx(anew[changed].latency_us)
    assert resumed[1]["trials"] == 1


def test_fp16_schedules_rebuild_with_their_changed_tasks_tuned_again(in_fp16):
    (in_fp16.folder / "gfxtune.db").unlink()
    rebuild = "tune", "model.onnx", "--schedules", "bundle/schedules.json", "--export", "rebuilt"
    assert_only_the_changed_tasks_were_tuned(in_fp16, in_fp16(*rebuild).stderr, "rebuilt")


def test_schedules_that_share_no_task_are_refused_if_they_are_not_the_models(in_fp16):
    schedules = in_fp16.folder / "head.json"
    layer = models.saved(models.gemm(3, 4, 5), in_fp16.folder, "layer.onnx")
    for model, dtype in ((layer, "fp16"), (in_fp16.folder / "head.onnx", "bf16")):
        with pytest.raises(tuner.InputError, match="for another model, other shapes or another"):
            tuner.tune(model, schedules=schedules, dtype=dtype, log=in_fp16.folder / "new.db")


def test_a_daemons_jobs_go_on_and_export(in_fp16):
    with Daemon(in_fp16) as daemon:
        client = daemon.client
        rebuild, done = client.jobs()
        assert (done.state, rebuild.state) == ("done", "cancelled")
        assert client.show(run=done.run).arch == "gfx1100"
        done = client.wait(client.resume(done.id, trials=1).id)
        assert done.state == "done" and "are tuned again" in done.notes[-1]
        client.export(in_fp16.folder / "resumed", run=done.run)

        # Every task of its schedules has changed.
        rebuild = client.wait(client.resume(rebuild.id).id)
        report = client.export(in_fp16.folder / "rebuilt", run=rebuild.run)
        names = ", ".join(task.name for task in report.tasks)
        assert rebuild.state == "done" and rebuild.notes[-1].endswith(f"tuned again: {names}")
    assert_runs_right_in_fp16(in_fp16, "resumed")
    assert_runs_right_in_fp16(in_fp16, "rebuilt", "head.onnx")

"""Logs and bundles that earlier releases wrote, kept in `data/released`, must open whole."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import onnx
import pytest

import tuner
from gfxtune_runtime.manifest import FORMAT
from logs import migrations
from logs.store import open_log
from tests import models
from tests.conftest import ROOT

SAMPLES = sorted((ROOT / "tests" / "data" / "released").glob("*.tar.xz"))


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


def test_each_format_has_a_sample():
    kept = {part for path in SAMPLES for part in path.name.partition(".")[0].split("-")}
    logs = {f"log{version + 1}" for version in range(migrations.FORMAT_VERSION)}
    assert kept == logs | {f"bundle{version + 1}" for version in range(FORMAT)}


def test_it_shows_what_it_showed_then(old):
    for run, then in enumerate(json.loads((old.folder / "expected.json").read_text()), 1):
        now, curve = (old.json(command, "--run", run) for command in ("show", "replay"))
        assert now.pop("spent") == pytest.approx(then["show"].pop("spent"))
        assert {key: now[key] for key in then["show"]} == then["show"]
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

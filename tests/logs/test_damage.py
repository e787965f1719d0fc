"""JSON in a log that is not what was written."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import tuner
from logs.database import DamagedLogError
from logs.related import lessons
from logs.store import open_log
from tests import models
from tests.conftest import ROOT
from tests.daemons import Daemon
from tests.log_records import RUN, TASKS, kept

DAMAGE = {
    "cut": '{"a": ',
    "list": "[1]",
    "number": "7",
    "deep": "[" * 5000 + "]" * 5000,
    "bytes": b"\xff\xfe\x00",
}


@pytest.fixture
def log(tuned, tmp_path):
    return shutil.copy(tuned.folder / "gfxtune.db", tmp_path)


def overwrite(log, column, value, where="1"):
    table, name = column.split(".")
    with closing(sqlite3.connect(log)) as connection, connection:
        connection.execute(f"update {table} set {name} = ? where {where}", [value])


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "column",
    ["setups.gpu", "runs.options", "run_tasks.rejected", "trials.knobs", "tasks.definition"],
)
def test_the_error_names_the_log_and_the_column(log, tmp_path, column, damage):
    overwrite(log, column, DAMAGE[damage])
    message = f"gfxtune.db is damaged: {column}"
    with pytest.raises(tuner.InputError, match=message):
        tuner.merge(log, log=tmp_path / "all.db")
    with open_log(tmp_path / "all.db") as target:
        assert target.runs(1) == []
    if column != "tasks.definition":
        for read in (tuner.show, tuner.replay, tuner.resume):
            with pytest.raises(tuner.InputError, match=message):
                read(log=log)


@pytest.mark.parametrize(
    ("column", "change", "reason"),
    [
        ("runs.options", lambda options: {}, "options of run 1 lack dtype"),
        ("runs.options", lambda options: options | {"seed": "1"}, "seed has the wrong type"),
        (
            "runs.options",
            lambda options: options | {"shapes": {"image": 3}},
            "shapes has the wrong type",
        ),
        ("runs.options", lambda options: options | {"colour": 1}, "colour"),
        ("runs.options", lambda options: options | {"kept_in_fp32": {"odd": []}}, "odd"),
        ("runs.options", lambda options: options | {"outline": {"nodes": 1}}, "runs.options"),
        ("setups.gpu", lambda gpu: gpu | {"arch": "gfx90a"}, "GPU of run 1, arch"),
        ("setups.gpu", lambda gpu: {"name": "mi210"}, "GPU of run 1"),
        ("trials.knobs", lambda knobs: {}, "knobs of trial"),
    ],
)
def test_an_object_with_other_content_stops_resume_and_export(log, column, change, reason):
    table, name = column.split(".")
    with closing(sqlite3.connect(log)) as connection:
        (text,) = connection.execute(f"select {name} from {table}").fetchone()
    overwrite(log, column, json.dumps(change(json.loads(text))))
    with pytest.raises(tuner.InputError, match=f"is damaged: .*{reason}"):
        tuner.resume(log=log)
    with pytest.raises(tuner.InputError, match=f"is damaged: .*{reason}"):
        tuner.export(f"{log}.bundle", log=log)


def test_a_migration_names_the_damage(tmp_path):
    sample = ROOT / "tests" / "data" / "released" / "log1-bundle1.tar.xz"
    shutil.unpack_archive(sample, tmp_path, filter="data")
    overwrite(tmp_path / "gfxtune.db", "runs.options", '{"shapes": 1}')
    with pytest.raises(tuner.InputError, match=r"gfxtune\.db is damaged: runs\.options"):
        tuner.show(log=tmp_path / "gfxtune.db")


def test_each_back_end_checks_what_it_reads(new_location):
    with open_log(new_location(), create=True) as log:
        log.add_trial(log.start_run(RUN), kept("b", 1))
        run = log.start_run(replace(RUN, tasks=TASKS[:1]))
        with log.database.transaction(write=True) as connection:
            connection.exec_driver_sql(f"update tasks set definition = '{DAMAGE['deep']}'")
        with pytest.raises(DamagedLogError, match=r"tasks\.definition"):
            lessons(log, run, 9, 9)


def test_a_daemon_names_the_damage_and_goes_on(gfxtune, log):
    path = models.saved(models.gemm(8, 16, 8), gfxtune.folder)
    with Daemon(gfxtune) as daemon:
        jobs = [daemon.client.submit(path, target="mi50", trials=n) for n in (5000, 5001, 5002)]
        for job in reversed(jobs):
            daemon.client.cancel(job.id)
        overwrite(log, "runs.options", "{", "id = 1")
        overwrite(log, "jobs.options", "{", "id = 1")
        overwrite(log, "jobs.notes", "7", "id = 2")
        overwrite(log, "jobs.options", '{"device": 1}', "id = 3")
        overwrite(log, "jobs.state", "queued")
        with pytest.raises(tuner.GfxtuneError, match=r"damaged: runs\.options"):
            daemon.client.show(run=1)
        for job in jobs:
            ended = daemon.client.wait(job.id)
            assert ended.state == "failed" and "is damaged" in ended.error
        assert gfxtune("jobs", "--server", daemon.url).stdout.count("failed") == 3
        daemon.client.delete(1)
        healthy = daemon.client.submit(path, target="mi50", trials=1)
        assert daemon.client.wait(healthy.id).state == "done"

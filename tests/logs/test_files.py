"""An SQLite log as files: read-only, copied alone, and on the oldest SQLite."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest

import tuner
from logs.jobs import Queue
from logs.store import open_log
from tests import models
from tests.conftest import ROOT, rows, skip_without
from tests.daemons import Daemon, wait_until
from tests.disks import contents, obeying_modes
from tests.log_records import RUN, TASKS, kept

RELEASED = ROOT / "tests" / "data" / "released"
READ_IT = """
import json, tuner
log = "old/gfxtune.db"
report, (merged,) = tuner.show(log=log), tuner.merge(log, log="all.db")
print(json.dumps([report.model, merged.trials, tuner.replay(log=log)[-1].latency_us]))
"""


def released_log(folder, version, beside):
    """With the files `beside` it, as after a kill, the WAL alone holds the model's new name."""
    shutil.unpack_archive(RELEASED / f"log{version}-bundle1.tar.xz", folder / "live", filter="data")
    (folder / "old").mkdir()
    with closing(sqlite3.connect(folder / "live" / "gfxtune.db", isolation_level=None)) as log:
        log.execute("update runs set model = 'renamed'")
        if not beside:
            log.execute("pragma wal_checkpoint")
        for suffix in ("", *beside):
            shutil.copy(folder / "live" / f"gfxtune.db{suffix}", folder / "old")
    return json.loads((folder / "live" / "expected.json").read_text())[-1]


@pytest.mark.parametrize(
    ("version", "beside", "file_mode", "folder_mode"),
    [
        (1, [], 0o644, 0o755),
        (1, [], 0o444, 0o555),
        (1, ["-wal", "-shm"], 0o444, 0o555),
        (2, [], 0o644, 0o755),
        (2, [], 0o444, 0o755),
        (2, [], 0o644, 0o555),
        (2, ["-wal"], 0o644, 0o755),
        (2, ["-wal"], 0o444, 0o555),
        (2, ["-wal", "-shm"], 0o644, 0o755),
        (2, ["-wal", "-shm"], 0o444, 0o555),
    ],
)
def test_reading_needs_no_write_and_changes_nothing(
    gfxtune, version, beside, file_mode, folder_mode
):
    then, old = released_log(gfxtune.folder, version, beside), gfxtune.folder / "old"
    for path in old.iterdir():
        path.chmod(file_mode)
    old.chmod(folder_mode)
    before = contents(old)
    read = json.loads(obeying_modes(gfxtune)("-c", READ_IT, python=True).stdout)
    assert read == ["renamed", 18, pytest.approx(then["replay"][-1]["latency_us"])]
    index = {"gfxtune.db-shm": "holds no data"} if "-shm" in beside else {}
    assert contents(old) | index == before | index


def test_a_read_only_log_is_exported_and_served_but_not_tuned(gfxtune):
    shutil.unpack_archive(RELEASED / "log1-bundle1.tar.xz", gfxtune.folder, filter="data")
    (old := gfxtune.folder / "old").mkdir()
    (gfxtune.folder / "gfxtune.db").rename(old / "gfxtune.db").chmod(0o444)
    before, log = contents(old), ("--log", "old/gfxtune.db")
    assert "tried again" in obeying_modes(gfxtune)("export", "again", *log).stderr
    assert tuner.load(gfxtune.folder / "again", cpu=True).manifest.arch == "gfx90a"
    assert "is read-only" in gfxtune.error("resume", *log, status=1)
    with Daemon(gfxtune, *log, "--folder", "uploads") as daemon:
        assert daemon.client.show().arch == "gfx90a"
        assert "must be writable" in daemon.http.post("/api/jobs/1/cancel").text
    assert contents(old) == before


def trials_in_a_lone_copy(path):
    # By another process: closing the file here would drop this one's locks on it.
    subprocess.run(["cp", path, copy := path.with_name("lone.db")], check=True)
    with suppress(tuner.InputError):
        return tuner.show(log=copy).trials


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGHUP])
def test_after_a_signal_the_file_alone_holds_every_trial(gfxtune, blow):
    models.saved(models.small_network(), gfxtune.folder)
    process = gfxtune.start("tune", "model.onnx", "--target", "mi210", "--trials", 5000)
    wait_until(lambda: len(rows(gfxtune)) > 5)
    # While another has the log open, SQLite itself leaves the WAL as it is.
    with closing(sqlite3.connect(gfxtune.folder / "gfxtune.db")) as other:
        other.execute("select * from runs").fetchall()
        process.send_signal(blow)
        assert "Traceback" not in process.communicate()[1] and process.returncode == -blow
        assert trials_in_a_lone_copy(gfxtune.folder / "gfxtune.db") == len(rows(gfxtune))


def test_after_a_hang_up_the_daemons_file_alone_holds_every_trial(gfxtune):
    with Daemon(gfxtune) as daemon:
        path = models.saved(models.small_network(), gfxtune.folder)
        daemon.wait_for_trials(daemon.client.submit(path, target="mi210", trials=5000), 5)
        assert daemon.stop(signal.SIGHUP) == 0
    assert trials_in_a_lone_copy(gfxtune.folder / "gfxtune.db") == len(rows(gfxtune))


def test_the_file_alone_keeps_up_while_the_log_is_open(tmp_path):
    with open_log(path := tmp_path / "log.db", create=True) as log:
        run = log.start_run(RUN)
        for count in (1, 2):
            log.add_trial(run, kept("a", count))
            wait_until(lambda count=count: trials_in_a_lone_copy(path) == count, 60)


def test_no_statement_has_more_parameters_than_an_old_sqlite_takes(tmp_path):
    with open_log(tmp_path / "log.db", create=True) as log:
        with log.database.transaction() as connection:
            driver = connection.connection.driver_connection
            driver.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        log.add_trial(log.start_run(RUN), kept("a", 1))
        many = [TASKS[0], *(replace(TASKS[1], key=str(number)) for number in range(1000))]
        assert log.trials_for_same_model(replace(RUN, tasks=many)) == 1
        assert Queue(log).of_runs(range(1000)) == {}


# Python was built against a later SQLite, and names functions of it that we never call.
BIND_LAZILY = """
import os, sys
flags = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_LAZY)
import sqlite3
sys.setdlopenflags(flags)
"""


def test_the_log_and_the_queue_work_on_sqlite_3_26(gfxtune):
    if not (root := os.environ.get("GFXTUNE_TEST_OLD_SQLITE")):
        skip_without("GFXTUNE_TEST_OLD_SQLITE, a folder with lib/libsqlite3.so.0 of 3.26")
    (site := gfxtune.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(BIND_LAZILY)
    (site / "libsqlite3.so.0").symlink_to(Path(root, "lib", "libsqlite3.so.0"))
    gfxtune.environment |= {"LD_LIBRARY_PATH": str(site), "PYTHONPATH": f"{site}:{ROOT}"}
    version = gfxtune("-c", "import sqlite3; print(sqlite3.sqlite_version)", python=True).stdout
    if not version.startswith("3.26."):
        skip_without("a Python that loads SQLite as a shared library")

    with Daemon(gfxtune) as daemon:
        path = models.saved(models.gemm(8, 16, 8), gfxtune.folder)
        job = daemon.client.wait(daemon.client.submit(path, target="mi50", trials=3).id)
        assert (job.state, daemon.client.replay(run=job.run)[-1].trial) == ("done", 3)
    of_this_file = "keeps_up or reading_needs_no_write and 1-beside"
    command = [
        *(sys.executable, "-m", "pytest", "-q", f"--basetemp={gfxtune.folder / 'inner'}"),
        *("tests/logs/test_store.py", "tests/logs/test_upkeep.py", __file__),
        *("-k", f"not postgres and (not test_files or {of_this_file})"),
    ]
    # FAKE_HIP tells it that it runs within a session, whose locks it must not clear away.
    environment = gfxtune.environment | {"FAKE_HIP": "{}"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    assert result.returncode == 0, result.stdout.decode()

"""A real disk that is full."""

import errno
import shutil

import numpy as np
import pytest

import tuner
from tests import models
from tests.daemons import Daemon
from tests.disks import contents, fill, small_disk
from tuner.errors import StorageError
from tuner.workers import outcome_of

NO_ROOM = "No space left on device"


def test_a_log_on_it_can_be_read_and_loses_nothing(gfxtune, tuned):
    log = "--log", "disk/gfxtune.db"
    with small_disk(gfxtune, "disk") as disk:
        shutil.copy(tuned.folder / "gfxtune.db", disk)
        fill(disk)
        assert "disk is full" in gfxtune.error("resume", *log, "--trials", 9, status=1)
        assert "disk is full" in gfxtune.error("log", "prune", *log, status=1)
        assert gfxtune.json("show", *log) == tuned.json("show")
        assert gfxtune.json("export", "bundle", *log) == tuned.json("show")


def test_an_export_to_it_leaves_the_old_bundle(gfxtune, tuned):
    weights = (tuned.folder / "bundle" / "weights.safetensors").stat().st_size
    with small_disk(gfxtune, "disk") as disk:
        before = contents(shutil.copytree(tuned.folder / "bundle", disk / "bundle"))
        for room in (0, weights):
            fill(disk, leaving=room)
            export = "export", "disk/bundle", "--log", tuned.folder / "gfxtune.db"
            error = gfxtune.error(*export, status=1)
            assert "cannot write" in error and "disk/bundle" in error and NO_ROOM in error
            assert contents(disk / "bundle") == before
            assert {path.name for path in disk.iterdir()} == {"bundle", "filler"}


def test_each_output_is_named(gfxtune, tuned):
    np.savez(gfxtune.folder / "in.npz", **models.random_inputs(models.small_network()))
    log = "--log", tuned.folder / "gfxtune.db"
    with small_disk(gfxtune, "disk") as disk:
        fill(disk)
        for command in (
            ("replay", *log, "--tsv", "disk/curve.tsv"),
            ("replay", *log, "--plot", "disk/curve.svg"),
            ("run", tuned.folder / "bundle", "--cpu", "--inputs", "in.npz", "--outputs", "disk/o"),
        ):
            assert f"cannot write {command[-1]}: {NO_ROOM}" in gfxtune.error(*command, status=1)
        gfxtune.environment.pop("PYTHONUNBUFFERED", None)
        gfxtune.prefix += ["sh", "-c", '"$@" > disk/report', "sh"]
        assert NO_ROOM in gfxtune.error("show", "--json", *log, status=1)


def test_it_is_not_held_against_a_candidate():
    def link():
        raise OSError(errno.ENOSPC, NO_ROOM)

    assert isinstance(outcome_of(link)[1], StorageError)


def test_a_daemon_says_so_and_goes_on_once_there_is_room(gfxtune):
    path = models.saved(models.small_network(), gfxtune.folder)
    with small_disk(gfxtune, "disk", "32m") as disk:
        (disk / "tmp").mkdir()
        gfxtune.environment["TMPDIR"] = str(gfxtune.folder / "disk" / "tmp")
        with Daemon(gfxtune, "--log", "disk/gfxtune.db") as daemon:
            job = daemon.client.submit(path, target="mi210", trials=5000)
            daemon.wait_for_trials(job, 1)
            fill(disk)
            ended = daemon.client.wait(job.id)
            assert ended.state == "failed"
            assert NO_ROOM in ended.error or "disk is full" in ended.error

            fill(disk)
            with pytest.raises(tuner.GfxtuneError, match=f"the daemon's disk: {NO_ROOM}"):
                daemon.client.submit(path, target="mi50")
            spooled = daemon.http.post("/api/jobs", files={"model": bytes(2 << 20)})
            assert spooled.status_code == 507 and NO_ROOM in spooled.json()["detail"]

            (disk / "filler").unlink()
            done = daemon.client.show(run=ended.run).spent.trials
            daemon.wait_for_trials(daemon.client.resume(job.id), done + 1)

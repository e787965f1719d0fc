"""Daemons that are stopped, killed, full, or several on one log."""

import random
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tuner
from logs.store import open_log
from tests import models
from tests.conftest import rows
from tests.daemons import TOKEN, Daemon, wait_until


def test_a_job_goes_on_from_its_last_trial_after_any_stop(gfxtune):
    with Daemon(gfxtune, "--max-queue", 2, token="") as daemon:
        token = gfxtune.folder / "config" / "gfxtune" / "token"
        assert (
            stat.S_IMODE(token.stat().st_mode) == 0o600
            and gfxtune.json("jobs", "--server", daemon.url) == []
        )
        client, path = daemon.client, models.saved(models.small_network(), gfxtune.folder)
        job, waiting = (client.submit(path, target="mi210", trials=n) for n in (70, 500))
        with pytest.raises(tuner.GfxtuneError, match="the queue is full"):
            client.submit(path, target="mi210")
        client.cancel(waiting.id)
        path.unlink()
        for trials, blow, status in ((5, signal.SIGKILL, -9), (20, signal.SIGTERM, 0)):
            daemon.wait_for_trials(job, trials)
            finished, workers = rows(gfxtune), psutil.Process(daemon.process.pid).children(True)
            assert daemon.stop(blow) == status
            wait_until(lambda w=workers: not any(map(is_alive, w)), 20)
            daemon.start()
            assert rows(gfxtune)[: len(finished)] == finished
        daemon.wait_for_trials(job, len(rows(gfxtune)) + 1)
        assert client.cancel(job.id).state == "cancelled" and len(rows(gfxtune)) < 70
        client.resume(job.id)
        assert client.wait(job.id).state == "done"
        assert len({row[1:] for row in rows(gfxtune)}) == len(rows(gfxtune)) == 70
        assert client.job(waiting.id).run is None and len(rows(gfxtune, "select * from runs")) == 1


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_job_whose_process_crashes_fails_alone(gfxtune):
    with Daemon(gfxtune) as daemon:
        path = models.saved(models.small_network(), gfxtune.folder)
        job, other = (daemon.client.submit(path, target="mi50", trials=n) for n in (5000, 2))
        daemon.wait_for_trials(job, 2)
        children = psutil.Process(daemon.process.pid).children()
        next(child for child in children if child.children()).send_signal(signal.SIGSEGV)
        assert "SIGSEGV" in daemon.client.wait(job.id).error
        assert daemon.client.wait(other.id).state == "done"


def layers(folder, count):
    return [models.saved(models.gemm(8, 16 + n, 8), folder, f"{n}.onnx") for n in range(count)]


def assert_each_ran_once(location, jobs, trials):
    assert [job.state for job in jobs] == ["done"] * len(jobs)
    with open_log(location) as log:
        for job in jobs:
            tried = [(t.strategy, str(t.knobs)) for t in log.trials(log.run(job.run))]
            assert len(tried) == len(set(tried)) == log.spent(log.run(job.run))[0] == trials


def test_several_daemons_share_one_postgres_log(gfxtune, new_postgres_url):
    log = "--log", (url := new_postgres_url())
    with Daemon(gfxtune, *log) as first, Daemon(gfxtune, *log) as second:
        daemons, paths = [first, second] * 2, layers(gfxtune.folder, 4)
        for daemon, path in zip(daemons, paths, strict=True):
            daemon.client.submit(path, target="mi50", trials=3)
        assert_each_ran_once(url, [second.client.wait(job.id) for job in first.client.jobs()], 3)
        assert second.client.submit(paths[0], target="mi50", trials=3).state == "done"


@pytest.mark.slow
def test_100_jobs_from_10_clients_outlive_20_kills(gfxtune):
    paths, draw = layers(gfxtune.folder, 100), random.Random(0)
    with Daemon(gfxtune) as daemon, ThreadPoolExecutor(10) as threads:

        def one_client(number):
            client, pauses = tuner.connect(daemon.url, TOKEN), random.Random(number)
            client.jobs()
            jobs = []
            for path in paths[number::10]:
                time.sleep(pauses.uniform(0, 12))
                jobs.append(client.submit(path, target="mi50", trials=4))
            return [client.wait(job.id) for job in jobs]

        clients = [threads.submit(one_client, number) for number in range(10)]
        for _ in range(20):
            time.sleep(draw.uniform(2, 12))
            daemon.stop(signal.SIGKILL)
            daemon.start()
        jobs = [job for client in clients for job in client.result()]
        assert sorted(job.name for job in daemon.client.jobs()) == sorted(p.name for p in paths)
    assert_each_ran_once(gfxtune.folder / "gfxtune.db", jobs, 4)
    assert len(rows(gfxtune)) == 400

"""kill -9 at seeded moments of tune, resume and export."""

import json
import random
import shutil
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

import tuner
from tests import models
from tests.conftest import rows

TRIALS = 60
TUNE = "tune", "model.onnx", "--target", "mi210", "--trials", TRIALS


def workers_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def wait_for_the_moment(shell, process, command, draw):
    """Most of a command's time is start-up, so two kills in three wait for its real work."""
    before, staging = len(rows(shell)), shell.folder / ".bundle.gfxtune-export"
    left_over = staging.exists() and staging.stat().st_mtime_ns

    def is_working():
        with suppress(FileNotFoundError):
            return len(rows(shell)) > before or staging.stat().st_mtime_ns != left_over
        return False

    if draw.random() < 1 / 3:
        time.sleep(draw.uniform(0, 3))
        return
    while process.poll() is None and not is_working():
        time.sleep(0.002)
    time.sleep(draw.uniform(0, 0.25 if command[0] == "export" else 0.6))


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_no_kill_loses_or_repeats_a_trial_or_tears_a_bundle(gfxtune, kills):
    model, draw, done = models.small_network(), random.Random(kills), Counter()
    inputs, bundle = models.random_inputs(model), gfxtune.folder / "bundle"
    models.saved(model, gfxtune.folder)
    while done.total() < kills:
        if len(rows(gfxtune)) == TRIALS:
            for path in gfxtune.folder.glob("gfxtune.db*"):
                path.unlink()
            shutil.rmtree(gfxtune.environment["XDG_CACHE_HOME"])
        has_run, had_bundle = rows(gfxtune, "select id from runs"), bundle.exists()
        command = draw.choice([TUNE, ("resume",), ("export", "bundle")]) if has_run else TUNE
        process = gfxtune.start(*command)
        wait_for_the_moment(gfxtune, process, command, draw)
        finished = rows(gfxtune)
        process.kill()
        errors = process.communicate()[1]
        assert process.returncode in (0, -9), errors
        done[command[0]] += process.returncode == -9

        assert not psutil.wait_procs(workers_in(gfxtune.folder), 10)[1] or not workers_in(
            gfxtune.folder
        )
        after = rows(gfxtune)
        assert after[: len(finished)] == finished
        assert len({row[1:] for row in after}) == len(after) <= TRIALS
        assert not rows(gfxtune, "select cause from trials where cause in ('crash', 'hang')")
        if had_bundle or bundle.exists():
            listed = json.loads((bundle / "manifest.json").read_text())["files"]
            assert {path.name for path in bundle.iterdir()} == {"manifest.json", *listed}
            results = tuner.load(bundle, cpu=True)(**inputs)
            models.assert_close(results, models.onnx_runtime(model, inputs))
    print(done)
    assert gfxtune.json(*TUNE, "--export", "bundle")["trials"] == len(rows(gfxtune)) == TRIALS
    assert not list(gfxtune.folder.glob(".*"))

"""Runs that are interrupted, repeated and changed under way."""

import json
import os
import shutil
import signal
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import tuner
from tests import models
from tests.conftest import rows
from tuner.frontend import onnx_front_end
from tuner.job import workload

MODEL = models.small_network()
TUNE = "tune", "model.onnx", "--target", "mi210"


def children_of(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for listed in lists for pid in listed.read_text().split()]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def runs_right(shell, model=MODEL, tolerance=1e-4):
    inputs = models.random_inputs(model)
    results = tuner.load(shell.folder / "bundle", cpu=True)(**inputs)
    models.assert_close(results, models.onnx_runtime(model, inputs), tolerance)


@pytest.fixture
def copied(tuned, gfxtune):
    """A finished run of its own, to change at will."""
    for name in ("model.onnx", "gfxtune.db"):
        shutil.copy(tuned.folder / name, gfxtune.folder)
    with closing(sqlite3.connect(gfxtune.folder / "gfxtune.db")) as log, log:
        log.execute("update runs set model = ?", [str(gfxtune.folder / "model.onnx")])
    return gfxtune


@pytest.mark.parametrize(("blow", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_run_stopped_at_trial_17_of_40_resumes_to_exactly_40(gfxtune, blow, status):
    models.saved(MODEL, gfxtune.folder)
    process = gfxtune.start(*TUNE, "--trials", 40)
    while len(seen := rows(gfxtune)) < 17:
        assert process.poll() is None
        time.sleep(0.01)
    workers = children_of(process)
    process.send_signal(blow)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    assert len(rows(gfxtune)) < 40
    assert "not finished" in gfxtune("show").stdout

    report = gfxtune.json("resume")
    assert (report["trials"], report["failed"]) == (40, {})
    assert rows(gfxtune)[: len(seen)] == seen
    assert len({row[1:] for row in rows(gfxtune)}) == 40
    assert workers and not any(map(is_running, workers))


def test_export_from_a_run_that_has_not_reached_every_task(gfxtune):
    models.saved(MODEL, gfxtune.folder)
    assert gfxtune.json(*TUNE, "--trials", 2)["latency_us"] is None
    assert gfxtune.json("replay") == []
    gfxtune("export", "bundle")
    runs_right(gfxtune)


def test_an_estimated_run_compiles_few_candidates_and_checks_its_winners(tuned):
    tasks = rows(tuned, "select count(*), max(kept) from trials group by task_id")
    assert len(tasks) == 5
    assert all(trials <= 2 and has_checked_winner for trials, has_checked_winner in tasks)


def test_a_second_tune_reuses_the_log_and_resume_adds_to_it(copied):
    before = copied.json("show")
    for budget in ((), ("--trials", before["trials"])):
        again = copied.json(*TUNE, *budget)
        assert (again["trials"], again["tasks"]) == (before["trials"], before["tasks"])
    more = copied.json("resume", "--trials", 5)
    assert more["trials"] == before["trials"] + 5
    assert more["latency_us"] <= before["latency_us"]
    assert len({row[1:] for row in rows(copied)}) == more["trials"]


def test_a_changed_or_moved_model_is_never_exported_silently(copied):
    other = models.small_network(seed=5)
    models.saved(other, copied.folder)
    assert "has changed since it was tuned" in copied.error("export", "bundle")
    os.renames(copied.folder / "model.onnx", copied.folder / "moved.onnx")
    assert "model.onnx does not exist" in copied.error("resume")
    assert not (copied.folder / "bundle").exists()
    trials = len(rows(copied))
    assert (
        copied.json("tune", "moved.onnx", "--target", "mi210", "--export", "bundle")["trials"]
        == trials
    )
    runs_right(copied, other)


def test_winners_of_another_compiler_are_tried_again_before_export(copied):
    before = copied.json("show")
    with closing(sqlite3.connect(copied.folder / "gfxtune.db")) as log, log:
        log.execute("update setups set compiler = 'an older one', key = 'old'")
    assert "tried again" in copied("export", "bundle").stderr
    after = copied.json("show")
    assert [task["knobs"] for task in after["tasks"]] == [task["knobs"] for task in before["tasks"]]
    assert len(rows(copied)) == before["trials"] + len(before["tasks"])
    runs_right(copied)


def test_schedules_alone_rebuild_the_same_binaries(tuned, gfxtune):
    schedules = tuned.folder / "bundle" / "schedules.json"
    models.saved(MODEL, gfxtune.folder)
    gfxtune(*TUNE, "--trials", 6, "--strategy", "tiled")
    rebuild = "--schedules", schedules, "--strategy", "loop-nest"  # The file's strategies win.
    rebuilt = gfxtune.json("tune", "model.onnx", *rebuild, "--export", "bundle")
    assert rebuilt["trials"] == 5
    assert json.loads((gfxtune.folder / "bundle" / "schedules.json").read_text()) == json.loads(
        schedules.read_text()
    )


def test_options_reach_the_bundle(gfxtune):
    model = models.small_network(batch="n")
    models.saved(model, gfxtune.folder)
    options = (
        "--shape",
        "image=2x3x16x16",
        "--dtype",
        "bf16",
        "--max-threads",
        64,
        "--strategy",
        "winograd",
    )
    report = gfxtune.json(
        "tune",
        "model.onnx",
        "--target",
        "RX 7900 XTX",
        *options,
        "--trials",
        5,
        "--export",
        "bundle",
    )
    assert report["tasks"][2]["strategy"] == "winograd"
    manifest = json.loads((gfxtune.folder / "bundle" / "manifest.json").read_text())
    assert max(launch["block"][0] for launch in manifest["launches"]) <= 64
    assert "bfloat16" in {buffer["dtype"] for buffer in manifest["buffers"].values()}
    runs_right(gfxtune, models.small_network(batch=2), 3e-2)


def test_a_users_own_logs_folder_disturbs_nothing(gfxtune):
    (gfxtune.folder / "logs").mkdir()
    (gfxtune.folder / "logs" / "__init__.py").write_text("raise SystemExit('the wrong logs')")
    net = models.Builder()
    x = net.input("a b/\u00fc:0", [3, 5])
    model = net.model(file=net("Relu", x), t0=x)
    gfxtune("tune", models.saved(model, gfxtune.folder), "--target", "gfx803", "--export", "bundle")
    inputs = models.random_inputs(model)
    np.savez(gfxtune.folder / "in.npz", **inputs)
    gfxtune("run", "bundle", "--cpu", "--inputs", "in.npz", "--outputs", "out.npz")
    models.assert_close(
        dict(np.load(gfxtune.folder / "out.npz")), models.onnx_runtime(model, inputs)
    )


def test_the_same_seed_gives_the_same_estimated_run(gfxtune):
    path, runs = models.saved(models.gemm(300, 200, 100), gfxtune.folder), []
    for seed in (1, 1, 2):
        tuner.tune(path, target="mi50", trials=24, seed=seed, log=gfxtune.folder / "gfxtune.db")
        runs.append(rows(gfxtune, "select knobs, latency_us, kept from trials order by id"))
        (gfxtune.folder / "gfxtune.db").unlink()
    assert runs[0] == runs[1] != runs[2]


def test_with_no_budget_a_run_stops_by_itself_and_says_why(tuned):
    assert tuned.json("show")["stopped"] == "no candidate left can beat the best"


def test_a_rebuild_gives_the_files_schedules_though_the_log_has_faster_ones(copied):
    slow = copied.json(*TUNE, "--strategy", "tiled", "--trials", 5, "--export", "slow")
    rebuilt = copied.json("tune", "model.onnx", "--schedules", "slow/schedules.json")
    assert copied.json("resume") == rebuilt
    assert copied.json("resume", "--trials", 6)["latency_us"] < rebuilt["latency_us"]
    copied("tune", "model.onnx", "--schedules", "slow/schedules.json")
    assert [t["knobs"] for t in copied.json("show")["tasks"]] == [t["knobs"] for t in slow["tasks"]]
    other = "--schedules", "slow/schedules.json"
    assert "for gfx90a, not gfx906" in copied.error(
        "tune", "model.onnx", "--target", "mi50", *other
    )
    layer = models.saved(models.gemm(3, 4, 5), copied.folder, "layer.onnx")
    assert "for another model" in copied.error("tune", layer, *other)


def test_a_bundle_of_several_batch_sizes_picks_by_shape(gfxtune):
    models.saved(models.small_network(batch="n"), gfxtune.folder)
    shapes = [x for batch in (1, 3, 1) for x in ("--shape", f"image={batch}x3x16x16")]
    report = gfxtune.json(*TUNE, *shapes, "--trials", 10, "--export", "bundle")
    assert len({task["name"] for task in report["tasks"]}) == 10
    for batch in (3, 1):
        runs_right(gfxtune, models.small_network(batch=batch))
    with pytest.raises(tuner.InputError, match=r"\(1, 3.*\) or \(3, 3.*given \(2, 3, 16, 16\)"):
        runs_right(gfxtune, models.small_network(batch=2))
    assert "bundle/3x3x16x16" in gfxtune.error("bench", "bundle")
    assert tuner.load(gfxtune.folder / "bundle" / "3x3x16x16", cpu=True).manifest.arch == "gfx90a"

    (gfxtune.folder / "bundle" / "3x3x16x16" / "notes.txt").write_text("mine")
    gfxtune(*TUNE, "--trials", 1, "--export", "bundle")
    folders = [path for path in (gfxtune.folder / "bundle").iterdir() if path.is_dir()]
    assert [[file.name for file in folder.iterdir()] for folder in folders] == [["notes.txt"]]
    runs_right(gfxtune)


def test_merged_and_pruned_logs_export_the_same_bundle(tuned, copied):
    before = copied.json("resume", "--trials", 5)  # which lose, and so can be pruned
    curve = copied.json("replay")
    (merged,) = copied.json("log", "merge", "gfxtune.db", "--log", "all.db")
    assert merged == {"runs": 1, "trials": before["trials"], "duplicates": 0}
    assert copied.json("log", "prune", "--log", "all.db")["trials"] > 0
    assert (
        "added 0 runs and 0 trials"
        in copied("log", "merge", "gfxtune.db", "--log", "all.db").stdout
    )
    assert copied.json("export", "bundle", "--log", "all.db")["tasks"] == before["tasks"]
    assert copied.json("replay", "--log", "all.db") == curve
    ours, theirs = ((s.folder / "bundle" / "manifest.json").read_text() for s in (copied, tuned))
    assert json.loads(ours)["launches"] == json.loads(theirs)["launches"]
    assert "there is no log none.db" in copied.error("log", "merge", "none.db", "--log", "new.db")
    assert not (copied.folder / "new.db").exists()


def test_a_model_with_nothing_to_compute_still_makes_a_bundle(gfxtune):
    net = models.Builder()
    start, end = net.constant(np.array([4])), net.constant(np.array([9]))
    models.saved(net.model(y=net("Slice", net.input("x", [4, 3]), start, end)), gfxtune.folder)
    assert gfxtune.json(*TUNE, "--export", "bundle")["tasks"] == []
    result = tuner.load(gfxtune.folder / "bundle", cpu=True)(x=np.ones((4, 3), "f"))
    assert result["y"].shape == (0, 3)


def test_code_that_is_damaged_in_the_log_is_never_exported(copied):
    with closing(sqlite3.connect(copied.folder / "gfxtune.db")) as log, log:
        log.execute("update binaries set data = substr(data, 1, 500)")
    assert "the log is damaged" in copied.error("export", "bundle")
    assert not (copied.folder / "bundle").exists()


@pytest.mark.parametrize(("share_of_memory", "openings"), [(1, 1), (0, 2)])
def test_tune_exports_the_model_in_hand_unless_it_is_too_large_to_hold(
    gfxtune, monkeypatch, share_of_memory, openings
):
    opened = Mock(wraps=onnx_front_end.open_model)
    monkeypatch.setattr(onnx_front_end, "open_model", opened)
    monkeypatch.setattr(workload, "HELD_SHARE_OF_MEMORY", share_of_memory)
    model = models.gemm(8, 16, 8)
    places = {"log": gfxtune.folder / "gfxtune.db", "export": gfxtune.folder / "bundle"}
    tuner.tune(models.saved(model, gfxtune.folder), target="mi50", trials=1, **places)
    assert opened.call_count == openings
    runs_right(gfxtune, model)

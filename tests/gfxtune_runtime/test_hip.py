"""The unchanged HIP adapter, against a double of the library and against the real one."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from tests import fake_hip, models
from tests.conftest import ROOT

LAYER = models.gemm(40, 64, 48)


def trials(shell):
    with closing(sqlite3.connect(shell.folder / "gfxtune.db")) as log:
        return log.execute(
            "select cause, message, latency_us, kept from trials order by id"
        ).fetchall()


@pytest.mark.parametrize(
    ("major", "device", "graphs"),
    [(5, fake_hip.MI210, False), (6, fake_hip.RX7900, True), (7, fake_hip.MI210, True)],
)
def test_tune_run_and_bench(gfxtune, rocm, major, device, graphs):
    gfxtune.with_gpu(rocm[major], devices=[fake_hip.IGPU, device], graphs=graphs)
    model = models.small_network()
    inputs = models.random_inputs(model)
    np.savez(gfxtune.folder / "in.npz", **inputs)
    report = gfxtune.json(
        "tune", models.saved(model, gfxtune.folder), "--trials", 10, "--export", "bundle"
    )
    assert (report["measured"], report["gpu"], report["trials"], report["failed"]) == (
        True,
        device["name"],
        10,
        {},
    )
    gfxtune("run", "bundle", "--inputs", "in.npz", "--outputs", "out.npz")
    models.assert_close(
        dict(np.load(gfxtune.folder / "out.npz")), models.onnx_runtime(model, inputs)
    )
    bench = gfxtune.json("bench", "bundle")
    assert bench["latency_us"] == pytest.approx(report["latency_us"], rel=1e-3)
    assert graphs or not bench["graph"]


def test_replay_measures_the_model_as_it_stood_at_points_of_the_curve(gfxtune, rocm):
    gfxtune.with_gpu(rocm[6])
    gfxtune("tune", models.saved(models.gemm(200, 64, 96), gfxtune.folder), "--trials", 12)
    # The double looks for the kernels' IR in this folder.
    (gfxtune.folder / "bundle").mkdir()
    gfxtune.environment["TMPDIR"] = str(gfxtune.folder / "bundle")
    points = gfxtune.json("replay", "--measure", "--plot", "curve.png", "--tsv", "curve.tsv")
    measured = [point for point in points if point["whole_model_us"]]
    assert (measured[0], measured[-1]) == (points[0], points[-1])
    assert points[0]["latency_us"] > points[-1]["latency_us"]
    # The double's clock has no noise, so the sum over tasks is exact.
    for point in measured:
        assert point["whole_model_us"] == pytest.approx(point["latency_us"], rel=1e-3)


def test_a_trace_has_each_kernel_with_its_own_time(gfxtune, rocm, tuned):
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    gfxtune.with_gpu(rocm[6])("bench", "bundle", "--trace", "trace.json")
    launches = json.loads((gfxtune.folder / "bundle/manifest.json").read_text())["launches"]
    _, *events = json.loads((gfxtune.folder / "trace.json").read_text())["traceEvents"]
    times = [2 + launch["grid"][0] * launch["block"][0] / 1000 for launch in launches]
    assert [event["name"] for event in events] == [launch["task"] for launch in launches]
    np.testing.assert_allclose([event["dur"] for event in events], times, atol=2e-3)
    np.testing.assert_allclose(
        [event["ts"] for event in events], np.cumsum(times) - times, atol=2e-3
    )


@pytest.mark.parametrize("major", [5, 6, 7])
def test_devices_and_where_their_values_came_from(gfxtune, rocm, major):
    igpu, card = gfxtune.with_gpu(rocm[major], devices=[fake_hip.IGPU, fake_hip.RX7900]).json(
        "devices"
    )
    assert (igpu["default"], card["default"]) == (False, True)
    figures = [
        card[key]
        for key in ("arch", "name", "compute_units", "wave_size", "lds_bytes", "max_threads")
    ]
    assert figures == ["gfx1100", "Radeon RX 7900 XTX", 96, 32, 65536, 1024]
    assert card["registers_per_block"] == 65536
    assert card["sources"]["registers_per_block"] == ("table (hip says 0)" if major == 5 else "hip")


def test_each_fault_is_logged_with_its_cause_and_the_next_candidate_runs(gfxtune, rocm):
    gfxtune.with_gpu(rocm[6])
    for fault in ("abort", "hang", "sticky", "wrong", "nan", "fast"):
        (gfxtune.folder / "faults" / fault).touch()
    models.saved(LAYER, gfxtune.folder)
    script = "import tuner.cli, tuner.job.judges as j; j.MEASURE_DEADLINE_S = 6; tuner.cli.main()"
    gfxtune("-c", script, "tune", "model.onnx", "--trials", 8, python=True)
    rows = trials(gfxtune)
    assert sorted(str(row[0]) for row in rows) == ["None"] * 4 + [
        "crash",
        "device-error",
        "hang",
        "wrong-result",
    ]
    assert any("SIGABRT" in row[1] and "Memory access fault" in row[1] for row in rows if row[1])
    assert all(not kept for cause, _, _, kept in rows if cause)
    # The double's clock gives no launch under 2 µs, but for the one false sample.
    assert min(latency for _, _, latency, _ in rows if latency) >= 2


def test_after_a_reset_the_run_waits_for_the_gpu(gfxtune, rocm):
    gfxtune.with_gpu(rocm[7], resets=2)
    (gfxtune.folder / "faults" / "abort").touch()
    report = gfxtune.json("tune", models.saved(LAYER, gfxtune.folder), "--trials", 4)
    assert (report["trials"], report["failed"]) == (4, {"crash": 1})
    assert not list((gfxtune.folder / "faults").iterdir())


def test_a_gpu_that_stays_away_stops_the_run_with_the_log_intact(gfxtune, rocm):
    gfxtune.with_gpu(rocm[7], resets=1000)
    (gfxtune.folder / "faults" / "abort").touch()
    models.saved(LAYER, gfxtune.folder)
    script = "import tuner.cli, tuner.measure.station as s; s.RECOVERY_S = 10; tuner.cli.main()"
    assert (
        "does not answer"
        in gfxtune("-c", script, "tune", "model.onnx", "--trials", 4, python=True, status=1).stderr
    )
    assert gfxtune.json("show")["failed"] == {"crash": 1}
    shutil.rmtree(gfxtune.folder / "faults")
    assert gfxtune.json("resume")["trials"] == 4


def test_when_every_candidate_fails_the_run_stops_early(gfxtune, rocm):
    gfxtune.with_gpu(rocm[6], always="nan")
    error = gfxtune.error("tune", models.saved(LAYER, gfxtune.folder), "--trials", 500, status=1)
    assert "every candidate for matmul" in error and "wrong-result (2" in error
    assert len(trials(gfxtune)) < 40


@pytest.mark.parametrize("change", [{"processors": 52}, {}])
def test_records_of_another_set_up_only_warm_start(gfxtune, rocm, change):
    path = models.saved(LAYER, gfxtune.folder)
    (first,) = gfxtune.with_gpu(rocm[6]).json("tune", path, "--trials", 6)["tasks"]
    gfxtune.with_gpu(rocm[6], devices=[fake_hip.MI210 | change])
    gfxtune.environment |= {} if change else {"HSA_OVERRIDE_GFX_VERSION": "9.0.10"}
    (second,) = gfxtune.json("tune", path, "--trials", 1)["tasks"]
    assert (second["trials"], second["knobs"]) == (1, first["knobs"])


def test_an_attached_gpu_that_is_not_in_the_tables_is_tuned_cautiously(gfxtune, rocm):
    gfxtune.with_gpu(
        rocm[6], devices=[{"name": "AMD BC-250", "arch": "gfx1013:xnack-", "processors": 12}]
    )
    done = gfxtune("tune", models.saved(LAYER, gfxtune.folder), "--trials", 2)
    assert "gfx1013 is not in the tables" in done.stderr
    assert "measured in total" in done.stdout


def test_an_attached_gpu_that_we_cannot_compile_for_is_refused_and_keeps_its_number(gfxtune, rocm):
    unknown = {"name": "AMD Instinct", "arch": "gfx1250", "processors": 128}
    gfxtune.with_gpu(rocm[7], devices=[unknown, fake_hip.IGPU])
    assert "'gfx1250' is not supported" in gfxtune.error("tune", "resnet50")
    gfxtune.with_gpu(rocm[7], devices=[unknown, fake_hip.MI210])
    assert "'gfx1250' is not supported" in gfxtune.error("tune", "resnet50", "--device", 0)
    assert gfxtune("devices").stdout.startswith("1: AMD Instinct MI210 (default)")


ROCM_SDK = """
from pathlib import Path

def find_libraries(*shortnames):
    assert shortnames == ("amdhip64",)
    return [Path(__file__).parent / "elsewhere/libamdhip64.so.7"]
"""


@pytest.mark.parametrize(
    ("package", "source", "library"),
    [
        ("rocm_sdk", ROCM_SDK, "elsewhere/libamdhip64.so.7"),
        ("_rocm_sdk_core", "", "lib/libamdhip64.so.7"),
        ("torch", "raise SystemExit('too slow to import')", "lib/libamdhip64.so"),
    ],
    ids=["rocm", "rocm-sdk-core", "torch"],
)
def test_hip_is_found_where_pip_puts_it(gfxtune, rocm, package, source, library):
    folder = gfxtune.folder / "site" / package
    (folder / library).parent.mkdir(parents=True)
    (folder / "__init__.py").write_text(source)
    shutil.copy(rocm[7] / "lib/libamdhip64.so.7", folder / library)
    gfxtune.environment["PYTHONPATH"] = f"{folder.parent}:{ROOT}"
    assert [gpu["name"] for gpu in gfxtune.json("devices")] == [fake_hip.MI210["name"]]


@pytest.mark.parametrize(("major", "graphs"), [(5, False), (6, True)])
def test_short_kernels_are_not_timed_at_the_pace_of_a_slow_host(gfxtune, rocm, major, graphs):
    small_memory = {"free_bytes": 4 << 20, "bytes_per_us": 16_000}  # which the double fills quickly
    gfxtune.with_gpu(rocm[major], dispatch_us=20, graphs=graphs, **small_memory)
    path = models.saved(models.gemm(8, 16, 8), gfxtune.folder)
    report = gfxtune.json("tune", path, "--trials", 1, "--export", "bundle")
    launches = json.loads((gfxtune.folder / "bundle/manifest.json").read_text())["launches"]
    true_us = sum(2 + launch["grid"][0] * launch["block"][0] / 1000 for launch in launches)
    assert report["latency_us"] == pytest.approx(true_us, rel=1e-3)
    assert gfxtune.json("bench", "bundle")["p90_us"] == pytest.approx(true_us, rel=1e-3)


def test_a_gpu_that_never_finishes_is_an_error_and_is_not_waited_for_again(gfxtune, rocm, tuned):
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    script = "import tuner.cli, gfxtune_runtime.memory as m; m.DEADLINE_S = 0.1; tuner.cli.main()"
    gfxtune.with_gpu(rocm[6], stuck=True)
    done = gfxtune("-c", script, "bench", "bundle", python=True, status=1)
    assert "has not finished after 0.1 s" in done.stderr


def test_a_bundle_checks_itself_and_its_gpu(gfxtune, rocm, tuned):
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    error = gfxtune.with_gpu(rocm[6], devices=[fake_hip.RX7900]).error("bench", "bundle")
    assert "gfx90a" in error and "gfx1100" in error
    assert "fails its self-check" in gfxtune.with_gpu(rocm[6], always="wrong").error(
        "bench", "bundle", status=1
    )
    assert "illegal address" in gfxtune.with_gpu(rocm[6], always="sticky").error(
        "bench", "bundle", status=1
    )


def test_loading_a_bundle_imports_neither_tvm_nor_xgboost(gfxtune, rocm, tuned):
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    script = """
import sys, numpy, tuner
for cpu in (False, True):
    print(tuner.load("bundle", cpu=cpu)(image=numpy.ones((1, 3, 16, 16), "f"))["logits"].tobytes())
print([name for name in ("tvm", "xgboost") if name in sys.modules])"""
    on_gpu, on_cpu, imported = gfxtune.with_gpu(rocm[6])(
        "-c", script, python=True
    ).stdout.splitlines()
    assert (on_gpu, imported) == (on_cpu, "[]")


def test_tuning_imports_nothing_that_only_the_daemon_needs(gfxtune):
    models.saved(models.gemm(4, 8, 8), gfxtune.folder)
    script = """
import sys, tuner
tuner.tune("model.onnx", target="mi210", trials=1), tuner.resume(), tuner.export("bundle")
print([name for name in ("fastapi", "httpx", "pydantic", "uvicorn") if name in sys.modules])"""
    assert gfxtune("-c", script, python=True).stdout == "[]\n"


def test_the_self_test_for_real_cards_passes_on_the_double(gfxtune, rocm):
    environment = gfxtune.with_gpu(rocm[6], bundle=str(gfxtune.folder / "self-test")).environment
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-m",
        "amdgpu",
        "-k",
        "whole_model or describe",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run(
        [*command, f"--basetemp={gfxtune.folder / 'self-test'}"],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout


def test_the_real_library_has_every_symbol_and_reports_no_device(gfxtune, real_hip):
    gfxtune.environment |= {
        "ROCM_PATH": real_hip,
        "LD_LIBRARY_PATH": f"{real_hip}/lib",
        "ROCR_VISIBLE_DEVICES": "",
    }
    assert "hipInit failed: no device (100)" in gfxtune.error("tune", "resnet50")
    checks = {finding["check"] for finding in gfxtune.json("doctor", status=1)}
    assert "device" in checks and "hip-library" not in checks

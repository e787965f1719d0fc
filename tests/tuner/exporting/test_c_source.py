"""model.c and model.h: against the HIP double under the sanitisers, and with the real library."""

import shutil
import subprocess

import numpy as np
import pytest

import tuner
from tests import models
from tests.conftest import ROOT, Shell, skip_without
from tests.disks import contents
from tests.tuner.exporting.c_networks import IDS, LENGTHS, awkward
from tuner.errors import InputError
from tuner.exporting.folder import replacing

HERE = ROOT / "tests" / "tuner" / "exporting"
EXAMPLE = ROOT / "examples" / "run_bundle.c"
WARNINGS = "-Wall", "-Wextra", "-pedantic", "-Werror"
C99 = "gcc", "-std=c99", *WARNINGS
TWO_MODELS_IN_CPP = """
#include <cstdio>
#define GFXTUNE_PREFIX first
#include "small/model.h"
#define GFXTUNE_PREFIX second
#include "awkward/model.h"
#include "awkward/model.h"

int main() {
    first_instance *instance;
    gfxtune_error error;
    int status = first_create("small", 9999, &instance, &error);
    std::printf("%d %s\\n%s", status, error.message, second_signature(0)->inputs[0].name);
}
"""


def run(folder, *command):
    if not shutil.which(command[0]):
        skip_without(command[0])
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def linked_with(root, name="libamdhip64.so"):
    return f"{root}/lib/{name}", f"-Wl,-rpath,{root}/lib"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, tuned):
    folder = tmp_path_factory.mktemp("c")
    shapes = {IDS: [(length,) for length in LENGTHS]}
    path, log = models.saved(awkward("n"), folder), folder / "log.db"
    tuner.tune(path, target="mi210", trials=1, shapes=shapes, log=log)
    tuner.export(folder / "awkward", log=log)
    shutil.copytree(tuned.folder / "bundle", folder / "small")
    return folder


def test_the_scenarios_under_the_sanitisers(bundles, rocm):
    flags = *C99, "-fPIC", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    run(bundles, *flags, "-c", "-DGFXTUNE_PREFIX=small", "small/model.c", "-o", "small.o")
    harness = "-DGFXTUNE_PREFIX=awkward", "-Iawkward", HERE / "c_harness.c"
    hip = linked_with(rocm[6], "libamdhip64.so.6")
    run(bundles, *flags, "-shared", *harness, "small.o", *hip, "-o", "models.so")

    shell = Shell(bundles).with_gpu(rocm[6], bundle=str(bundles))
    # The sanitiser must be loaded first, and must find C++'s exceptions then, which LLVM uses.
    preloaded = [run(bundles, "gcc", f"-print-file-name=lib{x}.so") for x in ("asan", "stdc++")]
    shell.environment["LD_PRELOAD"] = " ".join(map(str.strip, preloaded))
    # Python leaks at its exit. The scenarios count what the C code holds.
    shell.environment["ASAN_OPTIONS"] = "detect_leaks=0"
    options = "-q", "--capture=sys", "-p", "no:cacheprovider", f"--basetemp={bundles / 'temp'}"
    shell("-m", "pytest", *options, "--noconftest", HERE / "c_scenarios.py", python=True)


def test_the_example_with_the_oldest_rocm(gfxtune, rocm, tuned):
    folder, network = gfxtune.folder, models.small_network()
    shutil.copytree(tuned.folder / "bundle", folder / "bundle")
    sources = "-Ibundle", EXAMPLE, "bundle/model.c", *linked_with(rocm[5], "libamdhip64.so.5")
    run(folder, *C99, "-O2", "-fPIC", "-shared", *sources, "-o", "example.so")
    inputs = models.random_inputs(network)
    inputs["image"].tofile(folder / "image.bin")
    # The double is written in Python, so the example's main is called from there.
    script = """
import ctypes, sys
argv = (ctypes.c_char_p * 4)(b"run_bundle", b"bundle", b"image.bin", b"logits.bin")
sys.exit(ctypes.CDLL("./example.so").main(4, argv))"""
    gfxtune.with_gpu(rocm[5])("-c", script, python=True)
    logits = np.fromfile(folder / "logits.bin", np.float32).reshape(1, 10)
    models.assert_close({"logits": logits}, models.onnx_runtime(network, inputs))


def test_two_models_link_into_a_cpp_program_with_the_real_library_alone(bundles, real_hip):
    (bundles / "main.cpp").write_text(TWO_MODELS_IN_CPP)
    run(bundles, *C99, "-c", "-DGFXTUNE_PREFIX=first", "small/model.c", "-o", "first.o")
    as_cpp = "g++", "-std=c++17", *WARNINGS, "-c"
    run(bundles, *as_cpp, "-DGFXTUNE_PREFIX=second", "awkward/model.c", "-o", "second.o")
    run(bundles, *as_cpp, "main.cpp")
    run(bundles, "gcc", "main.o", "first.o", "second.o", *linked_with(real_hip), "-o", "program")
    verdict, name = run(bundles, bundles / "program").split("\n", 1)
    assert verdict.startswith(("3 no usable AMD GPU", "3 there is no device 9999"))
    assert name == IDS


def test_fast_math_is_refused(bundles):
    with pytest.raises(AssertionError, match="without -ffast-math"):
        run(bundles, *C99, "-ffast-math", "-fsyntax-only", "small/model.c")


def put(bundle, folder):
    with replacing(folder) as staged:
        shutil.copytree(bundle, staged, dirs_exist_ok=True)


@pytest.mark.parametrize(("old", "new"), [("small", "awkward"), ("awkward", "small")])
def test_an_export_replaces_the_c_files_but_keeps_an_edited_one(bundles, tmp_path, old, new):
    folder = shutil.copytree(bundles / old, tmp_path / "bundle")
    (folder / "model.c").write_text("edited")
    put(bundles / new, folder)
    assert contents(folder) == contents(bundles / new) | {"model.c.changed-1": b"edited"}


def test_a_stray_manifest_cannot_claim_the_c_files(bundles, tmp_path):
    for name in ("manifest.json", "model.c", "model.h"):
        shutil.copy(bundles / "awkward" / name, tmp_path)
    with pytest.raises(InputError, match="is not a bundle"):
        put(bundles / "small", tmp_path)


def test_a_users_own_model_c_in_a_released_bundle_is_left_alone(bundles, tmp_path):
    archive = ROOT / "tests" / "data" / "released" / "log2-bundle2.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    (mine := tmp_path / "bundle" / "model.c").write_text("mine")
    with pytest.raises(InputError, match=r"model\.c is not part of the bundle there"):
        put(bundles / "small", tmp_path / "bundle")
    assert mine.read_text() == "mine"

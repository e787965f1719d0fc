"""Installs the project as a stranger would, with no lock file, and uses it from another folder."""

import itertools
import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from functools import partial

import numpy as np
import pytest

from tests import models
from tests.conftest import ROOT, skip_without

OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
WAYS = [
    pytest.param(*way, marks=[] if way == ("wheel", "uv", OWN_VERSION) else pytest.mark.slow)
    for way in itertools.product(
        ["wheel", "git", "clone"], ["uv", "pip"], sorted({"3.11", "3.13", OWN_VERSION})
    )
]
SERVE_THE_PAGE = """
import importlib.resources, tuner.daemon.app, sys
assert (importlib.resources.files("tuner.daemon") / "static" / "index.html").is_file()
assert tuner.__file__.startswith(sys.prefix)"""
LIST_WHAT_IS_INSTALLED = """
import importlib.metadata as metadata, json
packages = [each for each in metadata.distributions() if each.name not in ("pip", "setuptools")]
print(json.dumps({
    "names": sorted(each.name.replace("_", "-") for each in packages),
    "bytes": sum(file.locate().stat().st_size for each in packages for file in each.files),
    "ours": sorted({file.parts[0] for file in metadata.files("gfxtune-runtime")}),
}))"""
# The double needs the tuner's emulator, so the development environment comes last on the path.
CALL_A_BUNDLE = """
import sys, gfxtune_runtime, ml_dtypes, numpy
assert gfxtune_runtime.__file__.startswith(sys.prefix)
sys.path += sys.argv[1:]
numpy.savez("out.npz", **gfxtune_runtime.load("bundle")(**numpy.load("in.npz")))"""


def run_in(folder, environment, *command):
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(shell, source, installer, version, subdirectory=""):
    """Into a new environment. Returns the folder of its programs."""
    if not shutil.which("uv"):
        skip_without("uv")
    python = sys.executable if version == OWN_VERSION else shutil.which(f"python{version}")
    if not python:
        pytest.skip(f"needs python{version}")
    # With the user's own cache of downloads.
    dropped = "PYTHONPATH", "VIRTUAL_ENV", "XDG_CACHE_HOME"
    environment = {k: v for k, v in shell.environment.items() if k not in dropped}
    run = partial(run_in, shell.folder, environment)
    programs = shell.folder / "venv" / "bin"
    package = ROOT / subdirectory
    if source == "git":
        package = f"git+{ROOT.as_uri()}" + (f"#subdirectory={subdirectory}" if subdirectory else "")
    if source == "wheel":
        run("uv", "build", "--wheel", "--out-dir", shell.folder, package)
        (package,) = shell.folder.glob("*.whl")
    if installer == "uv":
        run("uv", "venv", "--python", python, programs.parent)
        run("uv", "pip", "install", "--python", programs / "python", package)
    else:
        run(python, "-m", "venv", programs.parent)
        run(programs / "pip", "install", package)
    return programs


@pytest.mark.parametrize(("source", "installer", "version"), WAYS)
def test_the_run_only_install(gfxtune, rocm, tuned, source, installer, version):
    programs = install(gfxtune, source, installer, version, "gfxtune_runtime")
    environment = gfxtune.with_gpu(rocm[6]).environment | {"PYTHONPATH": ""}
    python = partial(run_in, gfxtune.folder, environment, programs / "python", "-c")
    installed = json.loads(python(LIST_WHAT_IS_INSTALLED))
    assert installed["names"] == ["gfxtune-runtime", "ml-dtypes", "numpy"]
    assert installed["bytes"] <= 100e6
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert installed["ours"] == ["gfxtune_runtime", f"gfxtune_runtime-{release}.dist-info"]

    if version == OWN_VERSION:
        model = models.small_network()
        shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
        np.savez(gfxtune.folder / "in.npz", **(inputs := models.random_inputs(model)))
        python(CALL_A_BUNDLE, ROOT, sysconfig.get_path("purelib"))
        results = dict(np.load(gfxtune.folder / "out.npz"))
        models.assert_close(results, models.onnx_runtime(model, inputs))
    shutil.rmtree(programs.parent)


@pytest.mark.parametrize(("source", "installer", "version"), WAYS)
def test_install_tune_export_and_run(gfxtune, source, installer, version):
    programs = install(gfxtune, source, installer, version)
    (work := gfxtune.folder / "work").mkdir()
    run = partial(run_in, work, gfxtune.environment | {"PYTHONPATH": ""})
    model = models.small_network()
    np.savez(work / "in.npz", **(inputs := models.random_inputs(model)))
    options = "--target", "mi300x", "--trials", "5", "--export", "bundle"
    run(programs / "gfxtune", "tune", models.saved(model, work), *options)
    run(
        programs / "gfxtune", "run", "bundle", "--cpu", "--inputs", "in.npz", "--outputs", "out.npz"
    )
    models.assert_close(dict(np.load(work / "out.npz")), models.onnx_runtime(model, inputs))
    assert (work / "bundle" / "model.c").is_file()
    run(programs / "python", "-c", SERVE_THE_PAGE)
    shutil.rmtree(programs.parent)

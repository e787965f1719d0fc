"""Installs the project as a stranger would, with no lock file, and uses it from another folder."""

import itertools
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests import models
from tests.conftest import ROOT, skip_without

OWN_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
WAYS = [
    pytest.param(*way, marks=[] if way == ("wheel", "uv", OWN_VERSION) else pytest.mark.slow)
    for way in itertools.product(
        ["wheel", "git"], ["uv", "pip"], sorted({"3.11", "3.13", OWN_VERSION})
    )
]
SERVE_THE_PAGE = """
import importlib.resources, tuner.daemon.app, sys
assert (importlib.resources.files("tuner.daemon") / "static" / "index.html").is_file()
assert tuner.__file__.startswith(sys.prefix)"""


@pytest.mark.parametrize(("source", "installer", "version"), WAYS)
def test_install_tune_export_and_run(gfxtune, source, installer, version):
    def run(*command):
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    if not shutil.which("uv"):
        skip_without("uv")
    python = sys.executable if version == OWN_VERSION else shutil.which(f"python{version}")
    if not python:
        pytest.skip(f"needs python{version}")
    (work := gfxtune.folder / "work").mkdir()
    # With the user's own cache of downloads.
    dropped = "PYTHONPATH", "VIRTUAL_ENV", "XDG_CACHE_HOME"
    environment = {k: v for k, v in gfxtune.environment.items() if k not in dropped}
    programs, package = gfxtune.folder / "venv" / "bin", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--wheel", "--out-dir", gfxtune.folder, ROOT)
        (package,) = gfxtune.folder.glob("*.whl")
    if installer == "uv":
        run("uv", "venv", "--python", python, programs.parent)
        run("uv", "pip", "install", "--python", programs / "python", package)
    else:
        run(python, "-m", "venv", programs.parent)
        run(programs / "pip", "install", package)

    environment = gfxtune.environment | {"PYTHONPATH": ""}
    model = models.small_network()
    np.savez(work / "in.npz", **(inputs := models.random_inputs(model)))
    options = "--target", "mi300x", "--trials", "5", "--export", "bundle"
    run(programs / "gfxtune", "tune", models.saved(model, work), *options)
    run(
        programs / "gfxtune", "run", "bundle", "--cpu", "--inputs", "in.npz", "--outputs", "out.npz"
    )
    models.assert_close(dict(np.load(work / "out.npz")), models.onnx_runtime(model, inputs))
    run(programs / "python", "-c", SERVE_THE_PAGE)
    shutil.rmtree(programs.parent)

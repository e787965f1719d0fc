"""The README's and the tutorial's commands, as they are written."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests import models
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The tests are running already, in the environment that `uv run` would give.
PRELUDE = 'set -e; uv() { shift; "$@"; }; pytest() { true; }; '


def follow(page, shell):
    with socket.create_server(("127.0.0.1", 0)) as free:
        text = page.read_text().replace("8765", str(free.getsockname()[1]))
    own = {"XDG_CONFIG_HOME": str(shell.folder), "GFXTUNE_TOKEN": ""}
    path = {"PATH": f"{Path(sys.executable).parent}:{shell.environment['PATH']}"}
    place = {"cwd": shell.folder, "env": shell.environment | own | path, "text": True}
    with ExitStack() as stack:
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S):
            if code.startswith("gfxtune serve"):
                daemon = subprocess.Popen(code.split(), stderr=subprocess.PIPE, **place)
                stack.enter_context(daemon)
                stack.callback(daemon.terminate)
                assert any(line.startswith("serving") for line in daemon.stderr)
                continue
            command = ["bash", "-c", PRELUDE + code] if language == "sh" else ["python", "-c", code]
            done = subprocess.run(command, capture_output=True, **place)
            assert done.returncode == 0, code + done.stderr


def test_the_readme(gfxtune, rocm):
    model = models.gemm(1, 8, 4)
    inputs = models.random_inputs(model)
    models.saved(model, gfxtune.folder)
    np.savez(gfxtune.folder / "in.npz", **inputs)
    follow(ROOT / "README.md", gfxtune.with_gpu(rocm[6]))
    assert [gfxtune.json("show", "--run", run)["measured"] for run in (1, 2)] == [False, True]
    results = dict(np.load(gfxtune.folder / "out.npz"))
    models.assert_close(results, models.onnx_runtime(model, inputs))


def test_the_tutorial(gfxtune):
    follow(ROOT / "docs" / "tutorial.md", gfxtune)

    def code_in(name):
        folder = gfxtune.folder / name
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.hsaco")}

    assert code_in("bundle") == code_in("rebuilt") != code_in("radeon") != {}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / (file or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link

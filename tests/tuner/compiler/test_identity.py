from pathlib import Path

import grimp

from tests.conftest import ROOT
from tuner.compiler.identity import compiler_identity

# They build, check, estimate or time a candidate.
ENTRIES = ("tuner.job.judges", "tuner.job.worker_side", "tuner.measure.timing")
PLUMBING = {
    "gfxtune_runtime.errors",
    "logs.records",
    "tuner.errors",
    "tuner.garbage",
    "tuner.locking",
    "tuner.workers",
}


def files_on_a_candidates_way():
    packages = "gfxtune_runtime", "hwparams", "logs", "strategies", "tuner"
    graph = grimp.build_graph(*packages, cache_dir=None)
    used = {*ENTRIES, *graph.find_descendants("strategies")}  # which the registry finds
    used |= {module for entry in used for module in graph.find_upstream_modules(entry)}
    paths = [ROOT.joinpath(*module.split(".")) for module in used - PLUMBING]
    sources = [path / "__init__.py" if path.is_dir() else path.with_suffix(".py") for path in paths]
    folders = {source.parent for source in sources}
    data = [
        file
        for folder in folders
        for file in folder.glob("*.*")
        if file.suffix not in (".py", ".toml")
    ]
    return {*sources, *data}


def test_a_change_of_any_file_that_shapes_a_kernel_its_check_or_its_time_changes_it(monkeypatch):
    files, read_bytes = files_on_a_candidates_way(), Path.read_bytes
    assert {"estimate.py", "stream.py", "occupancy.py", "runtime.ll"} <= {f.name for f in files}

    def identity_after_editing(file):
        monkeypatch.setattr(
            Path, "read_bytes", lambda path: read_bytes(path) + (b"#" if path == file else b"")
        )
        return compiler_identity.__wrapped__()

    unedited = identity_after_editing(None)
    assert [file for file in files if identity_after_editing(file) == unedited] == []
    assert identity_after_editing(ROOT / "tuner/cli/views.py") == unedited

"""What import-linter cannot see: cycles through an __init__.py, and what start-up imports."""

import shutil
from graphlib import CycleError, TopologicalSorter

import grimp
import pytest

PACKAGES = "gfxtune_runtime", "hwparams", "logs", "strategies", "tuner"
SLOW_TO_IMPORT = {"llvmlite", "numpy", "onnx", "sqlalchemy", "tvm", "xgboost"}
COMMAND = """
import sys, tuner.cli
try:
    tuner.cli.main()
finally:
    print(*sys.modules)"""


def test_no_file_imports_itself_by_any_detour():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


@pytest.mark.parametrize(("command", "needed"), [("--help", set()), ("show", {"sqlalchemy"})])
def test_a_quick_command_imports_only_what_it_needs(gfxtune, tuned, command, needed):
    shutil.copy(tuned.folder / "gfxtune.db", gfxtune.folder)
    modules = gfxtune("-c", COMMAND, command, python=True).stdout.splitlines()[-1].split()
    assert SLOW_TO_IMPORT.intersection(modules) == needed

"""An index out of range is an error that names the input, wherever the bundle runs."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest

import tuner
from tests import models
from tests.conftest import ROOT, Shell

TOKENS, POSITIONS = 300, 20


def network(length):
    """One table is read by an input, and one by an index computed from an input."""
    net = models.Builder()
    ids, start = net.input("ids", [length], "int64"), net.input("start", [1], "int64")
    words = net("Gather", net.weight([TOKENS, 8]), ids, name="words")
    positions = net("Add", start, net.constant(np.array([2])))
    places = net("Gather", net.weight([POSITIONS, 8]), positions, name="places")
    return net.model(y=net("MatMul", net("Add", words, places), net.weight([8, 4])))


def given(ids=(-TOKENS, 0, TOKENS - 1), start=POSITIONS - 3):
    return {"ids": np.array(ids), "start": np.array([start])}


MISTAKES = [
    (given(ids=(1, 40_000, 2)), r"input 'ids' holds the index 40000 at \[1\].* -300\.\.299.*words"),
    (given(ids=(1, 2, TOKENS)), r"input 'ids' holds the index 300 at \[2\]"),
    (given(ids=(-TOKENS - 1, 2)), r"input 'ids' holds the index -301 at \[0\]"),
    (given(ids=(2**32, 2)), r"input 'ids' holds the index 4294967296"),
    (given(start=POSITIONS - 2), r"computes from input 'start' is out of range.* 20 .*places"),
]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("indices"))
    shapes = "--shape", "ids=3", "--shape", "ids=2"
    path = models.saved(network("n"), shell.folder)
    shell("tune", path, "--target", "mi210", "--trials", 1, *shapes, "--export", "bundle")
    return shell.folder / "bundle"


def assert_right(results):
    models.assert_close(results, models.onnx_runtime(network(3), given()))


def test_on_the_cpu(bundle):
    model = tuner.load(bundle, cpu=True)
    for inputs, message in MISTAKES:
        with pytest.raises(Exception, match="out of data bounds"):
            models.onnx_runtime(network("n"), inputs)
        with pytest.raises(tuner.InputError, match=message):
            model(**inputs)
        assert_right(model(**given()))


SCRIPT = """
import pickle, sys, tuner, tests.fake_hip as hip, tests.fake_torch as torch
sys.modules["torch"] = torch
model, seen = tuner.load("bundle"), []
for inputs, on_gpu in pickle.load(open("calls", "rb")):
    launches, error, results = hip.runtime.launches, None, None
    try:
        if inputs is None:
            model.close()
        else:
            results = model(**{n: torch.on_gpu(a) if on_gpu else a for n, a in inputs.items()})
    except tuner.InputError as raised:
        error = str(raised)
    launched = hip.runtime.launches - launches
    hip.runtime.drain()
    results = results and {n: a.values.copy() if on_gpu else a for n, a in results.items()}
    seen.append({"error": error, "launched": launched, "results": results})
kinds = {kind for _, kind in hip.runtime.memory.values()}
pickle.dump((seen, kinds), open("seen", "wb"))
"""


@pytest.fixture
def machine(gfxtune, rocm, bundle):
    shutil.copytree(bundle, gfxtune.folder / "bundle")
    return gfxtune.with_gpu(rocm[6], blocking_calls=True)


def outcomes(machine, calls):
    """A call is its inputs and whether they are on the GPU; no inputs stand for `close`."""
    (machine.folder / "calls").write_bytes(pickle.dumps(calls))
    machine("-c", SCRIPT, python=True)
    return pickle.loads((machine.folder / "seen").read_bytes())


def test_arrays_on_the_gpu(machine):
    calls = [(inputs, False) for wrong, _ in MISTAKES for inputs in (wrong, given())]
    seen, _ = outcomes(machine, calls)
    for (_, message), wrong, right in zip(MISTAKES, seen[::2], seen[1::2], strict=True):
        assert re.search(message, wrong["error"])
        assert (wrong["launched"] > 0) == ("start" in message)
        assert_right(right["results"])


def test_tensors_are_reported_by_the_next_call_of_any_shape_or_kind_or_by_close(machine):
    calls = [
        call
        for number, (wrong, _) in enumerate(MISTAKES)
        for call in ((wrong, True), (given(), number % 2 == 0), (given(), True))
    ]
    seen, kinds_of_memory = outcomes(machine, [*calls, (MISTAKES[0][0], True), (None, None)])
    for number, (_, message) in enumerate(MISTAKES):
        wrong, following, later = seen[3 * number :][:3]
        assert (wrong["error"], wrong["launched"]) == (None, 0), "the call must not wait"
        assert re.search(f"previous call.*{message}", following["error"])
        assert_right(later["results"])
    assert re.search(f"previous call.*{MISTAKES[0][1]}", seen[-1]["error"])
    assert "pinned" not in kinds_of_memory, "every variant must be closed all the same"


def test_a_program_that_ignores_the_checks_still_runs_the_bundle(machine):
    manifest = json.loads(next(machine.folder.glob("bundle/3*/manifest.json")).read_text())
    roles = [manifest["buffers"][check["buffer"]]["role"] for check in manifest["index_checks"]]
    assert (sorted(roles), manifest["outputs"]) == (["input", "intermediate"], ["y"])
    np.savez(machine.folder / "in.npz", **given())
    machine(ROOT / "tests" / "manifest_program.py", "bundle", "in.npz", "out.npz", python=True)
    assert_right(dict(np.load(machine.folder / "out.npz")))

"""Equal weights are held once, across tied layers and across a bundle's shapes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import tuner
from gfxtune_runtime import bundle as reading
from tests import models
from tests.conftest import ROOT, Shell
from tuner.exporting.weights import DistinctWeights

WIDTH, BATCHES = 256, (64, 128)
WEIGHT_BYTES = [4 * 64, 4 * 128, 4 * WIDTH * WIDTH]


def network(batch):
    """Two layers with equal weights under different names, and a constant that depends on the
    batch. The input has a weight's name."""
    net = models.Builder()
    matrix = models.normal(WIDTH, WIDTH, scale=WIDTH**-0.5)
    hidden = net("MatMul", net.input("weight0", [batch, WIDTH]), net.constant(matrix))
    rows = net("Gather", net("Shape", "weight0"), net.constant(0))
    ramp = net("Cast", net("Range", net.constant(0), rows, net.constant(1)), to=1)
    offsets = net("Unsqueeze", net("Sin", ramp), net.constant([1]))
    return net.model(
        y=net("Add", net("MatMul", net("Relu", hidden), net.constant(matrix)), offsets)
    )


def given(batch):
    return {"weight0": models.normal(batch, WIDTH, seed=1)}


def assert_right(results, batch):
    models.assert_close(dict(results), models.onnx_runtime(network(batch), given(batch)))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("tied"))
    shapes = [f"--shape=weight0={batch}x{WIDTH}" for batch in BATCHES]
    path = models.saved(network("n"), shell.folder)
    # One strategy, since another may lay the matrix out differently.
    options = "--target", "mi210", "--strategy", "tiled", "--trials", 1
    shell("tune", path, *options, *shapes, "--export", "bundle")
    return shell.folder / "bundle"


@pytest.fixture
def bundle(exported, gfxtune):
    for batch in BATCHES:
        np.savez(gfxtune.folder / f"in{batch}.npz", **given(batch))
    return shutil.copytree(exported, gfxtune.folder / "bundle")


def test_only_weights_of_one_type_and_the_same_bytes_are_equal():
    weights, zeros = DistinctWeights(reserved=()), np.zeros(4, "f")
    same_crc32 = [np.frombuffer(word, np.uint8) for word in (b"plumless", b"buckeroo")]
    different = [zeros, -zeros, zeros * np.nan, zeros.view("i"), zeros[:3], *same_crc32]
    names = [weights.add(weight) for weight in different]
    assert len(set(names)) == len(different)
    assert [weights.add(weight.copy()) for weight in different] == names


def test_on_disk(bundle):
    assert list(bundle.rglob("*.safetensors")) == [bundle / "weights.safetensors"]
    stored = load_file(bundle / "weights.safetensors")
    assert sorted(weight.nbytes for weight in stored.values()) == WEIGHT_BYTES


def test_on_the_cpu_the_file_is_read_once(bundle, monkeypatch):
    reads, read_tensors = [], reading.read_tensors
    monkeypatch.setattr(reading, "read_tensors", lambda *a: reads.append(a) or read_tensors(*a))
    model = tuner.load(bundle, cpu=True)
    assert len(reads) == 1
    for batch in BATCHES:
        assert_right(model(**given(batch)), batch)


def test_the_gpu_holds_one_copy_and_one_arena(gfxtune, rocm, bundle):
    script = """
import numpy, tuner, tests.fake_hip as hip
model = tuner.load("bundle")
for batch in (64, 128, 64):
    numpy.savez(f"out{batch}.npz", **model(**numpy.load(f"in{batch}.npz")))
print(sorted(block.size for block, kind in hip.runtime.memory.values() if kind == "device"))"""
    allocations = json.loads(gfxtune.with_gpu(rocm[6])("-c", script, python=True).stdout)
    arenas = [variant.manifest.arena.bytes for variant in reading.variants_of(bundle)]
    assert allocations == sorted([sum(WEIGHT_BYTES), max(arenas)])
    for batch in BATCHES:
        assert_right(np.load(gfxtune.folder / f"out{batch}.npz"), batch)


def test_a_subfolder_runs_where_it_is(gfxtune, rocm, bundle):
    gfxtune.with_gpu(rocm[6], blocking_calls=True)
    assert gfxtune.json("bench", "bundle/64x256")["latency_us"] > 0
    gfxtune(ROOT / "tests/manifest_program.py", "bundle/64x256", "in64.npz", "out.npz", python=True)
    assert_right(np.load(gfxtune.folder / "out.npz"), 64)


def test_a_subfolder_reads_nothing_above_it_unless_that_is_its_bundle(bundle):
    with pytest.raises(tuner.InputError, match="only inside the bundle that it was exported in"):
        tuner.load(shutil.copytree(bundle / "64x256", bundle / "unlisted"), cpu=True)
    weights = bundle / "weights.safetensors"
    weights.symlink_to(weights.rename(bundle.parent / weights.name))
    with pytest.raises(tuner.InputError, match="outside itself"):
        tuner.load(bundle / "64x256", cpu=True)


def test_a_shape_from_an_export_with_other_weights_is_refused(bundle):
    path = bundle / "128x256/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_crc32": [0]}))
    with pytest.raises(tuner.InputError, match="different checksums"):
        tuner.load(bundle, cpu=True)

import json
import shutil
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tuner
from gfxtune_runtime.weights import PART_BYTES, checksums_of, read_tensors
from tests import models
from tuner.errors import InputError


@pytest.fixture
def weights(tuned, tmp_path):
    return shutil.copytree(tuned.folder / "bundle", tmp_path / "bundle") / "weights.safetensors"


def flip_a_bit(path, offset=-4):
    """By default the lowest of a float, which no self-check could notice."""
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def take_those_of_a_retrained_model(path):
    save_file({name: array * 1.0001 for name, array in load_file(path).items()}, path)


def swap_two_tensors(path):
    tensors = load_file(path)
    first, second, *_ = (name for name, array in tensors.items() if array.size == 8)
    save_file(tensors | {first: tensors[second], second: tensors[first]}, path)


@pytest.mark.parametrize("damage", [flip_a_bit, take_those_of_a_retrained_model, swap_two_tensors])
def test_other_weights_than_those_exported_are_refused(gfxtune, rocm, weights, damage):
    damage(weights)
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged, or not this bundle's"):
        tuner.load(weights.parent, cpu=True)
    assert "weights.safetensors is damaged" in gfxtune.with_gpu(rocm[6]).error("bench", "bundle")


def test_a_loaded_model_keeps_the_weights_that_were_checked(weights):
    model, network = tuner.load(weights.parent, cpu=True), models.small_network()
    weights.write_bytes(bytes(weights.stat().st_size))
    inputs = models.random_inputs(network)
    models.assert_close(model(**inputs), models.onnx_runtime(network, inputs))


def test_a_file_of_several_parts_is_read_whole_and_checked_in_each(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "weights.safetensors"
    sizes = {"small": 7, "large": 2 * PART_BYTES + 5, "empty": 0}
    tensors = {name: random.integers(0, 256, size, np.uint8) for name, size in sizes.items()}
    save_file(tensors, path)
    content = path.read_bytes()
    checksums = [zlib.crc32(content[n * PART_BYTES :][:PART_BYTES]) for n in range(3)]
    assert checksums_of(path) == checksums
    np.testing.assert_equal(read_tensors(path, checksums), tensors)
    for offset in (9, PART_BYTES - 1, PART_BYTES, -1):
        path.write_bytes(content)
        flip_a_bit(path, offset)
        with pytest.raises(ValueError, match="checksums"):
            read_tensors(path, checksums)


def test_a_damaged_self_check_is_refused(gfxtune, rocm, weights):
    gfxtune.with_gpu(rocm[6])
    path = weights.with_name("manifest.json")
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"self_check": "schedules.json"}))
    assert "schedules.json is damaged" in gfxtune.error("bench", "bundle")
    path.write_text(json.dumps(manifest))
    flip_a_bit(weights.with_name("self-check.npz"), 200)
    assert "self-check.npz in bundle is not the file" in gfxtune.error("bench", "bundle")

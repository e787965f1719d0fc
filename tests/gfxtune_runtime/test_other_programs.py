"""A bundle in other hands: a program with HIP alone, and PyTorch."""

import os
import shutil

import numpy as np
import pytest

import tuner
from tests import models
from tests.conftest import ROOT

MODEL = models.small_network()
PROGRAM = ROOT / "tests" / "manifest_program.py"


@pytest.fixture
def machine(gfxtune, rocm, tuned):
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    np.savez(gfxtune.folder / "in.npz", **models.random_inputs(MODEL))
    return gfxtune.with_gpu(rocm[6], blocking_calls=True)


def assert_outputs_right(shell):
    reference = models.onnx_runtime(MODEL, models.random_inputs(MODEL))
    models.assert_close(dict(np.load(shell.folder / "out.npz")), reference)


def test_the_manifest_is_enough_to_run_a_bundle_through_hip_alone(machine):
    machine(PROGRAM, "bundle", "in.npz", "out.npz", python=True)
    assert_outputs_right(machine)


def test_tensors_on_the_gpu_are_used_where_they_lie(machine):
    script = """
import sys, numpy, tuner, tests.fake_torch as torch
sys.modules["torch"] = torch
model, image = tuner.load("bundle"), torch.empty((1, 3, 16, 16), torch.float32)
image.values[...] = numpy.load("in.npz")["image"]
first, second = model(image=image), model(image=torch.empty(image.shape, torch.float32))
model.stream.wait()
numpy.savez("out.npz", logits=first["logits"].values)
print(torch.waits[:2])"""
    assert "[('ours', 'torch'), ('torch', 'ours')]" in machine("-c", script, python=True).stdout
    assert_outputs_right(machine)


@pytest.mark.amdgpu
def test_pytorchs_own_tensors(tmp_path):
    torch, device = pytest.importorskip("torch"), os.environ.get("GFXTUNE_TEST_DEVICE")
    path, log = models.saved(models.small_network("n"), tmp_path), tmp_path / "log.db"
    shapes = {"image": [(1, 3, 16, 16), (4, 3, 16, 16)]}
    tuner.tune(path, device=device, shapes=shapes, trials=10, log=log)
    tuner.export(tmp_path / "bundle", log=log)
    model = tuner.load(tmp_path / "bundle", device=device)
    with torch.cuda.stream(torch.cuda.Stream()):
        busy = torch.randn(8192, 8192, device="cuda")
        # They are still being computed when the model is called. One is strided, one misaligned.
        noise = (busy @ busy).ravel() / 90
        images = [
            noise[:3072].view(4, 3, 16, 16),
            noise[:768].view(1, 16, 16, 3).permute(0, 3, 1, 2),
            noise[1:769].view(1, 3, 16, 16),
        ]
        results = [model(image=image)["logits"] * 1 for image in images]
        for image, logits in zip(images, results, strict=True):
            inputs = {"image": image.cpu().numpy()}
            reference = models.onnx_runtime(models.small_network(len(image)), inputs)
            assert logits.is_cuda
            models.assert_close({"logits": logits.cpu().numpy()}, reference)
    with pytest.raises(tuner.InputError, match=r"must be float32.* but is float16"):
        model(image=images[0].half())

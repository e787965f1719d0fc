import shutil

import numpy as np

import gfxtune_runtime
import tuner
from gfxtune_runtime.dtypes import DTYPES
from strategies.tasks import dtypes
from tests import fake_hip, models
from tests.conftest import ROOT

# The double runs kernels on the tuner's emulator, so it is loaded first. Then its imports are
# forgotten, and all but the standard library and the runtime's own needs become unimportable.
SCRIPT = """
import sys, tests.fake_hip
allowed = {*sys.stdlib_module_names, "gfxtune_runtime", "ml_dtypes", "numpy", "safetensors"}
ours = {"gfxtune_runtime", "hwparams", "logs", "strategies", "tuner"}

def refuse(event, args):
    if event == "import" and args[0].partition(".")[0] not in allowed:
        raise ImportError(args[0])

import elftools.elf.elffile, tuner.emulator.runtime
tuner.emulator.runtime.runtime()
for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
    del sys.modules[name]
sys.path.insert(0, "alone")
sys.addaudithook(refuse)

import gfxtune_runtime, numpy
numpy.savez("out.npz", **gfxtune_runtime.load("bundle")(**numpy.load("in.npz")))
print(gfxtune_runtime.__file__)
try:
    import tuner
except ImportError:
    print("no tuner")
"""


def test_a_copy_of_the_package_runs_a_bundle_with_nothing_else_of_ours(gfxtune, rocm, tuned):
    shutil.copytree(ROOT / "gfxtune_runtime", gfxtune.folder / "alone/gfxtune_runtime")
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    model = models.small_network()
    np.savez(gfxtune.folder / "in.npz", **(inputs := models.random_inputs(model)))
    # It takes the GPU that the kernels are for, though that is not the first.
    gfxtune.with_gpu(rocm[6], devices=[fake_hip.RX7900, fake_hip.MI210])
    printed = gfxtune("-c", SCRIPT, python=True).stdout
    assert printed.endswith("alone/gfxtune_runtime/__init__.py\nno tuner\n")
    reference = models.onnx_runtime(model, inputs)
    models.assert_close(dict(np.load(gfxtune.folder / "out.npz")), reference)


def test_the_tuner_raises_the_runtimes_errors():
    assert tuner.InputError is gfxtune_runtime.InputError
    assert tuner.GfxtuneError is gfxtune_runtime.GfxtuneError


def test_it_knows_each_type_that_the_tuner_may_give_a_buffer():
    assert {name: np.dtype(name) for name in dtypes.DTYPES} == DTYPES

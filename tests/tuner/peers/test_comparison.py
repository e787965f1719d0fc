import json
import shutil

from tests import models
from tests.conftest import ROOT

# Stands in for MIGraphX, and holds its caller to the order and arguments of the real API.
MIGRAPHX = """
import time
__version__ = "0.double"
get_target = generate_argument = argument = lambda x: x
to_gpu = lambda x: ("on the GPU", x)
gpu_sync = lambda: None

class parse_onnx:
    def __init__(self, filename, map_input_dims):
        assert open(filename, "rb").read(1)
        self.shapes, self.compiled = {**map_input_dims, "main:#output_0": [1]}, False

    def compile(self, target, offload_copy=True):
        self.compiled = (target, offload_copy) == ("gpu", False)

    def get_parameter_shapes(self):
        return self.shapes

    def run(self, arguments):
        assert self.compiled and all(arguments[name][0] == "on the GPU" for name in self.shapes)
        time.sleep(0.002)
"""


def with_migraphx(gfxtune, rocm, tuned, source=MIGRAPHX):
    shutil.copytree(tuned.folder / "bundle", gfxtune.folder / "bundle")
    (gfxtune.folder / "site").mkdir()
    (gfxtune.folder / "site" / "migraphx.py").write_text(source)
    gfxtune.with_gpu(rocm[6]).environment["PYTHONPATH"] = f"{gfxtune.folder}/site:{ROOT}"
    return "bench", "bundle", "--against", "migraphx"


def test_a_peer_is_timed_on_the_model_of_the_log(gfxtune, rocm, tuned):
    command = with_migraphx(gfxtune, rocm, tuned)
    peer = gfxtune.json(*command, "--log", tuned.folder / "gfxtune.db")["peer"]
    assert (peer["name"], peer["version"]) == ("migraphx", "0.double")
    assert peer["latency_us"] >= 2000


def test_what_goes_wrong_is_one_error(gfxtune, rocm, tuned):
    command = with_migraphx(gfxtune, rocm, tuned, "raise RuntimeError('no kernels for this chip')")
    other = models.saved(models.small_network(seed=5), gfxtune.folder)
    assert "--model" in gfxtune.error(*command)
    assert "is not the model of bundle" in gfxtune.error(*command, "--model", other)
    assert "torch or migraphx" in gfxtune.error(*command[:-1], "tensorflow")
    failure = gfxtune.error(*command, "--model", tuned.folder / "model.onnx", status=1)
    assert "migraphx could not run the model" in failure
    assert "no kernels for this chip" in failure


def test_a_missing_migraphx_is_told_where_rocm_keeps_it(gfxtune, tuned):
    error = gfxtune.error("bench", tuned.folder / "bundle", "--against", "migraphx")
    assert "/opt/rocm/lib" in error and "PYTHONPATH" in error


def test_bf16_needs_the_migraphx_of_rocm_6_4(gfxtune, rocm, tuned):
    command = with_migraphx(gfxtune, rocm, tuned)
    path = gfxtune.folder / "bundle/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"precision": "bfloat16"}))
    assert "ROCm 6.4" in gfxtune.error(*command, "--log", tuned.folder / "gfxtune.db")

"""Runs a bundle from its manifest through HIP alone, as docs/formats.md tells a program to.

Release 0.3.0 had it as an example, so users' programs may be copies of it.

    python manifest_program.py BUNDLE in.npz out.npz

NumPy has no bf16, so such inputs and outputs are their bits, as uint16.
It checks neither the files nor the indices in the inputs; docs/formats.md says how to.
"""

import ctypes
import json
import math
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from safetensors import deserialize

folder, inputs_file, outputs_file = map(Path, sys.argv[1:])
inputs = dict(np.load(inputs_file))
libraries = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib").glob("libamdhip64.so*")
library = ctypes.CDLL(min(map(str, libraries), default="libamdhip64.so"))


def hip(function: str, *args: object) -> None:
    if code := library[function](*args):
        sys.exit(f"{function} failed with error {code}")


def make(function: str, *args: object) -> c_void_p:
    """For the functions whose first parameter receives a handle."""
    hip(function, byref(handle := c_void_p()), *args)
    return handle


def dtype_of(name: str) -> np.dtype[np.generic]:
    return np.dtype(str(buffers[name]["dtype"]).replace("bfloat16", "uint16"))


def fits(name: str) -> bool:
    array = inputs.get(name, np.array(None))
    return bool(list(array.shape) == buffers[name]["shape"] and array.dtype == dtype_of(name))


# A bundle for several batch sizes is a folder for each.
for variant in json.loads((folder / "manifest.json").read_bytes()).get("variants", ["."]):
    manifest = json.loads((folder / variant / "manifest.json").read_bytes())
    buffers = manifest["buffers"]
    if all(map(fits, manifest["inputs"])):
        folder /= variant
        break
else:
    sys.exit(f"{inputs_file} does not have the names, shapes and types that the bundle takes")

hip("hipInit", 0)
stream = make("hipStreamCreateWithFlags", 0)
lengths = {name: math.prod(b["shape"]) * dtype_of(name).itemsize for name, b in buffers.items()}
# A kernel may read up to the next multiple of 16 bytes.
memory = {name: make("hipMalloc", c_size_t(n + -n % 16)) for name, n in lengths.items()}
weights = deserialize((folder / manifest["weights"]).read_bytes())
contents = {name: bytes(weight["data"]) for name, weight in weights}
for name, data in (contents | {n: inputs[n].tobytes() for n in manifest["inputs"]}).items():
    hip("hipMemcpyHtoD", memory[name], data, c_size_t(len(data)))

# HIP may read an image again after it has loaded it, so they are kept.
images = {x["code_object"]: (folder / x["code_object"]).read_bytes() for x in manifest["launches"]}
modules = {file: make("hipModuleLoadData", image) for file, image in images.items()}
for launch in manifest["launches"]:
    kernel = make("hipModuleGetFunction", modules[launch["code_object"]], launch["kernel"].encode())
    pointers = [ctypes.addressof(memory[name]) for name in launch["args"]]
    arguments = (c_void_p * len(pointers))(*pointers)
    sizes = *launch["grid"], *launch["block"], 0
    hip("hipModuleLaunchKernel", kernel, *sizes, stream, arguments, None)
hip("hipStreamSynchronize", stream)

outputs = {name: np.empty(buffers[name]["shape"], dtype_of(name)) for name in manifest["outputs"]}
for name, array in outputs.items():
    hip("hipMemcpyDtoH", c_void_p(array.ctypes.data), memory[name], c_size_t(array.nbytes))
np.savez(outputs_file, allow_pickle=False, **outputs)

"""Calls a compiled model.c through ctypes, with tensors in the HIP double's memory."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum

import numpy as np

from gfxtune_runtime.dtypes import DTYPES
from tests import fake_hip

# As model.h has them. A program that was compiled against it relies on these numbers.
Status = IntEnum(
    "Status",
    "OK BAD_ARGUMENT BAD_FILE NO_DEVICE OUT_OF_MEMORY HIP_FAILED TIMED_OUT SELF_CHECK_FAILED"
    " INDEX_OUT_OF_RANGE",
    start=0,
)
Dtype = IntEnum("Dtype", "float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool")
MESSAGE_BYTES = 1024


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("bytes", c_size_t),
        ("data", c_void_p),
    )

    def array(self):
        raw = fake_hip.at(self.data, self.bytes) if self.bytes else np.empty(0, np.uint8)
        return raw.view(DTYPES[Dtype(self.dtype).name]).reshape(self.shape[: self.rank])


class Tensors(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(Tensor)),
        ("input_count", c_size_t),
        ("outputs", POINTER(Tensor)),
        ("output_count", c_size_t),
    )

    def results(self):
        outputs = self.outputs[: self.output_count]
        return {tensor.name.decode(): tensor.array().copy() for tensor in outputs}


class CError(Exception):
    """Its text is the status's name, and then the message."""


def call(function, *args):
    message = ctypes.create_string_buffer(MESSAGE_BYTES)
    if status := function(*args, message):
        raise CError(f"{Status(status).name}: {message.value.decode()}")


def on_gpu(tensor):
    copy = Tensor.from_buffer_copy(tensor)
    if tensor.bytes:
        address = c_void_p()
        fake_hip.runtime.hipMalloc(ctypes.addressof(address), tensor.bytes + -tensor.bytes % 16)
        copy.data = address
    return copy


class Model:
    def __init__(self, library, prefix, folder, device=-1):
        self.function = lambda name: getattr(library, f"{prefix}_{name}")
        self.function("signature").restype = POINTER(Tensors)
        self.handle = c_void_p()
        call(self.function("create"), bytes(folder), device, byref(self.handle))

    def tensors(self, signature_number, inputs):
        signature = self.function("signature")(c_size_t(signature_number)).contents
        given = [on_gpu(tensor) for tensor in signature.inputs[: signature.input_count]]
        results = [on_gpu(tensor) for tensor in signature.outputs[: signature.output_count]]
        for tensor in given:
            tensor.array()[...] = inputs[tensor.name.decode()]
        arrays = [(Tensor * len(each))(*each) for each in (given, results)]
        return Tensors(arrays[0], len(given), arrays[1], len(results))

    def run(self, tensors, stream=None):
        call(self.function("run"), self.handle, byref(tensors), stream)

    def wait(self, stream=None):
        call(self.function("wait"), self.handle, stream)

    def __call__(self, inputs, signature_number=0):
        self.run(tensors := self.tensors(signature_number, inputs))
        self.wait()
        return tensors.results()

    def destroy(self):
        self.function("destroy")(self.handle)

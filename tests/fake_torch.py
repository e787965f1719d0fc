"""As much of PyTorch as a call on GPU tensors uses, over the HIP double's memory."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from tuner.measure.devices import driver_of

float32, contiguous_format, waits = "torch.float32", None, []


class Tensor:
    def __init__(self, shape, dtype):
        self.shape, self.dtype, size = tuple(shape), dtype, math.prod(shape)
        self.address = driver_of("hip").make("allocate", 4 * size)
        memory = (ctypes.c_float * size).from_address(self.address)
        self.values = np.ctypeslib.as_array(memory).reshape(shape)

    def __dlpack_device__(self):
        return 10, 0

    def detach(self):
        return self

    def is_contiguous(self):
        return True

    def data_ptr(self):
        return self.address


def empty(shape, dtype, device=0):
    return Tensor(shape, dtype)


def _stream(name):
    return SimpleNamespace(name=name, wait_stream=lambda other: waits.append((name, other.name)))


cuda = SimpleNamespace(
    ExternalStream=lambda *_: _stream("ours"), current_stream=lambda _: _stream("torch")
)

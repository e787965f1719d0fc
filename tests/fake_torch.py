"""As much of PyTorch as a call on GPU tensors uses, over the HIP double's memory."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np

from gfxtune_runtime.devices import driver_of

float32, int64 = "torch.float32", "torch.int64"
contiguous_format, waits = None, []


class Tensor:
    def __init__(self, shape, dtype):
        self.shape, self.dtype = tuple(shape), dtype
        element = np.dtype(dtype.removeprefix("torch."))
        size = math.prod(shape) * element.itemsize
        self.address = driver_of("hip").make("allocate", size)
        memory = (ctypes.c_char * size).from_address(self.address)
        self.values = np.frombuffer(memory, element).reshape(shape)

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


def on_gpu(array):
    tensor = Tensor(array.shape, f"torch.{array.dtype}")
    tensor.values[...] = array
    return tensor


def _stream(name):
    return SimpleNamespace(name=name, wait_stream=lambda other: waits.append((name, other.name)))


cuda = SimpleNamespace(
    ExternalStream=lambda *_: _stream("ours"), current_stream=lambda _: _stream("torch")
)

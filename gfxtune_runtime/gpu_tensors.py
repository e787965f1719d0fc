"""Calls a loaded bundle on tensors that are on its GPU already, without waiting for the result.

Only what the index checks need is copied to the host, to be looked at before the next call.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from gfxtune_runtime.arena import KERNEL_ALIGNMENT
from gfxtune_runtime.errors import InputError
from gfxtune_runtime.gpu_variant import GpuVariant
from gfxtune_runtime.hip import loaded_libraries
from gfxtune_runtime.manifest import IndexCheckEntry, require_in_range
from gfxtune_runtime.memory import DEADLINE_S
from gfxtune_runtime.stream import Work

_DLPACK_GPUS = 2, 10  # kDLCUDA, kDLROCM

_Step = Callable[[Mapping[str, int]], Work]
"""Some of a call's launches, given the addresses of its tensors."""


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_GPUS


def _wherever_tensors_lie(work: Work) -> _Step:
    return lambda _: work


def _steps_of(variant: GpuVariant) -> list[_Step]:
    """Kernels that touch no input or output keep their arguments, and so can stay graphs."""
    ports = {*variant.manifest.inputs, *variant.manifest.outputs}
    steps: list[_Step] = []
    for is_fixed, run in groupby(variant.manifest.launches, lambda x: ports.isdisjoint(x.args)):
        if is_fixed:
            graph = variant.stream.graph([variant.launcher(launch, {}) for launch in run])
            steps.append(_wherever_tensors_lie(graph))
        else:
            steps += [partial(variant.launcher, launch) for launch in run]
    return steps


class TensorCall:
    def __init__(self, variant: GpuVariant) -> None:
        try:
            import torch
        except ImportError as error:
            raise InputError("inputs that are on the GPU need PyTorch") from error
        if len(loaded_libraries()) > 1:
            raise InputError("PyTorch has a HIP library of its own: import it before `load`")
        self._torch = torch
        self._variant = variant
        self._manifest = variant.manifest
        self._index = variant.stream.index
        self._stream = torch.cuda.ExternalStream(variant.stream.handle, self._index)
        self._downloaded = variant.stream.event()
        self._steps = _steps_of(variant)

    def _checked(self, name: str, value: Any) -> Any:
        if not is_on_gpu(value) or value.__dlpack_device__()[1] != self._index:
            raise InputError(f"input {name!r} must be on GPU {self._index}, with the others")
        is_torch = isinstance(value, self._torch.Tensor)
        tensor = value.detach() if is_torch else self._torch.from_dlpack(value)
        self._manifest.check_input(name, str(tensor.dtype).removeprefix("torch."), tensor.shape)
        if tensor.is_contiguous() and tensor.data_ptr() % KERNEL_ALIGNMENT == 0:
            return tensor
        return tensor.clone(memory_format=self._torch.contiguous_format)

    def _download(self, checks: Sequence[IndexCheckEntry], moved: Mapping[str, int]) -> None:
        if not checks:
            return
        variant = self._variant
        for name in {check.buffer for check in checks}:
            address = moved.get(name, variant.addresses[name])
            variant.stream.download(variant.host_arrays[name], address)()
        variant.stream.record(self._downloaded)

    def check_indices(self) -> None:
        """Those of the latest call, before any other call uses the host's arrays."""
        stream = self._variant.stream
        stream.driver.select(self._index)
        stream.wait_for(self._downloaded, DEADLINE_S)
        preface = "the results of the previous call are wrong: "
        require_in_range(self._manifest.index_checks, self._variant.host_arrays, preface)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        torch, manifest = self._torch, self._manifest
        manifest.check_names(inputs)
        tensors = {name: self._checked(name, value) for name, value in inputs.items()}
        for name in manifest.outputs:
            if name not in tensors:
                shape, dtype = manifest.buffers[name].shape, manifest.buffers[name].dtype
                tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device=self._index)
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        theirs = torch.cuda.current_stream(self._index)
        self._stream.wait_stream(theirs)
        # Ahead of the kernels, so that the next call need not wait for them.
        self._download(manifest.input_checks, addresses)
        for step in self._steps:
            step(addresses)()
        self._download(manifest.computed_checks, addresses)
        theirs.wait_stream(self._stream)
        return {name: tensors[name] for name in manifest.outputs}

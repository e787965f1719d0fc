"""Calls a loaded bundle on tensors that are on its GPU already, without waiting for the result.

Only what the index checks need is copied to the host, to be looked at before the next call.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from gfxtune_runtime.errors import InputError
from gfxtune_runtime.hip import loaded_libraries
from gfxtune_runtime.manifest import IndexCheckEntry, require_in_range

if TYPE_CHECKING:
    from gfxtune_runtime.gpu_model import GpuModel

_DLPACK_GPUS = 2, 10  # kDLCUDA, kDLROCM
_ALIGNMENT = 16


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in _DLPACK_GPUS


class TensorCall:
    def __init__(self, model: "GpuModel") -> None:
        try:
            import torch
        except ImportError as error:
            raise InputError("inputs that are on the GPU need PyTorch") from error
        if len(loaded_libraries()) > 1:
            raise InputError("PyTorch has a HIP library of its own: import it before `tuner.load`")
        self._torch, self._manifest, self._index = torch, model.manifest, model.device.index
        self._stream = torch.cuda.ExternalStream(model.stream.handle, self._index)
        self._model, self._downloaded = model, model.stream.event()
        self._is_unchecked = False
        # Kernels that touch no input or output keep their arguments, and so can stay graphs.
        ports, self._steps = {*model.manifest.inputs, *model.manifest.outputs}, list[Any]()
        pairs = zip(model.manifest.launches, model.launches, strict=True)
        for is_fixed, run in groupby(pairs, key=lambda pair: ports.isdisjoint(pair[0].args)):
            if is_fixed:
                graph = model.stream.graph([work for _, work in run])
                self._steps.append(lambda _, graph=graph: graph)
            else:
                self._steps += [
                    lambda moved, x=launch: model.launcher(x, moved) for launch, _ in run
                ]

    def _checked(self, name: str, value: Any) -> Any:
        if not is_on_gpu(value) or value.__dlpack_device__()[1] != self._index:
            raise InputError(f"input {name!r} must be on GPU {self._index}, with the others")
        is_torch = isinstance(value, self._torch.Tensor)
        tensor = value.detach() if is_torch else self._torch.from_dlpack(value)
        self._manifest.check_input(name, str(tensor.dtype).removeprefix("torch."), tensor.shape)
        if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
            return tensor
        return tensor.clone(memory_format=self._torch.contiguous_format)

    def _download(self, checks: Sequence[IndexCheckEntry], moved: Mapping[str, int]) -> None:
        if not checks:
            return
        model = self._model
        for name in {check.buffer for check in checks}:
            address = moved.get(name, model.addresses[name])
            model.stream.download(model.host_arrays[name], address)()
        model.stream.record(self._downloaded)
        self._is_unchecked = True

    def check_indices(self, deadline_s: float) -> None:
        """Those of the latest call, if they have not been checked yet."""
        if self._is_unchecked:
            stream = self._model.stream
            stream.driver.select(self._index)
            stream.wait_for(self._downloaded, deadline_s)
            self._is_unchecked = False
            preface = "the results of the previous call are wrong: "
            require_in_range(self._manifest.index_checks, self._model.host_arrays, preface)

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

"""A bundle that is loaded on a GPU."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from gfxtune_runtime.bundle import Bundle
from gfxtune_runtime.devices import device_for
from gfxtune_runtime.errors import GfxtuneError
from gfxtune_runtime.gpu_tensors import TensorCall, is_on_gpu
from gfxtune_runtime.gpu_variant import GpuVariant
from gfxtune_runtime.memory import Memory
from gfxtune_runtime.variants import Variants


class GpuModel:
    """Call it with the model's inputs by name; it returns the outputs by name. NumPy arrays
    give NumPy arrays, and tensors on the GPU give PyTorch tensors there. The inputs' shapes choose
    the variant that runs. Calls from several threads take turns."""

    def __init__(self, bundles: Sequence[Bundle], device: str | None) -> None:
        self.manifest = bundles[0].manifest
        self.device = device_for(self.manifest.arch, device)
        self.stream = self.device.open()
        self._release = weakref.finalize(self, self.stream.close)
        self._release.atexit = False  # after a fault, HIP can hang on the way out
        self._lock = threading.Lock()
        self._tensor_calls: dict[GpuVariant, TensorCall] = {}
        self._unchecked: TensorCall | None = None
        memory = Memory(self.stream, bundles)
        self.variants = Variants([GpuVariant(bundle, self.stream, memory) for bundle in bundles])
        for variant in self.variants:
            self._warm_up_and_check(variant)

    def _warm_up_and_check(self, variant: GpuVariant) -> None:
        inputs, references = variant.bundle.self_check()
        variant.choose_how_to_launch(inputs)
        if mismatch := variant.mismatch(inputs, references):
            raise GfxtuneError(f"the bundle fails its self-check on {self.device.name}: {mismatch}")

    def _check_previous_call(self) -> None:
        """Raises InputError, once, if a call on tensors had an index out of range."""
        if call := self._unchecked:
            self._unchecked = None
            call.check_indices()

    def _call_on_tensors(self, variant: GpuVariant, inputs: dict[str, Any]) -> dict[str, Any]:
        if variant not in self._tensor_calls:
            self._tensor_calls[variant] = TensorCall(variant)
        call = self._tensor_calls[variant]
        outputs = call(inputs)
        if variant.manifest.index_checks:
            self._unchecked = call
        return outputs

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        with self._lock:
            if not self._release.alive:
                raise GfxtuneError("the model has been closed")
            self.stream.driver.select(self.stream.index)
            self._check_previous_call()
            variant = self.variants.taking(inputs)
            if any(map(is_on_gpu, inputs.values())):
                return self._call_on_tensors(variant, inputs)
            return variant(inputs)

    def close(self) -> None:
        with self._lock:
            try:
                self._check_previous_call()
            finally:
                self._tensor_calls.clear()
                for variant in self.variants:
                    variant.host_arrays.clear()  # A traceback may outlive their memory.
                self._release()

"""Runs a bundle on a GPU."""

import threading
import time
import weakref
from collections.abc import Mapping
from functools import cache
from statistics import median
from typing import Any, cast

from gfxtune_runtime.arena import plan_arena
from gfxtune_runtime.comparison import model_mismatch
from gfxtune_runtime.devices import device_for
from gfxtune_runtime.dtypes import Array
from gfxtune_runtime.errors import GfxtuneError
from gfxtune_runtime.gpu_tensors import TensorCall, is_on_gpu
from gfxtune_runtime.manifest import Bundle, Launch, require_in_range
from gfxtune_runtime.stream import Work, in_order

DEADLINE_S = 60
PLAIN_MARGIN = 1.05
"""Plain launches keep the host busy, so they must be clearly faster than the graph."""
_STAGING_BYTES = 8 << 20


class GpuModel:
    """Call it with the model's inputs by name; it returns the outputs by name. NumPy arrays
    give NumPy arrays, and tensors on the GPU give PyTorch tensors there."""

    def __init__(self, bundle: Bundle, device: str | None) -> None:
        self.bundle = bundle
        self.manifest = manifest = bundle.manifest
        self.device = device_for(manifest.arch, device)
        self.stream = stream = self.device.open()
        self._release = weakref.finalize(self, stream.close)
        self._release.atexit = False  # after a fault, HIP can hang on the way out
        self._lock = threading.Lock()
        self._tensor_call: TensorCall | None = None
        arena = plan_arena(manifest)
        base = stream.allocate(arena.size)
        self.addresses = {name: base + offset for name, offset in arena.offsets.items()}
        with stream.scope():
            staging = stream.pinned(_STAGING_BYTES)
            for name, array in bundle.weights().items():
                stream.put(self.addresses[name], array, staging, DEADLINE_S)

        pinned = stream.pinned(arena.outputs.stop)
        flags = [check.buffer for check in manifest.computed_checks]
        self.host_arrays = {
            name: manifest.buffers[name].view(
                pinned[arena.offsets[name] :][: manifest.buffers[name].bytes]
            )
            for name in (*manifest.inputs, *manifest.outputs, *flags)
        }
        self._load = cache(lambda file, *kernel: stream.load(bundle.read(file), *kernel))
        self.launches = [self.launcher(launch, {}) for launch in manifest.launches]
        self.upload = stream.upload(base, pinned[: arena.inputs.stop])
        self.download = stream.download(pinned[arena.outputs.start :], base + arena.outputs.start)
        inputs, references = bundle.self_check()
        self._stage(inputs)
        plain = in_order(self.launches)
        graph = stream.graph(self.launches)
        self.uses_graph = stream.has_graphs and self._time_s(graph) < PLAIN_MARGIN * self._time_s(
            plain
        )
        self.kernels = graph if self.uses_graph else plain
        self._check_itself(references)

    def launcher(self, launch: Launch, moved: Mapping[str, int]) -> Work:
        """`moved` has the addresses of buffers that are not in the arena."""
        function = self._load(launch.code_object, launch.kernel, launch.dynamic_lds_bytes)
        addresses = [moved[n] if n in moved else self.addresses[n] for n in launch.args]
        shape = launch.grid[0], launch.block[0], launch.dynamic_lds_bytes
        return self.stream.launcher(function, *shape, addresses)

    def _time_s(self, kernels: Work) -> float:
        self.kernels, times = kernels, []
        for _ in range(3):
            started = time.perf_counter()
            self._run()
            times.append(time.perf_counter() - started)
        return median(times)

    def _check_itself(self, references: Mapping[str, Array]) -> None:
        self._run()
        for name, reference in references.items():
            allowance = self.manifest.tolerance, self.manifest.outliers
            if mismatch := model_mismatch(self.host_arrays[name], reference, *allowance):
                raise GfxtuneError(
                    f"the bundle fails its self-check on {self.device.name}:"
                    f" in {name!r}, {mismatch}"
                )

    def _stage(self, inputs: Mapping[str, Array]) -> None:
        for name, array in inputs.items():
            self.host_arrays[name][...] = array

    def _run(self) -> None:
        self.upload()
        self.kernels()
        self.download()
        self.stream.wait(DEADLINE_S)

    def _check_previous_call(self) -> None:
        if self._tensor_call:
            self._tensor_call.check_indices(DEADLINE_S)

    def check_previous_call(self) -> None:
        """Raises InputError, once, if a call on tensors had an index out of range."""
        if self._tensor_call:
            with self._lock:
                self._check_previous_call()

    def close(self) -> None:
        with self._lock:
            try:
                self._check_previous_call()
            finally:
                self._tensor_call = None
                self.host_arrays.clear()  # A traceback may outlive their memory.
                self._release()

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        with self._lock:
            if not self._release.alive:
                raise GfxtuneError("the model has been closed")
            self.stream.driver.select(self.stream.index)
            self._check_previous_call()
            if any(map(is_on_gpu, inputs.values())):
                # By a weak reference, so that dropping the model frees its memory at once.
                self._tensor_call = self._tensor_call or TensorCall(cast(Any, weakref.proxy(self)))
                return self._tensor_call(inputs)
            self.manifest.check_inputs(inputs)
            self._stage(inputs)
            self._run()
            require_in_range(self.manifest.computed_checks, self.host_arrays)
            return {name: self.host_arrays[name].copy() for name in self.manifest.outputs}

"""Runs a bundle on a GPU."""

import threading
import time
import weakref
from collections.abc import Mapping
from functools import cache
from statistics import median
from typing import Any, cast

from tuner.bundle.arena import plan_arena
from tuner.bundle.gpu_tensors import TensorCall, is_on_gpu
from tuner.bundle.manifest import Bundle, Launch
from tuner.checking.comparison import model_mismatch
from tuner.errors import GfxtuneError, InputError
from tuner.measure.devices import Device, find_devices
from tuner.measure.driver import DriverError
from tuner.measure.stream import Work, in_order

DEADLINE_S = 60
PLAIN_MARGIN = 1.05
"""Plain launches keep the host busy, so they must be clearly faster than the graph."""
_STAGING_BYTES = 8 << 20
_SPINS_BETWEEN_CHECKS = 20_000
_TICKETS = 2**31 - 1


def device_for(arch: str, spec: str | None) -> Device:
    device = find_devices(spec, "cuda" if arch.startswith("sm_") else "hip")[0]
    if device.gpu.arch.name != arch:
        found = f"{device} ({device.gpu.name}) is {device.gpu.arch.name}"
        raise InputError(f"the kernels are for {arch}, but {found}")
    return device


class GpuModel:
    """Call it with the model's inputs by name; it returns the outputs by name. NumPy arrays
    give NumPy arrays, and tensors on the GPU give PyTorch tensors there."""

    def __init__(self, bundle: Bundle, device: str | None) -> None:
        self.manifest = manifest = bundle.manifest
        self.device = device_for(manifest.arch, device)
        self.stream = stream = self.device.open()
        self.close = weakref.finalize(self, stream.close)
        self.close.atexit = False  # after a fault, HIP can hang on the way out
        self._lock, self._ticket = threading.Lock(), 0
        arena = plan_arena(manifest)
        base = stream.allocate(arena.size)
        self._addresses = addresses = {
            name: base + offset for name, offset in arena.offsets.items()
        }
        with stream.scope():
            staging = stream.pinned(_STAGING_BYTES)
            for name, array in bundle.weights().items():
                stream.put(addresses[name], array, staging)

        pinned = stream.pinned(arena.outputs.stop + 4)
        self._arrays = {
            name: manifest.buffers[name].view(
                pinned[arena.offsets[name] :][: manifest.buffers[name].bytes]
            )
            for name in (*manifest.inputs, *manifest.outputs)
        }
        ticket_at, done_at = arena.inputs.stop - 4, arena.outputs.stop
        self._sent, self._done = (pinned[at : at + 4].data.cast("i") for at in (ticket_at, done_at))
        self._done[0] = 0
        mapped = stream.driver.make("map", pinned.ctypes.data, 0)
        self._load = cache(lambda file, *kernel: stream.load(bundle.read(file), *kernel))
        self.launches = [self.launcher(launch, {}) for launch in manifest.launches]
        self.upload = stream.upload(base, pinned[: arena.inputs.stop])
        self.download = stream.download(
            pinned[arena.outputs.start : done_at], base + arena.outputs.start
        )
        self._signal = self.launcher(
            manifest.signal, {"ticket": base + ticket_at, "out": mapped + done_at}
        )
        plain = in_order(self.launches)
        graph = stream.graph(self.launches)
        self.uses_graph = stream.has_graphs and self._time_s(graph) < PLAIN_MARGIN * self._time_s(
            plain
        )
        self.kernels = graph if self.uses_graph else plain
        self._check_itself(bundle)
        self._tensor_call: TensorCall | None = None

    def launcher(self, launch: Launch, moved: Mapping[str, int]) -> Work:
        """`moved` has the addresses of buffers that are not in the arena."""
        function = self._load(launch.code_object, launch.kernel, launch.dynamic_lds_bytes)
        addresses = [moved[n] if n in moved else self._addresses[n] for n in launch.args]
        shape = launch.grid[0], launch.block[0], launch.dynamic_lds_bytes
        return self.stream.launcher(function, *shape, addresses)

    def _time_s(self, kernels: Work) -> float:
        self.kernels, times = kernels, []
        for _ in range(3):
            started = time.perf_counter()
            self._run()
            times.append(time.perf_counter() - started)
        return median(times)

    def _check_itself(self, bundle: Bundle) -> None:
        inputs, references = bundle.self_check()
        for name, result in self(**inputs).items():
            if mismatch := model_mismatch(result, references[name], self.manifest.tolerance):
                raise GfxtuneError(
                    f"the bundle fails its self-check on {self.device.gpu.name}:"
                    f" in {name!r}, {mismatch}"
                )

    def _run(self) -> None:
        """No blocking call: those of HIP can return many milliseconds after the GPU is idle."""
        self._sent[0] = self._ticket = ticket = self._ticket % _TICKETS + 1
        self.upload()
        self.kernels()
        self.download()
        self._signal()
        done, deadline = self._done, time.monotonic() + DEADLINE_S
        while True:
            for _ in range(_SPINS_BETWEEN_CHECKS):
                if done[0] == ticket:
                    return
            if not self.stream.is_busy() and done[0] != ticket:
                raise DriverError("the GPU finished without signalling")
            if time.monotonic() > deadline:
                raise DriverError(f"the GPU has not finished after {DEADLINE_S} s")

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        with self._lock:
            if not self.close.alive:
                raise GfxtuneError("the model has been closed")
            self.stream.driver.select(self.stream.index)
            if any(map(is_on_gpu, inputs.values())):
                # By a weak reference, so that dropping the model frees its memory at once.
                self._tensor_call = self._tensor_call or TensorCall(cast(Any, weakref.proxy(self)))
                return self._tensor_call(inputs)
            self.manifest.check_inputs(inputs)
            for name, array in inputs.items():
                self._arrays[name][...] = array
            self._run()
            return {name: self._arrays[name].copy() for name in self.manifest.outputs}

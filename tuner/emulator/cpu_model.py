"""Runs a bundle's AMD kernels on the CPU, with every access checked."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gfxtune_runtime.arena import plan_arena
from gfxtune_runtime.manifest import Bundle, Launch, require_in_range, variants_of
from gfxtune_runtime.variants import Variants
from hwparams.products import UnknownGpuError
from hwparams.report import architecture_named
from strategies.tasks.dtypes import Array
from tuner.emulator.machine import Argument, CpuKernel
from tuner.errors import GfxtuneError, InputError, TrialError
from tuner.workers import usable_cores


class CpuModel:
    """Called like a GpuModel. Between calls, nothing of it runs."""

    def __init__(self, bundle: Bundle) -> None:
        self.manifest = manifest = bundle.manifest
        if not manifest.arch.startswith("gfx"):
            raise InputError(
                f"only AMD kernels run on the CPU, and this bundle is for {manifest.arch}"
            )
        try:
            self._arch = architecture_named(manifest.arch)
        except UnknownGpuError as error:
            raise InputError(str(error)) from error
        self._weights = bundle.weights()
        used = dict.fromkeys((launch.llvm_ir, launch.kernel) for launch in manifest.launches)
        self._sources = {key: bundle.read(str(key[0])).decode(errors="replace") for key in used}
        self._kernels: dict[tuple[str | None, str], Future[CpuKernel]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def check_previous_call(self) -> None:
        """Each call checks its own indices."""

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._kernels.clear()
            self._weights.clear()

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        """In launch order and in the background, so that a first call runs while it compiles."""
        compiler = ThreadPoolExecutor(1)
        try:
            for key, source in self._sources.items():
                if key not in self._kernels or self._kernels[key].cancelled():
                    self._kernels[key] = compiler.submit(CpuKernel, source, key[1], self._arch)
            yield
        finally:
            compiler.shutdown(cancel_futures=True)

    def _memory(self) -> dict[str, Array]:
        """In the GPU's layout, so that a fault in the reuse of buffers shows here too."""
        arena, buffers = plan_arena(self.manifest), self.manifest.buffers
        raw = np.empty(arena.size, np.uint8)
        return {
            name: buffers[name].view(raw[offset : offset + buffers[name].bytes])
            for name, offset in arena.offsets.items()
        } | self._weights

    def _run(self, launch: Launch, memory: Mapping[str, Array]) -> None:
        output = Argument.output(launch.writes, memory[launch.writes])
        arguments = [output if n == output.name else Argument(n, memory[n]) for n in launch.args]
        try:
            kernel = self._kernels[launch.llvm_ir, launch.kernel].result()
            kernel.launch(arguments, np.arange(launch.grid[0]), launch.block[0], usable_cores())
            output.require_written(launch.kernel)
        except TrialError as error:
            raise GfxtuneError(f"{launch.task} is faulty ({error.cause}): {error}") from error

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        manifest = self.manifest
        with self._lock:
            if self._is_closed:
                raise GfxtuneError("the model has been closed")
            manifest.check_inputs(inputs)
            memory = self._memory()
            for name, array in inputs.items():
                memory[name][...] = array
            with self._compiling():
                for launch in manifest.launches:
                    self._run(launch, memory)
        require_in_range(manifest.computed_checks, memory)
        return {name: memory[name].copy() for name in manifest.outputs}


def load_on_cpu(folder: Path) -> CpuModel | Variants:
    models = [CpuModel(bundle) for bundle in variants_of(folder)]
    return models[0] if len(models) == 1 else Variants(models)

"""Runs a bundle's AMD kernels on the CPU, with every access checked."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from gfxtune_runtime.arena import span_of
from gfxtune_runtime.bundle import Bundle, by_weights_file, read_weights
from gfxtune_runtime.dtypes import Array
from gfxtune_runtime.manifest import Launch, require_in_range
from gfxtune_runtime.variants import Variants
from hwparams.architectures import Architecture
from hwparams.products import UnknownGpuError
from hwparams.report import architecture_named
from tuner.emulator.machine import Argument, CpuKernel, require_written
from tuner.errors import GfxtuneError, InputError, TrialError
from tuner.workers import usable_cores


def _emulated_architecture(name: str) -> Architecture:
    if not name.startswith("gfx"):
        raise InputError(f"only AMD kernels run on the CPU, and this bundle is for {name}")
    try:
        return architecture_named(name)
    except UnknownGpuError as error:
        raise InputError(str(error)) from error


class _CpuVariant:
    """The kernels of one set of input shapes."""

    def __init__(self, bundle: Bundle, weights: Mapping[str, Array], arch: Architecture) -> None:
        self.manifest = manifest = bundle.manifest
        self._arch = arch
        self._weights = {n: entry.view(weights[n]) for n, entry in manifest.used_weights.items()}
        used = dict.fromkeys((launch.llvm_ir, launch.kernel) for launch in manifest.launches)
        self._sources = {key: bundle.read(str(key[0])).decode(errors="replace") for key in used}
        self._kernels: dict[tuple[str | None, str], Future[CpuKernel]] = {}

    def close(self) -> None:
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
        manifest = self.manifest
        raw = np.empty(manifest.arena.bytes, np.uint8)
        return self._weights | {
            name: manifest.buffers[name].view(raw[span_of(manifest, [name])])
            for name in manifest.arena.offsets
        }

    def _run(self, launch: Launch, memory: Mapping[str, Array]) -> list[Argument]:
        """Returns the arguments that it writes."""
        arguments = [
            (Argument.output if place in launch.output_args else Argument)(name, memory[name])
            for place, name in enumerate(launch.args)
        ]
        kernel = self._kernels[launch.llvm_ir, launch.kernel].result()
        kernel.launch(arguments, np.arange(launch.grid[0]), launch.block[0], usable_cores())
        return [arguments[place] for place in launch.output_args]

    def _run_all(self, memory: Mapping[str, Array]) -> None:
        """A buffer's writers must between them fill it."""
        launches = self.manifest.launches
        last_writers = {name: launch for launch in launches for name in launch.outputs}
        written: dict[str, Array] = {}
        for launch in launches:
            try:
                for output in self._run(launch, memory):
                    written[output.name] = output.written | written.get(output.name, False)
                for name in set(launch.outputs):
                    if last_writers[name] is launch:
                        require_written(name, written.pop(name), launch.kernel)
            except TrialError as error:
                raise GfxtuneError(f"{launch.task} is faulty ({error.cause}): {error}") from error

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        manifest = self.manifest
        manifest.check_inputs(inputs)
        memory = self._memory()
        for name, array in inputs.items():
            memory[name][...] = array
        with self._compiling():
            self._run_all(memory)
        require_in_range(manifest.computed_checks, memory)
        return {name: memory[name].copy() for name in manifest.outputs}


class CpuModel:
    """Called like a GpuModel. Between calls, nothing of it runs."""

    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self.manifest = bundles[0].manifest
        arch = _emulated_architecture(self.manifest.arch)
        variants = []
        for file, users in by_weights_file(bundles).items():
            weights = read_weights(file, users)
            variants += [_CpuVariant(bundle, weights, arch) for bundle in users]
        self._variants = Variants(variants)
        self._lock = threading.Lock()
        self._is_closed = False

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        with self._lock:
            if self._is_closed:
                raise GfxtuneError("the model has been closed")
            return self._variants.taking(inputs)(inputs)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for variant in self._variants:
                variant.close()

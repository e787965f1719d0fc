"""Runs a bundle's AMD kernels on the CPU, with every access checked."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hwparams.report import architecture_named
from strategies.tasks.dtypes import Array
from tuner.bundle.arena import plan_arena
from tuner.bundle.manifest import Bundle
from tuner.errors import GfxtuneError, InputError, TrialError
from tuner.measure.emulator.machine import Argument, CpuKernel
from tuner.workers import usable_cores


class CpuModel:
    """Called like a GpuModel."""

    def __init__(self, bundle: Bundle) -> None:
        self.manifest = manifest = bundle.manifest
        if not manifest.arch.startswith("gfx"):
            raise InputError(
                f"only AMD kernels run on the CPU, and this bundle is for {manifest.arch}"
            )
        arch, self._weights = architecture_named(manifest.arch), bundle.weights()
        used = dict.fromkeys((launch.llvm_ir, launch.kernel) for launch in manifest.launches)
        sources = [bundle.read(str(file)).decode(errors="replace") for file, _ in used]
        # In launch order and in the background, so that a first call runs while the rest compile.
        self._compiler = ThreadPoolExecutor(1)
        self._kernels = {
            key: self._compiler.submit(CpuKernel, source, key[1], arch)
            for key, source in zip(used, sources, strict=True)
        }
        self._compiler.shutdown(wait=False)

    def close(self) -> None:
        self._compiler.shutdown(cancel_futures=True)

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        manifest = self.manifest
        manifest.check_inputs(inputs)
        # The GPU's layout, so that a fault in the reuse of buffers shows here too.
        arena = plan_arena(manifest)
        raw = np.empty(arena.size, np.uint8)
        memory = {
            name: manifest.buffers[name].view(raw[offset : offset + manifest.buffers[name].bytes])
            for name, offset in arena.offsets.items()
        } | self._weights
        for name, array in inputs.items():
            memory[name][...] = array
        for launch in manifest.launches:
            output = Argument.output(launch.writes, memory[launch.writes])
            arguments = [
                output if n == output.name else Argument(n, memory[n]) for n in launch.args
            ]
            try:
                kernel = self._kernels[launch.llvm_ir, launch.kernel].result()
                kernel.launch(arguments, np.arange(launch.grid[0]), launch.block[0], usable_cores())
                output.require_written(launch.kernel)
            except TrialError as error:
                raise GfxtuneError(f"{launch.task} is faulty ({error.cause}): {error}") from error
        return {name: memory[name].copy() for name in manifest.outputs}

"""The kernels of one set of input shapes on a GPU, and their call on NumPy arrays."""

import time
from collections.abc import Mapping
from statistics import median

from gfxtune_runtime.arena import span_of
from gfxtune_runtime.bundle import Bundle
from gfxtune_runtime.comparison import model_mismatch
from gfxtune_runtime.dtypes import Array
from gfxtune_runtime.manifest import Launch, require_in_range
from gfxtune_runtime.memory import DEADLINE_S, Memory
from gfxtune_runtime.stream import Stream, Work, in_order

PLAIN_MARGIN = 1.05
"""Plain launches keep the host busy, so they must be clearly faster than the graph."""


class GpuVariant:
    """It owns nothing: the stream and the memory are its model's."""

    def __init__(self, bundle: Bundle, stream: Stream, memory: Memory) -> None:
        self.bundle = bundle
        self.manifest = manifest = bundle.manifest
        self.stream = stream
        self.addresses = memory.addresses(bundle)
        self.host_arrays = {
            name: manifest.buffers[name].view(memory.pinned[span_of(manifest, [name])])
            for name in (*manifest.inputs, *manifest.results)
        }
        inputs = span_of(manifest, manifest.inputs)
        results = span_of(manifest, manifest.results)
        self._upload = stream.upload(memory.arena + inputs.start, memory.pinned[inputs])
        self._download = stream.download(memory.pinned[results], memory.arena + results.start)
        files = dict.fromkeys(launch.code_object for launch in manifest.launches)
        self._code = {file: bundle.read(file) for file in files}
        self._function = memory.function
        self.launches = [self.launcher(launch, {}) for launch in manifest.launches]
        self.kernels = in_order(self.launches)
        self.uses_graph = False

    def launcher(self, launch: Launch, moved: Mapping[str, int]) -> Work:
        """`moved` has the addresses of buffers that are not in the arena."""
        lds_bytes = launch.dynamic_lds_bytes
        function = self._function(self._code[launch.code_object], launch.kernel, lds_bytes)
        addresses = [moved[n] if n in moved else self.addresses[n] for n in launch.args]
        return self.stream.launcher(function, launch.grid[0], launch.block[0], lds_bytes, addresses)

    def choose_how_to_launch(self, inputs: Mapping[str, Array]) -> None:
        """As one graph, unless plain launches are faster on these inputs."""
        self._stage(inputs)
        plain = in_order(self.launches)
        graph = self.stream.graph(self.launches)
        if self.stream.has_graphs and self._time_s(graph) < PLAIN_MARGIN * self._time_s(plain):
            self.kernels = graph
            self.uses_graph = True

    def mismatch(self, inputs: Mapping[str, Array], references: Mapping[str, Array]) -> str | None:
        """How its outputs for these inputs are wrong, if they are."""
        self._stage(inputs)
        self._run(self.kernels)
        tolerance, outliers = self.manifest.tolerance, self.manifest.outliers
        for name, reference in references.items():
            if mismatch := model_mismatch(self.host_arrays[name], reference, tolerance, outliers):
                return f"in {name!r}, {mismatch}"
        return None

    def _time_s(self, kernels: Work) -> float:
        times = []
        for _ in range(3):
            started = time.perf_counter()
            self._run(kernels)
            times.append(time.perf_counter() - started)
        return median(times)

    def _stage(self, inputs: Mapping[str, Array]) -> None:
        for name, array in inputs.items():
            self.host_arrays[name][...] = array

    def _run(self, kernels: Work) -> None:
        self._upload()
        kernels()
        self._download()
        self.stream.wait(DEADLINE_S)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self.manifest.check_inputs(inputs)
        self._stage(inputs)
        self._run(self.kernels)
        require_in_range(self.manifest.computed_checks, self.host_arrays)
        return {name: self.host_arrays[name].copy() for name in self.manifest.outputs}

"""Turns the graph of one set of input shapes into buffers and launches, and writes their files."""

import hashlib
from pathlib import Path

from gfxtune_runtime.manifest import BufferEntry, IndexCheckEntry, Launch
from hwparams.gpu import Gpu
from strategies.tasks.task import Buffer
from tuner.checking.problems import pack_weight
from tuner.compiler.binary import Binary
from tuner.exporting.weights import DistinctWeights
from tuner.exporting.winners import Winner
from tuner.frontend.graph import Graph, IndexCheck, Step


class VariantWriter:
    def __init__(self, folder: Path, graph: Graph, gpu: Gpu, weights: DistinctWeights) -> None:
        self.folder = folder
        self.graph = graph
        self.sha256s: dict[str, str] = {}
        self.launches: list[Launch] = []
        self.buffers: dict[str, BufferEntry] = {}
        """All but the weights."""
        self._weights = weights
        self._suffix = ".hsaco" if gpu.arch.vendor == "amd" else ".cubin"
        self._names: dict[str, str] = {}
        """What the manifest calls each buffer of the graph, and each workspace."""
        for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
            for name, port in ports.items():
                # An output that is an input passed through shares its name, and so its buffer.
                if name not in self.buffers:
                    self.buffers[name] = BufferEntry(port.dtype, list(port.shape), role)
                    self._names[port.buffer] = name

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)
        self.sha256s[name] = hashlib.sha256(content).hexdigest()

    def write_kernels(self, winner: Winner) -> None:
        for stem, binary in zip(winner.stems, winner.compiled.kernels, strict=True):
            self.write(stem + self._suffix, binary.code)
            if binary.llvm_ir:
                self.write(f"{stem}.ll", binary.llvm_ir.encode())

    def add_step(self, number: int, step: Step, winner: Winner) -> None:
        buffers = step.task.buffers | {buffer.name: buffer for buffer in winner.compiled.workspaces}
        constants = step.weights()
        names = {}
        for name in dict.fromkeys(arg for kernel in winner.compiled.kernels for arg in kernel.args):
            if name in winner.packed:
                names[name] = self._weights.add(pack_weight(winner.packed[name], constants))
            elif buffers[name].constant:
                names[name] = self._weights.add(constants[name])
            else:
                key = step.buffers.get(name, f"step{number}.{name}")
                names[name] = self._declare(key, buffers[name])
        for stem, binary in zip(winner.stems, winner.compiled.kernels, strict=True):
            self.launches.append(self._launch(stem, binary, step.task.name, names))

    def _declare(self, key: str, buffer: Buffer) -> str:
        """The manifest's name for it. One that is new is an intermediate."""
        if key not in self._names:
            name = key
            while name in self.buffers:
                name += "_"
            self._names[key] = name
            self.buffers[name] = BufferEntry(buffer.dtype, [buffer.size], "intermediate")
        return self._names[key]

    def _launch(self, stem: str, binary: Binary, task: str, names: dict[str, str]) -> Launch:
        return Launch(
            code_object=stem + self._suffix,
            kernel=binary.resources.kernel,
            grid=[binary.workgroups, 1, 1],
            block=[binary.threads, 1, 1],
            args=[names[name] for name in binary.args],
            writes=names[binary.writes[0]],
            output_args=[binary.args.index(name) for name in binary.writes],
            task=task,
            llvm_ir=f"{stem}.ll" if binary.llvm_ir else None,
            dynamic_lds_bytes=binary.dynamic_lds_bytes,
        )

    def index_check(self, check: IndexCheck) -> IndexCheckEntry:
        return IndexCheckEntry(
            buffer=self._names[check.buffer],
            low=check.low,
            high=check.high,
            inputs=list(check.inputs),
            layer=check.layer,
            extent=check.extent,
        )

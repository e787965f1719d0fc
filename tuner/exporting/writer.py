"""Writes a run's winners, the very binaries that were checked, as a bundle."""

import hashlib
import io
import json
import re
import shutil
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from gfxtune_runtime.manifest import (
    FORMAT,
    MANIFEST,
    BufferEntry,
    IndexCheckEntry,
    Launch,
    Manifest,
)
from gfxtune_runtime.weights import checksums_of
from hwparams.gpu import Gpu
from logs.records import Run, Trial
from logs.store import Log
from strategies.interface import PackedWeight
from strategies.registry import STRATEGIES
from strategies.tasks.dtypes import Array
from strategies.tasks.task import Task
from tuner.checking.problems import pack_weight
from tuner.checking.tolerances import SELF_CHECK_TOLERANCES, SENSITIVE_SHARE, coarsest
from tuner.compiler.binary import Binary, Compiled
from tuner.compiler.pipeline import COMPILE_DEADLINE_S, tir_of
from tuner.errors import InputError
from tuner.exporting.folder import replacing
from tuner.exporting.schedules import schedules_json
from tuner.frontend.example import example_inputs
from tuner.frontend.graph import Graph, IndexCheck, Step
from tuner.workers import Workers

WEIGHTS, SCHEDULES, SELF_CHECK = "weights.safetensors", "schedules.json", "self-check.npz"


@dataclass(frozen=True)
class _Winner:
    compiled: Compiled
    packed: dict[str, PackedWeight]
    stems: list[str]


class _Writer:
    def __init__(self, folder: Path, graph: Graph, gpu: Gpu) -> None:
        self.folder, self.graph, self.gpu = folder, graph, gpu
        self.suffix = ".hsaco" if gpu.arch.vendor == "amd" else ".cubin"
        self.files = {WEIGHTS: ""}
        self.weights: dict[str, Array] = {}
        self.launches: list[Launch] = []
        self.buffers: dict[str, BufferEntry] = {}
        self.names: dict[str, str] = {}
        for role, ports in (("input", graph.inputs), ("output", graph.outputs)):
            for name, port in ports.items():
                # An output that is an input passed through shares its name, and so its buffer.
                if name not in self.buffers:
                    self.buffers[name] = BufferEntry(port.dtype, list(port.shape), role)
                    self.names[port.buffer] = name

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).write_bytes(content)
        self.files[name] = hashlib.sha256(content).hexdigest()

    def write_kernel(self, stem: str, binary: Binary) -> None:
        self.write(stem + self.suffix, binary.code)
        if binary.llvm_ir:
            self.write(f"{stem}.ll", binary.llvm_ir.encode())

    def launch(self, stem: str, binary: Binary, task: str, names: dict[str, str]) -> Launch:
        return Launch(
            code_object=stem + self.suffix,
            kernel=binary.resources.kernel,
            grid=[binary.workgroups, 1, 1],
            block=[binary.threads, 1, 1],
            args=[names[name] for name in binary.args],
            writes=names[binary.writes],
            task=task,
            llvm_ir=f"{stem}.ll" if binary.llvm_ir else None,
            dynamic_lds_bytes=binary.dynamic_lds_bytes,
        )

    def winner(self, task: Task, trial: Trial, log: Log) -> _Winner:
        try:
            compiled = Compiled.from_bytes(log.binary(trial.binary_sha256 or ""))
        except (zlib.error, ValueError, LookupError, TypeError):
            compiled = None
        if not compiled or compiled.sha256 != trial.binary_sha256:
            raise InputError(f"the log is damaged: the code of {task.name} is not what was checked")
        strategy, name = STRATEGIES[trial.strategy], re.sub(r"\W", "_", task.name)
        stems = [f"{name}.{number}" for number in range(len(compiled.kernels))]
        for stem, binary in zip(stems, compiled.kernels, strict=True):
            self.write_kernel(stem, binary)
        packed = {w.buffer.name: w for w in strategy.weights(task, self.gpu, trial.knobs)}
        return _Winner(compiled, packed, stems)

    def declare(self, key: str, dtype: str, size: int, role: str) -> str:
        if key not in self.names:
            name = key
            while name in self.buffers:
                name += "_"
            self.names[key], self.buffers[name] = name, BufferEntry(dtype, [size], role)
        return self.names[key]

    def add_step(self, number: int, step: Step, winner: _Winner) -> None:
        buffers = step.task.buffers | {buffer.name: buffer for buffer in winner.compiled.workspaces}
        buffers |= {name: weight.buffer for name, weight in winner.packed.items()}
        constants, names = step.weights(), {}
        for name in dict.fromkeys(arg for kernel in winner.compiled.kernels for arg in kernel.args):
            buffer, key = buffers[name], step.buffers.get(name, f"step{number}.{name}")
            role = "weight" if buffer.constant else "intermediate"
            names[name] = self.declare(key, buffer.dtype, buffer.size, role)
            if buffer.constant:
                packed = winner.packed.get(name)
                array = pack_weight(packed, constants) if packed else constants[name]
                self.weights[names[name]] = np.ascontiguousarray(array)
        for stem, binary in zip(winner.stems, winner.compiled.kernels, strict=True):
            self.launches.append(self.launch(stem, binary, step.task.name, names))

    def index_check(self, check: IndexCheck) -> IndexCheckEntry:
        return IndexCheckEntry(
            buffer=self.names[check.buffer],
            low=check.low,
            high=check.high,
            inputs=list(check.inputs),
            layer=check.layer,
            extent=check.extent,
        )

    def write_self_check(self) -> None:
        """Raw bytes, since .npz has no bf16."""
        inputs, stream = example_inputs(self.graph), io.BytesIO()
        arrays = [*inputs.values(), *self.graph.evaluate(inputs).values()]
        np.savez(stream, *(np.frombuffer(array.tobytes(), np.uint8) for array in arrays))
        self.write(SELF_CHECK, stream.getvalue())


def _write_variant(
    staged: Path, graph: Graph, log: Log, run: Run, trials: dict[str, Trial], compilers: Workers
) -> None:
    gpu, ask = Gpu.from_json(run.setup.gpu), partial(compilers.call, deadline_s=COMPILE_DEADLINE_S)
    with ThreadPoolExecutor(compilers.size) as threads:
        texts = {
            task: threads.submit(
                ask, tir_of, task, gpu, trials[task.key].strategy, trials[task.key].knobs
            )
            for task in graph.tasks
        }
        writer = _Writer(staged, graph, gpu)
        winners = {task: writer.winner(task, trials[task.key], log) for task in graph.tasks}
        for number, step in enumerate(graph.steps):
            writer.add_step(number, step, winners[step.task])
        writer.write_self_check()
        writer.write(SCHEDULES, schedules_json(run, trials).encode())
        save_file(writer.weights, staged / WEIGHTS)
        for task, winner in winners.items():
            for stem, text in zip(winner.stems, texts[task].result(), strict=True):
                writer.write(f"{stem}.tir", text.encode())
        manifest = Manifest(
            format=FORMAT,
            arch=gpu.arch.name,
            gpu=gpu.name,
            measured=run.setup.measured,
            model_sha256=run.model_sha256,
            precision=graph.precision,
            inputs=list(graph.inputs),
            outputs=list(graph.outputs),
            buffers=writer.buffers,
            launches=writer.launches,
            weights=WEIGHTS,
            weights_crc32=checksums_of(staged / WEIGHTS),
            index_checks=[writer.index_check(check) for check in graph.index_checks],
            self_check=SELF_CHECK,
            tolerance=coarsest(SELF_CHECK_TOLERANCES, graph.dtypes),
            outliers=SENSITIVE_SHARE if run.options.get("kept_in_fp32") else graph.tipped_share,
            files=writer.files,
        )
        (staged / MANIFEST).write_text(manifest.to_json())
        # safetensors writes for its owner alone.
        (staged / WEIGHTS).chmod((staged / MANIFEST).stat().st_mode)


def write_bundle(
    folder: Path,
    graphs: Sequence[Graph],
    log: Log,
    run: Run,
    winners: dict[str, Trial],
    compilers: Workers,
) -> None:
    """Several graphs become a bundle each, in folders named after their inputs' shapes."""
    with replacing(folder) as staged:
        if len(graphs) == 1:
            _write_variant(staged, graphs[0], log, run, winners, compilers)
            return
        names = [_folder_name(graph) for graph in graphs]
        for name, graph in zip(names, graphs, strict=True):
            (staged / name).mkdir()
            _write_variant(staged / name, graph, log, run, winners, compilers)
        shutil.copy(staged / names[0] / SCHEDULES, staged)
        index = {"format": FORMAT, "arch": run.setup.arch, "variants": names, "files": [SCHEDULES]}
        (staged / MANIFEST).write_text(json.dumps(index, indent=1))


def _folder_name(graph: Graph) -> str:
    name = "_".join("x".join(map(str, port.shape)) or "scalar" for port in graph.inputs.values())
    return name if len(name) < 100 else f"{name[:80]}.{zlib.crc32(name.encode()):x}"

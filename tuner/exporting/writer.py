"""Writes a run's winners as a bundle: a variant for each graph, and one file of weights."""

import hashlib
import io
import json
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from gfxtune_runtime.arena import plan_arena
from gfxtune_runtime.manifest import (
    FORMAT,
    MANIFEST,
    SHARED_WEIGHTS,
    WEIGHTS,
    BufferEntry,
    Manifest,
)
from gfxtune_runtime.weights import checksums_of
from hwparams.gpu import Gpu
from logs.records import Run, Trial
from logs.store import Log
from strategies.tasks.task import Task
from tuner.checking.tolerances import SELF_CHECK_TOLERANCES, SENSITIVE_SHARE, coarsest
from tuner.compiler.pipeline import COMPILE_DEADLINE_S, tir_of
from tuner.exporting.c_source import c_files
from tuner.exporting.folder import replacing
from tuner.exporting.ownership import SCHEDULES, SELF_CHECK
from tuner.exporting.schedules import schedules_json
from tuner.exporting.variant import VariantWriter
from tuner.exporting.weights import DistinctWeights
from tuner.exporting.winners import Winner, winner_of
from tuner.frontend.example import example_inputs
from tuner.frontend.graph import Graph
from tuner.workers import Workers


def _folder_name(graph: Graph) -> str:
    name = "_".join("x".join(map(str, port.shape)) or "scalar" for port in graph.inputs.values())
    return name if len(name) < 100 else f"{name[:80]}.{zlib.crc32(name.encode()):x}"


def _self_check(graph: Graph) -> bytes:
    """Seeded inputs and their outputs as raw bytes, since .npz has no bf16."""
    inputs = example_inputs(graph)
    arrays = [*inputs.values(), *graph.evaluate(inputs).values()]
    content = io.BytesIO()
    np.savez(content, *(np.frombuffer(array.tobytes(), np.uint8) for array in arrays))
    return content.getvalue()


def _buffer_names(graphs: Sequence[Graph]) -> set[str]:
    ports = {name for graph in graphs for name in (*graph.inputs, *graph.outputs)}
    return ports.union(*(step.buffers.values() for graph in graphs for step in graph.steps))


class BundleWriter:
    """For one run. What does not depend on the winners is computed once for all its bundles."""

    def __init__(self, graphs: Sequence[Graph], log: Log, run: Run) -> None:
        self._graphs = graphs
        self._log = log
        self._run = run
        self._gpu = Gpu.from_json(run.setup.gpu)
        self._tasks = list(dict.fromkeys(task for graph in graphs for task in graph.tasks))
        self._has_subfolders = len(graphs) > 1

    @cached_property
    def _self_checks(self) -> list[bytes]:
        return [_self_check(graph) for graph in self._graphs]

    def write(self, folder: Path, trials: dict[str, Trial], compilers: Workers | None) -> None:
        """`trials` are the winners by their tasks' keys. Without `compilers` there is no TIR,
        which is only for people to read."""
        with replacing(folder) as staged, ExitStack() as stack:
            tirs = self._ask_for_tirs(trials, compilers, stack) if compilers else {}
            winners = {
                task: winner_of(task, trials[task.key], self._gpu, self._log)
                for task in self._tasks
            }
            schedules = schedules_json(self._run, trials).encode()
            weights = DistinctWeights(reserved=_buffer_names(self._graphs))
            variants = [self._variant(staged, graph, winners, weights) for graph in self._graphs]
            weights.save(staged / WEIGHTS)
            checksums = checksums_of(staged / WEIGHTS)
            manifests = {}
            for variant, self_check in zip(variants, self._self_checks, strict=True):
                variant.write(SELF_CHECK, self_check)
                variant.write(SCHEDULES, schedules)
                for task in filter(tirs.__contains__, variant.graph.tasks):
                    for stem, text in zip(winners[task].stems, tirs[task].result(), strict=True):
                        variant.write(f"{stem}.tir", text.encode())
                manifest = self._manifest(variant, weights.entries(), checksums)
                manifests[variant.folder.relative_to(staged)] = manifest
            c_sha256s = self._write_c_files(staged, manifests)
            for inner, manifest in manifests.items():
                if not self._has_subfolders:
                    manifest = replace(manifest, files=manifest.files | c_sha256s)
                (staged / inner / MANIFEST).write_text(manifest.to_json())
            if self._has_subfolders:
                (staged / SCHEDULES).write_bytes(schedules)
                (staged / MANIFEST).write_text(self._index(variants, c_sha256s))

    def _write_c_files(self, staged: Path, manifests: Mapping[Path, Manifest]) -> dict[str, str]:
        """Their hashes. They call HIP, so only a bundle for an AMD GPU has them."""
        sha256s = {}
        if self._gpu.arch.vendor == "amd":
            for name, content in c_files(staged, manifests).items():
                (staged / name).write_bytes(content)
                sha256s[name] = hashlib.sha256(content).hexdigest()
        return sha256s

    def _ask_for_tirs(
        self, trials: Mapping[str, Trial], compilers: Workers, stack: ExitStack
    ) -> dict[Task, Future[list[str]]]:
        """The workers print them while this process packs the weights."""
        threads = ThreadPoolExecutor(compilers.size)
        stack.callback(threads.shutdown, cancel_futures=True)
        ask = partial(compilers.call, tir_of, deadline_s=COMPILE_DEADLINE_S)
        tirs = {}
        for task in self._tasks:
            trial = trials[task.key]
            tirs[task] = threads.submit(ask, task, self._gpu, trial.strategy, trial.knobs)
        return tirs

    def _variant(
        self, staged: Path, graph: Graph, winners: Mapping[Task, Winner], weights: DistinctWeights
    ) -> VariantWriter:
        folder = staged
        if self._has_subfolders:
            folder = staged / _folder_name(graph)
            folder.mkdir()
        variant = VariantWriter(folder, graph, self._gpu, weights)
        for task in graph.tasks:
            variant.write_kernels(winners[task])
        for number, step in enumerate(graph.steps):
            variant.add_step(number, step, winners[step.task])
        return variant

    def _manifest(
        self, variant: VariantWriter, weights: dict[str, BufferEntry], checksums: list[int]
    ) -> Manifest:
        run, graph = self._run, variant.graph
        # Also the weights of other shapes, for programs that copy in all that the file holds.
        buffers = variant.buffers | weights
        checks = [variant.index_check(check) for check in graph.index_checks]
        weights_file = SHARED_WEIGHTS if self._has_subfolders else WEIGHTS
        return Manifest(
            format=FORMAT,
            arch=self._gpu.arch.name,
            gpu=self._gpu.name,
            measured=run.setup.measured,
            model_sha256=run.model_sha256,
            precision=graph.precision,
            inputs=list(graph.inputs),
            outputs=list(graph.outputs),
            buffers=buffers,
            launches=variant.launches,
            arena=plan_arena(buffers, variant.launches, [check.buffer for check in checks]),
            weights=weights_file,
            weights_crc32=checksums,
            index_checks=checks,
            self_check=SELF_CHECK,
            tolerance=coarsest(SELF_CHECK_TOLERANCES, graph.dtypes),
            outliers=SENSITIVE_SHARE if run.options.get("kept_in_fp32") else graph.tipped_share,
            files={weights_file: ""} | variant.sha256s,
        )

    def _index(self, variants: Sequence[VariantWriter], c_sha256s: dict[str, str]) -> str:
        """The manifest above the subfolders."""
        index = {
            "format": FORMAT,
            "arch": self._run.setup.arch,
            "variants": [variant.folder.name for variant in variants],
            "files": [SCHEDULES, WEIGHTS, *c_sha256s],
            "c_files": c_sha256s,
        }
        return json.dumps(index, indent=1)


def write_bundle(
    folder: Path,
    graphs: Sequence[Graph],
    log: Log,
    run: Run,
    winners: dict[str, Trial],
    compilers: Workers,
) -> None:
    BundleWriter(graphs, log, run).write(folder, winners, compilers)

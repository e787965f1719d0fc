"""The front end for an ONNX file, or a built-in model."""

from dataclasses import replace
from pathlib import Path

import onnx

from hwparams.gpu import Gpu
from tuner.choices import Choices
from tuner.errors import InputError
from tuner.frontend.cutting import cut_as_chosen
from tuner.frontend.example import failed_index_check
from tuner.frontend.graph import Graph
from tuner.frontend.interface import Checked, Findings, Model, Note
from tuner.frontend.onnx_model import bind_variants, fingerprint, is_builtin, open_model
from tuner.frontend.onnx_sample import fitted, with_sample_shapes
from tuner.frontend.pipeline import build_graph
from tuner.frontend.precision import lowered
from tuner.frontend.room import require_room
from tuner.frontend.sample import Sample
from tuner.frontend.source import Source, source_of
from tuner.frontend.verification import Verifier


def _lowered(imported: list[Graph], choices: Choices, findings: Findings) -> list[Graph]:
    return [lowered(graph, choices.precision, findings.kept_in_fp32) for graph in imported]


def _imported(model: onnx.ModelProto, choices: Choices, note: Note) -> tuple[Source, list[Graph]]:
    variants = bind_variants(model, choices.variants, note)
    source = source_of(model)
    return source, [build_graph(source, shapes) for shapes in variants]


def _check_sample(verifier: Verifier, imported: list[Graph], sample: Sample) -> None:
    """What it shows holds for the other shapes too, so it need have none of those."""
    alike = (g for g in imported if {n: p.shape for n, p in g.inputs.items()} == sample.shapes)
    graph = next(alike, None) or build_graph(verifier.source, sample.shapes)
    if check := failed_index_check(graph, sample.arrays):
        raise InputError(
            f"the sample's {', '.join(map(repr, check.inputs))} gives {check.layer} an index"
            f" outside its table of {check.extent}"
        )
    verifier.check(graph, sample.arrays)


class OnnxModel(Model):
    def __init__(self, path_or_name: str) -> None:
        self._proto = open_model(path_or_name)
        self.name = path_or_name if is_builtin(path_or_name) else str(Path(path_or_name).resolve())
        self.fingerprint = fingerprint(self._proto)

    @property
    def name_in_log(self) -> str:
        return self.name

    def checked(
        self, choices: Choices, known: Findings, sample: Sample | None, gpu: Gpu, note: Note
    ) -> Checked:
        model, choices, sample = cut_as_chosen(self._proto, choices, sample)
        if sample:
            sample = fitted(sample, model)
            choices = with_sample_shapes(choices, sample, model)
            known = replace(known, sample_sha256=sample.sha256)
        source, imported = _imported(model, choices, note)
        require_room(_lowered(imported, choices, known), gpu)  # before the checks run it
        verifier = Verifier(
            source, choices.precision, known.kept_in_fp32, note, gpu.arch.matrix_flushes_subnormals
        )
        if sample:
            _check_sample(verifier, imported, sample)
        for graph in imported:
            verifier.check(graph)
        findings = replace(known, kept_in_fp32=verifier.kept)
        return Checked(_lowered(imported, choices, findings), choices, findings)

    def unchecked(self, choices: Choices, findings: Findings) -> list[Graph]:
        model, choices, _ = cut_as_chosen(self._proto, choices, None)
        _, imported = _imported(model, choices, note=lambda _: None)
        return _lowered(imported, choices, findings)

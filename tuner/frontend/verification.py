"""Compares the graph that ships with the user's model, and keeps in fp32 what it must.

The graph runs once in NumPy, rounding where its kernels will. If it agrees with the model, that
is all. Otherwise it runs with no rounding: if that disagrees too, the import is wrong and the model
is refused. If not, the costliest roundings are dropped, a share at a time, until it agrees.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np
import onnx

from strategies.tasks.dtypes import Array
from strategies.tasks.index import volume
from strategies.tasks.task import Attention
from tuner.checking.tolerances import MODEL_TOLERANCES, coarsest
from tuner.errors import InputError
from tuner.frontend.blame import culprit
from tuner.frontend.example import example_inputs, examples_needed
from tuner.frontend.graph import Graph
from tuner.frontend.kept import Kept
from tuner.frontend.losses import Loss, run_watching_range, run_without_rounding
from tuner.frontend.onnx_model import bind_variants
from tuner.frontend.pipeline import build_graph
from tuner.frontend.precision import WIDE, lowered
from tuner.frontend.score_slices import MAX_WHOLE_ELEMENTS
from tuner.frontend.source import Source, source_of
from tuner.frontend.yardstick import Yardstick, with_scores_in_slices

MARGIN = 2 / 3
"""The share of a 16-bit tolerance that these inputs may use, since others will use more."""
CHAOTIC_SHARE = 1 / 16
"""Made-up inputs are harder than real ones: on random tokens, a language model gives a few rows
that any rounding changes entirely. So few results are no reason to double its weights."""
_SHARES_MENDED = 0.5, 0.75, 0.9, 0.98
"""Of the summed errors, one attempt after the other."""
_LAYERS_NAMED = 5
_SEEDED, _SAMPLE = "seeded inputs", "the sample"


def _listed(losses: Sequence[Loss]) -> str:
    layers = list(dict.fromkeys(loss.layer for loss in losses))
    more = f", and {len(layers) - _LAYERS_NAMED} more" if len(layers) > _LAYERS_NAMED else ""
    return ", ".join(layers[:_LAYERS_NAMED]) + more


def _remedy(losses: Iterable[Loss]) -> Kept:
    return reduce(or_, (loss.remedy for loss in losses), Kept())


def _worst_first(losses: list[Loss]) -> list[list[Loss]]:
    """Ever longer lists of the worst, and at last all."""
    if not losses:
        return []
    losses = sorted(losses, key=lambda loss: -loss.size)
    totals = np.cumsum([loss.size for loss in losses])
    counts = {int(np.searchsorted(totals, share * totals[-1])) + 1 for share in _SHARES_MENDED}
    return [losses[:count] for count in sorted({*counts, len(losses)})]


def _yardstick(source: Source, graph: Graph, inputs: Mapping[str, Array]) -> Yardstick:
    attentions = (task.body for task in graph.tasks if isinstance(task.body, Attention))
    if any(volume(body.scores.axes) > MAX_WHOLE_ELEMENTS for body in attentions):
        source = with_scores_in_slices(source, inputs)
    return Yardstick(source, inputs)


def _import_fault(
    yardstick: Yardstick, results: Mapping[str, Array], tolerance: float, outliers: float
) -> str | None:
    objection = yardstick.objection(results, tolerance, outliers)
    if (
        objection
        and yardstick.look_closer()
        and not yardstick.objection(results, tolerance, outliers)
    ):
        return None
    return objection


@dataclass
class Verifier:
    """Checks one model on one set of inputs after another, and collects what stays in fp32."""

    source: Source
    dtype: str | None = None
    kept: Kept = field(default_factory=Kept)
    note: Callable[[str], None] = lambda _: None
    flushes_subnormals: bool = False
    """Whether the GPU's matrix cores do, in 16-bit operands."""

    def _refusal(self, inputs: Mapping[str, Array], tolerance: float, fault: str) -> InputError:
        shapes = {name: array.shape for name, array in inputs.items()}

        def check_part(part: Source) -> None:
            graph = lowered(build_graph(part, shapes), WIDE)
            yardstick, results = _yardstick(part, graph, inputs), graph.evaluate(inputs)
            if fault := _import_fault(yardstick, results, tolerance, graph.tipped_share):
                raise InputError(fault)

        where = culprit(self.source, check_part)
        return InputError(f"the operator {where} would be computed wrongly: {fault}")

    def _run(self, graph: Graph, inputs: Mapping[str, Array], what: str) -> dict[str, Array]:
        """The outputs of what would ship, once nothing in it overflows."""
        while True:
            before = self.kept
            outputs = self._keep_overflows(graph, inputs, what)
            if self.kept == before:
                return outputs

    def _keep_overflows(
        self, graph: Graph, inputs: Mapping[str, Array], what: str
    ) -> dict[str, Array]:
        shipped = lowered(graph, self.dtype, self.kept)
        outputs, overflows = run_watching_range(shipped, inputs, self.flushes_subnormals)
        if overflows:
            self.kept |= _remedy(overflows)
            largest = max(loss.size for loss in overflows)
            self.note(
                f"kept in fp32, since values reach {largest:.3g} on {what}: {_listed(overflows)}"
            )
        return outputs

    def _note_if_unchecked(self, outputs: Mapping[str, Array], what: str) -> None:
        for name, output in outputs.items():
            if output.size and (output != output).all():
                self.note(
                    f"the model itself gives only NaN for {name!r} on {what}, so that checks"
                    " little: give inputs that suit it with --inputs"
                )

    def check(self, graph: Graph, sample: Mapping[str, Array] | None = None) -> None:
        """On the user's sample, or else on seeded inputs. `graph` is as imported. Raises
        InputError if no precision makes it right."""
        inputs, what = (example_inputs(graph), _SEEDED) if sample is None else (sample, _SAMPLE)
        dtypes = lowered(graph, self.dtype).dtypes
        tolerance = max(coarsest(MODEL_TOLERANCES, dtypes) * MARGIN, MODEL_TOLERANCES[WIDE])
        self._note_if_unchecked(self._check_on(graph, inputs, what, tolerance), what)
        if sample is None and not {"float16", "bfloat16"}.isdisjoint(dtypes):
            for seed in range(1, examples_needed(graph)):
                self._check_on(graph, example_inputs(graph, seed), what, tolerance)

    def _check_on(
        self, graph: Graph, inputs: Mapping[str, Array], what: str, tolerance: float
    ) -> dict[str, Array]:
        """Returns the outputs of what would ship."""
        yardstick, outliers = _yardstick(self.source, graph, inputs), graph.tipped_share
        outputs = self._run(graph, inputs, what)
        if not yardstick.objection(outputs, tolerance, outliers):
            return outputs
        shipped = lowered(graph, self.dtype, self.kept)
        exact, losses = run_without_rounding(shipped, inputs, self.flushes_subnormals)
        if fault := _import_fault(yardstick, exact, tolerance, outliers):
            raise self._refusal(inputs, tolerance, fault)
        mended: list[Loss] = []
        for is_last_resort in (False, True):
            if is_last_resort and what == _SEEDED:
                outliers = max(outliers, CHAOTIC_SHARE)
            done = mended
            for worst in _worst_first([x for x in losses if x.is_last_resort == is_last_resort]):
                if not yardstick.objection(outputs, tolerance, outliers):
                    break
                mended = done + worst
                self.kept |= _remedy(worst)
                outputs = self._run(graph, inputs, what)
        if fault := yardstick.objection(outputs, tolerance, outliers):
            raise InputError(f"fp32 cannot mend what 16 bits lose in {_listed(losses)}: {fault}")
        if mended:
            self.note(f"kept in fp32, since 16 bits lose too much on {what}: {_listed(mended)}")
        return outputs


def verified_graph(
    model: onnx.ModelProto,
    dtype: str | None = None,
    sample: Mapping[str, Array] | None = None,
    note: Callable[[str], None] = lambda _: None,
) -> Graph:
    """The graph that would ship, with the shapes that the model declares."""
    (shapes,) = bind_variants(model, [{}], note=lambda _: None)
    verifier = Verifier(source_of(model), dtype, note=note)
    graph = build_graph(verifier.source, shapes)
    verifier.check(graph, sample)
    return lowered(graph, dtype, verifier.kept)

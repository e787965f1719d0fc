"""ONNX's own operator cases through the product: tune, export, and run the AMD kernels on the CPU.

    python -m benchmarks.onnx_cases --target mi210 > docs/operators.md

Inputs that decide a shape, such as a Reshape's second, are bound as constants, as in a model.
Exits 1 if any case is computed wrongly.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import tuner
from hwparams.dtypes import DTYPES
from strategies.tasks.dtypes import Array
from tuner.frontend.onnx_model import opset_of
from tuner.frontend.operators import RUNTIME_OPERATORS, STANDARD_OPERATORS
from tuner.frontend.recurrent import MAX_STEPS
from tuner.frontend.verification import verified_graph

CASES_A_MODEL = 60
_BOUND_WHOLE = {"ConstantOfShape", "If", "Range"}
_BOUND_BUT_FIRST = {
    *("Dropout", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile"),
    *("CumSum", "OneHot", "TopK", "Trilu", "Unsqueeze", "Upsample"),
}

_ALWAYS_BOUND = {"sequence_lens"}
"""ONNX's reference ignores it, and checks these models where ONNX Runtime cannot run them."""
_RECURRENT = f"up to {MAX_STEPS} steps; Sigmoid, Tanh, Relu, LeakyRelu and HardSigmoid"
_SCATTER = "of several updates of one element the last counts; no `mean`"
_NOTES = {
    "Attention": "a mask of floats or booleans",
    "Cast": "[among the supported types, and through float64](models.md#types)",
    "CumSum": "a fixed axis",
    "Dropout": "not in training mode",
    "GRU": _RECURRENT,
    "GridSample": "floats",
    "If": "a condition that follows from constants and shapes",
    "LSTM": _RECURRENT,
    "Mod": "integers",
    "Not": "ONNX's cases are of opset 1",
    "OneHot": "a fixed depth",
    "Pow": "an integer base needs one fixed whole exponent",
    "RNN": _RECURRENT,
    "ScatterElements": _SCATTER,
    "ScatterND": _SCATTER,
    "TopK": "a fixed k; always sorted, and ties go to the earlier place",
    "com.microsoft.Attention": "no rotary embedding, shared buffer or 4-D mask",
    "com.microsoft.GroupQueryAttention": (
        "causal; no `position_ids`, sinks, norms, `query_seqlens` or quantised cache"
    ),
    "com.microsoft.MultiHeadAttention": "no packed inputs or shared buffer",
    "com.microsoft.RotaryEmbedding": "no packed batches",
    "com.microsoft.SkipLayerNormalization": "without its mean and deviation as outputs",
    "com.microsoft.SkipSimplifiedLayerNormalization": "without its deviation as an output",
    "SimplifiedLayerNormalization": "without its deviation as an output",
}
"""What a reader of the table should know of an operator's forms."""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: dict[str, Array]
    outputs: dict[str, Array]

    @property
    def operator(self) -> str:
        return str(self.model.graph.node[0].op_type)

    def is_met_by(self, results: Mapping[str, Array]) -> bool:
        """To ONNX's own tolerance in fp32, with room for our fp32 sums near zero."""
        for name, wanted in self.outputs.items():
            got, relative = results[name], 1e-3 if wanted.itemsize > 2 else 2e-2
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return False
            if wanted.dtype.kind in "iub":
                relative = 0
            if not np.allclose(got.astype("d"), wanted.astype("d"), relative, relative / 100, True):
                return False
        return True


def cases() -> Iterator[Case]:
    """Those of one supported operator, on tensors of supported types."""
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    for case in collected:
        if case.model is None or not case.data_sets or case.name.endswith("_expanded"):
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        node, *others = model.graph.node
        given, wanted = (
            [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
            for values in case.data_sets[0]
        )
        is_typed = all(str(getattr(x, "dtype", None)) in DTYPES for x in (*given, *wanted))
        if others or "_expanded" in case.name or node.op_type not in STANDARD_OPERATORS:
            continue
        if not is_typed or not all(isinstance(x, np.ndarray | np.generic) for x in given):
            continue
        inputs = {v.name: np.asarray(x) for v, x in zip(model.graph.input, given, strict=True)}
        binds_rest = node.op_type in _BOUND_BUT_FIRST or node.op_type.startswith("Reduce")
        first = 0 if node.op_type in _BOUND_WHOLE else 1 if binds_rest else len(inputs)
        bound = [name for n, name in enumerate(inputs) if n >= first or name in _ALWAYS_BOUND]
        for name in bound:
            model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
        for value in [value for value in model.graph.input if value.name in bound]:
            model.graph.input.remove(value)
        outputs = {v.name: np.asarray(x) for v, x in zip(model.graph.output, wanted, strict=True)}
        yield Case(case.name.removeprefix("test_"), model, inputs, outputs)


def refusal(case: Case) -> str | None:
    try:
        verified_graph(case.model)
    except tuner.InputError as error:
        return str(error)
    return None


def wrong_among(group: Sequence[Case], target: str) -> list[Case]:
    """Tunes them side by side, as one model."""
    whole = helper.make_model(onnx.GraphProto(name="cases"))
    whole.ir_version = group[0].model.ir_version
    whole.opset_import[0].version = opset_of(group[0].model)
    for case in group:
        whole.graph.MergeFrom(compose.add_prefix_graph(case.model.graph, f"{case.name}/"))
    with tempfile.TemporaryDirectory() as scratch:
        path, log, bundle = (Path(scratch, name) for name in ("cases.onnx", "log.db", "bundle"))
        onnx.save(whole, path)
        tuner.tune(path, target=target, trials=len(group), log=log)
        tuner.export(bundle, log=log)
        inputs = {f"{c.name}/{name}": x for c in group for name, x in c.inputs.items()}
        results = tuner.load(bundle, cpu=True)(**inputs)
    return [c for c in group if not c.is_met_by({n: results[f"{c.name}/{n}"] for n in c.outputs})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="mi210")
    target, everything = parser.parse_args().target, list(cases())
    refused = {case.name: why for case in everything if (why := refusal(case))}
    by_opset, wrong = defaultdict(list), list[Case]()
    for case in everything:
        if case.name not in refused:
            by_opset[opset_of(case.model)].append(case)
    for group in by_opset.values():
        for start in range(0, len(group), CASES_A_MODEL):
            wrong += wrong_among(group[start : start + CASES_A_MODEL], target)
    if wrong:
        sys.exit(f"computed wrongly: {', '.join(case.name for case in wrong)}")
    passed = Counter(case.operator for case in everything if case.name not in refused)
    print(
        "# Operators\n\n"
        f"Written by `python -m benchmarks.onnx_cases`, from the operator cases of ONNX"
        f" {onnx.__version__}\nthat use only [supported types](precision.md). Each was tuned"
        f" for `{target}`, exported and run with\n`run --cpu`: {passed.total()} pass,"
        f" {len(refused)} are refused before tuning, and none is computed wrongly.\n\n"
        "Any other operator is taken [on constants](models.md#operators).\n\n"
        "## ONNX's operators\n\n"
        "| operator | cases passed | cases refused | note |\n|---|---|---|---|"
    )
    turned_away = Counter(case.operator for case in everything if case.name in refused)
    for name in sorted(STANDARD_OPERATORS, key=str.lower):
        print(f"| {name} | {passed[name]} | {turned_away[name] or ''} | {_NOTES.get(name, '')} |")
    print(
        "\n## ONNX Runtime's operators\n\n"
        "ONNX has no cases for these. The tests compare them with ONNX Runtime.\n\n"
        "| operator | note |\n|---|---|"
    )
    for name in sorted(RUNTIME_OPERATORS, key=str.lower):
        print(f"| {name} | {_NOTES.get(name, '')} |")
    print("\n## Refused cases\n\n| message | cases |\n|---|---|")
    by_reason = defaultdict(list)
    for name, why in refused.items():
        by_reason[why.partition(". The nodes")[0].removeprefix("unsupported operators: ")].append(
            name
        )
    for why, names in sorted(by_reason.items()):
        print(f"| {why} | {', '.join(names)} |")


if __name__ == "__main__":
    main()

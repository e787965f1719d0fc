"""Guards against a model that is imported wrongly, by running it both ways before tuning."""

from collections.abc import Mapping

import numpy as np
import onnx

from strategies.tasks.dtypes import Array
from tuner.errors import InputError
from tuner.frontend.graph import Graph
from tuner.measure.checking import model_mismatch, model_tolerance

_QUIET = 4


class MismatchError(InputError):
    """The imported graph does not compute what the model does."""


def _onnx_runtime(model: bytes | str, inputs: Mapping[str, Array]) -> list[Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _QUIET
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    runner = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return list(runner.run(None, dict(inputs)))


def _onnx_reference(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return list(map(np.asarray, ReferenceEvaluator(model).run(None, dict(inputs))))


def verify(model: onnx.ModelProto, graph: Graph, file: str | None = None) -> None:
    (inputs, outputs), judge = graph.example, "ONNX Runtime"
    # Their exceptions share no base class.
    try:
        references = _onnx_runtime(file or model.SerializeToString(), inputs)
    except Exception as error:
        references, reason = [], str(error).partition("\n")[0][:200]
    # ONNX's own evaluator is slower. But it has what ONNX Runtime lacks, such as most bf16
    # operators, and the last word on shapes.
    if [array.shape for array in references] != [array.shape for array in outputs.values()]:
        try:
            references, judge = _onnx_reference(model, inputs), "ONNX's reference"
        except Exception as error:
            if not references:
                raise InputError(
                    "the import of this model cannot be checked, since neither ONNX's reference"
                    f" nor ONNX Runtime runs it: {reason}"
                ) from error
    for (name, ours), theirs in zip(outputs.items(), references, strict=True):
        if mismatch := model_mismatch(ours, theirs, model_tolerance(graph.dtypes)):
            raise MismatchError(f"the output {name!r} differs from that of {judge} ({mismatch})")

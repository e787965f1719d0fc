"""Operators that TVM's importer lacks or gets wrong, written out in ones that it gets right."""

from collections.abc import Callable

import numpy as np
from onnx import helper, inliner

from tuner.frontend import (
    arithmetic,
    attention_operators,
    lookups,
    normalisations,
    pooling,
    ranking,
    rotary,
    runtime_fusions,
    scatters,
)
from tuner.frontend.arithmetic import is_on_floats, is_on_integers
from tuner.frontend.einsum import einsum
from tuner.frontend.grid_sample import grid_sample
from tuner.frontend.nodes import operator_of
from tuner.frontend.recurrent import recurrent
from tuner.frontend.resize import resize
from tuner.frontend.running_sums import cumulative_sum
from tuner.frontend.site import Site

Expansion = Callable[[Site], None]


def _as_defined(site: Site) -> None:
    """By the function that the ONNX standard gives for it."""
    node = site.node
    inputs = [helper.make_value_info(name, site.types[name]) for name in node.input if name]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "", inputs, outputs),
        opset_imports=[helper.make_opsetid("", site.opset)],
    )
    body = inliner.inline_selected_functions(model, [("", node.op_type)], False, True).graph.node
    if any(part.op_type == node.op_type for part in body):
        raise site.refusal(f"these attributes in opset {site.opset}")
    names = {name: name for name in ("", *node.input, *node.output)}
    for part in body:
        for listed in (part.input, part.output):
            listed[:] = [names.setdefault(name, site.fresh_name()) for name in listed]
        site.graph.add(part)


def _additions(site: Site) -> None:
    total = site.input(0)
    for term in site.node.input[1:]:
        total = site.emit("Add", total, term)
    site.finish(total)


def _dropout(site: Site) -> None:
    if site.value(2, "a training mode") and site.value(1, "a ratio") != 0:
        raise site.refusal("training_mode: export the model for inference")
    site.finish(x := site.input(0))
    if any(site.node.output[1:]):
        kept = np.ones((), bool if site.opset >= 10 else site.dtype(x))
        site.emit("Expand", kept, np.array(site.shape(x), np.int64), out=site.node.output[1])


def _concat(site: Site) -> None:
    parts = [name for name in site.node.input if not site.is_empty(name)]
    site.emit("Concat", *parts, out=site.node.output[0], **site.attributes)


def _axes_as_a_vector(site: Site) -> None:
    axes = site.emit("Reshape", site.input(1), [-1])
    site.emit(site.node.op_type, site.input(0), axes, out=site.node.output[0], **site.attributes)


def _slice_by_inputs(site: Site) -> None:
    """Before opset 10, the bounds are attributes."""
    bounds = [
        site.attributes[name] for name in ("starts", "ends", "axes") if name in site.attributes
    ]
    site.emit("Slice", site.input(0), *bounds, out=site.node.output[0])


def _starts_and_steps(site: Site) -> tuple[np.ndarray, np.ndarray]:
    """Of a Slice: as given, and held to the extents of their axes."""
    starts, axes, steps = (site.value(n, "bounds") for n in (1, 3, 4))
    given = np.array([starts, steps], np.int64)
    extents = np.take(site.shape(site.input(0)), range(given.shape[1]) if axes is None else axes)
    return given, given.clip(-extents, extents)


def _overshoots(site: Site) -> bool:
    has_steps = bool(site.input(4)) and site.rank(site.input(0)) is not None
    return has_steps and not np.array_equal(*_starts_and_steps(site))


def _slice_within_extents(site: Site) -> None:
    """TVM loses elements if a step overflows, or if a backward slice starts before the first."""
    _, (starts, steps) = _starts_and_steps(site)
    x, _, ends, axes, _ = site.node.input
    ends, axes = (name and site.cast(name, np.int64) for name in (ends, axes))
    site.emit("Slice", x, starts, ends, axes, steps, out=site.node.output[0])


def _split_as_slices(site: Site) -> None:
    axis, start = site.attributes.get("axis", 0), 0
    for out in site.node.output:
        end = start + site.shape(out)[axis]
        site.emit("Slice", site.input(0), [start], [end], [axis], out=out)
        start = end


def _padding_by_table(site: Site) -> None:
    """Cropping comes first, so what is cropped is neither reflected nor wrapped."""
    x, shape = site.input(0), site.shape(site.input(0))
    pads, axes = _pads(site), site.value(3, "axes")
    for axis, pair in zip(range(len(shape)) if axes is None else axes, pads.T, strict=True):
        kept = np.arange(-min(pair[0], 0), shape[axis] + min(pair[1], 0))
        if pair.any():
            places = np.pad(kept, pair.clip(0), site.text("mode", "constant"))  # type: ignore[call-overload]
            x = site.emit("Gather", x, places, axis=int(axis))
    site.finish(x)


def _has_a_varying_value(site: Site) -> bool:
    return bool(site.input(2)) and site.constant(site.input(2)) is None


def _padding_by_an_input(site: Site) -> None:
    x, pads, value, *axes = site.node.input
    everywhere = site.emit("Expand", np.True_, np.array(site.shape(x), np.int64))
    inside, padded = (site.emit("Pad", data, pads, "", *axes) for data in (everywhere, x))
    site.finish(site.emit("Where", inside, padded, value))


def _pads(site: Site) -> np.ndarray:
    return np.asarray(site.attributes.get("pads") or site.value(1, "pads")).reshape(2, -1)


def _explicit_transposed_padding(site: Site) -> None:
    given, mode = dict(site.attributes), site.text("auto_pad", "NOTSET")
    extents, kernel = (np.array(site.shape(site.input(n))[2:]) for n in (0, 1))
    strides, dilations = (np.array(given.get(name, 1)) for name in ("strides", "dilations"))
    full = strides * (extents - 1) + (kernel - 1) * dilations + 1
    wanted = np.array(given.pop("output_shape", extents * strides)[-len(extents) :])
    excess = (full + given.get("output_padding", 0) - wanted).clip(0)
    before = (excess + (mode != "SAME_UPPER")) // 2
    after = full - before - wanted
    given.pop("auto_pad", None)
    given["pads"] = [*before.tolist(), *after.clip(0).tolist()]
    given["output_padding"] = (-after).clip(0).tolist()
    site.emit("ConvTranspose", *site.node.input, out=site.node.output[0], **given)


def _space_to_depth(site: Site) -> None:
    (batch, channels, height, width), size = site.shape(site.input(0)), site.attributes["blocksize"]
    height, width = height // size, width // size
    blocks = site.emit("Reshape", site.input(0), [batch, channels, height, size, width, size])
    moved = site.emit("Transpose", blocks, perm=[0, 1, 3, 5, 2, 4])
    site.emit("Reshape", moved, [batch, -1, height, width], out=site.node.output[0])


def _for_arithmetic(site: Site) -> Expansion | None:
    node = site.node
    match node.op_type:
        case "Sum":
            return _additions
        case "Add" | "Sub" | "Mul" | "Div" if arithmetic.has_scalar_zero(site):
            return arithmetic.with_zero_as_a_vector
        case "Mod" if is_on_floats(site):
            raise site.refusal("floats")
        case "Sign":
            return arithmetic.sign
        case "LeakyRelu" if site.attributes.get("alpha") == 0:
            return arithmetic.leaky_relu
        case "PRelu" if is_on_integers(site) or site.rank(site.input(0)) == 0:
            return arithmetic.leaky_relu
        case "Celu":
            return arithmetic.celu
        case "Swish":
            return _as_defined
        case "ThresholdedRelu":
            return arithmetic.thresholded_relu
        case "Clip" if arithmetic.lacks_a_bound(site) and is_on_floats(site):
            return arithmetic.clip_to_finite
        case "Cast" | "CastLike" if arithmetic.casts_to_a_narrow_integer(site):
            return arithmetic.cast_through_int64
        case "Pow" if len(set(map(site.dtype, node.input))) > 1 or is_on_integers(site):
            return arithmetic.power
        case "MatMul" if is_on_integers(site):
            return arithmetic.integer_matmul
        case "Gemm" if site.is_empty(node.input[0]) or site.rank(node.input[0]) not in (2, None):
            return _as_defined
        case "ConvTranspose" if "output_shape" in site.attributes or site.text(
            "auto_pad", ""
        ).startswith("SAME"):
            return _explicit_transposed_padding
    return None


def _for_reductions(site: Site) -> Expansion | None:
    match site.node.op_type:
        case "ReduceL1" | "ReduceL2" | "ReduceSumSquare" if arithmetic.reduces_no_axis(site):
            return arithmetic.sum_of_one_term
        case "ReduceL2" | "ReduceLogSum" if is_on_integers(site):
            raise site.refusal("integers")
        case "ReduceLogSum":
            return arithmetic.log_of_sum
        case "ReduceMean" if site.is_one_of(site.input(0), "int32"):
            return arithmetic.reduced_in_int64
        case "ReduceMax" | "ReduceMin" if site.is_one_of(site.input(0), "bool"):
            return arithmetic.reduced_in_int64
        case "AveragePool" if not pooling.is_plain(site):
            return pooling.average_pool
        case "MaxPool" if not pooling.is_plain(site):
            return pooling.max_pool
        case "BatchNormalization" if site.attributes.get("training_mode"):
            return normalisations.norm_by_the_batch
        case "BatchNormalization" if site.rank(site.input(0)) == 1 or not site.attributes.get(
            "spatial", 1
        ):
            return normalisations.batch_norm_by_element
        case "LayerNormalization" if not normalisations.is_plain_layer_norm(site):
            return normalisations.layer_norm
        case "GroupNormalization":
            return normalisations.group_norm
        case "MeanVarianceNormalization":
            return normalisations.mean_variance_norm
    return None


def _for_moves(site: Site) -> Expansion | None:
    node = site.node
    match node.op_type:
        case "Resize" | "Upsample":
            return resize
        case "Squeeze" | "Unsqueeze" if site.rank(site.input(1)) == 0:
            return _axes_as_a_vector
        case "Dropout":
            return _dropout
        case "Concat" if any(site.is_empty(name) for name in node.input):
            return _concat
        case "Split" if any(site.is_empty(name) for name in node.output):
            return _split_as_slices
        case "Slice" if "starts" in site.attributes:
            return _slice_by_inputs
        case "Slice" if _overshoots(site):
            return _slice_within_extents
        case "Pad" if site.text("mode", "constant") != "constant":
            is_plain = _pads(site).min() >= 0 and not _has_a_varying_value(site)
            return None if is_plain else _padding_by_table
        case "Pad" if _has_a_varying_value(site):
            return _padding_by_an_input
        case "SpaceToDepth" if site.text("mode", "DCR") == "CRD":
            return _space_to_depth
    return None


_IN_EVERY_FORM: dict[str, Expansion] = {
    "Attention": attention_operators.attention,
    "CumSum": cumulative_sum,
    "Einsum": einsum,
    "GRU": recurrent,
    "GatherElements": lookups.gather_elements,
    "GatherND": lookups.gather_slices,
    "GridSample": grid_sample,
    "IsInf": arithmetic.is_infinite,
    "LSTM": recurrent,
    "OneHot": lookups.one_hot,
    "RMSNormalization": normalisations.root_mean_square_norm,
    "RNN": recurrent,
    "RotaryEmbedding": rotary.rotary_embedding,
    "Scatter": scatters.scatter_elements,
    "ScatterElements": scatters.scatter_elements,
    "ScatterND": scatters.scatter_slices,
    "SimplifiedLayerNormalization": runtime_fusions.simplified_norm,
    "TensorScatter": scatters.tensor_scatter,
    "TopK": ranking.top_k,
    "com.microsoft.Attention": attention_operators.projecting_attention,
    "com.microsoft.BiasGelu": runtime_fusions.gelu,
    "com.microsoft.EmbedLayerNormalization": runtime_fusions.embedding_norm,
    "com.microsoft.FastGelu": runtime_fusions.gelu,
    "com.microsoft.FusedConv": runtime_fusions.with_activation,
    "com.microsoft.FusedGemm": runtime_fusions.with_activation,
    "com.microsoft.FusedMatMul": runtime_fusions.fused_matmul,
    "com.microsoft.Gelu": runtime_fusions.gelu,
    "com.microsoft.GroupQueryAttention": attention_operators.group_query_attention,
    "com.microsoft.MultiHeadAttention": attention_operators.multi_head_attention,
    "com.microsoft.QuickGelu": runtime_fusions.quick_gelu,
    "com.microsoft.RotaryEmbedding": rotary.runtime_rotary_embedding,
    "com.microsoft.SkipLayerNormalization": runtime_fusions.skip_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": runtime_fusions.skip_norm,
}


def expansion_for(site: Site) -> Expansion | None:
    """None for a node that the importer can take as it is."""
    always = _IN_EVERY_FORM.get(operator_of(site.node))
    return always or _for_arithmetic(site) or _for_reductions(site) or _for_moves(site)

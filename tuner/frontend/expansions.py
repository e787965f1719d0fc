"""Operators that TVM's importer lacks or gets wrong, written out in ones that it gets right."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper, inliner

from strategies.tasks.index import dense_strides
from tuner.frontend import pooling
from tuner.frontend.operators import ONLY_AS_DEFINED
from tuner.frontend.resize import resize
from tuner.frontend.site import Site, along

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
        site.add(part)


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


def _from_the_start(site: Site, indices: str, extent: int) -> str:
    indices = site.cast(indices, np.int64)
    wrapped = site.emit("Add", indices, np.int64(extent))
    return site.emit("Where", site.emit("Less", indices, np.int64(0)), wrapped, indices)


def _gather_elements(site: Site) -> None:
    data, indices = site.node.input
    shape, axis = site.shape(data), site.attributes.get("axis", 0)
    strides, rank = dense_strides(shape), len(shape)
    places = site.emit("Mul", _from_the_start(site, indices, shape[axis]), np.int64(strides[axis]))
    for other, extent in enumerate(site.shape(indices)):
        if other != axis % rank:
            places = site.emit(
                "Add", places, along(other, rank, np.arange(extent) * strides[other])
            )
    site.emit("Gather", site.emit("Reshape", data, [-1]), places, out=site.node.output[0])


def _gather_slices(site: Site) -> None:
    data, indices = site.node.input
    shape, (*outer, depth) = site.shape(data), site.shape(indices)
    batch = site.attributes.get("batch_dims", 0)
    places: Any = np.arange(math.prod(shape[:batch])).reshape(
        shape[:batch] + [1] * (len(outer) - batch)
    )
    for position, extent in enumerate(shape[batch : batch + depth]):
        coordinate = site.emit("Gather", indices, np.int64(position), axis=len(outer))
        places = site.emit("Mul", places, np.int64(extent))
        places = site.emit("Add", places, _from_the_start(site, coordinate, extent))
    slices = site.emit("Reshape", data, [-1, *shape[batch + depth :]])
    site.emit("Gather", slices, places, out=site.node.output[0])


def _power(site: Site) -> None:
    base, exponent = site.node.input
    if (dtype := site.dtype(base)).kind in "iu":
        raise site.refusal("an integer base")
    site.emit("Pow", base, site.cast(exponent, dtype), out=site.node.output[0])


def _in_fp32(site: Site) -> None:
    x, dtype = site.input(0), site.dtype(site.input(0))
    wide = site.emit(site.node.op_type, site.cast(x, np.float32), **site.attributes)
    site.cast(wide, dtype, out=site.node.output[0])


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


def _mean(site: Site, x: str, axes: np.ndarray) -> str:
    if site.opset >= 18:
        return site.emit("ReduceMean", x, axes)
    return site.emit("ReduceMean", x, axes=axes.tolist())


def _norm_by_the_batch(site: Site) -> None:
    """Training mode, in which the batch's own statistics count."""
    x, gain, shift, *running = site.node.input
    axes, momentum = (
        np.delete(np.arange(len(site.shape(x))), 1),
        site.attributes.get("momentum", 0.9),
    )
    centred = site.emit("Sub", x, mean := _mean(site, x, axes))
    variance = _mean(site, site.emit("Mul", centred, centred), axes)
    own = [site.emit("Reshape", statistic, [-1]) for statistic in (mean, variance)]
    epsilon = site.attributes.get("epsilon", 1e-5)
    site.emit(site.node.op_type, x, gain, shift, *own, out=site.node.output[0], epsilon=epsilon)
    for out, *pair in zip(site.node.output[1:], running, own, strict=False):
        shares = np.array([momentum, 1 - momentum], site.dtype(pair[0]))
        site.emit("Add", *map(site.emit, ["Mul"] * 2, pair, shares), out=out)


def _root_mean_square_norm(site: Site) -> None:
    x, scale = site.node.input
    shape, axis = site.shape(x), site.attributes.get("axis", -1)
    wide, axes = site.cast(x, np.float32), np.arange(len(shape))[axis:]
    mean = _mean(site, site.emit("Mul", wide, wide), axes)
    mean = site.emit("Add", mean, np.float32(site.attributes.get("epsilon", 1e-5)))
    normalised = site.cast(site.emit("Div", wide, site.emit("Sqrt", mean)), site.dtype(scale))
    site.emit("Mul", normalised, scale, out=site.node.output[0])


def expansion_for(site: Site) -> Expansion | None:
    """None for a node that the importer can take as it is."""
    node = site.node
    match node.op_type:
        case "Resize" | "Upsample":
            return resize
        case "Sum":
            return _additions
        case "Squeeze" | "Unsqueeze" if site.rank(site.input(1)) == 0:
            return _axes_as_a_vector
        case "GatherElements":
            return _gather_elements
        case "GatherND":
            return _gather_slices
        case "Dropout":
            return _dropout
        case "RMSNormalization":
            return _root_mean_square_norm
        case "BatchNormalization" if site.attributes.get("training_mode"):
            return _norm_by_the_batch
        case "AveragePool" if not pooling.is_plain(site):
            return pooling.average_pool
        case "MaxPool" if not pooling.is_plain(site):
            return pooling.max_pool
        case "Concat" if any(site.is_empty(name) for name in node.input):
            return _concat
        case "Pow" if (
            len(dtypes := set(map(site.dtype, node.input))) > 1 or dtypes.pop().kind == "i"
        ):
            return _power
        case "LRN" | "Elu" | "Selu" if site.dtype(site.input(0)) != np.float32:
            return _in_fp32
        case "Pad" if site.text("mode", "constant") != "constant" and _pads(site).min() < 0:
            return _padding_by_table
        case "SpaceToDepth" if site.text("mode", "DCR") == "CRD":
            return _space_to_depth
        case "LayerNormalization" if any(node.output[1:]):
            return _as_defined
        case "ConvTranspose" if "output_shape" in site.attributes or site.text(
            "auto_pad", ""
        ).startswith("SAME"):
            return _explicit_transposed_padding
        case "Gemm" if site.is_empty(node.input[0]) or site.rank(node.input[0]) not in (2, None):
            return _as_defined
    return _as_defined if node.op_type in ONLY_AS_DEFINED else None

"""Arithmetic on the types and the values that TVM's importer lacks or gets wrong."""

from functools import reduce
from typing import Any

import numpy as np

from strategies.tasks.dtypes import Array
from tuner.frontend.site import Site

MAX_INTEGER_EXPONENT = 63
_NARROW_INTEGERS = "int32", "int16", "int8", "uint8"


def is_on_floats(site: Site) -> bool:
    return site.is_one_of(site.input(0), "float32")


def is_on_integers(site: Site) -> bool:
    return site.is_one_of(site.input(0), "int64", *_NARROW_INTEGERS)


def _like_input(site: Site, value: Any) -> Any:
    return np.array(value).astype(site.dtype(site.input(0)))


def _result_shape(site: Site) -> Array:
    return np.array(site.shape(site.node.output[0]), np.int64)


def has_scalar_zero(site: Site) -> bool:
    scalars = (site.constant(name) for name in site.node.input if site.rank(name) == 0)
    is_static = site.rank(site.node.output[0]) is not None
    return is_static and is_on_floats(site) and any(scalar == 0 for scalar in scalars)


def with_zero_as_a_vector(site: Site) -> None:
    """TVM folds a scalar: x * 0 would be 0 even for a NaN, and x / 0 an error."""
    operands = [site.emit("Reshape", name, site.shape(name) or [1]) for name in site.node.input]
    result = site.emit(site.node.op_type, *operands)
    site.emit("Reshape", result, _result_shape(site), out=site.node.output[0])


def sign(site: Site) -> None:
    """Keeps a NaN."""
    x, zero = site.input(0), _like_input(site, 0)
    rest = site.emit(
        "Where", site.emit("Less", x, zero), _like_input(site, -1), site.emit("Abs", x)
    )
    site.finish(site.emit("Where", site.emit("Greater", x, zero), _like_input(site, 1), rest))


def is_infinite(site: Site) -> None:
    x, ends = site.input(0), {"detect_negative": -np.inf, "detect_positive": np.inf}
    found = site.emit("Expand", np.False_, _result_shape(site))
    for attribute, end in ends.items():
        if site.attributes.get(attribute, 1):
            found = site.emit("Or", found, site.emit("Equal", x, np.float32(end)))
    site.finish(found)


def leaky_relu(site: Site) -> None:
    """PRelu too, whose slope is its second input."""
    x, zero = site.input(0), _like_input(site, 0)
    sloped = site.emit("Mul", x, site.input(1) or _like_input(site, site.attributes["alpha"]))
    site.finish(site.emit("Where", site.emit("Less", x, zero), sloped, x))


def celu(site: Site) -> None:
    x, alpha = site.input(0), _like_input(site, site.attributes.get("alpha", 1))
    curve = site.emit("Sub", site.emit("Exp", site.emit("Div", x, alpha)), _like_input(site, 1))
    is_negative = site.emit("Less", x, _like_input(site, 0))
    site.finish(site.emit("Where", is_negative, site.emit("Mul", curve, alpha), x))


def thresholded_relu(site: Site) -> None:
    x, threshold = site.input(0), _like_input(site, site.attributes.get("alpha", 1))
    site.finish(site.emit("Where", site.emit("Greater", x, threshold), x, _like_input(site, 0)))


def lacks_a_bound(site: Site) -> bool:
    return len({"min", "max"} & set(site.attributes)) + sum(map(bool, site.node.input[1:])) < 2


def clip_to_finite(site: Site) -> None:
    """A bound that is left out is the type's largest number, so no infinity passes."""
    x, largest = site.input(0), np.nextafter(_like_input(site, np.inf), _like_input(site, 0))
    if site.opset < 11:
        bounds: dict[str, Any] = {"min": -float(largest), "max": float(largest)} | site.attributes
        site.finish(site.emit("Clip", x, **bounds))
    else:
        site.finish(site.emit("Clip", x, site.input(1) or -largest, site.input(2) or largest))


def casts_to_a_narrow_integer(site: Site) -> bool:
    return is_on_floats(site) and site.is_one_of(site.node.output[0], *_NARROW_INTEGERS)


def cast_through_int64(site: Site) -> None:
    wide = site.cast(site.input(0), np.int64)
    site.cast(wide, site.dtype(site.node.output[0]), out=site.node.output[0])


def power(site: Site) -> None:
    base, exponent = site.node.input
    if is_on_floats(site):
        site.finish(site.emit("Pow", base, site.cast(exponent, site.dtype(base))))
        return
    times = site.constant(exponent)
    if times is None or times.size != 1 or times.item() not in range(MAX_INTEGER_EXPONENT + 1):
        raise site.refusal("an integer base, unless the exponent is one fixed whole number")
    ones = site.emit("Expand", _like_input(site, 1), _result_shape(site))
    site.finish(reduce(lambda x, _: site.emit("Mul", x, base), range(int(times.item())), ones))


def integer_matmul(site: Site) -> None:
    """As a sum of products, since the tiled kernels take only floats."""
    left, right = site.node.input
    rows = site.emit("Reshape", left, [*site.shape(left), 1])
    *batch, depth, width = site.shape(right) + [1] * (site.rank(right) == 1)
    columns = site.emit("Reshape", right, [*batch, 1, depth, width])
    sums = site.reduce("ReduceSum", site.emit("Mul", rows, columns), [-2])
    site.finish(site.emit("Reshape", sums, _result_shape(site)))


def reduced_in_int64(site: Site) -> None:
    x, *axes = site.node.input
    wide = site.emit(site.node.op_type, site.cast(x, np.int64), *axes, **site.attributes)
    site.cast(wide, site.dtype(x), out=site.node.output[0])


def reduces_no_axis(site: Site) -> bool:
    return bool(site.attributes.get("noop_with_empty_axes")) and site.value(1, "axes") is None


def sum_of_one_term(site: Site) -> None:
    x = site.input(0)
    is_square = site.node.op_type == "ReduceSumSquare"
    site.finish(site.emit("Mul", x, x) if is_square else site.emit("Abs", x))


def log_of_sum(site: Site) -> None:
    x = site.input(0)
    if reduces_no_axis(site):
        total = x
    else:
        axes = site.attributes.get("axes") or site.value(1, "axes")
        axes = range(len(site.shape(x))) if axes is None else np.ravel(axes)
        total = site.reduce("ReduceSum", x, axes, site.attributes.get("keepdims", 1))
    site.finish(site.emit("Log", total))

"""Normalisations in the forms that TVM's importer lacks."""

from collections.abc import Iterable

import numpy as np

from tuner.frontend.site import Site

_EPSILON = 1e-5
_MEAN_VARIANCE_EPSILON = 1e-9
"""ONNX adds it to MeanVarianceNormalization's deviation."""


def _moments(site: Site, x: str, axes: Iterable[int]) -> tuple[str, str, str]:
    """The mean, `x` less the mean, and the variance. ONNX's own definitions subtract the squared
    mean from the mean square, which leaves only noise where the mean is large."""
    mean = site.reduce("ReduceMean", x, axes)
    centred = site.emit("Sub", x, mean)
    return mean, centred, site.reduce("ReduceMean", site.emit("Mul", centred, centred), axes)


def _deviation(site: Site, variance: str) -> str:
    epsilon = np.float32(site.attributes.get("epsilon", _EPSILON))
    return site.emit("Sqrt", site.emit("Add", variance, epsilon))


def _last_axes(site: Site) -> list[int]:
    return list(range(len(site.shape(site.input(0)))))[site.attributes.get("axis", -1) :]


def _finish_scaled(site: Site, normalised: str, gain: str, shift: str) -> None:
    scaled = site.emit("Mul", normalised, gain)
    site.finish(site.emit("Add", scaled, shift) if shift else scaled)


def norm_by_the_batch(site: Site) -> None:
    """Training mode, in which the batch's own statistics count."""
    x, gain, shift, *running = site.node.input
    mean, _, variance = _moments(site, x, [0, *range(2, len(site.shape(x)))])
    own = [site.emit("Reshape", statistic, [-1]) for statistic in (mean, variance)]
    epsilon = site.attributes.get("epsilon", _EPSILON)
    site.emit(site.node.op_type, x, gain, shift, *own, out=site.node.output[0], epsilon=epsilon)
    momentum = site.attributes.get("momentum", 0.9)
    for out, *pair in zip(site.node.output[1:], running, own, strict=False):
        shares = np.array([momentum, 1 - momentum], site.dtype(pair[0]))
        site.emit("Add", *map(site.emit, ["Mul"] * 2, pair, shares), out=out)


def batch_norm_by_element(site: Site) -> None:
    """With statistics that broadcast as they are: those of `spatial=0`, or of a vector."""
    x, mean, variance = map(site.input, (0, 3, 4))
    normalised = site.emit("Div", site.emit("Sub", x, mean), _deviation(site, variance))
    _finish_scaled(site, normalised, site.input(1), site.input(2))


def is_plain_layer_norm(site: Site) -> bool:
    if site.rank(site.input(0)) is None:
        return True
    normalised = site.shape(site.input(0))[site.attributes.get("axis", -1) :]
    fits = all(site.shape(name) == normalised for name in site.node.input[1:] if name)
    return fits and not any(site.node.output[1:])


def layer_norm(site: Site) -> None:
    mean, centred, variance = _moments(site, site.input(0), _last_axes(site))
    deviation = _deviation(site, variance)
    _finish_scaled(site, site.emit("Div", centred, deviation), site.input(1), site.input(2))
    statistics = mean, site.emit("Reciprocal", deviation)
    for out, statistic in zip(site.node.output[1:], statistics, strict=False):
        if out:
            site.emit("Identity", statistic, out=out)


def group_norm(site: Site) -> None:
    """The gain and the shift are per group before opset 21, and per channel from then on."""
    x, *factors = site.node.input
    shape, groups = site.shape(x), site.attributes["num_groups"]
    rows = site.emit("Reshape", x, [shape[0], groups, -1])
    _, centred, variance = _moments(site, rows, [2])
    normalised = site.emit("Reshape", site.emit("Div", centred, _deviation(site, variance)), shape)

    def per_channel(factor: str) -> str:
        by_group = site.emit("Reshape", factor, [groups, -1])
        repeated = site.emit("Expand", by_group, [groups, shape[1] // groups])
        return site.emit("Reshape", repeated, [-1, *[1] * (len(shape) - 2)])

    _finish_scaled(site, normalised, *map(per_channel, factors))


def mean_variance_norm(site: Site) -> None:
    x, axes = site.input(0), site.attributes.get("axes", [0, 2, 3])
    _, centred, variance = _moments(site, x, axes)
    deviation = site.emit("Add", site.emit("Sqrt", variance), np.float32(_MEAN_VARIANCE_EPSILON))
    site.finish(site.emit("Div", centred, deviation))


def root_mean_square(site: Site, x: str, axes: Iterable[int], epsilon: float) -> str:
    mean = site.reduce("ReduceMean", site.emit("Mul", x, x), axes)
    return site.emit("Sqrt", site.emit("Add", mean, np.float32(epsilon)))


def root_mean_square_norm(site: Site) -> None:
    x, scale = site.node.input
    deviation = root_mean_square(
        site, x, _last_axes(site), site.attributes.get("epsilon", _EPSILON)
    )
    _finish_scaled(site, site.emit("Div", x, deviation), scale, "")

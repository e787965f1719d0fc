"""Convolutions and matmuls, as products over an NHWC image or a matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hwparams.occupancy import ceil_div
from strategies.tasks.expression import TRUE, Const, Op, apply, both, within
from strategies.tasks.index import Axis, Index, as_index, digits
from strategies.tasks.node import Node
from strategies.tasks.task import Contraction
from tuner.frontend.constants import fold_constant
from tuner.frontend.tensors import (
    Read,
    Storage,
    Tensor,
    computed,
    fresh_axes,
    is_view,
    strides_in_order,
)

MIN_SCALE = 1e-4
FEW_CHANNELS = 4
"""An image with so few channels is read where it lies: a copy into NHWC would not pay."""


@dataclass(frozen=True)
class ConvolutionAttributes:
    strides: Sequence[int]
    dilations: Sequence[int]
    pads_before: Sequence[int]
    groups: int
    phases: int = 1
    """So many groups in a row read the same channels of the image."""
    has_tap: Callable[[Index, Sequence[Index]], Node] = lambda phase, taps: TRUE
    """Where this fails, the pixel counts as zero."""


def _operand(tensor: Tensor, coordinates: Sequence[Index]) -> Node:
    """An operand needs something to load, so even a lone constant has to stay a read."""
    value = tensor.read(coordinates)
    return value if value.find(Read) else Read(tensor, tuple(coordinates))


def _channels_last(image: Tensor) -> Tensor:
    axes = fresh_axes(image.shape)
    value = image.read([axis.index for axis in axes])
    if axes[1].extent <= FEW_CHANNELS or all(
        r.position.step(axes[1]) == 1 for r in value.find(Read)
    ):
        return image
    order = (axes[0], *axes[2:], axes[1])
    strides = strides_in_order(axes, order)
    return Tensor(axes, "float32", "transpose", value, strides=strides, storage=Storage.OWN_COPY)


def convolution(
    image: Tensor, weights: Tensor, shape: Sequence[int], attributes: ConvolutionAttributes
) -> Tensor:
    """NCHW by OIHW, with any number of spatial axes."""
    image = _channels_last(image)
    batch, group, column = fresh_axes([shape[0], attributes.groups, shape[1] // attributes.groups])
    places, taps = fresh_axes(shape[2:]), fresh_axes(weights.shape[2:])
    (channel,) = fresh_axes([weights.shape[1]])
    geometry = zip(attributes.strides, attributes.dilations, attributes.pads_before, strict=True)
    spots = [
        place.index * stride + tap.index * dilation - pad
        for place, tap, (stride, dilation, pad) in zip(places, taps, geometry, strict=True)
    ]
    own_group, phase = divmod(group.index, attributes.phases)
    inside = attributes.has_tap(phase, [tap.index for tap in taps])
    for spot, extent in zip(spots, image.shape[2:], strict=True):
        inside = both(inside, within(spot, extent))
    pixel = _operand(image, [batch.index, own_group * channel.extent + channel.index, *spots])
    kernel = group.index * column.extent + column.index
    right = _operand(weights, [kernel, channel.index, *(tap.index for tap in taps)])
    left = apply("select", inside, pixel, Const(0, pixel.kind))
    product = Contraction((group,), (batch, *places), column, (*taps, channel), left, right)
    name = "conv" + "x".join(str(tap.extent) for tap in taps)
    grouped = Tensor((batch, *places, group, column), "float32", name, product)
    axes = fresh_axes(shape)
    coordinates = (
        axes[0].index,
        *(a.index for a in axes[2:]),
        *divmod(axes[1].index, column.extent),
    )
    return computed(axes, "float32", name, Read(grouped, coordinates))


def _spans(weights: Tensor, attributes: ConvolutionAttributes) -> list[int]:
    sides = zip(weights.shape[2:], attributes.dilations, strict=True)
    return [(size - 1) * dilation + 1 for size, dilation in sides]


def _original_tap(
    weights: Tensor, attributes: ConvolutionAttributes, phase: Index, taps: Sequence[Index]
) -> tuple[Node, list[Index]]:
    """Whether a phase's tap is one of the transposed convolution's, and which."""
    exists: Node = TRUE
    original = []
    strides, spans = attributes.strides, _spans(weights, attributes)
    sides = zip(digits(phase, strides), taps, strides, attributes.dilations, spans, strict=True)
    for own_phase, tap, stride, dilation, span in sides:
        place = (as_index(ceil_div(span, stride) - 1) - tap) * stride + own_phase
        exists = both(exists, both(within(place, span), within(place % dilation, 1)))
        original.append(place // dilation)
    return exists, original


def _phase_weights(weights: Tensor, attributes: ConvolutionAttributes) -> Tensor:
    """IOHW as the OIHW of a plain convolution, whose outputs are (group, phases, channel)."""
    (channels, columns), strides, groups = weights.shape[:2], attributes.strides, attributes.groups
    sizes = map(ceil_div, _spans(weights, attributes), strides)
    axes = fresh_axes([groups * math.prod(strides) * columns, channels // groups, *sizes])
    group, phase, column = digits(axes[0].index, [groups, math.prod(strides), columns])
    inside, taps = _original_tap(weights, attributes, phase, [axis.index for axis in axes[2:]])
    weight = weights.read([group * axes[1].extent + axes[1].index, column, *taps])
    value = apply("select", inside, weight, Const(0, weight.kind))
    # A tensor of its own, which the contraction can load plainly.
    copy = Tensor(axes, weights.dtype, "conv_transpose", value, storage=Storage.OWN_COPY)
    return fold_constant(copy)


def transposed_convolution(
    image: Tensor, weights: Tensor, shape: Sequence[int], attributes: ConvolutionAttributes
) -> Tensor:
    """Each phase of the stride is a plain convolution, so no zeros go between the pixels."""
    kernel, strides = _phase_weights(weights, attributes), attributes.strides
    axes, pads, sizes, phase, places = fresh_axes(shape), [], [], as_index(0), []
    geometry = zip(axes[2:], strides, attributes.pads_before, kernel.shape[2:], strict=True)
    for axis, stride, pad, taps in geometry:
        skipped, offset = divmod(pad, stride)
        place, own_phase = divmod(axis.index + offset, stride)
        pads.append(taps - 1 - skipped)
        sizes.append(place.high + 1)
        places.append(place)
        phase = phase * stride + own_phase
    ones, columns = [1] * len(strides), weights.shape[1]
    plain, count = ConvolutionAttributes(ones, ones, pads, attributes.groups), math.prod(strides)
    if kernel.size > weights.size:
        # Some phases lack some taps. A zero weight would still let a NaN through, so each phase
        # is a group of its own, which does not read those pixels.
        plain = replace(
            plain,
            groups=attributes.groups * count,
            phases=count,
            has_tap=lambda phase, taps: _original_tap(weights, attributes, phase, taps)[0],
        )
    phases = convolution(image, kernel, [shape[0], kernel.shape[0], *sizes], plain)
    group, column = divmod(axes[1].index, columns)
    channel = (group * count + phase) * columns + column
    value = phases.read([axes[0].index, channel, *places])
    order = strides_in_order(axes, (axes[0], *axes[2:], axes[1]))
    return Tensor(axes, "float32", "conv_transpose", value, strides=order)


def _broadcast(axes: Sequence[Axis], shape: Sequence[int]) -> list[Index]:
    own = axes[len(axes) - len(shape) :]
    return [a.index if extent > 1 else as_index(0) for a, extent in zip(own, shape, strict=True)]


def _without_scale(tensor: Tensor) -> tuple[Tensor, float]:
    """A view times a constant, as exporters write attention's queries and keys, taken apart."""
    match tensor.value:
        case Op("mul", (view, Const(factor))) | Op("mul", (Const(factor), view)):
            if is_view(view) and MIN_SCALE < abs(factor) < 1 / MIN_SCALE:
                return replace(tensor, value=view), factor
    return tensor, 1


def matmul(left: Tensor, right: Tensor, shape: Sequence[int]) -> Tensor:
    """NumPy's matmul: leading axes broadcast, and a vector gains and loses an axis."""
    (left, left_scale), (right, right_scale) = _without_scale(left), _without_scale(right)
    if (scale := left_scale * right_scale) != 1:
        axes = fresh_axes(shape)
        unscaled = matmul(left, right, shape).read([axis.index for axis in axes])
        return computed(axes, "float32", "matmul", apply("mul", unscaled, Const(scale)))
    has_rows, has_columns = len(left.shape) > 1, len(right.shape) > 1
    leading = fresh_axes(shape[: len(shape) - has_rows - has_columns])
    row, column, depth = fresh_axes(
        [left.shape[-2] if has_rows else 1, right.shape[-1] if has_columns else 1, left.shape[-1]]
    )
    own_row = [row] if has_rows else []
    own_column = [column] if has_columns else []
    at_left = [*_broadcast(leading, left.shape[:-2]), *(a.index for a in (*own_row, depth))]
    at_right = [*_broadcast(leading, right.shape[:-2]), *(a.index for a in (depth, *own_column))]
    operands = _operand(left, at_left), _operand(right, at_right)
    # Leading axes that share one right-hand matrix are just more rows.
    batch = tuple(axis for axis in leading if axis in operands[1].find(Axis))
    rows = (*(axis for axis in leading if axis not in batch), row)
    axes = (*leading, *own_row, *own_column)
    return Tensor(axes, "float32", "matmul", Contraction(batch, rows, column, (depth,), *operands))

"""Recognises a plain two-dimensional convolution in a task."""

from dataclasses import dataclass
from functools import reduce

from strategies.tasks.expression import both, only_where, within
from strategies.tasks.index import Axis, Index, substitute, volume
from strategies.tasks.node import Node
from strategies.tasks.task import Contraction, Task

MAX_STRIDE = 4


def _stride(pixel: Node, place: Axis, tap: Axis) -> int | None:
    """The s for which the pixel depends on the two only through s * place + tap."""
    for stride in range(1, MAX_STRIDE + 1):
        if substitute(pixel, {place: Index(), tap: place.index * stride + tap.index}) == pixel:
            return stride
    return None


@dataclass(frozen=True)
class Convolution:
    """Ungrouped and undilated, with constant weights."""

    body: Contraction
    strides: tuple[int, int]

    @staticmethod
    def of(task: Task) -> "Convolution | None":
        body = task.body
        if not isinstance(body, Contraction) or (len(body.rows), len(body.depth)) != (3, 3):
            return None
        spatial = (*body.rows[1:], *body.depth[:2])
        is_plain = volume(body.batch) == 1 and all(axis.extent > 1 for axis in spatial)
        down, across = (
            _stride(body.left, *pair) for pair in zip(spatial[:2], spatial[2:], strict=True)
        )
        if not (is_plain and down and across and task.is_constant(body.right)):
            return None
        return Convolution(body, (down, across))

    @property
    def padded_size(self) -> tuple[int, ...]:
        """The height and width of the part of the padded image that is read."""
        sides = zip(self.body.rows[1:], self.body.depth[:2], self.strides, strict=True)
        return tuple((place.extent - 1) * stride + tap.extent for place, tap, stride in sides)

    def pixel(self, image: Index, y: Index, x: Index, channel: Index) -> Node:
        """Of the padded image; zero anywhere beyond it."""
        (n, row, column), (tap_y, tap_x, c) = self.body.rows, self.body.depth
        point = {n: image, row: Index(), column: Index(), tap_y: y, tap_x: x, c: channel}
        height, width = self.padded_size
        inside = both(both(within(y, height), within(x, width)), within(channel, c.extent))
        return only_where(inside, substitute(self.body.left, point))

    def weight(self, y: Index, x: Index, channel: Index) -> Node:
        """For the body's column; zero beyond the kernel."""
        point = dict(zip(self.body.depth, (y, x, channel), strict=True))
        inside = reduce(both, (within(index, axis.extent) for axis, index in point.items()))
        return only_where(inside, substitute(self.body.right, point))

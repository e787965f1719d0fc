"""Concatenations, which cost no kernel where each part's own kernel can write into the whole."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from strategies.tasks.expression import apply, within
from strategies.tasks.index import Axis, as_index, dot, substitute, volume
from tuner.frontend.fusion import Fused
from tuner.frontend.inversion import inverse_of
from tuner.frontend.tensors import Home, Parts, Read, Tensor, computed, fresh_axes


def concatenation(tensors: Sequence[Tensor], axis: int) -> Tensor:
    lengths = [tensor.shape[axis] for tensor in tensors]
    shape = list(tensors[0].shape)
    shape[axis] = sum(lengths)
    axes = fresh_axes(shape)
    coordinates = [each.index for each in axes]
    value = tensors[0].read(coordinates)
    for length, tensor in zip(lengths, tensors[1:], strict=False):
        coordinates[axis] -= length
        has_begun = within(coordinates[axis], coordinates[axis].high + 1)
        value = apply("select", has_begun, tensor.read(coordinates), value)
    dtype = "float32" if value.kind == "float32" else tensors[0].dtype
    whole = computed(axes, dtype, "concatenate", value)
    return replace(whole, parts=Parts(tuple(tensors), axis))


@dataclass(frozen=True)
class _Stretch:
    """A run along a concatenation's axis that reads one tensor."""

    start: int
    along: Axis
    read: Read
    """In `along` and the other axes of the concatenation."""


def _stretches(whole: Tensor) -> list[_Stretch] | None:
    """Neighbouring slices of one tensor, as after a split, count as one."""
    assert whole.parts is not None
    tensors, axis = whole.parts.tensors, whole.parts.axis
    starts = accumulate((tensor.shape[axis] for tensor in tensors), initial=0)
    stretches: list[_Stretch] = []
    for start, tensor in zip(starts, tensors, strict=False):
        (along,) = fresh_axes([tensor.shape[axis]])
        coordinates = list(whole.own_coordinates)
        coordinates[axis] = along.index
        if not isinstance(read := tensor.read(coordinates), Read):
            return None
        last = stretches[-1] if stretches else None
        if last and substitute(last.read, {last.along: along.index + last.along.extent}) == read:
            (longer,) = fresh_axes([last.along.extent + along.extent])
            read = substitute(last.read, {last.along: longer.index})
            stretches[-1] = _Stretch(last.start, longer, read)
        else:
            stretches.append(_Stretch(start, along, read))
    return stretches


def _axis_of(whole: Tensor) -> Axis:
    assert whole.parts is not None
    return whole.axes[whole.parts.axis]


def _home_of_part(whole: Tensor, stretch: _Stretch) -> Home | None:
    """Where its tensor would lie. It must be all of that tensor, and stay as easy to read."""
    part, axis = stretch.read.tensor, _axis_of(whole)
    axes = [stretch.along if each == axis else each for each in whole.axes]
    inverse = inverse_of(stretch.read.position, axes)
    if inverse is None or volume(axes) != part.size:
        return None
    point, _ = inverse.at(dot(part.own_coordinates, part.strides))
    point[axis] = point.pop(stretch.along) + stretch.start
    position = substitute(whole.place.position, point)
    for own, stride in zip(part.axes, part.strides, strict=True):
        if stride == 1 and own.extent > 1:
            first, second = (substitute(position, {own: as_index(n)}) for n in (0, 1))
            if second - first != as_index(1):
                return None
    return Home(whole.place.buffer, position)


def _home_round_parts(whole: Tensor, stretches: Sequence[_Stretch]) -> Home | None:
    """If its parts lie side by side already, as the first ones of a longer concatenation do."""
    axis, first = _axis_of(whole), stretches[0]
    position = substitute(first.read.position_in_buffer, {first.along: axis.index})
    for stretch in stretches:
        expected = substitute(position, {axis: stretch.along.index + stretch.start})
        is_beside = stretch.read.tensor.place.buffer is first.read.tensor.place.buffer
        if not is_beside or stretch.read.position_in_buffer != expected:
            return None
    return Home(first.read.tensor.place.buffer, position)


class _Assembly:
    def __init__(self, kernels: Mapping[Tensor, Fused], wholes: Sequence[Tensor]) -> None:
        self.kernels = kernels
        self.stretches = {whole: _stretches(whole) for whole in wholes}

    def _within(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor and, if it is a concatenation, all that it is made of, in order."""
        yield tensor
        for stretch in self.stretches.get(tensor) or ():
            yield from self._within(stretch.read.tensor)

    def _reaches_memory(self, tensor: Tensor) -> bool:
        """Whether it would anyway, so that placing it adds no kernel."""
        stretches = self.stretches.get(tensor)
        return tensor in self.kernels or bool(
            stretches and all(self._reaches_memory(each.read.tensor) for each in stretches)
        )

    def _first_reads_the_rest(self, whole: Tensor) -> bool:
        """A load that is masked off reads its buffer's first element, so that must be at rest."""
        inside = list(self._within(whole))
        first = next(tensor for tensor in inside if not self.stretches.get(tensor))
        return first in self.kernels and any(r.tensor in inside for r in self.kernels[first].reads)

    def place(self, whole: Tensor) -> bool:
        """Gives its parts their homes, and returns whether that made a kernel needless."""
        stretches = self.stretches[whole] or []
        parts = [stretch.read.tensor for stretch in stretches]
        if not parts or len(set(parts)) < len(parts) or not all(map(self._reaches_memory, parts)):
            return False
        if any(part.home for part in parts):
            if whole.home is None:
                whole.home = _home_round_parts(whole, stretches)
                return whole.home is not None
            return whole.home == _home_round_parts(whole, stretches)
        homes = [_home_of_part(whole, stretch) for stretch in stretches]
        if not all(homes) or self._first_reads_the_rest(whole):
            return False
        for part, home in zip(parts, homes, strict=True):
            part.home = home
        return True


def assemble(tensors: Sequence[Tensor], kernels: Sequence[Fused]) -> set[Tensor]:
    """The concatenations among `tensors` that need no kernel, now that their parts lie in them.
    `kernels` are those that there would be otherwise."""
    wholes = [tensor for tensor in tensors if tensor.parts and tensor.value is not None]
    assembly = _Assembly({kernel.output: kernel for kernel in kernels}, wholes)
    # The last first, since an earlier one may be a part of it, or the start of it.
    return {whole for whole in reversed(wholes) if assembly.place(whole)}

"""ArgMax and ArgMin, as two plain reductions: the extreme, and the first place that has it."""

from strategies.tasks.expression import Const, Reduce, apply, cast
from strategies.tasks.index import Index
from strategies.tasks.node import Node
from strategies.tasks.sums import is_extreme
from tuner.frontend.builder import GraphBuilder
from tuner.frontend.tensors import Tensor, fresh_axes

MAX_EXACT_FLOAT = 1 << 24
"""Up to here a place is kept as a float, which a wave can reduce without LDS."""


def place_of_extreme(
    builder: GraphBuilder, x: Tensor, combine: str, axis: int, keeps_axis: bool
) -> Tensor:
    """`combine` is max or min. As in NumPy and PyTorch, a NaN comes before any number."""
    axis %= len(x.shape)
    length = x.shape[axis]
    kind = "float32" if length <= MAX_EXACT_FLOAT else "int64"

    def element(*at: Index) -> Node:
        def term(place: Index) -> Node:
            return x.read((*at[:axis], place, *at[axis + keeps_axis :]))

        (along,) = fresh_axes([length])
        is_wanted = is_extreme(term(along.index), builder.reduction(combine, [length], term))
        place = apply("select", is_wanted, cast(along.index, kind), Const(length, kind))
        return cast(Reduce("min", (along,), place), "int64")

    shape = *x.shape[:axis], *[1] * keeps_axis, *x.shape[axis + 1 :]
    return builder.compute(shape, element, f"arg{combine}")

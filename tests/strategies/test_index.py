import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strategies.tasks.expression import TRUE, cast, within
from strategies.tasks.index import Axis, as_index, ravel, substitute, unravel, volume
from strategies.tasks.reference import evaluate
from strategies.tasks.task import Buffer, LoopNest

AXES = Axis("x", 12), Axis("y", 7), Axis("z", 4)
GRID = dict(zip(AXES, np.indices((12, 7, 4)).reshape(3, -1), strict=True))
FACTORS = st.sampled_from([1, 2, 3, 4, 6, 7, 8, 12, 28, 64])


def combined(pairs):
    """Each step is taken on an Index and on plain integers side by side."""
    return st.one_of(
        st.builds(lambda a, b: (a[0] + b[0], a[1] + b[1]), pairs, pairs),
        st.builds(lambda a, b: (a[0] - b[0], a[1] - b[1]), pairs, pairs),
        st.builds(lambda a, n: (a[0] * n, a[1] * n), pairs, FACTORS),
        st.builds(lambda a, n: (a[0] // n, a[1] // n), pairs, FACTORS),
        st.builds(lambda a, n: (a[0] % n, a[1] % n), pairs, FACTORS),
        st.builds(lambda a, n: (a[0] // n * n + a[0] % n, a[1]), pairs, FACTORS),
    )


LEAVES = st.sampled_from([(axis.index, values) for axis, values in GRID.items()]) | st.integers(
    -9, 40
).map(lambda n: (as_index(n), np.full(336, n)))
PAIRS = st.recursive(LEAVES, combined, max_leaves=8)


def values_of(node):
    out = Buffer("out", "int64", volume(AXES))
    return evaluate(LoopNest.filling(out, AXES, cast(node, "int64")), {})


@settings(max_examples=400)
@given(PAIRS, FACTORS)
def test_simplified_arithmetic_is_python_arithmetic(pair, extent):
    index, expected = pair
    np.testing.assert_array_equal(values_of(index), expected)
    np.testing.assert_array_equal(
        values_of(within(index, extent)), (expected >= 0) & (expected < extent)
    )
    assert index.low <= expected.min() and expected.max() <= index.high


def test_a_reshape_there_and_back_leaves_no_division():
    flat = Axis("flat", 336)
    assert substitute(ravel(AXES), unravel(flat.index, AXES)) == flat.index


def test_a_tile_that_divides_needs_no_mask():
    position = Axis("tile", 4).index * 16 + Axis("thread", 16).index
    assert within(position, 64) == TRUE
    assert within(position, 63) != TRUE

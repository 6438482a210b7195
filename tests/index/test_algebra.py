import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hlocc.index import flat
from hlocc.index.expr import Variable, constant

VARIABLES = [Variable("a", 0, 5), Variable("b", 0, 7), Variable("c", 0, 2)]
POINTS = list(itertools.product(*(range(variable.high + 1) for variable in VARIABLES)))
GRID = np.array(POINTS).T


def _extend(pairs):
    """Pairs of an expression and its value at every point."""

    def with_number(op, numbers):
        return st.builds(lambda x, n: (op(x[0], n), op(x[1], n)), pairs, numbers)

    return st.one_of(
        st.builds(lambda x, y: (x[0] + y[0], x[1] + y[1]), pairs, pairs),
        with_number(operator.add, st.integers(-9, 9)),
        with_number(operator.mul, st.sampled_from([-8, -1, 2, 3, 4, 6, 8, 24])),
        with_number(operator.floordiv, st.sampled_from([1, 2, 3, 4, 6, 8, 12, 48])),
        with_number(operator.mod, st.sampled_from([1, 2, 3, 4, 6, 8, 12, 48])),
        st.builds(
            lambda x, low, n: (x[0].clamp(low, low + n), x[1].clip(low, low + n)),
            pairs,
            st.integers(-4, 9),
            st.integers(0, 9),
        ),
    )


EXPRESSIONS = st.recursive(st.sampled_from([(v.expr, GRID[k]) for k, v in enumerate(VARIABLES)]), _extend, max_leaves=8)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(EXPRESSIONS)
def test_simplified_expressions_keep_their_values_and_ranges(pair):
    expr, expected = pair
    assert expr.low <= expected.min() and expected.max() <= expr.high
    for point, value in list(zip(POINTS, expected, strict=True))[::5]:
        at_point = flat.rejoin(expr).substitute({v: constant(n) for v, n in zip(VARIABLES, point, strict=True)})
        assert at_point == constant(int(value))


def test_a_reshape_and_its_inverse_cancel():
    position = Variable("i", 0, 2 * 3 * 4 * 5 - 1).expr
    for dims in [(2, 3, 4, 5), (120,), (6, 1, 20), (5, 24)]:
        assert flat.flatten(flat.unflatten(position, dims), dims) == position


def test_reshape_agrees_with_numpy():
    shapes = [(4, 6), (24,), (2, 1, 12), (3, 2, 4, 1), (1, 8, 3)]
    for old, new in itertools.product(shapes, shapes):
        for position in range(math.prod(old)):
            index = tuple(constant(int(i)) for i in np.unravel_index(position, old))
            assert [i.offset for i in flat.reshape(index, old, new)] == list(np.unravel_index(position, new))


def test_lanes_within_an_aligned_block_need_no_division():
    block, lane = Variable("block", 0, 31), Variable("lane", 0, 7)
    position = block.expr * 8 + lane.expr
    assert (position // 64).stride(lane) == 0
    assert (position % 64).stride(lane) == 1

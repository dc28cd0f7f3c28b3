"""The algebra of run-time sizes, and the strides worked out with it."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.compiler.memory import Block, View
from hotloop.ir.dtypes import int64
from hotloop.ir.sizes import Symbol, ceil_div, derived, divide, evaluator, must_equal, resolve


def test_division_is_exact_or_refused():
    a, b = Symbol(4).size, Symbol(6).size
    assert divide(6 * a * b + 3 * a, 3 * a) == 2 * b + 1
    assert divide((a + 1) * (a + b), a + b) == a + 1
    assert divide(a * b, 2) is divide(a, b) is divide(a + 1, a) is divide(8, a) is None


def test_an_op_that_demands_equal_sizes_solves_the_newer_symbol():
    batch, length, flat = Symbol(4).size, Symbol(6).size, Symbol(24).size
    assert flat != batch * length
    assert must_equal(flat * 8, batch * length * 8)
    assert resolve(flat + 1) == batch * length + 1
    assert not must_equal(batch, length)


def test_an_evaluator_checks_its_assumptions():
    a, b = Symbol(4).size, Symbol(6).size
    evaluate = evaluator((a, 7, b, a * b, a), [a + b, derived(ceil_div, a * b, 4), 3])
    assert evaluate([3, 7, 5, 15, 3]) == (8, 4, 3)
    assert evaluate([3, 8, 5, 15, 3]) is evaluate([3, 7, 5, 16, 3]) is evaluate([3, 7, 5, 15, 4]) is None


@settings(derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_a_reshape_is_a_view_exactly_when_it_is_in_numpy(data, shape):
    axes = data.draw(st.permutations(range(len(shape))))
    array = np.arange(np.prod(shape)).reshape(shape).transpose(axes)
    first = data.draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
    expected = array.reshape(first, -1)
    view = View.of(Block(int64, array.size), tuple(shape)).permuted(axes).reshaped(expected.shape)
    assert (view is not None) == np.shares_memory(array, expected)
    if view is not None:
        np.testing.assert_array_equal(np.tensordot(view.strides, np.indices(view.shape), 1), expected)

"""Views of views, taken for as long as a loop runs."""

import random

import numpy as np
import pytest
from counting import assert_steady, counted

import hotloop as hl


@pytest.mark.parametrize(
    "turn",
    [
        lambda x: x[1:],
        lambda x: x.T,
        lambda x: x.detach() if isinstance(x, hl.Tensor) else x,
        lambda x: x[1:].detach() if isinstance(x, hl.Tensor) else x[1:],
        lambda x: x.reshape(-1)[2:].reshape(-1, 2),
    ],
)
def test_a_loop_of_views_stays_one_trace_and_still_writes_through(turn):
    base, expected_base = hl.arange(6000).reshape(-1, 2).copy(), np.arange(6000).reshape(-1, 2)
    x, expected = base, expected_base
    for turns in (2500, 11):
        with counted() as change:
            for _ in range(turns):
                x, expected = turn(x), turn(expected)
                assert (x * 2).sum().item() == 2 * expected.sum()
    assert_steady(change)
    x[0] = expected[0] = -1
    np.testing.assert_array_equal(base, expected_base)


@pytest.mark.parametrize("seed", range(40))
def test_merged_slices_select_what_numpy_does(seed):
    draw = random.Random(seed)
    expected = np.arange(60 * 50 * 40).reshape(60, 50, 40)
    x = hl.asarray(expected)
    for _ in range(12):
        choices = [slice(None), slice(1, None), slice(None, -1), slice(None, None, -1), slice(None, 0, -2)] * 3
        key = [draw.choice([*choices, *[-1] * (size > 0)]) for size in expected.shape[: draw.randint(0, expected.ndim)]]
        key.insert(draw.randint(0, len(key)), draw.choice([None, ...]) if len(key) == expected.ndim else None)
        x, expected = x[(*key,)], np.asarray(expected[(*key,)])
        np.testing.assert_array_equal(x, expected, strict=True)


def test_a_chain_that_cannot_be_shortened_is_refused_at_its_limit():
    x = hl.zeros((500, 500))
    with pytest.raises(RuntimeError, match="128 deep"):
        for _ in range(200):
            x = x.T[1:]

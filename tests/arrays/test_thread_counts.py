"""Compiled results are the same bits whatever the number of threads."""

import pytest
from arrays.op_table import axis_patterns, large_cases, product_cases
from nn.small_models import MODELS, train
from tiers import LARGE, Case, assert_same, forget_traces, run_cases, sample, threads

import hotloop as hl
import hotloop.nn.functional as F


def sums(shape):
    x = sample(shape, "float32")
    return [Case(str(axes), lambda xp, x, axes=axes: (x * x).sum(axes), (x,)) for axes in axis_patterns(len(shape))]


def scattered():
    inputs = sample((5, 33), "float32"), sample((9001, 33), "uint8") % 5, sample((9001, 33), "float32")
    return [Case("scatter_add", lambda xp, *inputs: hl.scatter_add(*inputs, axis=0), inputs)]


CASES = {
    "elementwise": lambda: large_cases("float32"),
    **{
        f"sums of {shape}": lambda shape=shape: sums(shape)
        for shape in [(LARGE,), (2, LARGE), (9001, 37), (61, 63, 65)]
    },
    **{
        f"product of {sizes}": lambda sizes=sizes: product_cases("float32", *sizes, draw=sample)
        for sizes in [(301, 523, 271), (19, 5001, 23), (5, 515, 401), (1, 701, 603), (603, 701, 1)]
    },
    "softmax": lambda: [Case("softmax", lambda xp, x: F.softmax(x, -1), (sample((2003, 101), "float32"),))],
    "scatter_add": scattered,
}


def assert_independent_of_threads(compute):
    runs = []
    for count in (1, 2, 3):
        forget_traces()
        with hl.mode("compile"), threads(count):
            runs.append([x.numpy() for x in compute()])
    for run in runs[1:]:
        for actual, expected in zip(run, runs[0], strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_ops(name):
    cases = CASES[name]()
    assert_independent_of_threads(lambda: [result for _, result in run_cases(cases)])


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    assert_independent_of_threads(lambda: train(name, batch=131))

"""Reads and writes by index: elements against NumPy, and gradients against PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as strategies
from tiers import Case, assert_same, check_against_torch, check_cases, sample

import hotloop as hl

X = sample((4, 5, 6))
FEW, GRID = np.array([2, 0, -1]), np.array([[0], [2]])

BASIC = [
    np.s_[()],
    np.s_[...],
    np.s_[-1],
    np.s_[1, 2, 3],
    np.s_[np.int64(2), 1:],
    np.s_[1:3, :, -4:-1],
    np.s_[::2, 1::3],
    np.s_[..., 2],
    np.s_[None, 1, ..., None, 2:],
    np.s_[-100:100, 3:1],
    np.s_[7:],
]
REVERSED = [np.s_[::-1], np.s_[:, 3:0:-2, ::-1], np.s_[100:-100:-3, 0], np.s_[-100::-1]]
ADVANCED = [
    np.s_[FEW],
    np.s_[[2, 0]],
    np.s_[[]],
    np.s_[:, FEW],
    np.s_[..., GRID],
    np.s_[np.array(1)],
    np.s_[FEW, FEW],
    np.s_[:, GRID, FEW],
    np.s_[GRID, :, FEW],
    np.s_[FEW, 1:4, FEW.astype(np.int32)],
    np.s_[GRID, None, FEW],
    np.s_[:, 1, FEW],
    np.s_[X > 0],
    np.s_[X > 100],
    np.s_[X[:, 0, 0] > 0],
    np.s_[:, X[0] > 0],
    np.s_[X[..., 0] > 0, ::2],
    np.s_[True],
]
# PyTorch reads these otherwise, or gives a gradient to a write that a later one replaced.
ONLY_NUMPY = [
    np.s_[False],
    np.s_[[1, -3, 1]],
    np.s_[1, :, FEW],
    np.s_[:, FEW, ..., 1],
    np.s_[::-1, FEW, ::-2],
    np.s_[GRID.astype(np.uint8), ..., True],
]
KEYS = BASIC + REVERSED + ADVANCED + ONLY_NUMPY


def assigned(x, key, values):
    x = x * 1
    x[key] = values
    return x


def incremented(x, key, values):
    x = x * 1
    x[key] += values
    return x


def cases_for(key):
    values = sample(X[key].shape, seed=1)
    return [
        Case(f"read {key}", lambda xp, x: x[key] * 1, (X,)),
        Case(f"write {key}", lambda xp, x, v: assigned(x, key, v), (X, values)),
        Case(f"fill {key}", lambda xp, x: assigned(x, key, 7), (X,)),
        Case(f"add to {key}", lambda xp, x, v: incremented(x, key, v), (X, values)),
    ]


@pytest.mark.parametrize("number", range(len(KEYS)))
def test_reads_and_writes(tier, number):
    check_cases(cases_for(KEYS[number]), native=tier == "compile")


@pytest.mark.parametrize("mode", ["eager", "compile"])
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(key=strategies.basic_indices(X.shape, allow_newaxis=True))
def test_any_basic_index(mode, key):
    with hl.mode(mode):
        check_cases(cases_for(key))


@pytest.mark.parametrize("number", range(len(BASIC + ADVANCED)))
def test_gradients(tier, number):
    key = (BASIC + ADVANCED)[number]

    def function(x, values):
        return assigned(x, key, values * x[key]) * x

    check_against_torch(function, function, X, sample(X[key].shape[-1:], seed=1))


def test_gradients_of_repeated_indices_add_up(tier):
    indices = np.random.default_rng(0).integers(-7, 7, 20_001)
    check_against_torch(lambda x, i: x[i], lambda x, i: x[i], sample((7, 19)), indices)


def test_indices_that_are_still_pending(tier):
    def by_mask(xp, x):
        return assigned(x, x > 0, 0.0)

    def by_position(xp, x):
        return assigned(x, x[:, 0, 0].argmax(), x[x[:, 0, 0].argmin()])

    check_cases([Case("mask", by_mask, (X,)), Case("position", by_position, (X,))], native=tier == "compile")


def test_a_moving_window(tier):
    ours, theirs = hl.zeros((3, 40), dtype=hl.float64), np.zeros((3, 40))
    for start, length in [(0, 2), (2, 2), (4, 3), (7, 1), (8, 0), (8, 19), (1, 39), (38, 2)]:
        for x in (ours, theirs):
            x[:, start : start + length] = x[::-1, :length] * 2 + start + 1
        assert_same(ours, theirs)


def test_written_values_are_converted_and_broadcast(tier):
    ours, theirs = hl.zeros((3, 4), dtype=hl.int32), np.zeros((3, 4), np.int32)
    for x in (ours, theirs):
        x[0] = 2.9
        x[1] = np.array([[[-1.5, 2.5, 3, 4]]])
        x[:, 3] = [7, 8, 9]
        x[[2], :2] = True
    assert_same(ours, theirs)


def test_nonzero_and_iteration(tier):
    for ours, theirs in zip(hl.nonzero(hl.asarray(X) > 1), np.nonzero(X > 1), strict=True):
        assert_same(ours, theirs)
    for ours, theirs in zip(hl.asarray(X), X, strict=True):
        assert_same(ours, theirs)

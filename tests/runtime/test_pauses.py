"""A backward pass pauses at each hook and at each result that a gradient is asked for, and still costs linear time."""

import math
import sys

import numpy as np
import pytest
from tiers import assert_close, forget_traces, leaf, sample

import hotloop as hl
from hotloop.runtime import tree

WEIGHT, ROWS = sample((4, 4)) / 3, sample((400, 4), seed=1)


def recurrence(xp, weight, rows, turns, visit):
    """Every turn reads a row of one tracked table, and leaves a state whose cotangent waits for that turn."""
    h, states = rows[0] * 0, []
    for turn in range(turns):
        h = xp.tanh(h @ weight + rows[turn])
        visit(h)
        states.append(h)
    return (xp.stack(states) ** 2).sum(), states


def halve_gradient(h):
    h.register_hook(lambda gradient: gradient * 0.5)


def hooks_in_the_loop(xp, leaves, turns):
    loss, _ = recurrence(xp, *leaves, turns, halve_gradient)
    return xp.autograd.grad(loss, leaves)


def hooks_after_the_loop(xp, leaves, turns):
    loss, states = recurrence(xp, *leaves, turns, id)
    for h in states:
        halve_gradient(h)
    return xp.autograd.grad(loss, leaves)


def gradients_of_the_states(xp, leaves, turns):
    loss, states = recurrence(xp, *leaves, turns, id)
    return [xp.stack(xp.autograd.grad(loss, states))]


def second_derivatives(xp, leaves, turns):
    loss, states = recurrence(xp, *leaves, turns, id)
    return xp.autograd.grad((xp.stack(xp.autograd.grad(loss, states, create_graph=True)) ** 2).sum(), leaves)


PROGRAMS = [hooks_in_the_loop, hooks_after_the_loop, gradients_of_the_states, second_derivatives]


@pytest.mark.parametrize("turns", [3, 40])
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_gradients_are_pytorchs(place, program, turns):
    import torch

    expected = program(torch, [torch.tensor(x, requires_grad=True) for x in (WEIGHT, ROWS)], turns)
    for _ in range(4):
        for ours, theirs in zip(program(hl, [leaf(WEIGHT), leaf(ROWS)], turns), expected, strict=True):
            assert_close(ours, theirs, 1e-11)


def calls_made(program, turns):
    """Of Python's functions and of built-ins, in a program's first run and in its second."""
    forget_traces()
    counts = []

    def count(frame, event, argument):
        counts[-1] += 1

    for _ in range(2):
        counts.append(0)
        sys.setprofile(count)
        try:
            program(hl, [leaf(WEIGHT), leaf(ROWS)], turns)
            hl.sync()
        finally:
            sys.setprofile(None)
    return np.array(counts)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_work_is_linear_in_the_pauses(program, monkeypatch):
    # Cutting the tree back costs what earlier tests have left in it.
    monkeypatch.setattr(tree, "MOST_COLD_INSTRUCTIONS", math.inf)
    # Left to choose, the longer program would be compiled at once, and the shorter one not.
    with hl.mode("compile"):
        # The first two fill the memos of types, which outlast a test.
        *_, short, long = [calls_made(program, turns) for turns in (50, 200, 50, 200)]
    assert (long < 4.5 * short).all()


def test_a_pass_that_paused_has_used_up_the_graph_unless_it_retains_it(place):
    weight = leaf(WEIGHT)
    loss, states = recurrence(hl, weight, leaf(ROWS), 40, halve_gradient)
    (first,) = hl.autograd.grad(loss, weight, retain_graph=True)
    assert_close(hl.autograd.grad(loss, weight)[0], first)
    for root in (loss, states[0].sum(), states[20].sum(), states[-1].sum()):
        with pytest.raises(RuntimeError, match="retain_graph"):
            root.backward()

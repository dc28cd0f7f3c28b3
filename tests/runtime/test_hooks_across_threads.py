"""A tensor that is pending in one thread and used by another has one history, so a hook sees all of its gradient."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import hotloop as hl
from hotloop import optim


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def take_a_step():
    weight = hl.ones(2).requires_grad_()
    weight.grad = hl.ones(2)
    optim.SGD([weight], 0.1).step()


@pytest.mark.parametrize("between", [lambda: None, hl.sync, take_a_step], ids=["pending", "sync", "step"])
@pytest.mark.parametrize("moment", ["first", "between", "last", "last and elsewhere"])
@pytest.mark.parametrize("is_view", [False, True])
def test_a_hook_runs_once_on_the_whole_gradient(place, between, moment, is_view):
    def hook():
        y.register_hook(lambda g: seen.append(g.tolist()) or g * g)

    x, seen = hl.asarray([1.0, 2.0]).requires_grad_(), []
    y = (x * 2)[::-1] if is_view else x * 2
    if moment == "first":
        hook()
    here = y * 3
    there = elsewhere(lambda: y * 4)
    if moment == "between":
        hook()
    between()
    if moment == "last":
        hook()
    if moment == "last and elsewhere":
        elsewhere(hook)
    (here + there + y).sum().backward()
    assert seen == [[8, 8]]
    assert x.grad.tolist() == [128, 128]

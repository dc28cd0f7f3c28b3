"""`hl.checkpoint` changes how much memory a gradient takes, and nothing else."""

import numpy as np
import pytest
from counting import peak_bytes
from tiers import assert_close, check_gradients, leaf, sample

import hotloop as hl
from hotloop import nn
from hotloop.nn import functional as F


def block(x, w):
    inner = F.dropout(hl.tanh(x @ w), 0.25)
    return {"sum": x + hl.sin(inner.T).T * inner[0], "size": 3}


def with_a_read_inside(x, w):
    inner = hl.exp(x @ w / 9)
    return {"sum": hl.sin(inner * inner) * (inner.sum().item() > 0)}


def with_a_scan(x, w):
    return {"sum": hl.scan(lambda h, row: (hl.tanh(h @ w + row), hl.sin(h)), w[0], x)[1] ** 2}


def with_writes(x, w):
    out = hl.tanh(x @ w)
    out[1] = out[0] * out[2]
    out[hl.asarray([0, 2]) + 0] *= w[0]
    return {"sum": out * out}


def nested(x, w):
    return {"sum": hl.cos(hl.checkpoint(block)(hl.sin(x), w)["sum"])}


@pytest.mark.on_opencl
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("f", [block, with_a_read_inside, with_a_scan, with_writes, nested])
def test_gradients_are_the_same(place, f, reads):
    def gradients(f):
        hl.random.seed(1)
        x, w = leaf(sample((5, 4))), leaf(sample((4, 4), seed=1))
        loss = (f(f(x, w)["sum"], w)["sum"] ** 2).sum()
        if reads:
            loss.item()
        first = hl.autograd.grad(loss, [x, w], retain_graph=True)
        again = hl.autograd.grad(loss, [x, w], create_graph=True)
        return loss, *first, *hl.autograd.grad(sum(hl.sin(g).sum() for g in again), [x, w])

    for ours, expected in zip(gradients(hl.checkpoint(f)), gradients(f), strict=True):
        assert_close(ours, expected, 1e-10)


def test_in_the_body_of_a_scan(tier):
    def run(x, w):
        return hl.scan(hl.checkpoint(lambda h, row: (hl.tanh(hl.tanh(h @ w) @ w + row), h)), x[0], x)[1]

    check_gradients(run, sample((3, 4)), sample((4, 4), seed=1) / 2)


def test_the_python_runs_once_so_running_statistics_move_once(tier):
    norm, x = nn.BatchNorm1d(3), leaf(sample((8, 3), "float32"))
    (hl.checkpoint(norm)(x) ** 3).sum().backward()
    assert_close(norm.running_mean, 0.1 * x.numpy().mean(0))


@pytest.mark.parametrize("reads", [False, True])
def test_it_lowers_the_peak(place, rolling, reads):
    x, w = hl.asarray(sample((2000, 32), "float32")), leaf(sample((32, 32), "float32") / 6)
    activation = 2000 * 32 * 4

    def eight_layers(h):
        for _ in range(8):
            h = hl.tanh(h @ w)
        return h

    def step(f):
        h = x
        for _ in range(8):
            h = f(h)
        loss = h.sum()
        del h
        if reads:
            loss.item()
        assert np.isfinite(hl.autograd.grad(loss, w)[0].numpy()).all()

    def peak(f):
        # The eager mode has no plans to wait for.
        for _ in range(1 if place == "eager" else 3):
            step(f)
            hl.sync()
        return max(peak_bytes(lambda: step(f)) for _ in range(2))

    # It keeps each block's result and one block's inner values, 16 in all, where the plain pass keeps 64.
    assert peak(hl.checkpoint(eight_layers)) < min(32 * activation, 0.7 * peak(eight_layers))

"""A forward pass that is read keeps just the values that its backward pass needs, for just as long."""

import tracemalloc

import numpy as np
import pytest
from counting import counted
from models import normal

import hotloop as hl

SIZE = 1 << 18
NBYTES = 4 * SIZE


@pytest.fixture
def tensors_alive():
    """How many buffers of SIZE floats have been allocated, and not freed, since the test began."""
    tracemalloc.start()
    yield lambda: sum(NBYTES <= trace.size <= NBYTES + 64 for trace in tracemalloc.take_snapshot().traces)
    tracemalloc.stop()


X = normal(SIZE)


@pytest.mark.parametrize("mode", ["eager", "auto", "compile"])
@pytest.mark.parametrize(
    ("forward", "kept"),
    [
        (lambda x: -(x * 2 + 1), 0),
        (lambda x: hl.tanh(x * 2 + 1) * 3, 1),
        (lambda x: hl.sin(hl.nn.functional.relu(x + 1)) + 1, 1),
        (lambda x: hl.exp(hl.exp(x * 0.1) + 1), 2),
        (lambda x: x.reshape(512, 512).T * X.reshape(512, 512), 0),
    ],
)
def test_an_activation_that_the_backward_does_not_read_is_not_kept(tensors_alive, mode, forward, kept):
    x = X.copy().requires_grad_()
    with hl.mode(mode):
        loss = forward(x).sum()
        loss.item()
        assert tensors_alive() == kept
        loss.backward()
        x.grad = None
        hl.sync()
        assert tensors_alive() == 0


def test_a_fused_step_stores_no_activation_at_all():
    x = X.copy().requires_grad_()
    with hl.mode("compile"), counted() as change:
        hl.exp(hl.tanh(x * 2 + 1)).sum().backward()
    assert change.runs[0].intermediate_bytes < NBYTES // 100


def test_saved_values_are_freed_as_the_backward_pass_goes(tensors_alive):
    x, alive = X.copy().requires_grad_(), []
    y = x
    for _ in range(8):
        y = hl.tanh(y)
        y.register_hook(lambda gradient: alive.append(tensors_alive()))
        y[0].item()
    loss = y.sum()
    del y
    loss.backward()
    assert alive[0] >= 8
    assert alive[-1] <= 3


def test_saved_values_of_one_trace_are_freed_between_hooks_that_read(tensors_alive):
    def look(gradient):
        gradient[0].item()
        alive.append(tensors_alive())

    y, alive = X.copy().requires_grad_(), []
    for _ in range(40):
        y = hl.tanh(y)
        y.register_hook(look)
    loss = y.sum()
    del y
    loss.backward()
    assert alive[0] >= 40
    assert alive[-1] <= 6


def test_a_saved_weight_keeps_its_old_value_when_it_is_written(tier):
    weight = hl.asarray([2.0, 3.0]).requires_grad_()
    loss = (weight * weight).sum()
    loss.item()
    with hl.no_grad():
        weight += 10
    hl.sync()
    loss.backward()
    np.testing.assert_array_equal(weight.grad, [4, 6])


@pytest.mark.parametrize("reads", [False, True])
def test_a_second_backward_pass_needs_retain_graph(tier, reads):
    x = hl.asarray([1.0, 2.0]).requires_grad_()
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    if reads:
        np.testing.assert_array_equal(x.grad, [4, 8])
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


def test_a_graph_that_saves_nothing_may_be_used_again(tier):
    x = hl.asarray([1.0, 2.0]).requires_grad_()
    joined = hl.concat([x, x + 1])
    for _ in range(3):
        (joined * joined).sum().backward()
    np.testing.assert_array_equal(x.grad, [18, 30])


def test_higher_orders_cross_reads(tier):
    x = hl.asarray(0.7, dtype=hl.float64).requires_grad_()
    y = hl.sin(x)
    y.item()
    derivatives = [y * x]
    for _ in range(3):
        derivatives[-1].item()
        derivatives += hl.autograd.grad(derivatives[-1], x, create_graph=True)
    assert derivatives[3].item() == pytest.approx(-3 * np.sin(0.7) - 0.7 * np.cos(0.7), rel=1e-12)


def test_an_absent_gradient_is_not_a_zero(tier):
    x, unused = hl.asarray([0.0]).requires_grad_(), hl.asarray([1.0]).requires_grad_()
    steep, plain = hl.sqrt(x) * unused, x * 2
    steep.item()
    plain.sum().backward()
    assert (x.grad.item(), unused.grad) == (2, None)


def test_a_detached_view_that_gains_a_history_stays_a_view(tier):
    x, base = hl.asarray([1.0, 2.0]).requires_grad_(), hl.zeros(2)
    view = base.detach()
    view += x * 3
    base += 1
    view.sum().backward()
    assert (view.tolist(), x.grad.tolist(), base.requires_grad) == ([4, 7], [3, 3], False)

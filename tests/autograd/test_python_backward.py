"""Backward functions and hooks written in Python."""

import gc
import weakref

import numpy as np
import pytest
from counting import assert_steady, counted
from models import normal

import hotloop as hl
from hotloop.autograd import Function, gradcheck


class ScaledExp(Function):
    @staticmethod
    def forward(ctx, x, weight, power):
        result = hl.exp(x * power) * weight
        ctx.save_for_backward(weight, result)
        ctx.power = power
        return result

    @staticmethod
    def backward(ctx, gradient):
        weight, result = ctx.saved_tensors
        return gradient * result * ctx.power, gradient * result / weight, None


class Halves(Function):
    @staticmethod
    def forward(x):
        return x[:2] * 1, x[2:] * 1, x.argmax(), "text"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.length = len(inputs[0])

    @staticmethod
    def backward(ctx, first, second, position, text):
        return hl.concat([first, second]) * ctx.length


class Reverse(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def leaf(*values):
    return hl.asarray(values, dtype=hl.float64).requires_grad_()


def test_a_function_is_differentiated_twice(tier):
    def outer(x, weight):
        return hl.sin(ScaledExp.apply(x * 0.5, weight, 2.0)).sum()

    inputs = leaf(0.1, -0.4, 0.3), leaf(1.5)
    assert gradcheck(outer, inputs)
    assert gradcheck(lambda *xs: hl.autograd.grad(outer(*xs), xs, create_graph=True), inputs)


def test_gradcheck_finds_a_wrong_gradient():
    assert not gradcheck(Reverse.apply, leaf(1.0), raise_exception=False)
    with pytest.raises(RuntimeError, match=r"has gradient -1\.0, but finite differences give"):
        gradcheck(Reverse.apply, leaf(1.0))


def test_results_that_get_no_gradient_are_given_zeros(tier):
    x = leaf(1, 2, 3)
    _, second, position, text = Halves.apply(x)
    second.sum().backward()
    assert (x.grad.tolist(), position.item(), position.requires_grad, text) == ([0, 0, 3], 2, False, "text")


def test_a_function_that_returns_its_input_leaves_that_alone(tier):
    x = leaf(1, 2)
    (Reverse.apply(x) * 3 + x).sum().backward()
    assert x.grad.tolist() == [-2, -2]


def test_one_flush_serves_all_the_views_that_a_function_is_given():
    class Total(Function):
        forward = staticmethod(lambda context, *rows: sum(rows))
        backward = staticmethod(lambda context, gradient: (gradient,) * 20)

    x = normal(20, 3).requires_grad_()
    with counted() as change:
        Total.apply(*(x * 2)).sum().backward()
    np.testing.assert_array_equal(x.grad, np.full((20, 3), 2))
    assert change.flushes == 3


def test_too_few_gradients_are_refused():
    class Forgetful(Function):
        forward = staticmethod(lambda ctx, x, y: x * y)
        backward = staticmethod(lambda ctx, gradient: gradient)

    with pytest.raises(RuntimeError, match="gave 1 gradients for 2 inputs"):
        Forgetful.apply(leaf(1), leaf(2)).backward()


def test_a_saved_result_makes_no_cycle():
    gc.disable()
    try:
        result = ScaledExp.apply(leaf(1.0), leaf(2.0), 1.0)
        memory = weakref.ref(result.numpy().base)
        del result
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reads", [False, True])
def test_a_hook_sees_and_replaces_the_whole_gradient(tier, reads):
    x, seen = leaf(1, 2), []
    hidden = x * 3
    loss = (hidden * hidden).sum() + hidden[0]
    if reads:
        loss.item()
    hidden.register_hook(lambda gradient: seen.append(gradient.tolist()))
    hidden.register_hook(lambda gradient: gradient * 10)
    hidden.register_hook(lambda gradient: gradient * 0).remove()
    x.register_hook(lambda gradient: gradient + 1)
    loss.backward()
    assert (seen, x.grad.tolist()) == ([[7, 12]], [211, 361])


@pytest.mark.parametrize("reads", [False, True])
def test_a_hook_on_a_view_sees_uses_before_and_after_it_was_registered(tier, reads):
    x, seen = leaf(1, 2, 3), []
    view = (x * 2)[1:]
    loss = (view * view).sum()
    if reads:
        loss.item()
    view.register_hook(lambda gradient: seen.append(gradient.tolist()) or gradient * 10)
    (loss + view.sum()).backward()
    assert (seen, x.grad.tolist()) == ([[9, 13]], [0, 180, 260])


def test_both_sides_of_a_cut_stay_compiled():
    weight = normal(6, 6).requires_grad_()

    def step():
        hidden = hl.tanh(normal(4, 6) @ weight)
        hidden.register_hook(lambda gradient: gradient.clip(-1, 1))
        weight.grad = None
        (Reverse.apply(hidden @ weight) ** 2).sum().backward()
        return np.array(weight.grad)

    first, *_ = [step() for _ in range(4)]
    with counted() as change:
        np.testing.assert_allclose(step(), first, rtol=1e-4, atol=1e-5)
    assert_steady(change)


def function(forward, backward):
    return type("Made", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


@pytest.mark.parametrize("is_view", [False, True])
def test_a_second_derivative_flows_through_a_result_kept_on_the_context(tier, is_view):
    def forward(ctx, x):
        ctx.kept = [hl.exp(x)[:] if is_view else hl.exp(x)]
        return ctx.kept[0]

    exp, point = function(forward, lambda ctx, gradient: gradient * ctx.kept[0]), np.array([1.0, 2.0])
    for _ in range(4):
        x = hl.asarray(point).requires_grad_()
        (slope,) = hl.autograd.grad((exp(x) * x).sum(), x, create_graph=True)
        np.testing.assert_allclose(hl.autograd.grad(slope.sum(), x)[0], np.exp(point) * (point + 2))


def test_an_input_handed_back_under_no_grad_has_no_history(tier):
    with hl.no_grad():
        result = Reverse.apply(hl.ones(2).requires_grad_())
    assert not result.requires_grad


def test_a_gradient_in_the_place_of_a_number_raises(tier):
    times = function(lambda ctx, factor, x: x * factor, lambda ctx, gradient: (gradient, None))
    with pytest.raises(RuntimeError, match="input 0, which is no tensor"):
        times(2, hl.ones(()).requires_grad_()).backward()


def test_setup_context_is_told_of_defaults(tier):
    class Times(Function):
        @staticmethod
        def forward(x, factor=3):
            return x * factor

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = inputs[-1]

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor, None

    assert hl.grad(Times.apply)(5.0).item() == 3


def test_gradcheck_checks_a_parameter_that_the_function_reaches_by_itself(tier):
    weight = hl.asarray(np.array([1.0, 2.0])).requires_grad_()
    assert gradcheck(lambda _: weight * weight, [weight])
    with pytest.raises(RuntimeError, match="finite differences"):
        gradcheck(lambda _: weight * weight.detach(), [weight])
    assert (weight.tolist(), weight.grad, weight.is_leaf) == ([1, 2], None, True)


def test_a_hook_has_no_part_in_a_forward_derivative(tier):
    def f(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient * 10)
        return y * y

    assert [hl.jvp(f, [3.0], [1.0])[1].item() for _ in range(4)] == [24] * 4

"""Plain and accelerated tensors in one program, fallbacks, and how a gradient or a write could be lost."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_programs.beside import fallbacks, is_accelerated, same_as_eager

import hotloop as hl
from hotloop.torch import accelerate, restore

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@program
def gradients_reach_both_kinds(fast):
    x, w = leaf(4, 3), fast(leaf(3))
    hidden = x.exp()
    ((hidden * w).sum() + (hidden * w * w).mean() + hidden.sum()).backward()
    assert not is_accelerated(x.grad)
    return x.grad, w.grad


class Labelled(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function not in (F.linear, torch.Tensor.mul, torch.cat):
            return super().__torch_function__(function, types, arguments, keywords)
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        return (super().__torch_function__(function, types, arguments, keywords)).as_subclass(torch.Tensor) * 2


@program
def a_users_subclass_is_passed_on(fast):
    layer, x = fast(nn.Linear(3, 2)), torch.randn(4, 3).as_subclass(Labelled)
    results = [layer(x), layer.weight[0] + x, x * layer.weight[1], torch.cat([layer.weight, x])]
    assert all(type(y) is Labelled for y in results)
    sum(y.square().sum() for y in results).backward()
    return [y.as_subclass(torch.Tensor) for y in results], layer.weight.grad, layer.bias.grad


@program
def a_users_subclass_changes_results(fast):
    w, x = fast(leaf(2, 3)), torch.randn(2, 3).as_subclass(Doubling)
    results = [F.linear(x, w), F.linear(w, x), w * x, x * w, torch.cat([w, x])]
    sum(y.square().sum() for y in results).backward()
    return results, w.grad


@program
def a_gradient_is_the_same_object_each_time(fast):
    w = fast(leaf(3))
    (w * w).sum().backward()
    held = w.grad
    (w * 3).sum().backward()
    assert w.grad is held
    w.grad = replacement = held * 2
    assert w.grad is replacement
    return held, w.grad


def test_a_restored_model_carries_nothing_of_hotloops():
    layer = accelerate(nn.Linear(3, 2))
    layer.weight.register_hook(lambda gradient: gradient)
    layer.weight.note = "kept"
    layer(torch.randn(4, 3)).sum().backward()
    assert layer.weight._version == 0 and layer.weight.grad is not None and layer.weight.data_ptr()
    assert vars(restore(layer).weight) == {"note": "kept"}


@program
def a_plain_tensor_is_written_after_it_was_used(fast):
    x, w = leaf(5), fast(leaf(5))
    hidden = x * 2
    y = hidden + w
    hidden.relu_()
    (y * y).sum().backward()
    return x.grad, w.grad


@program
def a_plain_model_between_two_accelerated_ones(fast):
    first, middle, last = fast(nn.Linear(3, 4)), nn.Linear(4, 4), fast(nn.Linear(4, 1))
    last(middle(first(torch.randn(5, 3)).tanh())).sum().backward()
    assert not any(map(is_accelerated, middle.parameters()))
    return [p.grad for m in (first, middle, last) for p in m.parameters()]


@program
def second_derivatives_by_plain_inputs(fast):
    model, x, t = fast(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))), leaf(6, 1), leaf(6, 1)
    u = model(torch.cat([x.sin(), t], 1)) * x
    u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    (u_t + u * u_x - u_xx).square().mean().backward()
    return u_xx, x.grad, t.grad, [p.grad for p in model.parameters()]


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, t, constant):
        constant.mul_(2)
        u = self.layers(torch.cat([2 * x.requires_grad_()[:, :1] - 1, t.log1p(), constant], 1))
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        return (u_t + u * u_x).square().mean()


@program
def derivatives_by_plain_inputs_within_a_module(fast):
    model, seen = fast(Field()), []
    for _ in range(3):
        x, t, constant = torch.rand(5, 2), torch.rand(5, 1, requires_grad=True), torch.rand(5, 1)
        model(x, t, constant).backward()
        assert type(x) is type(t) is torch.Tensor
        seen += x.grad, t.grad, constant
    return seen, model.layers[0].weight.grad


@program
def both_libraries_add_to_the_gradient_of_a_coordinate(fast):
    x, model = leaf(4, 2), fast(nn.Sequential(nn.Linear(2, 1), nn.Tanh()))
    optimizer, seen = torch.optim.Adam([x]), []
    for step in range(4):
        if step % 2:
            x.square().sum().backward()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        seen.append(x.grad.clone())
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
    return seen, x


def test_a_plain_backward_pass_frees_its_graph_beside_a_mixed_one():
    weight = accelerate(leaf(2))
    mixed, loss = restore(weight * 2).sum(), leaf(2).exp().sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    mixed.backward()
    assert weight.grad.tolist() == [2, 2]


def test_modes_and_other_subclasses_see_functional_calls():
    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    class Answering(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            return function

    x, seen = accelerate(torch.ones(2)), []
    with Seeing():
        F.relu(x)
    assert seen == [F.relu]
    assert F.layer_norm(torch.ones(2).as_subclass(Answering), (2,), x) is F.layer_norm


def test_an_optimizer_made_before_the_import_is_fused():
    script = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
import hotloop, hotloop.torch
hotloop.torch.accelerate(model)(torch.ones(2)).sum().backward()
optimizer.step()
assert hotloop.stats().torch_fallbacks == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_derivatives_by_plain_inputs_come_to_stay_in_one_trace():
    class Slope(nn.Linear):
        def forward(self, x, t):
            return torch.autograd.grad(super().forward(torch.cat([x, t], 1)).tanh().sum(), x, create_graph=True)

    model = accelerate(Slope(2, 4))
    model(leaf(5, 1), leaf(5, 1))
    before = hl.stats().flushes
    model(leaf(5, 1), leaf(5, 1))
    assert hl.stats().flushes == before


@program
def a_gradient_penalty(fast):
    model, x = fast(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))), leaf(6, 3)
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (slope.norm(dim=1) - 1).square().mean().backward(inputs=list(model.parameters()))
    assert x.grad is None
    return [p.grad for p in model.parameters()]


@program
def zeros_that_are_written_later(fast):
    w, out = fast(leaf(3)), torch.zeros(4, 3)
    for t in range(4):
        out[t] = w * t
    out.square().sum().backward()
    return out, w.grad


@program
def writes_through_a_view_of_a_plain_tensor(fast):
    w, x, out = fast(leaf(3)), leaf(3), torch.zeros(3, 4)
    rows = out[1:]
    for t in range(4):
        out[:, t] += (w * x * t).sin()
    loss = rows.square().sum()
    (slope,) = torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    return out, slope, w.grad, x.grad


@program
def a_plain_model_loads_an_accelerated_ones_state(fast):
    source, target = fast(nn.Linear(3, 2)), nn.Linear(3, 2)
    target.load_state_dict(source.state_dict())
    assert not any(map(is_accelerated, target.parameters()))
    return target.state_dict()


@program
def plain_tensors_share_the_data_that_they_are_given(fast):
    source, target = fast(nn.Linear(3, 2)), nn.Linear(3, 2)
    old_bias = target.bias.detach()
    target.weight.data, target.bias.data = source.weight.data, source.bias.data
    source(torch.randn(3)).sum().backward()
    torch.optim.SGD(source.parameters(), 0.1).step()
    return target.state_dict(), old_bias


@program
def a_plain_operand_can_still_be_resized(fast):
    x, labels = fast(torch.randn(2)), torch.randn(2, 3)
    products = x * labels.T, x.bfloat16() * labels.bfloat16()[:, 1]
    return products, labels.resize_(9).fill_(1)


@program
def small_stores_and_one_hot_codes_stay_in_the_trace(fast):
    x, values, codes = fast(torch.randn(3, 4)), torch.zeros(5), torch.zeros(3, 4)
    with fallbacks(0):
        values[1:4] = x[:, 0]
        codes.scatter_(1, x.argmax(1, keepdim=True), 1)
    large, shared = torch.zeros(1 << 15, 4), torch.zeros(4).share_memory_()
    large[0] = shared[:] = x[0]
    assert not is_accelerated(large) and not is_accelerated(shared)
    return values, codes, large[:2], shared


@program
def a_view_is_taken_over_only_if_its_base_is_forgotten(fast):
    x, held = fast(torch.randn(2)), torch.zeros(3)
    free, bound = torch.zeros(3)[1:], held[1:]
    free[:] = bound[:] = x
    assert is_accelerated(free) == (fast is accelerate)
    return free, held


@program
def weights_are_initialized_from_pytorchs_own_stream(fast):
    model = fast(nn.Linear(3, 2))
    nn.init.kaiming_normal_(model.weight)
    model.bias.data[1:].uniform_()
    return model.state_dict(), torch.rand(1)


@program
def a_hook_is_given_the_whole_of_a_gradient_that_comes_by_both_libraries(fast):
    w, calls = fast(leaf(3)), []
    w.register_hook(lambda gradient: calls.append(gradient.clone()) or gradient.clamp(max=2.5))
    for _ in range(2):
        out = torch.zeros(2, 3)
        out[1:][0] = w * 2
        (out.sum() + w.sum()).backward()
    return calls, w.grad


@program
def data_is_written_where_no_gradient_depends_on_it(fast):
    w, bias, mask = fast(leaf(3)), fast(leaf(3)), torch.tensor([1.0, 0, 1])
    for _ in range(3):
        y = torch.ones(3)
        for _ in range(2):
            w.data *= mask
            y = (y * w).tanh() + bias
        y.data.round_()
        bias.data.add_(1)
        y.square().sum().backward()
        w.data.sub_(w.grad, alpha=0.1)
    return w, bias.grad


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize(
    "write", [lambda w, y: w.data.mul_(2), lambda w, y: setattr(w, "data", w.data + 1), lambda w, y: y.data.round_()]
)
def test_a_write_to_data_that_would_change_a_gradient_raises(write, is_read):
    w = accelerate(leaf(3))
    loss = (y := (w * w).sigmoid()).sum()
    if is_read:
        loss.item()
    write(w, y)
    with pytest.raises(RuntimeError, match="written after the forward pass"):
        (loss + 1).backward()
    (w * w).sum().backward()
    assert torch.equal(w.grad, 2 * w)


@program
def legacy_variables(fast):
    x = torch.autograd.Variable(fast(leaf(3)).data * 2, requires_grad=True)
    y = torch.asarray(x.detach() + 1, requires_grad=True)
    (x * y + torch.autograd.Variable(x)).sum().backward()
    return x.grad, y.grad


@program
def products_with_a_constant_sparse_matrix(fast):
    x, entries = fast(leaf(4, 3)), torch.tensor([[0, 2, 2, 2], [1, 0, 3, 0]])
    adjacency = torch.sparse_coo_tensor(entries, torch.randn(4), (4, 4), check_invariants=True)
    with fallbacks(0):
        y = torch.spmm(adjacency, torch.sparse.mm(adjacency.t(), x).tanh()) + adjacency @ x
    y.square().sum().backward()
    return y, x.grad


@program
def a_scripted_module_after_an_accelerated_one(fast):
    first, second = fast(nn.Linear(3, 4)), torch.jit.script(nn.Linear(4, 2))
    second(first(torch.randn(5, 3))).square().sum().backward()
    return first.weight.grad, second.weight.grad


@program
def scripted_elementwise_functions_are_translated(fast):
    source = "def f(x, y):\n  return torch.add(1 - x, y, alpha=2) * 0.5 * torch.erf(x / 1.4)\n"
    x, y = fast(leaf(3)), leaf(3)
    with fallbacks(0):
        torch.jit.CompilationUnit(source).f(x, y).sum().backward()
    return x.grad, y.grad


@program
def a_version_rises_with_writes(fast):
    w = fast(leaf(3))
    versions = [w._version]
    w.sum().backward()
    versions.append(w._version)
    torch.optim.SGD([w], 0.1).step()
    return versions[1] == versions[0], w._version > versions[1]


@program
def a_scaler_skips_infinite_gradients_and_needs_no_fallback(fast):
    w, scaler = fast(leaf(3)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW([w], 0.1, fused=True)
    for factor in (1, torch.inf, 2):
        optimizer.zero_grad()
        scaler.scale((w * w * factor).sum()).backward()
        with fallbacks(0) if factor < 3 else contextlib.nullcontext():
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()
    return w, w.grad, scaler.get_scale()


@program
def a_factor_may_be_a_tensor_or_come_first(fast):
    x = fast(torch.randn(3))
    with fallbacks(0):
        return x.add(x, alpha=x[0]), x.addcmul(x, x, value=x[1]), x.add(2, x), x.clone().addcdiv_(-0.5, x, x.exp())


@program
def a_fallback_has_derivatives_of_any_order(fast):
    x, other = fast(leaf(3, 3)), leaf(3, 3)
    y = torch.linalg.householder_product(x * other, x[0] * 0.3)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sin().sum(), x, create_graph=True)
    second.sum().backward()
    return first, second, x.grad, other.grad


@program
def a_fallback_that_writes_without_saying_so(fast):
    x, mean, variance = fast(torch.randn(8, 3)), fast(torch.zeros(3)), fast(torch.ones(3))
    torch.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    return mean, variance


@program
def pytorchs_fused_kernel_updates_weights(fast):
    w, g, first, second = (fast(torch.rand(5)) for _ in range(4))
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8}
    torch._fused_adamw_([w], [g], [first], [second], [], [torch.ones(())], amsgrad=False, maximize=False, **settings)
    return w, first, second


@program
def a_view_that_pytorch_made_follows_its_base(fast):
    x = fast(leaf(8)) * 1
    windows = torch.ops.aten.unfold(x, 0, 3, 2)
    before = windows.clone()
    x.mul_(3)
    return before, windows, windows[1:].sum(), torch.autograd.grad(windows.square().sum(), x)


@program
def sparse_operands_and_results(fast):
    x, adjacency = fast(leaf(4, 3)), torch.eye(4).flip(0).to_sparse()
    (torch.sparse.mm(adjacency, x) * x).to_sparse().sum().backward()
    return x.grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor, y):
        context.factor = factor
        context.save_for_backward(x, y)
        return x * y, (x > 0)

    @staticmethod
    def backward(context, gradient, _):
        x, y = context.saved_tensors
        return -context.factor * gradient * y, None, gradient * x


REVERSED = Reversed.apply


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(output)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient * 7


@program
def custom_gradients(fast):
    x, y = fast(leaf(4)), leaf(4)
    hidden = REVERSED(x * 2, 0.5, y)[0].clone()
    Doubled.apply(hidden)
    hidden.sum().backward()
    (slope,) = torch.autograd.grad(Exp.apply(x).sum(), x, create_graph=True)
    return hidden, x.grad, y.grad, torch.autograd.grad(slope.sum(), x)


class ExpInPlace(Exp):
    @staticmethod
    def forward(x):
        return x.exp_()

    @staticmethod
    def setup_context(context, inputs, output):
        context.mark_dirty(output)
        context.save_for_backward(output)


@program
def the_second_derivative_through_a_saved_tensor_that_a_function_wrote(fast):
    x = fast(leaf(4))
    (slope,) = torch.autograd.grad(ExpInPlace.apply(x * 2).sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.sum(), x)


@program
def gradients_asked_for_tensors_whose_hooks_change_them(fast):
    """`grad` gives what a hook is given if the pass goes on from there, and otherwise what the hook leaves."""
    found = []
    for make in (lambda a: a * 3, lambda a: a.T, Exp.apply):
        x = fast(leaf(2, 2))
        hooked = make(a := x * 2)
        hooked.register_hook(lambda gradient: gradient * 10)
        loss = (hooked.sin() + hooked).sum()
        found += [torch.autograd.grad(loss, [*others, hooked], retain_graph=True) for others in ([], [a], [x])]
        loss.backward(inputs=[x, hooked])
        found += [x.grad, hooked.grad]
    return found


@program
def complex_values_in_a_custom_function_and_a_fallback(fast):
    x = fast(leaf(2, 2))
    Exp.apply(torch.linalg.matrix_exp(x * (1 + 2j))).abs().sum().backward()
    return x.grad


def checkpointed(fast, is_reentrant, is_input_fast):
    model, x = fast(nn.Sequential(nn.Linear(3, 3), nn.Tanh())), leaf(2, 3)
    x = fast(x) if is_input_fast else x
    checkpoint(model, checkpoint(model, x, use_reentrant=is_reentrant), use_reentrant=is_reentrant).sum().backward()
    return x.grad, [p.grad for p in model.parameters()]


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_input_fast", [False, True])
def test_checkpoints(is_reentrant, is_input_fast):
    same_as_eager(lambda fast: checkpointed(fast, is_reentrant, is_input_fast))


@program
def hooks_and_retained_gradients(fast):
    model = nn.Linear(3, 2)
    model.weight.register_hook(lambda gradient: gradient * 10)
    hidden = fast(model)(torch.randn(4, 3))
    hidden.retain_grad()
    hidden.register_hook(lambda gradient: None)
    hidden.square().sum().backward()
    return hidden.grad, model.weight.grad


@program
def data_is_shared_and_replaced(fast):
    w, source = fast(leaf(3)), fast(torch.randn(3))
    w.data.mul_(2)
    before = w.clone()
    w.data = source
    source.add_(1)
    y = w * 3
    y.data = y.data.round()
    y.square().sum().backward()
    w.grad.data = w.grad.data.clamp(max=1)
    return before, w, w.grad, source


@program
def a_module_changes_its_dtype(fast):
    model = fast(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(4, 3)).square().sum().backward()
    model.double()
    model(torch.randn(4, 3, dtype=torch.float64))[0].sum().backward()
    optimizer.step()
    return {name: x.float() for name, x in model.state_dict().items()}, model[0].weight.dtype.itemsize


@program
def grad_modes(fast):
    w = fast(leaf(3))
    with torch.no_grad():
        unseen = w * 2
        with torch.enable_grad():
            seen = w * 2
    with torch.inference_mode():
        inferred = w * 2
    assert hl.is_grad_enabled()
    return [x.requires_grad for x in (unseen, seen, inferred, w * 2)]


@program
def calls_from_cpp(fast):
    x = fast(leaf(3))
    copy = torch.tensor(x.detach(), requires_grad=True)
    scripted = torch.jit.CompilationUnit("def f(x):\n  return x * x.sin()\n").f
    (scripted(x) * copy + torch.as_tensor(x, dtype=torch.float64)).sum().backward()
    return x.grad, copy.grad


@program
def parameters_that_share_memory_stay_shared(fast):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = nn.Parameter(model[0].weight.data.T)
    with torch.no_grad():
        fast(model)[0].weight.mul_(2)
    return model(torch.randn(2, 3))


@program
def weights_follow_an_array_or_a_state_dict_that_is_held(fast):
    model, array = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)), np.ones((3, 3), np.float32)
    model[0].weight = nn.Parameter(torch.from_numpy(array[1:]))
    model[0].bias = nn.Parameter(torch.from_numpy(np.ones(3, np.float32)[1:]))
    state = model[1].state_dict()
    fast(model)
    assert is_accelerated(model[0].bias) == (fast is accelerate)
    array *= 2
    model(torch.randn(3)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return array.tolist(), state, model.state_dict()


@pytest.mark.filterwarnings(
    "ignore:To copy construct", "ignore:.*stay plain", "ignore:.*torch.jit", "ignore:This overload"
)
@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_as_in_eager(function, place):
    same_as_eager(function, rtol=1e-4, atol=1e-5)


def test_a_write_through_a_view_that_pytorch_made_raises():
    x = accelerate(torch.zeros(8))
    with pytest.raises(RuntimeError, match="cannot pass a write through the view that aten"):
        torch.ops.aten.unfold(x, 0, 2, 2).add_(1)
    assert not x.any()


def test_a_plan_never_writes_pytorchs_memory():
    model, batch = nn.ParameterList([nn.Parameter(torch.ones(64))]), torch.ones(64)
    optimizer = torch.optim.SGD(accelerate(model).parameters(), 0.1)
    with hl.mode("compile"):
        for _ in range(5):
            optimizer.zero_grad()
            (model[0] * batch).sum().backward()
            optimizer.step()
    assert batch.eq(1).all()
    torch.testing.assert_close(restore(model)[0].data, torch.full((64,), 0.5))


def test_restoring_keeps_identity_and_gradients():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    parameters = list(model.parameters())
    accelerate(model)(torch.randn(4, 3)).sum().backward()
    assert all(is_accelerated(p) and isinstance(p, nn.Parameter) for p in parameters)
    assert restore(model) is model
    assert all(
        p is q and type(p) is nn.Parameter and type(p.grad) is torch.Tensor
        for p, q in zip(parameters, model.parameters())
    )
    assert type(model(torch.randn(4, 3))) is torch.Tensor
    assert restore(parameters[0]) is parameters[0]


def test_gradients_flow_through_accelerate_and_restore():
    x = leaf(3)
    restore(accelerate(x * 2) * 3).sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


def test_a_model_passes_gradcheck():
    assert torch.autograd.gradcheck(accelerate(nn.Linear(2, 2).double()), leaf(2).double())


def test_a_fallback_is_counted_and_named():
    x = accelerate(torch.randn(2, 4))
    with hl.explain() as report, fallbacks(1):
        F.pdist(x)
        line = sys._getframe().f_lineno - 1
    assert f"ran on PyTorch: torch.nn.functional.pdist at {__file__}:{line}, 1 call" in str(report)


def test_pytorchs_own_error_is_raised():
    with pytest.raises(RuntimeError, match="must match the size of tensor b"):
        accelerate(torch.ones(3)) * torch.ones(4)


def test_an_untested_release_is_refused():
    source = (
        "import sys, types; sys.modules['torch'] = types.SimpleNamespace(__version__='2.4.1'); import hotloop.torch"
    )
    last_line = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: hotloop.torch is tested with PyTorch 2.13") and "2.4.1" in last_line

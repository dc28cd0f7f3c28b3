"""Accelerated models under PyTorch's compilers, `torch.func` and DDP."""

import functools
import io

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from torch_programs.beside import fallbacks, is_accelerated, same_as_eager

from hotloop.torch import accelerate

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*has been restored")
close = functools.partial(same_as_eager, rtol=1e-4, atol=1e-5)


def new_model():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def loss_of(model, weights, x):
    return func.functional_call(model, weights, x).square().sum()


def tangent(model, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        return forward_ad.unpack_dual(model(dual) + dual).tangent


TRANSFORMS = {
    "vmap": lambda model, x: torch.vmap(model)(x),
    "vmap of ours": lambda model, x: torch.vmap(torch.sin)(model(x)),
    "jacobians": lambda model, x: torch.vmap(func.jacrev(model))(model(x)),
    "vjp": lambda model, x: func.vjp(model, x)[1](model(x))[0],
    "jvp": lambda model, x: func.jvp(model, (model(x),), (x,))[1],
    "dual numbers": tangent,
    "gradients by example": lambda model, x: torch.vmap(func.grad(functools.partial(loss_of, model)), (None, 0))(
        dict(model.named_parameters()), x
    )["0.weight"],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_run_on_pytorch_and_gradients_come_back(name):
    def program(fast):
        model = fast(new_model())
        y = TRANSFORMS[name](model, torch.randn(2, 3))
        y.square().sum().backward()
        return y, model[0].weight.grad

    close(program)


def test_a_write_under_a_transform_raises():
    norm = accelerate(nn.BatchNorm1d(3))
    with pytest.raises(NotImplementedError, match=r"restore\(\) the model"):
        tangent(norm, torch.randn(2, 3))


@pytest.mark.parametrize("convert", [lambda model, x: torch.jit.script(model), torch.jit.trace])
def test_torchscript_gets_a_restored_model(convert):
    def program(fast):
        model, x = fast(new_model()), torch.randn(2, 3)
        scripted = fast(convert(model, fast(x)))
        with torch.no_grad():
            model[0].weight.mul_(2)
        torch.jit.save(scripted, file := io.BytesIO())
        return scripted(x), torch.jit.load(io.BytesIO(file.getvalue()))(x + 1)

    with pytest.warns(UserWarning, match="the model has been restored"):
        close(program)


def test_a_traced_function_takes_our_weights_for_constants():
    def program(fast):
        model = fast(new_model()).requires_grad_(False)
        return torch.jit.trace(lambda x: model(x) + x, torch.randn(2, 3))(torch.randn(2, 3))

    close(program)


def test_compiling_leaves_an_accelerated_model_to_hotloop():
    model, x, graphs = accelerate(new_model()), torch.randn(2, 3), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with fallbacks(0):
        assert torch.equal(compiled(x), model(x)) and is_accelerated(compiled(x))
    assert not graphs and next(iter(compiled.state_dict())) == "_orig_mod.0.weight"


def test_flops_are_counted():
    def program(fast):
        model, x = fast(new_model()), fast(torch.randn(2, 3))
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        return counter.get_total_flops()

    same_as_eager(program)


class Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        return result.round() if op is torch.ops.aten.addmm.default else result


class RoundingCalls(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        return result.round() if function.__name__ == "mul" else result


@pytest.mark.parametrize("mode", [Rounding, RoundingCalls])
def test_a_mode_sees_a_models_ops_and_refuses_loose_tensors(mode):
    def program(fast):
        model, x = fast(new_model()), fast(torch.randn(2, 3))
        with mode():
            return model(x) * 9

    close(program)
    x = accelerate(torch.ones(2))
    with mode(), pytest.raises(NotImplementedError, match="Mode cannot see"):
        x * 2
    assert (x * 2).tolist() == [2, 2]


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_ddp_gets_a_restored_model_and_keeps_it(group):
    model = accelerate(new_model())
    with pytest.warns(UserWarning, match="DistributedDataParallel needs plain tensors"):
        replica = nn.parallel.DistributedDataParallel(model)
    replica(torch.randn(2, 3)).sum().backward()
    assert model[2].bias.grad.tolist() == [2, 2, 2] and not is_accelerated(model[2].bias)
    with pytest.raises(NotImplementedError, match="DistributedDataParallel"):
        accelerate(model)


def test_collectives_write_accelerated_tensors(group):
    x, gathered, scattered = (accelerate(y) for y in (torch.arange(3.0), torch.zeros(3), torch.zeros(3)))
    torch.distributed.all_gather([gathered], x, async_op=True).wait()
    torch.distributed.scatter(scattered, [x * 2])
    assert gathered.tolist() == [0, 1, 2] and scattered.tolist() == [0, 2, 4]

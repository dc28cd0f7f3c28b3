"""Cases that the ranks of one job go through together, since starting a job costs more than any of them."""

import copy
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
from counting import assert_steady, counted
from tiers import assert_close

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import nn, optim
from hotloop.backends.cpu.cores import allowance, fair_share
from hotloop.distributed import DataParallel, all_gather, all_reduce, barrier, broadcast, buckets, rank, world_size
from hotloop.distributed.world import world

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def network(seed, dtype=hl.float32, device="cpu"):
    hl.random.seed(seed)
    return nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Linear(16, 3)).to(device, dtype)


def batch(step, dtype=hl.float32, device="cpu"):
    x = np.random.default_rng(step).normal(size=(24, 5))
    return hl.asarray(x, dtype=dtype, device=device), hl.asarray(x[:, :3].argmax(1), device=device)


def shard(tensors, part=0, parts=1):
    return [hl.asarray(x.numpy()[rank() :: world_size()][part::parts], device=x.device) for x in tensors]


def backward(model, x, y, weight=1.0):
    (F.cross_entropy(model(x), y) * weight).backward()


def assert_same_everywhere(tensors):
    for x in tensors:
        assert len({other.numpy().tobytes() for other in all_gather(x)}) == 1


def assert_same_gradients(model, alone, tolerance=None):
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            assert (ours.grad.dtype, ours.grad.device) == (ours.dtype, ours.device)
            assert_close(
                ours.grad.numpy().astype(np.float64), theirs.grad.numpy().astype(np.float64), tolerance or 1e-5
            )
            assert_same_everywhere([ours.grad])


def train(model, steps, optimizer, select=lambda tensors: tensors):
    for step in steps:
        optimizer.zero_grad()
        backward(model, *select(batch(step)))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@case
def ranks_reproduce_one_process():
    # Adam alone would hide a wrong scale.
    for make in (lambda x: optim.SGD(x, lr=0.1, momentum=0.9), lambda x: optim.AdamW(x, lr=0.01)):
        alone, model = network(0), DataParallel(network(rank()))
        train(alone, range(30), make(alone.parameters()))
        train(model, range(30), make(model.parameters()), shard)
        for ours, theirs, first in zip(model.parameters(), alone.parameters(), network(0).parameters(), strict=True):
            assert_close(ours.numpy(), theirs.numpy())
            assert abs(ours - first).max() > 0.01
        assert_same_everywhere(model.parameters())


@case
def a_steady_step_is_two_native_calls_and_one_bucket():
    model = DataParallel(network(0))
    optimizer, sizes = optim.AdamW(model.parameters(), lr=0.01), []
    train(model, range(5), optimizer, shard)
    add_up = world().add_up
    with pytest.MonkeyPatch.context() as patch, counted() as change:
        patch.setattr(world(), "add_up", lambda array: (sizes.append(array.size), add_up(array)))
        train(model, range(10), optimizer, shard)
    assert_steady(change)
    assert (change.flushes, change.native_calls) == (20, 20)
    assert sizes == [1 + 4, sum(x.size for x in model.parameters())] * 10


@case
def gradients_may_span_buckets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", 260)
        patch.setattr("hotloop.distributed.mpi._MOST_PER_MESSAGE", 7)
        alone, model = network(0), DataParallel(network(rank()))
        backward(alone, *batch(0))
        backward(model, *shard(batch(0)))
        assert_same_gradients(model, alone)


@case
def gradients_accumulate():
    alone, each_time, once = network(0), DataParallel(network(0)), DataParallel(network(0))
    backward(alone, *batch(0))
    for part in range(2):
        backward(each_time, *shard(batch(0), part, 2), 0.5)
    with once.no_sync():
        backward(once, *shard(batch(0), 0, 2), 0.5)
    held = once.module[0].weight.grad
    assert len({x.numpy().tobytes() for x in all_gather(held)}) == world_size()
    backward(once, *shard(batch(0), 1, 2), 0.5)
    assert once.module[0].weight.grad is held
    assert_same_gradients(each_time, alone)
    assert_same_gradients(once, alone)


class Experts(nn.Module):
    def __init__(self):
        hl.random.seed(0)
        self.experts = nn.ModuleList([nn.Linear(2, 2) for _ in range(5)])
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.tied = self.experts[0]

    def forward(self, x, choice):
        return (self.frozen(x if choice is None else self.experts[choice](x)) ** 2).sum()


@case
def a_gradient_is_absent_only_if_no_rank_has_it():
    x = hl.ones((1, 2), dtype=hl.float32).requires_grad_()
    for choices in ([0, 1, 2], [None, 3, 3], [None] * 3):
        alone, model = Experts(), DataParallel(Experts())
        (sum(alone(x, choice) for choice in choices[: world_size()]) / world_size()).backward()
        model(x, choices[rank()]).backward()
        assert_same_gradients(model, alone)
        assert model.module.experts[4].weight.grad is None


@case
def two_modules_take_turns():
    def step(maker, judge, x):
        made = maker(x)
        judge(made.detach()).mean().backward()
        assert all(parameter.grad is None for parameter in maker.parameters())
        (judge(made) ** 2).mean().backward()
        return nn.ModuleList([maker, judge])

    alone = step(network(0), nn.Linear(3, 1), batch(0)[0])
    both = step(DataParallel(network(rank())), DataParallel(nn.Linear(3, 1)), shard(batch(0))[0])
    assert_same_gradients(both, alone)


@case
def averaging_follows_copies_jit_and_the_bare_module():
    alone, bare = network(0), DataParallel(network(0)).module
    copied, jitted = copy.deepcopy(DataParallel(network(0))), DataParallel(network(0))
    backward(alone, *batch(0))
    for model, call in ((bare, bare), (copied, copied), (jitted, hl.jit(jitted))):
        for _ in range(2):
            model.zero_grad()
            backward(call, *shard(batch(0)))
            assert_same_gradients(model, alone)


@case
def one_rank_may_work_alone_between_steps():
    model = DataParallel(network(0))
    if rank() == 0:
        with hl.no_grad():
            model(batch(0)[0]).numpy()
        backward(network(1), *batch(0))
    barrier()


@case
def buffers_are_rank_zeros():
    x = hl.arange(8.0).reshape(4, 2) + rank()
    shared, own = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    shared.register_buffer("constant", hl.broadcast_to(hl.asarray([-hl.inf, hl.nan]), (3, 2)))
    shared.register_buffer("mask", hl.asarray([rank() == 0]))
    for model in (DataParallel(shared), DataParallel(own, broadcast_buffers=False)):
        for _ in range(4):
            model(x).sum().backward()
    assert_close(shared.running_mean, np.float32([3, 4]) * (1 - 0.9**4))
    assert_close(own.running_mean, (np.float32([3, 4]) + rank()) * (1 - 0.9**4))
    assert (shared.num_batches_tracked.item(), shared.mask.item()) == (4, True)
    assert_same_everywhere(shared.buffers())


@case
def every_float_type_is_averaged():
    dtypes = (hl.float16, hl.bfloat16, hl.float32, hl.float64)
    weights = DataParallel(nn.ParameterList([nn.Parameter(hl.full((), rank(), dtype=x)) for x in dtypes])).module
    # A sum of these overflows in the type itself.
    gradients = [hl.asarray(hl.finfo(dtype).max * (0.9 - rank() / 8), dtype=dtype) for dtype in dtypes]
    sum((x * gradient).astype(hl.float64) for x, gradient in zip(weights, gradients)).backward()
    for x, gradient in zip(weights, gradients):
        mean = sum(float(each) / world_size() for each in all_gather(gradient))
        assert (x.item(), x.grad.dtype) == (0, gradient.dtype)
        assert float(x.grad) == pytest.approx(mean, rel=2 * hl.finfo(x.dtype).eps)


@case
def collectives_agree_with_numpy():
    for dtype in (hl.bool, hl.int8, hl.uint8, hl.uint64, hl.float16, hl.bfloat16, hl.float32, hl.complex128):
        for shape in ((), (0, 2), (3, 2)):
            size = world_size()
            everyones = np.random.default_rng(0).integers(0, 128, (size, *shape)).astype(dtype.numpy)
            x = hl.asarray(everyones[rank()]).T
            everyones = [np.asarray(each).T for each in everyones]
            wide = np.array(everyones, np.float32 if dtype.is_half else None)
            pairs = [(broadcast(x, size - 1), everyones[-1]), *zip(all_gather(x), everyones, strict=True)]
            for op in ["sum"] + ["mean"] * dtype.is_inexact + ["max", "min"] * (not dtype.is_complex):
                expected = np.asarray(getattr(np, op)(wide, axis=0))
                pairs.append((all_reduce(x, op), expected.astype(dtype.numpy) if dtype.is_half else expected))
            for result, expected in [*pairs, (x, everyones[rank()])]:
                assert (result.dtype.numpy, result.shape) == (expected.dtype, expected.shape)
                assert result.tolist() == expected.tolist()
    for op in ("max", "min"):
        assert hl.isnan(all_reduce(hl.where(hl.arange(world_size()) == rank(), hl.nan, 1.0), op)).all()
    assert [x.tolist() for x in all_gather(hl.arange(rank()))] == [list(range(n)) for n in range(world_size())]
    assert all_reduce(1).item() == world_size()


@case
def a_collective_has_no_gradient():
    x = hl.ones(2).requires_grad_()
    for result in (all_reduce(x), broadcast(x), all_gather(x)[0]):
        with pytest.raises(RuntimeError, match="have no gradient"):
            (result + x).sum().backward()


def _differently_frozen():
    model = DataParallel(nn.Linear(2, 2))
    model.module.bias.requires_grad_(rank() == 0)
    model(hl.ones(2)).sum().backward()


def _past_the_wrapper():
    model = DataParallel(nn.Linear(2, 2))
    (model if rank() else model.module)(hl.ones(2)).sum().backward()


def _with_a_new_parameter():
    model = DataParallel(nn.Linear(2, 2))
    model.module.bias = nn.Parameter(hl.ones(2))
    model(hl.ones(2)).sum().backward()


def _with_a_graph():
    model = DataParallel(nn.Linear(2, 2))
    (model(hl.ones(2)) ** 2).sum().backward(create_graph=True)


@case
def ranks_that_differ_all_raise_and_can_go_on():
    for call, message in [
        (lambda: all_reduce(hl.ones(rank() + 1)), r"rank 0 has float32 of shape \(1,\), and rank 1 has .* \(2,\)"),
        (lambda: all_reduce(1.0, "max" if rank() else "sum"), "rank 0 has op 'sum', and rank 1 has op 'max'"),
        (lambda: all_gather(1 if rank() else 1.0), "rank 0 has float32, and rank 1 has int64"),
        (lambda: broadcast(1, rank()), "rank 0 has src 0, and rank 1 has src 1"),
        (lambda: all_reduce(1) if rank() else barrier(), "rank 0 is at barrier, and rank 1 at all_reduce"),
        (lambda: DataParallel(nn.Linear(2, 2 + rank())), r"rank 1 has weight: float32 of shape \(3, 2\)"),
        (_differently_frozen, "rank 0 has bias: .* rank 1 has nothing more"),
        (_past_the_wrapper, "rank 0 has no training call of the wrapper"),
        (_with_a_new_parameter, "wrap it again"),
        (_with_a_graph, "no graph"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
        assert all_reduce(1).item() == world_size()


@case
def ranks_share_the_cores():
    assert hl.get_num_threads() == max(1, int(os.environ["THREADS_ALONE"]) // world_size())


@case
def mpi4py_works_as_it_does_alone():
    from mpi4py import MPI

    assert (MPI.COMM_WORLD.allreduce(1), MPI.Query_thread()) == (world_size(), MPI.THREAD_MULTIPLE)
    with pytest.raises(MPI.Exception):
        MPI.COMM_WORLD.send(0, dest=world_size())


def _in_a_child():
    with pytest.raises(RuntimeError, match="only a rank can take part"):
        barrier()
    sys.exit(10 + rank())


@case
def a_ranks_child_knows_the_rank_and_stays_out():
    if rank() == 1:
        child = multiprocessing.get_context("fork").Process(target=_in_a_child)
        child.start()
        child.join()
        assert child.exitcode == 11
        program = "from hotloop.distributed import *; print(rank(), world_size())"
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"1 {world_size()}\n"
    barrier()


def on_a_device(device):
    """Only rank 1 is on it, which is the harder case and compiles once."""
    device = device if rank() == 1 else "cpu"
    model = DataParallel(nn.Linear(2, 1, bias=False, device=device))
    (model.module.weight * (rank() + 1.0)).sum().backward()
    gradient, total = model.module.weight.grad, all_reduce(hl.asarray([2.0], device=device))
    assert (gradient.device, total.device) == (device, device)
    assert (gradient.tolist(), total.item()) == ([[1.5, 1.5]], 4)
    assert_same_everywhere(model.parameters())


def on_a_host_of_its_own(cores):
    gradients_accumulate()
    assert all_reduce(np.full(1_000_000, rank() + 1, np.float32)).numpy().tolist() == [3] * 1_000_000
    assert os.sched_getaffinity(0) == cores
    assert hl.get_num_threads() == fair_share(allowance(), [])


def main(names):
    for name in names:
        hl.random.seed(rank())
        CASES[name]()
        os.write(1, f"{name}\n".encode())

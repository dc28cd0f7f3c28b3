"""Without a launcher the world has size 1, and everything works without MPI."""

import numpy as np
import pytest
from counting import counted, run_python

import hotloop as hl
from hotloop import distributed, nn, optim
from hotloop.distributed import buckets, world


def test_mpi_is_not_loaded():
    program = """
        import sys
        hl.distributed.DataParallel(hl.nn.Linear(2, 2))(hl.ones(2)).sum().backward()
        hl.distributed.barrier()
        print(hl.distributed.rank(), hl.distributed.world_size(), "mpi4py" in sys.modules)
        print(sys.excepthook is sys.__excepthook__, "hotloop.distributed.launcher" in sys.modules)
    """
    assert run_python(program) == ["0", "1", "False", "True", "False"]


def test_a_signal_handler_cannot_join_a_second_time(monkeypatch):
    def join():
        with pytest.raises(RuntimeError, match="is joining"):
            distributed.rank()
        return world.World()

    monkeypatch.setattr(world, "_world", None)
    monkeypatch.setattr(world, "_join", join)
    assert distributed.world_size() == 1


def test_collectives_give_copies():
    x = hl.asarray([1.0, 2.0])
    results = [distributed.all_reduce(x, op) for op in ("sum", "mean", "max", "min")]
    for result in [*results, distributed.broadcast(x), *distributed.all_gather(x)]:
        result += 1
        assert (result.tolist(), x.tolist()) == ([2, 3], [1, 2])


def test_a_wrapped_step_is_still_one_flush():
    model = distributed.DataParallel(nn.Linear(2, 2))
    optimizer, x = optim.SGD(model.parameters(), lr=0.1), hl.ones((3, 2))
    with hl.mode("compile"), counted() as change:
        model(x).sum().backward()
        optimizer.step()
    assert change.flushes == 1
    assert list(model.state_dict()) == ["module.weight", "module.bias"]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: distributed.all_reduce(1.0, "median"), ValueError, "not 'median'"),
        (lambda: distributed.all_reduce(1, "mean"), TypeError, "no mean of int64"),
        (lambda: distributed.all_reduce(1j, "max"), TypeError, "no max of complex64"),
        (lambda: distributed.broadcast(1, 1), ValueError, "no rank 1 in a world of size 1"),
        (lambda: distributed.DataParallel(len), TypeError, "takes an nn.Module"),
    ],
)
def test_bad_arguments_raise(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_a_bucket_holds_one_dtype_and_a_limited_size(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 40)
    tensors = [hl.zeros(4), hl.zeros(2, dtype=hl.float64), hl.zeros((2, 3)), hl.zeros(11), hl.zeros(())]
    layout = [(flat.dtype, flat.size) for flat, _ in buckets.buckets(tensors, lambda x: x.dtype.numpy)]
    assert layout == [(np.float32, 10), (np.float32, 11), (np.float32, 1), (np.float64, 2)]


@pytest.mark.parametrize(
    "variables",
    [{}, {"SLURM_STEP_NUM_TASKS": "1"}, {"SLURM_STEP_NUM_TASKS": "2", "TORCHELASTIC_RUN_ID": "none"}],
)
def test_torchrun_is_refused(variables, monkeypatch):
    monkeypatch.setattr(world, "_world", None)
    for name, value in {"WORLD_SIZE": "4", "RANK": "1", **variables}.items():
        monkeypatch.setenv(name, value)
    for call in (distributed.rank, lambda: distributed.DataParallel(nn.Linear(1, 1))):
        with pytest.raises(RuntimeError, match="mpiexec -n 4"):
            call()


def test_torchrun_with_one_process_is_a_world_of_one(monkeypatch):
    monkeypatch.setattr(world, "_world", None)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert distributed.world_size() == 1

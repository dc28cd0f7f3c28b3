"""Tensors of every dtype on their way out and back: NumPy, DLPack, pickle and text."""

import pickle

import numpy as np
import pytest
import torch
from counting import counted
from tiers import ALL_DTYPES, assert_same, sample, whole_numbers

import hotloop as hl


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_round_trips(dtype):
    array = sample((3, 4), dtype)
    x = hl.asarray(array).T[::-1]
    assert x.dtype is getattr(hl, dtype)
    for returned in (
        np.asarray(x),
        pickle.loads(pickle.dumps(x)),
        hl.asarray(x.tolist(), dtype=x.dtype),
        hl.from_dlpack(x),
    ):
        assert_same(returned, array.T[::-1])
    assert pickle.loads(pickle.dumps(x.dtype)) is x.dtype


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_dlpack_with_pytorch(dtype):
    array = whole_numbers((3, 4), dtype)
    exported = torch.from_dlpack(hl.asarray(array).T)
    assert (exported.dtype, exported.tolist()) == (getattr(torch, dtype), array.T.tolist())
    assert_same(hl.from_dlpack(exported[::2]), array.T[::2])


def test_a_shared_export_is_read_only_and_outlasts_writes(tier):
    x = hl.arange(3.0, device="cpu") * 2
    shared = np.from_dlpack(x, copy=False)
    assert np.shares_memory(shared, x.numpy())
    assert not shared.flags.writeable
    x += 1
    assert (x.tolist(), shared.tolist()) == ([1, 3, 5], [0, 2, 4])


@pytest.mark.parametrize("copy", [None, True, False])
def test_a_reversed_view_goes_out_only_as_a_copy(place, copy):
    array = sample((3, 4), "float32")
    x = hl.asarray(array)
    for view in (np.s_[::-1], np.s_[:, ::-2]):
        if copy is False:
            with pytest.raises(BufferError, match="copy=False"):
                x[view].__dlpack__(max_version=(1, 0), copy=False)
        else:
            assert torch.from_dlpack(x[view], copy=copy).tolist() == array[view].tolist()


@pytest.mark.parametrize("view", [np.s_[:0:-1], np.s_[::-1, :0], np.s_[:0, ::-1]], ids=str)
def test_a_reversal_that_moves_nothing_is_shared(view):
    array = sample((2, 4), "float32")
    x = hl.asarray(array)[view]
    assert torch.from_dlpack(x, copy=False).tolist() == array[view].tolist()
    assert not np.from_dlpack(x, copy=False).flags.writeable


def test_only_our_own_tensors_come_in_shared():
    x = hl.zeros(2)
    shared, copied = hl.from_dlpack(x, copy=False), hl.from_dlpack(x)
    x += 1
    assert (shared.tolist(), copied.tolist()) == ([1, 1], [0, 0])
    with pytest.raises(BufferError, match="copy=False"):
        hl.from_dlpack(np.zeros(2), copy=False)


@pytest.mark.parametrize(
    "text",
    [
        "Tensor([ True, False], dtype=bool)",
        "Tensor(-3, dtype=int8)",
        "Tensor([0.1, 2. ], dtype=float16)",
        "Tensor([ 0.5 , -1.25], dtype=bfloat16)",
        "Tensor([1.+2.j, 0.-1.j], dtype=complex64)",
        "Tensor([[1, 2],\n        [3, 4]], dtype=uint64)",
    ],
)
def test_repr(text):
    assert repr(eval(text, {**vars(hl), "Tensor": hl.asarray})) == text


@pytest.mark.parametrize("mode", ["auto", "compile"])
@pytest.mark.parametrize("dtype", ["bool", "int32", "bfloat16", "float32", "complex128"])
def test_reading_a_computed_tensor_runs_nothing(mode, dtype):
    with hl.mode(mode):
        x = hl.asarray(sample((5, 7), dtype)) * True
        with counted() as change:
            for row in range(5):
                element = x[np.int64(row), -2]
                assert complex(element) == element.item() == x.T[5].tolist()[row] == list(x[row])[5].item()
                assert bool(element) == bool(x.numpy()[row, 5])
                assert repr(x[row:, ::2]).startswith("Tensor(")
                assert f"{element}" == str(element.item())
    assert (change.flushes, change.plans_built, change.kernels_compiled, change.kernels_loaded) == (0, 0, 0, 0)

"""What the value tests share: sample data, and comparisons with NumPy, PyTorch and finite differences."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import hotloop as hl
from hotloop.runtime import interpreter, periods, single_ops, tiering
from hotloop.runtime.novelty import NOVELTY
from hotloop.runtime.rolling import FRAGMENTS
from hotloop.runtime.tiering import Tiers
from hotloop.runtime.tree import TREE

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "float32", "float64")
NUMBERS = INTEGERS + FLOATS
DTYPES = ("bool", *NUMBERS)
COMPLEX = ("complex64", "complex128")
REAL_DTYPES = (*DTYPES, "bfloat16")
ALL_DTYPES = (*REAL_DTYPES, *COMPLEX)

LARGE = 200_003
"""Odd, and enough for the cheapest kernel to be shared among threads."""


def forget_traces():
    """The next trace is seen for the first time, so its plan is made for its own sizes."""
    hl.sync()
    TREE.root.children.clear()
    FRAGMENTS.clear()
    single_ops.ACCOUNTS.clear()
    NOVELTY.__init__()


def unrolled():
    """In the block, a trace that is compiled gets one plan, however many turns its loops have."""
    return mock.patch.object(Tiers, "_roll", lambda *arguments: None)


@contextlib.contextmanager
def rolled():
    """In the block, a trace that is compiled is cut into fragments wherever two ops repeat."""
    with (
        mock.patch.object(periods, "LEAST_SAVING", 2),
        mock.patch.object(tiering, "LEAST_SAVING", 2),
        mock.patch.object(Tiers, "_prefers", lambda self, rolled: bool(rolled.cut.calls)),
        mock.patch.object(Tiers, "_should_unroll", lambda *arguments: False),
    ):
        yield


@contextlib.contextmanager
def op_by_op_natively():
    """In the block, no trace is compiled, and each op that can have a plan of its own gets one at once."""
    with (
        mock.patch.object(Tiers, "run", lambda *arguments: False),
        mock.patch.multiple(single_ops, _TRACES_TO_PLAN=0, COMPILING=0),
        mock.patch.multiple(interpreter, _FUNCTIONS={}, saving_of_plan=lambda calls, elements: calls),
    ):
        yield


@contextlib.contextmanager
def threads(count):
    previous = hl.get_num_threads()
    hl.set_num_threads(count)
    try:
        yield
    finally:
        hl.set_num_threads(previous)


@contextlib.contextmanager
def natively(required=True):
    """Everything recorded in the block is computed at its end, and without a reference kernel."""
    hl.sync()
    before = hl.stats().reference_launches
    yield
    hl.sync()
    launches = hl.stats().reference_launches - before
    assert not (required and launches), f"{launches} reference kernels ran"


def is_float(dtype):
    return np.dtype(dtype).kind == "f" or np.dtype(dtype) == ml_dtypes.bfloat16


def sample(shape, dtype="float64", seed=0):
    """Normal floats, or integers from the dtype's whole range."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if is_float(dtype):
        return np.asarray(generator.standard_normal(shape), dtype)
    if dtype.kind == "c":
        return np.asarray(generator.standard_normal(shape) + 1j * generator.standard_normal(shape), dtype)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.5)
    return np.asarray(generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def whole_numbers(shape, dtype="float32", seed=0):
    """So small that sums of their products are exact in any order."""
    return np.asarray(np.random.default_rng(seed).integers(-3, 4, shape)).astype(dtype)


def special_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        parts = [0.0, -0.0, 0.5, -1, 3, np.inf, -np.inf, np.nan]
        return np.array([complex(real, imaginary) for real in parts for imaginary in parts], dtype)
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        extremes = [info.smallest_subnormal, info.smallest_normal / 2, info.smallest_normal, info.eps, info.max]
        sizes = np.array([0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20, 100, 1000, 1 / info.eps, np.inf, *extremes], dtype)
        return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100, info.max // 2 + 1, info.max - 1, info.max]
    return np.array(values + ([-1, -2, -7, -info.bits, info.min + 1, info.min] if info.min else []), dtype)


def elements(x):
    """As a NumPy array, whether or not it requires a gradient."""
    with hl.no_grad():
        return np.asarray(x)


def difference(actual, expected, ulps=0, signed_zeros=True):
    """Says how two arrays differ, or gives None. NaNs match each other, and infinities only themselves."""
    actual, expected = elements(actual), elements(expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"got {actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    if expected.dtype.kind == "c":
        parts = [np.stack([x.real, x.imag], -1) for x in (actual, expected)]
        return difference(*parts, ulps, signed_zeros)
    if expected.dtype == ml_dtypes.bfloat16:
        return difference(actual.astype(np.float32), expected.astype(np.float32), ulps << 16, signed_zeros)
    right = actual == expected
    if expected.dtype.kind == "f":
        if ulps:
            with np.errstate(all="ignore"):
                step = np.spacing(np.minimum(abs(expected), np.finfo(expected.dtype).max / 2))
                right |= abs(actual - expected) <= ulps * step
        if signed_zeros:
            right &= (actual != 0) | (expected != 0) | (np.signbit(actual) == np.signbit(expected))
        right |= np.isnan(actual) & np.isnan(expected)
    if right.all():
        return None
    wrong = np.flatnonzero(~right)
    first = wrong[:5]
    return f"{wrong.size} of {right.size} wrong; at {first} got {actual.flat[first]}, expected {expected.flat[first]}"


def assert_same(actual, expected, ulps=0, signed_zeros=True):
    found = difference(actual, expected, ulps, signed_zeros)
    assert found is None, found


def assert_close(actual, expected, tolerance=None, label=""):
    """To rounding, relative to the largest finite element."""
    actual, expected = elements(actual), elements(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    tolerance = tolerance or {2: 4e-3, 4: 1e-5, 8: 1e-12}[expected.dtype.itemsize]
    scale = float(abs(expected[np.isfinite(expected)]).max(initial=0)) or 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)


class Case(NamedTuple):
    """`function` takes a namespace, `hl` or `np`, and then the inputs as its arrays."""

    name: str
    function: Callable
    inputs: tuple
    expected: Callable | None = None
    """Takes the inputs, where NumPy's own answer is not the right one."""
    ulps: int = 0
    signed_zeros: bool = True
    native: bool = True
    widens: bool = True
    """Whether NumPy is given bfloat16 as float32."""


def run_cases(cases, native=False):
    """One trace for the cases that have native kernels and one for the rest. Gives each case with its result."""
    tensors = {id(x): hl.asarray(x) for case in cases for x in case.inputs}
    results = []
    for kind in (True, False):
        with natively(native and kind):
            chosen = [case for case in cases if case.native == kind]
            results += [(case, case.function(hl, *[tensors[id(x)] for x in case.inputs])) for case in chosen]
    return results


def _expected(case):
    """NumPy's result. It works out bfloat16 in float32, since its own loops round at every step or mishandle NaN."""
    inputs = [x.astype(np.float32) if x.dtype == ml_dtypes.bfloat16 and case.widens else x for x in case.inputs]
    with np.errstate(all="ignore"):
        result = np.asarray(case.expected(*inputs) if case.expected else case.function(np, *inputs))
        was_widened = any(wide is not x for wide, x in zip(inputs, case.inputs))
        return result.astype(ml_dtypes.bfloat16) if was_widened and result.dtype == np.float32 else result


def check_cases(cases, native=False):
    faults = []
    for case, result in run_cases(cases, native):
        if found := difference(result, _expected(case), case.ulps, case.signed_zeros):
            faults.append(f"{case.name}: {found}")
    assert not faults, "\n".join(faults)


def leaf(array):
    return hl.asarray(array).requires_grad_()


def _along(outputs, inputs, cotangent, directions, create_graph):
    """The derivative of `outputs` in one direction, by a backward pass."""
    gradients = hl.autograd.grad(outputs, inputs, cotangent, create_graph=create_graph, allow_unused=True)
    assert all(g is None or (g.shape, g.dtype) == (x.shape, x.dtype) for g, x in zip(gradients, inputs))
    return sum(((g * v).sum() for g, v in zip(gradients, directions) if g is not None), hl.zeros((), dtype=hl.float64))


def check_gradients(function, *inputs):
    """The first and second derivatives, in random directions, against central differences on the reference tier."""
    shape = function(*map(hl.asarray, inputs)).shape
    point = [*inputs, sample(shape, seed=100)]
    first_way, second_way = ([sample(x.shape, seed=seed + n) for n, x in enumerate(point)] for seed in (200, 300))

    def value(arrays):
        return (function(*map(hl.asarray, arrays[:-1])) * point[-1]).sum()

    def slope(arrays):
        *operands, cotangent = tensors = [leaf(x) for x in arrays]
        return _along(function(*operands), operands, cotangent, first_way, True), tensors

    def central(scalar, directions, step=1e-6):
        ahead, behind = (
            scalar([np.asarray(x + h * v) for x, v in zip(point, directions)]).item() for h in (step, -step)
        )
        return (ahead - behind) / (2 * step)

    first, tensors = slope(point)
    second = _along(first, tensors, None, second_way, False) if first.requires_grad else hl.zeros(())
    with hl.mode("eager"):
        expected = central(value, first_way), central(lambda arrays: slope(arrays)[0], second_way)
    np.testing.assert_allclose([first.item(), second.item()], expected, rtol=1e-6, atol=1e-7)


def check_against_torch(ours, theirs, *inputs, tolerance=None):
    """The result, and the gradient of every float input."""
    import torch

    tensors = [leaf(x) if x.dtype.kind == "f" else hl.asarray(x) for x in inputs]
    peers = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    result, expected = ours(*tensors), theirs(*peers)
    cotangent = sample(tuple(expected.shape), expected.detach().numpy().dtype, seed=100)
    result.backward(hl.asarray(cotangent))
    expected.backward(torch.tensor(cotangent))
    assert_close(result, expected.detach(), tolerance, "the result")
    for position, (tensor, peer) in enumerate(zip(tensors, peers)):
        assert (tensor.grad is None) == (peer.grad is None), f"the gradient of input {position}"
        if peer.grad is not None:
            assert_close(tensor.grad, peer.grad, tolerance, f"the gradient of input {position}")

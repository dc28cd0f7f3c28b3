"""An op takes memory in proportion to its operands and its result, forward and backward, on each tier."""

import numpy as np
import pytest
import torch
import torch.nn.functional as peer
from counting import peak_bytes
from tiers import assert_close, leaf, sample, threads, whole_numbers

import hotloop as hl
import hotloop.nn.functional as F
from hotloop.backends.reference import blockwise

MOST_COPIES = 16
SPARE_BYTES = 6 << 20
"""For the reference tier's blocks and a thread's scratch."""

# Each function takes `F` or its peer. Done plainly, these would take several times the memory allowed, or the time.
CASES = {
    "blur": (lambda F, x, w: F.conv2d(x, w, padding=15), (1, 1, 131, 150), (1, 1, 31, 31)),
    "blur of each channel": (lambda F, x, w: F.conv2d(x, w, padding=10, groups=3), (1, 3, 99, 90), (3, 1, 21, 21)),
    "patches": (lambda F, x, w: F.conv2d(x, w, stride=16), (2, 3, 64, 83), (32, 3, 16, 16)),
    "large strided window": (lambda F, x, w: F.conv2d(x, w, stride=2), (1, 2, 150, 151), (3, 2, 33, 33)),
    "dilated": (lambda F, x, w: F.conv2d(x, w, stride=2, dilation=3), (2, 4, 101, 100), (4, 4, 15, 15)),
    "template": (lambda F, x, w: F.conv2d(x, w), (1, 1, 110, 111), (1, 1, 100, 100)),
    "filters": (lambda F, x, w: F.conv1d(x, w, groups=2), (1, 2, 10_001), (2, 1, 1001)),
    "frames": (lambda F, x, w: F.conv1d(x, w, stride=160), (2, 1, 10_001), (16, 1, 400)),
    "upsampling": (lambda F, x, w: F.conv_transpose2d(x, w, stride=16, groups=2), (1, 2, 9, 8), (2, 1, 32, 32)),
    "dilating maximum": (lambda F, x: F.max_pool2d(x, 31, 1, 15), (1, 1, 131, 150)),
    "moving average": (lambda F, x: F.avg_pool2d(x, (1, 1000), 1), (1, 1, 2, 10_001)),
    "a matrix for a batch": (lambda F, a, b: a @ b, (300, 310), (101, 310, 2)),
    "a batch of one": (lambda F, a, b: a @ b, (101, 1, 310), (1, 310, 300)),
    "crossed batches": (lambda F, a, b: a @ b, (7, 1, 5, 2, 300), (3, 1, 300, 301)),
    "attention": (lambda F, *x: F.scaled_dot_product_attention(*x, is_causal=True), *[(1, 2, 1501, 8)] * 3),
}


def allowed(*arrays):
    return MOST_COPIES * sum(x.nbytes for x in arrays) + SPARE_BYTES


@pytest.fixture(autouse=True)
def _two_threads():
    """Each thread has scratch of its own."""
    with threads(2):
        yield


@pytest.mark.parametrize("name", CASES)
def test_a_function_and_its_gradients(tier, name):
    function, *shapes = CASES[name]
    arrays = [sample(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    peers = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = function(peer, *peers)
    cotangent, found = sample(tuple(expected.shape), "float32", 100), []
    expected.backward(torch.tensor(cotangent))

    def run():
        tensors = [leaf(x) for x in arrays]
        result = function(F, *tensors)
        result.backward(hl.asarray(cotangent))
        found[:] = [result.detach(), *[x.grad for x in tensors]]

    run()
    for ours, theirs in zip(found, [expected.detach(), *[x.grad for x in peers]], strict=True):
        assert_close(ours, theirs, 1e-4)
    assert peak_bytes(run) < allowed(*arrays, cotangent)


def test_the_first_call_of_a_wide_blur_and_of_a_gradient_through_patches(place):
    def blur():
        y = F.conv2d(hl.ones((1, 1, 512, 512)), hl.ones((1, 1, 51, 51)), padding=25).numpy()
        assert (y[0, 0, 0, 0], y[0, 0, 256, 256]) == (26 * 26, 51 * 51)

    def patches():
        x = hl.ones((4, 3, 224, 224)).requires_grad_()
        F.conv2d(x, hl.ones((768, 3, 16, 16)), stride=16).sum().backward()
        assert (x.grad.numpy() == 768).all()

    assert max(peak_bytes(blur), peak_bytes(patches)) < 64 << 20


@pytest.mark.parametrize("dtype", ["int64", "int16", "bool", "complex64", "bfloat16"])
@pytest.mark.parametrize("batches", [((), ()), ((2,), (2,)), ((), (3,))], ids=str)
def test_a_product_after_other_sizes(tier, dtype, batches):
    def multiply(a, b):
        return hl.einsum("...ij,...jk", a, b) if dtype == "bool" else a @ b

    for rows, depth, columns in [(5, 6, 7), (9, 8, 11), (201, 200, 230)]:
        a, b = (whole_numbers((*x, *y), dtype) for x, y in zip(batches, [(rows, depth), (depth, columns)]))
        result = multiply(hl.asarray(a), hl.asarray(b)).numpy()
        np.testing.assert_array_equal(result, (a @ b).astype(dtype))
    assert peak_bytes(lambda: multiply(hl.asarray(a), hl.asarray(b)).numpy()) < allowed(a, b, result)


def test_attention_that_was_planned_for_few_queries(tier):
    for length in (2, 3, 3001):
        x = sample((length, 8), "float32")
        peak = peak_bytes(lambda x=x: F.scaled_dot_product_attention(*[hl.asarray(x)] * 3).numpy())
    assert peak < allowed(x, x, x, x)


@pytest.mark.parametrize("block", [1, 200, 1500])
@pytest.mark.parametrize(("causal", "masked", "dropout"), [(True, False, 0.3), (False, True, 0), (False, True, 0.3)])
def test_attention_in_blocks_agrees_with_its_definition(monkeypatch, block, causal, masked, dropout):
    arrays = [sample((3, 2, length, 4), seed=seed) for seed, length in enumerate((19, 23, 23))]
    mask = sample((3, 1, 19, 23)) > 0
    mask[1, 0, 5] = False
    results = []
    for elements in (blockwise.BLOCK_ELEMENTS, block):
        monkeypatch.setattr(blockwise, "BLOCK_ELEMENTS", elements)
        monkeypatch.setattr("hotloop.runtime.interpreter._FUNCTIONS", {})
        hl.random.seed(1)
        with hl.mode("eager"):
            tensors = [leaf(x) for x in arrays]
            result = F.scaled_dot_product_attention(*tensors, hl.asarray(mask) if masked else None, dropout, causal)
            (result * result).sum().backward()
        results.append([result.detach(), *[x.grad for x in tensors]])
    for whole, in_blocks in zip(*results):
        assert_close(in_blocks, whole)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("product", [F.linear, lambda x, w: x @ w.T], ids=["linear", "matmul"])
def test_a_large_16_bit_weight_is_never_widened_whole(tier, product, dtype):
    dtype = getattr(hl, dtype).numpy
    x, w, found = whole_numbers((2, 1, 301), dtype), whole_numbers((9001, 301), dtype, 1), []
    tensors = hl.asarray(x), hl.asarray(w)

    def run():
        found[:] = [product(*tensors).numpy()]

    run()
    # The eager mode stores the transpose.
    assert peak_bytes(run) < w.nbytes * 1.5
    assert (found[0] == (x.astype(np.float32) @ w.astype(np.float32).T).astype(dtype)).all()

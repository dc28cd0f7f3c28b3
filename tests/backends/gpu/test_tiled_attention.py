"""Attention's kernels on a device, against its formulas in float64, and the memory that they take."""

import re

import numpy as np
import pytest
from counting import counted, kernel_calls
from tiers import assert_close, assert_same, leaf, sample

import hotloop as hl
import hotloop.nn.functional as F
from hotloop.backends.gpu.attention_kernel import JoinParts, Pass, TiledAttention, generate_attention, generate_join
from hotloop.backends.gpu.nvrtc import Nvrtc
from hotloop.ir.dtypes import bfloat16, float16, float32, float64


def by_formula(query, key, value, gradient, mask=None, is_causal=False):
    """The result and the three gradients."""
    query, key, value, gradient = (x.astype(float) for x in (query, key, value, gradient))
    scale = query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights = terms / np.maximum(terms.sum(-1, keepdims=True), 1)
    by_weights = gradient @ value.mT
    slopes = weights * (by_weights - (by_weights * weights).sum(-1, keepdims=True)) * scale
    return [weights @ value, slopes @ key, slopes.mT @ query, weights.mT @ gradient]


def operands(batch, queries, keys, depth=12, value_depth=9, dtype="float32"):
    shapes = (queries, depth), (keys, depth), (keys, value_depth), (queries, value_depth)
    return [sample((*batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def on_device(device, arrays, mask=None, view=lambda x: x, mode="compile", **options):
    """The result and the three gradients, and what was counted."""
    *tensors, gradient = (hl.asarray(x, device=device) for x in arrays)
    tensors, mask = [*map(leaf, tensors)], None if mask is None else hl.asarray(mask, device=device)
    with hl.mode(mode), counted() as change:
        result = F.scaled_dot_product_attention(*map(view, tensors), mask, **options)
        result.backward(view(gradient))
    return [result.detach(), *(x.grad for x in tensors)], change


def passes(change):
    return [kernel.role for kernel in kernel_calls(change) if isinstance(kernel, TiledAttention)]


def assert_all_close(found, expected, tolerance=None):
    for name, ours, theirs in zip(("result", "query", "key", "value"), found, expected, strict=True):
        assert_close(ours, theirs.astype(ours.dtype.name), tolerance, name)


def check(device, arrays, mask=None, is_causal=False, tolerance=None):
    found, change = on_device(device, arrays, mask, is_causal=is_causal)
    assert_all_close(found, by_formula(*arrays, mask, is_causal), tolerance)
    return change


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("batch", "queries", "keys"), [((2, 1, 2), 67, 67), ((), 130, 33), ((2,), 64, 129)])
def test_lengths_around_the_tiles(gpu, batch, queries, keys, is_causal):
    assert passes(check(gpu, operands(batch, queries, keys), None, is_causal)) == list(Pass)


def test_heads_wider_than_a_group_sums_in_float64(gpu):
    assert passes(check(gpu, operands((), 9, 37, 131, 19, "float64"), sample((9, 37)), True)) == list(Pass)


def test_halves_are_read_where_they_lie(gpu):
    change = check(gpu, operands((2,), 7, 13, dtype="bfloat16"), sample((7, 13), "bfloat16"), tolerance=8e-3)
    assert {x.stored[:4] for x in kernel_calls(change) if isinstance(x, TiledAttention)} == {(bfloat16,) * 4}


@pytest.mark.parametrize("shape", [(2, 1, 70), (35, 70), (2, 35, 1)])
def test_masks_that_hide_whole_rows_and_whole_tiles(gpu, shape):
    mask = sample(shape, "bool")
    mask[0], mask[1, ..., : 64 * (shape[-1] > 1)] = False, False
    check(gpu, operands((2,), 35, 70), mask)


def test_a_huge_mask_leaves_equal_weights(gpu):
    query, key, value, gradient = arrays = operands((), 35, 70)
    found, _ = on_device(gpu, arrays, np.full(70, np.finfo(np.float32).min))
    expected = by_formula(query * 0, key, value, gradient)
    assert_close(found[0], np.float32(expected[0]))
    assert_close(found[3], np.float32(expected[3]))


def test_a_key_with_all_the_weight_leaves_no_gradient_in_the_scores(gpu):
    query, *others = operands((), 35, 70)
    found, _ = on_device(gpu, [query * 1e6, *others])
    assert not found[1].numpy().any() and not found[2].numpy().any()


def test_a_score_that_is_not_a_number_reaches_its_own_query_alone(gpu):
    arrays = operands((), 35, 70)
    arrays[0][5, 0] = np.nan
    found, _ = on_device(gpu, arrays, is_causal=True)
    assert [np.flatnonzero(np.isnan(x.numpy()).any(1)).tolist() for x in found[:2]] == [[5], [5]]


@pytest.mark.parametrize(("queries", "keys"), [(33, 400), (400, 33)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_few_tiles_share_a_long_axis_in_parts(gpu, queries, keys, is_causal):
    mask = sample((queries, keys), "bool")
    mask[3], mask[4, :256] = False, False
    change = check(gpu, operands((), queries, keys), mask, is_causal)
    assert (JoinParts(float32) in kernel_calls(change)) == (keys > queries)


def test_interleaved_heads_that_share_their_keys(gpu):
    query, key, value, gradient = operands((2, 4), 35, 40)
    arrays = [query, key[:, ::2], value[:, ::2], gradient]
    expected = by_formula(query, *(x.repeat(2, 1) for x in arrays[1:3]), gradient, is_causal=True)
    expected[2:] = [x[:, ::2] + x[:, 1::2] for x in expected[2:]]
    interleaved = [x.swapaxes(1, 2) for x in arrays]
    found, _ = on_device(gpu, interleaved, view=lambda x: hl.swapaxes(x, 1, 2), is_causal=True, enable_gqa=True)
    assert_all_close([found[0], *(hl.swapaxes(x, 1, 2) for x in found[1:])], expected)


def test_one_query_needs_no_tiles(gpu):
    assert passes(check(gpu, operands((2,), 1, 70))) == []


@pytest.mark.parametrize("probability", [0.3, 1.0])
def test_dropout_draws_what_the_host_draws(gpu, probability):
    results, arrays = [], operands((2,), 7, 13)
    for device, mode in ((gpu, "compile"), ("cpu", "eager")):
        hl.random.seed(1)
        results.append(on_device(device, arrays, mode=mode, dropout_p=probability)[0])
    assert_all_close(results[0], [x.numpy() for x in results[1]])


def test_a_backward_pass_in_a_plan_of_its_own_gives_the_same_bits(gpu):
    arrays = operands((2,), 67, 67)
    for apart, together in zip(*(on_device(gpu, arrays, mode=mode)[0] for mode in ("eager", "compile"))):
        assert_same(apart, together)


def test_one_plan_serves_all_lengths_in_memory_that_is_linear(gpu):
    changes = [check(gpu, operands((), length, length), is_causal=True) for length in (40, 41, 5, 256, 512)]
    assert [change.plans_built for change in changes[2:]] == [0, 0, 0]
    short, long = (sum(run.intermediate_bytes for run in change.runs) for change in changes[-2:])
    # A shift, a factor and a mean for each query, where the scores would take 512 numbers.
    assert long - short == 3 * 4 * 256 and long < 4 * 4 * 512


@pytest.mark.parametrize("role", Pass)
@pytest.mark.parametrize(("dtype", "stored", "side"), [(float32, float16, 64), (float64, float64, 32)])
def test_the_largest_kernels_compile_for_cuda_and_fit_in_shared_memory(role, dtype, stored, side):
    read = (stored,) * 4 + (dtype,) * (len(role.reads) - 4)
    widths = (112, 16) if role is Pass.BY_KEYS else (128, 128)
    text = generate_attention(TiledAttention(role, dtype, read, 3, True, side, side, *widths)).text()
    assert dtype.itemsize * sum(map(int, re.findall(r"SHARED .*\[(\d+)\]", text.kernel))) <= 32 << 10
    for kernel in (text, generate_join(JoinParts(dtype)).text()):
        assert Nvrtc(90).machine_code(kernel)[0].startswith(b"\x7fELF")

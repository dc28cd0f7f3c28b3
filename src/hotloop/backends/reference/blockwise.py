"""Kernels for the composites whose definitions hold far more than their operands and results: a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.backends.reference.kernels import Array
from hotloop.ir.attention import attention, attention_gradients
from hotloop.ir.convolution import patch_product
from hotloop.ir.graph import Argument, Op, Var
from hotloop.ir.random import GAMMA, MIXING_ROUNDS
from hotloop.ir.sizes import hint

BLOCK_ELEMENTS = 1 << 18
"""Enough that NumPy's calls cost little beside their work."""


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[tuple[slice, ...], slice]]:
    """Cuts a shape into boxes of `most` elements or fewer. Gives each with the run that it is in row-major order."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    inner, start = math.prod(shape[axis + 1 :]), 0
    for outer in np.ndindex(shape[:axis]):
        for first in range(0, shape[axis], most // inner):
            end = min(first + most // inner, shape[axis])
            box = (*[slice(n, n + 1) for n in outer], slice(first, end), *[slice(0, n) for n in shape[axis + 1 :]])
            yield box, slice(start, start := start + (end - first) * inner)


def _patch_product(viewed: Array, other: Array, *, transposed: bool) -> Array:
    middle = (viewed.ndim + 1) // 2
    groups, positions, depth = len(viewed), viewed.shape[1:middle], math.prod(viewed.shape[middle:])
    columns = other.shape[-1]
    # A block as large as the kernel pays for going through the kernel once more.
    blocks = _blocks(positions, max(columns, BLOCK_ELEMENTS // (groups * depth)))
    if transposed:
        total = np.zeros((groups, depth, columns), np.float64)
        for box, run in blocks:
            total += viewed[:, *box].reshape(groups, -1, depth).mT @ other[:, run]
        return total.astype(other.dtype)
    result = np.empty((groups, math.prod(positions), columns), other.dtype)
    for box, run in blocks:
        np.matmul(viewed[:, *box].reshape(groups, -1, depth), other, result[:, run])
    return result


def product_by_narrow(a: Array, b: Array) -> Array:
    """`a @ b` for a 16-bit `b`, of which some columns are widened at a time: at least as many as `a` has rows."""
    result = np.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    step = max(1, a.shape[-2], BLOCK_ELEMENTS // math.prod(b.shape[:-1]))
    for columns in (slice(first, first + step) for first in range(0, b.shape[-1], step)):
        result[..., columns] = a @ b[..., columns].astype(a.dtype)
    return result


def _dropout_factors(like: Array, first: int, start: Array, probability: Array) -> Any:
    """What `ir.random.drop` multiplies by, from element `first` of its draw on."""
    word = np.arange(first + 1, first + 1 + like.size, dtype=np.uint64) * GAMMA + start.astype(np.uint64)
    for shift, factor in MIXING_ROUNDS:
        word = (word ^ (word >> shift)) * factor
    is_dropped = (word >> 40).astype(np.float32).reshape(like.shape) * 2.0**-24 < probability.astype(np.float32)
    return np.where(is_dropped, 0, 1 / (1 - probability).astype(like.dtype))


def _attention_weights(
    query: Array, key: Array, scale: Array, optional: Sequence[Array], causal: bool, masked: bool
) -> Iterator[tuple[tuple[slice, ...], Array, Any]]:
    """For some queries at a time: where they are, their weights, and what dropout multiplies those by."""
    keys, depth = key.shape[-2:]
    for box, run in _blocks(query.shape[:-1], max(1, depth, BLOCK_ELEMENTS // keys)):
        scores = query[box] @ key[box[:-1]].mT
        scores *= scale.astype(scores.dtype)
        if masked:
            scores += np.broadcast_to(optional[0], (*query.shape[:-1], keys))[box]
        if causal:
            np.copyto(scores, -np.inf, where=np.arange(keys) > np.arange(box[-1].start, box[-1].stop)[:, None])
        largest = scores.max(-1, keepdims=True)
        sees_nothing = masked & (largest == -np.inf)
        scores -= np.where(sees_nothing, 0, largest)
        weights = np.exp(scores, scores)
        weights /= np.where(sees_nothing, 1, weights.sum(-1, keepdims=True))
        dropout = optional[masked:]
        yield box, weights, _dropout_factors(weights, run.start * keys, *dropout) if dropout else 1


def _attention(query: Array, key: Array, value: Array, scale: Array, *optional: Array, **how: bool) -> Array:
    result = np.empty((*query.shape[:-1], value.shape[-1]), query.dtype)
    for box, weights, factors in _attention_weights(query, key, scale, optional, **how):
        result[box] = (weights * factors) @ value[box[:-1]]
    return result


def _attention_gradients(
    g: Array, query: Array, key: Array, value: Array, scale: Array, *optional: Array, **how: bool
) -> list[Array]:
    by_query, by_key, by_value = (np.zeros(x.shape, x.dtype) for x in (query, key, value))
    for box, weights, factors in _attention_weights(query, key, scale, optional, **how):
        matrices = box[:-1]
        by_value[matrices] += (weights * factors).mT @ g[box]
        by_weights = (g[box] @ value[matrices].mT) * factors
        by_products = weights * (by_weights - (by_weights * weights).sum(-1, keepdims=True)) * scale.astype(g.dtype)
        by_query[box] = by_products @ key[matrices]
        by_key[matrices] += by_products.mT @ query[box]
    return [by_query, by_key, by_value]


BLOCKWISE_KERNELS: dict[Op, Callable[..., Any]] = {
    patch_product: _patch_product,
    attention: _attention,
    attention_gradients: _attention_gradients,
}


def goes_by_blocks(op: Op, operands: Sequence[Argument]) -> bool:
    """Whether the op's definition would hold more than one block."""
    if op not in BLOCKWISE_KERNELS:
        return False
    first, second, *others = [x for x in operands if isinstance(x, Var)]
    if op is patch_product:
        return hint(first.type.size) > BLOCK_ELEMENTS and 0 not in second.shape
    key = second if op is attention else others[0]
    scores = math.prod(map(hint, (*first.shape[:-1], key.shape[-2])))
    return scores > BLOCK_ELEMENTS

"""Reductions, running sums and sorting."""

from __future__ import annotations

import builtins
import operator
from typing import Any

from hotloop.arrays.conversion import as_ints, asarray, value_of
from hotloop.arrays.indexing import take_along_axis
from hotloop.arrays.manipulation import flip
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.ir import composites, reductions
from hotloop.ir.dtypes import DType, bool_, int64, uint64
from hotloop.ir.graph import Op
from hotloop.ir.types import Axes, normalize_axes, normalize_axis
from hotloop.runtime.recorder import record, record_unary


def _attributes(axis: Axes, keepdims: bool) -> tuple[Axes, bool]:
    if axis is not None and axis.__class__ is not int:
        axis = as_ints(axis)
    return axis, bool(keepdims)


def _reduce(op: Op, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return wrap(record_unary(op, value_of(x), _attributes(axis, keepdims)))


def _for_summing(x: Tensor, dtype: DType | None) -> Tensor:
    x = asarray(x)
    if dtype is None:
        if x.dtype.is_float:
            return x
        dtype = int64 if x.dtype.is_signed or x.dtype.is_bool else uint64
    return asarray(x, dtype=dtype)


def _not_empty(x: Tensor, axis: Axes, name: str) -> Tensor:
    x = asarray(x)
    if not x.size and builtins.any(x.shape[n] == 0 for n in normalize_axes(axis, x.ndim)):
        raise ValueError(f"{name}: an axis of length 0, in shape {x.shape}, has no extreme element")
    return x


def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    return _reduce(reductions.sum_, _for_summing(x, dtype), axis, keepdims)


def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    return _reduce(reductions.prod, _for_summing(x, dtype), axis, keepdims)


def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(reductions.max_, _not_empty(x, axis, "max"), axis, keepdims)


def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(reductions.min_, _not_empty(x, axis, "min"), axis, keepdims)


def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(reductions.max_, asarray(x, dtype=bool_), axis, keepdims)


def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(reductions.min_, asarray(x, dtype=bool_), axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce(composites.mean, x, axis, keepdims)


def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    return _reduce(composites.logsumexp, x, axis, keepdims)


def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return wrap(record(composites.variance, (value_of(x), float(correction)), _attributes(axis, keepdims)))


def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return wrap(
        record_unary(composites.deviation, value_of(var(x, axis=axis, correction=correction, keepdims=keepdims)))
    )


def _position(x: Tensor, axis: Any, keepdims: bool, name: str) -> Tensor:
    attributes = (None if axis is None else operator.index(axis), bool(keepdims), name == "argmax")
    return wrap(record_unary(composites.arg_extreme, value_of(_not_empty(x, axis, name)), attributes))


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position(x, axis, keepdims, "argmax")


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _position(x, axis, keepdims, "argmin")


def cumulative_sum(x: Tensor, /, *, axis: int | None = None, dtype: DType | None = None) -> Tensor:
    x = _for_summing(x, dtype)
    if axis is None and x.ndim != 1:
        raise ValueError("cumulative_sum: an axis is required unless the tensor has just one")
    return wrap(record_unary(reductions.cumulative_sum, value_of(x), (operator.index(axis or 0),)))


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Always stable."""
    if descending:
        return (x.shape[normalize_axis(axis, x.ndim)] - 1) - flip(argsort(flip(x, axis=axis), axis=axis), axis=axis)
    return wrap(record_unary(reductions.argsort, value_of(x), (operator.index(axis),)))


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


def topk(x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The `k` largest elements along an axis, largest first, and their positions."""
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"topk: k is {k}, but the axis has {x.shape[axis]} elements")
    positions = argsort(x, axis=axis, descending=True)[(slice(None),) * axis + (slice(k),)].copy()
    return take_along_axis(x, positions, axis=axis), positions

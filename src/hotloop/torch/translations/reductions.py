"""Sums, products, moments and counts over axes."""

from __future__ import annotations

import math
import operator
from typing import Any

import hotloop as hl
from hotloop.ir.types import normalize_axes
from hotloop.torch import corners
from hotloop.torch.arguments import cast
from hotloop.torch.dispatch import Untranslated, translates
from hotloop.torch.promotion import as_floats, as_number
from hotloop.torch.tensor import HOTLOOP_DTYPES


def axis_of(input: hl.Tensor, dim: Any) -> int | None:
    """One `dim`, or None for all. A tensor with no axes may be given the one that it would have as a vector."""
    if dim is None or (dim.__class__ is int and input.shape):
        return dim
    if isinstance(dim, bool) or not (input.shape or dim in (0, -1)):
        raise Untranslated
    return operator.index(dim) if input.shape else None


def axes_of(input: hl.Tensor, dim: Any) -> Any:
    """As `axis_of`, for a `dim` that may be several. None at all also means all."""
    if not isinstance(dim, list | tuple):
        return axis_of(input, dim)
    if len(dim) <= 1:
        return axis_of(input, dim[0]) if dim else None
    return tuple([axis_of(input, x) for x in dim])


def count_over(input: hl.Tensor, axes: Any) -> int:
    return math.prod(input.shape[n] for n in normalize_axes(axes, input.ndim))


def as_terms(input: hl.Tensor, dtype: Any) -> hl.Tensor:
    """In the dtype of their sum or product."""
    if dtype is not None:
        return cast(input, HOTLOOP_DTYPES[dtype])
    return input if input.dtype.is_inexact else cast(input, hl.int64)


@translates("sum")
def _sum(input: hl.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> hl.Tensor:
    terms = as_terms(input, dtype)
    kept_dtype = None if terms.dtype.is_inexact else terms.dtype
    return hl.sum(terms, axis=axes_of(input, dim), dtype=kept_dtype, keepdims=keepdim)


@translates("prod")
def _prod(input: hl.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> hl.Tensor:
    terms = as_terms(input, dtype)
    return hl.prod(terms, axis=axis_of(input, dim), dtype=terms.dtype, keepdims=keepdim)


@translates("mean")
def _mean(input: hl.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> hl.Tensor:
    terms = input if dtype is None else as_terms(input, dtype)
    if not terms.dtype.is_inexact:
        raise Untranslated
    return hl.mean(terms, axis=axes_of(input, dim), keepdims=keepdim)


@translates("nansum")
def _nansum(input: hl.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> hl.Tensor:
    if input.dtype.is_complex:
        raise Untranslated
    return _sum(hl.where(hl.isnan(input), 0.0, input) if input.dtype.is_float else input, dim, keepdim, dtype=dtype)


@translates("nanmean")
def _nanmean(input: hl.Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> hl.Tensor:
    total = _nansum(input, dim, keepdim, dtype=dtype)
    if not (input.dtype.is_float and total.dtype.is_float):
        raise Untranslated
    return total / cast(_sum(~hl.isnan(input), dim, keepdim), total.dtype)


def _spread(
    function: Any,
    input: hl.Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[hl.Tensor, Any, bool]:
    """`var` or `std`, and the axes that it was taken over, and whether they were kept."""
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if not (unbiased is None or (correction is None and isinstance(unbiased, bool))):
        raise Untranslated
    axes, lost = axes_of(input, dim), unbiased is not False if correction is None else as_number(correction)
    # PyTorch warns where no degree of freedom is left.
    if not input.dtype.is_float or count_over(input, axes) <= max(lost, 0):
        raise Untranslated
    return function(input, axis=axes, correction=lost, keepdims=keepdim), axes, keepdim


def _with_mean(function: Any, input: hl.Tensor, *rest: Any, **named: Any) -> tuple[hl.Tensor, hl.Tensor]:
    spread, axes, keepdim = _spread(function, input, *rest, **named)
    return spread, hl.mean(input, axis=axes, keepdims=keepdim)


translates("var")(lambda *given, **named: _spread(hl.var, *given, **named)[0])
translates("std")(lambda *given, **named: _spread(hl.std, *given, **named)[0])
translates("var_mean")(lambda *given, **named: _with_mean(hl.var, *given, **named))
translates("std_mean")(lambda *given, **named: _with_mean(hl.std, *given, **named))


@translates("logsumexp", "special.logsumexp")
def _logsumexp(input: hl.Tensor, dim: Any, keepdim: bool = False) -> hl.Tensor:
    if dim is None or dim in ((), []) or not input.size:
        raise Untranslated
    return corners.logsumexp(as_floats(input), axis=axes_of(input, dim), keepdims=bool(keepdim))


def _holds(function: Any, input: hl.Tensor, dim: Any = None, keepdim: bool = False) -> hl.Tensor:
    """Here no axes mean none, and bytes give bytes."""
    truth: hl.Tensor = function(input, axis=() if dim in ((), []) else axes_of(input, dim), keepdims=keepdim)
    return cast(truth, hl.uint8) if input.dtype is hl.uint8 else truth


translates("any")(lambda *given, **named: _holds(hl.any, *given, **named))
translates("all")(lambda *given, **named: _holds(hl.all, *given, **named))
translates("count_nonzero")(lambda input, dim=None: hl.count_nonzero(input, axis=axes_of(input, dim)))

"""Norms of vectors, and the functions that mean one when they are not given a matrix."""

from __future__ import annotations

import math
from typing import Any

import hotloop as hl
from hotloop.torch import corners
from hotloop.torch.arguments import cast
from hotloop.torch.dispatch import Untranslated, translates
from hotloop.torch.promotion import as_number, promoted
from hotloop.torch.tensor import HOTLOOP_DTYPES
from hotloop.torch.translations.reductions import axes_of


def _widened(input: hl.Tensor, dtype: Any) -> hl.Tensor:
    wanted = input.dtype if dtype is None else HOTLOOP_DTYPES[dtype]
    is_widening = wanted.kind == input.dtype.kind and wanted.itemsize > input.dtype.itemsize
    if not (input.dtype.is_inexact and input.size and (wanted is input.dtype or is_widening)):
        raise Untranslated
    return cast(input, wanted)


@translates("linalg.vector_norm")
def _vector_norm(x: hl.Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> hl.Tensor:
    # PyTorch's count of nonzero elements requires a gradient, and its norms of negative order have none at a zero.
    if -math.inf < as_number(ord) <= 0 and x.requires_grad and hl.is_grad_enabled():
        raise Untranslated
    x = _widened(x, dtype)
    if ord == 1 and x.dtype.is_float:
        return hl.sum(corners.absolute(x), axis=axes_of(x, dim), keepdims=keepdim)
    return hl.linalg.vector_norm(x, axis=axes_of(x, dim), keepdims=keepdim, ord=ord)


@translates("norm")
def _norm(input: hl.Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> hl.Tensor:
    if p == "fro" and isinstance(dim, list | tuple) and len(dim) > 2:
        raise Untranslated
    return _vector_norm(input, 2 if p is None or p == "fro" else p, dim, keepdim, dtype=dtype)


@translates("linalg.norm")
def _linalg_norm(
    input: hl.Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> hl.Tensor:
    count = input.ndim if dim is None else len(dim) if isinstance(dim, list | tuple) else 1
    if count == 1 or (ord is None and (dim is None or count == 2)):
        return _vector_norm(input, 2 if ord is None else ord, dim, keepdim, dtype=dtype)
    # Among equal singular values, the gradient depends on which vectors LAPACK picks.
    if count != 2 or (ord in (2, -2, "nuc") and input.requires_grad):
        raise Untranslated
    return hl.linalg.norm(_widened(input, dtype), ord, axes_of(input, dim), keepdim)


@translates("dist")
def _dist(input: hl.Tensor, other: hl.Tensor, p: Any = 2) -> hl.Tensor:
    return _vector_norm(hl.subtract(*promoted(input, other)), p)

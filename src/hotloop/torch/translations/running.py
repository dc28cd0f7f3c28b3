"""Running sums and products along an axis, and differences."""

from __future__ import annotations

import functools
from typing import Any

import torch

import hotloop as hl
from hotloop.arrays.manipulation import along
from hotloop.torch.arguments import cast
from hotloop.torch.dispatch import Untranslated, assign, translates
from hotloop.torch.promotion import result_dtype
from hotloop.torch.tensor import TORCH_DTYPES
from hotloop.torch.translations.reductions import as_terms, axis_of


def _running(function: Any, input: hl.Tensor, dim: int, *, dtype: Any = None) -> Any:
    terms, axis = as_terms(input, dtype), axis_of(input, dim)
    if dim is None or terms.dtype.is_bool:
        raise Untranslated
    return terms.copy() if axis is None else function(terms, axis=axis, dtype=terms.dtype)


def _running_in_place(function: Any, input: hl.Tensor, dim: int) -> hl.Tensor:
    return assign(input, _running(function, input, dim, dtype=TORCH_DTYPES[input.dtype]))


for _name, _function in (("cumsum", hl.cumulative_sum), ("cumprod", hl.cumulative_prod)):
    translates(_name)(functools.partial(_running, _function))
    translates(f"{_name}_")(functools.partial(_running_in_place, _function))


def _running_extreme(largest: bool, input: hl.Tensor, dim: int) -> Any:
    """Each round doubles how far back an element has looked. The last of equals wins, and so does the last NaN."""
    if not input.shape or not input.size:
        raise Untranslated
    length, axis = input.shape[dim], dim % input.ndim
    order = hl.arange(length, device=input.device).reshape(length, *[1] * (input.ndim - axis - 1))
    best, indices = input.detach(), hl.broadcast_to(order, input.shape)
    for reach in (1 << n for n in range((length - 1).bit_length())):
        earlier, theirs = (
            hl.concat([along(x, axis, slice(reach)), along(x, axis, slice(-reach))], axis=axis) for x in (best, indices)
        )
        stays = (best >= earlier if largest else best <= earlier) | hl.isnan(best)
        best, indices = hl.where(stays, best, earlier), hl.where(stays, indices, theirs)
    result = torch.return_types.cummax if largest else torch.return_types.cummin
    return result((hl.take_along_axis(input, indices, axis=axis), indices.copy()))


translates("cummax")(functools.partial(_running_extreme, True))
translates("cummin")(functools.partial(_running_extreme, False))


@translates("diff")
def _diff(
    input: hl.Tensor, n: int = 1, dim: int = -1, prepend: hl.Tensor | None = None, append: hl.Tensor | None = None
) -> hl.Tensor:
    pieces = [x for x in (prepend, input, append) if x is not None]
    if n and len(pieces) > 1:
        dtype = result_dtype(*pieces)
        input = hl.concat([cast(x, dtype) for x in pieces], axis=dim)
    return hl.diff(input, axis=dim, n=n)

"""PyTorch's rules for the dtype of a result, in which a tensor with no axes counts for less than one with axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import hotloop as hl
from hotloop.ir.dtypes import DType, largest_finite
from hotloop.torch.arguments import cast
from hotloop.torch.tensor import HOTLOOP_DTYPES, TORCH_DTYPES

_NUMBER_KINDS: tuple[type, ...] = (bool, int, float, complex)
_REAL_NUMBERS = (int, float)
_Handle = hl.Tensor


def default_float() -> DType:
    return HOTLOOP_DTYPES[torch.get_default_dtype()]


@functools.cache
def _result_dtype(default: Any, *kinds: Any) -> DType:
    """Each kind is a type of Python number, or a dtype and whether the tensor has axes."""
    # PyTorch joins the numbers, the tensors with no axes and those with axes apart, and then weighs the three.
    numbers = [kind for kind in _NUMBER_KINDS if kind in kinds]
    joined: Any = numbers[-1](1) if numbers else None
    for has_axes in (False, True):
        dtypes = [TORCH_DTYPES[x[0]] for x in kinds if isinstance(x, tuple) and x[1] is has_axes]
        if dtypes:
            example = torch.empty((1,) * has_axes, dtype=functools.reduce(torch.promote_types, dtypes), device="meta")
            joined = example if joined is None else example.to(torch.result_type(example, joined))
    return HOTLOOP_DTYPES[torch.result_type(joined, joined)]


def as_number(x: Any) -> Any:
    """A Python or NumPy scalar as a plain bool, int, float or complex. Anything else raises."""
    if x.__class__ in _NUMBER_KINDS:
        return x
    x = x.item() if isinstance(x, np.number) else x
    for kind in _NUMBER_KINDS:
        if isinstance(x, kind):
            return kind(x)
    raise TypeError(f"{type(x).__name__} is not a number")


def result_dtype(*operands: Any) -> DType:
    """Of handles and Python numbers."""
    if operands and operands[0].__class__ is _Handle and (dtype := operands[0].dtype).is_float:
        for x in operands[1:]:
            if not (x.dtype is dtype if x.__class__ is _Handle else x.__class__ in _REAL_NUMBERS):
                break
        else:
            return dtype
    kinds = [(x.dtype, bool(x.shape)) if isinstance(x, _Handle) else as_number(x).__class__ for x in operands]
    return _result_dtype(torch.get_default_dtype(), *kinds)


def as_floats(x: hl.Tensor) -> hl.Tensor:
    """Integers and bools become PyTorch's default float."""
    return x if x.dtype.is_inexact else hl.astype(x, default_float())


def _number_for(x: Any, dtype: DType) -> Any:
    x = as_number(x)
    if dtype.is_inexact:
        return x if x.__class__ is complex else float(x)
    if not dtype.lowest <= x <= dtype.highest:
        raise OverflowError(f"{x} is out of range for {dtype}")
    return bool(x) if dtype.is_bool else int(x)


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    """The operands with each handle in the result's dtype. With `to_float`, integers become the default float."""
    dtype = result_dtype(*operands)
    if to_float and not dtype.is_inexact:
        dtype = default_float()
    return [cast(x, dtype) if isinstance(x, _Handle) else _number_for(x, dtype) for x in operands]


def as_element(number: Any, dtype: DType) -> Any:
    """A number as a tensor of that dtype would hold it. One that overflows raises, as it mostly does in PyTorch."""
    number = _number_for(number, dtype)
    if dtype.is_float and largest_finite(dtype) < math.fabs(number) < math.inf:
        raise OverflowError(f"{number} is out of range for {dtype}")
    return dtype.convert(number) if dtype.is_half else number


def promoted_elements(*operands: Any) -> list[Any]:
    """As `promoted`, for ops that round a number to 16 bits before they use it. Arithmetic does not."""
    dtype = result_dtype(*operands)
    return [cast(x, dtype) if isinstance(x, _Handle) else as_element(x, dtype) for x in operands]


def rounded_once(formula: Callable[..., hl.Tensor], *operands: Any) -> hl.Tensor:
    """A formula of several ops on promoted operands. 16-bit floats go through it as float32."""
    dtype = next(x.dtype for x in operands if isinstance(x, _Handle))
    if not dtype.is_half:
        return formula(*operands)
    return cast(formula(*[cast(x, hl.float32) if isinstance(x, _Handle) else x for x in operands]), dtype)

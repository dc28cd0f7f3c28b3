"""Each element is one of its operands': `where`, `clamp`, `maximum` and their kin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import hotloop as hl
from hotloop.torch import corners
from hotloop.torch.arguments import cast
from hotloop.torch.dispatch import Untranslated, translates
from hotloop.torch.promotion import as_element, promoted, promoted_elements, result_dtype


@translates("torch.where")
def _where(condition: hl.Tensor, *choices: Any, **named: Any) -> Any:
    return _chosen(condition, *choices, **named) if choices or named else _positions(condition)


def _positions(condition: hl.Tensor) -> tuple[hl.Tensor, ...]:
    return tuple(hl.nonzero(condition if condition.shape else condition.reshape(1)))


def _chosen(condition: hl.Tensor, input: Any, other: Any) -> hl.Tensor:
    first, second = promoted_elements(input, other)
    if not (isinstance(first, hl.Tensor) or isinstance(second, hl.Tensor)):
        first = hl.full((), first, dtype=result_dtype(input, other), device=condition.device)
    return hl.where(condition, first, second)


translates("Tensor.where")(lambda input, condition, other: _chosen(condition, input, other))


@translates("masked_fill", in_place=True)
def _masked_fill(input: hl.Tensor, mask: hl.Tensor, value: Any) -> hl.Tensor:
    dtype = input.dtype
    if not isinstance(mask, hl.Tensor):
        raise Untranslated
    if not isinstance(value, hl.Tensor):
        return hl.where(mask, as_element(value, dtype), input)
    if value.shape:
        raise Untranslated
    return hl.where(mask, cast(value, dtype), input)


def _limited(limit: Callable[..., hl.Tensor], input: hl.Tensor, *bounds: Any) -> hl.Tensor:
    # PyTorch takes bounds that are all numbers or all tensors.
    is_mixed = isinstance(bounds[0], hl.Tensor) is not isinstance(bounds[-1], hl.Tensor)
    if is_mixed or (input.dtype.is_bool and result_dtype(input, *bounds).is_bool):
        raise Untranslated
    return limit(*promoted_elements(input, *bounds))


@translates("clamp", "clip", in_place=True)
def _clamp(input: hl.Tensor, min: Any = None, max: Any = None) -> hl.Tensor:
    if min is None:
        return _limited(corners.clamp_max, input, max)
    return _limited(corners.clamp_min, input, min) if max is None else _limited(corners.clamp, input, min, max)


translates("clamp_min", in_place=True)(lambda input, min: _limited(corners.clamp_min, input, min))
translates("clamp_max", in_place=True)(lambda input, max: _limited(corners.clamp_max, input, max))


def _two_tensors(input: hl.Tensor, other: hl.Tensor) -> list[hl.Tensor]:
    if not (isinstance(input, hl.Tensor) and isinstance(other, hl.Tensor)):
        raise Untranslated
    return promoted(input, other)


@translates("maximum")
def maximum(input: hl.Tensor, other: hl.Tensor) -> hl.Tensor:
    return hl.maximum(*_two_tensors(input, other))


@translates("minimum")
def minimum(input: hl.Tensor, other: hl.Tensor) -> hl.Tensor:
    return hl.minimum(*_two_tensors(input, other))


@translates("fmax")
def _fmax(input: hl.Tensor, other: hl.Tensor) -> hl.Tensor:
    a, b = _two_tensors(input, other)
    return hl.where((a >= b) | hl.isnan(b), a, b)


@translates("fmin")
def _fmin(input: hl.Tensor, other: hl.Tensor) -> hl.Tensor:
    a, b = _two_tensors(input, other)
    return hl.where((a <= b) | hl.isnan(b), a, b)


@translates("nan_to_num", in_place=True)
def _nan_to_num(
    input: hl.Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> hl.Tensor:
    # Putting the parts together again would spread an infinite replacement to both.
    if input.dtype.is_complex:
        raise Untranslated
    nan, posinf, neginf = (x if x is None else float(x) for x in (nan, posinf, neginf))
    return hl.nan_to_num(input, nan=nan or 0.0, posinf=posinf, neginf=neginf)


@translates("heaviside", in_place=True)
def _heaviside(input: hl.Tensor, values: hl.Tensor) -> hl.Tensor:
    if input.dtype is not values.dtype or input.requires_grad or values.requires_grad:
        raise Untranslated
    return hl.where(input == 0, values, input > 0)

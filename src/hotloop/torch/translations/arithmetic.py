"""Arithmetic on two or three operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import hotloop as hl
from hotloop.arrays.requirements import required
from hotloop.torch import corners
from hotloop.torch.arguments import cast, need
from hotloop.torch.dispatch import Untranslated, translates
from hotloop.torch.promotion import as_number, promoted, promoted_elements, result_dtype, rounded_once

_ROUNDED_QUOTIENTS = {"floor": corners.floored_quotient, "trunc": corners.truncated_quotient}


def _is_bool(x: Any) -> bool:
    return x.dtype.is_bool if isinstance(x, hl.Tensor) else isinstance(x, bool)


def _factor(number: Any, *operands: Any) -> Any:
    """An `alpha` or a `value`, which has no say in the result's dtype."""
    dtype = result_dtype(*operands)
    if isinstance(number, hl.Tensor) and dtype in (hl.float32, hl.float64):
        need(number.dtype.is_float and not number.shape and not number.requires_grad)
        return cast(number, dtype)
    number = as_number(number)
    fits = isinstance(number, int) or dtype.is_complex or (dtype.is_float and isinstance(number, float))
    if not fits or dtype.is_bool or isinstance(number, bool):
        raise Untranslated
    return number


def _combined(combine: Callable[[Any, Any], Any], input: Any, other: Any, alpha: Any) -> hl.Tensor:
    if alpha.__class__ is int and alpha == 1:
        return combine(*promoted(input, other))  # type: ignore[no-any-return]
    factor = _factor(alpha, input, other)
    return rounded_once(lambda x, y: combine(x, y * factor), *promoted(input, other))


def _or_factor_first(translation: Callable[..., hl.Tensor], count: int, name: str) -> Callable[..., hl.Tensor]:
    """Older optimizers give the factor before the other operands, as in `x.add_(0.1, y)`."""

    def either(input: Any, *rest: Any, **named: Any) -> hl.Tensor:
        if len(rest) <= count or named:
            return translation(input, *rest, **named)
        need(all(isinstance(x, hl.Tensor) for x in rest[1:]))
        return translation(input, *rest[1:], **{name: as_number(rest[0])})

    return either


def add(input: Any, other: Any, *, alpha: Any = 1) -> hl.Tensor:
    return _combined(operator.add, input, other, alpha)


translates("add", in_place=True)(_or_factor_first(add, 1, "alpha"))


@translates("sub", "subtract", in_place=True)
def sub(input: Any, other: Any, *, alpha: Any = 1) -> hl.Tensor:
    if _is_bool(input) or _is_bool(other):
        raise Untranslated
    return _combined(operator.sub, input, other, alpha)


@translates("rsub")
def _rsub(input: hl.Tensor, other: Any, alpha: Any = 1) -> hl.Tensor:
    return sub(other, input, alpha=alpha)


def _scaled(scale: Callable[[Any, Any], Any], input: Any, other: Any, to_float: bool = False) -> Any:
    """A second operand with no axes keeps its precision beside 16-bit floats, as a loss scale of 65536 must."""
    is_scale = isinstance(other, hl.Tensor) and not other.shape and isinstance(input, hl.Tensor)
    if is_scale and other.dtype is not input.dtype and (dtype := result_dtype(input, other)).is_half:
        return cast(scale(cast(cast(input, dtype), hl.float32), cast(other, hl.float32)), dtype)
    return scale(*promoted(input, other, to_float=to_float))


@translates("mul", "multiply", in_place=True)
def mul(input: Any, other: Any) -> Any:
    return _scaled(operator.mul, input, other)


def _divided(divide: Callable[[Any, Any], hl.Tensor], input: Any, other: Any) -> hl.Tensor:
    """PyTorch refuses to divide an integer by zero. Here a tensor's zero is found when the result is read."""
    dtype = result_dtype(input, other)
    # A divisor's gradient is a whole quotient too, which `div` declines in 16 bits.
    if dtype.is_bool or (dtype.is_half and getattr(other, "requires_grad", False)):
        raise Untranslated
    input, other = promoted_elements(input, other)
    if dtype.is_integer and isinstance(other, hl.Tensor):
        other = required(other, other != 0, "ZeroDivisionError: an integer tensor was divided by zero")
    elif dtype.is_integer and other == 0:
        raise Untranslated
    return divide(input, other)


@translates("div", "divide", in_place=True)
def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _scaled(operator.truediv, input, other, to_float=True)
    # How often PyTorch rounds a 16-bit quotient depends on the operands' shapes, and decides the whole number.
    if result_dtype(input, other).is_half:
        raise Untranslated
    return _divided(_ROUNDED_QUOTIENTS[rounding_mode], input, other)


translates("true_divide", in_place=True)(lambda input, other: div(input, other))


@translates("floor_divide", in_place=True)
def floor_divide(input: Any, other: Any) -> Any:
    return div(input, other, rounding_mode="floor")


@translates("remainder", in_place=True)
def remainder(input: Any, other: Any) -> hl.Tensor:
    return _divided(corners.remainder, input, other)


translates("fmod", in_place=True)(lambda input, other: _divided(corners.fmod, input, other))


@translates("pow", in_place=True)
def power(input: Any, exponent: Any) -> hl.Tensor:
    if exponent.__class__ is int and 1 < exponent < 4 and isinstance(input, hl.Tensor) and input.dtype.is_float:
        return input ** float(exponent)
    dtype = result_dtype(input, exponent)
    # Complex powers of zero and of infinity follow no one rule.
    if dtype.is_bool or (dtype.is_complex and not (exponent.__class__ is int and exponent == 2)):
        raise Untranslated
    base, exponent = promoted_elements(input, exponent)
    if not isinstance(exponent, hl.Tensor):
        return corners.rsqrt(base) if exponent == -0.5 else base**exponent
    if dtype.is_float:
        return hl.pow(base, exponent)
    # Under a negative exponent only 1 and -1 survive.
    is_negative = exponent < 0
    whole = hl.pow(base, hl.where(is_negative, exponent & 1, exponent))
    return hl.where(is_negative & (abs(base) != 1), 0, whole)


@translates("float_power")
def _float_power(input: Any, exponent: Any) -> hl.Tensor:
    if result_dtype(input, exponent).is_complex:
        raise Untranslated
    return power(*[cast(x, hl.float64) if isinstance(x, hl.Tensor) else x for x in (input, exponent)])


def _handles(*operands: Any) -> tuple[hl.Tensor, ...]:
    if not all(isinstance(x, hl.Tensor) for x in operands):
        raise Untranslated
    return operands


def _addcmul(input: hl.Tensor, tensor1: hl.Tensor, tensor2: hl.Tensor, *, value: Any = 1) -> hl.Tensor:
    factor = _factor(value, *_handles(input, tensor1, tensor2))
    return rounded_once(lambda x, a, b: x + a * factor * b, *promoted(input, tensor1, tensor2))


def _addcdiv(input: hl.Tensor, tensor1: hl.Tensor, tensor2: hl.Tensor, *, value: Any = 1) -> hl.Tensor:
    if not (tensor1.dtype.is_inexact or tensor2.dtype.is_inexact):
        raise Untranslated
    factor = _factor(value, *_handles(input, tensor1, tensor2))
    return rounded_once(lambda x, a, b: x + a * factor / b, *promoted(input, tensor1, tensor2))


translates("addcmul", in_place=True)(_or_factor_first(_addcmul, 2, "value"))
translates("addcdiv", in_place=True)(_or_factor_first(_addcdiv, 2, "value"))


def _between(start: hl.Tensor, end: hl.Tensor, weight: Any) -> Any:
    """From the nearer end, so that weights of 0 and 1 are exact."""
    gap = end - start
    if isinstance(weight, hl.Tensor):
        is_near = abs(weight) < 0.5
        return hl.where(is_near, start, end) + hl.where(is_near, weight, weight - 1) * gap
    return start + gap * weight if abs(weight) < 0.5 else end + gap * (weight - 1)


@translates("lerp", in_place=True)
def _lerp(input: hl.Tensor, end: hl.Tensor, weight: Any) -> hl.Tensor:
    dtype = input.dtype
    is_other_dtype = isinstance(weight, hl.Tensor) and weight.shape and weight.dtype is not dtype
    if is_other_dtype or end.dtype is not dtype or not dtype.is_inexact or result_dtype(input, weight) is not dtype:
        raise Untranslated
    return rounded_once(_between, *promoted(input, end, weight))


def _real_floats(input: hl.Tensor, other: hl.Tensor) -> list[hl.Tensor]:
    if not result_dtype(*_handles(input, other)).is_float:
        raise Untranslated
    return promoted(input, other)


translates("hypot", in_place=True)(lambda input, other: hl.hypot(*_real_floats(input, other)))
translates("nextafter", in_place=True)(lambda input, other: hl.nextafter(*_real_floats(input, other)))
translates("logaddexp")(lambda input, other: corners.logaddexp(*_real_floats(input, other)))
translates("copysign", in_place=True)(lambda input, other: corners.copysign(*promoted(input, other, to_float=True)))


@translates("atan2", "arctan2", in_place=True)
def _atan2(input: hl.Tensor, other: hl.Tensor) -> hl.Tensor:
    return corners.atan2(*promoted(*_handles(input, other), to_float=True))


@translates("logaddexp2")
def _logaddexp2(input: hl.Tensor, other: hl.Tensor) -> hl.Tensor:
    log_2 = math.log(2)
    return rounded_once(lambda a, b: corners.logaddexp(a * log_2, b * log_2) / log_2, *_real_floats(input, other))


@translates("clone")
def _clone(input: hl.Tensor, *, memory_format: Any = None) -> hl.Tensor:
    return input.copy()

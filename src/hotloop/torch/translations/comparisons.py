"""Comparisons, tests of each element, and logical and bitwise ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import hotloop as hl
from hotloop.torch.arguments import cast
from hotloop.torch.dispatch import Untranslated, translates
from hotloop.torch.promotion import promoted, promoted_elements


def _binary(function: Callable[[Any, Any], Any], *names: str) -> Callable[[Any, Any], hl.Tensor]:
    return translates(*names, in_place=True)(lambda input, other: function(*promoted_elements(input, other)))


eq = _binary(operator.eq, "eq")
ne = _binary(operator.ne, "ne", "not_equal")
lt = _binary(operator.lt, "lt", "less")
le = _binary(operator.le, "le", "less_equal")
gt = _binary(operator.gt, "gt", "greater")
ge = _binary(operator.ge, "ge", "greater_equal")

bitwise_and = _binary(operator.and_, "bitwise_and")
bitwise_or = _binary(operator.or_, "bitwise_or")
bitwise_xor = _binary(operator.xor, "bitwise_xor")
left_shift = _binary(operator.lshift, "bitwise_left_shift")
right_shift = _binary(operator.rshift, "bitwise_right_shift")
translates("bitwise_not", in_place=True)(lambda input: ~input)


def _truth(x: hl.Tensor) -> hl.Tensor:
    return cast(x, hl.bool)


translates("logical_not", in_place=True)(lambda input: ~_truth(input))
translates("logical_and", in_place=True)(lambda input, other: _truth(input) & _truth(other))
translates("logical_or", in_place=True)(lambda input, other: _truth(input) | _truth(other))
translates("logical_xor", in_place=True)(lambda input, other: _truth(input) ^ _truth(other))

translates("isnan")(lambda input: hl.isnan(input))
translates("isinf")(lambda input: hl.isinf(input))
translates("isfinite")(lambda input: hl.isfinite(input))
translates("isposinf")(lambda input: input >= math.inf)
translates("isneginf")(lambda input: input <= -math.inf)
translates("isreal")(lambda input: hl.imag(input) == 0)
translates("signbit")(lambda input: hl.signbit(input) if input.dtype.is_inexact else input < 0)


@translates("isclose")
def _isclose(
    input: hl.Tensor, other: hl.Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> hl.Tensor:
    if input.dtype is not other.dtype or rtol < 0 or atol < 0:
        raise Untranslated
    # Each step is rounded to the operands' dtype, as it is in PyTorch.
    a, b = promoted(input, other, to_float=True)
    error = abs(a - b)
    close: hl.Tensor = (input == other) | (hl.isfinite(error) & (error <= abs(b * rtol) + atol))
    return close | (hl.isnan(input) & hl.isnan(other)) if equal_nan else close


@translates("allclose")
def _allclose(*arguments: Any, **keywords: Any) -> bool:
    return bool(_isclose(*arguments, **keywords).all())


@translates("equal")
def _equal(input: hl.Tensor, other: hl.Tensor) -> bool:
    return input.shape == other.shape and bool(eq(input, other).all())


@translates("isin")
def _isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> hl.Tensor:
    tensors = [x for x in (elements, test_elements) if isinstance(x, hl.Tensor)]
    if any(x.dtype.is_bool or x.dtype.is_complex for x in tensors) or not isinstance(elements, hl.Tensor):
        raise Untranslated
    if not isinstance(test_elements, hl.Tensor) or not test_elements.shape:
        return (ne if invert else eq)(elements, test_elements)
    return hl.isin(*promoted(elements, test_elements), invert=invert)


@translates("Tensor.__contains__")
def _contains(input: hl.Tensor, element: Any) -> bool:
    return bool(eq(input, element).any())

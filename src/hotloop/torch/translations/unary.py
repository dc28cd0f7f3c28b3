"""Elementary functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import hotloop as hl
from hotloop.torch import corners
from hotloop.torch.arguments import cast
from hotloop.torch.dispatch import Untranslated, assign, translates
from hotloop.torch.promotion import as_floats, rounded_once

Unary = Callable[[hl.Tensor], hl.Tensor]


def of_real_floats(function: Unary, *names: str) -> None:
    """Integers become floats. Complex numbers are left to PyTorch, which has its own ways at cuts and infinities."""

    def translation(input: hl.Tensor) -> hl.Tensor:
        dtype = input.dtype
        if dtype.is_complex:
            raise Untranslated
        return function(input if dtype.is_float else as_floats(input))

    translates(*names, in_place=True)(translation)


for _name in ("sqrt", "log", "log2", "log10", "tan", "sinh", "cosh", "tanh"):
    of_real_floats(getattr(hl, _name), _name)
for _name in ("asin", "acos", "atan", "asinh", "atanh"):
    of_real_floats(getattr(hl, _name), _name, f"arc{_name[1:]}")
for _name in ("exp2", "expm1", "log1p", "erf"):
    of_real_floats(getattr(hl, _name), _name, f"special.{_name}")
of_real_floats(hl.sigmoid, "sigmoid", "special.expit")
of_real_floats(corners.acosh, "acosh", "arccosh")
of_real_floats(corners.rsqrt, "rsqrt")
of_real_floats(hl.reciprocal, "reciprocal")
of_real_floats(lambda x: x * (math.pi / 180), "deg2rad")
of_real_floats(lambda x: x * (180 / math.pi), "rad2deg")
translates("exp", in_place=True)(lambda input: hl.exp(as_floats(input)))
translates("sin", in_place=True)(lambda input: hl.sin(as_floats(input)))
translates("cos", in_place=True)(lambda input: hl.cos(as_floats(input)))

translates("neg", "negative", in_place=True)(lambda input: -input)
translates("Tensor.__neg__")(lambda input: -input)
translates("square", in_place=True)(lambda input: (cast(input, hl.int64) if input.dtype.is_bool else input) ** 2)
translates("floor", in_place=True)(lambda input: hl.floor(input))
translates("ceil", in_place=True)(lambda input: hl.ceil(input))
translates("trunc", "fix", in_place=True)(lambda input: hl.trunc(input))


@translates("positive", "Tensor.__pos__")
def _positive(input: hl.Tensor) -> hl.Tensor:
    if input.dtype.is_bool:
        raise Untranslated
    return input


@translates("Tensor.__abs__")
@translates("abs", "absolute")
def _abs(input: hl.Tensor) -> hl.Tensor:
    return corners.absolute(input) if input.dtype.is_float else abs(input)


@translates("abs_", "absolute_")
def _abs_in_place(input: hl.Tensor) -> hl.Tensor:
    if input.dtype.is_complex:
        raise Untranslated
    return assign(input, _abs(input))


@translates("sign", "sgn", in_place=True)
def _sign(input: hl.Tensor) -> hl.Tensor:
    return input.copy() if input.dtype.is_bool else corners.sign(input)


@translates("round", "special.round", in_place=True)
def _round(input: hl.Tensor, *, decimals: int | None = None) -> hl.Tensor:
    if not (input.dtype.is_float or (decimals is None and input.dtype.is_integer)):
        raise Untranslated
    if not decimals:
        return hl.round(input)
    scale = 10.0 ** abs(decimals)
    return rounded_once(lambda x: hl.round(x * scale) / scale if decimals > 0 else hl.round(x / scale) * scale, input)


@translates("frac", in_place=True)
def _frac(input: hl.Tensor) -> hl.Tensor:
    if not input.dtype.is_float:
        raise Untranslated
    return input - hl.trunc(input)

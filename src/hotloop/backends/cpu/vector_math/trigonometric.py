"""`sin` and `cos`."""

from __future__ import annotations

from hotloop.backends.cpu.builder import Reg
from hotloop.backends.cpu.vector_math.steps import SAME_WIDTH_INTEGER, bits_of, call_library, polynomial, reduce
from hotloop.ir.dtypes import float32, float64

# Both dtypes are reduced in float64. The leading pieces have 33 bits, so their products are exact up to the limit.
_REDUCTION_LIMIT = 2**20
_HALF_PI_PIECES = {
    float32: (1.5707963267341256, 6.077100506506192e-11),
    float64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}

# (sin(r) / r - 1) / r² and (cos(r) - 1) / r² in powers of r², for |r| <= π / 4.
_SIN = {
    float32: (-0.16666655, 0.008332192, -0.00019518791),
    float64: (
        -0.16666666666666632, 0.008333333333322493, -0.00019841269829861505, 2.755731370839965e-06,
        -2.505076046434676e-08, 1.5896922042634717e-10,
    ),
}  # fmt: skip
_COS = {
    float32: (-0.49999884, 0.041655734, -0.0013591406),
    float64: (
        -0.5, 0.04166666666666659, -0.0013888888888872349, 2.4801587288469692e-05, -2.755731408154921e-07,
        2.087568886411412e-09, -1.1357969910450376e-11,
    ),
}  # fmt: skip


def sin(x: Reg) -> Reg:
    """Fitted on |r| <= π / 4. Within 2.0 (2.0) ULP in float32, 2.8 (2.8) in float64."""
    return _with_huge_lanes("sin", x, _shifted_sine(x, quarter_turns=0))


def cos(x: Reg) -> Reg:
    """Fitted on |r| <= π / 4. Within 2.1 (2.1) ULP in float32, 2.7 (2.7) in float64."""
    return _with_huge_lanes("cos", x, _shifted_sine(x, quarter_turns=1))


def _shifted_sine(x: Reg, quarter_turns: int) -> Reg:
    quadrant, remainder = reduce(x.to(float64), _HALF_PI_PIECES[x.dtype], quarter_turns)
    remainder = remainder.to(x.dtype)
    square = remainder * remainder
    sine = remainder * polynomial(square, (1, *_SIN[x.dtype]))
    cosine = polynomial(square, (1, *_COS[x.dtype]))
    quadrant = quadrant.to(SAME_WIDTH_INTEGER[x.dtype])
    sign = (quadrant & 2) << (x.dtype.bits - 2)
    return (bits_of((quadrant & 1).eq(0).select(sine, cosine)) ^ sign).bitcast(x.dtype)


def _with_huge_lanes(name: str, x: Reg, moderate: Reg) -> Reg:
    is_huge = x.intrinsic("fabs") > _REDUCTION_LIMIT
    result = x.function.variable(moderate)
    with x.function.when(is_huge.any(), rarely=True):
        # The other lanes keep their bits, so that no result depends on its neighbours.
        result.set(is_huge.select(call_library(name, x), moderate))
    return result.get()

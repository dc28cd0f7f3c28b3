"""Elementary functions of float32 and float64 registers."""

from __future__ import annotations

from collections.abc import Callable

from hotloop.backends.cpu.builder import Reg
from hotloop.ir.dtypes import float64

__all__ = ["cos", "erf", "exp", "expm1", "log", "log1p", "power", "sigmoid", "sin", "tanh"]


def _library(name: str, *operands: Reg) -> Reg:
    function, dtype = operands[0].function, operands[0].dtype
    wide = [operand.to(float64) for operand in function.alike(*operands)]
    if not wide[0].lanes:
        return function.call(name, wide, float64).to(dtype)
    result = function.variable(wide[0])
    with function.loop(0, wide[0].lanes) as lane:
        result.set(result.get().with_lane(lane, function.call(name, [x.lane(lane) for x in wide], float64)))
    return result.get().to(dtype)


def _unary(name: str) -> Callable[[Reg], Reg]:
    return lambda x: _library(name, x)


exp, expm1, log, log1p = map(_unary, ["exp", "expm1", "log", "log1p"])
tanh, erf, sin, cos = map(_unary, ["tanh", "erf", "sin", "cos"])


def sigmoid(x: Reg) -> Reg:
    small = exp(-x.intrinsic("fabs"))
    return (x < 0).select(small, 1) / (small + 1)


def power(x: Reg, y: Reg) -> Reg:
    return _library("pow", x, y)

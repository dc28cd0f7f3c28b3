"""Each elementwise primitive in C, with NumPy's results at the edges.

In a body, `T` is the operands' type and `U` an unsigned one in which integers wrap around.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop.backends.gpu.source import Source, type_name
from hotloop.ir import elementwise as ops
from hotloop.ir.complex_numbers import PART_OPS, from_parts
from hotloop.ir.dtypes import DType, float16, float32, float64
from hotloop.ir.graph import Op


class _Bodies(NamedTuple):
    floats: str = ""
    integers: str = ""
    bools: str = ""
    """Where it differs from that for integers."""


def _same(expression: str) -> _Bodies:
    return _Bodies(f"return {expression};", f"return {expression};")


def _library(name: str, operands: str = "a") -> _Bodies:
    """Whole numbers need no rounding, and reach no other function of the math library."""
    return _Bodies(f"return {name}({operands});", "return a;")


def _arithmetic(operator: str, on_bools: str) -> _Bodies:
    return _Bodies(f"return a {operator} b;", f"return (U)a {operator} (U)b;", f"return a {on_bools} b;")


_FLOAT_REMAINDER = "T rest = fmod(a, b); bool rounded_up = rest != 0 && (rest < 0) != (b < 0);"
_INTEGER_REMAINDER = "T rest = a % b; bool rounded_up = rest != 0 && (rest < 0) != (b < 0);"

BODIES: dict[Op, _Bodies] = {
    ops.negative: _Bodies("return -a;", "return (U)0 - (U)a;"),
    ops.absolute: _Bodies("return fabs(a);", "return a < 0 ? (U)0 - (U)a : (U)a;"),
    ops.sign: _same("a != a ? a : (T)((a > 0) - (a < 0))"),
    ops.round_: _library("rint"),
    **{op: _library(op.name) for op in (ops.floor, ops.ceil, ops.trunc, ops.sqrt, ops.exp, ops.expm1, ops.log)},
    **{op: _library(op.name) for op in (ops.log1p, ops.tanh, ops.erf, ops.sin, ops.cos)},
    ops.atan2: _library("atan2", "a, b"),
    ops.sigmoid: _Bodies("T decay = exp(-fabs(a)); return (a < 0 ? decay : (T)1) / (1 + decay);"),
    ops.normal_cdf: _Bodies(f"return erfc(a * (T){-math.sqrt(0.5)}) / 2;"),
    ops.add: _arithmetic("+", "|"),
    ops.subtract: _arithmetic("-", "^"),
    ops.multiply: _arithmetic("*", "&"),
    ops.divide: _Bodies("return a / b;"),
    ops.floor_divide: _Bodies(
        f"if (b == 0 || isinf(a) || isinf(b)) return a / b; {_FLOAT_REMAINDER}"
        " T nearly = (a - rest) / b - (T)rounded_up, whole = floor(nearly);"
        " return nearly == 0 ? copysign((T)0, a / b) : whole + (T)(nearly - whole > (T)0.5);",
        "if (b == 0) return 0; if (b < 0 && b == (T)-1) return (U)0 - (U)a;"
        f" {_INTEGER_REMAINDER} return a / b - rounded_up;",
    ),
    ops.remainder: _Bodies(
        f"{_FLOAT_REMAINDER} return rest == 0 ? copysign((T)0, b) : rounded_up ? rest + b : rest;",
        f"if (b == 0 || (b < 0 && b == (T)-1)) return 0; {_INTEGER_REMAINDER} return rounded_up ? rest + b : rest;",
    ),
    ops.power: _Bodies(
        "return pow(a, b);",
        "U result = b >= 0 || a == 1 || a == (T)-1, square = a;"
        " for (U bits = b < 0 ? b & 1 : b; bits; bits >>= 1) { if (bits & 1) result *= square; square *= square; }"
        " return result;",
    ),
    ops.maximum: _same("a > b || a != a ? a : b"),
    ops.minimum: _same("a < b || a != a ? a : b"),
    ops.equal: _same("a == b"),
    ops.not_equal: _same("a != b"),
    ops.less: _same("a < b"),
    ops.less_equal: _same("a <= b"),
    ops.bitwise_invert: _Bodies("", "return ~a;", "return !a;"),
    ops.bitwise_and: _same("a & b"),
    ops.bitwise_or: _same("a | b"),
    ops.bitwise_xor: _same("a ^ b"),
    ops.left_shift: _same("(uint64)b < 8 * sizeof(T) ? (U)a << b : (U)0"),
    ops.right_shift: _same("(uint64)b < 8 * sizeof(T) ? a >> b : a < 0 ? (T)-1 : (T)0"),
    ops.where: _same("a ? b : c"),
}

_TO_ODD = (
    "float near = (float)a; if ((double)near == a || a != a) return near;"
    " return as_float((as_int(near) - (fabs((double)near) > fabs(a))) | 1);"
)
"""A float whose last bit records any loss, so that rounding it to a half rounds only once."""
_TO_STICKY = "return fabs((double)a) < 9e15 ? a : (a >> 12 | ((a & 0xfff) != 0)) * 0x1000;"
"""The same for an integer that has too many bits for a double."""
_TO_BRAIN_FLOAT = "uint32 bits = as_int(a); return (a != a ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;"


def cast(source: Source, x: str, old: DType, new: DType) -> str:
    if old is new:
        return x
    if old.is_half:
        wide = f"from_half({x})" if old is float16 else f"as_float((int32)((uint32){x} << 16))"
        return cast(source, wide, float32, new)
    if new.is_half:
        if old.is_integer and old.bits == 64:
            x = f"{source.function(f'sticky_{old.name}', old, [old], _TO_STICKY)}({x})"
        is_exact = old is float32 or old.bits <= 16
        single = x if is_exact else f"{source.function('to_odd', float32, [float64], _TO_ODD)}({x})"
        narrow = "to_half" if new is float16 else source.function("to_brain_float", new, [float32], _TO_BRAIN_FLOAT)
        return f"{narrow}({single})"
    if old.is_float and new.is_float:
        return f"TO_{type_name(new).upper()}({x})"
    return f"(boolean)({x} != 0)" if new.is_bool else f"({type_name(new)})({x})"


def _complex(source: Source, dtype: DType, parts: Sequence[str]) -> str:
    body = f"{dtype.name} z; z.real = a; z.imag = b; return z;"
    return f"{source.function(f'make_{dtype.name}', dtype, [dtype.real] * 2, body)}({', '.join(parts)})"


def apply(source: Source, op: Op, dtype: DType, operands: Sequence[str], dtypes: Sequence[DType]) -> str:
    """The expression for an op whose result has `dtype`."""
    if op is ops.astype:
        return cast(source, operands[0], dtypes[0], dtype)
    if op is ops.reinterpret:
        name = {"int32": "int", "int64": "long"}.get(dtype.name, type_name(dtype))
        return f"as_{name}({operands[0]})"
    if op is from_parts:
        return _complex(source, dtype, operands)
    if op in PART_OPS:
        return f"({operands[0]}).{op.name}"
    bodies, working = BODIES[op], dtypes[-1]
    body = bodies.floats if working.is_float else (working.is_bool and bodies.bools) or bodies.integers
    body = re.sub(r"\bU\b", f"uint{max(32, working.bits)}", re.sub(r"\bT\b", type_name(working), body))
    return f"{source.function(f'{op.name}_{working.name}', dtype, dtypes, body)}({', '.join(operands)})"


def parsed_literal(source: Source, text: str, dtype: DType) -> str:
    """A kernel's description holds each literal as its `repr`."""
    parse = complex if dtype.is_complex else float if dtype.is_float else int
    return literal(source, parse(text), dtype)


def literal(source: Source, value: Any, dtype: DType) -> str:
    if dtype.is_complex:
        return _complex(source, dtype, [literal(source, part, dtype.real) for part in (value.real, value.imag)])
    if dtype is float32 and math.isfinite(value):
        return f"{float(value)!r}f"
    bits = np.array(value, dtype.numpy).view(f"uint{dtype.bits}").item()
    if dtype.is_float and not dtype.is_half:
        return f"as_{type_name(dtype)}((int{dtype.bits}){bits:#x}UL)"
    return f"({type_name(dtype)}){bits:#x}UL"

"""Primitives that compute each element on its own. They broadcast and promote their operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal, cast

from hotloop.ir.dtypes import DType, bool_, float32, float64, promote, promote_with_number
from hotloop.ir.graph import CONSTANT, Argument, Attributes, Graph, Node, Primitive, Rule, Var
from hotloop.ir.movement import broadcast_to
from hotloop.ir.types import Type, broadcast_shapes

Domain = Literal["any", "numbers", "floats", "integers", "integers or bools"]


def common_dtype(operands: Sequence[Type]) -> DType:
    tensors = [x.dtype for x in operands if not x.weak]
    numbers = [x.dtype for x in operands if x.weak]
    if not tensors:
        return functools.reduce(promote, numbers)
    return functools.reduce(promote_with_number, numbers, functools.reduce(promote, tensors))


class Elementwise(Primitive):
    """An op of the domain "floats" takes integers too, as float32. A predicate gives bools."""

    def __init__(self, name: str, domain: Domain, derivative: Rule | None = None, predicate: bool = False) -> None:
        super().__init__(name, self._infer)
        self.domain, self.predicate, self.derivative = domain, predicate, derivative
        self.simplify = _simplify
        Var.operators[name] = self

    def operand_dtypes(self, operands: Sequence[Type]) -> list[DType]:
        dtype = common_dtype(operands)
        if self.predicate and dtype.is_float and not any(x.dtype.is_float and not x.weak for x in operands):
            dtype = float64  # In float32, large integers would compare wrongly with a Python float.
        if self.domain == "floats" and not dtype.is_float:
            dtype = float64 if all(x.weak for x in operands) else float32
        if (dtype.is_bool and self.domain in ("numbers", "integers")) or (dtype.is_float and "integers" in self.domain):
            raise TypeError(f"takes {self.domain}, not {dtype}; convert with astype")
        return [dtype] * len(operands)

    def _infer(self, *operands: Type) -> Type:
        dtype = self.operand_dtypes(operands)[-1]
        shape = broadcast_shapes(*[x.shape for x in operands])
        return Type(bool_ if self.predicate else dtype, shape, all(x.weak for x in operands))

    def apply(self, graph: Graph, operands: Sequence[Argument], attributes: Attributes) -> list[Var]:
        given = cast("Sequence[Var]", operands)
        types = [x.type for x in given]
        dtypes = self.operand_dtypes(types)
        converted = [x if x.dtype is dtype else astype(x, dtype=dtype) for x, dtype in zip(given, dtypes, strict=True)]
        results = [Var(graph, graph.node(self, tuple([x.node for x in converted]), self._infer(*types)))]
        graph.log(self, converted, (), results)
        return results


class _Where(Elementwise):
    def operand_dtypes(self, operands: Sequence[Type]) -> list[DType]:
        condition, *choices = operands
        if not condition.dtype.is_bool:
            raise TypeError(f"the condition must be bool, not {condition.dtype}")
        dtype = common_dtype(choices if condition.weak else [Type(bool_, ()), *choices])
        return [bool_, dtype, dtype]


def _is_constant(node: Node, value: float) -> bool:
    return node.op is CONSTANT and node.attributes[0] == value and math.copysign(1, node.attributes[0]) > 0


def _simplify(graph: Graph, node: Node) -> Node | None:
    """Only rewrites that hold for NaN, infinities and signed zeros."""
    assert isinstance(node.op, Primitive)
    operands = node.operands
    if any(x.op is broadcast_to for x in operands):
        small = tuple(x.operands[0] if x.op is broadcast_to else x for x in operands)
        shape = broadcast_shapes(*[x.shape for x in small])
        computed = graph.node(node.op, small, Type(node.dtype, shape), node.attributes)
        return graph.node(broadcast_to, (computed,), node.type, (), node.shape)
    first, last = operands[0], operands[-1]
    same = None
    if node.op is astype:
        if first.op is CONSTANT:
            return graph.constant(first.attributes[0], node.dtype).node
        same = first
    elif node.op is negative:
        if first.op is CONSTANT:
            return graph.constant(-first.attributes[0], node.dtype).node
        same = first.operands[0] if first.op is negative else None
    elif node.op is multiply and _is_constant(first, 1):
        same = last
    elif (node.op in (multiply, divide) and _is_constant(last, 1)) or (node.op is subtract and _is_constant(last, 0)):
        same = first
    return same if same is not None and same.type == node.type else None


def _astype(x: Type, *, dtype: DType) -> Type:
    return Type(dtype, x.shape)


astype = Primitive("astype", _astype)
astype.simplify = _simplify
astype.differentiate(lambda g, y, x, *, dtype: (g,))


def _flat(g: Var, y: Var, *operands: Var) -> list[Var]:
    """The derivative of a step function, which PyTorch takes to be zero and not absent."""
    return [g.graph.full(0, g.dtype, g.shape)] * len(operands)


def _extremum(g: Var, first_loses: Var, second_loses: Var, tie: Var) -> tuple[Var, Var]:
    share = where(tie, g * 0.5, g)
    return where(first_loses, 0, share), where(second_loses, 0, share)


def _power_derivative(g: Var, y: Var, base: Var, exponent: Var) -> tuple[Var, Var]:
    by_base = where(equal(exponent, 0), 0, g * (exponent * power(base, exponent - 1)))
    return by_base, g * where(equal(base, 0) & (exponent >= 0), 0, y * log(base))


negative = Elementwise("negative", "numbers", lambda g, y, x: (-g,))
absolute = Elementwise("abs", "numbers", lambda g, y, x: (g * sign(x),))
sign: Elementwise = Elementwise("sign", "numbers", _flat)
floor = Elementwise("floor", "numbers", _flat)
ceil = Elementwise("ceil", "numbers", _flat)
trunc = Elementwise("trunc", "numbers", _flat)
round_ = Elementwise("round", "numbers", _flat)

sqrt = Elementwise("sqrt", "floats", lambda g, y, x: (g / (2 * y),))
exp = Elementwise("exp", "floats", lambda g, y, x: (g * y,))
expm1 = Elementwise("expm1", "floats", lambda g, y, x: (g * (y + 1),))
log = Elementwise("log", "floats", lambda g, y, x: (g / x,))
log1p = Elementwise("log1p", "floats", lambda g, y, x: (g / (x + 1),))
tanh = Elementwise("tanh", "floats", lambda g, y, x: (g * (1 - y * y),))
sigmoid = Elementwise("sigmoid", "floats", lambda g, y, x: (g * ((1 - y) * y),))
erf = Elementwise("erf", "floats", lambda g, y, x: (g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))),))
sin = Elementwise("sin", "floats", lambda g, y, x: (g * cos(x),))
cos: Elementwise = Elementwise("cos", "floats", lambda g, y, x: (g * -sin(x),))

add = Elementwise("add", "any", lambda g, y, a, b: (g, g))
subtract = Elementwise("subtract", "numbers", lambda g, y, a, b: (g, -g))
multiply = Elementwise("multiply", "any", lambda g, y, a, b: (g * b, g * a))
divide = Elementwise("divide", "floats", lambda g, y, a, b: (g / b, -(g / b * y)))
floor_divide = Elementwise("floor_divide", "numbers", _flat)
remainder = Elementwise("remainder", "numbers", lambda g, y, a, b: (g, -g * floor_divide(a, b)))
power = Elementwise("pow", "numbers", _power_derivative)
maximum = Elementwise("maximum", "any", lambda g, y, a, b: _extremum(g, a < b, a > b, equal(a, b)))
minimum = Elementwise("minimum", "any", lambda g, y, a, b: _extremum(g, a > b, a < b, equal(a, b)))

equal: Elementwise = Elementwise("equal", "any", predicate=True)
not_equal = Elementwise("not_equal", "any", predicate=True)
less = Elementwise("less", "any", predicate=True)
less_equal = Elementwise("less_equal", "any", predicate=True)

bitwise_invert = Elementwise("bitwise_invert", "integers or bools")
bitwise_and = Elementwise("bitwise_and", "integers or bools")
bitwise_or = Elementwise("bitwise_or", "integers or bools")
bitwise_xor = Elementwise("bitwise_xor", "integers or bools")
left_shift = Elementwise("bitwise_left_shift", "integers")
right_shift = Elementwise("bitwise_right_shift", "integers")

where: Elementwise = _Where(
    "where", "any", lambda g, y, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g))
)

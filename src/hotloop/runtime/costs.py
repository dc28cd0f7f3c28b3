"""Estimates from counts of what planning a trace costs, and of what running it op by op does.

They are in microseconds on one core, and rough. No clock is read, so a program always takes the same path.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hotloop.ir.differentiation import pullback
from hotloop.ir.graph import Attributes, Op
from hotloop.ir.loops import checked_loop, loop
from hotloop.runtime.tree import Instruction, Recorded

PLANNING_PER_OP = 400
COMPILING = 10_000
"""For each plan, however short: it has at least one kernel."""
_REFERENCE_PER_OP, _REFERENCE_PER_OPERAND, _REFERENCE_PER_ELEMENT = 6, 2, 0.002
_PER_NUMPY_CALL, _PER_TEMPORARY_ELEMENT, _PER_NATIVE_CALL = 1, 0.0005, 12
_USUAL_OPERANDS = 3
"""Each further operand, as of a concatenation or an optimizer's update, is planned like an op of its own."""
_OPS_PER_DERIVATIVE = 3


def _ops_in_loop(op: Op, attributes: Attributes, operands: Sequence[Any] | None) -> int:
    """For a loop or its pullback, the ops of its body: in all turns if the operands are given. Otherwise zero."""
    factor = 1
    while op is pullback:
        op, attributes, factor = attributes[0].op, attributes[0].attributes, factor * _OPS_PER_DERIVATIVE
    if op is not loop and op is not checked_loop:
        return 0
    body, count = attributes[0].body, 0
    for inner in body.instructions:
        # An inner loop's length is an argument of the body, so it is among the operands.
        given = operands and [operands[1 + r] if r < body.argument_count else None for r in inner.operands]
        count += 1 + _ops_in_loop(inner.op, inner.attributes, given)
    return factor * count * (1 if operands is None or attributes[0].is_batch else operands[0][0])


def _further_operands(instructions: Iterable[Instruction]) -> int:
    return sum([len(x[1]) - _USUAL_OPERANDS for x in instructions if len(x[1]) > _USUAL_OPERANDS])


def _loops(instructions: Iterable[Instruction]) -> list[Instruction]:
    return [x for x in instructions if x.form.is_loop]


def planning_cost(instructions: Sequence[Instruction]) -> int:
    inner = sum(_ops_in_loop(x.form.op, x.form.attributes, None) for x in _loops(instructions))
    return COMPILING + PLANNING_PER_OP * (len(instructions) + _further_operands(instructions) + inner)


def saving_of_plan(calls: int, temporary_elements: int) -> float:
    """What one native call saves over an op's calls of NumPy, and the arrays between them. It is never negative."""
    return max(0, _PER_NUMPY_CALL * calls + _PER_TEMPORARY_ELEMENT * temporary_elements - _PER_NATIVE_CALL)


def elements_of(recorded: Recorded, entries: Sequence[Any]) -> int:
    """How many elements a run works through."""
    count = sum([entries[register].type.size for register in recorded.held])
    for form, operands, _, _ in recorded.instructions:
        if form.op.inner_size is not None:
            given = [entries[recorded.like(register)] for register in operands[:2]]
            count += form.op.inner_size(*[x if x.__class__ is tuple else x.type.shape for x in given])
    return count


def reference_cost(recorded: Recorded, entries: Sequence[Any], elements: int) -> float:
    instructions = recorded.instructions
    ops = len(instructions)
    for form, operands, _, _ in _loops(instructions):
        ops += _ops_in_loop(form.op, form.attributes, [entries[register] for register in operands])
    operand_cost = _REFERENCE_PER_OPERAND * _further_operands(instructions)
    return _REFERENCE_PER_OP * ops + operand_cost + _REFERENCE_PER_ELEMENT * elements

"""The hot path: one memo look-up for the result's type, and one step through the trace tree.

The entry points for one and two operands repeat `record` with its loops unrolled, which more than halves their time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hotloop.ir.graph import Attributes, Op
from hotloop.runtime.budget import check_budget, note_input_bytes
from hotloop.runtime.flush import compute
from hotloop.runtime.forms import Form, infer, remember
from hotloop.runtime.trace import PINNED_BYTES_BUDGET, THREAD, Trace
from hotloop.runtime.tree import TREE, Instruction, TreeNode
from hotloop.runtime.values import NUMBER_TYPES, Operand, OperandType, Value

_new = object.__new__


def add_input(trace: Trace, value: Value) -> int:
    if value.data is None:
        compute(value)
    entries = trace.entries
    entries.append(value)
    register = trace.inputs[value] = len(entries) - 1
    trace.input_bytes += value.type.nbytes
    if trace.input_bytes > PINNED_BYTES_BUDGET:
        note_input_bytes(trace)
    return register


def register_of(trace: Trace, value: Value) -> int:
    return value.register if value.trace is trace else trace.inputs.get(value) or add_input(trace, value)


def _infer_one(trace: Trace, key: tuple[Any, ...], op: Op, attributes: Attributes, *types: OperandType) -> Any:
    form, (result,) = infer(op, attributes, types, trace.settings.grad_enabled)
    return remember(trace.memo, key, (form, result))


def _grow(trace: Trace, key: tuple[Any, ...]) -> TreeNode:
    form: Form = key[0]
    first = key[1]
    return TREE.grow(trace.node, key, (Instruction(form, key[2:], first),), range(first, first + len(form.results)))


def record_unary(op: Op, x: Value, attributes: Attributes = (), sizes: tuple[int, ...] | None = None) -> Value:
    """An op on one tensor, and perhaps a tuple of sizes after it."""
    trace = THREAD.trace
    try:
        form, type = trace.memo[op, x.type, attributes, sizes]
    except KeyError:
        types = (x.type,) if sizes is None else (x.type, sizes)
        form, type = _infer_one(trace, (op, x.type, attributes, sizes), op, attributes, *types)
    entries = trace.entries
    source = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
    result = _new(Value)
    key: tuple[Any, ...]
    if sizes is None:
        result.register = register = len(entries)
        key = (form, register, source)
    else:
        entries.append(sizes)
        result.register = register = len(entries)
        key = (form, register, source, register - 1)
    result.type, result.trace, result.data, result.origin = type, trace, None, None
    entries.append(result)
    trace.node = trace.node.children.get(key) or _grow(trace, key)
    if register >= trace.limit:
        check_budget(trace)
    return result


def record_binary(op: Op, x: Any, y: Any) -> Value:
    """An op without attributes on two tensors, or on a tensor and a Python number."""
    trace = THREAD.trace
    entries = trace.entries
    if x.__class__ is Value:
        x_type = x.type
        left = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
    else:
        x_type, left = NUMBER_TYPES[x.__class__], len(entries)
        entries.append(x)
    if y.__class__ is Value:
        y_type = y.type
        right = y.register if y.trace is trace else trace.inputs.get(y) or add_input(trace, y)
    else:
        y_type, right = NUMBER_TYPES[y.__class__], len(entries)
        entries.append(y)
    try:
        form, type = trace.memo[op, x_type, y_type]
    except KeyError:
        form, type = _infer_one(trace, (op, x_type, y_type), op, (), x_type, y_type)
    result = _new(Value)
    result.register = register = len(entries)
    result.type, result.trace, result.data, result.origin = type, trace, None, None
    entries.append(result)
    key = (form, register, left, right)
    trace.node = trace.node.children.get(key) or _grow(trace, key)
    if register >= trace.limit:
        check_budget(trace)
    return result


def record_many(op: Op, operands: Sequence[Operand], attributes: Attributes = (), overwrites: int = 0) -> list[Value]:
    """Any op. Its first `overwrites` results are about to replace its first operands in their handles."""
    trace = THREAD.trace
    entries, inputs = trace.entries, trace.inputs
    types: list[Any] = []
    registers = []
    x: Any
    for x in operands:
        if x.__class__ is Value:
            types.append(x.type)
            registers.append(x.register if x.trace is trace else inputs.get(x) or add_input(trace, x))
        else:
            types.append(NUMBER_TYPES.get(x.__class__, x))
            registers.append(len(entries))
            entries.append(x)
    memo_key = (attributes, op, *types)
    form, result_types = trace.memo.get(memo_key) or remember(
        trace.memo, memo_key, infer(op, attributes, types, trace.settings.grad_enabled)
    )
    first = register = len(entries)
    for type in result_types:
        result = _new(Value)
        result.register, result.type, result.trace, result.data, result.origin = register, type, trace, None, None
        entries.append(result)
        register += 1
    results = entries[first:]
    key = (form, first, *registers)
    trace.node = trace.node.children.get(key) or _grow(trace, key)
    if overwrites:
        trace.writes.append((first, registers[:overwrites]))
    if first >= trace.limit:
        check_budget(trace)
    return results


def record(op: Op, operands: Sequence[Operand], attributes: Attributes = ()) -> Value:
    """An op with one result."""
    return record_many(op, operands, attributes)[0]


def note_overwrite(new: Value, old: Value) -> None:
    """Say that a handle moves from `old` to `new`, so that a failed flush can move it back."""
    trace = new.trace
    if trace is not None and trace is THREAD.trace:
        trace.writes.append((new.register, (register_of(trace, old),)))

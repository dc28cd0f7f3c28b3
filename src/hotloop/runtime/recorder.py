"""The hot path: one memo look-up for the result's type, and one step through the trace tree.

The entry points for one and two operands repeat `record` with its loops unrolled, which takes a third off their time.
Time here goes with the number of bytecodes executed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count, filterfalse, repeat
from operator import attrgetter
from typing import Any

from hotloop.ir.graph import Attributes, Op
from hotloop.runtime.budget import check_budget, note_input_bytes
from hotloop.runtime.flush import compute
from hotloop.runtime.forms import Form, infer, remember
from hotloop.runtime.trace import PINNED_BYTES_BUDGET, THREAD, Trace, Updatable
from hotloop.runtime.tree import TREE, Instruction, TreeNode
from hotloop.runtime.values import NUMBER_TYPES, OperandType, Value

_new = object.__new__
_type_of, _trace_of, _register_of = attrgetter("type"), attrgetter("trace"), attrgetter("register")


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


def _grow(trace: Trace, key: tuple[Any, ...]) -> None:
    form, first = key[:2]
    trace.node = TREE.grow(trace.node, key, (Instruction(form, key[2:], first),), (first,))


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
    result.type = type
    result.trace = trace
    result.data = result.origin = None
    entries.append(result)
    try:
        trace.node = trace.node.children[key]
    except KeyError:
        _grow(trace, key)
    if register >= trace.limit:
        check_budget(trace)
    return result


def record_binary(op: Op, x: Value, y: Value) -> Value:
    """An op without attributes on two tensors."""
    trace = THREAD.trace
    try:
        form, type = trace.memo[op, x.type, y.type]
    except KeyError:
        form, type = _infer_one(trace, (op, x.type, y.type), op, (), x.type, y.type)
    left = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
    right = y.register if y.trace is trace else trace.inputs.get(y) or add_input(trace, y)
    result = _new(Value)
    result.register = register = len(trace.entries)
    result.type = type
    result.trace = trace
    result.data = result.origin = None
    trace.entries.append(result)
    try:
        trace.node = trace.node.children[form, register, left, right]
    except KeyError:
        _grow(trace, (form, register, left, right))
    if register >= trace.limit:
        check_budget(trace)
    return result


def record(op: Op, operands: Sequence[Any], attributes: Attributes = ()) -> Value:
    """An op with one result. Its operands are values, Python numbers and tuples of sizes."""
    trace = THREAD.trace
    entries = trace.entries
    types: list[Any] = [attributes, op]
    steps: list[Any] = [None, None]
    for x in operands:
        if x.__class__ is Value:
            types.append(x.type)
            steps.append(x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x))
        else:
            types.append(NUMBER_TYPES.get(x.__class__, x))
            steps.append(len(entries))
            entries.append(x)
    result = _new(Value)
    try:
        steps[0], result.type = trace.memo[tuple(types)]
    except KeyError:
        steps[0], result.type = _infer_one(trace, tuple(types), op, attributes, *types[2:])
    result.register = steps[1] = len(entries)
    result.trace = trace
    result.data = result.origin = None
    entries.append(result)
    try:
        trace.node = trace.node.children[tuple(steps)]
    except KeyError:
        _grow(trace, tuple(steps))
    if steps[1] >= trace.limit:
        check_budget(trace)
    return result


def _registers_of(trace: Trace, values: Sequence[Value]) -> Iterable[int]:
    """`register_of` for many values, with no Python loop in the two usual cases."""
    owners = set(map(_trace_of, values))
    if owners == {trace}:
        return map(_register_of, values)
    if owners != {None}:
        return [register_of(trace, value) for value in values]
    new = dict.fromkeys(filterfalse(trace.inputs.__contains__, values))
    start = len(trace.entries)
    trace.entries += new
    trace.inputs.update(zip(new, count(start)))
    return map(trace.inputs.__getitem__, values)


def record_update(
    op: Op, handles: Sequence[Updatable], olds: Sequence[Value], others: Sequence[Value], numbers: Sequence[float], attributes: Attributes
) -> None:
    """An op on the handles' values, other values and floats. The next flush gives the handles its results, or nothing."""
    trace = THREAD.trace
    memo_key = (attributes, op, *map(_type_of, olds), *map(_type_of, others))
    form = trace.memo.get(memo_key) or remember(
        trace.memo, memo_key, infer(op, attributes, [*memo_key[2:], *[NUMBER_TYPES[float]] * len(numbers)], False)[0]
    )
    tensors = (*_registers_of(trace, olds), *_registers_of(trace, others))
    first = len(trace.entries) + len(numbers)
    trace.entries += (*numbers, *repeat(None, len(olds)))
    key = (form, first, tensors)
    node = trace.node.children.get(key)
    if node is None:
        instruction = Instruction(form, (*tensors, *range(first - len(numbers), first)), first, tensors[: len(olds)])
        node = TREE.grow(trace.node, key, (instruction,), ())
    trace.node = node
    trace.updates += handles


def note_overwrite(new: Value, old: Value) -> None:
    """Say that a handle moves from `old` to `new`, so that a failed flush can move it back."""
    trace = new.trace
    if trace is not None and trace is THREAD.trace:
        trace.writes.append((new.register, register_of(trace, old)))

"""The hot path: one memo look-up for the result's type, and one step through the trace tree.

The entry points for the commonest ops repeat `record` with its loops unrolled, which cuts the bytecodes that they run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hotloop.caches import remember
from hotloop.ir.graph import Attributes, Op
from hotloop.runtime.budget import after_op, note_input_bytes
from hotloop.runtime.default_dtype import for_default_dtype
from hotloop.runtime.events import call_site
from hotloop.runtime.failures import current_task, failure_of
from hotloop.runtime.flush import READ_IN_JIT, compute_aside
from hotloop.runtime.forms import infer
from hotloop.runtime.reentry import STEPS_UNDER_WAY, interrupting, settle
from hotloop.runtime.trace import THREAD, Handle, Recorder, Trace
from hotloop.runtime.tree import TREE, Instruction, make_instruction
from hotloop.runtime.values import NUMBER_TYPES, OperandType, Value, new_value


class ViewOp(Protocol):
    """An op with its arguments, which is the same object from step to step."""

    op: Op
    attributes: Attributes
    sizes: tuple[int, ...] | None


def add_input(trace: Trace, value: Value) -> int:
    # The body of a loop only hands what it captures on to the loop's op.
    if value.data is None and trace.drawn is None:
        compute_aside(value)
    if STEPS_UNDER_WAY:
        settle(value)
    entries = trace.entries
    entries.append(value)
    register = trace.inputs[value] = len(entries) - 1
    trace.input_bytes += value.type.nbytes
    if trace.input_bytes > trace.most_input_bytes:
        note_input_bytes(trace)
    return register


def register_of(trace: Trace, value: Value) -> int:
    """The caller has marked the recorder busy."""
    return value.register if value.trace is trace else trace.inputs.get(value) or add_input(trace, value)


def _infer_one(recorder: Recorder, key: tuple[Any, ...], op: Op, attributes: Attributes, *types: OperandType) -> Any:
    op = for_default_dtype(op, attributes, types)
    form, (result,) = infer(op, attributes, types, recorder.grad_enabled, recorder.recomputes)
    return remember(recorder.memo, key, (form, result))


def _grow(trace: Trace, key: tuple[Any, ...]) -> None:
    form, first = key[:2]
    trace.node = TREE.grow(trace.node, key, (make_instruction((form, key[2:], first, ())),), (first,))


def record_unary(op: Op, x: Value, attributes: Attributes = ()) -> Value:
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record_unary, op, x, attributes)
    try:
        recorder.is_busy = True
        trace = recorder.trace
        result = Value()
        try:
            form, result.type = recorder.memo[op, x.type, attributes]
        except KeyError:
            form, result.type = _infer_one(recorder, (op, x.type, attributes), op, attributes, x.type)
        source = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
        result.register = register = len(trace.entries)
        result.trace = trace
        result.data = result.origin = None
        trace.entries.append(result)
        try:
            trace.node = trace.node.children[form, register, source]
        except KeyError:
            _grow(trace, (form, register, source))
    finally:
        recorder.is_busy = False
    if register >= trace.limit:
        after_op(trace, register)
    return result


def record_view(step: ViewOp, x: Value, view: int | None) -> Value:
    """One read of a view. `view` is its number, if gradients pass through it."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record_view, step, x, view)
    try:
        recorder.is_busy = True
        trace = recorder.trace
        result = Value()
        try:
            form, type = recorder.memo[step, x.type]
        except KeyError:
            sizes = () if step.sizes is None else (step.sizes,)
            form, type = _infer_one(recorder, (step, x.type), step.op, step.attributes, x.type, *sizes)
        entries = trace.entries
        source = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
        entries.append(step.sizes)
        result.register = register = len(entries)
        result.type = type
        result.trace = trace
        result.data = result.origin = None
        entries.append(result)
        if type.tracked:
            trace.view_reads[register] = view
        try:
            trace.node = trace.node.children[form, register, source]
        except KeyError:
            operands = (source,) if step.sizes is None else (source, register - 1)
            instruction = make_instruction((form, operands, register, ()))
            trace.node = TREE.grow(trace.node, (form, register, source), (instruction,), (register,))
    finally:
        recorder.is_busy = False
    if register >= trace.limit:
        after_op(trace, register)
    return result


def record_binary(op: Op, x: Value, y: Value) -> Value:
    """An op without attributes on two tensors."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record_binary, op, x, y)
    try:
        recorder.is_busy = True
        trace = recorder.trace
        result = Value()
        try:
            form, result.type = recorder.memo[op, x.type, y.type]
        except KeyError:
            form, result.type = _infer_one(recorder, (op, x.type, y.type), op, (), x.type, y.type)
        left = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
        right = y.register if y.trace is trace else trace.inputs.get(y) or add_input(trace, y)
        result.register = register = len(trace.entries)
        result.trace = trace
        result.data = result.origin = None
        trace.entries.append(result)
        try:
            trace.node = trace.node.children[form, register, left, right]
        except KeyError:
            _grow(trace, (form, register, left, right))
    finally:
        recorder.is_busy = False
    if register >= trace.limit:
        after_op(trace, register)
    return result


def record_with_number(op: Op, x: Value, number: Any, is_first: bool) -> Value:
    """An op without attributes on a tensor and a Python float, which is its first operand or its second."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record_with_number, op, x, number, is_first)
    try:
        recorder.is_busy = True
        trace = recorder.trace
        result = Value()
        try:
            form, result.type = recorder.memo[is_first, op, x.type]
        except KeyError:
            types = (NUMBER_TYPES[float], x.type) if is_first else (x.type, NUMBER_TYPES[float])
            form, result.type = _infer_one(recorder, (is_first, op, x.type), op, (), *types)
        source = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
        entries = trace.entries
        entries.append(number)
        result.register = register = len(entries)
        result.trace = trace
        result.data = result.origin = None
        entries.append(result)
        key = (form, register, register - 1, source) if is_first else (form, register, source, register - 1)
        try:
            trace.node = trace.node.children[key]
        except KeyError:
            _grow(trace, key)
    finally:
        recorder.is_busy = False
    if register >= trace.limit:
        after_op(trace, register)
    return result


def record_ternary(op: Op, x: Value, y: Value, z: Value) -> Value:
    """An op without attributes on three tensors."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record_ternary, op, x, y, z)
    try:
        recorder.is_busy = True
        trace = recorder.trace
        result = Value()
        try:
            form, result.type = recorder.memo[op, x.type, y.type, z.type]
        except KeyError:
            form, result.type = _infer_one(recorder, (op, x.type, y.type, z.type), op, (), x.type, y.type, z.type)
        first = x.register if x.trace is trace else trace.inputs.get(x) or add_input(trace, x)
        second = y.register if y.trace is trace else trace.inputs.get(y) or add_input(trace, y)
        third = z.register if z.trace is trace else trace.inputs.get(z) or add_input(trace, z)
        result.register = register = len(trace.entries)
        result.trace = trace
        result.data = result.origin = None
        trace.entries.append(result)
        try:
            trace.node = trace.node.children[form, register, first, second, third]
        except KeyError:
            _grow(trace, (form, register, first, second, third))
    finally:
        recorder.is_busy = False
    if register >= trace.limit:
        after_op(trace, register)
    return result


def record(op: Op, operands: Sequence[Any], attributes: Attributes = ()) -> Value:
    """An op with one result. Its operands are values, Python numbers and tuples of sizes."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record, op, operands, attributes)
    try:
        recorder.is_busy = True
        trace = recorder.trace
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
        result = Value()
        try:
            steps[0], result.type = recorder.memo[tuple(types)]
        except KeyError:
            steps[0], result.type = _infer_one(recorder, tuple(types), op, attributes, *types[2:])
        result.register = steps[1] = len(entries)
        result.trace = trace
        result.data = result.origin = None
        entries.append(result)
        try:
            trace.node = trace.node.children[tuple(steps)]
        except KeyError:
            _grow(trace, tuple(steps))
    finally:
        recorder.is_busy = False
    if steps[1] >= trace.limit:
        after_op(trace, steps[1])
    return result


def record_many(op: Op, operands: Sequence[Any], attributes: Attributes = ()) -> list[Value]:
    """Like `record`, for an op with any number of results."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return interrupting(record_many, op, operands, attributes)
    try:
        recorder.is_busy = True
        trace = recorder.trace
        entries = trace.entries
        types: list[Any] = []
        registers = []
        for x in operands:
            if x.__class__ is Value:
                types.append(x.type)
                registers.append(register_of(trace, x))
            else:
                types.append(NUMBER_TYPES.get(x.__class__, x))
                registers.append(len(entries))
                entries.append(x)
        key = (record_many, attributes, op, *types)
        form, result_types = recorder.memo.get(key) or remember(
            recorder.memo, key, infer(op, attributes, types, recorder.grad_enabled, recorder.recomputes)
        )
        results = [new_value(type, None) for type in result_types]
        first = len(entries)
        for register, result in enumerate(results, first):
            result.register, result.trace = register, trace
        entries += results
        step, held = (form, first, *registers), tuple(range(first, len(entries)))
        instruction = Instruction(form, tuple(registers), first, held)
        trace.node = trace.node.children.get(step) or TREE.grow(trace.node, step, (instruction,), held)
    finally:
        recorder.is_busy = False
    if first >= trace.limit:
        after_op(trace, first)
    return results


def record_fallible(op: Op, operands: Sequence[Any], attributes: Attributes = ()) -> list[Value]:
    """Like `record_many`, for an op that fails on some values. Its error then goes to the task that recorded it."""
    results = record_many(op, operands, attributes)
    if (trace := results[0].trace) is not None:
        trace.tasks[results[0].register] = current_task()
    return results


def record_shared_view(view: int, root: Value, read: Callable[[], Value]) -> Value:
    """The one read of a view that all views of it share, so that their gradients are joined before they go further."""
    recorder = THREAD.recorder
    trace = recorder.trace
    entries = trace.entries
    source = root.register if root.trace is trace else trace.inputs.get(root)
    register = trace.view_cache.get((view, source, recorder.grad_enabled))
    if register is not None and not recorder.is_busy:
        return entries[register]  # type: ignore[no-any-return]
    value = read()
    if value.trace is trace:
        source = root.register if root.trace is trace else trace.inputs.get(root)
        if source is not None:
            trace.view_cache[view, source, recorder.grad_enabled] = value.register
    return value


def record_update(
    op: Op,
    handles: Sequence[Handle],
    others: Sequence[Handle],
    numbers: Sequence[float],
    attributes: Attributes,
    state_changes: Sequence[tuple[dict[str, Any], str, Any]],
) -> None:
    """An op on tensors and floats. `finish_step` gives `handles` its results and makes the changes, or neither."""
    # Reading a view records an op, which may end the trace, so that comes first.
    values = [handle._value or handle._read() for handle in (*handles, *others)]
    recorder = THREAD.recorder
    if recorder.is_busy:
        raise RuntimeError("an optimizer cannot step in a signal handler or finalizer that has interrupted Hotloop")
    try:
        recorder.is_busy = True
        trace = recorder.trace
        if trace.is_replayed:
            raise RuntimeError(READ_IN_JIT)
        entries, inputs = trace.entries, trace.inputs
        types: list[Any] = [attributes, op]
        registers = []
        for value in values:
            types.append(value.type)
            if value.trace is trace:
                registers.append(value.register)
            elif value in inputs:
                registers.append(inputs[value])
            elif value.data is not None and not STEPS_UNDER_WAY:
                entries.append(value)
                inputs[value] = register = len(entries) - 1
                registers.append(register)
            else:
                registers.append(add_input(trace, value))
        form = recorder.memo.get(tuple(types))
        if form is None:
            form, _ = infer(op, attributes, types[2:] + [NUMBER_TYPES[float]] * len(numbers), False)
            remember(recorder.memo, tuple(types), form)
        entries += numbers
        first = len(entries)
        entries += [None] * len(handles)
        key = (form, first, *registers)
        node = trace.node.children.get(key)
        if node is None:
            operands = (*registers, *range(first - len(numbers), first))
            node = TREE.grow(trace.node, key, (Instruction(form, operands, first, operands[: len(handles)]),), ())
        trace.node = node
        trace.updates += handles
        trace.state_changes += state_changes
    finally:
        recorder.is_busy = False
    if trace.sites is not None:
        trace.sites[first] = call_site()


def drop_updates() -> None:
    """Take back the pending updates, and the reads of views between them."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return
    trace = recorder.trace
    node = trace.node
    while trace.updates and node.parent is not None:
        if node.instructions and node.instructions[0].form.op.updates_operands:
            trace.node = node.parent
            first = node.instructions[0].first
            trace.view_reads = {register: view for register, view in trace.view_reads.items() if register < first}
            trace.view_cache = {key: register for key, register in trace.view_cache.items() if register < first}
        node = node.parent
    trace.updates, trace.state_changes = [], []


def note_overwrite(new: Value, old: Value) -> None:
    """Say that a handle moves from `old` to `new`, so that it can move back if `new` is lost."""
    recorder = THREAD.recorder
    if recorder.is_busy:
        return
    try:
        recorder.is_busy = True
        if new.trace is recorder.trace:
            new.trace.writes.append((new.register, register_of(new.trace, old)))
        elif new.data is None and new.trace is not None and new.register in (new.trace.failures or ()):
            # The trace reached its budget at this very write.
            failure_of(new).rollback.writes.append((new, old))
    finally:
        recorder.is_busy = False

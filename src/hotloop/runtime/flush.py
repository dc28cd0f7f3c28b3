"""Decides how a pending value gets computed: by ending the thread's trace, or aside, from an excerpt of the trace."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hotloop.backends.interface import Buffer
from hotloop.runtime import devices
from hotloop.runtime.evaluation import Flush
from hotloop.runtime.excerpts import Excerpt, held_registers, pending_part
from hotloop.runtime.failures import failure_of, raise_if_lost, report_unread_failure
from hotloop.runtime.reentry import interrupting, is_called_by_interruption
from hotloop.runtime.tiering import HAS_REPEATED, MOST_KINDS_OF_STEP, SIGHTINGS_TO_COMPILE, account_of
from hotloop.runtime.trace import THREAD, Recorder, Trace
from hotloop.runtime.tree import TREE
from hotloop.runtime.values import Draw, Value, new_value

READ_IN_JIT = (
    "a function under hl.jit cannot read a tensor's elements, and none under hl.jit, hl.scan or hl.vmap can end a "
    "trace (an optimizer step, hl.sync, an autograd.Function); do that outside it, or use plain Python in its place"
)
_READ_IN_LOOP = (
    "this tensor stands for a value of every turn of an hl.scan, or of every example of an hl.vmap, so it has no "
    "elements to read; use hl.where in the place of an if, and return what is wanted outside"
)


def _may_end(recorder: Recorder) -> bool:
    if recorder.trace.is_replayed:
        if not is_called_by_interruption():
            raise RuntimeError(READ_IN_JIT)
        recorder.trace.is_repeatable = False
        return False
    return not (recorder.is_busy or recorder.is_pinned)


def _has_two_histories(trace: Trace) -> bool:
    """A tracked value that an excerpt has computed has a history there and one here, and a hook would see only one.

    The cure is to keep only the pending part, where that value is an input. A trace with updates cannot be renumbered.
    """
    may_move = trace.computed_early and not (trace.updates or trace.is_replayed)
    return bool(may_move and TREE.recorded(trace.node).boundaries)


def join_histories() -> None:
    """Leave each value that another thread has computed with just the history that it got there."""
    recorder = THREAD.recorder
    if not recorder.is_busy and _has_two_histories(recorder.trace):
        drop_computed_part()


def _end_trace(recorder: Recorder) -> Flush:
    with recorder.lock:
        try:
            recorder.is_busy = True
            if recorder.trace.computed_early and _has_two_histories(recorder.trace):
                recorder.trace = pending_part(recorder.trace)
            recorder.flush = ending = Flush(recorder.trace)
            if recorder.trace.node.parent is not None:
                ending.run(recorder.mode)
        finally:
            recorder.flush, recorder.is_busy = None, False
    return ending


def flush() -> None:
    """Compute everything that this thread has pending, unless that would cut a backward pass or an optimizer's step."""
    recorder = THREAD.recorder
    trace = recorder.trace
    if trace.node.parent is not None and not trace.updates and _may_end(recorder):
        _end_trace(recorder)


def let_run_ahead() -> None:
    """Say that this thread's trace is about to end for no reader's sake, so its plan may run while Python goes on."""
    TREE.recorded(THREAD.recorder.trace.node).runs_ahead = True


def flush_ahead() -> None:
    let_run_ahead()
    flush()


def flush_and_report() -> None:
    """Flush, and raise the error of any op of this task's that has failed unnoticed."""
    flush()
    if not THREAD.recorder.is_busy:
        report_unread_failure()


def finish_step() -> None:
    """Flush, with the pending updates. If any of them depends on a failed op, none is made, and its error is raised."""
    recorder = THREAD.recorder
    if recorder.trace.node.parent is not None and _may_end(recorder):
        failure = _end_trace(recorder).lost_update
        if failure is not None:
            failure.report()


def flush_if_cold() -> None:
    """End a trace that has not repeated, or that ever new steps follow, so that the two are compiled apart."""
    if THREAD.recorder.trace.computed_early:
        join_histories()
    trace = THREAD.recorder.trace
    entries, node = trace.entries, trace.node
    if node.parent is not None and entries and trace.recorder.mode == "auto":
        recorded = TREE.recorded(node)
        has_repeated = recorded.visits + 1 >= SIGHTINGS_TO_COMPILE
        account = account_of(recorded)
        if len(account.step_reasons) >= MOST_KINDS_OF_STEP:
            flush_ahead()
            return
        if account.step_reasons:
            trace.reason_to_plan_step = account.step_reasons[-1]
        elif account.plans and not account.can_pay():
            trace.reason_to_plan_step = None  # Planning it again, with the step, would not be repaid.
        elif has_repeated and account.is_linked:
            trace.reason_to_plan_step = HAS_REPEATED
        else:
            trace.reason_to_plan_step = account.reason_to_plan(recorded, entries, has_repeated, charges=False)
        if trace.reason_to_plan_step is None:
            trace.is_cold = True
            flush()
        else:
            trace.account_before_step = account


def flush_if_fallible() -> None:
    """End a trace that holds an index check, a decomposition or a custom op."""
    if THREAD.recorder.trace.tasks:
        flush()


def drop_computed_part() -> None:
    """Let go of what other threads have computed of this thread's trace, and leave the rest pending."""
    recorder = THREAD.recorder
    if not recorder.is_pinned:
        with recorder.lock:
            try:
                recorder.is_busy = True
                recorder.trace = pending_part(recorder.trace)
            finally:
                recorder.is_busy = False


def compute(value: Value) -> Buffer:
    """The elements of a value, whichever thread's trace it is pending in."""
    if value.data is None:
        recorder = THREAD.recorder
        trace = recorder.trace
        if value.trace is trace and not trace.updates and trace.drawn is None and _may_end(recorder):
            _end_trace(recorder)
        if value.data is None and recorder.is_busy:
            interrupting(compute, value)
        elif value.data is None:
            try:
                recorder.is_busy = True
                compute_aside(value)
            finally:
                recorder.is_busy = False
    return value.data


def compute_aside(value: Value) -> None:
    """Compute a value and leave its trace pending, or raise the error that lost it. The caller's recorder is busy."""
    trace = value.trace
    if trace is None:
        return
    with trace.recorder.lock:
        # With the lock held, a flush can be under way only further up this thread's stack.
        under_way = trace.recorder.flush
        if under_way is not None:
            under_way.settle()
        trace = value.trace
        if value.data is None and trace is not None:
            raise_if_lost(value)
            if not trace.is_readable and not is_called_by_interruption():
                raise RuntimeError(READ_IN_JIT)
            _compute_excerpt(trace, value, copies_inputs=under_way is not None)


def _compute_captured(body: Trace, registers: Iterable[int]) -> None:
    for entry in map(body.entries.__getitem__, registers):
        if entry.__class__ is Draw or (entry.__class__ is Value and entry.data is None and entry.trace is body):
            raise RuntimeError(_READ_IN_LOOP)
        if entry.__class__ is Value:
            compute_aside(entry)


def _compute_excerpt(source: Trace, value: Value, copies_inputs: bool) -> None:
    """The excerpt has values of its own. Their elements go to those of the source's values that something holds."""
    reader, recorded = THREAD.recorder, TREE.recorded(source.node)
    if source.drawn is not None and not source.entries:
        raise RuntimeError(_READ_IN_LOOP)
    excerpt = Excerpt(source, recorded, [value.register])
    if source.drawn is not None:
        _compute_captured(source, excerpt.placed.keys() - excerpt.results)
    wanted = {*held_registers(source, excerpt.results), *(source.hooks.keys() & excerpt.results), value.register}
    trace, results = Trace(reader), set(excerpt.results)
    entries: list[Any] = []
    for register, number in excerpt.placed.items():
        entry = source.entries[register]
        if entry.__class__ is Value and register in results:
            entry = new_value(entry.type, None, entry.origin)
            entry.trace, entry.register = trace, number
        elif entry.__class__ is Value and copies_inputs and entry.data is not None:
            # The interrupted plan may overwrite its inputs, and a result here may be a view of one.
            entry = new_value(entry.type, devices.copied(entry.data, entry.type.device), entry.origin)
        entries.append(entry)
    excerpt.fill(trace, entries)
    copies = {register: entries[excerpt.placed[register] - 1] for register in wanted}
    del entries, entry
    Flush(trace).run("eager" if reader.is_interrupting else source.recorder.mode)
    failure = None if copies[value.register].data is not None else failure_of(copies[value.register])
    if failure is not None:
        failure.rollback.run()
    originals = {register: source.entries[register] for register in copies} | {value.register: value}
    for register, copy in copies.items():
        if copy.data is not None and originals[register].data is None:
            original = originals[register]
            original.type, original.origin, original.data = copy.type, copy.origin, copy.data
    is_repeated = bool(source.computed_early)
    source.computed_early = source.computed_early.union(excerpt.instructions)
    is_foreign = source.recorder.lock is not reader.lock
    if is_foreign and is_repeated and 2 * len(source.computed_early) >= len(recorded.instructions):
        # A thread that only produces tensors never ends its trace, so it is asked to let go of them at its next op.
        source.is_mostly_computed, source.limit = True, 0
    if failure is not None:
        failure.report()

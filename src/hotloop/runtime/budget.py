"""Cuts a long trace that nothing reads, at the same point of the user's loop each time."""

from __future__ import annotations

from hotloop.ir.differentiation import pullback
from hotloop.ir.updates import UPDATES, VIEWS
from hotloop.runtime.events import call_site
from hotloop.runtime.flush import drop_computed_part, flush, flush_ahead, flush_and_report
from hotloop.runtime.ownership import holders
from hotloop.runtime.periods import find_runs
from hotloop.runtime.trace import (
    AHEAD_BUDGET,
    LOOP_BUDGET,
    PINNED_BYTES_BUDGET,
    REGISTER_BUDGET,
    SCALAR_LOOP_BUDGET,
    THREAD,
    Trace,
)
from hotloop.runtime.tree import TREE
from hotloop.runtime.values import HOST, Value

_LATEST_ENTRIES, _FEW_NUMBERS = 256, 16
_LEAST_WEIGHT_BYTES, _WEIGHTS_PER_RESULT = 8 << 20, 8


def note_input_bytes(trace: Trace) -> None:
    """Called each time a budget's worth of inputs has been added. Those that the user holds anyway don't count."""
    trace.most_input_bytes = trace.input_bytes + PINNED_BYTES_BUDGET
    inputs = tuple(trace.inputs)
    # The one holder is the dictionary of inputs.
    pinned = sum(value.type.nbytes for count, value in zip(holders(inputs), inputs, strict=True) if count <= 1)
    if pinned > 2 * PINNED_BYTES_BUDGET:
        trace.loop_site = None
    if pinned > PINNED_BYTES_BUDGET // 2:
        trace.limit, trace.is_overfull = 0, True


def _end_of_turn(trace: Trace) -> int:
    """If the trace ends in a loop, the register of the last op of this turn. Otherwise zero."""
    recorded = TREE.recorded(trace.node)
    if recorded.end_of_turn is None:
        instructions, end = recorded.instructions, 0
        for run in find_runs([x.form.bare for x in instructions])[-1:]:
            if run.stop <= len(instructions) < run.stop + run.period:
                last, earlier = instructions[run.stop - 1].first, instructions[run.stop - 1 - run.period].first
                end = last if run.stop == len(instructions) else 2 * last - earlier
        recorded.end_of_turn = end
    return recorded.end_of_turn


def _end_of_scalar_turn(trace: Trace) -> int:
    latest = [x for x in trace.entries[-_LATEST_ENTRIES:] if x.__class__ is Value and x.trace is trace]
    is_scalar = all(x.type.size <= _FEW_NUMBERS and x.type.device is HOST for x in latest)
    return _end_of_turn(trace) if is_scalar and not trace.recorder.recomputes else 0


def _is_decoding(trace: Trace) -> bool:
    """Whether it infers on the host from large weights to small results. That takes about as long as recording it."""
    if trace.input_bytes < _LEAST_WEIGHT_BYTES or trace.recorder.recomputes:
        return False
    recorded = TREE.recorded(trace.node)
    if recorded.is_decoding is None:
        forms = {x.form for x in recorded.instructions}
        stored = [r for x in recorded.instructions if x.form.op not in (*VIEWS, *UPDATES) for r in x.results]
        recorded.is_decoding = (
            recorded.devices == {HOST}
            and not any(x.is_tracked or x.op is pullback or x.is_loop for x in forms)
            and _WEIGHTS_PER_RESULT * sum(trace.entries[recorded.like(r)].type.nbytes for r in stored)
            <= trace.input_bytes
        )
    return recorded.is_decoding


def after_op(trace: Trace, register: int) -> None:
    """The first cut waits for the end of a turn, so that the pieces share the turn's plans.

    Later ones wait for the same call site, up to twice the first budget.
    """
    if trace.is_replayed:
        return
    if trace.sites is not None:
        trace.sites[register] = call_site()
    if trace.updates:
        return  # A cut would let some of an optimizer's groups take their step without the others.
    if register >= trace.budget == AHEAD_BUDGET and not trace.runs_ahead:
        end = _end_of_turn(trace) if _is_decoding(trace) else 0
        trace.budget, trace.runs_ahead = end or SCALAR_LOOP_BUDGET, bool(end)
        trace.limit = trace.limit and trace.budget
    if register >= trace.budget == SCALAR_LOOP_BUDGET:
        trace.budget = _end_of_scalar_turn(trace) or REGISTER_BUDGET
        trace.limit = trace.limit and trace.budget
    # A backward pass can compute again only what was in one trace.
    if trace.recorder.mode == "eager" and not trace.recorder.recomputes:
        flush_and_report()
    elif trace.is_mostly_computed and not trace.is_overfull and not trace.hooks and register < trace.budget:
        drop_computed_part()
    elif register >= trace.budget == REGISTER_BUDGET and (end := _end_of_turn(trace)) > register:
        trace.budget = end
    elif register >= trace.budget or trace.is_overfull:
        # One call may record several ops, as `x[1:] += y` does.
        ops = [x.form.op for x in trace.node.instructions]
        site = call_site(), ops
        # Until a write returns, the tensor holds its old value, which a cut would have to copy.
        would_copy = not trace.is_overfull and any(op in UPDATES for op in ops)
        if trace.runs_ahead and not would_copy:
            # A trace that may not end now goes on to the next budget.
            trace.is_piece, trace.runs_ahead, trace.budget = True, False, SCALAR_LOOP_BUDGET
            flush_ahead()
        elif (trace.loop_site in (None, site) and not would_copy) or register >= 2 * REGISTER_BUDGET:
            trace.is_piece = True
            flush()
            following = THREAD.trace
            following.is_piece = True
            following.loop_site, following.budget = site, LOOP_BUDGET
            following.limit = following.limit and LOOP_BUDGET

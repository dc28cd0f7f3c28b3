"""Finds the cached derivation of a backward pass, and appends it to the trace."""

from __future__ import annotations

from typing import Any

from hotloop.caches import MOST_DERIVATIONS, PASSES_WITH_PAUSES, remember
from hotloop.runtime.derivation import Derivation, Request
from hotloop.runtime.events import call_site
from hotloop.runtime.novelty import NOVELTY
from hotloop.runtime.recorder import register_of
from hotloop.runtime.tape import Segment
from hotloop.runtime.trace import THREAD, Trace
from hotloop.runtime.tree import TREE, TreeNode
from hotloop.runtime.values import Value, new_value


def derivation_for(segment: Segment | None, pauses: int, *request: Any) -> Derivation:
    """`request` is all of a `Request` but what has been released. Its pass needs one more for each of its `pauses`."""
    key: tuple[Any, ...]
    if segment is None:
        recorded = TREE.recorded(THREAD.recorder.trace.node)
        cache, key = recorded.derivations, (*request, recorded.released)
    else:
        recorded = segment.saved_values.recorded
        cache, key = segment.saved_values.derivations, (*request, segment.released)
    derivation: Derivation | None = cache.get(key)
    if derivation is None:
        derivation = Derivation(recorded, Request(*key), segment.saved_values if segment else None)
        # What is kept has to be walked by Python's collector, which would take longer than the step itself.
        trace = THREAD.recorder.trace
        trace.is_familiar |= not NOVELTY.is_usual or segment is not None or recorded.has_been_derived
        derivation.is_kept, recorded.has_been_derived = trace.is_familiar, True
        if derivation.is_kept:
            recorded.most_pauses = max(recorded.most_pauses, pauses)
            remember(cache, key, derivation, MOST_DERIVATIONS + PASSES_WITH_PAUSES * recorded.most_pauses)
    return derivation


def _import(derivation: Derivation, segment: Segment, entries: list[Any]) -> None:
    start = len(entries)
    entries += derivation.get_imports(segment.entries)
    for position, register in derivation.tracked_imports:
        saved, origin = entries[start + position], segment.edges.get(register, (segment, register))
        entries[start + position] = new_value(saved.type.with_tracking(True), saved.data, origin)


def record_derivation(derivation: Derivation, cotangents: list[Value], segment: Segment | None) -> list[Value]:
    """Append a whole backward pass to the trace, as one step through the tree."""
    recorder = THREAD.recorder
    try:
        recorder.is_busy = True
        return _append(recorder.trace, derivation, cotangents, segment)
    finally:
        recorder.is_busy = False


def _append(trace: Trace, derivation: Derivation, cotangents: list[Value], segment: Segment | None) -> list[Value]:
    entries = trace.entries
    given = [register_of(trace, value) for value in cotangents] if cotangents else ()
    start = len(entries)
    if segment is not None:
        _import(derivation, segment, entries)
    first = len(entries)
    entries += [None] * derivation.result_count
    key = (derivation, start, *given)
    node = trace.node.children.get(key)
    if node is None:
        linked, held = derivation.linked(given, start), [first + x[1] for x in derivation.computed]
        node = TREE.grow(trace.node, key, linked, held) if derivation.is_kept else TreeNode(trace.node, linked, held)
        trace.is_in_tree &= derivation.is_kept
        node.released = derivation.released if segment is None else node.released
    types = entries if segment is None else segment.entries
    results = []
    for like, position, tracked in derivation.computed:
        value, type = Value(), types[like].type
        value.register = register = first + position
        value.type = type if type.tracked is tracked else type.twin
        value.trace = trace
        value.data = value.origin = None
        entries[register] = value
        results.append(value)
    trace.node = node
    if trace.sites is not None:
        trace.sites[first] = call_site()
    return results + [cotangents[position] for position in derivation.passed] if derivation.passed else results

"""Questions about what a tracked value was computed from."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from hotloop.ir.graph import Op
from hotloop.runtime.flush import compute
from hotloop.runtime.tape import SavedValues, Segment, TapeNode
from hotloop.runtime.trace import THREAD, Trace
from hotloop.runtime.tree import TREE, Recorded
from hotloop.runtime.values import Leaf, Origin, Value

Edges: TypeAlias = "dict[int, Origin | None]"


def is_inside(value: Value, trace: Trace) -> bool:
    """Whether the history of a tracked value goes on in the pending trace, and not at its origin."""
    return value.trace is trace and (value.origin is None or TREE.recorded(trace.node).is_tracked(value.register))


def places_of(value: Value, trace: Trace) -> list[tuple[TapeNode | Trace, int]]:
    """The nodes and registers where the cotangents of a tracked result arrive.

    One that was computed from an excerpt has two, until `join_histories`: its own trace's and the excerpt's.
    """
    if is_inside(value, trace):
        place, early = cast("tuple[TapeNode | Trace, int]", (trace, value.register)), value.origin
    elif value.origin is None:  # It is pending in another thread, so nothing here has used it.
        return []
    else:
        node, register = place = cast("tuple[TapeNode, int]", value.origin)
        early = node.early_origins.get(register) if isinstance(node, Segment) else None
    return [place, early] if isinstance(early, tuple) else [place]


def older_nodes(origins: Iterable[Origin | None], least_age: float) -> list[TapeNode]:
    """The nodes behind the origins, as far back as the given age, oldest first."""
    found: set[TapeNode] = set()
    frontier = list(origins)
    while frontier:
        origin = frontier.pop()
        if isinstance(origin, tuple) and origin[0] not in found and origin[0].age >= least_age:
            found.add(origin[0])
            frontier += origin[0].edges.values()
    return sorted(found, key=lambda node: node.age)


def _saved_with_origins(node: TapeNode | Trace, edges: Edges) -> Iterator[tuple[int, Any, Origin | None]]:
    if isinstance(node, Trace):
        yield from [(register, node.entries[register], origin) for register, origin in edges.items()]
    elif isinstance(node, Segment):
        yield from [(r, node.entries[r], edges.get(r, (node, r))) for r in node.saved_values.saved]


def replaced_reads(
    roots: Sequence[Value], present: Mapping[Origin | None, Value], results: Iterable[Value]
) -> list[tuple[Value, Value]]:
    """The values that a backward pass would read, each with the other value that is `present` for its origin.

    The computed `results` count as read if the pass goes through them.
    """
    trace = THREAD.trace
    entering: defaultdict[TapeNode | Trace, list[int]] = defaultdict(list)
    for root in roots:
        for node, register in places_of(root, trace) if root.type.tracked and not isinstance(root.origin, Leaf) else ():
            entering[node].append(register)
    pending = TREE.recorded(trace.node)
    boundaries = {r: trace.entries[r].origin for r in pending.boundaries} if trace in entering else {}
    older = older_nodes([*boundaries.values(), *[root.origin for root in roots]], 0)
    nodes: dict[TapeNode | Trace, Edges] = {trace: boundaries, **{node: node.edges for node in reversed(older)}}
    replaced = {
        (node, register): (old, new)
        for node, edges in nodes.items()
        for register, old, origin in _saved_with_origins(node, edges)
        if (new := present.get(origin)) is not None and isinstance(old, Value) and old is not new
        if old.data is None or old.data is not new.data
    }
    passed: dict[Any, tuple[Value, Value]] = {y.origin: (y, present[y.origin]) for y in results}
    # Only now is it worth finding which of them lie on the way.
    found = []
    for node, edges in nodes.items() if replaced or passed else ():
        reached: Iterable[int] = edges if node in entering else ()
        if node in entering and isinstance(node, Trace | Segment):
            needed = SavedValues(pending if isinstance(node, Trace) else node.saved_values.recorded, entering[node])
            found += [replaced[node, register] for register in needed.saved if (node, register) in replaced]
            found += [passed[node, register] for register in needed.tensors if (node, register) in passed]
            reached = needed.boundaries
        for origin in map(edges.get, reached):
            if isinstance(origin, tuple):
                entering[origin[0]].append(origin[1])
    return found


def producer_of(value: Value) -> Op | None:
    """The op that gave a computed value its history, if the tape has it."""
    node, register = value.origin if isinstance(value.origin, tuple) else (None, 0)
    producer = node.saved_values.recorded.producers.get(register) if isinstance(node, Segment) else None
    return None if producer is None else producer.form.op


def _boundaries_behind(recorded: Recorded, register: int) -> list[int]:
    if register not in recorded.sources:
        reached = {register}
        for form, operands, first, _ in reversed(recorded.instructions):
            if form.is_tracked and not reached.isdisjoint(range(first, first + len(form.results))):
                reached.update(itertools.compress(operands, form.tracked))
        recorded.sources[register] = [boundary for boundary in recorded.boundaries if boundary in reached]
    return recorded.sources[register]


def depends_on_other_leaves(values: Iterable[Value], known: Collection[object]) -> bool:
    """Whether a gradient would flow from any of the values to a leaf that is not among the known ones."""
    frontier: list[Origin | None] = []
    for value in values:
        trace = THREAD.trace
        entries = trace.entries
        if value.type.tracked and is_inside(value, trace):
            frontier += [entries[r].origin for r in _boundaries_behind(TREE.recorded(trace.node), value.register)]
        elif value.type.tracked:
            if value.origin is None and trace.drawn is None:
                compute(value)
            frontier.append(value.origin)
    seen = set()
    for origin in frontier:
        # In the body of a loop, what comes from outside has no origin yet.
        if (origin is None and THREAD.trace.drawn is not None) or (isinstance(origin, Leaf) and origin not in known):
            return True
        if isinstance(origin, tuple) and origin not in seen:
            seen.add(origin)
            node, register = origin
            behind = (
                _boundaries_behind(node.saved_values.recorded, register) if isinstance(node, Segment) else node.edges
            )
            frontier += map(node.edges.get, behind)
    return False

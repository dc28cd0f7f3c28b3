"""Runs a backward pass: through the pending trace, then through the tape from its newest node to its oldest."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

from hotloop.ir.differentiation import ones_like
from hotloop.ir.elementwise import add
from hotloop.runtime.derivation import Derivation, Request, depending_on
from hotloop.runtime.flush import compute, flush
from hotloop.runtime.recorder import record_binary, record_unary, register_of
from hotloop.runtime.tape import PythonNode, Segment, TapeNode
from hotloop.runtime.trace import THREAD, Trace, set_grad_enabled
from hotloop.runtime.tree import TREE
from hotloop.runtime.values import Leaf, Origin, Value

MOST_DERIVATIONS = 64
"""Per trace."""

Target: TypeAlias = Value | Leaf | object
"""What a gradient is asked for: a value, a leaf, or the marker of a view."""

_new = object.__new__


def _derivation(segment: Segment | None, *request: Any) -> Derivation:
    """`request` is all of a `Request` but what has been released."""
    if segment is None:
        program = TREE.program(THREAD.trace.node)
        cache, key = program.derivations, (*request, program.released)
    else:
        program = segment.retention.program
        cache, key = segment.retention.derivations, (*request, segment.released)
    derivation: Derivation | None = cache.get(key)
    if derivation is None:
        if len(cache) >= MOST_DERIVATIONS:
            cache.clear()
        derivation = cache[key] = Derivation(program, Request(*key), segment and segment.retention)
    return derivation


def _import(derivation: Derivation, segment: Segment, entries: list[Any]) -> None:
    start = len(entries)
    entries += derivation.get_imports(segment.entries)
    for position, register in derivation.tracked_imports:
        saved, origin = entries[start + position], segment.edges.get(register, (segment, register))
        entries[start + position] = Value(saved.type.with_tracking(True), saved.data, origin)
    segment.released = derivation.released
    for register in derivation.freed:
        segment.entries[register] = segment.entries[register].type


def _record(derivation: Derivation, cotangents: list[Value], segment: Segment | None) -> list[Value]:
    """Append a whole backward pass to the trace, as one step through the tree."""
    trace = THREAD.trace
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
        node = TREE.grow(trace.node, key, derivation.linked(given, start), [first + x[1] for x in derivation.computed])
        node.released = derivation.released if segment is None else node.released
    types = entries if segment is None else segment.entries
    results = []
    for like, position, tracked in derivation.computed:
        value, type = _new(Value), types[like].type
        value.register = register = first + position
        value.type = type if type.tracked is tracked else type.twin
        value.trace = trace
        value.data = value.origin = None
        entries[register] = value
        results.append(value)
    trace.node = node
    return results + [cotangents[position] for position in derivation.passed] if derivation.passed else results


def is_inside(value: Value, trace: Trace) -> bool:
    """Whether the history of a tracked value goes on in the pending trace, and not at its origin."""
    return value.trace is trace and (value.origin is None or TREE.program(trace.node).is_tracked(value.register))


def _older_nodes(origins: Iterable[Origin | None]) -> list[TapeNode]:
    """Every node behind the origins, oldest first."""
    found: set[TapeNode] = set()
    frontier = list(origins)
    while frontier:
        origin = frontier.pop()
        if isinstance(origin, tuple) and origin[0] not in found:
            found.add(origin[0])
            frontier += origin[0].edges.values()
    return sorted(found, key=lambda node: node.age)


class _Pass:
    """With no targets, every leaf is one."""

    def __init__(self, targets: Collection[Target] | None, tracks: bool, retains: bool) -> None:
        self.targets, self.tracks, self.retains = targets, tracks, retains
        self.gradients: dict[Any, Value] = {}
        self.waiting: dict[TapeNode, dict[int, Value]] = {}
        self.queue: list[tuple[int, TapeNode]] = []
        self.active: dict[TapeNode, Collection[int] | None] = {}
        self.inner: dict[TapeNode | Trace, dict[int, list[Target]]] = {}
        """The targets that are a node's own registers."""

    def leads_to_target(self, origin: Origin | None) -> bool:
        if origin is None or self.targets is None:
            return origin is not None
        if isinstance(origin, Leaf):
            return origin in self.targets
        active = self.active.get(origin[0], ())
        return active is None or origin[1] in active

    def find_targets(self, trace: Trace, origins: Iterable[Origin | None]) -> None:
        """Work out, from the oldest node on, which registers lead to a target."""
        assert self.targets is not None
        nodes = _older_nodes(origins)
        views = set()
        for target in self.targets:
            if isinstance(target, Value):
                node, register = (trace, target.register) if is_inside(target, trace) else target.origin  # type: ignore[misc]
                self.inner.setdefault(node, {}).setdefault(register, []).append(target)
            elif not isinstance(target, Leaf):
                views.add(target)
        for node in (trace, *nodes) if views else ():
            for register, view in ({} if isinstance(node, PythonNode) else node.view_reads).items():  # type: ignore[union-attr]
                if view in views:
                    self.inner.setdefault(node, {}).setdefault(register, []).append(view)
        for node in nodes:
            leading = [register for register, origin in node.edges.items() if self.leads_to_target(origin)]
            inner = list(self.inner.get(node, ()))
            if isinstance(node, Segment):
                self.active[node] = depending_on(node.retention.program.instructions, leading + inner)
            else:
                self.active[node] = None if leading else inner

    def collect(self, into: dict[Any, Value], key: Any, cotangent: Value) -> None:
        into[key] = record_binary(add, into[key], cotangent) if key in into else cotangent

    def send(self, origin: Origin | None, cotangent: Value) -> None:
        if isinstance(origin, Leaf):
            self.collect(self.gradients, origin, cotangent)
        elif origin is not None:
            node, register = origin
            if node not in self.waiting:
                self.waiting[node] = {}
                heapq.heappush(self.queue, (-node.age, node))
            self.collect(self.waiting[node], register, cotangent)

    def through(
        self,
        node: Trace | Segment,
        edges: dict[int, Origin | None],
        roots: tuple[int, ...],
        given: Sequence[Value | None],
    ) -> None:
        """Differentiate a trace or a segment, pausing at each register that has a hook or is a target. None is ones."""
        segment = node if isinstance(node, Segment) else None
        inner = self.inner.get(node, {})
        if self.targets is None and None not in edges.values():
            wanted = tuple(edges)
        else:
            wanted = (*[register for register, origin in edges.items() if self.leads_to_target(origin)], *inner)
        found: list[tuple[Target, Value]] = []
        for floor in (*sorted({*inner, *node.hooks}, reverse=True), 0) if inner or node.hooks else (0,):
            seeds, seeded = [], []
            for value in given:
                seeds.append(None if value is None else self.tracks and value.type.tracked)
                if value is not None:
                    seeded.append(value)
            derivation = _derivation(segment, roots, tuple(seeds), wanted, floor, self.tracks, self.retains)
            roots, given = derivation.registers, (values := _record(derivation, seeded, segment))
            if floor and floor in roots:
                position = roots.index(floor)
                for hook in list(node.hooks.get(floor, ())):
                    values[position] = hook(values[position])
                found += [(target, values[position]) for target in inner.get(floor, ())]
        for target, value in found:
            self.collect(self.gradients, target, value)
        for register, value in zip(roots, values):
            origin = edges.get(register)
            if origin.__class__ is Leaf and origin not in self.gradients:
                self.gradients[origin] = value
            else:
                self.send(origin, value)

    def through_python(self, node: PythonNode, cotangents: dict[int, Value]) -> None:
        for result in cotangents:
            for hook in list(node.hooks.get(result, ())):
                cotangents[result] = hook(cotangents[result])
            for target in self.inner.get(node, {}).get(result, ()):
                self.collect(self.gradients, target, cotangents[result])
        if any(map(self.leads_to_target, node.edges.values())):
            for position, value in node.backward(cotangents).items():
                self.send(node.edges[position], value)

    def run(self, roots: Sequence[Value], seeds: Sequence[Value | None]) -> None:
        # A hook may read a value, which would end the trace in the middle of its own backward pass.
        if THREAD.trace.hooks:
            flush()
        trace = THREAD.trace
        inside, inside_seeds = [], []
        outside = []
        for root, seed in zip(roots, seeds, strict=True):
            if is_inside(root, trace):
                inside.append(root.register)
                inside_seeds.append(seed)
            else:
                if root.origin is None:
                    compute(root)
                outside.append((root, seed))
        edges = {}
        for register in TREE.program(trace.node).boundaries if inside else ():
            edges[register] = trace.entries[register].origin
        if self.targets is not None:
            self.find_targets(trace, itertools.chain(edges.values(), [root.origin for root, _ in outside]))
        if inside:
            self.through(trace, edges, tuple(inside), inside_seeds)
        for root, seed in outside:
            self.send(root.origin, seed or record_unary(ones_like, root))
        is_first = not inside
        while self.queue:
            # Each node gets a trace of its own, so a loop of any length needs the same few plans.
            if not is_first:
                flush()
            is_first = False
            _, node = heapq.heappop(self.queue)
            if isinstance(node, Segment):
                self.through(node, node.edges, tuple(self.waiting[node]), list(self.waiting.pop(node).values()))
            elif isinstance(node, PythonNode):
                self.through_python(node, self.waiting.pop(node))
        for leaf, value in self.gradients.items():
            if leaf.__class__ is Leaf and leaf.hooks:
                for hook in list(leaf.hooks):
                    self.gradients[leaf] = value = hook(value)


def backward(
    roots: Sequence[Value],
    seeds: Sequence[Value | None],
    targets: Collection[Target] | None,
    tracks: bool,
    retains: bool,
) -> dict[Any, Value]:
    """The gradient of each target that has one. `tracks` makes the gradients differentiable."""
    previous = set_grad_enabled(tracks)
    try:
        backward_pass = _Pass(targets, tracks, retains)
        backward_pass.run(roots, seeds)
    finally:
        set_grad_enabled(previous)
    if THREAD.trace.settings.mode == "eager":
        flush()
    return backward_pass.gradients

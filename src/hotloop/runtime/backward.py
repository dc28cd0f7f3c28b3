"""Runs a backward pass: through the pending trace, then through the tape from its newest node to its oldest."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

from hotloop.ir.differentiation import ones_like
from hotloop.ir.elementwise import add
from hotloop.runtime.derivation import Derivation, Request, depending_on
from hotloop.runtime.events import call_site
from hotloop.runtime.flush import compute, flush
from hotloop.runtime.recorder import record_binary, record_unary, register_of
from hotloop.runtime.tape import PythonNode, Segment, TapeNode
from hotloop.runtime.trace import THREAD, Trace, set_grad_enabled
from hotloop.runtime.tree import TREE, Program
from hotloop.runtime.values import Hook, Leaf, Origin, Value, new_value
from hotloop.runtime.view_reads import VIEW_HOOKS, Read, reads_of

MOST_DERIVATIONS = 64
"""Per trace."""

Target: TypeAlias = Value | Leaf | object
"""What a gradient is asked for: a value, a leaf, or the marker of a view."""


def _derivation(segment: Segment | None, *request: Any) -> Derivation:
    """`request` is all of a `Request` but what has been released."""
    key: tuple[Any, ...]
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
        derivation = cache[key] = Derivation(program, Request(*key), segment.retention if segment else None)
    return derivation


def _import(derivation: Derivation, segment: Segment, entries: list[Any]) -> None:
    start = len(entries)
    entries += derivation.get_imports(segment.entries)
    for position, register in derivation.tracked_imports:
        saved, origin = entries[start + position], segment.edges.get(register, (segment, register))
        entries[start + position] = new_value(saved.type.with_tracking(True), saved.data, origin)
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


def _boundaries_behind(program: Program, register: int) -> list[int]:
    if register not in program.sources:
        reached = {register}
        for form, operands, first, _ in reversed(program.instructions):
            if form.is_tracked and not reached.isdisjoint(range(first, first + len(form.results))):
                reached.update(itertools.compress(operands, form.tracked))
        program.sources[register] = [boundary for boundary in program.boundaries if boundary in reached]
    return program.sources[register]


def depends_on_other_leaves(values: Iterable[Value], known: Collection[object]) -> bool:
    """Whether a gradient would flow from any of the values to a leaf that is not among the known ones."""
    trace = THREAD.trace
    frontier: list[Origin | None] = []
    for value in values:
        if value.type.tracked and is_inside(value, trace):
            frontier += [trace.entries[r].origin for r in _boundaries_behind(TREE.program(trace.node), value.register)]
        elif value.type.tracked:
            if value.origin is None:
                compute(value)
            frontier.append(value.origin)
    seen = set()
    while frontier:
        origin = frontier.pop()
        if isinstance(origin, Leaf) and origin not in known:
            return True
        if isinstance(origin, tuple) and origin not in seen:
            seen.add(origin)
            node, register = origin
            behind = _boundaries_behind(node.retention.program, register) if isinstance(node, Segment) else node.edges
            frontier += map(node.edges.get, behind)
    return False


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
        self.view_stops: dict[TapeNode | Trace, dict[int, tuple[Read, list[Hook]]]] = {}
        """For a read of a view: the view's first read, where all its cotangents meet, and its hooks."""
        self.hooked_views = {view for (view, _), hooks in VIEW_HOOKS.items() if hooks} if VIEW_HOOKS else set()
        self.withheld: dict[Read, Value] = {}

    def leads_to_target(self, origin: Origin | None) -> bool:
        if origin is None or self.targets is None:
            return origin is not None
        if isinstance(origin, Leaf):
            return origin in self.targets
        active = self.active.get(origin[0], ())
        return active is None or origin[1] in active

    def find_stops(self, trace: Trace, edges: dict[int, Origin | None], origins: Iterable[Origin | None]) -> None:
        """Find the targets and the hooked views within the nodes, and then which registers lead to a target."""
        nodes, targets = _older_nodes(origins), self.targets or ()
        for target in targets:
            if isinstance(target, Value):
                node, register = (trace, target.register) if is_inside(target, trace) else target.origin  # type: ignore[misc]
                self.inner.setdefault(node, {}).setdefault(register, []).append(target)
        views = {target for target in targets if isinstance(target, int)}.union(self.hooked_views)
        if views:
            segments = [(node, node.retention.program, node.edges) for node in nodes if isinstance(node, Segment)]
            groups = reads_of(views, [*segments, *([(trace, TREE.program(trace.node), edges)] if edges else [])])
            latest = {view: reads for (view, _), reads in groups.items()}
            for (view, base), reads in groups.items():
                for reader, register in reads:
                    self.view_stops.setdefault(reader, {})[register] = reads[0], list(VIEW_HOOKS.get((view, base), ()))
                    if view in targets and reads is latest[view]:
                        self.inner.setdefault(reader, {}).setdefault(register, []).append(view)
        if self.targets is None:
            return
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
        inner, views = self.inner.get(node, {}), self.view_stops.get(node, {})
        if self.targets is None and None not in edges.values():
            wanted = tuple(edges)
        else:
            wanted = (*[register for register, origin in edges.items() if self.leads_to_target(origin)], *inner)
        found: list[tuple[Target, Value]] = []
        for floor in (
            (*sorted({*inner, *views, *node.hooks}, reverse=True), 0) if inner or views or node.hooks else (0,)
        ):
            seeds, seeded = [], []
            for value in given:
                seeds.append(None if value is None else self.tracks and value.type.tracked)
                if value is not None:
                    seeded.append(value)
            derivation = _derivation(segment, roots, tuple(seeds), wanted, floor, self.tracks, self.retains)
            roots, given = derivation.registers, (values := _record(derivation, seeded, segment))
            if floor:
                flowing = dict(zip(roots, values))
                found += [(target, flowing[floor]) for target in self.pause(node, floor, flowing)]
                roots, given = tuple(flowing), list(flowing.values())
        for target, value in found:
            self.collect(self.gradients, target, value)
        for register, value in zip(roots, values):
            origin = edges.get(register)
            if origin.__class__ is Leaf and origin not in self.gradients:
                self.gradients[origin] = value
            else:
                self.send(origin, value)

    def pause(self, node: Trace | Segment, register: int, flowing: dict[int, Value]) -> list[Target]:
        """Run the register's hooks on its cotangent, and give the targets that it is the gradient of."""
        hooks = node.hooks.get(register, [])
        first, view_hooks = self.view_stops.get(node, {}).get(register, (None, []))
        if first is not None and view_hooks:
            if register in flowing:
                self.collect(self.withheld, first, flowing.pop(register))
            if first == (node, register) and first in self.withheld:
                flowing[register], hooks = self.withheld.pop(first), view_hooks
            elif first in self.withheld and first[0] is not node and isinstance(first[0], Segment):
                self.send((first[0], first[1]), self.withheld.pop(first))
        if register not in flowing:
            return []
        for hook in list(hooks):
            flowing[register] = hook(flowing[register])
        return self.inner.get(node, {}).get(register, [])

    def through_python(self, node: PythonNode, cotangents: dict[int, Value]) -> None:
        for result in cotangents:
            for hook in list(node.hooks.get(result, ())):
                cotangents[result] = hook(cotangents[result])
            for target in self.inner.get(node, {}).get(result, ()):
                self.collect(self.gradients, target, cotangents[result])
        if any(map(self.leads_to_target, node.edges.values())):
            for position, value in node.backward(cotangents, self.retains).items():
                self.send(node.edges[position], value)

    def run(self, roots: Sequence[Value], seeds: Sequence[Value | None]) -> None:
        # A hook may read a value, which would end the trace in the middle of its own backward pass.
        hooked = self.hooked_views
        if THREAD.trace.hooks or (hooked and not hooked.isdisjoint(THREAD.trace.view_reads.values())):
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
        if self.targets is not None or hooked:
            self.find_stops(trace, edges, itertools.chain(edges.values(), [root.origin for root, _ in outside]))
        if inside:
            self.through(trace, edges, tuple(inside), inside_seeds)
        for root, seed in outside:
            self.send(root.origin, seed or record_unary(ones_like, root))
        is_first = not inside
        while self.queue:
            # Each node gets a trace of its own, so a loop of any length needs the same few plans.
            if not is_first or THREAD.trace.is_replayed:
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
    trace = THREAD.trace
    trace.backward_passes += not retains
    # A second pass that uses up its graph means that the user's loop has come round with nothing read.
    if (trace.settings.mode == "eager" or trace.backward_passes > 1) and not trace.is_replayed:
        flush()
    return backward_pass.gradients

"""Runs a backward pass: through the pending trace, then through the tape from its newest node to its oldest."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

from hotloop.ir.differentiation import ones_like
from hotloop.ir.elementwise import add
from hotloop.runtime.backward_step import derivation_for, record_derivation
from hotloop.runtime.derivation import depending_on, leading_to
from hotloop.runtime.flush import compute, flush_ahead, join_histories
from hotloop.runtime.grad_mode import in_grad_mode
from hotloop.runtime.history import is_inside, older_nodes, places_of
from hotloop.runtime.recorder import record_binary, record_unary
from hotloop.runtime.reentry import interrupting
from hotloop.runtime.tape import PythonNode, Segment, TapeNode
from hotloop.runtime.trace import THREAD, Trace
from hotloop.runtime.tree import TREE, Recorded
from hotloop.runtime.values import Hook, Leaf, Origin, Value
from hotloop.runtime.view_reads import VIEW_HOOKS, Read, reads_of

_PASS_BUDGET = 128
_MOST_PENDING_PAUSES = 16
_MOST_RELEASES = 16
"""In one pass through a segment. Finding what can be freed takes a walk through all of it."""

Target: TypeAlias = Value | Leaf | object
"""What a gradient is asked for: a value, a leaf, or the marker of a view."""


def _recorded(node: Trace | Segment) -> Recorded:
    return node.saved_values.recorded if isinstance(node, Segment) else TREE.recorded(node.node)


def _goes_on_from(node: Trace | Segment, register: int, wanted: tuple[int, ...]) -> bool:
    """Whether the op that made the register has an operand that leads to a wanted one."""
    recorded = _recorded(node)
    form, operands, _, _ = recorded.producers[register]
    active = leading_to(recorded, wanted)
    return active is None or not active.isdisjoint(itertools.compress(operands, form.tracked))


class _Pass:
    """With no targets, every leaf is one."""

    def __init__(self, targets: Collection[Target] | None, tracks: bool, retains: bool, captures_early: bool) -> None:
        self.targets, self.tracks, self.retains, self.captures_early = targets, tracks, retains, captures_early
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
        targets = self.targets or ()
        for target in targets:
            for node, register in places_of(target, trace) if isinstance(target, Value) else ():
                self.inner.setdefault(node, {}).setdefault(register, []).append(target)
        views = {target for target in targets if isinstance(target, int)}.union(self.hooked_views)
        # Nothing older than every target can lead to one.
        are_inner = not views and all(isinstance(target, Value) for target in targets)
        ages = [node.age for node in self.inner if isinstance(node, TapeNode)]
        nodes = older_nodes(origins, min(ages, default=math.inf) if are_inner else 0)
        if views:
            segments = [(node, node.saved_values.recorded, node.edges) for node in nodes if isinstance(node, Segment)]
            groups = reads_of(views, [*segments, *([(trace, TREE.recorded(trace.node), edges)] if edges else [])])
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
                self.active[node] = depending_on(node.saved_values.recorded.instructions, leading + inner)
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
            # Targets come in a set, whose order differs from run to run.
            wanted = (*[register for register, origin in edges.items() if self.leads_to_target(origin)], *sorted(inner))
        found: list[tuple[Target, Value]] = []
        stops = sorted({*inner, *views, *node.hooks}, reverse=True) if inner or views or node.hooks else ()
        flowing: dict[int, Value] = {}
        released, ceiling = [], 0
        for floor in (*stops, 0):
            if ceiling:
                # Taking all the cotangents along would make a pause in each turn of a loop cost the loop's length.
                roots = tuple(filter(flowing.__contains__, _recorded(node).flowing_between(floor, ceiling)))
                given = list(map(flowing.pop, roots))
            seeds, seeded = [], []
            for value in given:
                seeds.append(None if value is None else self.tracks and value.type.tracked)
                if value is not None:
                    seeded.append(value)
            request = roots, tuple(seeds), wanted, floor, self.tracks, self.retains
            derivation = derivation_for(segment, len(stops), *request)
            flowing.update(zip(derivation.registers, record_derivation(derivation, seeded, segment)))
            released.append(derivation.released)
            if segment is not None and (not floor or len(released) * _MOST_RELEASES >= len(stops)):
                segment.release(released)
                released = []
            if ceiling := floor:
                found += self.pause(node, floor, flowing, wanted)
        for target, value in found:
            self.collect(self.gradients, target, value)
        for register, value in flowing.items():
            origin = edges.get(register)
            if origin.__class__ is Leaf and origin not in self.gradients:
                self.gradients[origin] = value
            else:
                self.send(origin, value)

    def pause(
        self, node: Trace | Segment, register: int, flowing: dict[int, Value], wanted: tuple[int, ...]
    ) -> list[tuple[Target, Value]]:
        """Run the register's hooks on its cotangent, and give the targets that it stands for, with their gradient."""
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
        targets = self.inner.get(node, {}).get(register, [])
        is_early = self.captures_early and targets and hooks and _goes_on_from(node, register, wanted)
        early = flowing[register] if is_early else None
        for hook in list(hooks):
            flowing[register] = hook(flowing[register])
        return [(target, early or flowing[register]) for target in targets]

    def through_python(self, node: PythonNode, cotangents: dict[int, Value]) -> None:
        goes_on = any(map(self.leads_to_target, node.edges.values()))
        for result in cotangents:
            early = cotangents[result] if self.captures_early and goes_on else None
            for hook in list(node.hooks.get(result, ())):
                cotangents[result] = hook(cotangents[result])
            for target in self.inner.get(node, {}).get(result, ()):
                self.collect(self.gradients, target, early or cotangents[result])
        if goes_on:
            for position, value in node.backward(cotangents, self.retains).items():
                self.send(node.edges[position], value)

    def start(self, trace: Trace, roots: Sequence[Value], seeds: Sequence[Value | None]) -> bool:
        """Go through the pending trace, and send the other roots' cotangents. Says whether any root was pending."""
        inside, inside_seeds = [], []
        outside = []
        for root, seed in zip(roots, seeds):
            if is_inside(root, trace):
                inside.append(root.register)
                inside_seeds.append(seed)
            else:
                if root.origin is None:
                    compute(root)
                outside.append((root, seed))
        edges = {}
        for register in TREE.recorded(trace.node).boundaries if inside else ():
            edges[register] = trace.entries[register].origin
        # With only leaves to find and no tape behind the trace, there is nothing to look for.
        is_plain = self.targets is None or (
            not outside and {Leaf}.issuperset(map(type, [*edges.values(), *(self.targets or ())]))
        )
        if self.hooked_views or not is_plain:
            self.find_stops(trace, edges, itertools.chain(edges.values(), [root.origin for root, _ in outside]))
        if inside:
            self.through(trace, edges, tuple(inside), inside_seeds)
        for root, seed in outside:
            self.send(root.origin, seed or record_unary(ones_like, root))
        return bool(inside)

    def pauses_often(self, trace: Trace) -> bool:
        """In a pending trace, each pause makes a longer program to derive from, whereas a segment stays the same."""
        inside = [x for x in self.targets or () if isinstance(x, Value) and x.trace is trace]
        return len(inside) > _MOST_PENDING_PAUSES and not trace.is_replayed

    def run(self, roots: Sequence[Value], seeds: Sequence[Value | None]) -> None:
        # A hook may read a value, and all that it reads would be computed twice while the trace is pinned.
        recorder, hooked = THREAD.recorder, self.hooked_views
        if recorder.trace.computed_early:
            join_histories()
        trace = recorder.trace
        has_hooks = trace.hooks or (hooked and not hooked.isdisjoint(trace.view_reads.values()))
        if has_hooks or (self.targets is not None and self.pauses_often(trace)):
            flush_ahead()
        was_pinned = recorder.is_pinned
        try:
            recorder.is_pinned = True
            is_open = not self.start(recorder.trace, roots, seeds)
        finally:
            recorder.is_pinned = was_pinned
        while self.queue:
            # A trace has at most one segment, so a loop of any length needs the same few plans.
            if not is_open or recorder.trace.is_replayed:
                recorder.trace.is_piece = True
                flush_ahead()
            _, node = heapq.heappop(self.queue)
            if isinstance(node, Segment):
                self.through(node, node.edges, tuple(self.waiting[node]), list(self.waiting.pop(node).values()))
            elif isinstance(node, PythonNode):
                self.through_python(node, self.waiting.pop(node))
            is_open = isinstance(node, PythonNode)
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
    captures_early: bool = False,
) -> dict[Any, Value]:
    """The gradient of each target that has one. `tracks` makes the gradients differentiable.

    A target's gradient is what its hooks leave. With `captures_early`, it is what they are given wherever the pass goes
    on from there to another target, as in `torch.autograd.grad`.
    """
    if THREAD.recorder.is_busy:
        return interrupting(backward, roots, seeds, targets, tracks, retains, captures_early)
    backward_pass = _Pass(targets, tracks, retains, captures_early)
    in_grad_mode(tracks, backward_pass.run, roots, seeds)
    trace = THREAD.recorder.trace
    # A second pass that uses up its graph, or many that don't, mean that the user's loop has come round with no read.
    trace.backward_passes += 1 if tracks else _PASS_BUDGET // 16 if retains else _PASS_BUDGET // 2 + 1
    if (trace.recorder.mode == "eager" or trace.backward_passes > _PASS_BUDGET) and not trace.is_replayed:
        flush_ahead()
    return backward_pass.gradients

"""What a computed trace leaves behind for a later backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hotloop.caches import MOST_DERIVATIONS, remember
from hotloop.ir import movement
from hotloop.ir.differentiation import alias, detach
from hotloop.runtime.forms import TENSOR
from hotloop.runtime.trace import Trace
from hotloop.runtime.tree import Instruction, Recorded
from hotloop.runtime.values import AGES, Hook, Origin, Value

REPLAYED_OPS = (movement.reshape, movement.permute_dims, movement.broadcast_to, alias, detach)
"""A backward pass repeats these for free, where saving their results would copy their operands."""


class TapeNode:
    """Gradients flow from a node's results to its edges, which lead to leaves or to older nodes."""

    __slots__ = ("__weakref__", "age", "edges", "hooks", "view_hooks")

    age: int
    edges: dict[int, Origin | None]
    hooks: dict[int, list[Hook]]
    view_hooks: list[object]


class PythonNode(TapeNode):
    """A backward function written by the user, from cotangents by result to cotangents by edge.

    It is also told whether it may be called again.
    """

    __slots__ = ("backward",)

    def __init__(
        self, edges: Sequence[Origin | None], backward: Callable[[dict[int, Value], bool], dict[int, Value]]
    ) -> None:
        self.age, self.edges, self.hooks = next(AGES), dict(enumerate(edges)), {}
        self.backward, self.view_hooks = backward, []


def _backward_reads(instruction: Instruction) -> list[int]:
    """The registers whose elements the instruction's backward pass needs."""
    form, operands, first, _ = instruction
    return [operands[n] if n < len(operands) else first + n - len(operands) for n in form.saves]


def replays(
    recorded: Recorded, registers: list[int], is_replayed: Callable[[int], bool]
) -> tuple[list[Instruction], set[int]]:
    """The instructions that compute the registers again, in order, and the tensors that they start from."""
    found: dict[int, Instruction] = {}
    sources = set()
    while registers:
        register = registers.pop()
        if not is_replayed(register):
            sources.add(register)
        elif (producer := recorded.producers[register]).first not in found:
            found[producer.first] = producer
            form, operands, _, _ = producer
            registers += [operands[n] for n in form.read_positions if form.roles[n] is TENSOR]
    return [found[first] for first in sorted(found)], sources


class SavedValues:
    """Which of a program's registers a segment keeps, so that it can be differentiated from `roots`."""

    def __init__(self, recorded: Recorded, roots: Sequence[int]) -> None:
        self.recorded = recorded
        self._leaves = set(recorded.boundaries) if roots else set()
        self.instructions: list[Instruction] = []
        self.derivations: dict[tuple[Any, ...], Any] = {}
        self._releases: dict[tuple[frozenset[int], ...], tuple[frozenset[int], list[int]]] = {}
        # Paths through used-up instructions keep their edges, so that following one raises and is never skipped.
        reached, connected = set(roots), set(roots)
        for instruction in reversed(recorded.instructions if reached else ()):
            form, operands, first, _ = instruction
            if not form.is_tracked:
                continue
            results = range(first, first + len(form.results)) if len(form.results) > 1 else (first,)
            if not connected.isdisjoint(results):
                connected.update(itertools.compress(operands, form.tracked))
                if first not in recorded.released and not reached.isdisjoint(results):
                    self.instructions.append(instruction)
                    reached.update(itertools.compress(operands, form.tracked))
        self.instructions.reverse()
        replayed, saved = self._behind(self.instructions)
        self.saved, used = sorted(saved), self.instructions + replayed
        roles = {r: role for x in used for r, role in zip(x.operands, x.form.roles, strict=True)}
        roles.update({x.first + n: TENSOR for x in used for n in range(len(x.form.results))})
        roles.update(dict.fromkeys(reached, TENSOR))
        self.tensors = [register for register, role in roles.items() if role is TENSOR]
        self.others = [register for register, role in roles.items() if role is not TENSOR]
        self.saved_inputs = [register for register in self.saved if register not in recorded.producers]
        self.boundaries = (
            tuple(register for register in recorded.boundaries if register in connected) if reached else ()
        )
        self.likes = [(register, recorded.like(register)) for register in self.tensors]
        self.kept_whole = self.others + self.saved_inputs

    def is_replayed(self, register: int) -> bool:
        """Whether a backward pass computes the register again. One that was made a leaf would lose its history."""
        producer = self.recorded.producers.get(register)
        if producer is None or register in self._leaves:
            return False
        return producer.form.is_recomputed or producer.form.op in REPLAYED_OPS

    def _behind(self, instructions: Iterable[Instruction]) -> tuple[list[Instruction], set[int]]:
        reads = [register for instruction in instructions for register in _backward_reads(instruction)]
        return replays(self.recorded, reads, self.is_replayed)

    def release(self, parts: tuple[frozenset[int], ...]) -> tuple[frozenset[int], list[int]]:
        """Given sets of used-up instructions: all of them, and the saved registers that the others don't need."""
        if (found := self._releases.get(parts)) is None:
            released = frozenset[int]().union(*parts)
            _, needed = self._behind([x for x in self.instructions if x.first not in released])
            freed = [register for register in self.saved if register not in needed]
            found = remember(self._releases, parts, (released, freed), MOST_DERIVATIONS)
        return found


class Segment(TapeNode):
    """A computed trace. `entries` has the saved values, and only the types of the other tensors."""

    __slots__ = ("early_origins", "entries", "released", "saved_values", "view_reads")

    def __init__(self, saved_values: SavedValues, trace: Trace) -> None:
        entries = trace.entries
        self.age, self.hooks, self.view_reads = next(AGES), trace.hooks, trace.view_reads
        self.saved_values, self.released = saved_values, saved_values.recorded.released
        self.view_hooks = []
        self.edges = edges = {}
        for register in saved_values.boundaries:
            edges[register] = entries[register].origin
        self.entries: dict[int, Any] = {}
        kept = self.entries
        for register, like in saved_values.likes:
            kept[register] = entries[like].type
        for register in saved_values.kept_whole:
            kept[register] = entries[register]
        self.early_origins: dict[int, Origin] = {}
        """The origins that values had from an excerpt, before their own trace ended."""
        for register in saved_values.tensors if trace.computed_early else ():
            value = entries[register]
            if value is not None and isinstance(value.origin, tuple) and value.trace is trace:
                self.early_origins[register] = value.origin

    def release(self, parts: Sequence[frozenset[int]]) -> None:
        """A backward pass has used up these sets of instructions."""
        self.released, freed = self.saved_values.release((self.released, *parts))
        entries = self.entries
        for register in freed:
            entries[register] = entries[register].type

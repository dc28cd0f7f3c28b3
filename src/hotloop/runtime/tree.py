"""The trace tree: every sequence of ops seen lately, sharing common beginnings."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from itertools import compress, filterfalse
from operator import attrgetter
from typing import Any, NamedTuple

from hotloop.caches import remember
from hotloop.ir.program import Builder
from hotloop.runtime.forms import NUMBER, SIZES, TENSOR, Form

MOST_KEPT_INSTRUCTIONS = 1 << 16
"""When the tree is cut back, it keeps this much of the traces that repeat, most recent first."""
MOST_COLD_INSTRUCTIONS = 1 << 14
"""It is cut back each time it has grown by this much. Most programs that make many traces never repeat one."""

_FORGOTTEN_PER_KEPT = 8
_FIRST = attrgetter("first")


class Instruction(NamedTuple):
    """Registers number everything in a trace: tensors, Python numbers and tuples of sizes."""

    form: Form
    operands: tuple[int, ...]
    first: int
    """Its results are in consecutive registers from this one."""
    like: tuple[int, ...] = ()
    """For results that are not handed out as values: per result, a register of the same type that holds a value."""

    @property
    def results(self) -> range:
        return range(self.first, self.first + len(self.form.results))

    def add_to(self, builder: Builder, placed: dict[int, int]) -> None:
        """Write it into a typed program. `placed` has that program's register for each of the trace's."""
        form, operands = self.form, [placed[register] for register in self.operands]
        results = builder.add(
            form.op, operands, form.attributes, len(form.results), form.is_tracked, form.is_recomputed
        )
        placed.update(enumerate(results, self.first))


make_instruction: Callable[[tuple[Any, ...]], Instruction] = partial(tuple.__new__, Instruction)
"""From a tuple of all four fields. It skips a Python call, of which a trace that never repeats would make hundreds."""


class TreeNode:
    """One recorded op, or one whole backward pass. `held` are the results that were handed out as values."""

    __slots__ = ("children", "held", "instructions", "parent", "recorded", "released")

    def __init__(self, parent: TreeNode | None, instructions: Sequence[Instruction], held: Sequence[int]) -> None:
        self.parent, self.instructions, self.held = parent, instructions, held
        self.children: dict[tuple[Any, ...], TreeNode] = {}
        self.released: frozenset[int] = _NOTHING
        self.recorded: Recorded | None = None


_NOTHING: frozenset[int] = frozenset()


class Recorded:
    """The instructions from the root to a node, and what has been worked out about them."""

    def __init__(self, node: TreeNode) -> None:
        path = []
        while node.parent is not None:
            path.append(node)
            node = node.parent
        path.reverse()
        self.instructions = [instruction for node in path for instruction in node.instructions]
        self.held = [register for node in path for register in node.held]
        self.released = _NOTHING.union(*[node.released for node in path if node.released])
        """The instructions, by first register, that a backward pass has used up."""
        self.updated = {
            x.first + n: register
            for x in self.instructions
            if x.form.op.updates_operands
            for n, register in enumerate(x.like)
        }
        """The results that an update hands back to its operands, with those operands."""
        self.visits = 0
        self.last_visit = 0
        self.has_been_derived, self.most_pauses = False, 0
        self.derivations: dict[tuple[Any, ...], Any] = {}
        self._flowing: dict[tuple[int, int], tuple[int, ...]] = {}
        self.leading: tuple[tuple[int, ...], set[int] | None] | None = None
        """The latest registers that gradients were wanted for, and those from which one would flow to them."""
        self.sources: dict[int, list[int]] = {}
        self.bodies: dict[Any, Any] = {}
        self.ending: Any = None
        self.account: Any = None
        self.end_of_turn: int | None = None
        self.is_decoding: bool | None = None
        """As judged at the first sizes, so that a growing cache of keys does not move the cuts."""
        self.runs_ahead = False
        """Nothing waits for its results."""
        self.prepares_inputs = True
        """False where the values of its inputs are made for one run, and so could not keep a packed copy."""

    @staticmethod
    def of(instructions: Sequence[Instruction]) -> Recorded:
        """A program that is no path through the tree."""
        return Recorded(TreeNode(TREE.root, instructions, ()))

    @cached_property
    def devices(self) -> frozenset[str]:
        forms = {x.form for x in self.instructions}
        return frozenset([form.device for form in forms] + [y.device for form in forms for y in form.results])

    def needed_for(self, outputs: Collection[int]) -> list[tuple[Instruction, list[int]]]:
        """What has to run, last first, each with the registers that it is the last to read."""
        needed = set(outputs)
        steps = []
        for instruction in reversed(self.instructions):
            form, operands, first, like = instruction
            if (
                first in needed
                or form.op.has_effect
                or (like and not needed.isdisjoint(range(first, first + len(like))))
            ):
                dying = []
                for position in form.read_positions:
                    if (register := operands[position]) not in needed:
                        needed.add(register)
                        dying.append(register)
                steps.append((instruction, dying))
        return steps

    @cached_property
    def producers(self) -> dict[int, Instruction]:
        producers = {x.first: x for x in self.instructions}
        for x in self.instructions:
            if len(x.like) > 1:
                producers.update(dict.fromkeys(range(x.first, x.first + len(x.like)), x))
        return producers

    @cached_property
    def arguments(self) -> dict[str, list[int]]:
        """The registers that no instruction writes, by role."""
        roles: dict[int, str] = {}
        for form, operands, _, _ in self.instructions:
            roles.update(zip(operands, form.roles))
        arguments: dict[str, list[int]] = {TENSOR: [], NUMBER: [], SIZES: []}
        for register in filterfalse(self.producers.__contains__, roles):
            arguments[roles[register]].append(register)
        return arguments

    @cached_property
    def boundaries(self) -> tuple[int, ...]:
        """The registers through which gradients leave the trace."""
        tracked = [x for x in self.instructions if x[0].is_tracked]
        inner = {first + n for form, _, first, _ in tracked for n in form.result_positions}
        flowing = [operands[n] for form, operands, _, _ in tracked for n in form.tracked_positions]
        return tuple(filterfalse(inner.__contains__, dict.fromkeys(flowing)))

    @cached_property
    def recomputed(self) -> frozenset[int]:
        return frozenset([register for x in self.instructions if x.form.is_recomputed for register in x.results])

    def between(self, floor: int, ceiling: int) -> list[Instruction]:
        """The instructions whose first register is above the floor, and not above the ceiling."""
        start, stop = [bisect(self.instructions, register, key=_FIRST) for register in (floor, ceiling)]
        return self.instructions[start:stop]

    def flowing_between(self, floor: int, ceiling: int) -> tuple[int, ...]:
        """The registers whose cotangents the backward pass of those instructions takes or adds to."""
        if (found := self._flowing.get((floor, ceiling))) is None:
            tracked = [x for x in self.between(floor, ceiling) if x.form.is_tracked]
            listed = [r for x in tracked for r in (*compress(x.operands, x.form.tracked), *x.results)]
            found = remember(self._flowing, (floor, ceiling), tuple(dict.fromkeys(listed)))
        return found

    def is_tracked(self, register: int) -> bool:
        """Whether the register's history goes on inside this trace."""
        producer = self.producers.get(register)
        return producer is not None and producer.form.results[register - producer.first].tracked

    def like(self, register: int) -> int:
        """A register of the same type whose entry is always there to be asked."""
        producer = self.producers.get(register)
        return producer.like[register - producer.first] if producer is not None and producer.like else register


class Tree:
    def __init__(self) -> None:
        self.root = TreeNode(None, (), ())
        self.size = self._settled_size = self.clock = self._forgotten = 0
        """The clock counts the traces that have ended."""
        self._forgotten_next = self.root
        self._visited: list[TreeNode] = []

    def grow(
        self, parent: TreeNode, key: tuple[Any, ...], instructions: Sequence[Instruction], held: Sequence[int]
    ) -> TreeNode:
        self.size += len(instructions)
        return parent.children.setdefault(key, TreeNode(parent, instructions, held))

    def recorded(self, node: TreeNode) -> Recorded:
        if node.recorded is None:
            node.recorded = Recorded(node)
        return node.recorded

    def visit(self, node: TreeNode, is_in_tree: bool = True) -> Recorded:
        """Note that a trace ended here."""
        recorded = node.recorded or self.recorded(node)
        if not recorded.visits and is_in_tree:
            self._visited.append(node)
        recorded.visits += 1
        self.clock = recorded.last_visit = self.clock + 1
        if self.size > self._settled_size + MOST_COLD_INSTRUCTIONS:
            # Other threads and signal handlers now find nothing to evict.
            self._settled_size = self.size
            self._evict()
        return recorded

    def forget(self, end: TreeNode) -> None:
        """Drop the nodes that only this trace has used, which would otherwise be walked by Python's collector.

        They go when the next such trace ends, and one in a few is kept, so that a program which does come round again
        is still noticed.
        """
        self._forgotten += 1
        end, self._forgotten_next = self._forgotten_next, end
        node, parent = end, end.parent
        while self._forgotten % _FORGOTTEN_PER_KEPT and parent is not None and not node.children:
            for key, child in list(parent.children.items()):
                if child is node:
                    parent.children.pop(key, None)
            if parent.recorded is not None and parent.recorded.visits:
                break
            node, parent = parent, parent.parent
            self.size -= len(node.instructions) * (not node.children)

    def _evict(self) -> None:
        # The newest traces get a second chance: a step made of a few long ones has not come round yet.
        ended = [(node.recorded, node) for node in self._visited if node.recorded is not None]
        ended.sort(key=lambda pair: -pair[0].last_visit)
        kept = {self.root}
        self._visited, self.size = [], 0
        for rank, (recorded, end) in enumerate(ended):
            if self.size < MOST_KEPT_INSTRUCTIONS and (recorded.visits > 1 or rank < 16):
                self._visited.append(end)
                node: TreeNode | None = end
                while node is not None and node not in kept:
                    kept.add(node)
                    self.size += len(node.instructions)
                    node = node.parent
            else:
                # These refer back to the program, and would otherwise wait for the cycle collector.
                recorded.derivations.clear()
                recorded.ending = end.recorded = None
        self._settled_size = self.size
        frontier = [self.root]
        while frontier:
            node = frontier.pop()
            children = list(node.children.items())
            frontier += [child for _, child in children]
            node.children = {key: child for key, child in children if child in kept}


TREE = Tree()

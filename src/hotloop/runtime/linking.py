"""Joins the plans of a trace's fragments into one native call, and finds memory for what passes between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hotloop.backends.interface import IN_ARENA, Invocation, Linker, Signature, getter
from hotloop.caches import MOST_BINDINGS, remember
from hotloop.compiler.lowering import MOST_PREPARED_BYTES
from hotloop.compiler.plan import NUMBER_BYTES
from hotloop.runtime.compiled import Binding, Feed, LoadedPlan, Wishes, spare_inputs
from hotloop.runtime.preparation import Preparer, steady_inputs
from hotloop.runtime.rolling import Cut, Fragment
from hotloop.runtime.tree import Recorded
from hotloop.runtime.widening import SizeKey


def _slot_bytes(size: int) -> int:
    """Sizes are rounded up by at most a quarter, so that ones that shrink from turn to turn share their memory."""
    unit = max(64, 1 << max(0, size.bit_length() - 3))
    return -(-size // unit) * unit


class _Buffer:
    """Memory that holds one value after another, if calls update it in place."""

    __slots__ = ("is_input", "last_use", "offset", "position", "register")

    def __init__(self, register: int, position: int = IN_ARENA) -> None:
        self.register, self.position, self.is_input = register, position, position != IN_ARENA
        self.last_use = self.offset = 0


class _Linkage:
    """All that depends on the plans and not on sizes. `steps` are the calls, by number, and copies, with no number."""

    def __init__(self, recorded: Recorded, outputs: Sequence[int], cut: Cut, plans: Sequence[LoadedPlan]) -> None:
        self.plans, self.steps = plans, list[tuple[int | None, list[_Buffer], int]]()
        self._inputs: list[int] = []
        self._homes: dict[Any, _Buffer] = {}
        self._overwritten: dict[int, None] = {}
        self._preparers: dict[int, Preparer] = {}
        # Outputs are read after the last call.
        last_reads = {r[x]: n for n, ((_, r, _), plan) in enumerate(zip(cut.calls, plans)) for x in plan.inputs}
        last_reads.update(dict.fromkeys(outputs, len(plans)))
        failing = {plan for plan in set(plans) if plan.plan.can_fail}
        last_failure = max((number for number, plan in enumerate(plans) if plan in failing), default=0)
        numbers: list[int] = []
        number_format, number_offsets = [], dict[tuple[int, ...], int]()
        homes = {plan: plan.plan.buffer_positions()[1] for plan in set(plans)}
        for number, ((_, registers, results), plan) in enumerate(zip(cut.calls, plans)):
            buffers = [self._home(registers[local], plan.preparers.get(n)) for n, local in enumerate(plan.inputs)]
            for position in plan.overwritten:
                register, old = registers[plan.inputs[position]], buffers[position]
                # The trace's inputs stay whole while it can fail.
                if last_reads[register] > number or (old.is_input and number < last_failure):
                    buffers[position] = _Buffer(register)
                    self._add(None, [old, buffers[position]], 0)
                elif old.is_input:
                    self._overwritten[old.position] = None
            for local, position in zip(plan.outputs, homes[plan]):
                if position == len(buffers):
                    buffers.append(_Buffer(registers[local]))
                if registers[local] in results:
                    self._homes[registers[local]] = buffers[position]
            given = tuple([registers[local] for local in plan.numbers])
            if given not in number_offsets:
                number_offsets[given] = NUMBER_BYTES * len(numbers)
                numbers += given
                number_format.append(plan.plan.number_format)
            self._add(number, buffers, number_offsets[given])
        count = len(self._inputs)
        for buffer in map(self._homes.__getitem__, outputs):
            if not buffer.is_input:
                buffer.position, count = count, count + 1
        self.output_positions = [self._homes[register].position for register in outputs]
        self.number_format, self.number_bytes = "".join(number_format), NUMBER_BYTES * len(numbers)
        updated = set(recorded.updated.values())
        self.feed = Feed(plans[0].backend, self._inputs, numbers, list(self._overwritten), self._preparers, updated)
        first_calls = {plan: call.registers for plan, call in zip(plans[::-1], cut.calls[::-1])}
        self.first_calls = [
            (plan, [cut.splitter.likes.get(r, r) for r in first_calls[plan]]) for plan in dict.fromkeys(plans)
        ]

    def _home(self, register: int, preparer: Preparer | None) -> _Buffer:
        name = register if preparer is None else (register, preparer.key)
        if name not in self._homes:
            if preparer is not None:
                self._preparers[len(self._inputs)] = preparer
            self._homes[name] = _Buffer(register, len(self._inputs))
            self._inputs.append(register)
        return self._homes[name]

    def _add(self, number: int | None, buffers: list[_Buffer], numbers: int) -> None:
        for buffer in buffers:
            buffer.last_use = len(self.steps)
        self.steps.append((number, buffers, numbers))

    def invocations(self, routines: Sequence[Any], types: Sequence[Any]) -> tuple[list[Invocation], int]:
        """Also gives the bytes of the arena that the numbers and values take. What was freed last is reused first."""
        end, invocations = _slot_bytes(self.number_bytes), []
        free: dict[int, list[int]] = {}
        held: dict[_Buffer, tuple[int, int]] = {}
        for moment, (number, buffers, numbers) in enumerate(self.steps):
            places, dying = list[int](), []
            for buffer in buffers:
                offset = 0
                if buffer.position == IN_ARENA:
                    if buffer not in held:
                        size = _slot_bytes(types[buffer.register].nbytes)
                        if free.get(size):
                            held[buffer] = size, free[size].pop()
                        else:
                            held[buffer], end = (size, end), end + size
                    offset = held[buffer][1]
                    if buffer.last_use == moment:
                        dying.append(buffer)
                places += (buffer.position, offset)
            for size, offset in map(held.pop, dying):
                free.setdefault(size, []).append(offset)
            routine = types[buffers[0].register].nbytes if number is None else routines[number]
            invocations.append(Invocation(routine, places, numbers))
        return invocations, end


class Rolled:
    """A trace as calls of fragments, for one set of outputs."""

    def __init__(self, recorded: Recorded, outputs: Sequence[int], entries: list[Any]) -> None:
        self._recorded, self._outputs = recorded, outputs
        steady, room = set(), MOST_PREPARED_BYTES
        if candidates := steady_inputs(recorded, entries):
            for register in sorted(candidates - spare_inputs(recorded, entries)):
                room -= entries[register].type.nbytes
                steady.update([register] * (room >= 0))
        self.cut = cut = Cut(recorded, outputs, steady)
        self._getters = [getter([registers[n] for n in x.planner.sized]) for x, registers, _ in cut.calls]
        self._linkage: _Linkage | None = None
        self.bindings: dict[SizeKey, Binding] = {}

    def sized(self, entries: list[Any]) -> Sizing:
        types = [getattr(entry, "type", entry) for entry in entries]
        for _, _, first, like in self._recorded.instructions:
            for register, source in enumerate(like, first):
                types[register] = types[source]
        self.cut.splitter.extend(types)
        return Sizing(self.cut, types, [get(types) for get in self._getters])

    def bind(self, key: SizeKey, entries: list[Any], sizing: Sizing, linker: Linker) -> Binding:
        """Every call has a routine."""
        linkage, types = self._linkage, sizing.types
        if linkage is None or linkage.plans != sizing.plans:
            linkage = self._linkage = _Linkage(self._recorded, self._outputs, self.cut, sizing.plans)
            for plan, registers in linkage.first_calls:
                plan.check_types(*([types[registers[n]] for n in x] for x in (plan.inputs, plan.outputs)))
        linkage.feed.check_buffers(self._recorded, entries)
        outputs = [types[register] for register in self._outputs]
        late = linkage.output_positions if self._recorded.runs_ahead else None
        signature = Signature(linkage.output_positions, [x.dtype for x in outputs], linkage.number_format, late)
        shapes = [types[register].shape for register in linkage.feed.inputs], [x.shape for x in outputs]
        runner = linker(*linkage.invocations(sizing.routines, types), signature, *shapes)
        binding = Binding(linkage.feed, runner, linkage.first_calls, len(self.cut.calls))
        return remember(self.bindings, key, binding, MOST_BINDINGS)


class Sizing:
    """The calls of a cut at one run's sizes. `missing` has the fragments whose plans don't suit, each with a key."""

    def __init__(self, cut: Cut, types: list[Any], keys: list[SizeKey]) -> None:
        self.types, self._cut, self._keys = types, cut, keys
        self._find_routines()

    def _find_routines(self) -> None:
        self.plans: list[Any] = []
        self.routines: list[Any] = []
        self.missing: dict[Fragment, dict[SizeKey, None]] = {}
        for (fragment, _, _), key in zip(self._cut.calls, self._keys):
            plan = fragment.planner.plan
            routine = plan and (plan.routines.get(key) or plan.routine(key))
            if routine is None:
                self.missing.setdefault(fragment, {})
            self.plans.append(plan)
            self.routines.append(routine)
        for (fragment, _, _), key in zip(self._cut.calls, self._keys) if self.missing else ():
            if fragment in self.missing:
                self.missing[fragment][key] = None

    def observe(self) -> None:
        for fragment, keys in self.missing.items():
            for key in keys:
                fragment.planner.history.add(key, None, fragment.recorded)

    def plan(self) -> None:
        """Each missing fragment is planned for the call with the most elements, where the choice of kernels counts."""
        while self.missing:
            self.observe()
            for fragment, keys in self.missing.items():
                key = max(keys, key=lambda key: sum(getattr(part, "size", 0) for part in key))
                urgent = [True] * len(fragment.planner.outputs)
                fragment.planner.build(key, Wishes(fragment.disposable, urgent, fragment.steady))
                fragment.plans += 1
            self._find_routines()

"""Derives the backward pass of a program, once, as more instructions."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias, cast

from hotloop.backends.interface import getter
from hotloop.caches import Cache, remember
from hotloop.ir.differentiation import add_slices, in_the_place_of, ones_like, unslice
from hotloop.ir.elementwise import add
from hotloop.ir.graph import Attributes, Op
from hotloop.ir.movement import apply_index, slice_
from hotloop.ir.sizes import hints
from hotloop.runtime.forms import Form, derived_form, infer
from hotloop.runtime.tape import SavedValues, replays
from hotloop.runtime.tree import Instruction, Recorded, make_instruction
from hotloop.runtime.values import OperandType, ValueType, value_type

_HELPER_FORMS: Cache = {}


class Request(NamedTuple):
    """All that a backward pass depends on, besides its program."""

    roots: tuple[int, ...]
    seeds: tuple[bool | None, ...]
    """Per root: whether its cotangent is tracked, or None for a cotangent of ones."""
    wanted: tuple[int, ...]
    """Gradients flow only along paths to these registers."""
    floor: int
    """Instructions up to this register are left for later."""
    tracks: bool
    retains: bool
    released: frozenset[int]


def depending_on(instructions: Sequence[Instruction], registers: Collection[int]) -> set[int]:
    """The registers from which a gradient would flow to any of the given ones."""
    found = set(registers)
    for form, operands, first, _ in instructions:
        if form.is_tracked and not found.isdisjoint(itertools.compress(operands, form.tracked)):
            found.update(range(first, first + len(form.results)))
    return found


def leading_to(recorded: Recorded, wanted: tuple[int, ...]) -> set[int] | None:
    """As `depending_on`, or None in the usual case that all do. Each stretch of a pass that pauses asks again."""
    leading = recorded.leading
    if leading is None or leading[0] != wanted:
        wants_all = set(wanted).issuperset(recorded.boundaries)
        leading = recorded.leading = wanted, None if wants_all else depending_on(recorded.instructions, wanted)
    return leading[1]


def _helper(op: Op, attributes: Attributes, types: Sequence[OperandType], tracks: bool) -> Form:
    key = (op, attributes, tracks, *types)
    return _HELPER_FORMS.get(key) or remember(_HELPER_FORMS, key, derived_form(op, attributes, types, tracks))


_Cotangent: TypeAlias = tuple[int, bool]
"""Its register, and whether it is tracked."""


class Derivation:
    """A backward pass. Registers from 0 up are the program's own; -1, -2... are the given cotangents, then results.

    With saved values, the program has been computed, and only its saved values can be read.
    """

    def __init__(self, recorded: Recorded, request: Request, saved_values: SavedValues | None) -> None:
        self._recorded, self._request, self._saved_values = recorded, request, saved_values
        self.instructions: list[Instruction] = []
        self.given = sum(seed is not None for seed in request.seeds)
        self.result_count, self.is_kept = 0, True
        self._adders: dict[tuple[ValueType, bool, bool], Form] = {}
        self._flowing: dict[int, _Cotangent] = {}
        self._slices: dict[int, list[tuple[Instruction, _Cotangent]]] = {}
        self._replayed: dict[int, int] = {}
        self._with_history: dict[int, int] = {}
        # A pass that is to be differentiated itself needs the original values' history, so they are kept.
        self._recomputed = () if request.tracks else recorded.recomputed
        released = self._derive()
        passed = {r: -1 - local for r, (local, _) in self._flowing.items() if -local <= self.given}
        computed = {r: x for r, x in self._flowing.items() if r not in passed}
        self.registers, self.passed = (*computed, *passed), tuple(passed.values())
        """The registers left with cotangents: first those computed here, then given ones, by position, passed on."""
        self.computed = [
            (r if saved_values else recorded.like(r), -1 - self.given - local, tracked)
            for r, (local, tracked) in computed.items()
        ]
        """A register that tells the cotangent's type, its position among the results, and whether it is tracked."""
        self.released = frozenset(() if request.retains else released)
        """The instructions, by first register, that it uses up."""
        if saved_values is not None:
            self._plan_imports()

    def _emit(self, form: Form, operands: Sequence[int], like: tuple[int, ...]) -> int:
        """Results count downward from the register that this gives."""
        first = -1 - self.given - self.result_count
        self.instructions.append(make_instruction((form, tuple(operands), first, like)))
        self.result_count += len(like)
        return first

    def _send(self, register: int, example: ValueType, cotangent: _Cotangent) -> None:
        earlier = self._flowing.get(register)
        if earlier is not None:
            form = self._adders.get(key := (example, earlier[1], cotangent[1]))
            if form is None:
                types = (example.with_tracking(earlier[1]), example.with_tracking(cotangent[1]))
                form = self._adders[key] = _helper(add, (), types, self._request.tracks)
            first = -1 - self.given - self.result_count
            self.instructions.append(make_instruction((form, (earlier[0], cotangent[0]), first, (register,))))
            self.result_count += 1
            cotangent = first, form.is_tracked
        self._flowing[register] = cotangent

    def _join_slices(self, register: int) -> None:
        """All the slices of one tensor send their gradients back in one op, which often is a concatenation."""
        slices = self._slices.pop(register)
        # Each form remembers the shape that it was first seen with, so this one has to suit them all.
        seen = [cast(ValueType, instruction.form.operands[0]) for instruction, _ in slices]
        largest = tuple([max(sizes) for sizes in zip(*[x.shape for x in seen])])
        example = value_type(seen[0].dtype, largest, seen[0].device)
        earlier = self._flowing.get(register)
        types: list[OperandType] = [example if earlier is None else example.with_tracking(earlier[1])]
        operands = [register if earlier is None else earlier[0]]
        for (form, sliced, _, _), (local, tracked) in reversed(slices):
            sizes = cast("tuple[int, ...]", form.operands[1])
            piece = value_type(example.dtype, hints(apply_index(largest, form.attributes[0], sizes)[1]), example.device)
            types += [piece.with_tracking(tracked), sizes]
            operands += [local, sliced[1]]
        indices = tuple([instruction.form.attributes[0] for instruction, _ in reversed(slices)])
        form = _helper(unslice if earlier is None else add_slices, (indices,), types, self._request.tracks)
        self._flowing[register] = self._emit(form, operands, (register,)), form.is_tracked

    def _is_replayed(self, register: int) -> bool:
        if register in self._replayed:
            return False
        if self._saved_values is not None:
            return self._saved_values.is_replayed(register)
        return register in self._recomputed

    def _readable(self, register: int) -> int:
        """Where the register's elements are to be had, which may be in a result that is computed again here."""
        if self._is_replayed(register):
            for form, operands, first, _ in replays(self._recorded, [register], self._is_replayed)[0]:
                results = tuple(range(first, first + len(form.results)))
                again = self._emit(form.bare, [self._replayed.get(x, x) for x in operands], results)
                self._replayed.update(zip(results, itertools.count(again, -1)))
        if register not in self._replayed or not (self._request.tracks and self._recorded.is_tracked(register)):
            return self._replayed.get(register, register)
        if register not in self._with_history:
            # Higher-order gradients have to pass through the original, which may have a hook or be a target.
            producer = self._recorded.producers[register]
            example = producer.form.results[register - producer.first]
            form, _ = infer(in_the_place_of, (), [example.twin, example], True)
            self._with_history[register] = self._emit(form, (self._replayed[register], register), (register,))
        return self._with_history[register]

    def _seed(self) -> None:
        given = itertools.count(-1, -1)
        for root, seed in zip(self._request.roots, self._request.seeds, strict=True):
            producer = self._recorded.producers.get(root)
            if producer is None:
                assert seed is not None and root not in self._flowing
                self._flowing[root] = (next(given), seed)
                continue
            example = producer.form.results[root - producer.first]
            ones = self._emit(_helper(ones_like, (), [example], False), (root,), (root,)) if seed is None else None
            self._send(root, example, (next(given), bool(seed)) if ones is None else (ones, False))

    def _derive(self) -> list[int]:
        request, flowing, slices = self._request, self._flowing, self._slices
        active, released = leading_to(self._recorded, request.wanted), []
        self._seed()
        for instruction in reversed(self._recorded.between(request.floor, max(request.roots, default=0))):
            form, operands, first, _ = instruction
            if not form.is_tracked:
                continue
            forward, seeds, incoming = list(operands), [], []
            for register in range(first, first + len(form.results)):
                if register in slices:
                    self._join_slices(register)
                forward.append(register)
                local, tracked = flowing.pop(register, (0, None))
                seeds.append(tracked)
                if local:
                    incoming.append(local)
            wanted = form.tracked
            if active is not None and not active.issuperset(itertools.compress(operands, wanted)):
                wanted = tuple([flows and r in active for r, flows in zip(operands, wanted)])
            if not incoming or True not in wanted:
                continue
            if form.op is slice_:
                slices.setdefault(operands[0], []).append((instruction, (local, bool(tracked))))
                continue
            if first in request.released:
                raise RuntimeError(
                    f"backward: an earlier backward pass has freed the values that {form} needs; "
                    "pass retain_graph=True to that one, or detach() what is carried from step to step"
                )
            pullback = form.pullback(wanted, tuple(seeds), request.tracks)
            if pullback is None:
                continue
            if form.saves:
                released.append(first)
            if self._saved_values is not None or self._recomputed:
                forward = [
                    self._readable(r) if read else r for r, read in zip(forward, pullback.form.reads, strict=False)
                ]
            targets = tuple([operands[position] for position in pullback.targets])
            result = self._emit(pullback.form, forward + incoming, targets)
            for target, example in zip(targets, pullback.form.results):
                if target in flowing:
                    self._send(target, example, (result, example.tracked))
                else:
                    flowing[target] = result, example.tracked
                result -= 1
        for register in list(slices):
            self._join_slices(register)
        return released

    def _plan_imports(self) -> None:
        """What to bring from a segment into the trace."""
        used = [r for x in self.instructions for r in (*x.operands, *x.like) if r >= 0]
        self.imports = list(dict.fromkeys(used))
        self.get_imports = getter(self.imports)
        tracked = {r for x in self.instructions for r in itertools.compress(x.operands, x.form.tracked)}
        self.tracked_imports = [(position, r) for position, r in enumerate(self.imports) if r in tracked]

    def linked(self, cotangents: Sequence[int], start: int) -> list[Instruction]:
        """The instructions with the registers of a trace, where any imports and then the results go from `start`."""
        place: Callable[[int], int]
        if self._saved_values is None:
            likes = list(range(start))
            # Negative registers count from the end of this list.
            place = [*likes, *range(start + self.result_count - 1, start - 1, -1), *reversed(cotangents)].__getitem__
            for _, _, first, like in self._recorded.instructions:
                if like:
                    likes[first : first + len(like)] = like
            like_of: Callable[[int], int] = likes.__getitem__
        else:
            first = start + len(self.imports)
            places = dict(zip(self.imports, itertools.count(start)))
            places.update(zip(itertools.count(-1, -1), [*cotangents, *range(first, first + self.result_count)]))
            place = like_of = places.__getitem__
        return [
            make_instruction((form, (*map(place, operands),), place(first), (*map(like_of, like),)))
            for form, operands, first, like in self.instructions
        ]

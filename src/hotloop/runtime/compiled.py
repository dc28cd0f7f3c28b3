"""The compiled tier: widens the sizes that have changed, builds a plan, and binds it to each run's sizes."""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from hotloop.backends.counters import COUNTERS
from hotloop.backends.interface import Buffer, Runner
from hotloop.compiler.plan import build_plan
from hotloop.ir.graph import Graph, Var
from hotloop.ir.sizes import Shape, Size, Symbol, evaluator, resolve
from hotloop.ir.types import Type
from hotloop.runtime import devices
from hotloop.runtime.forms import NUMBER, SIZES, TENSOR
from hotloop.runtime.ownership import shared
from hotloop.runtime.tree import Program, getter
from hotloop.runtime.values import NUMBER_TYPES, OperandType

MOST_BINDINGS = 1024
"""Per trace. Binding again is only arithmetic."""

SizeKey: TypeAlias = tuple[OperandType, ...]
"""The types of a run's input tensors, then its tuples of sizes."""


def _shapes(key: SizeKey) -> list[tuple[int, ...]]:
    return [x if isinstance(x, tuple) else x.shape for x in key]


def _flat(key: SizeKey) -> list[int]:
    return [size for x in key for size in (x if isinstance(x, tuple) else x.shape)]


def _widen(history: Sequence[SizeKey]) -> list[Shape]:
    """A size that has never changed is a constant. Sizes that have always changed together share a symbol.

    Both are only assumptions: binding checks them, and a run that breaks one joins the history.
    """
    symbols: dict[tuple[int, ...], Size] = {}
    sizes: list[Size] = []
    for values in zip(*map(_flat, history), strict=True):
        if len(set(values)) > 1 and values not in symbols:
            symbols[values] = Symbol(values[-1]).size
        sizes.append(symbols.get(values, values[-1]))
    remaining = iter(sizes)
    return [tuple([next(remaining) for _ in shape]) for shape in _shapes(history[-1])]


def _argument_types(program: Program, entries: Sequence[Any], shapes: Sequence[Shape]) -> dict[int, Type | Shape]:
    tensors, numbers = program.arguments[TENSOR], program.arguments[NUMBER]
    types: dict[int, Type | Shape] = dict(zip(tensors + program.arguments[SIZES], shapes, strict=True))
    types.update(
        {register: Type(entries[register].type.dtype, shape) for register, shape in zip(tensors, shapes, strict=False)}
    )
    types.update({register: NUMBER_TYPES[entries[register].__class__].plain for register in numbers})
    return types


def _related(program: Program, entries: Sequence[Any], shapes: list[Shape]) -> list[Shape]:
    """Let the ops' type rules express symbols in terms of each other, as a reshape's sizes in its operand's."""
    if all(isinstance(size, int) for shape in shapes for size in shape):
        return shapes
    types = _argument_types(program, entries, shapes)
    for form, operands, first, _ in program.instructions:
        types.update(
            enumerate(form.op.result_types([types[register] for register in operands], form.attributes), first)
        )
    return [tuple(map(resolve, shape)) for shape in shapes]


class _Plan:
    """A loaded plan, and how to feed it from a trace's entries."""

    def __init__(
        self,
        program: Program,
        entries: list[Any],
        outputs: Sequence[int],
        updated: Collection[int],
        shapes: list[Shape],
    ) -> None:
        graph = Graph()
        types = _argument_types(program, entries, shapes)
        registers = {r: graph.parameter(r, x) if isinstance(x, Type) else x for r, x in types.items()}
        effects = []
        for form, operands, first, _ in program.instructions:
            results = form.op.apply(graph, [registers[register] for register in operands], form.attributes)
            registers.update(enumerate(results, first))
            effects += [result.node for result in results if form.op.has_effect]
            graph.tape.clear()
        nodes = [cast(Var, registers[register]).node for register in outputs]
        computed = [register for register in program.arguments[TENSOR] if entries[register].data is not None]
        # An input that is being updated is rightly held by its handle.
        spare = set(computed) - set(shared(entries, [(register, register in updated) for register in computed]))
        self.backend = backend = devices.cpu()
        self.plan = plan = build_plan(nodes, effects, spare, backend.registry)
        self.executable = backend.load(plan)
        # Weights stay where they are from now on, so this is the time to place them well.
        for register in spare.intersection(updated):
            entries[register].data = backend.copy(entries[register].data)
        self.inputs: list[int] = [block.detail for block in plan.inputs]
        self.numbers = getter([block.detail for block in plan.numbers])
        self.overwritten = [(block.detail, int(block.detail in updated)) for block in plan.overwritten]
        self.evaluate = evaluator(tuple(size for shape in shapes for size in shape), self.executable.sizes)


class Binding(NamedTuple):
    plan: _Plan
    runner: Runner


class Compilation:
    """The plans of one trace for one set of outputs."""

    def __init__(self, program: Program, outputs: Sequence[int], earlier: Compilation | None) -> None:
        self._program, self._outputs = program, outputs
        self._updated = frozenset(program.updated.values())
        self._tensors, self._sizes = program.arguments[TENSOR], getter(program.arguments[SIZES])
        self._history: list[SizeKey] = [] if earlier is None else list(earlier._history)
        self._plan: _Plan | None = None
        self._bindings: dict[SizeKey, Binding] = {}

    def _key(self, entries: list[Any]) -> SizeKey:
        return (*[entries[register].type for register in self._tensors], *self._sizes(entries))

    def observe(self, entries: list[Any]) -> None:
        """Learn from a run on the reference tier which sizes change."""
        self._history = [*self._history[-2:], self._key(entries)]

    def _bind(self, key: SizeKey, entries: list[Any]) -> Binding:
        plan, outputs = self._plan, self._outputs
        values = None if plan is None else plan.evaluate(_flat(key))
        if plan is None or values is None:
            with _compiler_lock():
                start = time.perf_counter()
                self._history.append(key)
                shapes = _related(self._program, entries, _widen(self._history))
                self._plan = plan = _Plan(self._program, entries, outputs, self._updated, shapes)
                COUNTERS.plans_built += 1
                COUNTERS.compile_seconds += time.perf_counter() - start
            values = plan.evaluate(_flat(key))
            assert values is not None
        like = self._program.like
        runner = plan.executable.bind(
            values,
            [entries[register].type.shape for register in plan.inputs],
            [entries[like(register)].type.shape for register in outputs],
        )
        if len(self._bindings) >= MOST_BINDINGS:
            self._bindings.clear()
        binding = self._bindings[key] = Binding(plan, runner)
        return binding

    def run(self, entries: list[Any], may_overwrite: bool, results: list[Buffer]) -> None:
        key = self._key(entries)
        plan, runner = self._bindings.get(key) or self._bind(key, entries)
        copied = shared(entries, plan.overwritten) if may_overwrite else [register for register, _ in plan.overwritten]
        inputs = [entries[register].data for register in plan.inputs]
        for register in copied:
            inputs[plan.inputs.index(register)] = plan.backend.copy(entries[register].data)
        runner(inputs, plan.numbers(entries), results)


@functools.cache
def _compiler_lock() -> threading.RLock:
    return threading.RLock()


os.register_at_fork(after_in_child=_compiler_lock.cache_clear)

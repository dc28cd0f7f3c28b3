"""The compiled tier: builds the plan of a trace or of a fragment, and binds it to each run's sizes."""

from __future__ import annotations

import bisect
import gc
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from hotloop.backends.counters import COUNTERS
from hotloop.backends.interface import Backend, Buffer, Runner, getter
from hotloop.caches import MOST_BINDINGS, remember
from hotloop.compiler.plan import build_plan
from hotloop.compiler.tasks import HostCall
from hotloop.ir.graph import Graph, Node
from hotloop.ir.program import Builder, Program
from hotloop.ir.sizes import Shape, evaluator, resolve
from hotloop.ir.types import Type
from hotloop.ir.verify import DefinitionError
from hotloop.locks import Lock
from hotloop.runtime import devices
from hotloop.runtime.events import Run
from hotloop.runtime.forms import NUMBER, SIZES, TENSOR
from hotloop.runtime.ownership import shared
from hotloop.runtime.preparation import Preparer, note_inputs, steady_inputs
from hotloop.runtime.tree import Recorded
from hotloop.runtime.values import HOST, ValueType
from hotloop.runtime.widening import History, SizeKey, flat_sizes

_COMPILER_LOCK = Lock()


@contextmanager
def planning(run: Run | None, reason: str) -> Iterator[None]:
    with _COMPILER_LOCK:
        start, compiled, loaded = time.perf_counter(), COUNTERS.kernels_compiled, COUNTERS.kernels_loaded
        # Planning makes many objects that live until it ends, and each collection would walk all the process's too.
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_collecting:
                gc.enable()
        COUNTERS.compile_seconds += (seconds := time.perf_counter() - start)
        if run is not None:
            run.reason_to_plan = reason
            run.compile_seconds += seconds
            run.kernels_compiled += COUNTERS.kernels_compiled - compiled
            run.kernels_loaded += COUNTERS.kernels_loaded - loaded


def _misfit(recorded: Recorded, register: int, type: ValueType) -> DefinitionError:
    op = next(x.form.op for x in recorded.instructions if register in x.operands)
    return DefinitionError(f"{op}: its operand of type {type} has a buffer of another type")


class Wishes(NamedTuple):
    """What `build_plan` is told of how a plan will be used."""

    disposable: Collection[int]
    urgent: Sequence[bool]
    steady: Collection[int]


class LoadedPlan:
    """A plan whose kernels are loaded. Its inputs and numbers are named by their registers."""

    def __init__(self, planner: Planner, key: SizeKey, shapes: list[Shape], wishes: Wishes) -> None:
        self.recorded, self.outputs, self.planned_for = planner.recorded, planner.outputs, key
        device = self.recorded.instructions[0].form.device
        self.backend = backend = devices.backend(device)
        graph, types = (
            Graph(True, backend.registry.keeps, [x.rewrite for x in backend.registry.rewriters]),
            planner.argument_types(shapes),
        )
        arguments = [graph.parameter(r, x) if isinstance(x, Type) else x for r, x in zip(planner.arguments, types)]
        self._first_nodes: list[int] = []
        nodes = [x.node for x in planner.program.expand(graph, arguments, False, self._first_nodes)]
        self.plan = plan = build_plan(nodes, graph.effects, *wishes[:2], backend.registry, wishes.steady)
        self.executable = backend.load(plan)
        self.evaluate = evaluator(tuple(size for shape in shapes for size in shape), self.executable.sizes)
        kernels = [step.kernel for step in plan.steps] if device is not HOST else []
        self.fallbacks = dict.fromkeys(f"{x.op} from {device}" for x in kernels if isinstance(x, HostCall))
        self.inputs: list[int] = [block.detail for block in plan.inputs]
        self.numbers: list[int] = [block.detail for block in plan.numbers]
        self.overwritten = [position for position, block in enumerate(plan.inputs) if block in plan.overwritten]
        self.preparers = {
            position: Preparer(backend, *plan.preparations[block])
            for position, block in enumerate(plan.inputs)
            if block in plan.preparations
        }
        self.routines: dict[SizeKey, Any] = {}
        """For a fragment's plan: what a linked trace calls, for each set of sizes."""
        COUNTERS.plans_built += 1
        COUNTERS.ops_planned += len(self.recorded.instructions)

    def routine(self, key: SizeKey) -> Any:
        """None if the plan does not suit these sizes."""
        if (values := self.evaluate(flat_sizes(key))) is None:
            return None
        return remember(self.routines, key, self.executable.routine(values), MOST_BINDINGS)

    def source_of(self, node: Node) -> int:
        """The first register of the instruction that made the node."""
        return self.recorded.instructions[max(0, bisect.bisect(self._first_nodes, node.number) - 1)].first

    def check_types(self, inputs: Sequence[ValueType], outputs: Sequence[ValueType]) -> None:
        """Kernels trust these types, so a mistake here would read or write out of bounds."""
        for block, type in zip(self.plan.inputs, inputs, strict=True):
            if block.dtype is not type.dtype:
                raise _misfit(self.recorded, block.detail, type)
        for block, register, type in zip(self.plan.outputs, self.outputs, outputs, strict=True):
            if block.dtype is not type.dtype:
                op = self.recorded.producers[register].form.op
                raise DefinitionError(f"{op}: its plan computes {block.dtype}, but its type rule says {type}")


class Planner:
    """The typed program of some instructions and outputs, its sizes so far, and its latest plan."""

    def __init__(self, recorded: Recorded, outputs: list[int], history: History) -> None:
        self.recorded, self.outputs = recorded, outputs
        self.history = history
        self.sized = recorded.arguments[TENSOR] + recorded.arguments[SIZES]
        """The registers whose types or sizes make a key."""
        self.arguments = self.sized + recorded.arguments[NUMBER]
        self.plan: LoadedPlan | None = None

    @cached_property
    def program(self) -> Program:
        builder = Builder(len(self.arguments))
        placed = {register: position for position, register in enumerate(self.arguments)}
        for instruction in self.recorded.instructions:
            instruction.add_to(builder, placed)
        return builder.program([placed[register] for register in self.outputs])

    def argument_types(self, shapes: Sequence[Shape]) -> list[Type | Shape]:
        examples = {
            r: x for form, operands, _, _ in self.recorded.instructions for r, x in zip(operands, form.operands)
        }
        listed = [examples[register] for register in self.arguments]
        sized = [shape if isinstance(x, tuple) else Type(x.dtype, shape) for x, shape in zip(listed, shapes)]
        return [*sized, *(x.plain for x in listed[len(shapes) :] if isinstance(x, ValueType))]

    def build(self, key: SizeKey, wishes: Wishes) -> LoadedPlan:
        """The history has seen the key."""
        shapes = self.history.shapes(key, self.recorded)
        if not all(isinstance(size, int) for shape in shapes for size in shape):
            # The ops' type rules express symbols in terms of each other, as a reshape's sizes in its operand's.
            self.program.types(self.argument_types(shapes))
            shapes = [tuple(map(resolve, shape)) for shape in shapes]
        self.plan = LoadedPlan(self, key, shapes, wishes)
        return self.plan


class Feed:
    """How a runner is given a trace's entries. `overwritten` and `preparers` go by position among the inputs."""

    def __init__(
        self,
        backend: Backend,
        inputs: list[int],
        numbers: list[int],
        overwritten: list[int],
        preparers: dict[int, Preparer],
        updated: Collection[int],
    ) -> None:
        self.backend, self.inputs, self.overwritten = backend, inputs, overwritten
        self.get_numbers, self.preparers = getter(numbers), list(preparers.items())
        donated = [inputs[position] for position in overwritten]
        self.get_donated_values, self.get_donated_buffers = getter(donated), getter(overwritten)
        # An input that is being updated is rightly held by its handle.
        self.allowances = [int(register in updated) for register in donated]

    def check_buffers(self, recorded: Recorded, entries: list[Any]) -> None:
        for register in self.inputs:
            type, data = entries[register].type, entries[register].data
            if not self.backend.fits(data, type.dtype, type.size):
                raise _misfit(recorded, register, type)


class Binding(NamedTuple):
    """A trace that is ready to run at some sizes."""

    feed: Feed
    runner: Runner
    plans: Sequence[tuple[LoadedPlan, Sequence[int] | None]]
    """For reports. A fragment's plan comes with the trace's registers in its first call."""
    calls: int = 0

    def run(self, entries: list[Any], may_overwrite: bool, results: list[Buffer], run: Run | None) -> None:
        feed, runner, _, _ = self
        inputs = [entries[register].data for register in feed.inputs]
        copied = feed.overwritten
        if may_overwrite and copied:
            held = shared(feed.get_donated_values(entries), feed.get_donated_buffers(inputs), feed.allowances)
            copied = [copied[position] for position in held] if held else held
        for position, prepare in feed.preparers:
            inputs[position] = prepare(entries[feed.inputs[position]])
        for position in copied:
            inputs[position] = feed.backend.copy(inputs[position])
        if run is not None:
            run.bindings.append(self)
            run.copied_bytes += sum(entries[feed.inputs[position]].type.nbytes for position in copied)
        runner(inputs, feed.get_numbers(entries), results, run is not None)


def spare_inputs(recorded: Recorded, entries: list[Any]) -> set[int]:
    """The inputs that nothing will read after this trace, counting an updated one's own handle as nothing."""
    updated = set(recorded.updated.values())
    computed = [register for register in recorded.arguments[TENSOR] if entries[register].data is not None]
    buffers = [entries[register].data for register in computed]
    held = shared(getter(computed)(entries), tuple(buffers), [int(register in updated) for register in computed])
    return set(computed).difference([computed[position] for position in held])


class Compilation:
    """A whole trace as one plan, for one set of outputs."""

    def __init__(self, recorded: Recorded, outputs: list[int], history: History) -> None:
        self.recorded, self.outputs = recorded, outputs
        self.planner = Planner(recorded, outputs, history)
        self._tensors, self._sizes = recorded.arguments[TENSOR], getter(recorded.arguments[SIZES])
        self._fed: tuple[LoadedPlan, Feed] | None = None
        self.bindings: dict[SizeKey, Binding] = {}

    def key(self, entries: list[Any]) -> SizeKey:
        return (*[entries[register].type for register in self._tensors], *self._sizes(entries))

    def observe(self, key: SizeKey, entries: list[Any]) -> None:
        """Learn from a run without this plan which sizes change, and which inputs don't."""
        self.planner.history.add(key, entries, self.recorded)
        note_inputs(self.recorded, entries)

    def bind(self, key: SizeKey, entries: list[Any]) -> Binding | None:
        """None if there is no plan that suits these sizes."""
        if self._fed is None:
            return None
        (plan, feed), like = self._fed, self.recorded.like
        if (values := plan.evaluate(flat_sizes(key))) is None:
            return None
        inputs, outputs = ([entries[like(register)].type for register in x] for x in (plan.inputs, self.outputs))
        feed.check_buffers(self.recorded, entries)
        plan.check_types(inputs, outputs)
        runner = plan.executable.bind(values, [x.shape for x in inputs], [x.shape for x in outputs])
        return remember(self.bindings, key, Binding(feed, runner, [(plan, None)]), MOST_BINDINGS)

    def plan(self, key: SizeKey, entries: list[Any], run: Run | None, reason: str) -> Binding:
        recorded, updated = self.recorded, frozenset(self.recorded.updated.values())
        with planning(run, reason):
            if run is not None and self._fed is not None:
                run.earlier_sizes = self._fed[0].planned_for
            self.planner.history.add(key, entries, recorded)
            spare = spare_inputs(recorded, entries)
            # After an optimizer's step the user reads forward values, such as the loss, and seldom gradients.
            urgent = [not recorded.runs_ahead and (not updated or recorded.like(r) == r) for r in self.outputs]
            plan = self.planner.build(key, Wishes(spare | updated, urgent, steady_inputs(recorded, entries) - spare))
            # Weights stay where they are from now on, so this is the time to place them well.
            for register in spare & updated:
                entries[register].data = plan.backend.copy(entries[register].data)
            self._fed = plan, Feed(plan.backend, plan.inputs, plan.numbers, plan.overwritten, plan.preparers, updated)
            binding = self.bind(key, entries)
        assert binding is not None
        return binding

    def binding(self, entries: list[Any], run: Run | None, reason: str) -> Binding:
        """For a caller that has no other tier to choose."""
        key = self.key(entries)
        return self.bindings.get(key) or self.bind(key, entries) or self.plan(key, entries, run, reason)

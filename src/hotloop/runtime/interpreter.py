"""The cold tier: runs a trace op by op. On the host each op is a cached function of NumPy calls, elsewhere a plan."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hotloop.backends.counters import COUNTERS
from hotloop.backends.interface import Buffer
from hotloop.backends.reference.program import reference_function
from hotloop.caches import Cache, remember
from hotloop.runtime import devices
from hotloop.runtime.costs import saving_of_plan
from hotloop.runtime.forms import Form, plain_types
from hotloop.runtime.ownership import is_private, own_buffer
from hotloop.runtime.single_ops import account_of, run_on_device
from hotloop.runtime.tree import Instruction, Recorded
from hotloop.runtime.values import HOST, Value

_FUNCTIONS: Cache = {}


class Losses:
    """The error of each failed op, by its first register, and for each lost register, the op that caused the loss."""

    def __init__(self) -> None:
        self.errors: dict[int, Exception] = {}
        self.causes: dict[int, int] = {}

    def add(self, registers: range, error: Exception) -> None:
        self.errors[registers[0]] = error
        self.causes.update(dict.fromkeys(registers, registers[0]))

    def spreads_to(self, instruction: Instruction) -> bool:
        """An operand counts even if only its shape is needed, so a lost loss takes its whole backward pass with it."""
        cause = next((self.causes[x] for x in instruction.operands if x in self.causes), None)
        if cause is not None:
            self.causes.update(dict.fromkeys(instruction.results, cause))
        return cause is not None


def _function(key: tuple[Any, ...]) -> Any:
    form: Form = key[0]
    types = [example if found is None else found for found, example in zip(key[1:], form.operands)]
    run = reference_function(form.op, form.attributes, plain_types(types))
    # A plan would have to copy what these update.
    is_in_place = run.overwrites or form.op.updates_operands
    run.saving = 0 if is_in_place else saving_of_plan(run.calls, run.temporary_elements)
    return remember(_FUNCTIONS, key, run)


def _overwriting(run: Any, data: list[Any], operands: Sequence[int], dying: Sequence[int]) -> list[Any]:
    """Run a function that updates operands in place, on copies of those that anything else can still see."""
    is_free = [
        r in dying and operands.count(r) == 1 and is_private(data, r) for r in map(operands.__getitem__, run.overwrites)
    ]
    given = [data[register] for register in operands]
    for position, may_overwrite in zip(run.overwrites, is_free):
        given[position] = given[position] if may_overwrite else np.array(given[position], order="C")
    return run(given, range(len(given)))  # type: ignore[no-any-return]


def _without_losses(
    recorded: Recorded, steps: Iterable[tuple[Instruction, list[int]]], losses: Losses
) -> Iterator[tuple[Instruction, list[int]]]:
    """The steps that depend on no op that has failed by the time they are reached. Unneeded ops pass a loss on too."""
    needed = {instruction.first: dying for instruction, dying in steps}
    for instruction in recorded.instructions:
        if not losses.spreads_to(instruction) and instruction.first in needed:
            yield instruction, needed[instruction.first]


def _timed(
    steps: Iterable[tuple[Instruction, list[int]]], seconds: dict[int, float]
) -> Iterator[tuple[Instruction, list[int]]]:
    for step in steps:
        start = time.perf_counter()
        yield step
        seconds[step[0].first] = time.perf_counter() - start


def interpret(
    recorded: Recorded,
    entries: Sequence[Any],
    outputs: Sequence[int],
    losses: Losses | None = None,
    seconds: dict[int, float] | None = None,
    may_plan: bool = False,
) -> list[Buffer]:
    """Given `losses`, it goes on past an op that fails, and gives None for the outputs that are lost.

    With `may_plan`, an op on the host may run as a plan of its own.
    """
    # Python numbers stand for themselves and have no type here, since their form fixes it.
    types: list[Any] = [entry if entry.__class__ is tuple else getattr(entry, "type", None) for entry in entries]
    data = [entry.data if entry.__class__ is Value else entry for entry in entries]
    for _, _, first, like in recorded.instructions:
        for source in like:
            types[first] = types[source]
            first += 1
    launches = 0
    steps: Iterable[tuple[Instruction, list[int]]] = reversed(recorded.needed_for(outputs))
    steps = steps if seconds is None else _timed(steps, seconds)
    with np.errstate(all="ignore"):
        for instruction, dying in steps if losses is None else _without_losses(recorded, steps, losses):
            form, operands, first, _ = instruction
            try:
                if form.device is not HOST:
                    data[first : first + len(form.results)] = run_on_device(instruction, entries, types, data)
                else:
                    key = [form]
                    for register in operands:
                        key.append(types[register])
                    run = _FUNCTIONS.get(tuple(key)) or _function(tuple(key))
                    results = None
                    if run.saving and may_plan:
                        account = account_of(form)
                        if (results := account.run(instruction, entries, types, data)) is None:
                            account.charge(recorded, instruction, types, run.saving)
                    if results is None:
                        launches += 1
                        results = _overwriting(run, data, operands, dying) if run.overwrites else run(data, operands)
                    # Only `data` may hold a result, or the next op could not update it in place.
                    data[first : first + len(form.results)], results = results, None
                if form.hands_over:
                    data[first] = devices.moved(data[first], form.device, types[first])
            except Exception as error:
                if losses is None:
                    raise
                losses.add(instruction.results, error)
            for register in dying:
                data[register] = None
    COUNTERS.reference_launches += launches
    for register in outputs:
        try:
            if losses is not None and register in losses.causes:
                data[register] = None
            elif types[register].device is HOST:
                data[register] = own_buffer(data[register])
        except MemoryError as error:
            # A broadcast takes no memory until here.
            if losses is None:
                raise
            data[register] = None
            losses.add(range(register, register + 1), error)
    return [data[register] for register in outputs]

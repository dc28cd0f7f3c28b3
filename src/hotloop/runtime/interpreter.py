"""The reference tier: runs a trace op by op, each by a cached function of NumPy calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hotloop.backends.counters import COUNTERS
from hotloop.backends.interface import Buffer
from hotloop.backends.reference.kernels import numpy_index
from hotloop.backends.reference.program import reference_function
from hotloop.ir.movement import update_slice
from hotloop.runtime.forms import Form, Memo, plain_types, remember
from hotloop.runtime.ownership import is_private, own_buffer
from hotloop.runtime.tree import Instruction, Program
from hotloop.runtime.values import Value

_FUNCTIONS: Memo = {}


def _needed(program: Program, outputs: Collection[int]) -> list[tuple[Instruction, list[int]]]:
    """What has to run, last first, each with the registers that it is the last to read."""
    needed = set(outputs)
    steps = []
    for instruction in reversed(program.instructions):
        form, operands, first, like = instruction
        if first in needed or form.op.has_effect or not needed.isdisjoint(range(first, first + len(like))):
            dying = []
            for position in form.read_positions:
                if operands[position] not in needed:
                    needed.add(operands[position])
                    dying.append(operands[position])
            steps.append((instruction, dying))
    return steps


def _function(key: tuple[Any, ...]) -> Callable[..., list[Any]]:
    form: Form = key[0]
    types = [example if found is None else found for found, example in zip(key[1:], form.operands)]
    return remember(_FUNCTIONS, key, reference_function(form.op, form.attributes, plain_types(types)))


def interpret(program: Program, entries: Sequence[Any], outputs: Sequence[int]) -> list[Buffer]:
    # Python numbers stand for themselves and have no type here, since their form fixes it.
    types = [entry if entry.__class__ is tuple else getattr(entry, "type", None) for entry in entries]
    data = [entry.data if entry.__class__ is Value else entry for entry in entries]
    for _, _, first, like in program.instructions:
        for source in like:
            types[first] = types[source]
            first += 1
    steps = _needed(program, outputs)
    COUNTERS.reference_launches += len(steps)
    with np.errstate(all="ignore"):
        for (form, operands, first, _), dying in reversed(steps):
            if form.op is update_slice and operands[0] in dying and is_private(data, operands[0]):
                data[first] = data[operands[0]]
                data[first][numpy_index(data[operands[2]], *form.attributes)] = data[operands[1]]
            else:
                key = [form]
                for register in operands:
                    key.append(types[register])  # type: ignore[arg-type]
                run = _FUNCTIONS.get(tuple(key)) or _function(tuple(key))
                data[first : first + len(form.results)] = run(data, operands)
            for register in dying:
                data[register] = None
    return [own_buffer(data[register]) for register in outputs]

"""The reference tier: runs a trace op by op, each from a cached list of NumPy calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from hotloop.backends.counters import COUNTERS
from hotloop.backends.interface import Buffer
from hotloop.backends.reference.kernels import numpy_index
from hotloop.backends.reference.program import Program as OpProgram
from hotloop.ir.movement import update_slice
from hotloop.runtime.forms import NUMBER, SIZES, TENSOR, Form, Memo, plain_types, remember
from hotloop.runtime.ownership import is_private, own_buffer
from hotloop.runtime.tree import Instruction, Program
from hotloop.runtime.values import NUMBER_TYPES, OperandType

_OP_PROGRAMS: Memo = {}


def needed_instructions(program: Program, outputs: Collection[int]) -> list[tuple[Instruction, list[int]]]:
    """What has to run, each with the registers that it is the last to read."""
    needed = set(outputs)
    steps = []
    for instruction in reversed(program.instructions):
        form, operands, first, _ = instruction
        count = len(form.results)
        if first in needed or form.op.has_effect or (count > 1 and not needed.isdisjoint(range(first, first + count))):
            dying = [r for r, is_read in zip(operands, form.reads, strict=True) if is_read and r not in needed]
            needed.update(dying)
            steps.append((instruction, dying))
    steps.reverse()
    return steps


def _op_program(form: Form, types: Sequence[OperandType]) -> OpProgram:
    return remember(_OP_PROGRAMS, (form, *types), OpProgram(form.op, form.attributes, plain_types(types)))


def interpret(program: Program, entries: Sequence[Any], outputs: Sequence[int]) -> list[Buffer]:
    types: list[Any] = [None] * len(entries)
    data: list[Any] = [None] * len(entries)
    arguments = program.arguments
    for register in arguments[TENSOR]:
        types[register], data[register] = entries[register].type, entries[register].data
    for register in arguments[NUMBER]:
        types[register], data[register] = NUMBER_TYPES[entries[register].__class__], entries[register]
    for register in arguments[SIZES]:
        types[register] = entries[register]
    for form, _, first, like in program.instructions:
        for register, source in enumerate(like or range(first, first + len(form.results)), first):
            types[register] = entries[source].type

    steps = needed_instructions(program, outputs)
    COUNTERS.reference_launches += len(steps)
    with np.errstate(all="ignore"):
        for (form, operands, first, _), dying in steps:
            if form.op is update_slice and operands[0] in dying and is_private(data, operands[0]):
                data[first] = written = data[operands[0]]
                written[numpy_index(types[operands[2]], *form.attributes)] = data[operands[1]]
                for register in dying:
                    data[register] = None
                del written
                continue
            key: tuple[Any, ...] = (form, *[types[register] for register in operands])
            run = _OP_PROGRAMS.get(key) or _op_program(form, key[1:])
            arrays = [data[register] for register in operands]
            for register in dying:
                data[register] = None
            results = run(arrays)
            data[first : first + len(results)] = results
            results.clear()
            arrays.clear()
    return [own_buffer(data[register]) for register in outputs]

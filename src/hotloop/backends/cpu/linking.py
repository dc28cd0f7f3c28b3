"""Writes a table that calls the tables of other plans, one after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hotloop.backends.cpu.executable import NativeCall, Routine, header
from hotloop.backends.cpu.kernels import KernelStore
from hotloop.backends.cpu.llvm import Library
from hotloop.backends.cpu.runner_kernel import ARENA, CALL, NUMBERS, Copy
from hotloop.backends.cpu.vectors import ENTRY
from hotloop.backends.interface import IN_ARENA, Invocation, Shapes, Signature
from hotloop.compiler.tasks import Step
from hotloop.ir.sizes import hints

assert IN_ARENA == ARENA


def _record(*words: int) -> tuple[int, ...]:
    return (len(words) + 1, *words)


def link(
    store: KernelStore,
    invocations: Sequence[Invocation],
    value_bytes: int,
    signature: Signature,
    input_shapes: Shapes,
    output_shapes: Shapes,
) -> NativeCall:
    """The routines take turns with the part of the arena that follows the values.

    If any outputs may be late, the tail begins after the last routine that can fail.
    """
    words: list[int] = []
    routines: dict[Routine, None] = {}
    kept, launch_count, fallible_words = list[Library](), 0, 0
    for routine, places, numbers in invocations:
        if isinstance(routine, int):
            kept = kept or [*store.libraries([Copy()]).values()]
            step = _record(kept[0][ENTRY], 1, 2, 0, *places[:2], 0, *places[2:], 0, routine)
            words += _record(0, 1, *_record(1, 1, 1, *step))
            launch_count += 1
        else:
            routines[routine] = None
            count = len(places) // 2 - NUMBERS
            words += (6 + 2 * count, CALL, 1, routine.address, count, 0, NUMBERS, numbers, ARENA, value_bytes)
            words += places
            launch_count += routine.launch_count
            fallible_words = len(words) if routine.can_fail else fallible_words

    def read_clocks() -> list[tuple[Step, float]]:
        return [reading for routine in routines for reading in routine.read_clocks()]

    arena_bytes = value_bytes + max(routine.arena_bytes for routine in routines)
    buffer_count = len(input_shapes) + len(output_shapes)
    start = hints(header(arena_bytes, buffer_count, max(routine.scratch_bytes for routine in routines)))
    words.insert(len(words) if signature.late_positions is None else fallible_words, 0)
    table = np.array([*start, *words, 0, launch_count], np.int64)
    return NativeCall(table, signature, input_shapes, output_shapes, read_clocks, kept)

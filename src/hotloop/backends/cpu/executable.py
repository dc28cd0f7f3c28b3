"""A plan whose kernels are loaded, and the Python side of a call of the native runner."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np

from hotloop.backends.counters import COUNTERS
from hotloop.backends.cpu.kernels import KernelStore
from hotloop.backends.cpu.memory import LEAST_RECYCLED_BYTES, THREAD_ARENA, recycled_empty
from hotloop.backends.cpu.pool import current_pool
from hotloop.backends.cpu.runner_kernel import HEADER_WORDS, IS_TIMED, NUMBERS, POSTS
from hotloop.backends.cpu.table import Table
from hotloop.backends.flight import FLIGHT, wait_for_tail
from hotloop.backends.interface import Shapes, Signature, SizedWords, getter
from hotloop.backends.reference.kernels import Array
from hotloop.compiler.placement import ALIGNMENT
from hotloop.compiler.plan import Plan
from hotloop.compiler.tasks import Step
from hotloop.ir.sizes import Size, round_up


def header(arena_bytes: Size, buffer_count: int, scratch_bytes: Size) -> list[Size]:
    """The bases follow a table's own part of the arena, and the threads' scratch follows them."""
    return [arena_bytes, arena_bytes + round_up(8 * (buffer_count - NUMBERS), ALIGNMENT), scratch_bytes]


class CpuExecutable:
    def __init__(self, plan: Plan, store: KernelStore) -> None:
        self.plan, layout = plan, plan.layout
        positions, output_positions = plan.buffer_positions()
        late = {block.home for launch in plan.tail for step in launch.steps for block in step.writes}
        late_positions = [position for block, position in positions.items() if block in late] if plan.tail else None
        self._signature = Signature(
            output_positions, [x.dtype for x in plan.outputs], plan.number_format, late_positions
        )
        table = Table(plan, store, header(layout.arena_bytes, len(positions), layout.most_scratch_bytes))
        launch_count = table.add_list(plan, plan.head) + table.add_list(plan, plan.tail)
        self.kept, self.clocks, self._words = table.kept, table.clocks, SizedWords([*table.words, launch_count])
        self.sizes, self.can_fail = self._words.sizes, plan.can_fail

    def routine(self, values: Sequence[int]) -> Routine:
        return Routine(self, self._words.filled(values))

    def bind(self, values: Sequence[int], input_shapes: Shapes, output_shapes: Shapes) -> NativeCall:
        routine = self.routine(values)
        return NativeCall(routine.table, self._signature, input_shapes, output_shapes, routine.read_clocks, ())


class Routine:
    """A plan's table at fixed sizes. Its last word is the number of launches that it makes."""

    __slots__ = ("_executable", "address", "arena_bytes", "can_fail", "launch_count", "scratch_bytes", "table")

    def __init__(self, executable: CpuExecutable, table: Array) -> None:
        self._executable, self.table = executable, table
        self.address: int = table.ctypes.data + HEADER_WORDS * table.itemsize
        self.arena_bytes, _, self.scratch_bytes = table[:HEADER_WORDS].tolist()
        self.launch_count, self.can_fail = int(table[-1]), executable.can_fail

    def read_clocks(self) -> list[tuple[Step, float]]:
        clocks = self._executable.clocks
        positions = list(clocks.values())
        seconds, self.table[positions] = self.table[positions] / 1e9, 0
        return list(zip(clocks, seconds.tolist()))


class NativeCall:
    def __init__(
        self,
        table: Array,
        signature: Signature,
        input_shapes: Shapes,
        output_shapes: Shapes,
        read_clocks: Callable[[], list[tuple[Step, float]]],
        kept: object,
    ) -> None:
        """`read_clocks` and `kept` between them hold all that the table points to."""
        self._table, self._address, self.read_clocks, self._kept = table, table.ctypes.data, read_clocks, kept
        self.arena_bytes, self._shared_bytes, self._scratch_bytes = table[:3].tolist()
        self._launch_count = int(table[-1])
        self._get_outputs = getter(signature.output_positions)
        self._get_late = None if signature.late_positions is None else getter(signature.late_positions)
        self._pack_numbers: Callable[..., None] = struct.Struct(signature.number_format).pack_into
        outputs = list(zip(signature.output_positions, output_shapes, signature.output_dtypes, strict=True))
        count = len(input_shapes)
        self._fresh_shapes = [shape for position, shape, _ in outputs if position >= count]
        self._fresh_dtypes = [dtype.numpy for position, _, dtype in outputs if position >= count]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(self._fresh_shapes, self._fresh_dtypes)]
        is_any_large = max(sizes, default=0) >= LEAST_RECYCLED_BYTES
        self._alike = list(map(Counter(sizes).__getitem__, sizes)) if is_any_large else []
        self._has_run = False
        """The results of a plan that runs only once go back to the system."""
        self._reshaped = [(n, shape) for n, shape, _ in outputs if n < count and input_shapes[n] != shape]

    def __call__(self, inputs: list[Array], numbers: Sequence[float], outputs: list[Any], is_timed: bool) -> None:
        pool = current_pool()
        for position, shape in self._reshaped:
            inputs[position] = inputs[position].reshape(shape)
        if self._alike and self._has_run:
            arrays = (*inputs, *map(recycled_empty, self._alike, self._fresh_shapes, self._fresh_dtypes))
        else:
            arrays, self._has_run = (*inputs, *map(np.empty, self._fresh_shapes, self._fresh_dtypes)), True
        memory, address = THREAD_ARENA.reserve(self._shared_bytes + pool.size * self._scratch_bytes)
        if numbers:
            self._pack_numbers(memory, 0, *numbers)
        COUNTERS.native_calls += 1
        COUNTERS.native_launches += self._launch_count
        hand_out = partial(outputs.extend, self._get_outputs(arrays))
        posts = self._get_late is not None and pool.size > 1
        run = partial(pool.run, self._address, arrays, address, pool.address, POSTS * posts + IS_TIMED * is_timed)
        # Built-ins make the calls, so that no bytecode runs between them.
        if self._get_late is None or not posts:
            list(map(call, (run, hand_out)))
            return
        written, keeps = set(map(id, self._get_late(arrays))), (self, pool, arrays, memory)
        note_tail = partial(vars(FLIGHT).update, finish=pool.finish, written=written, keeps=keeps)
        with FLIGHT.lock:
            if FLIGHT.finish is not None:
                wait_for_tail()
            list(map(call, (run, note_tail, hand_out)))

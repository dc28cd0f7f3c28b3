"""Makes runners: of a whole plan, or of a trace that is calls of fragments."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from hotloop.backends.gpu.driver import Grid
from hotloop.backends.gpu.graphs import LinkedLaunches, Preparations
from hotloop.backends.gpu.linking import Link, Routine
from hotloop.backends.gpu.parts import Launches
from hotloop.backends.gpu.runner import DeviceTable, GpuRunner
from hotloop.backends.gpu.table import WORD, plan_table
from hotloop.backends.interface import Invocation, Shapes, Signature, SizedWords
from hotloop.compiler.plan import Plan

if TYPE_CHECKING:
    from hotloop.backends.gpu.backend import GpuBackend


class GpuExecutable:
    """Its runners share one table on the device, so that they can share graphs."""

    def __init__(self, plan: Plan, backend: GpuBackend) -> None:
        self._backend, self._table = backend, plan_table(plan, backend.store)
        positions, homes = plan.buffer_positions()
        self._places = [word for position in range(len(positions)) for word in (position, 0)]
        self._signature = Signature(homes, [block.dtype for block in plan.outputs], plan.number_format)
        self._words = SizedWords([*self._table.words, plan.layout.arena_bytes])
        self.sizes = self._words.sizes
        self._device_table: DeviceTable | None = None
        self._preparations: dict[int, Preparations] = {}
        """For each stretch, by the position of its first record."""

    def routine(self, values: Sequence[int]) -> Routine:
        words = self._words.filled(values)
        return Routine.of(self._table, words[:-1], int(words[-1]))

    def bind(self, values: Sequence[int], input_shapes: Shapes, output_shapes: Shapes) -> GpuRunner:
        invocation = Invocation(self.routine(values), self._places, 0)
        linked = Link([invocation], 0, self._signature, len(input_shapes), output_shapes)
        return self._backend.driver.exclusively(self._runner, linked)

    def _runner(self, linked: Link) -> GpuRunner:
        backend = self._backend
        table = self._device_table = self._device_table or DeviceTable(backend.pool.take(linked.words.nbytes))
        bind_launches = partial(self._launches, linked, table)
        return backend.pool.making_room(lambda: GpuRunner(backend, linked, table, bind_launches))

    def _launches(self, linked: Link, table: DeviceTable, grids: list[Grid], repeats: int) -> Launches:
        if (start := grids[0].start) not in self._preparations:
            words, header = self._table.words, linked.header.size // WORD
            varies = [not all(isinstance(words[n - header], int) for n in grid.starts) for grid in grids]
            self._preparations[start] = Preparations(grids, varies)
        return Launches(self._preparations[start].bind(self._backend.driver, table.buffer.memory, linked.words))


def link(
    backend: GpuBackend,
    invocations: Sequence[Invocation],
    value_bytes: int,
    signature: Signature,
    input_shapes: Shapes,
    output_shapes: Shapes,
) -> GpuRunner:
    sizes = {x.routine for x in invocations if isinstance(x.routine, int)}
    copies = {size: Routine.copying(backend.copy_table, size) for size in sizes}
    calls = [x._replace(routine=copies[x.routine]) if isinstance(x.routine, int) else x for x in invocations]
    linked, driver = Link(calls, value_bytes, signature, len(input_shapes), output_shapes), backend.driver

    def bind() -> GpuRunner:
        table = DeviceTable(backend.pool.take(linked.words.nbytes))
        bind_launches = partial(LinkedLaunches, driver, backend.graph_room, table.buffer.memory, linked.words)
        return backend.pool.making_room(lambda: GpuRunner(backend, linked, table, bind_launches))

    return driver.exclusively(bind)

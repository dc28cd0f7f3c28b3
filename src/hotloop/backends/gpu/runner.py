"""Binds the parts of linked calls to the driver, and runs them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import call
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from hotloop.backends.counters import COUNTERS
from hotloop.backends.gpu.driver import Driver, EnqueueProduct, Grid
from hotloop.backends.gpu.host_steps import GuardCheck, HostStep
from hotloop.backends.gpu.linking import Link
from hotloop.backends.gpu.matmul_lowering import LibraryProduct
from hotloop.backends.gpu.memory import DeviceBuffer, size_class
from hotloop.backends.gpu.parts import BoundPart, HostPointer, LibraryCall, Repetition, Run
from hotloop.backends.gpu.table import Check, ForeignCall, Loop, Part, Stretch
from hotloop.backends.interface import InputsLost, getter
from hotloop.backends.reference.kernels import Array
from hotloop.compiler.tasks import HostCall, Step

if TYPE_CHECKING:
    from hotloop.backends.gpu.backend import GpuBackend

BindLaunches: TypeAlias = Callable[[list[Grid], int], BoundPart]
"""Takes launches with nothing between them, and how many times one run makes them."""


class DeviceTable:
    def __init__(self, buffer: DeviceBuffer) -> None:
        self.buffer = buffer
        self.sent: Array | None = None
        """The bytes whose records are on the device."""


class _Binder:
    """Also counts the calls and the launches of one run."""

    def __init__(self, driver: Driver, link: Link, bind_launches: BindLaunches) -> None:
        self._driver, self._link, self._bind_launches = driver, link, bind_launches
        self._products: dict[Hashable, EnqueueProduct] = {}
        self.call_count = self.launch_count = 0

    def parts(self, parts: Sequence[Part], repeats: int) -> list[BoundPart]:
        return [self._part(part, repeats) for part in parts]

    def _part(self, part: Part, repeats: int) -> BoundPart:
        link = self._link
        if isinstance(part, Loop):
            length = int(link.words[part.length_position])
            return Repetition(length, self.parts(part.body, repeats * length))
        self.call_count += repeats
        if isinstance(part, Stretch):
            self.launch_count += repeats * len(part.grids)
            return self._bind_launches(part.grids, repeats)
        if isinstance(part, Check):
            return GuardCheck(link.guards, link.failure_offset)
        return self._foreign_call(part, repeats)

    def _foreign_call(self, part: ForeignCall, repeats: int) -> BoundPart:
        words = self._link.words
        pointers, sizes = [HostPointer.of(words[span]) for span in part.pointers], words[part.sizes].tolist()
        if isinstance(part.kernel, HostCall):
            return HostStep(part.kernel, pointers, sizes)
        assert isinstance(part.kernel, LibraryProduct)
        self.launch_count += repeats
        if (key := (part.kernel, *sizes)) not in self._products:
            self._products[key] = self._driver.prepare_product(part.kernel, sizes)
        return LibraryCall(self._products[key], pointers)


class GpuRunner:
    def __init__(self, backend: GpuBackend, link: Link, table: DeviceTable, bind_launches: BindLaunches) -> None:
        self._backend, self._table, self.arena_bytes = backend, table, link.arena_bytes
        self._kept = link.tables
        """A kernel is unloaded when no table holds it."""
        self._format, self._bytes = link.header, link.words.view(np.uint8)
        self._header = self._bytes[: link.header.size]
        self._sizes = link.new_sizes
        self._classes = list(map(size_class, self._sizes))
        self._get_outputs, self._get_overwritten = getter(link.output_positions), getter(link.overwritten)
        binder = _Binder(backend.driver, link, bind_launches)
        self._parts = binder.parts(link.parts, 1)
        self._call_count, self._launch_count = binder.call_count, binder.launch_count

    def read_clocks(self) -> list[tuple[Step, float]]:
        return []

    def __call__(
        self, inputs: list[DeviceBuffer], numbers: Sequence[float], outputs: list[DeviceBuffer], is_timed: bool
    ) -> None:
        self._backend.driver.exclusively(self._run, inputs, numbers, outputs)

    def _run(self, inputs: list[DeviceBuffer], numbers: Sequence[float], outputs: list[DeviceBuffer]) -> None:
        backend, table = self._backend, self._table
        driver = backend.driver
        # All memory is taken before anything runs, so running out of it loses nothing.
        arena = backend.take_arena(self.arena_bytes)
        buffers = (*inputs, *map(backend.pool.take, self._sizes, self._classes), arena, table.buffer)
        run = Run(driver, buffers, len(inputs))
        self._format.pack_into(self._header.data, 0, *driver.addresses(run.memories), *numbers)
        is_sent, table.sent = table.sent is self._bytes, None
        driver.write(run.memories[-1], 0, self._header if is_sent else self._bytes)
        table.sent = self._bytes
        COUNTERS.native_calls += self._call_count
        COUNTERS.native_launches += self._launch_count
        for part in self._parts:
            part.add_to(run, ())
        for buffer in self._get_overwritten(buffers):
            buffer.host = None
        # These may overwrite the inputs, so once begun they must all be made, and the results handed over.
        run.calls.append(partial(outputs.extend, self._get_outputs(buffers)))
        remaining = map(call, run.calls)
        try:
            driver.check(remaining)
        except (KeyboardInterrupt, SystemExit):
            deque(remaining, maxlen=0)
            raise
        except RuntimeError as error:
            outputs.clear()
            raise InputsLost(*error.args) from error
        backend.give_back_arena(arena)

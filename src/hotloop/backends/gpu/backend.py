"""A GPU as a device: what it offers natively, its memory, and how it loads a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from hotloop.backends.gpu import transfers
from hotloop.backends.gpu.attention_lowering import lower_attention
from hotloop.backends.gpu.driver import Driver
from hotloop.backends.gpu.elementwise import BODIES
from hotloop.backends.gpu.executable import GpuExecutable, link
from hotloop.backends.gpu.graphs import GraphRoom
from hotloop.backends.gpu.kernels import KernelStore
from hotloop.backends.gpu.loop_grid import power_of_two, spread
from hotloop.backends.gpu.matmul_lowering import lower_product
from hotloop.backends.gpu.memory import DeviceBuffer, Pool
from hotloop.backends.gpu.row_access import lower_last_equal, lower_put, lower_take
from hotloop.backends.gpu.scan import lower_scan
from hotloop.backends.gpu.sharing import CudaSharing
from hotloop.backends.gpu.sorting import lower_search, sort_rows
from hotloop.backends.gpu.table import Table, copy_table
from hotloop.backends.interface import Linker, Sharing
from hotloop.backends.reference.kernels import Array
from hotloop.compiler.attention import suits_kernel
from hotloop.compiler.complex_parts import ON_PARTS
from hotloop.compiler.loops import LoopKernel
from hotloop.compiler.lowering import lower_elementwise, lower_reduction
from hotloop.compiler.plan import Plan
from hotloop.compiler.products import lower_as_reduction
from hotloop.compiler.registry import Registry, Scheduler
from hotloop.compiler.scalars import lower_loop
from hotloop.compiler.sorting import lower_argsort
from hotloop.compiler.tasks import Step
from hotloop.compiler.waves import in_waves
from hotloop.ir import reductions
from hotloop.ir.attention import attention, attention_gradients
from hotloop.ir.complex_numbers import PART_OPS
from hotloop.ir.contraction import matrix_product
from hotloop.ir.dtypes import ALL, FLOATS, INTEGERS, DType, bool_, complex64, complex128, float32, float64, int32, int64
from hotloop.ir.elementwise import astype, reinterpret
from hotloop.ir.indexing import combine_rows, last_equal, put_rows, take_rows
from hotloop.ir.sorting import argsort
from hotloop.ir.turns import repeat

_FLOATS = (float32, float64)
_HALVES = tuple(dtype for dtype in FLOATS if dtype.is_half)
_EXACT_IN_FLOAT32 = (*(dtype for dtype in ALL if dtype.bits <= 16), float32)
_LEAST_COUNTING = 4096
_KEPT_ARENA_BYTES, _SMALL_CALLS_BEFORE_SHRINKING = 256 << 20, 1000


def _spread_loops(has_float64: bool, steps: Sequence[Step]) -> None:
    for step in steps:
        if isinstance(step.kernel, LoopKernel):
            spread(step, has_float64)


def gpu_registry(has_library: bool, has_float64: bool = True) -> Registry:
    """A device without float64 still moves it and casts it to float32, which is all that most Python floats need."""
    floats = _FLOATS if has_float64 else (float32,)
    computed = (bool_, *INTEGERS, *floats)
    scheduler = Scheduler(functools.partial(_spread_loops, has_float64), lambda steps, urgent: steps, in_waves)
    registry = Registry(1, scheduler, (ON_PARTS,))
    registry.offer([*BODIES, reinterpret], computed, lower_elementwise)
    for dtypes in [(*computed, *_HALVES)] if has_float64 else [computed, _EXACT_IN_FLOAT32, _FLOATS]:
        registry.offer([astype], dtypes, lower_elementwise)
    registry.offer([reductions.sum_, reductions.prod, reductions.max_, reductions.min_], computed, lower_reduction)
    # Running totals of floats are kept in float64.
    scanned = computed if has_float64 else (bool_, *INTEGERS)
    registry.offer([reductions.cumulative_sum, reductions.cumulative_prod], scanned, lower_scan)
    registry.offer([matrix_product], floats, functools.partial(lower_product, has_library))
    registry.offer([matrix_product], INTEGERS, lower_as_reduction)
    registry.offer_composites(
        [attention, attention_gradients],
        lambda types: types[0].dtype in floats and suits_kernel(types),
        lower_attention,
    )
    registry.offer([argsort], (int32, int64), functools.partial(lower_argsort, sort_rows))
    registry.offer([reductions.searchsorted], computed, lower_search)
    registry.offer([repeat], ALL, lower_loop)
    registry.offer(PART_OPS, (*_FLOATS, complex64, complex128), lower_elementwise)
    registry.offer([take_rows], ALL, lower_take)
    registry.offer([put_rows], (*computed, *_HALVES), lower_put)
    registry.offer([combine_rows], computed, lower_put)
    registry.offer([last_equal], INTEGERS, lower_last_equal)
    return registry


class GpuBackend:
    def __init__(self, driver: Driver) -> None:
        self.driver, self.pool, self.store = driver, Pool(driver), KernelStore(driver)
        self.registry = gpu_registry(driver.has_library, driver.has_float64)
        self.sharing: Sharing | None = None
        self.linker: Linker | None = functools.partial(link, self)
        self.graph_room = GraphRoom()
        self._arena: DeviceBuffer | None = None
        self._small_calls = 0
        self._counting: DeviceBuffer | None = None

    def load(self, plan: Plan) -> GpuExecutable:
        return self.pool.making_room(lambda: GpuExecutable(plan, self))

    @functools.cached_property
    def copy_table(self) -> Table:
        return self.pool.making_room(lambda: copy_table(self.store))

    def take_arena(self, size: int) -> DeviceBuffer:
        """Plans run one after another, so they share it. A large one goes once many in a row have needed much less.

        Until it is given back, a plan that interrupts this one gets another.
        """
        held = -1 if self._arena is None else self._arena.size
        self._small_calls = self._small_calls + 1 if held > max(4 * size, _KEPT_ARENA_BYTES) else 0
        if self._arena is None or size > held or self._small_calls > _SMALL_CALLS_BEFORE_SHRINKING:
            self._arena = None
            if held > _KEPT_ARENA_BYTES:
                self.pool.release_spare()
            self._arena = self.pool.take(size)
        arena, self._arena = self._arena, None
        return arena

    def give_back_arena(self, arena: DeviceBuffer) -> None:
        self._arena = arena

    def fits(self, buffer: DeviceBuffer, dtype: DType, size: int) -> bool:
        return buffer.size >= size * dtype.itemsize

    def copy(self, buffer: DeviceBuffer) -> DeviceBuffer:
        driver = self.driver
        result = driver.exclusively(self.pool.take, buffer.size)
        if buffer.size:
            driver.exclusively(driver.copy, result.memory, buffer.memory, buffer.size)
        return result

    def upload(self, array: Array) -> DeviceBuffer:
        return transfers.upload(self.driver, self.pool, array)

    def download(
        self, buffer: DeviceBuffer, dtype: DType, shape: tuple[int, ...], select: Callable[[Array], Array]
    ) -> Array:
        return transfers.download(self.driver, buffer, dtype, shape, select)

    def wait(self) -> None:
        if not self.driver.is_forked:
            self.driver.exclusively(self.driver.wait)

    def counting(self, length: int) -> DeviceBuffer:
        if 8 * length > transfers.MOST_MIRRORED_BYTES:
            return self.upload(np.arange(length, dtype=np.int64))
        buffer = self._counting
        if buffer is None or buffer.size < 8 * length:
            buffer = self._counting = self.upload(np.arange(max(_LEAST_COUNTING, power_of_two(length)), dtype=np.int64))
        return buffer


def open_gpu(kind: str, number: int) -> GpuBackend:
    """Raises `NoDevice` past the last device of the kind, which is how they are counted."""
    try:
        if kind == "cuda":
            from hotloop.backends.gpu.cuda import CudaDriver

            backend = GpuBackend(driver := CudaDriver(number))
            backend.sharing = CudaSharing(driver, backend.pool)
            return backend
        from hotloop.backends.gpu.opencl import OpenClDriver

        return GpuBackend(OpenClDriver(number))
    except ModuleNotFoundError as error:
        raise ImportError(f"the device {kind!r} needs {error.name}; install the extra hotloop[{kind}]") from None

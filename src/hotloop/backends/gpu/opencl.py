"""The OpenCL driver, on pyopencl."""

from __future__ import annotations

import contextlib
import struct
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from hotloop.backends.gpu.driver import Enqueue, EnqueueProduct, Grid, Memory
from hotloop.backends.gpu.exclusion import Exclusion
from hotloop.backends.gpu.matmul_lowering import LibraryProduct
from hotloop.backends.gpu.prelude import GROUP_SIZE, OPENCL, OPENCL_WITHOUT_FLOAT64
from hotloop.backends.gpu.source import KernelText, program
from hotloop.backends.interface import NoDevice
from hotloop.backends.reference.kernels import Array

_KERNELS_IN_A_PROGRAM = 16
"""Most of the time to compile a small program goes on the language's own headers."""
_NO_ROOM = (
    cl.status_code.INVALID_BUFFER_SIZE,
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


def _device(number: int) -> cl.Device:
    """GPUs come first, so "opencl" names one if there is any."""
    platforms, devices = list[cl.Platform](), list[cl.Device]()
    with contextlib.suppress(cl.Error):
        platforms = cl.get_platforms()
    for platform in platforms:
        # A vendor's driver may be installed without its hardware.
        with contextlib.suppress(cl.Error):
            devices += platform.get_devices()
    if not devices:
        raise NoDevice(
            "no OpenCL device was found; install your GPU vendor's OpenCL driver, or to run on the processor, PoCL "
            "(pocl-opencl-icd on Debian)"
        )
    if number >= len(devices):
        raise NoDevice(f"there is no OpenCL device {number}; the last is {len(devices) - 1}")
    return sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)[number]


def _has_float64(device: cl.Device) -> bool:
    return "cl_khr_fp64" in device.extensions


class OpenClDriver(Exclusion):
    has_library = False

    def __init__(self, number: int) -> None:
        super().__init__()
        device = _device(number)
        self.name: str = device.name
        if (most := device.max_work_group_size) < GROUP_SIZE:
            raise RuntimeError(f"{self.name} runs groups of at most {most} threads, and Hotloop needs {GROUP_SIZE}")
        try:
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        except cl.Error as error:
            kind = MemoryError if isinstance(error, cl.MemoryError) else RuntimeError
            raise kind(f"{self.name} could not be opened: {error}") from None
        self.has_float64 = _has_float64(device)
        self._prelude = OPENCL if self.has_float64 else OPENCL_WITHOUT_FLOAT64
        self._writes: list[cl.Event] = []
        """Each keeps its source alive, and would wait for the queue if it were dropped unfinished."""
        rounds_exactly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds_exactly)]

    def allocate(self, size: int) -> Memory:
        try:
            memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            # A buffer otherwise gets its memory at its first use, in the middle of a plan.
            cl.enqueue_migrate_mem_objects(self._queue, [memory], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error as error:
            raise MemoryError() if error.code in _NO_ROOM else error from None
        return memory

    def free(self, memory: Memory) -> None:
        memory.release()

    def addresses(self, memories: Sequence[Memory]) -> Sequence[int]:
        return [0] * len(memories)

    def write(self, memory: Memory, offset: int, source: Array) -> None:
        while self._writes and self._writes[0].command_execution_status <= cl.command_execution_status.COMPLETE:
            del self._writes[0]
        self._writes.append(cl.enqueue_copy(self._queue, memory, source.copy(), dst_offset=offset, is_blocking=False))

    def read(self, memory: Memory, offset: int, target: Array) -> None:
        cl.enqueue_copy(self._queue, target, memory, src_offset=offset)
        self._writes.clear()

    def wait(self) -> None:
        self._queue.finish()

    def copy(self, target: Memory, source: Memory, size: int) -> None:
        cl.enqueue_copy(self._queue, target, source, byte_count=size)

    def build(self, texts: Sequence[KernelText]) -> list[tuple[Any, bool]]:
        """OpenCL drivers keep their own caches. Asking PoCL for a binary to keep in ours triples the time."""
        built: list[tuple[Any, bool]] = []
        for first in range(0, len(texts), _KERNELS_IN_A_PROGRAM):
            kernels = self.exclusively(self._compile, texts[first : first + _KERNELS_IN_A_PROGRAM])
            built += [(kernel, False) for kernel in kernels]
        return built

    def _compile(self, texts: Sequence[KernelText]) -> list[cl.Kernel]:
        compiled = cl.Program(self._context, program(self._prelude, texts)).build(self._options)
        return [cl.Kernel(compiled, f"run{number}") for number in range(len(texts))]

    def prepare(self, table: Memory, words: Array, grids: Sequence[Grid], groups: Sequence[int]) -> Enqueue:
        calls = [
            (x.function, struct.pack("i", n), words[n + 1 : n + 1 + 2 * x.pointers : 2].tolist(), (count * GROUP_SIZE,))
            for x, count in zip(grids, groups)
            for n in x.starts
        ]

        def enqueue(memories: Sequence[Memory]) -> list[Callable[[], Any]]:
            bound: list[Callable[[], Any]] = []
            for kernel, start, bases, threads in calls:
                arguments = (table, start, *[memories[base] for base in bases])
                bound += [partial(kernel.set_arg, position, x) for position, x in enumerate(arguments)]
                bound.append(partial(cl.enqueue_nd_range_kernel, self._queue, kernel, threads, (GROUP_SIZE,)))
            return [*bound, self._queue.flush]

        return enqueue

    def capture(self, enqueue: Enqueue) -> Enqueue:
        return enqueue

    def check(self, statuses: Iterable[Any]) -> None:
        """pyopencl raises its errors itself."""
        deque(statuses, maxlen=0)

    def prepare_product(self, kernel: LibraryProduct, sizes: Sequence[int]) -> EnqueueProduct:
        raise NotImplementedError

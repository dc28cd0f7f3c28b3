"""The CUDA driver, on cuda-bindings."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from cuda.bindings import driver as cu

from hotloop.backends.gpu.cublas import Cublas
from hotloop.backends.gpu.driver import Enqueue, EnqueueProduct, Grid, Memory
from hotloop.backends.gpu.exclusion import Exclusion
from hotloop.backends.gpu.matmul_lowering import LibraryProduct
from hotloop.backends.gpu.nvrtc import Nvrtc
from hotloop.backends.gpu.prelude import GROUP_SIZE
from hotloop.backends.gpu.source import KernelText
from hotloop.backends.interface import NoDevice
from hotloop.backends.reference.kernels import Array

T = TypeVar("T")

_STAGE_BYTES = 8 << 20
_ARGUMENT_TYPES = (ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
_FEWEST_LAUNCHES_IN_A_GRAPH = 3
_MOST_GROUPS = 2**31 - 1
_OLDEST_DRIVER = 13_000
_INSTALL = "install NVIDIA's driver, release 580 or later"
_REASONS = {
    "CUDA_ERROR_OUT_OF_MEMORY": "; its memory is full",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "; it is reserved for another process, or its compute mode forbids any",
}


def checked(result: tuple[Any, ...]) -> Any:
    """The last of what a call gives, which starts with its status."""
    if result[0]:
        kind = MemoryError if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA failed with {result[0].name}{_REASONS.get(result[0].name, '')}")
    return result[-1]


def _device(number: int) -> Any:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:
        raise NoDevice(f"no usable CUDA driver was found; {_INSTALL}") from None
    if status:
        raise NoDevice(f"CUDA could not start ({status.name}); it needs an NVIDIA GPU, and you may have to {_INSTALL}")
    status, count = cu.cuDeviceGetCount()
    if status:
        raise NoDevice(f"CUDA could not count its devices ({status.name})")
    if number >= count:
        raise NoDevice(f"there is no CUDA device {number}; the last is {count - 1}")
    return checked(cu.cuDeviceGet(number))


def _compiler_for(device: Any) -> Nvrtc:
    """The card is checked before the driver, since no newer driver would help one that is too old."""
    attribute = cu.CUdevice_attribute
    major = checked(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = checked(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    compiler = Nvrtc(10 * major + minor)
    if (version := checked(cu.cuDriverGetVersion())) < _OLDEST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise RuntimeError(f"its driver is for CUDA {found}, and Hotloop needs {_OLDEST_DRIVER // 1000}; {_INSTALL}")
    return compiler


class _Stage:
    """Page-locked memory. Only a copy from such memory is sure not to wait for the stream."""

    def __init__(self) -> None:
        self.address: int = checked(cu.cuMemHostAlloc(_STAGE_BYTES, 0))
        self.bytes = np.ctypeslib.as_array((ctypes.c_ubyte * _STAGE_BYTES).from_address(self.address))
        self.used = 0
        self.drained = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


class _Function:
    def __init__(self, handle: Any) -> None:
        self.handle = handle


class CudaDriver(Exclusion):
    has_library = has_float64 = True

    def __init__(self, number: int) -> None:
        super().__init__()
        device, self.number = _device(number), number
        self.name: str = checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self._garbage: list[Callable[[], object]] = []
        try:
            self._open(device)
        except (MemoryError, RuntimeError) as error:
            raise type(error)(f"{self.name} could not be opened: {error}") from None

    def _open(self, device: Any) -> None:
        self._nvrtc = _compiler_for(device)
        # The primary context is the one that other libraries use, so addresses can pass between us.
        self._context = checked(cu.cuDevicePrimaryCtxRetain(device))
        try:
            self.exclusively(self._start_queue)
        except BaseException:
            # A context takes hundreds of megabytes, on a card that may have none to spare.
            cu.cuDevicePrimaryCtxRelease(device)
            raise

    def _start_queue(self) -> None:
        self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._stages = [_Stage(), _Stage()]
        self._landing = _Stage()

    def _in_context(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """Python runs a signal's handler after a native call and never just before, so the two calls always pair up."""
        try:
            cu.cuCtxPushCurrent(self._context)
            return work(*arguments)
        finally:
            cu.cuCtxPopCurrent()

    def destroy_with(self, owner: object, destroy: Callable[[], object]) -> None:
        """A finalizer runs on any thread and outside the context, so it leaves the work to `collect_garbage`."""
        weakref.finalize(owner, self._garbage.append, destroy).atexit = False

    def collect_garbage(self) -> None:
        count = len(self._garbage)
        if count:
            checked(cu.cuCtxSynchronize())
        for _ in range(count):
            self._garbage.pop(0)()

    def allocate(self, size: int) -> Memory:
        self.collect_garbage()
        return int(checked(cu.cuMemAlloc(size)))

    def free(self, memory: Memory) -> None:
        self.wait()
        checked(cu.cuMemFree(memory))

    def addresses(self, memories: Sequence[Memory]) -> Sequence[int]:
        return memories

    def write(self, memory: Memory, offset: int, source: Array) -> None:
        for done in range(0, source.size, _STAGE_BYTES):
            stage, piece = self._stages[0], source[done : done + _STAGE_BYTES]
            if stage.used + piece.size > _STAGE_BYTES:
                checked(cu.cuEventRecord(stage.drained, self.stream))
                checked(cu.cuEventSynchronize(self._stages[1].drained))
                self._stages[1].used = 0
                self._stages.reverse()
                stage = self._stages[0]
            start = stage.used
            stage.used = start + piece.size + 255 & -256
            stage.bytes[start : start + piece.size] = piece
            checked(cu.cuMemcpyHtoDAsync(memory + offset + done, stage.address + start, piece.size, self.stream))

    def read(self, memory: Memory, offset: int, target: Array) -> None:
        for done in range(0, target.size, _STAGE_BYTES):
            size = min(_STAGE_BYTES, target.size - done)
            checked(cu.cuMemcpyDtoHAsync(self._landing.address, memory + offset + done, size, self.stream))
            self.wait()
            target[done : done + size] = self._landing.bytes[:size]

    def wait(self) -> None:
        checked(cu.cuStreamSynchronize(self.stream))

    def copy(self, target: Memory, source: Memory, size: int) -> None:
        checked(cu.cuMemcpyDtoDAsync(target, source, size, self.stream))

    def build(self, texts: Sequence[KernelText]) -> list[tuple[Any, bool]]:
        # NVRTC lets go of the interpreter's lock.
        with ThreadPoolExecutor() as threads:
            codes = list((threads.map if len(texts) > 1 else map)(self._nvrtc.machine_code, texts))
        return [(self.exclusively(self._load, code), was_cached) for code, was_cached in codes]

    def _load(self, code: bytes) -> _Function:
        module = checked(cu.cuModuleLoadData(code))
        function = _Function(checked(cu.cuModuleGetFunction(module, b"run0")))
        self.destroy_with(function, functools.partial(cu.cuModuleUnload, module))
        return function

    def prepare(self, table: Memory, words: Array, grids: Sequence[Grid], groups: Sequence[int]) -> Enqueue:
        if max(groups, default=0) > _MOST_GROUPS:
            raise MemoryError(f"{self.name} cannot hold a tensor that takes {max(groups):,} blocks of threads")
        launches: list[Callable[[], Any]] = []
        rest = (1, GROUP_SIZE, 1, 1, 0, self.stream)
        for (function, start, stride, records, _), count in zip(grids, groups):
            arguments = (table, start, stride), _ARGUMENT_TYPES
            launches.append(functools.partial(cu.cuLaunchKernel, function.handle, count, records, *rest, arguments, 0))
        return lambda memories: launches

    def capture(self, enqueue: Enqueue) -> Enqueue:
        stream, launches = self.stream, enqueue(())
        if len(launches) < _FEWEST_LAUNCHES_IN_A_GRAPH:
            return enqueue
        self.collect_garbage()
        checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            self.check([launch() for launch in launches])
        finally:
            captured = checked(cu.cuStreamEndCapture(stream))
        try:
            graph = checked(cu.cuGraphInstantiate(captured, 0))
        finally:
            cu.cuGraphDestroy(captured)

        replay = functools.partial(cu.cuGraphLaunch, graph, stream)
        self.destroy_with(replay, functools.partial(cu.cuGraphExecDestroy, graph))
        return lambda memories: [replay]

    def check(self, statuses: Iterable[Any]) -> None:
        for status in dict.fromkeys(statuses):
            if status[0] if isinstance(status, tuple) else status:
                reason = status[0].name if isinstance(status, tuple) else f"cuBLAS's status {status}"
                raise RuntimeError(f"a launch on {self.name} failed with {reason}")

    @functools.cached_property
    def _cublas(self) -> Cublas:
        return Cublas(int(self.stream))

    def prepare_product(self, kernel: LibraryProduct, sizes: Sequence[int]) -> EnqueueProduct:
        return self._cublas.prepare(kernel, sizes)

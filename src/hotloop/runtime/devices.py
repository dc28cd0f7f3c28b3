"""The devices by name, and copies between them. Each back end is made on first use, so importing loads none."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import sys
from collections.abc import Callable
from typing import cast

from hotloop.backends.interface import Accelerator, Backend, Buffer
from hotloop.backends.reference.kernels import Array
from hotloop.locks import Lock
from hotloop.runtime.values import HOST, ValueType

_NAME = re.compile(r"(cuda|opencl)(?::(\d+))?")
_BACKENDS: dict[str, Backend] = {}
ACCELERATORS: list[Accelerator] = []
"""Those that have been opened."""
_opening = Lock()


def _open(device: str) -> Backend:
    if device == HOST:
        from hotloop.backends.cpu.backend import CpuBackend
        from hotloop.backends.cpu.llvm import host_target

        return CpuBackend(host_target())
    from hotloop.backends.gpu.backend import open_gpu

    kind, _, number = device.partition(":")
    ACCELERATORS.append(opened := open_gpu(kind, int(number or 0)))
    return opened


def backend(device: str) -> Backend:
    if device not in _BACKENDS:
        with _opening:
            if device not in _BACKENDS:
                _BACKENDS[device] = _open(device)
    return _BACKENDS[device]


def accelerator(device: str) -> Accelerator:
    return cast(Accelerator, _BACKENDS[device])


@functools.cache
def _resolved(device: str) -> str:
    found = _NAME.fullmatch(device)
    if found is None:
        raise ValueError(f"there is no device {device!r}; choose 'cpu', 'cuda', 'opencl', or one like 'cuda:1'")
    kind, number = found[1], int(found[2] or 0)
    name = sys.intern(f"{kind}:{number}" if number else kind)
    backend(name)
    return name


def resolve(device: str | None, default: str = HOST) -> str:
    """The one name of a device, which is opened now so that any trouble is raised at the user's line."""
    if device is None or device == HOST:
        return default if device is None else HOST
    if not isinstance(device, str):
        raise TypeError(f"a device is named by a string, such as 'cpu' or 'cuda', not by {device!r}")
    return _resolved(device)


def available() -> list[str]:
    """Every device that can be opened."""
    names = [HOST]
    for kind in ("cuda", "opencl"):
        with contextlib.suppress(ImportError, RuntimeError):
            for number in itertools.count():
                names.append(resolve(f"{kind}:{number}"))
    return names


def wait() -> None:
    """Until every device has done all that it has been given."""
    for opened in ACCELERATORS:
        opened.wait()


def _whole(array: Array) -> Array:
    return array


def read(buffer: Buffer, type: ValueType, select: Callable[[Array], Array] = _whole) -> Array:
    """The elements on the host, not to be written. With `select`, which takes a view, only its span is copied."""
    if type.device is HOST:
        return select(buffer)
    return accelerator(type.device).download(buffer, type.dtype, type.shape, select)


def moved(buffer: Buffer, source: str, type: ValueType) -> Buffer:
    """A buffer of the source device, as one for a value of the given type."""
    if source is type.device:
        return buffer
    array = buffer if source is HOST else accelerator(source).download(buffer, type.dtype, type.shape, _whole)
    return array.copy() if type.device is HOST else accelerator(type.device).upload(array)


def copied(buffer: Buffer, device: str) -> Buffer:
    """On the host this loads no back end, which the caller may have interrupted in the middle of loading."""
    return buffer.copy() if device is HOST else backend(device).copy(buffer)


def set_num_threads(count: int) -> None:
    """Set how many threads run compiled kernels, the caller's included. Results don't depend on it."""
    from hotloop.backends.cpu import pool

    pool.resize(count)


def get_num_threads() -> int:
    """How many threads run compiled kernels, the caller's included."""
    from hotloop.backends.cpu import pool

    return pool.size()

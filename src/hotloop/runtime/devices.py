"""The devices by name, and copies between them. Each back end is made on first use, so importing loads none."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import cast

from hotloop.backends.flight import wait_for_tail
from hotloop.backends.interface import Accelerator, Backend, Buffer, NoDevice
from hotloop.backends.reference.kernels import Array
from hotloop.locks import Lock
from hotloop.runtime.values import HOST, ValueType

_NAME = re.compile(r"(cuda|opencl)(?::(\d+))?")
_MOST_OF_A_KIND = 256
"""This ends the search if a driver fails alike for every number."""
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


def _name(kind: str, number: int) -> str:
    return sys.intern(f"{kind}:{number}" if number else kind)


@functools.cache
def _resolved(device: str) -> str:
    found = _NAME.fullmatch(device)
    if found is None:
        raise ValueError(f"there is no device {device!r}; choose 'cpu', 'cuda', 'opencl', or one like 'cuda:1'")
    name = _name(found[1], int(found[2] or 0))
    backend(name)
    return name


def resolve(device: str | None, default: str = HOST) -> str:
    """The one name of a device, which is opened now so that any trouble is raised at the user's line."""
    if device is None or device == HOST:
        return default if device is None else HOST
    if not isinstance(device, str):
        raise TypeError(f"a device is named by a string, such as 'cpu' or 'cuda', not by {device!r}")
    return _resolved(device)


def survey() -> dict[str, str | None]:
    """Each device, with the reason if it cannot be opened. A kind that has no device is listed with its reason too."""
    found: dict[str, str | None] = {HOST: None}
    for kind in ("cuda", "opencl"):
        for number in range(_MOST_OF_A_KIND):
            try:
                found[resolve(_name(kind, number))] = None
            except (ImportError, NoDevice) as error:
                found.setdefault(kind, str(error))
                break
            except (MemoryError, RuntimeError) as error:
                found[_name(kind, number)] = str(error)
    return found


def available() -> list[str]:
    """Every device that can be opened."""
    return [name for name, trouble in survey().items() if trouble is None]


def opened_accelerators() -> list[str]:
    return [name for name in list(_BACKENDS) if name != HOST]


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
    wait_for_tail()
    return buffer.copy() if device is HOST else backend(device).copy(buffer)


def set_num_threads(count: int) -> None:
    """Set how many threads run compiled kernels, the caller's included. Results don't depend on it."""
    from hotloop.backends.cpu import pool

    pool.resize(count)


def get_num_threads() -> int:
    """How many threads run compiled kernels, the caller's included."""
    from hotloop.backends.cpu import pool

    return pool.size()

"""Copies of tensors between the host and a device."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from hotloop.backends.counters import COUNTERS
from hotloop.backends.gpu.driver import Driver
from hotloop.backends.gpu.memory import DeviceBuffer, Pool
from hotloop.backends.reference.kernels import Array
from hotloop.ir.dtypes import DType

MOST_MIRRORED_BYTES = 1 << 20
"""A buffer up to this size keeps its copy on the host, so checking a batch's labels or reading twice copies nothing."""


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def upload(driver: Driver, pool: Pool, array: Array) -> DeviceBuffer:
    data = as_bytes(array)
    buffer = driver.exclusively(pool.take, data.size)
    if data.size:
        driver.exclusively(driver.write, buffer.memory, 0, data)
    COUNTERS.transfers += 1
    if data.size <= MOST_MIRRORED_BYTES:
        buffer.host = data.copy()
    return buffer


def mirror(driver: Driver, buffer: DeviceBuffer) -> Array:
    """All of the buffer's bytes, which stay on the host until it is overwritten."""
    if buffer.host is None:
        host = np.empty(buffer.size, np.uint8)
        if buffer.size:
            driver.exclusively(driver.read, buffer.memory, 0, host)
        COUNTERS.transfers += 1
        buffer.host = host
    return buffer.host


def download(
    driver: Driver, buffer: DeviceBuffer, dtype: DType, shape: tuple[int, ...], select: Callable[[Array], Array]
) -> Array:
    if buffer.host is not None or buffer.size <= MOST_MIRRORED_BYTES:
        return select(np.ndarray(shape, dtype.numpy, mirror(driver, buffer)))
    # The system gives this array memory only where it is written.
    host = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    whole = np.ndarray(shape, dtype.numpy, host)
    view = select(whole)
    if view.size and not np.may_share_memory(view, host):
        # The selection takes a copy, which has to be of elements that have arrived.
        return select(download(driver, buffer, dtype, shape, np.asarray))
    if view.size:
        low, high = (bound - host.ctypes.data for bound in np.lib.array_utils.byte_bounds(view))
        driver.exclusively(driver.read, buffer.memory, low, host[low:high])
        COUNTERS.transfers += 1
    return view

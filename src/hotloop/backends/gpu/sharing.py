"""Device memory as other libraries see it under CUDA: plain addresses in the primary context."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from hotloop.backends.gpu.memory import DeviceBuffer, Pool
from hotloop.backends.reference.kernels import Array

if TYPE_CHECKING:
    from hotloop.backends.gpu.cuda import CudaDriver


class _Loan:
    def __init__(self, buffer: DeviceBuffer, is_read_only: bool) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (buffer.size,),
            "data": (buffer.memory, is_read_only),
        }


class CudaSharing:
    def __init__(self, driver: CudaDriver, pool: Pool) -> None:
        self._driver, self._pool = driver, pool
        self.number, self.stream = driver.number, int(driver.stream)

    def lend(self, buffer: DeviceBuffer, is_read_only: bool) -> Array:
        loan = _Loan(buffer, is_read_only)
        self._driver.exclusively(self._driver.collect_garbage)
        self._driver.exclusively(self._driver.wait)
        # The borrower may let go while its own kernels are still running, so the pool gets it back only after them.
        self._driver.destroy_with(loan, lambda: buffer)
        return np.asarray(loan)

    def copy_from(self, address: int, size: int) -> DeviceBuffer:
        driver = self._driver
        buffer = driver.exclusively(self._pool.take, size)
        if size:
            driver.exclusively(driver.copy, buffer.memory, address, size)
        driver.exclusively(driver.wait)
        return buffer

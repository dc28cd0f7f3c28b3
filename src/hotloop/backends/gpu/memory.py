"""Pooled device memory, and the buffers made of it. With one queue, memory can be reused as soon as it is let go."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from hotloop.backends.gpu.driver import Driver, Memory
from hotloop.backends.reference.kernels import Array

T = TypeVar("T")

_LEAST_BYTES = 512
_SPARE_BYTES = 256 << 20


def size_class(size: int) -> int:
    """Eight to an octave, so that changing shapes find their memory again, and waste an eighth at most."""
    step = max(_LEAST_BYTES, 1 << max(0, size.bit_length() - 4))
    return max(1, -(-size // step)) * step


class DeviceBuffer:
    __slots__ = ("_free_list", "host", "memory", "size")

    base = None
    """As for a NumPy array that owns its memory."""

    def __init__(self, memory: Memory, size: int, free_list: list[Memory]) -> None:
        self.memory, self.size, self._free_list = memory, size, free_list
        self.host: Array | None = None
        """The same bytes on the host, if they have been there and are few."""

    def __del__(self) -> None:
        self._free_list.append(self.memory)


class Pool:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._free_lists: dict[int, list[Memory]] = defaultdict(list)
        self.held_bytes = 0
        """What the driver has given, in use or not."""

    @property
    def spare_bytes(self) -> int:
        return sum(size * len(free_list) for size, free_list in self._free_lists.items())

    def take(self, size: int, rounded: int = 0) -> DeviceBuffer:
        """`rounded` is the size's class, if the caller knows it."""
        rounded = rounded or size_class(size)
        free_list = self._free_lists[rounded]
        return DeviceBuffer(free_list.pop() if free_list else self._allocate(rounded), size, free_list)

    def release_spare(self) -> None:
        for size, free_list in self._free_lists.items():
            while free_list:
                self._driver.free(free_list.pop())
                self.held_bytes -= size

    def making_room(self, attempt: Callable[[], T]) -> T:
        """Kernels, graphs and cuBLAS need the device's memory too."""
        try:
            return attempt()
        except MemoryError:
            gc.collect()
            self._driver.exclusively(self.release_spare)
            return attempt()

    def _allocate(self, size: int) -> Memory:
        if self.held_bytes > _SPARE_BYTES and 4 * (self.spare_bytes - _SPARE_BYTES) > 3 * self.held_bytes:
            self.release_spare()
        try:
            memory = self.making_room(lambda: self._driver.allocate(size))
        except MemoryError:
            wanted, held = (f"{count / 2**20:,.0f} MiB" for count in (size, self.held_bytes))
            raise MemoryError(f"{self._driver.name} cannot give {wanted} more; Hotloop holds {held} there") from None
        self.held_bytes += size
        return memory

"""What the GPU back end asks of CUDA or OpenCL."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from hotloop.backends.gpu.matmul_lowering import LibraryProduct
from hotloop.backends.gpu.source import KernelText
from hotloop.backends.reference.kernels import Array

T = TypeVar("T")

Memory: TypeAlias = Any
"""One allocation: an address under CUDA, a buffer object under OpenCL."""
Enqueue: TypeAlias = Callable[[Sequence[Memory]], list[Callable[[], Any]]]
"""Given the memory that each base of its plan stands for, gives the calls that start some work.

They are native functions with their arguments bound, so a signal's handler cannot run between one's start and its work.
"""
EnqueueProduct: TypeAlias = Callable[[Sequence[tuple[Memory, int]]], list[Callable[[], Any]]]
"""The same for a library's product, given the memory and the offset in bytes of each operand and of the result."""


class Grid(NamedTuple):
    """One kernel, for records that lie `stride` words apart in the table."""

    function: Any
    start: int
    stride: int
    records: int
    pointers: int
    """In each record."""

    @property
    def starts(self) -> range:
        return range(self.start, self.start + self.records * self.stride, self.stride)


class Driver(Protocol):
    """One device, with one queue. Work runs in the order it is given, and only `read` and `wait` wait for it.

    Every method but `build` is called within `exclusively`.
    """

    name: str
    has_library: bool
    has_float64: bool
    is_forked: bool

    def exclusively(self, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work` with the device to itself. The thread is left as it was found, even by Ctrl-C."""

    def allocate(self, size: int) -> Memory:
        """Raises MemoryError."""

    def free(self, memory: Memory) -> None: ...

    def addresses(self, memories: Sequence[Memory]) -> Sequence[int]:
        """What the table holds for these bases."""

    def write(self, memory: Memory, offset: int, source: Array) -> None:
        """`source` is a vector of bytes, which may change as soon as this returns."""

    def read(self, memory: Memory, offset: int, target: Array) -> None: ...

    def wait(self) -> None: ...

    def copy(self, target: Memory, source: Memory, size: int) -> None: ...

    def build(self, texts: Sequence[KernelText]) -> list[tuple[Any, bool]]:
        """Each kernel's function, and whether it came from our disk cache."""

    def prepare(self, table: Memory, words: Array, grids: Sequence[Grid], groups: Sequence[int]) -> Enqueue:
        """Each grid gets so many groups for each of its records. The table's bases stay as `words` has them."""

    def capture(self, enqueue: Enqueue) -> Enqueue:
        """The same launches in one call, if the driver can do that. It costs as much as making them several times."""

    def check(self, statuses: Iterable[Any]) -> None:
        """Raises RuntimeError if any of those calls gave an error.

        Drawing a status may make its call. So all are drawn in native code, and a long loop's do not pile up.
        """

    def prepare_product(self, kernel: LibraryProduct, sizes: Sequence[int]) -> EnqueueProduct: ...

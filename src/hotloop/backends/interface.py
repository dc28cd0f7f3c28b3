"""What the runtime asks of a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from hotloop.backends.reference.kernels import Array
from hotloop.compiler.plan import Plan
from hotloop.compiler.registry import Registry
from hotloop.compiler.tasks import Step
from hotloop.ir.dtypes import DType
from hotloop.ir.sizes import Size

Buffer: TypeAlias = Any
"""A device's array. On the CPU it is a C-contiguous NumPy array."""
Shapes: TypeAlias = Sequence[tuple[int, ...]]


def getter(positions: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `itemgetter`, but it always gives a tuple."""
    if len(positions) == 1:
        (position,) = positions
        return lambda items: (items[position],)
    return itemgetter(*positions) if positions else lambda items: ()


class SizedWords:
    """A table of 64-bit words, some of which are known only when sizes are bound."""

    def __init__(self, words: Sequence[Size]) -> None:
        self._template = np.array([word if isinstance(word, int) else 0 for word in words], np.int64)
        varying = {position: word for position, word in enumerate(words) if not isinstance(word, int)}
        numbering = {size: number for number, size in enumerate(dict.fromkeys(varying.values()))}
        self.sizes: list[Size] = list(numbering)
        self._positions = np.array(list(varying), np.intp)
        self._sources = np.array([numbering[size] for size in varying.values()], np.intp)

    def filled(self, values: Sequence[int]) -> Array:
        """Takes a value for each of `sizes`."""
        table = self._template.copy()
        table[self._positions] = np.array(values, np.int64)[self._sources]
        return table


class NoDevice(RuntimeError):
    """There is no device of that kind and number, nor any with a higher number."""


class InputsLost(RuntimeError):
    """A device failed in a plan that may already have overwritten its inputs."""


class Runner(Protocol):
    arena_bytes: int

    def read_clocks(self) -> list[tuple[Step, float]]:
        """The seconds that each step has taken in timed runs since this was last asked, if the device can tell."""

    def __call__(self, inputs: list[Buffer], numbers: Sequence[float], outputs: list[Buffer], is_timed: bool) -> None:
        """Run a plan at fixed sizes, and add its results to `outputs`.

        Signal handlers and Ctrl-C come between bytecodes, so none runs from the first overwriting of an input until the
        results have been added.
        """


class Executable(Protocol):
    """A plan whose kernels are loaded."""

    sizes: list[Size]
    """What it needs to know in order to run."""

    def bind(self, values: Sequence[int], input_shapes: Shapes, output_shapes: Shapes) -> Runner: ...

    def routine(self, values: Sequence[int]) -> Any:
        """The plan at fixed sizes, for the device's linker."""


class Signature(NamedTuple):
    """How a runner's buffers and numbers are passed. Its buffers are the inputs, and then the outputs that are new."""

    output_positions: Sequence[int]
    output_dtypes: Sequence[DType]
    number_format: str
    late_positions: Sequence[int] | None = None
    """The buffers that the plan's tail writes, if it has one."""


IN_ARENA = -1


class Invocation(NamedTuple):
    """One call in a linked trace."""

    routine: Any
    """Or a number of bytes, to copy from the first buffer to the second."""
    places: list[int]
    """For each of its buffers: the position of one of the trace's, or `IN_ARENA`, and then an offset in bytes."""
    numbers: int
    """Where its numbers begin among the trace's, in bytes."""


Linker: TypeAlias = Callable[[Sequence[Invocation], int, Signature, Shapes, Shapes], Runner]
"""Takes also the bytes of the arena that the invocations use, and the shapes of the inputs and the outputs."""


class Backend(Protocol):
    @property
    def registry(self) -> Registry: ...

    @property
    def linker(self) -> Linker | None: ...

    def load(self, plan: Plan) -> Executable: ...

    def copy(self, buffer: Buffer) -> Buffer:
        """A copy for a plan to overwrite, placed as suits the device."""

    def fits(self, buffer: Buffer, dtype: DType, size: int) -> bool:
        """Whether kernels may take the buffer for `size` consecutive elements of the dtype."""


class Sharing(Protocol):
    """How a CUDA device passes memory to and from other libraries."""

    number: int
    stream: int

    def lend(self, buffer: Buffer, is_read_only: bool) -> Array:
        """The finished bytes, as an array at the device's address. The host must never read it."""

    def copy_from(self, address: int, size: int) -> Buffer:
        """The source may be freed as soon as this returns."""


class Accelerator(Backend, Protocol):
    """A device with memory of its own."""

    @property
    def sharing(self) -> Sharing | None: ...

    def upload(self, array: Array) -> Buffer:
        """The array may change as soon as this returns."""

    def download(self, buffer: Buffer, dtype: DType, shape: tuple[int, ...], select: Callable[[Array], Array]) -> Array:
        """The view that `select` takes of the buffer's elements."""

    def counting(self, length: int) -> Buffer:
        """0, 1, 2... in int64, from a buffer that is uploaded once and may be longer."""

    def wait(self) -> None:
        """Until all that it has been given is done."""

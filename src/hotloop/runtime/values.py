"""Immutable values, their interned types, and where their gradients go."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from hotloop.backends.interface import Buffer
from hotloop.caches import remember
from hotloop.ir.dtypes import DType, bool_, float64, int64
from hotloop.ir.types import Type

if TYPE_CHECKING:
    from hotloop.runtime.tape import TapeNode
    from hotloop.runtime.trace import Trace

HOST = "cpu"
"""Names of devices are interned, so they compare by identity."""

AGES = itertools.count()
"""Numbers leaves and the nodes of the tape in the order in which they are made."""

MOST_AXES = 32
MOST_BYTES = 1 << 60


class MixedDevices(ValueError):
    """Tensors that must be on one device are on two."""


class ValueType:
    """Interned, so that the recorder's look-ups hash addresses. `tracked` says that a gradient is wanted.

    A type also stands in for a value whose shape is needed and whose elements are not, hence `type`, `data`, `origin`.
    """

    __slots__ = (
        *("device", "dtype", "kind", "nbytes", "plain", "shape", "size", "tracked", "twin"),
        *("data", "origin", "type"),
    )
    twin: ValueType
    """The same type with `tracked` the other way."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], device: str, tracked: bool, weak: bool = False) -> None:
        self.dtype, self.shape, self.device, self.tracked = dtype, shape, device, tracked
        self.plain = Type(dtype, shape, weak)
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.kind = (dtype, device, weak, tuple([min(size, 2) for size in shape]))
        """All that generated code may rely on: dtype, device, rank, and which axes have no element or one."""
        self.type, self.data, self.origin = self, None, None

    def with_tracking(self, tracked: bool) -> ValueType:
        return self if self.tracked is tracked else self.twin

    def __repr__(self) -> str:
        return repr(self.plain)


_TYPES: dict[tuple[DType, tuple[int, ...], str], ValueType] = {}
"""Forgetting these is safe: two equal types cost only a miss in the memo."""


def value_type(dtype: DType, shape: tuple[int, ...], device: str = HOST) -> ValueType:
    found = _TYPES.get((dtype, shape, device))
    if found is None:
        found = ValueType(dtype, shape, device, False)
        if len(shape) > MOST_AXES:
            raise ValueError(f"a tensor has at most {MOST_AXES} axes, not {len(shape)}")
        if math.prod(filter(None, shape)) * dtype.itemsize > MOST_BYTES:
            raise ValueError(f"shape {shape} is too large: a tensor holds at most 2**60 bytes")
        found.twin = ValueType(dtype, shape, device, True)
        found.twin.twin = found
        remember(_TYPES, (dtype, shape, device), found)
    return found


class Draw(int):
    """Where a draw of `count` random numbers starts. A replayed recording has to draw afresh, so it is told apart."""

    count: int


NUMBER_TYPES: dict[type, ValueType] = {
    python_type: ValueType(dtype, (), HOST, False, weak=True)
    for python_type, dtype in ((bool, bool_), (int, int64), (Draw, int64), (float, float64))
}


class Value:
    """Either computed, with `data`, or pending in register `register` of `trace`.

    A tracked value has an origin, unless its history is the pending trace itself.
    """

    __slots__ = ("data", "joined_along", "marks", "origin", "prepared", "register", "trace", "type")
    type: ValueType
    data: Buffer
    origin: Origin | None
    trace: Trace | None
    register: int
    marks: frozenset[tuple[int | None, int]]
    """Set only by `mark_dynamic`: lengths that will vary, each with its axis unless it is a view's."""
    joined_along: int
    """Set only on a result of `concat`, which may be about to grow again."""
    prepared: dict[Hashable, Buffer] | None
    """Set only on a value that inference has read: its elements in the layouts that kernels want, such as panels."""

    any_marked: ClassVar[bool] = False


def new_value(type: ValueType, data: Buffer, origin: Origin | None = None) -> Value:
    """A value in no trace. The class has no `__init__`, which would double the recorder's cost of making one."""
    value = Value()
    value.type = type
    value.data = data
    value.origin = origin
    value.trace = None
    return value


Hook: TypeAlias = Callable[[Value], Value]


class Leaf:
    """Where the gradient of a user's own tensor collects. It outlives the values that the tensor takes."""

    __slots__ = ("age", "grad", "hooks", "is_frozen", "view_hooks")

    def __init__(self) -> None:
        self.age = next(AGES)
        self.grad: Any = None
        self.hooks: list[Hook] = []
        self.view_hooks: list[object] = []
        self.is_frozen = False


Origin: TypeAlias = "Leaf | tuple[TapeNode, int]"
OperandType: TypeAlias = ValueType | tuple[int, ...]

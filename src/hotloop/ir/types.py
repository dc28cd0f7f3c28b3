"""The type of a value, and the shape arithmetic that type rules share."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from hotloop.ir.dtypes import DType
from hotloop.ir.sizes import Shape, Size, hints, must_equal, product

Axes: TypeAlias = "int | tuple[int, ...] | None"


class Type(NamedTuple):
    dtype: DType
    shape: Shape
    weak: bool = False
    """True for a Python number, which takes the dtype of the tensor that it meets."""

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def broadcast_shapes(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len)
    result = list(longest)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and not must_equal(result[axis], size):
                raise ValueError(f"shapes {' and '.join(str(hints(shape)) for shape in shapes)} do not broadcast")
    return tuple(result)


def same_shape(left: Shape, right: Shape) -> bool:
    """For an op that demands equal shapes: whether they are."""
    return len(left) == len(right) and all(map(must_equal, left, right))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or must_equal(size, wanted) for size, wanted in pairs)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise AxisError(f"axis {axis} is out of range for {rank} dimensions")
    return operator.index(axis) % rank


def normalize_axes(axes: Axes | Iterable[int], rank: int) -> tuple[int, ...]:
    """The axes counted from zero, in the order given. None means all."""
    if axes is None:
        return tuple(range(rank))
    normal = tuple(normalize_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else (axes,)))
    if len(set(normal)) < len(normal):
        raise ValueError(f"axes {axes} name one axis twice")
    return normal


class AxisError(ValueError, IndexError):
    """An axis that the tensor doesn't have. Like NumPy's, it is both kinds of error."""

"""Element types and how they promote."""

from __future__ import annotations

from typing import Any

import numpy as np


class DType:
    """An element type. There is one instance of each, so dtypes compare by identity."""

    __slots__ = ("is_bool", "is_float", "is_integer", "is_signed", "itemsize", "name", "numpy")

    def __init__(self, name: str) -> None:
        self.name = name
        self.numpy: np.dtype[Any] = np.dtype(name)
        self.itemsize = self.numpy.itemsize
        self.is_bool = self.numpy.kind == "b"
        self.is_float = self.numpy.kind == "f"
        self.is_integer = self.numpy.kind in "iu"
        self.is_signed = self.numpy.kind in "if"

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def lowest(self) -> float:
        return -np.inf if self.is_float else False if self.is_bool else int(np.iinfo(self.numpy).min)

    @property
    def highest(self) -> float:
        return np.inf if self.is_float else True if self.is_bool else int(np.iinfo(self.numpy).max)

    def convert(self, number: float) -> float:
        """The Python number that a cast to this type gives. Integers wrap around."""
        if self.is_integer and isinstance(number, int):
            return (number - int(self.lowest)) % (1 << self.bits) + int(self.lowest)
        with np.errstate(all="ignore"):
            converted: float = np.array(number).astype(self.numpy).item()
        return converted

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


bool_ = DType("bool")
int8, int16, int32, int64 = DType("int8"), DType("int16"), DType("int32"), DType("int64")
uint8, uint16, uint32, uint64 = DType("uint8"), DType("uint16"), DType("uint32"), DType("uint64")
float16, float32, float64 = DType("float16"), DType("float32"), DType("float64")

INTEGERS = (int8, uint8, int16, uint16, int32, uint32, int64, uint64)
FLOATS = (float16, float32, float64)
ALL = (bool_, *INTEGERS, *FLOATS)
FROM_NUMPY = {dtype.numpy: dtype for dtype in ALL}


def as_dtype(spelling: Any) -> DType:
    """The dtype meant by one of ours, a NumPy dtype or a name."""
    if isinstance(spelling, DType):
        return spelling
    dtype = FROM_NUMPY.get(np.dtype(spelling).newbyteorder("="))
    if dtype is None:
        raise TypeError(f"dtype {np.dtype(spelling)} is not supported; choose from {', '.join(map(str, ALL))}")
    return dtype


def promote(left: DType, right: DType) -> DType:
    """The Array API's promotion, extended so that a float type wins over any integer or bool."""
    if left.is_float != right.is_float:
        return left if left.is_float else right
    promoted = FROM_NUMPY[np.promote_types(left.numpy, right.numpy)]
    if promoted.is_float and not left.is_float:
        raise TypeError(f"no integer dtype holds both {left} and {right}; convert one with astype")
    return promoted


def promote_with_number(dtype: DType, number: DType) -> DType:
    """A Python number never widens a tensor; one of a higher kind gives that kind's default dtype."""
    if number.is_float and not dtype.is_float:
        return float32
    return int64 if number.is_integer and dtype.is_bool else dtype


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether `wide` is of the same kind as `narrow` and represents all its values."""
    return wide.is_float == narrow.is_float and bool(np.can_cast(narrow.numpy, wide.numpy, "safe"))

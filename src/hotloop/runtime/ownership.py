"""Asks CPython's reference counts who still holds a value or a buffer.

The counting is done inside `map`, which is fast, and adds the same number of references in every version of Python.
"""

from __future__ import annotations

from operator import attrgetter
from sys import getrefcount
from typing import Any

import numpy as np

from hotloop.backends.interface import Buffer
from hotloop.compiler.placement import ALIGNMENT
from hotloop.runtime.values import Value

_data_of, _base_of = attrgetter("data"), attrgetter("base")
_is_array = np.ndarray.__instancecheck__

(_TUPLE_AND_ONE_MORE,) = map(getrefcount, tuple(_probe := [object()]))
"""The count of an item of a tuple that one other place refers to."""


def holders(values: tuple[Value, ...]) -> list[int]:
    """For each value, how many places refer to it besides this tuple and its trace's entries."""
    return [count - _TUPLE_AND_ONE_MORE for count in tuple(map(getrefcount, values))]


def most_holders(values: tuple[Value, ...]) -> int:
    return max(map(getrefcount, values)) - _TUPLE_AND_ONE_MORE if values else 0


def own_their_memory(values: tuple[Value, ...]) -> bool:
    """Whether no other value, and no NumPy array that users hold, shares the memory of any of these."""
    buffers = tuple(map(_data_of, values))
    bases = tuple(filter(_is_array, map(_base_of, buffers)))
    return most_holders(buffers) == 0 and most_holders(bases) == 0


def own_buffer(array: Any) -> Buffer:
    """A NumPy result as a buffer: contiguous, and pinning no more memory than its own."""
    if array.__class__ is not np.ndarray:
        return np.array(array)
    base = array.base
    is_tight = base is None or (base.__class__ is np.ndarray and base.nbytes <= array.nbytes + ALIGNMENT)
    return array if is_tight and array.flags.c_contiguous and array.flags.writeable else np.array(array, order="C")

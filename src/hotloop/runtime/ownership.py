"""Asks CPython's reference counts who still holds a value or a buffer.

Each baseline is measured by the very code that later compares against it, since interpreters differ in how many
references a call adds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from sys import getrefcount
from typing import Any

import numpy as np

from hotloop.backends.interface import Buffer
from hotloop.runtime.values import Value


def _counts(values: tuple[Any, ...]) -> Iterable[int]:
    return map(getrefcount, values)


def _counts_of_input(value: Any) -> tuple[int, int, int]:
    data = value.data
    return getrefcount(value), getrefcount(data), 0 if data.base is None else getrefcount(data.base)


def _input_counts(entries: list[Any], registers: Sequence[int]) -> list[tuple[int, int, int]]:
    return [_counts_of_input(entries[register]) for register in registers]


def _baselines() -> tuple[int, tuple[int, int, int]]:
    entries = [Value(None, np.empty(1)[:])]  # type: ignore[arg-type]
    return max(_counts(tuple(entries))), _input_counts(entries, [0])[0]


_ONLY_IN_TRACE, _SOLE_OWNER = _baselines()
_DISPOSABLE = (_SOLE_OWNER, (*_SOLE_OWNER[:2], 0))


def any_held(values: tuple[Value, ...]) -> bool:
    """Whether anything but their trace and this tuple refers to any of the values."""
    return max(_counts(values), default=0) > _ONLY_IN_TRACE


def held(values: tuple[Value, ...]) -> list[bool]:
    return [count > _ONLY_IN_TRACE for count in _counts(values)]


def unshared(inputs: dict[Value, int]) -> list[Value]:
    """The inputs that only their trace refers to: by its entries, and by this dictionary."""
    values = tuple(inputs)
    counts = list(_counts(values))
    return [value for value, count in zip(values, counts, strict=True) if count <= _ONLY_IN_TRACE + 1]


def disposable(entries: list[Any], registers: Sequence[int]) -> list[bool]:
    """For each input, whether only `entries` can reach its memory."""
    return [counts in _DISPOSABLE for counts in _input_counts(entries, registers)]


def own_buffer(array: Any) -> Buffer:
    """A NumPy result as a buffer: contiguous, and pinning no more memory than its own."""
    if array.__class__ is not np.ndarray:
        return np.array(array)
    base = array.base
    is_tight = base is None or (base.__class__ is np.ndarray and base.nbytes == array.nbytes)
    return array if is_tight and array.flags.c_contiguous and array.flags.writeable else np.array(array, order="C")

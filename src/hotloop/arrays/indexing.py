"""NumPy's indexing, for reads and writes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hotloop.arrays.conversion import adopt, as_number, asarray, beside, number_for, value_of
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.views import ViewStep, slice_step
from hotloop.arrays.writing import write
from hotloop.ir.composites import fill
from hotloop.ir.dtypes import int64
from hotloop.ir.elementwise import where
from hotloop.ir.indexing import REDUCTIONS, axis_positions, check_indices, gather, scatter
from hotloop.ir.indexing import scatter_reduce as scatter_reduce_op
from hotloop.ir.movement import broadcast_to, update_slice
from hotloop.ir.types import normalize_axis
from hotloop.runtime.recorder import record, record_fallible, record_unary
from hotloop.runtime.state import is_grad_enabled
from hotloop.runtime.values import MixedDevices, Value


def are_below(indices: Tensor, limit: int) -> bool:
    """Whether the indices are computed, and all from 0 up to the limit."""
    if not indices._is_computed() or not indices.dtype.is_integer:
        return False
    # Seen as unsigned, a negative index is huge. `argmax` has a fifth of the overhead of `max`.
    elements = indices._elements()
    unsigned = elements.view(np.uint64) if elements.itemsize == 8 else elements.astype(np.uint64)
    return not unsigned.size or unsigned.item(unsigned.argmax()) < limit


def checked_indices(indices: Tensor, low: int, high: int, name: str, ignored: int | None = None) -> Value:
    """Raises now if the indices are computed, and otherwise records a check that runs first in the flush."""
    if not indices.dtype.is_integer:
        raise IndexError(f"{name}: indices must be integers, not {indices.dtype}")
    value = value_of(indices)
    if not indices._is_computed() and high:
        return record_fallible(check_indices, (value, low, high, 0 if ignored is None else ignored), (name,))[0]
    if not are_below(indices, high):
        elements = indices._elements()
        bad = elements[((elements < low) | (elements >= high)) & (elements != ignored)]
        if bad.size:
            raise IndexError(f"{name}: index {bad[0]} is out of range for length {high}")
    return value


class _Index(NamedTuple):
    """A basic index, then integer arrays along some axes of its result."""

    step: ViewStep
    arrays: list[Value]
    axes: tuple[int, ...]
    position: int


def _normalized(part: Any, device: str) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if isinstance(part, int | np.integer) and not isinstance(part, bool):
        return int(part)
    if not isinstance(part, Tensor | np.ndarray | np.bool_ | list | tuple | range | bool):
        raise IndexError(f"an index is made of integers, slices, None, ... and integer or bool arrays, not {part!r}")
    array = beside(part, device)
    return array if array.size or hasattr(part, "dtype") else array.astype(int64)


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype.is_bool:
        return part.ndim
    return int(part is not None and part is not ...)


def _parse(x: Tensor, key: Any) -> _Index:
    device = x.device
    parts = [_normalized(part, device) for part in (key if isinstance(key, tuple) else (key,))]
    if not any(isinstance(part, Tensor) for part in parts):
        return _Index(slice_step(x._layout(), parts), [], (), 0)
    basic: list[Any] = []
    arrays: dict[int, Tensor] = {}
    masks: list[tuple[int, tuple[int, ...]]] = []
    axis, starts = 0, []
    for part in parts:
        starts.append(axis)
        if not isinstance(part, Tensor):
            basic.append(part)
            axis += x.ndim - sum(map(_axes_taken, parts)) if part is ... else not isinstance(part, int)
            continue
        indices = [part]
        if part.dtype.is_bool:
            masks.append((axis, part.shape or (1,)))
            indices = [
                adopt(found.astype(np.int64), part.device) for found in np.atleast_1d(part._elements()).nonzero()
            ]
        basic += [slice(None) if _axes_taken(part) else None] * len(indices)
        arrays.update(enumerate(indices, axis))
        axis += len(indices)
    step = slice_step(x._layout(), basic)
    for start, shape in masks:
        # The standard lets an empty axis of a mask stand for one of any length.
        if any(size not in (0, length) for size, length in zip(shape, step.shape[start:])):
            raise IndexError(f"a mask of shape {shape} does not match the tensor of shape {x.shape}")
    # As in NumPy, the arrays' axes stay in place if the arrays and integers stand together, and otherwise go first.
    advanced = [position for position, part in enumerate(parts) if isinstance(part, Tensor | int)]
    together = advanced[-1] - advanced[0] == len(advanced) - 1
    values = [checked_indices(array, -step.shape[n], step.shape[n], "index") for n, array in arrays.items()]
    return _Index(step, values, tuple(arrays), starts[advanced[0]] if together else 0)


def select(x: Tensor, key: Any) -> Tensor:
    if key.__class__ is Tensor and key.dtype.is_integer and (shape := x.shape):
        # The commonest index array needs none of the parsing.
        rows = checked_indices(key, -shape[0], shape[0], "index")
        return wrap(record(gather, (value_of(x), rows), ((0,), 0)))
    step, arrays, axes, position = _parse(x, key)
    view = x._view(step)
    return wrap(record(gather, (value_of(view), *arrays), (axes, position))) if arrays else view


def _written(values: Any, x: Tensor, rank: int) -> Value | float:
    number = as_number(values)
    if number is not None:
        return number_for(number, x.dtype)
    tensor = beside(values, x.device, x.dtype)
    extra = tensor.ndim - rank
    return value_of(tensor.reshape(tensor.shape[extra:]) if extra > 0 and set(tensor.shape[:extra]) == {1} else tensor)


def assign(x: Tensor, key: Any, values: Any) -> None:
    dtype = x.dtype
    if isinstance(key, Tensor) and key.dtype.is_bool and key.shape == x.shape and as_number(values) is not None:
        # No positions are needed, so the mask can stay pending.
        filler = record(fill.on(x.device), (_written(values, x, 0), ()), (dtype,))
        write(x, record(where, (value_of(key), filler, value_of(x))))
        return
    index = _parse(x, key)
    if index.arrays:
        _scatter_into(x, index, values, accumulate=False)
    else:
        assign_slice(x, index.step, values)


def add_at(x: Tensor, key: Any, values: Any) -> None:
    """`x[key] += values` for a key with arrays, where repeated positions add up."""
    _scatter_into(x, _parse(x, key), values, accumulate=True)


def _scatter_into(x: Tensor, index: _Index, values: Any, accumulate: bool) -> None:
    step, arrays, axes, position = index
    view = x._view(step)
    rank = view.ndim - len(axes) + max(len(array.type.shape) for array in arrays)
    write(view, record(scatter, (value_of(view), _written(values, x, rank), *arrays), (axes, position, accumulate)))


def assign_slice(x: Tensor, step: ViewStep, values: Any) -> None:
    type, new = x._root().type, values
    if values.__class__ is Tensor and values._value is None:
        # Python ends `x[key] += y` by assigning the view, which has been written through, to itself.
        if values._step is step and values._base is x and values._gate is is_grad_enabled():
            return
    elif values.__class__ is Tensor:
        new = values._value
    if new.__class__ is not Value or new.type.shape != step.shape:
        new = values if values.__class__ is float and type.dtype.is_float else _written(values, x, len(step.shape))
    if new.__class__ is not Value:
        new = record(fill.on(type.device), (new, step.shape), (type.dtype,))
    elif new.type.device is not type.device:
        raise MixedDevices(f"cannot write a tensor on {new.type.device} to one on {type.device}; use to_device")
    elif new.type.shape != step.shape or new.type.dtype is not type.dtype:
        new = record(fill, (new, step.shape), (type.dtype,))
    write(x, record(update_slice, (x._value or x._read(), new, step.sizes), step.attributes))


class Places(NamedTuple):
    """Index arrays for some axes of a tensor, and where their own axes stand among the others."""

    arrays: list[Value]
    axes: tuple[int, ...]
    position: int


def _unrepeated(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Undo a broadcast along the axes that follow `axis`, where broadcasting against `x` will do the same."""
    if indices._value is None and indices._step.op is broadcast_to and indices._base.ndim == x.ndim:
        given, whole = indices._base.shape, indices.shape
        if given[: axis + 1] == whole[: axis + 1] and whole[axis + 1 :] == x.shape[axis + 1 :]:
            return indices._base
    return indices


def places_along_axis(x: Tensor, indices: Tensor, axis: int, name: str, wraps: bool = True) -> Places:
    """Last axes along which the indices don't change are left unindexed, so that kernels move whole rows.

    Without `wraps`, a negative index is out of range.
    """
    indices, shape = beside(indices, x.device), x.shape
    if indices.ndim != len(shape):
        raise ValueError(f"{name}: indices of shape {indices.shape} for a tensor of shape {shape}")
    axis, rank = normalize_axis(axis, len(shape)), len(shape)
    indices = _unrepeated(indices, x, axis)
    while rank > axis + 1 and indices.shape[rank - 1] == 1:
        rank -= 1
    if rank < len(shape):
        indices = indices.reshape(indices.shape[:rank])
    arrays = [
        checked_indices(indices, -size * wraps, size, name)
        if n == axis
        else record_unary(axis_positions, value_of(x), (n, rank))
        for n, size in enumerate(shape[:rank])
    ]
    return Places(arrays, tuple(range(rank)), 0)


def places_of_slices(x: Tensor, indices: Tensor, axis: int, name: str, wraps: bool = True) -> Places:
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    return Places([checked_indices(beside(indices, x.device), -length * wraps, length, name)], (axis,), axis)


def gathered(x: Tensor, places: Places) -> Tensor:
    return wrap(record(gather, (value_of(x), *places.arrays), (places.axes, places.position)))


def take(x: Tensor, indices: Tensor, /, *, axis: int | None = None) -> Tensor:
    """The slices at the given positions along an axis."""
    x = asarray(x)
    if axis is None and x.ndim != 1:
        raise ValueError("take: an axis is required unless the tensor has just one")
    return gathered(x, places_of_slices(x, indices, axis or 0, "take"))


def take_along_axis(x: Tensor, indices: Tensor, /, *, axis: int = -1) -> Tensor:
    """For each element of `indices`, the element of `x` at that position along the axis."""
    x = asarray(x)
    return gathered(x, places_along_axis(x, indices, axis, "take_along_axis"))


def reduced_into(x: Tensor, places: Places, values: Tensor | float, reduce: str, include_self: bool) -> Tensor:
    arrays, axes, position = places
    rank = x.ndim - len(axes) + max(len(array.type.shape) for array in arrays)
    operands = (value_of(x), _written(values, x, rank), *arrays)
    if reduce == "sum" and include_self:
        return wrap(record(scatter, operands, (axes, position, True)))
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(map(repr, REDUCTIONS))}, not {reduce!r}")
    return wrap(record(scatter_reduce_op, operands, (axes, position, reduce, bool(include_self))))


def put_into(x: Tensor, places: Places, values: Tensor | float) -> Tensor:
    """A copy of `x` with other elements at those places."""
    arrays, axes, position = places
    return wrap(record(scatter, (value_of(x), _written(values, x, x.ndim), *arrays), (axes, position, False)))


def scatter_add(x: Tensor, indices: Tensor, values: Tensor | float, /, *, axis: int = -1) -> Tensor:
    """A copy of `x` with `values` added at the positions that `take_along_axis` would read. Repeats add up."""
    x = asarray(x)
    return reduced_into(x, places_along_axis(x, indices, axis, "scatter_add"), values, "sum", True)


def scatter_reduce(
    x: Tensor, indices: Tensor, values: Tensor | float, /, reduce: str, *, axis: int = -1, include_self: bool = True
) -> Tensor:
    """Like `scatter_add`, by "sum", "prod", "mean", "max" or "min". PyTorch's "amax" and "amin" work too.

    Without `include_self`, an element of `x` counts only where no value goes. Tied extremes share the gradient, and a
    mean of integers is rounded down.
    """
    x = asarray(x)
    return reduced_into(x, places_along_axis(x, indices, axis, "scatter_reduce"), values, reduce, include_self)


def index_add(x: Tensor, indices: Tensor, rows: Tensor | float, axis: int = 0) -> Tensor:
    """A copy of `x` with `rows` added to the slices that `take` would read. Repeats add up."""
    x = asarray(x)
    return reduced_into(x, places_of_slices(x, indices, axis, "index_add"), rows, "sum", True)


def index_reduce(
    x: Tensor, indices: Tensor, rows: Tensor | float, reduce: str, axis: int = 0, *, include_self: bool = True
) -> Tensor:
    """Like `index_add`, by any reduction that `scatter_reduce` takes."""
    x = asarray(x)
    return reduced_into(x, places_of_slices(x, indices, axis, "index_reduce"), rows, reduce, include_self)


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The positions of the elements that are not zero, a tensor per axis. That decides a shape, so it computes `x`."""
    x = asarray(x)
    if not x.ndim:
        raise ValueError("nonzero: takes a tensor with at least one axis")
    # NumPy is several times faster on a vector of bools than on anything else.
    rest, found = np.flatnonzero(x._elements().astype(bool, copy=False)).astype(np.int64, copy=False), []
    for length in x.shape[:0:-1]:
        outer = rest // max(1, length)
        found.append(rest - outer * length)
        rest = outer
    return tuple(adopt(positions, x.device) for positions in (rest, *found[::-1]))

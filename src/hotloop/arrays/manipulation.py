"""Functions that rearrange elements. Those that are views in NumPy are views here."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from hotloop.arrays.appending import LEAST_BYTES, appended
from hotloop.arrays.conversion import ShapeLike, as_ints, as_shape, asarray, beside, device_of, value_of
from hotloop.arrays.creation import arange, zeros
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.views import broadcast_step, permute_step, reshape_step
from hotloop.ir import composites, movement, types
from hotloop.ir.elementwise import where
from hotloop.ir.graph import Op
from hotloop.ir.sizes import hints
from hotloop.ir.types import Axes, normalize_axes, normalize_axis
from hotloop.runtime.recorder import record
from hotloop.runtime.values import Value


def along(x: Tensor, axis: int, part: int | slice) -> Tensor:
    """Index one axis, counted from zero."""
    return x[(slice(None),) * axis + (part,)]


def reshape(x: Tensor, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements in row-major order, as a view where NumPy's would be. One size may be -1."""
    x = asarray(x)
    sizes, step = reshape_step(x._layout(), as_ints(shape))
    if step is not None and not copy:
        return x._view(step)
    if copy is False:
        raise ValueError(f"reshape: shape {sizes} takes a copy of this view, and copy=False forbids one")
    return wrap(record(movement.reshape, (value_of(x), sizes)))


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """A view with the axes in the given order."""
    x = asarray(x)
    return x._view(permute_step(x._layout(), as_ints(axes)))


def swapaxes(x: Tensor, axis1: int, axis2: int, /) -> Tensor:
    """A view with two axes exchanged."""
    axes = list(range(x.ndim))
    first, second = normalize_axis(axis1, len(axes)), normalize_axis(axis2, len(axes))
    axes[first], axes[second] = second, first
    return permute_dims(x, tuple(axes))


def matrix_transpose(x: Tensor, /) -> Tensor:
    """A view with the last two axes exchanged."""
    return swapaxes(x, -1, -2)


def moveaxis(x: Tensor, source: ShapeLike, destination: ShapeLike, /) -> Tensor:
    """A view with some axes moved, and the others in their old order."""
    sources, destinations = normalize_axes(as_ints(source), x.ndim), normalize_axes(as_ints(destination), x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: {len(sources)} axes to move, but {len(destinations)} destinations")
    moved, others = dict(zip(destinations, sources, strict=True)), (n for n in range(x.ndim) if n not in sources)
    return permute_dims(x, [moved[n] if n in moved else next(others) for n in range(x.ndim)])


def broadcast_to(x: Tensor, /, shape: ShapeLike) -> Tensor:
    """A read-only view of a larger shape."""
    x = asarray(x)
    return x._view(broadcast_step(x._layout(), as_shape(shape)))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that tensors of these shapes broadcast to."""
    return hints(types.broadcast_shapes((), *map(as_shape, shapes)))


def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Read-only views of the tensors, all of one shape."""
    shape = broadcast_shapes(*[x.shape for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)


def expand_dims(x: Tensor, /, axis: ShapeLike = 0) -> Tensor:
    """A view with axes of length 1 at the given positions of the result."""
    rank = x.ndim + len(as_ints(axis))
    axes = normalize_axes(as_ints(axis), rank)
    return asarray(x)[tuple([None if n in axes else slice(None) for n in range(rank)])]


def squeeze(x: Tensor, /, axis: Axes = None) -> Tensor:
    """A view without the given axes of length 1, or without all such."""
    axes = [n for n, size in enumerate(x.shape) if size == 1] if axis is None else normalize_axes(axis, x.ndim)
    if any(x.shape[n] != 1 for n in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} is not of length 1")
    return asarray(x)[tuple([0 if n in axes else slice(None) for n in range(x.ndim)])]


def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """A view with the given axes, or all, reversed."""
    axes = normalize_axes(axis, x.ndim)
    return asarray(x)[tuple([slice(None, None, -1 if n in axes else None) for n in range(x.ndim)])]


def _join(op: Op, arrays: Sequence[Tensor], axis: int) -> Tensor:
    values, device = [], None
    for x in arrays:
        if not isinstance(x, Tensor):
            x = beside(x, device := device or device_of(*arrays))
        values.append(x._value or x._read())
    if not values:
        raise ValueError(f"{op}: needs at least one tensor")
    return wrap(record(op, values, (operator.index(axis),)))


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have, or with None, flattened."""
    if axis is None:
        return _join(composites.concat, [reshape(x, -1) for x in arrays], 0)
    is_pair = isinstance(arrays, (list, tuple)) and len(arrays) == 2
    head, tail = arrays if is_pair else (None, None)
    may_grow = isinstance(head, Tensor) and head._root().type.nbytes >= LEAST_BYTES and isinstance(tail, Tensor)
    if may_grow and (grown := appended(arrays[0], arrays[1], operator.index(axis))) is not None:
        return grown
    result = _join(composites.concat, arrays, axis)
    if is_pair and result._value is not None:
        result._value.joined_along = axis % len(result._value.type.shape)
    return result


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return _join(composites.stack, arrays, axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """A view for each position along an axis."""
    x, axis = asarray(x), normalize_axis(axis, x.ndim)
    return tuple(along(x, axis, position) for position in range(x.shape[axis]))


def split(x: Tensor, indices_or_sections: ShapeLike, /, axis: int = 0) -> list[Tensor]:
    """As in NumPy: into so many equal parts, or at the given positions."""
    x, axis = asarray(x), normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if getattr(indices_or_sections, "shape", None) == () or isinstance(indices_or_sections, int):
        (count,) = as_ints(indices_or_sections)
        if count < 1 or length % count:
            raise ValueError(f"split: an axis of length {length} does not divide into {count} equal parts")
        cuts = tuple(length // count * part for part in range(1, count))
    else:
        cuts = as_ints(indices_or_sections)
    return [along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise((0, *cuts, length))]


def _triangle(x: Tensor, k: int, lower: bool) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"a triangle needs at least two axes, not shape {x.shape}")
    x = asarray(x)
    diagonal = arange(x.shape[-1], device=x.device) - arange(x.shape[-2], device=x.device)[:, None]
    k = max(-x.shape[-2], min(operator.index(k), x.shape[-1]))
    keep = diagonal <= k if lower else diagonal >= k
    return wrap(record(where, (value_of(keep), value_of(x), value_of(zeros((), dtype=x.dtype, device=x.device)))))


def tril(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`-th diagonal."""
    return _triangle(x, k, lower=True)


def triu(x: Tensor, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`-th diagonal."""
    return _triangle(x, k, lower=False)


def mark_dynamic(x: Tensor, axis: int) -> Tensor:
    """Say that an axis will vary, so that the first plan already takes its length at run time. Returns `x`."""
    axis, root = normalize_axis(axis, x.ndim), x._root()
    Value.any_marked = True
    root.marks = getattr(root, "marks", frozenset()) | {(axis if root is x._value else None, x.shape[axis])}
    return x

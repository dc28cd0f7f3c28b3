"""`vmap`: a function of one example as a function of a batch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from hotloop.arrays.conversion import beside, value_of
from hotloop.arrays.manipulation import moveaxis
from hotloop.arrays.nesting import Nesting, flatten, unflatten
from hotloop.arrays.tensor import Tensor
from hotloop.ir.types import normalize_axis
from hotloop.looping.body import Body, row_type
from hotloop.looping.placing import on_its_device
from hotloop.runtime.reentry import interrupting
from hotloop.runtime.state import is_busy
from hotloop.runtime.values import Value


def _axes_of_leaves(axes: Any, nesting: Nesting | None, name: str) -> list[int | None]:
    """One axis, or None, stands for all the leaves below its place."""
    if not isinstance(axes, list | tuple | dict):
        axis = None if axes is None else operator.index(axes)
        return [axis] if nesting is None else [x for item in nesting.items for x in _axes_of_leaves(axis, item, name)]
    if nesting is not None and isinstance(axes, dict) and set(axes) == set(nesting.keys):
        axes = [axes[key] for key in nesting.keys]
    elif nesting is None or nesting.keys or isinstance(axes, dict) or len(axes) != len(nesting.items):
        raise ValueError(f"vmap: {name} is not nested as the values that it belongs to")
    return [axis for given, item in zip(axes, nesting.items) for axis in _axes_of_leaves(given, item, name)]


def _with_axis_moved(x: Tensor, source: int, target: int) -> Tensor:
    source, target = normalize_axis(source, x.ndim), normalize_axis(target, x.ndim)
    return x if source == target else moveaxis(x, source, target)


def _mapped(f: Callable[..., Any], in_axes: Any, out_axes: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    if is_busy():
        return interrupting(_mapped, f, in_axes, out_axes, arguments, keywords)
    leaves, nesting = flatten((arguments, keywords))
    axes = _axes_of_leaves((in_axes, 0), nesting, "in_axes")
    given = [x for x, axis in zip(leaves, axes) if axis is not None]
    return on_its_device(given, lambda device: _mapped_on(device, f, leaves, nesting, axes, out_axes))


def _mapped_on(
    device: str,
    f: Callable[..., Any],
    leaves: list[Any],
    nesting: Nesting | None,
    axes: list[int | None],
    out_axes: Any,
) -> Any:
    positions = [position for position, axis in enumerate(axes) if axis is not None]
    stacks = [value_of(_with_axis_moved(beside(leaves[n], device), axes[n] or 0, 0)) for n in positions]
    sizes = {x.type.shape[0] for x in stacks}
    if len(sizes) != 1:
        raise ValueError(f"vmap: the mapped axes must have one length, and they have {sorted(sizes) or 'none'}")
    of_outputs: Nesting | None = None

    def call(rows: list[Tensor]) -> list[Value]:
        nonlocal of_outputs
        given, named = unflatten((dict(enumerate(leaves)) | dict(zip(positions, rows))).values(), nesting)
        outputs, of_outputs = flatten(f(*given, **named))
        return [value_of(beside(y, device)) for y in outputs]

    body = Body("vmap", call, (), [row_type(x.type) for x in stacks])
    axes = _axes_of_leaves(out_axes, of_outputs, "out_axes")
    if any(axis is None and body.differs(position) for position, axis in enumerate(axes)):
        raise ValueError("vmap: out_axes is None for a result that differs from one example to the next")
    results = body.repeated(sizes.pop(), (), stacks, is_batch=True)
    return unflatten(
        [y[0] if axis is None else _with_axis_moved(y, 0, axis) for y, axis in zip(results, axes)], of_outputs
    )


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that gives what `f` would for each slice of its arguments along `in_axes`, stacked along `out_axes`.

    Each is an axis, None for a value that all slices share, or those nested as the values are. Keyword arguments are
    mapped along their first axes. `f` is recorded once, and each of its ops then works on the whole batch.
    """

    @functools.wraps(f)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        return _mapped(f, in_axes, out_axes, arguments, keywords)

    return mapped

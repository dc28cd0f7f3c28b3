"""Shortens a long chain of views, so that a loop of `x = x[1:]` stays one trace."""

from __future__ import annotations

from typing import Any

from hotloop.arrays.views import Layout, ViewStep, permute_step, reshape_step, slice_step
from hotloop.ir import movement
from hotloop.ir.differentiation import detach
from hotloop.ir.movement import NEW_AXIS, PICK, WHOLE

SHORT_CHAIN, SHORT_TRACKED_CHAIN, LONGEST_CHAIN = 4, 64, 128
"""A merged view bypasses its parent, which a hook or a gradient with respect to that would miss."""


def _selections(step: ViewStep, shape: tuple[int, ...]) -> list[range | int | None]:
    """For every axis of the operand and every new axis, the positions that a slice takes."""
    bounds, lengths = iter(step.sizes or ()), iter(shape)
    found: list[range | int | None] = []
    for entry in step.attributes[0]:
        length = 0 if entry == NEW_AXIS else next(lengths)
        if entry in (NEW_AXIS, PICK, WHOLE):
            found.append(None if entry == NEW_AXIS else next(bounds) if entry == PICK else range(length))
        else:
            start = next(bounds)
            found.append(range(start, start + next(bounds) * entry, entry))
    return found + [range(length) for length in lengths]


def _as_slice(positions: range) -> slice:
    return (
        slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)
        if positions
        else slice(0)
    )


def _merged_slices(layout: Layout, first: ViewStep, second: ViewStep) -> ViewStep | None:
    outer = _selections(first, layout.shape)[::-1]
    parts: list[Any] = []
    for inner in _selections(second, first.shape):
        while inner is not None and isinstance(outer[-1], int):
            parts.append(outer.pop())
        axis = None if inner is None else outer.pop()
        if isinstance(axis, range):
            parts.append(axis[inner] if isinstance(inner, int) else _as_slice(axis[_as_slice(inner or range(0))]))
        elif inner == range(0):
            return None
        elif not isinstance(inner, int):
            parts.append(None)
    return slice_step(layout, parts + outer[::-1])


def merged(layout: Layout, first: ViewStep, second: ViewStep) -> ViewStep | None:
    """One step from `layout` that does what the two do, if there is one."""
    if second.op is detach or (second.op is movement.reshape and second.shape == first.shape):
        return first
    if first.op is detach or (first.op is movement.reshape and first.shape == layout.shape):
        return None if second.op is not movement.slice_ else _merged_slices(layout, slice_step(layout, []), second)
    if first.op is not second.op:
        return None
    if first.op is movement.permute_dims:
        return permute_step(layout, tuple([first.attributes[0][axis] for axis in second.attributes[0]]))
    if first.op is movement.reshape:
        return reshape_step(layout, second.shape)[1]
    return _merged_slices(layout, first, second) if first.op is movement.slice_ else None

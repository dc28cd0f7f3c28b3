"""What identifies an op in the trace tree, and the memo that finds it and the result types from operand types."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

from hotloop.caches import Cache
from hotloop.ir.differentiation import Forward, narrow, operands_read, pullback
from hotloop.ir.graph import Attributes, Op
from hotloop.ir.loops import checked_loop, loop
from hotloop.ir.sizes import Shape, hints
from hotloop.ir.types import Type
from hotloop.ir.verify import DefinitionError
from hotloop.runtime.values import HOST, MixedDevices, OperandType, ValueType, value_type

TENSOR, NUMBER, SIZES = "tensor", "number", "sizes"


def plain_types(types: Sequence[OperandType]) -> list[Type | Shape]:
    return [x.plain if isinstance(x, ValueType) else x for x in types]


class Form:
    """An op with all that changes its code, and no sizes. Interned. The types are those it was first seen with."""

    def __init__(
        self,
        op: Op,
        attributes: Attributes,
        operands: Sequence[OperandType],
        results: Sequence[ValueType],
        tracked: tuple[bool, ...],
        device: str,
        kinds: tuple[Any, ...],
        is_recomputed: bool,
    ) -> None:
        self.kinds, self.is_recomputed = kinds, is_recomputed
        """A recomputed op is run again by a backward pass that needs its results."""
        self.op, self.attributes, self.operands, self.results = op, attributes, tuple(operands), tuple(results)
        self.device = device
        """Where it runs."""
        self.hands_over = any(y.device is not device for y in results)
        differentiated = (op, attributes)
        while differentiated[0] is pullback:
            differentiated = differentiated[1][0][:2]
        self.is_loop = differentiated[0] in (loop, checked_loop)
        """It is a loop, or a pullback of one."""
        self.alone: Any = None
        """Its plans as a trace of its own."""
        self.tracked = tracked
        """The operands that a gradient would flow back to."""
        self.is_tracked = any(tracked)
        self.tracked_positions = tuple(itertools.compress(itertools.count(), tracked))
        self.result_positions = tuple(range(len(results)))
        self.roles = tuple(SIZES if isinstance(x, tuple) else NUMBER if x.plain.weak else TENSOR for x in operands)
        self.reads = (True,) * len(operands)
        """Operands of which only the shape is needed are false."""
        self.read_positions = tuple(range(len(operands)))
        self._pullbacks: dict[tuple[Any, ...], Pullback | None] = {}

    @cached_property
    def bare(self) -> Form:
        """The same form with nothing tracked, which is all that its code depends on."""
        return infer(self.op, self.attributes, self.operands, False)[0] if self.is_tracked else self

    @cached_property
    def saves(self) -> tuple[int, ...]:
        """The tensors whose elements a backward pass needs, by position among the operands and then the results."""
        try:
            full = self.pullback(self.tracked, tuple([False if y.tracked else None for y in self.results]), False)
        except (NotImplementedError, DefinitionError):
            return ()  # A missing or faulty derivative is an error only for a backward pass that gets this far.
        positions = range(0 if full is None else len(self.operands) + len(self.results))
        return tuple(n for n in positions if full and full.form.reads[n] and full.form.roles[n] is TENSOR)

    def pullback(self, wanted: tuple[bool, ...], cotangents: tuple[bool | None, ...], tracks: bool) -> Pullback | None:
        """`cotangents` says for each result whether its cotangent is tracked, or None if it has none.

        `tracks` asks for a pullback that can itself be differentiated. Gives None if nothing flows back.
        """
        key = (wanted, cotangents, tracks)
        if key not in self._pullbacks:
            self._pullbacks[key] = self._derive(wanted, cotangents, tracks)
        return self._pullbacks[key]

    def _derive(self, wanted: tuple[bool, ...], cotangents: tuple[bool | None, ...], tracks: bool) -> Pullback | None:
        given = [
            y.with_tracking(tracked) for y, tracked in zip(self.results, cotangents, strict=True) if tracked is not None
        ]
        types = [*self.operands, *self.results, *given]
        present = tuple(tracked is not None for tracked in cotangents)
        forward = narrow(Forward(self.op, self.attributes, present, wanted), plain_types(types))
        if not any(forward.wanted):
            return None
        form = derived_form(pullback, (forward,), types, tracks)
        return Pullback(form, tuple(position for position, is_wanted in enumerate(forward.wanted) if is_wanted))

    def __repr__(self) -> str:
        return f"pullback of {self.attributes[0].op}" if self.op is pullback else self.op.name


class Pullback(NamedTuple):
    form: Form
    targets: tuple[int, ...]
    """The operands that its results are the cotangents of."""


_FORMS: weakref.WeakValueDictionary[tuple[Any, ...], Form] = weakref.WeakValueDictionary()


def _devices(op: Op, attributes: Attributes, types: Sequence[OperandType]) -> tuple[str, Iterable[str]]:
    """Where an op runs, and where its results go."""
    tensors = [x for x in types if isinstance(x, ValueType) and not x.plain.weak]
    device = tensors[-1].device if tensors else op.device or HOST
    if op is pullback:
        return device, [cast(ValueType, x).device for x in itertools.compress(types, attributes[0].wanted)]
    for x in tensors:
        if x.device is not device:
            raise MixedDevices(f"got tensors on {x.device} and on {device}; move one with to_device")
    return device, itertools.repeat(op.device or device)


def infer(
    op: Op, attributes: Attributes, types: Sequence[OperandType], tracks: bool, recomputes: bool = False
) -> tuple[Form, list[ValueType]]:
    """Raises, naming the op, if the operands don't suit it."""
    try:
        device, places = _devices(op, attributes, types)
        plain = op.result_types(plain_types(types), attributes)
        results = [value_type(y.dtype, hints(y.shape), place) for y, place in zip(plain, places)]
    except (TypeError, ValueError, IndexError) as error:
        raise type(error)(f"{op.name}: {error}") from None
    tracks = tracks and op.differentiable and any(y.dtype.is_inexact for y in results)
    tracked = tuple([tracks and not isinstance(x, tuple) and x.tracked for x in types])
    if any(tracked):
        results = [y.with_tracking(y.dtype.is_inexact) for y in results]
    kinds = tuple([len(x) if isinstance(x, tuple) else x.kind for x in (*types, *results)])
    recomputes = recomputes and any(tracked) and not op.has_effect
    key = (op, attributes, kinds, tracked, recomputes)
    form = _FORMS.get(key)
    if form is None:
        examples = [
            x if isinstance(x, tuple) or x.plain.weak else x.with_tracking(t)
            for x, t in zip(types, tracked, strict=True)
        ]
        form = _FORMS[key] = Form(op, attributes, examples, results, tracked, device, kinds, recomputes)
    return form, results


def derived_form(op: Op, attributes: Attributes, types: Sequence[OperandType], tracks: bool) -> Form:
    """The form of an op that differentiation made, which may take operands only for their shapes."""
    reads = operands_read(op, attributes, plain_types(types))
    types = [
        x.twin if not read and isinstance(x, ValueType) and x.tracked else x
        for x, read in zip(types, reads, strict=True)
    ]
    form, _ = infer(op, attributes, types, tracks)
    form.reads, form.read_positions = reads, tuple(position for position, is_read in enumerate(reads) if is_read)
    return form


MEMOS: tuple[tuple[Cache, Cache], ...] = (({}, {}), ({}, {}))
"""By whether a checkpointed function is running, and then by grad mode.

Each of the recorder's entry points has its own layout of keys.
"""

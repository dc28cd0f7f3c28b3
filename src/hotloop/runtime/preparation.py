"""Keeps the layouts that kernels want of weights that don't change, with the weights' own values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from hotloop.backends.interface import Backend, Buffer
from hotloop.compiler.plan import Plan
from hotloop.ir.differentiation import pullback
from hotloop.ir.sizes import hint
from hotloop.runtime.forms import TENSOR
from hotloop.runtime.tree import Recorded
from hotloop.runtime.values import Value

_LEAST_BYTES = 32 << 10


def _candidates(recorded: Recorded, entries: Sequence[Any]) -> Iterable[int]:
    """The large inputs of a trace that only infers. In training, weights change before they are read again.

    The pieces that run ahead have none, or each would add a trace's worth of packed weights.
    """
    if recorded.runs_ahead or not recorded.prepares_inputs:
        return ()
    large = [
        r for r in recorded.arguments[TENSOR] if entries[r].type.nbytes >= _LEAST_BYTES and entries[r].data is not None
    ]
    forms = {x.form for x in recorded.instructions} if large else ()
    return () if any(x.is_tracked or x.op is pullback or x.op.updates_operands for x in forms) else large


def note_inputs(recorded: Recorded, entries: Sequence[Any]) -> None:
    for register in _candidates(recorded, entries):
        if getattr(entries[register], "prepared", None) is None:
            entries[register].prepared = {}


def steady_inputs(recorded: Recorded, entries: Sequence[Any]) -> set[int]:
    """The parameters, and the inputs that an earlier run has read too."""
    candidates = _candidates(recorded, entries)
    return {r for r in candidates if entries[r].type.tracked or getattr(entries[r], "prepared", None) is not None}


class Preparer:
    def __init__(self, backend: Backend, key: Hashable, plan: Plan) -> None:
        self.key, self._place = key, backend.copy
        self._runner = backend.load(plan).bind((), [(hint(plan.inputs[0].size),)], [(hint(plan.outputs[0].size),)])

    def __call__(self, value: Value) -> Buffer:
        layouts = getattr(value, "prepared", None)
        if layouts is None:
            layouts = value.prepared = {}
        if self.key not in layouts:
            results: list[Buffer] = []
            self._runner([value.data], (), results, False)
            layouts[self.key] = self._place(results[0])
        return layouts[self.key]

"""Refuses a backward pass that needs elements which have since been overwritten through `data`.

PyTorch would use the new elements in whichever of its formulas read them, and Hotloop has the old ones.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import hotloop as hl
from hotloop.arrays.tensor import wrap
from hotloop.runtime.history import producer_of, replaced_reads
from hotloop.runtime.values import Origin, Value
from hotloop.torch.sharing import root_of

_EXPOSED: dict[int, tuple[weakref.ref[hl.Tensor], Value | None]] = {}
"""By their `id`, the handles with gradients whose `data` has been taken or set; for a result, with its first value."""

_FROM_THEIR_RESULTS = frozenset(("sigmoid", "tanh", "expm1", "log_softmax"))
"""PyTorch differentiates these from their results, and Hotloop from their operands."""


def expose(handle: hl.Tensor) -> None:
    root, forget = root_of(handle), _EXPOSED.pop
    if (key := id(root)) not in _EXPOSED and root.requires_grad:
        _EXPOSED[key] = weakref.ref(root, lambda _: forget(key, None)), None if root.is_leaf else root._value


def _are_alike(old: hl.Tensor, new: hl.Tensor) -> bool:
    """A layer that masks or rounds its weight on each call writes the same elements again."""
    with hl.no_grad():
        return old.shape == new.shape and bool(hl.all((old == new) | (hl.isnan(old) & hl.isnan(new))))


def refuse_if_overwritten(outputs: Sequence[hl.Tensor]) -> None:
    if not _EXPOSED:
        return
    present: dict[Origin | None, Value] = {}
    results = []
    for reference, first in list(_EXPOSED.values()):
        if (root := reference()) is not None and (value := root._value) is not None and value.origin is not None:
            present[value.origin] = value
            is_written = first is not None and first is not value and first.origin == value.origin
            if first is not None and is_written and getattr(producer_of(first), "name", None) in _FROM_THEIR_RESULTS:
                results.append(first)
    for old, new in replaced_reads([y._root() for y in outputs], present, results) if present else ():
        if not _are_alike(wrap(old), wrap(new)):
            raise RuntimeError(
                f"hotloop.torch: a tensor of shape {list(old.type.shape)} that this backward pass needs was written "
                "after the forward pass had used it, as through its data; write it before that, or after backward()"
            )

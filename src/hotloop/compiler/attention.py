"""What the devices' attention kernels share: when they are used, and how their results lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from hotloop.compiler.memory import Block, Dims, View
from hotloop.ir.movement import inverse_permutation
from hotloop.ir.sizes import Size, hint
from hotloop.ir.types import Type

_FEWEST_QUERIES = 4


def suits_kernel(operands: Sequence[Type]) -> bool:
    """A step of decoding has too few queries to fill the lanes, and its scores are no larger than its keys."""
    queries = operands[0].shape[-2]
    # A length that varies may be short only on the run that is being planned.
    is_few = isinstance(queries, int) and queries < _FEWEST_QUERIES
    return not is_few and not any(0 in x.shape for x in operands)


def result_like(query: Dims, type: Type) -> tuple[View, list[Size]]:
    """A new result, and its strides for the query's axes but the last, which are given.

    Heads that were interleaved stay so, which is the layout that the next layer wants.
    """
    lengths, query_strides = zip(*query)
    shape = (*lengths[:-1], *type.shape[-2:])
    is_inside = [0 < hint(stride) < hint(query_strides[-1]) for stride in query_strides]
    order = [*sorted(range(len(lengths)), key=is_inside.__getitem__), len(lengths)]
    block = Block(type.dtype, type.size)
    view = View.of(block, tuple(shape[n] for n in order)).permuted(inverse_permutation(tuple(order)))
    if view.reshaped(type.shape) is None:
        view = View.of(block, shape)
    return cast(View, view.reshaped(type.shape)), list(view.strides[:-1])

"""The callable that `jit` returns: finds the recording that fits a call, or makes one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from types import MethodType
from typing import Any, TypeAlias

import numpy as np

from hotloop.arrays.conversion import asarray, value_of
from hotloop.arrays.nesting import Nesting, flatten, unflatten
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.writing import write
from hotloop.ir.differentiation import alias
from hotloop.replaying.fingerprint import Fingerprint
from hotloop.replaying.replay import Replay, record_call
from hotloop.runtime.recorder import record_unary
from hotloop.runtime.trace import THREAD, is_grad_enabled

MOST_RECORDINGS = 64
"""Per function."""

Key: TypeAlias = tuple[Hashable, Hashable]
"""The arguments' fingerprint, and that of what the function captures."""


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._value is not None else _root(tensor._base)


class Jitted:
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._replays: dict[Key, Replay] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _state(self, leaves: Sequence[Any], nesting: Nesting | None) -> tuple[Key, list[Tensor]]:
        fingerprint = Fingerprint(getattr(self.__wrapped__, "__module__", None))
        signature = nesting, is_grad_enabled(), fingerprint.of(tuple(leaves))
        return (signature, fingerprint.of(self.__wrapped__)), fingerprint.tensors

    def _record(self, key: Key, tensors: list[Tensor], leaves: list[Any], nesting: Nesting | None) -> Any:
        arguments, keywords = unflatten(leaves, nesting)
        types = [value_of(tensor).type for tensor in tensors]
        output, replay = record_call(lambda: self.__wrapped__(*arguments, **keywords), tensors)
        # The function's own changes to Python state, such as a count of its calls, don't outdate its recordings.
        after, found = self._state(leaves, nesting)
        is_same = len(found) == len(tensors) and all(map(is_, found, tensors))
        if replay is not None and is_same and types == [value_of(tensor).type for tensor in tensors]:
            kept = list(self._replays.items())[-(MOST_RECORDINGS - 1) :]
            self._replays = {(signature, after[1] if state == key[1] else state): x for (signature, state), x in kept}
            self._replays[after] = replay
        return output

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if THREAD.trace.is_replayed:
            return self.__wrapped__(*arguments, **keywords)
        leaves, nesting = flatten((arguments, keywords))
        # A view passes as its elements, so that a batch sliced at another offset has the same signature.
        views = {position: x for position, x in enumerate(leaves) if isinstance(x, Tensor) and x._value is None}
        for position, leaf in enumerate(leaves):
            if position in views or isinstance(leaf, np.ndarray):
                leaves[position] = wrap(value_of(asarray(leaf)))
        key, tensors = self._state(leaves, nesting)
        replay = self._replays.get(key)
        if replay is None:
            return self._with_views(views, leaves, tensors, lambda: self._record(key, tensors, leaves, nesting))
        return self._with_views(views, leaves, tensors, lambda: replay.run(tensors))

    @staticmethod
    def _with_views(views: dict[int, Tensor], leaves: list[Any], tensors: list[Tensor], call: Callable[[], Any]) -> Any:
        """Make the call, and pass what it wrote to stand-ins for views on to the views."""
        if not views:
            return call()
        before = {id(tensor): value_of(tensor) for tensor in tensors}
        output = call()

        def is_written(tensor: Tensor) -> bool:
            old, new = before.get(id(tensor)), value_of(tensor)
            return old is not None and new is not old and (new.data is None or new.data is not old.data)

        roots = [id(_root(view)) for view in views.values()]
        for position, view in views.items():
            is_shared = roots.count(id(_root(view))) > 1 or id(_root(view)) in before
            if is_written(_root(view)) or (is_shared and is_written(leaves[position])):
                for tensor in tensors:
                    tensor._value = before[id(tensor)]
                raise RuntimeError("jit: the function writes to a tensor that a view argument also sees; pass a copy")
        for position, view in views.items():
            if is_written(leaves[position]):
                write(view, record_unary(alias, value_of(leaves[position])))
        return output


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Record `f` once per signature, and skip its Python afterwards.

    Its ops join the caller's trace, so they are differentiated and fused like any others. Captured tensors are read
    on each call. A change to an argument, a closure variable, a global that it names or an attribute records it afresh.
    """
    return Jitted(f)

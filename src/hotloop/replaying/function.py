"""The callable that `jit` returns: finds the recording that fits a call, or makes one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable
from operator import is_
from types import MethodType
from typing import Any

import numpy as np

from hotloop.arrays.conversion import value_of
from hotloop.arrays.nesting import flatten, unflatten
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.writing import write
from hotloop.ir.differentiation import alias
from hotloop.replaying.fingerprint import Fingerprint, Unobservable, Wrapper
from hotloop.replaying.replay import Replay, record_call
from hotloop.replaying.tallies import tallies
from hotloop.runtime.recorder import record_unary
from hotloop.runtime.trace import THREAD, is_grad_enabled

MOST_RECORDINGS = 64
"""Per function."""


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._value is not None else _root(tensor._base)


class _StandIns:
    """A view or a NumPy array passes as a tensor of its elements, so that another batch has the same signature."""

    def __init__(self, call: Any) -> None:
        given, self._nesting = flatten(call)
        is_replaced = [isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x._value is None) for x in given]
        self._leaves = [wrap(value_of(x)) if replaced else x for x, replaced in zip(given, is_replaced)]
        self._pairs = [(x, leaf) for x, leaf in zip(given, self._leaves) if leaf is not x]
        self.call = unflatten(self._leaves, self._nesting) if self._pairs else call

    def run(self, function: Callable[[], Any], tensors: list[Tensor]) -> Any:
        """Make the call, and pass what it wrote to a stand-in on to the view."""
        if not self._pairs:
            return function()
        before = {id(tensor): value_of(tensor) for tensor in tensors}
        output = function()

        def is_written(tensor: Tensor) -> bool:
            old, new = before.get(id(tensor)), value_of(tensor)
            return old is not None and new is not old and (new.data is None or new.data is not old.data)

        def refuse(what: str) -> None:
            for tensor in tensors:
                tensor._value = before[id(tensor)]
            raise RuntimeError(f"jit: the function {what}; pass a tensor that is no view, such as a copy")

        leaves, nesting = flatten(self.call)
        if nesting != self._nesting or not all(map(is_, leaves, self._leaves)):
            refuse("changes a list or dict in a call that has a view or a NumPy array among its arguments")
        roots = [id(_root(x)) for x, _ in self._pairs if isinstance(x, Tensor)]
        for given, stand_in in self._pairs:
            if isinstance(given, np.ndarray):
                if is_written(stand_in):
                    refuse("writes to a NumPy argument")
            elif is_written(root := _root(given)) or (
                is_written(stand_in) and (roots.count(id(root)) > 1 or id(root) in before)
            ):
                refuse("writes to a tensor that a view argument also sees")
        for given, stand_in in self._pairs:
            if is_written(stand_in):
                write(given, record_unary(alias, value_of(stand_in)))
        return output


class Jitted(Wrapper):
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._replays: dict[Hashable, Replay] = {}
        self._tallies: frozenset[str] = frozenset()
        self._is_observable = True

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def _state(self, call: Any) -> Fingerprint:
        root = (self.__wrapped__, is_grad_enabled(), call)
        return Fingerprint(root, getattr(self.__wrapped__, "__module__", None), self._tallies)

    def _record(self, call: Any, before: Fingerprint) -> Any:
        """The recording is kept only if the call left all that it depends on as it was."""
        output, replay = record_call(lambda: self.__wrapped__(*call[0], **call[1]), before.tensors)
        with contextlib.suppress(Unobservable):
            after = self._state(call)
            is_same = after.key == before.key and all(map(is_, after.tensors, before.tensors))
            if replay is not None and is_same and not any(isinstance(x, Tensor) for x in flatten(after.left_out)[0]):
                self._replays = dict([*self._replays.items(), (before.key, replay)][-MOST_RECORDINGS:])
        return output

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if THREAD.trace.is_replayed or not self._is_observable:
            return self.__wrapped__(*arguments, **keywords)
        stand_ins = _StandIns((arguments, keywords))
        try:
            state = self._state(stand_ins.call)
            replay = self._replays.get(state.key)
            if replay is None and tallies(state.codes) != self._tallies:
                self._tallies, self._replays = tallies(state.codes), {}
                state = self._state(stand_ins.call)
        except Unobservable:
            self._is_observable = False
            return self.__wrapped__(*arguments, **keywords)
        if replay is None:
            return stand_ins.run(lambda: self._record(stand_ins.call, state), state.tensors)
        return stand_ins.run(lambda: replay.run(state.tensors), state.tensors)


def jit(f: Callable[..., Any]) -> Callable[..., Any]:
    """Record `f` once per signature, and skip its Python afterwards.

    Its ops join the caller's trace, so they are differentiated and fused like any others. Captured tensors are read
    on each call. A change to an argument, a closure variable, a global that it names or an attribute records it afresh.
    """
    return Jitted(f)

"""Hooks on tensors. A leaf's stay in PyTorch's dicts, so their handles outlast `accelerate` and `restore`."""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hotloop as hl
from hotloop.arrays.gradients import accumulate
from hotloop.torch import internals
from hotloop.torch.crossing import handle_of
from hotloop.torch.dispatch import overrides
from hotloop.torch.tensor import Tensor, wrapped

_BEFORE, _AFTER = 0, 1
"""Positions in a tensor's `_leaf_hooks`: whether they run before or after its gradient is added to `grad`."""

_WAITING: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The leaves that have hooks for afterwards."""

_HOOKED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The leaves that have hooks for their gradient."""


def _call_with_gradient(handle: hl.Tensor, hooks: dict[int, Any]) -> Any:
    def on_handle(gradient: hl.Tensor) -> hl.Tensor:
        for hook in list(hooks.values()):
            replaced = hook(wrapped(gradient))
            gradient = gradient if replaced is None else handle_of(replaced)
        return gradient

    with hl.enable_grad():
        return handle.register_hook(on_handle)


def take_over_hooks(leaf: Tensor, before: Any, after: Any) -> None:
    """Each is a dict of hooks, or None."""
    if before is not None:
        leaf.__dict__.setdefault("_leaf_hooks", [None, None])[_BEFORE] = before
        _HOOKED[id(leaf)] = leaf
        # A frozen leaf keeps its hooks for when it thaws.
        requires_grad = leaf.requires_grad
        _call_with_gradient(leaf._hl.requires_grad_(), before)
        leaf._hl.requires_grad_(requires_grad)
    if after is not None:
        leaf.__dict__.setdefault("_leaf_hooks", [None, None])[_AFTER] = after
        _WAITING[id(leaf)] = leaf


def give_back_hooks(plain: Any) -> None:
    _WAITING.pop(id(plain), None)
    _HOOKED.pop(id(plain), None)
    internals.set_hooks(plain, *vars(plain).pop("_leaf_hooks", (None, None)))


def _add_to_leaf(leaf: Tensor, when: int, hook: Callable[[Any], Any]) -> Any:
    if vars(leaf).get("_leaf_hooks", (None, None))[when] is None:
        take_over_hooks(leaf, *[OrderedDict() if x == when else None for x in (_BEFORE, _AFTER)])
    hooks = leaf._leaf_hooks[when]
    removable = torch.utils.hooks.RemovableHandle(hooks)
    hooks[removable.id] = hook
    return removable


def _refuse_untracked(tensor: Tensor) -> None:
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")


@overrides("Tensor.register_hook")
def register_hook(tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    _refuse_untracked(tensor)
    return _add_to_leaf(tensor, _BEFORE, hook) if tensor.is_leaf else _call_with_gradient(tensor._hl, {0: hook})


@overrides("Tensor.register_post_accumulate_grad_hook")
def _register_post_accumulate_grad_hook(tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    _refuse_untracked(tensor)
    if not tensor.is_leaf:
        raise RuntimeError("post accumulate grad hooks cannot be registered on non-leaf tensors")
    return _add_to_leaf(tensor, _AFTER, hook)


@contextlib.contextmanager
def withholding_hooks() -> Iterator[None]:
    """Around passes that may each bring a leaf a part of its gradient. Its hooks are given the whole, at the end."""
    leaves = [(x, leaf) for x in _HOOKED.values() if (leaf := x._hl._leaf()) is not None]
    before = [(leaf.grad, leaf.hooks) for _, leaf in leaves]
    for _, leaf in leaves:
        leaf.grad, leaf.hooks = None, []
    try:
        yield
    finally:
        totals = [leaf.grad for _, leaf in leaves]
        for (_, leaf), (gradient, hooks) in zip(leaves, before, strict=True):
            leaf.grad, leaf.hooks = gradient, hooks
    for (x, _), total in zip(leaves, totals, strict=True):
        if total is not None:
            accumulate([x._hl], [total], True, torch.is_grad_enabled())


def run_after_accumulating(reached: list[Any]) -> None:
    """Takes Hotloop's leaves. The newest comes first, as a model's last layer does in PyTorch."""
    if not _WAITING:
        return
    waiting = {leaf: x for x in _WAITING.values() if (leaf := x._hl._leaf()) is not None}
    for leaf in sorted(waiting.keys() & set(reached), key=lambda leaf: -leaf.age):
        for hook in list(waiting[leaf]._leaf_hooks[_AFTER].values()):
            if hook(waiting[leaf]) is not None:
                raise RuntimeError("Tensor post accumulate grad hooks should return None.")

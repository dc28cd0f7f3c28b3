"""What the launcher does to a program: accelerates each module as it is called, and all that an optimizer is given.

The program did not ask for it, so a tensor stays plain for as long as a view of it or a graph would be left behind.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hotloop.torch import internals
from hotloop.torch.acceleration import can_change, take_over_if_unshared
from hotloop.torch.dispatch import WRITTEN_STORAGES
from hotloop.torch.threads import follow_thread_count

_MOST_TRIES = 4
"""A tensor that a passing view holds back gets another chance, and one that is shared for good soon costs nothing."""

_TRIES_LEFT: dict[int, int] = {}
"""By a module's `id`, since its class may define equality."""

_MODULES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""Those that may have plain tensors."""

_launched_process: int | None = None


def is_on() -> bool:
    """Not in a forked child, such as a DataLoader's worker."""
    return os.getpid() == _launched_process


def try_again() -> None:
    """For when tensors have been restored, for what may be a passing use."""
    _TRIES_LEFT.update(dict.fromkeys(_TRIES_LEFT, _MOST_TRIES))


def _may_accelerate() -> bool:
    return is_on() and not internals.is_tracing()


def _accelerate(module: Any) -> None:
    if id(module) not in _TRIES_LEFT:
        weakref.finalize(module, _TRIES_LEFT.pop, id(module), None).atexit = False
    tries = _TRIES_LEFT.get(id(module), _MOST_TRIES)
    if tries:
        is_done = all([take_over_if_unshared(x) for x in (*module.parameters(), *module.buffers())])  # noqa: C419
        _TRIES_LEFT[id(module)] = 0 if is_done else tries - 1


def _accelerate_with_callers(module: Any) -> None:
    """Those are the modules whose methods are running. That of a `forward` or a `generate` may never be called itself.

    Nothing changes while one is being built, so that its initial weights are the draws that PyTorch would make.
    """
    callers = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            owner := frame.f_locals.get("self"), torch.nn.Module
        ):
            if frame.f_code.co_name == "__init__":
                return
            callers.append(owner)
    _accelerate(module)
    for owner in callers:
        if id(owner) not in _TRIES_LEFT:
            _accelerate(owner)


def _accelerate_new_parameters(module: Any) -> None:
    for tensor in (*module.parameters(), *module.buffers()) if _may_accelerate() else ():
        take_over_if_unshared(tensor)


def _accelerate_written_modules() -> None:
    """Those that are written from accelerated tensors and may never be called, such as a running average of weights."""
    for key, module in list(_MODULES.items()):
        plain = [x for x in (*module.parameters(False), *module.buffers(False)) if can_change(x)]
        for tensor in plain:
            if internals.storage_of(tensor) in WRITTEN_STORAGES:
                take_over_if_unshared(tensor)
        if not plain:
            del _MODULES[key]
    WRITTEN_STORAGES.clear()


def _noting_the_module(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def noting(self: Any, *arguments: Any, **keywords: Any) -> None:
        method(self, *arguments, **keywords)
        if not torch.compiler.is_compiling():
            _MODULES[id(self)] = self

    return noting


def accelerate_everything() -> None:
    global _launched_process
    _launched_process = os.getpid()
    follow_thread_count()
    call, add_param_group = torch.nn.Module.__call__, torch.optim.Optimizer.add_param_group

    @functools.wraps(call)
    def accelerating_call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            if _TRIES_LEFT.get(id(module), 1) and _may_accelerate():
                _accelerate_with_callers(module)
            if WRITTEN_STORAGES and _may_accelerate():
                _accelerate_written_modules()
        return call(module, *arguments, **keywords)

    @functools.wraps(add_param_group)
    def add_accelerated_group(self: Any, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        for parameter in self.param_groups[-1]["params"] if _may_accelerate() else ():
            take_over_if_unshared(parameter)

    for name in ("register_parameter", "register_buffer", "__setstate__"):
        setattr(torch.nn.Module, name, _noting_the_module(getattr(torch.nn.Module, name)))
    torch.nn.Module.__call__ = accelerating_call
    torch.optim.Optimizer.add_param_group = add_accelerated_group
    internals.after_lazy_initialization(_accelerate_new_parameters)

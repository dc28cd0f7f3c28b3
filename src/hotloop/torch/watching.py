"""Keeps what a module computes from its plain inputs on Hotloop, in programs that differentiate by those inputs.

A model that starts with `torch.cat([x, t])` leaves that step to PyTorch, since `x` and `t` are plain. Every derivative
by them then crosses between the libraries, which ends a trace each way. Once that has been seen, the plain inputs of an
accelerated module are watched for the length of its call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from hotloop.torch import internals
from hotloop.torch.crossing import KNOWN_CLASSES, handle_of, is_supported
from hotloop.torch.dispatch import on_metadata
from hotloop.torch.nesting import mapped, tensors_in
from hotloop.torch.tensor import Tensor, wrapped

_FIRST_STEPS = frozenset(
    (
        *("cat", "concat", "concatenate", "stack", "hstack", "column_stack", "split", "chunk", "unbind"),
        *("__getitem__", "view", "reshape", "unsqueeze", "add", "sub", "mul", "div", "neg", "pow", "matmul"),
        *("__rsub__", "__rdiv__", "__pow__", "sin", "cos", "exp", "tanh", "sqrt", "square"),
    )
)
"""What models do first with coordinates. Anything else stays with PyTorch, and is merely slower."""


class _Watched(torch.Tensor):  # type: ignore[misc]
    """A plain tensor in all but its class."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if Tensor in types:
            return NotImplemented
        if getattr(function, "__name__", None) in _FIRST_STEPS and "out" not in keywords and torch.is_grad_enabled():
            given = on_metadata(mapped, _accelerated_if_tracked, arguments, _Watched)
            if any(isinstance(x, Tensor) for x in tensors_in(given)):
                return function(*given, **keywords)
        return on_metadata(function, *arguments, **keywords)


KNOWN_CLASSES.add(_Watched)


def _accelerated_if_tracked(tensor: Any) -> Any:
    return wrapped(handle_of(tensor)) if tensor.requires_grad else tensor


def _call_watching(call: Callable[..., Any], module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    inputs = [
        x for x in arguments if x.__class__ is torch.Tensor and x.is_floating_point() and x.is_leaf and is_supported(x)
    ]
    if not inputs or not isinstance(next(module.parameters(), None), Tensor):
        return call(module, *arguments, **keywords)
    try:
        for x in inputs:
            x.__class__ = _Watched
        return call(module, *arguments, **keywords)
    finally:
        for x in inputs:
            x.__class__ = torch.Tensor


@functools.cache
def start_watching() -> None:
    internals.surround_module_calls(_call_watching)

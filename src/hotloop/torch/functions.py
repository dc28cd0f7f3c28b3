"""`torch.autograd.Function` on accelerated tensors. PyTorch's `apply` would not see that they require gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import hotloop as hl
from hotloop.arrays.conversion import value_of
from hotloop.arrays.writing import write
from hotloop.autograd.function import gives_one_for_each
from hotloop.torch import internals
from hotloop.torch.crossing import copied_out, handle_of, is_supported
from hotloop.torch.dispatch import on_metadata
from hotloop.torch.modes import in_hotloops_mode, in_pytorchs_mode
from hotloop.torch.tensor import Tensor, rebind, wrapped


class Context(torch.autograd.function.FunctionCtx):  # type: ignore[misc]
    """What a function's `forward` leaves for its `backward`. As in PyTorch, it is also the results' `grad_fn`."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    materialize_grads = True

    def __init__(self, function: Any) -> None:
        self._function = function
        self._saved: tuple[Any, ...] = ()
        self._prehooks: list[Any] = []
        self._hooks: list[Any] = []

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self._saved

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def register_prehook(self, hook: Callable[..., Any]) -> Any:
        return hl.return_types.HookHandle(self._prehooks, hook)

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        return hl.return_types.HookHandle(self._hooks, hook)


def _listed(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def _is_held(x: Any) -> bool:
    return isinstance(x, Tensor) or (isinstance(x, torch.Tensor) and is_supported(x))


class _Call:
    """One `apply`. `positions` are those of the arguments that are tensors, and `output` is what `forward` gave."""

    __slots__ = ("arguments", "context", "keywords", "output", "positions")

    def __init__(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.arguments, self.keywords, self.context, self.positions = arguments, keywords, Context(function), []
        needs = []
        for n, x in enumerate(arguments):
            needs.append(isinstance(x, torch.Tensor) and x.requires_grad)
            if _is_held(x):
                self.positions.append(n)
            elif needs[-1]:
                raise NotImplementedError(
                    f"hotloop.torch: {function.__name__} cannot give a gradient to a sparse or quantized tensor"
                )
        self.context.needs_input_grad = tuple(needs)

    def run(self) -> None:
        function = self.context._function
        if internals.defines_setup_context(function):
            self.output = function.forward(*self.arguments, **self.keywords)
            function.setup_context(self.context, self.arguments, self.output)
        else:
            self.output = function.forward(self.context, *self.arguments, **self.keywords)


class _Bridge(hl.autograd.Function):
    """Takes a call, and a handle for each tensor among its arguments."""

    @staticmethod
    def forward(bridge: Any, call: _Call, *handles: Any) -> Any:
        in_hotloops_mode(call.run)
        context = bridge.context = call.context
        bridge.positions, bridge.unsupported = call.positions, {}
        # A plain tensor that is both saved and returned must have one handle.
        known = dict(zip(map(id, map(call.arguments.__getitem__, call.positions)), handles))
        for x in context.dirty_tensors:
            # It is a result now, and if it is saved, it has the history of one.
            known[id(x)] = handle_of(x).copy()

        def handle(x: Any) -> Any:
            if id(x) not in known:
                known[id(x)] = handle_of(x)
            return known[id(x)]

        saved = []
        for n, x in enumerate(context.to_save):
            saved.append(handle(x) if _is_held(x) else None)
            if saved[-1] is None:
                bridge.unsupported[n] = x
        bridge.save_for_backward(*saved)
        bridge.mark_non_differentiable(*map(handle, context.non_differentiable))
        bridge.set_materialize_grads(context.materialize_grads)
        context.to_save = context.non_differentiable = ()
        return tuple([handle(y) if _is_held(y) else y for y in _listed(call.output)])

    @staticmethod
    def backward(bridge: Any, *cotangents: Any) -> Any:
        context = bridge.context
        given = tuple([x if x is None else wrapped(x) for x in cotangents])
        for hook in list(context._prehooks):
            given = hook(given) or given
        context._saved = tuple(
            [bridge.unsupported[n] if x is None else wrapped(x) for n, x in enumerate(bridge.saved_tensors)]
        )
        try:
            has_vjp = context._function.vjp is not torch.autograd.Function.vjp
            found = (context._function.vjp if has_vjp else context._function.backward)(context, *given)
        finally:
            context._saved = ()
        found, count = _listed(found), len(context.needs_input_grad)
        if not gives_one_for_each(found, count):
            raise RuntimeError(
                f"function {context.name()} returned an incorrect number of gradients "
                f"(expected {count}, got {len(found)})"
            )
        gradients = tuple([found[n] if context.needs_input_grad[n] else None for n in bridge.positions])
        for hook in list(context._hooks):
            gradients = hook(gradients, given) or gradients
        return None, *[x if x is None else handle_of(x if _is_held(x) else x.to_dense()) for x in gradients]


def _apply_accelerated(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    call = _Call(function, arguments, keywords)
    handles = _Bridge.apply(call, *map(handle_of, map(arguments.__getitem__, call.positions)))
    output, context = call.output, call.context
    results, dirty, context.dirty_tensors = [], set(map(id, context.dirty_tensors)), ()
    for y, handle in zip(_listed(output), handles, strict=True):
        if id(y) in dirty and handle.requires_grad:
            if not isinstance(y, Tensor):
                raise NotImplementedError(
                    f"hotloop.torch: {function.__name__} writes a gradient to a plain tensor; accelerate() that"
                )
            write(y._hl, value_of(handle.copy()))
        elif _is_held(y) and id(y) not in dirty:
            y = wrapped(handle)
        if isinstance(y, Tensor) and handle.requires_grad:
            y._node = context
        results.append(y)
    return getattr(output, "_make", tuple)(results) if isinstance(output, tuple) else results[0]


class _Plain(torch.autograd.Function):  # type: ignore[misc]
    """A plain copy of an accelerated tensor, with the history that C++ has for it."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Any:
        return copied_out(tensor._hl)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


def _apply(function: Any, on_pytorch: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if function is not _Plain and any(isinstance(x, Tensor) for x in arguments):
        return in_pytorchs_mode(_apply_accelerated, function, arguments, keywords)
    output = on_pytorch(*arguments, **keywords)
    # A function of plain tensors may still use accelerated ones, as a checkpoint does. Then only C++ has the history.
    for y in _listed(output):
        if isinstance(y, Tensor) and on_metadata(torch.Tensor.requires_grad.__get__, y):
            rebind(y, handle_of(_Plain.apply(y)))
    return output


internals.intercept_functions(_apply)

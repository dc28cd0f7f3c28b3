"""Ops whose backward pass is the user's own Python."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.arrays.conversion import astype, beside, value_of, would_cut_gradient
from hotloop.arrays.creation import zeros
from hotloop.arrays.gradients import IN_JVP, check_same_device
from hotloop.arrays.nesting import flatten
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.writing import origin_of, with_origin
from hotloop.ir.types import broadcasts_to
from hotloop.runtime.flush import READ_IN_JIT
from hotloop.runtime.grad_mode import in_grad_mode
from hotloop.runtime.state import is_grad_enabled, is_replayed
from hotloop.runtime.tape import PythonNode
from hotloop.runtime.values import Value, ValueType, value_type


class FunctionContext:
    """What `forward` leaves for `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...], are_tensors: list[bool]) -> None:
        self.needs_input_grad, self._are_tensors = needs_input_grad, are_tensors
        self._saved: list[tuple[Value | None, int | None]] | None = []
        """Each value, and which result it is. A result's history is this op, so holding that would make a cycle."""
        self._to_save: Sequence[Tensor | None] = ()
        self._constant_results: Sequence[Tensor] = ()
        self._results: list[tuple[weakref.ref[Tensor], int]] = []
        """The very tensors that `forward` returned, which it may have kept, and their positions."""
        self._materializes = True
        self._node: weakref.ref[PythonNode] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = tensors

    def mark_non_differentiable(self, *results: Tensor) -> None:
        self._constant_results = results

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None and not zeros for a result that no gradient reached."""
        self._materializes = value

    def _attach(self, node: PythonNode, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        """Gives the results with the node for their history."""
        self._node, constant, inputs = weakref.ref(node), set(map(id, self._constant_results)), set(map(id, arguments))
        attached, own_results = [], {}
        for n, y in enumerate(results):
            if not isinstance(y, Tensor):
                attached.append(y)
                continue
            value = value_of(y)
            flows = value.type.dtype.is_inexact and id(y) not in constant
            attached.append(wrap(with_origin(value, (node, n) if flows else None)))
            if flows and id(y) not in inputs:
                own_results[id(y)] = n
        for n in own_results.values():
            self._results.append((weakref.ref(results[n]), n))
        self._saved = [(None if x is None else value_of(x), own_results.get(id(x))) for x in self._to_save]
        self._to_save = self._constant_results = ()
        return attached

    def _with_results_tracked(self, backward: Callable[..., Any], cotangents: Sequence[Tensor | None]) -> Any:
        """Lends their history to results kept as attributes, so that a higher derivative flows through them too."""
        if not is_grad_enabled():
            return backward(self, *cotangents)
        node = self._node and self._node()
        kept = [(y, y._value, n) for reference, n in self._results if (y := reference()) is not None]
        try:
            for y, _, n in kept:
                y._value = with_origin(value_of(y), (node, n))
            return backward(self, *cotangents)
        finally:
            for y, value, _ in kept:
                y._value = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._saved is None:
            raise RuntimeError(
                "an earlier backward pass has freed the saved tensors; pass retain_graph=True to that one"
            )
        node = self._node and self._node()
        return tuple([x and wrap(x if n is None else with_origin(x, (node, n))) for x, n in self._saved])


def _packed(results: list[Any], like: Any) -> Any:
    return getattr(like, "_make", tuple)(results) if isinstance(like, tuple) else results[0]


def gives_one_for_each(gradients: Sequence[Any], count: int) -> bool:
    """Whether there are as many as inputs, leaving aside any further ones that are None."""
    return len(gradients) == count or (len(gradients) > count and all(x is None for x in gradients[count:]))


def fitted_gradient(gradient: Tensor, like: ValueType, source: str) -> Value:
    """Undoes broadcasting and promotion."""
    if gradient._value is not None and gradient._value.type in (like, like.twin):
        return gradient._value
    check_same_device(gradient.device, like.device)
    if not broadcasts_to(like.shape, gradient.shape):
        raise RuntimeError(f"{source} gave a gradient of shape {gradient.shape} for an input of shape {like.shape}")
    if gradient.shape != like.shape:
        padded = (1,) * (gradient.ndim - len(like.shape)) + like.shape
        gradient = gradient.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(like.shape)
    if gradient.dtype.is_complex and not like.dtype.is_complex:
        gradient = gradient.real
    return value_of(astype(gradient, like.dtype, copy=False))


class Function:
    """Subclass it with static `forward` and `backward` methods, and call `apply`, as in PyTorch.

    The trace is cut at the op, and the code on either side, and inside both methods, is compiled as usual.
    """

    @staticmethod
    def forward(*arguments: Any, **keywords: Any) -> Any:
        """From a context and the inputs to the results. No gradients are tracked inside it."""
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Define this, and `forward` takes no context."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """From the results' gradients to one for each input, or None."""
        raise NotImplementedError("a Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        """Run `forward`, and give its results a history that leads to `backward`."""
        if cls.setup_context is not Function.setup_context:
            # It is told of every input, including those left to their defaults.
            bound = inspect.signature(cls.forward).bind(*arguments)
            bound.apply_defaults()
            arguments = bound.args
        tracked = [value_of(x) if would_cut_gradient(x) else None for x in arguments]
        for x in arguments:
            if isinstance(x, (list, tuple, dict)) and any(map(would_cut_gradient, flatten(x)[0])):
                raise TypeError(
                    f"{cls.__name__}.apply: a tensor inside a list, tuple or dict gets no gradient; "
                    "pass it as an argument of its own, or detach it"
                )
        if any(tracked) and is_replayed():
            raise RuntimeError(READ_IN_JIT)
        # Every view has been read by now, so one flush serves all the arguments.
        edges = [origin_of(value) if value else None for value in tracked]
        context = FunctionContext(tuple(map(bool, edges)), [isinstance(x, Tensor) for x in arguments])
        output = in_grad_mode(False, cls._forward, context, arguments)
        results = list(output) if isinstance(output, tuple) else [output]
        if not any(edges):
            # Even a tracked tensor that `forward` merely hands back has no history as its result.
            return _packed([y.detach() if isinstance(y, Tensor) and y.requires_grad else y for y in results], output)

        if isinstance(output, (list, dict)) and any(
            isinstance(y, Tensor) and y.dtype.is_inexact for y in flatten(output)[0]
        ):
            raise TypeError(f"{cls.__name__}.forward: no gradient flows from a {type(output).__name__}; return a tuple")
        input_types = [x.type if x else None for x in tracked]
        result_types = [value_type(y.dtype, y.shape, y.device) if isinstance(y, Tensor) else None for y in results]
        node = PythonNode(edges, functools.partial(cls._pull_back, context, input_types, result_types))
        return _packed(context._attach(node, arguments, results), output)

    @classmethod
    def _forward(cls, context: FunctionContext, arguments: tuple[Any, ...]) -> Any:
        if cls.setup_context is Function.setup_context:
            return cls.forward(context, *arguments)
        output = cls.forward(*arguments)
        cls.setup_context(context, arguments, output)
        return output

    @classmethod
    def _pull_back(
        cls,
        context: FunctionContext,
        inputs: Sequence[ValueType | None],
        results: Sequence[ValueType | None],
        cotangents: dict[int, Value],
        retains: bool,
    ) -> dict[int, Value]:
        incoming: list[Tensor | None] = []
        for n, y in enumerate(results):
            if n in cotangents:
                incoming.append(wrap(cotangents[n]))
            else:
                incoming.append(zeros(y.shape, dtype=y.dtype, device=y.device) if y and context._materializes else None)
        given = context._with_results_tracked(cls.backward, incoming)
        gradients = given if isinstance(given, tuple) else (given,)
        if not gives_one_for_each(gradients, len(inputs)):
            raise RuntimeError(f"{cls.__name__}.backward gave {len(gradients)} gradients for {len(inputs)} inputs")
        for position, (gradient, is_tensor) in enumerate(zip(gradients, context._are_tensors)):
            if gradient is not None and not is_tensor:
                raise RuntimeError(f"{cls.__name__}.backward gave a gradient for input {position}, which is no tensor")
        # A forward derivative differentiates `backward` itself, so one that hides its arithmetic would give zeros.
        if IN_JVP.get() and any(x is not None and not getattr(x, "requires_grad", False) for x in gradients):
            raise RuntimeError(f"jvp: {cls.__name__}.backward has to be made of differentiable tensor ops")
        if not retains and context._saved:
            context._saved = None
        return {
            position: fitted_gradient(beside(gradient, like.device), like, f"{cls.__name__}.backward")
            for position, (gradient, like) in enumerate(zip(gradients, inputs))
            if gradient is not None and like is not None
        }

"""A custom op: its type rule, its kernels and its derivative, and what a call does with them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hotloop.arrays.conversion import as_number, astype, beside, device_of, value_of, would_cut_gradient
from hotloop.arrays.exchange import from_dlpack
from hotloop.arrays.nesting import Nesting, flatten, flatten_like
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.autograd.function import Function, fitted_gradient
from hotloop.compiler.registry import Choice, Offer, choose
from hotloop.extending.deferred import Deferred, deferred
from hotloop.extending.derivative import IN_DERIVATIVE, Rule, history_op, recorded
from hotloop.extending.host_kernel import KernelCall, as_primitive, check_results, result_types
from hotloop.ir.dtypes import ALL, DType, as_dtype, holds_exactly, int64
from hotloop.ir.graph import Primitive
from hotloop.runtime.grad_mode import no_grad
from hotloop.runtime.recorder import record_fallible, record_many
from hotloop.runtime.reentry import interrupting
from hotloop.runtime.state import forbid_replay, is_busy
from hotloop.runtime.values import HOST, MixedDevices, Value

F = TypeVar("F", bound=Callable[..., Any])

_KINDS = (HOST, "cuda", "opencl")


class CustomOp:
    """An op made by `hl.custom_op`. KernelCall it like a function.

    Its inputs go by position: tensors, Python numbers, None, and lists of those. Keywords are hashable settings, each
    value of which makes a trace of its own.
    """

    def __init__(self, type_rule: Callable[..., Any]) -> None:
        self.__name__, self.__doc__ = getattr(type_rule, "__name__", "custom_op"), type_rule.__doc__
        self.__qualname__ = getattr(type_rule, "__qualname__", self.__name__)
        self.__module__ = getattr(type_rule, "__module__", __name__)
        self._type_rule, self._history = type_rule, history_op(self.__name__)
        self._offers: dict[str, list[Offer[Callable[..., Any]]]] = {kind: [] for kind in _KINDS}
        self._derivative: Callable[..., Any] | None = None

    def kernel(self, device: str = "cpu", dtypes: Iterable[DType] | None = None) -> Callable[[F], F]:
        """Decorates a kernel for "cpu", "cuda" or "opencl". Every input and result must have one of `dtypes`.

        One for the CPU takes read-only NumPy arrays, and runs within a compiled plan. One for a GPU runs at the call,
        on tensors, and gives tensors or any arrays that speak DLPack.
        """
        if device not in _KINDS:
            raise ValueError(f"{self.__name__}: a kernel is for one of {', '.join(map(repr, _KINDS))}, not {device!r}")
        accepted = ALL if dtypes is None else tuple(map(as_dtype, dtypes))

        def register(function: F) -> F:
            kernel = as_primitive(self.__name__, self._type_rule, function) if device == HOST else function
            self._offers[device].append(Offer(accepted, kernel))
            return function

        return register

    def derivative(self, function: F) -> F:
        """Decorates the derivative, which is written with tensors, and may use this op.

        It takes the result's gradient and the result, or a tuple of each, and then the op's own arguments. It gives a
        tuple with a gradient or None for each positional argument, and a list of them for a list.

        It is recorded whenever the op is called on a tensor that requires a gradient, and should only compute.
        """
        self._derivative = function
        return function

    def _choice(self, device: str, dtypes: set[DType]) -> Choice[Callable[..., Any]]:
        for kind in (device.partition(":")[0], HOST):
            if choice := choose(self._offers[kind], dtypes, lambda narrow, wide: holds_exactly(wide, narrow)):
                return choice
        offered = [f"{kind}: {list(x.dtypes)}" for kind, offers in self._offers.items() for x in offers]
        raise TypeError(
            f"{self.__name__}: no kernel takes {sorted(dtypes, key=str)} on {device}; "
            f"on offer: {'; '.join(offered) or 'nothing'}"
        )

    def _run(self, call: KernelCall, inputs: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
        name, device = self.__name__, device_of(*inputs)
        wanted, is_single = result_types(name, self._type_rule, call, inputs)
        kernel, casts = self._choice(device, {x.dtype for x in (*wanted, *inputs) if hasattr(x, "dtype")})
        inputs = [astype(x, casts.get(x.dtype, x.dtype), copy=False) if isinstance(x, Tensor) else x for x in inputs]
        types = result_types(name, self._type_rule, call, inputs)[0] if casts else wanted
        if isinstance(kernel, Primitive):
            call = call._replace(dtypes=tuple(x.dtype for x in types), ranks=tuple(len(x.shape) for x in types))
            operands = [value_of(x) if isinstance(x, Tensor) else x for x in inputs]
            sizes = tuple(size for x in types for size in x.shape)
            results = list(map(wrap, record_fallible(kernel, [*operands, sizes], (call,))))
        else:
            # Under `hl.jit`, what the kernel does outside Hotloop would not be repeated.
            forbid_replay()
            results = [from_dlpack(x, device=device) for x in flatten(call.apply(kernel, inputs))[0]]
            check_results(name, results, types)
        results = [astype(y, type.dtype, copy=False) for y, type in zip(results, wanted, strict=True)]
        return results[0] if is_single else tuple(results)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        leaves, nesting = flatten(arguments)
        numbers, device = [as_number(x) for x in leaves], device_of(*leaves)
        if None not in numbers:
            raise TypeError(f"{self.__name__}: takes at least one tensor")
        if any(isinstance(number, int) and not int64.lowest <= number <= int64.highest for number in numbers):
            raise OverflowError(f"{self.__name__}: a Python integer among its inputs is out of range for int64")
        inputs = [beside(x, device) if number is None else number for x, number in zip(leaves, numbers)]
        if len(used := {x.device for x in inputs if isinstance(x, Tensor)}) > 1:
            raise MixedDevices(f"{self.__name__}: got tensors on {' and on '.join(sorted(used))}; use to_device")
        settings = tuple(sorted(keywords.items()))
        for key, value in settings:
            if isinstance(value, Tensor) or value.__hash__ is None:
                raise TypeError(f"{self.__name__}: {key} is a setting, and must be hashable; pass inputs by position")
        call = KernelCall(nesting, tuple(number is not None for number in numbers), settings, repr(settings))
        if not any(map(would_cut_gradient, inputs)):
            return self._run(call, inputs)
        if is_busy():
            return interrupting(self._run_tracked, call, inputs)
        return self._run_tracked(call, inputs)

    def _run_tracked(self, call: KernelCall, inputs: Sequence[Any]) -> Any:
        with no_grad():
            output = self._run(call, inputs)
        results = list(map(value_of, flatten(output)[0]))
        tensors = [value_of(x) for x in inputs if isinstance(x, Tensor)]
        numbers = [x for x in inputs if not isinstance(x, Tensor)]
        gradients = _Gradients(self, call, len(results), isinstance(output, Tensor))
        found: tuple[Rule | None, list[Any]] | None
        if self._derivative is None:
            found = None, []
        elif IN_DERIVATIVE.get():
            found = gradients.deferred_rule(tensors), numbers
        else:
            found = recorded(lambda given: gradients([*given, *numbers]), results, tensors)
        if found is None:
            tracked = _InPython.apply(gradients, numbers, tuple(map(wrap, results)), *map(wrap, tensors))
        else:
            rule, further = found
            tracked = tuple(map(wrap, record_many(self._history, [*results, *tensors, *further], (len(results), rule))))
        return tracked[0] if gradients.is_single else tracked

    def __reduce__(self) -> str:
        """Like a function, it is pickled by its name, and is its own copy."""
        return self.__qualname__


@dataclass(frozen=True)
class _Gradients:
    """The user's derivative on a flat list: the cotangents, the results, the tensor inputs, and then the numbers."""

    op: CustomOp
    call: KernelCall
    result_count: int
    is_single: bool

    def __call__(self, operands: Sequence[Any]) -> list[Tensor | None]:
        """A gradient or None for each tensor input."""
        name, call, count = self.op.__name__, self.call, self.result_count
        assert self.op._derivative is not None and call.nesting is not None
        end = 2 * count + call.are_numbers.count(False)
        tensors, numbers = iter(operands[2 * count : end]), iter(operands[end:])
        inputs = [next(numbers if is_number else tensors) for is_number in call.are_numbers]
        types = [value_of(x).type for x in operands[2 * count : end]]
        head = operands[:2] if self.is_single else (tuple(operands[:count]), tuple(operands[count : 2 * count]))
        given = call.apply(self.op._derivative, inputs, *head)
        given = given if isinstance(given, tuple) else (given,)
        if len(given) != len(call.nesting.items):
            raise ValueError(
                f"{name}: its derivative gave {len(given)} gradients for {len(call.nesting.items)} arguments"
            )
        flat: list[Any] = []
        for gradient, nesting in zip(given, call.nesting.items):
            is_absent = gradient is None and nesting is not None
            flat += (
                [None] * _leaf_count(nesting)
                if is_absent
                else flatten_like(gradient, nesting, f"{name}: the gradients")
            )
        of_tensors = [g for g, is_number in zip(flat, call.are_numbers) if not is_number]
        return [
            wrap(fitted_gradient(beside(g, like.device), like, f"{name}: its derivative"))
            if g is not None and like.dtype.is_float
            else None
            for g, like in zip(of_tensors, types, strict=True)
        ]

    def deferred_rule(self, tensors: Sequence[Value]) -> Rule:
        start, number_count = 2 * self.result_count, self.call.are_numbers.count(True)
        are_numbers = (False,) * (start + len(tensors)) + (True,) * number_count
        function = Deferred(self, tuple(range(start, start + len(tensors))), are_numbers, tensors[0].type.device)
        return Rule(deferred, (function,), tuple(range(len(tensors))))


class _InPython(Function):
    """Gives the results a history whose derivative cannot be recorded. The trace is cut there."""

    @staticmethod
    def forward(context: Any, gradients: _Gradients, numbers: list[Any], results: Any, *tensors: Tensor) -> Any:
        context.gradients, context.numbers = gradients, numbers
        context.save_for_backward(*results, *tensors)
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        return None, None, None, *context.gradients([*cotangents, *context.saved_tensors, *context.numbers])


def _leaf_count(nesting: Nesting | None) -> int:
    return 1 if nesting is None else sum(map(_leaf_count, nesting.items))


def custom_op(type_rule: Callable[..., Any]) -> CustomOp:
    """Declare an op by its type rule, whose name it takes. Then give it kernels and a derivative.

    The rule takes the op's arguments with an `hl.TensorType` for each tensor, raises for bad ones, and gives the type
    of the result, or a sequence of them.
    """
    return CustomOp(type_rule)

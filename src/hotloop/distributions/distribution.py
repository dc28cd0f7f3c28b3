"""The base of all distributions: shapes, parameters and their checks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from hotloop.arrays.conversion import ShapeLike, as_number, as_shape, asarray, beside, device_of
from hotloop.arrays.creation import full
from hotloop.arrays.elementwise import sqrt
from hotloop.arrays.manipulation import broadcast_shapes, broadcast_to
from hotloop.arrays.requirements import required
from hotloop.arrays.tensor import Tensor, TensorLike
from hotloop.distributions.constraints import REAL, Constraint
from hotloop.ir.dtypes import DType, promote
from hotloop.runtime.default_dtype import get_default_dtype
from hotloop.runtime.grad_mode import no_grad
from hotloop.runtime.state import is_readable
from hotloop.runtime.values import HOST

Method = TypeVar("Method", bound=Callable[..., Tensor])


def parameter(name: str) -> Any:
    return property(lambda self: self._parameter(name))


def follows_value(method: Method) -> Method:
    """For a method of a value: parameters that were not given as tensors go to that value's device."""

    @functools.wraps(method)
    def placed(self: Distribution, value: TensorLike) -> Tensor:
        return method(self._on(device_of(value)), value)

    return cast(Method, placed)


def _copied_to(x: Tensor, device: str) -> Tensor:
    """A constant is made there afresh, since the body of a loop cannot move a tensor."""
    return asarray(x.numpy(), device=device) if is_readable() and not x.requires_grad else x.to_device(device)


def the_one_given(**alternatives: Any) -> dict[str, Any]:
    given = {name: x for name, x in alternatives.items() if x is not None}
    if len(given) != 1:
        raise ValueError(f"give exactly one of {', '.join(alternatives)}")
    return given


class Distribution:
    """A batch of distributions. A draw has the shape `sample_shape + batch_shape + event_shape`."""

    has_rsample = False
    _constraints: ClassVar[dict[str, Constraint]] = {}
    _support: ClassVar[Constraint] = REAL
    _given: dict[str, Tensor | float]
    """The caller's own tensors, so that a distribution follows an optimizer's updates of them."""
    _dtype: DType
    _device: str = HOST
    _has_tensors = True

    def __init__(
        self, batch_shape: ShapeLike = (), event_shape: ShapeLike = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape = as_shape(batch_shape), as_shape(event_shape)
        self._validates = validate_args is None or validate_args
        self._given = {}

    def _define(self, validate_args: bool | None, **parameters: Any) -> None:
        """In place of `__init__`, for a subclass whose shapes follow from its parameters."""
        self._device = device_of(*parameters.values())
        self._has_tensors = any(isinstance(x, Tensor) for x in parameters.values())
        # Python's floats take the precision of the tensors beside them.
        floats = [x.dtype for x in parameters.values() if isinstance(x, Tensor) and x.dtype.is_float]
        beside_tensors = functools.reduce(promote, floats) if floats else None
        given: dict[str, Tensor | float] = {}
        shapes = []
        for name, x in parameters.items():
            rank, number = self._constraints[name].rank, as_number(x)
            given[name] = x = self._tensor(x, beside_tensors) if number is None else float(number)
            shape = x.shape if isinstance(x, Tensor) else ()
            if len(shape) < rank:
                raise ValueError(f"{type(self).__name__}: {name} needs at least {rank} axes, and has shape {shape}")
            shapes.append(shape[: len(shape) - rank])
            floats += [x.dtype] if isinstance(x, Tensor) and x.dtype.is_float else []
        Distribution.__init__(self, broadcast_shapes(*shapes), (), validate_args)
        self._given, self._dtype = given, functools.reduce(promote, floats) if floats else get_default_dtype()
        for name, x in given.items():
            if isinstance(x, float):
                self._checked(x, self._constraints[name], name)

    def _on(self, device: str) -> Self:
        """One that was given no tensor has no device of its own, as a Python number has none."""
        if self._has_tensors or device is HOST:
            return self
        twin = copy.copy(self)
        twin._device = device
        twin._given = {name: _copied_to(x, device) if isinstance(x, Tensor) else x for name, x in self._given.items()}
        return twin

    def _tensor(self, x: Any, of_python_numbers: DType | None) -> Tensor:
        return beside(x, self._device, None if isinstance(x, np.ndarray) else of_python_numbers)

    def _checked(self, x: Any, constraint: Constraint, name: str) -> Any:
        if not self._validates:
            return x
        return required(x, constraint.holds(x), f"{type(self).__name__}: {name} must be {constraint.description}")

    def _compact(self, name: str) -> Tensor:
        """A parameter, checked but not broadcast."""
        x = self._given[name]
        if not isinstance(x, Tensor):
            return full((), x, dtype=self._dtype, device=self._device)
        checked: Tensor = self._checked(asarray(x, dtype=self._dtype), self._constraints[name], name)
        return checked

    def _batched(self, x: Tensor, rank: int = 0) -> Tensor:
        shape = self.batch_shape + x.shape[x.ndim - rank :]
        return x if x.shape == shape else broadcast_to(x, shape)

    def _parameter(self, name: str) -> Tensor:
        return self._batched(self._compact(name), self._constraints[name].rank)

    def _floats(self, value: TensorLike) -> Tensor:
        x = self._tensor(value, self._dtype)
        return asarray(x, dtype=promote(x.dtype, self._dtype))

    def _observed(self, value: TensorLike) -> Tensor:
        x, rank = self._floats(value), len(self.event_shape)
        if rank and x.shape[-rank:] != self.event_shape:
            raise ValueError(f"{type(self).__name__}: a value of shape {x.shape} must end in {self.event_shape}")
        checked: Tensor = self._checked(x, self._support, "a value")
        return checked

    def _extended_shape(self, sample_shape: ShapeLike = ()) -> tuple[int, ...]:
        return as_shape(sample_shape) + self.batch_shape + self.event_shape

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Draws that have no gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Draws through which gradients flow to the parameters, where `has_rsample` is true."""
        raise self._lacks("rsample")

    def log_prob(self, value: TensorLike) -> Tensor:
        """The logarithm of the density, or of the probability."""
        raise self._lacks("log_prob")

    def cdf(self, value: TensorLike) -> Tensor:
        """The probability of a draw that is no greater. `Normal`, `LogNormal` and `Uniform` have it."""
        raise self._lacks("cdf")

    def icdf(self, value: TensorLike) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        """In nats. `Poisson` has none."""
        raise self._lacks("entropy")

    @property
    def mean(self) -> Tensor:
        """The mean of each element of a draw."""
        raise self._lacks("mean")

    @property
    def variance(self) -> Tensor:
        """The variance of each element of a draw."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return sqrt(self.variance)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_shape={self.batch_shape}, event_shape={self.event_shape})"

"""Random draws. They follow PyTorch's generators, and are another stream than its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import hotloop as hl
from hotloop.arrays.requirements import required
from hotloop.ir.dtypes import DType
from hotloop.runtime.values import Leaf
from hotloop.torch.arguments import cast, need
from hotloop.torch.dispatch import translates
from hotloop.torch.drawing import drawing
from hotloop.torch.translations.creation import as_leaf, kind_like
from hotloop.torch.translations.ordering import insertion_points


def _numbers(*parameters: Any) -> None:
    need(all(isinstance(x, int | float) and math.isfinite(x) for x in parameters))


def _uniform(x: hl.Tensor, a: float = 0, b: float = 1, *, to: float | None = None, **named: Any) -> hl.Tensor:
    low, high = named.pop("from", a), b if to is None else to
    _numbers(low, high)
    need(not named)
    return hl.random.uniform(x.shape, low, high, dtype=x.dtype, device=x.device)


def _normal(x: hl.Tensor, mean: float = 0, std: float = 1) -> hl.Tensor:
    _numbers(mean, std)
    return hl.random.normal(x.shape, mean, std, dtype=x.dtype, device=x.device)


def _exponential(x: hl.Tensor, lambd: float = 1) -> hl.Tensor:
    _numbers(lambd)
    return hl.random.exponential(x.shape, 1 / lambd, dtype=x.dtype, device=x.device)


def _log_normal(x: hl.Tensor, mean: float = 1, std: float = 2) -> hl.Tensor:
    need(std > 0)
    return hl.exp(_normal(x, mean, std))


def _bernoulli(x: hl.Tensor, p: Any = 0.5) -> hl.Tensor:
    need(not isinstance(p, hl.Tensor) or (p.dtype.is_float and (x.shape or not p.shape)))
    return cast(hl.random.bernoulli(p, x.shape, device=x.device), x.dtype)


def _integers(x: hl.Tensor, low: int, high: int | None = None) -> hl.Tensor:
    low, high = (0, low) if high is None else (low, high)
    need(low.__class__ is high.__class__ is int and (not x.dtype.is_bool or (low, high) == (0, 2)))
    # Beyond this, floats skip integers.
    need(not x.dtype.is_float or max(-low, high) <= 2 / hl.finfo(x.dtype).eps)
    dtype: DType = x.dtype if x.dtype.is_integer else hl.int64
    return cast(hl.random.randint(low, high, x.shape, dtype=dtype, device=x.device), x.dtype)


def _fills(name: str, draw: Callable[..., hl.Tensor]) -> None:
    @translates(f"Tensor.{name}")
    def fill(input: hl.Tensor, /, *parameters: Any, generator: Any = None, **named: Any) -> hl.Tensor:
        # A weight is seldom drawn but to initialize it, and then a seed should give the model that PyTorch's does.
        need(not input.dtype.is_complex and not isinstance(input._root().origin, Leaf))
        with drawing(generator):
            input[...] = draw(input, *parameters, **named)
        return input


def _makes_like(name: str, draw: Callable[..., hl.Tensor]) -> None:
    @translates(name)
    def make(
        input: hl.Tensor, *bounds: Any, generator: Any = None, requires_grad: bool = False, **named: Any
    ) -> hl.Tensor:
        bounds = (*bounds, *[named.pop(bound) for bound in ("low", "high") if bound in named])
        dtype, device = kind_like(input, **named)
        need(not dtype.is_complex and (not bounds or draw is _integers))
        is_alike = dtype is input.dtype and device is input.device
        with drawing(generator):
            drawn = draw(input if is_alike else hl.empty_like(input, dtype=dtype, device=device), *bounds)
        return as_leaf(drawn, requires_grad)


_fills("uniform_", _uniform)
_fills("normal_", _normal)
_fills("exponential_", _exponential)
_fills("log_normal_", _log_normal)
_fills("bernoulli_", _bernoulli)
_fills("random_", _integers)
_makes_like("rand_like", _uniform)
_makes_like("randn_like", _normal)
_makes_like("randint_like", _integers)


def _with_zero_gradient(drawn: hl.Tensor, *parameters: Any) -> hl.Tensor:
    """PyTorch's draws require a gradient if a parameter does, and pass on zeros."""
    for x in parameters:
        if isinstance(x, hl.Tensor) and x.requires_grad:
            drawn = hl.where(hl.full((), True, device=x.device), drawn, x)
    return drawn


@translates("bernoulli")
def _bernoulli_of(input: hl.Tensor, p: float | None = None, *, generator: Any = None) -> hl.Tensor:
    with drawing(generator):
        return _with_zero_gradient(_bernoulli(input, input.detach() if p is None else float(p)), input)


@translates("poisson")
def _poisson(input: hl.Tensor, generator: Any = None) -> hl.Tensor:
    need(input.dtype.is_float)
    with drawing(generator):
        return _with_zero_gradient(hl.random.poisson(input, dtype=input.dtype), input)


@translates("torch.normal")
def _normal_of(mean: Any, std: Any = 1.0, *, generator: Any = None) -> hl.Tensor:
    (dtype,) = {x.dtype for x in (mean, std) if isinstance(x, hl.Tensor)}
    with drawing(generator), hl.no_grad():
        drawn = hl.random.normal((), mean, std, dtype=dtype)
    return _with_zero_gradient(drawn, mean, std)


@translates("multinomial")
def _multinomial(input: hl.Tensor, num_samples: int, replacement: bool = False, *, generator: Any = None) -> hl.Tensor:
    need(input.dtype.is_float and input.ndim in (1, 2) and input.size and num_samples > 0)
    weights = cast(input.detach(), hl.float64)
    is_valid = (weights >= 0) & (weights < math.inf) & (hl.sum(weights, axis=-1, keepdims=True) > 0)
    message = "multinomial: the probability tensor contains `inf`, `nan` or an element < 0, or a row of only zeros"
    weights = required(weights, is_valid, message)
    with drawing(generator):
        if replacement:
            totals = hl.cumsum(weights, -1)
            shares = hl.random.uniform((*input.shape[:-1], num_samples), dtype=hl.float64, device=input.device)
            bounds = totals / totals[..., -1:]
            if num_samples == 1:
                # Counting is two ops, where bisection is a dozen for each bit of the length.
                return hl.sum(bounds <= shares, axis=-1, keepdims=True)
            return insertion_points(bounds, shares, right=True)
        # A race: each waits for an exponential time, which is shorter the greater its weight.
        times = hl.random.exponential(input.shape, dtype=hl.float64, device=input.device) / weights
    return hl.topk(times, num_samples, largest=False)[1]

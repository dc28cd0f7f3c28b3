"""Activations and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import hotloop as hl
from hotloop.nn import functional as F
from hotloop.torch.dispatch import Untranslated, assign, translates
from hotloop.torch.promotion import rounded_once
from hotloop.torch.tensor import HOTLOOP_DTYPES

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def floats(*handles: hl.Tensor) -> tuple[hl.Tensor, ...]:
    """Gives them back, or declines unless they are all of one float dtype."""
    dtype = handles[0].dtype
    if not dtype.is_float or any(x.dtype is not dtype for x in handles):
        raise Untranslated
    return handles


@translates("relu", "F.relu", in_place=True)
def _relu(input: hl.Tensor, inplace: bool = False) -> hl.Tensor:
    if input.dtype.is_bool:
        raise Untranslated
    return assign(input, F.relu(input)) if inplace else F.relu(input)


@translates("F.silu")
def _silu(input: hl.Tensor, inplace: bool = False) -> hl.Tensor:
    return assign(input, F.silu(input)) if inplace else F.silu(input)


translates("F.gelu")(F.gelu)
translates("F.softplus")(F.softplus)
translates("F.logsigmoid")(F.logsigmoid)
for _name in ("leaky_relu", "hardtanh", "relu6", "hardswish", "mish"):
    translates(f"native.{_name}", in_place=True)(getattr(F, _name))


@translates("native.hardsigmoid", in_place=True)
def _hardsigmoid(input: hl.Tensor) -> hl.Tensor:
    # PyTorch's slope is a sixth rounded to float32, even for doubles.
    if input.dtype is hl.float64 and input.requires_grad:
        raise Untranslated
    return F.hardsigmoid(input)


@translates("native.elu", in_place=True)
def _elu(input: hl.Tensor, alpha: float = 1.0) -> hl.Tensor:
    return F.elu(input, alpha)


@translates("torch.selu", in_place=True)
def _selu(input: hl.Tensor) -> hl.Tensor:
    return rounded_once(lambda x: F.elu(x, _SELU_ALPHA) * _SELU_SCALE, *floats(input))


@translates("torch.celu", in_place=True)
def _celu(input: hl.Tensor, alpha: float = 1.0) -> hl.Tensor:
    if not alpha > 0:
        raise Untranslated
    return rounded_once(lambda x: F.elu(x / alpha) * alpha, *floats(input))


@translates("torch.threshold", in_place=True)
def _threshold(input: hl.Tensor, threshold: float, value: float) -> hl.Tensor:
    return rounded_once(lambda x: hl.where(x <= float(threshold), float(value), x), *floats(input))


@translates("prelu")
def _prelu(input: hl.Tensor, weight: hl.Tensor) -> hl.Tensor:
    floats(input, weight)
    if weight.ndim > 1 or (weight.size != 1 and weight.shape != input.shape[1:2]):
        raise Untranslated
    slopes = weight.reshape(() if weight.size == 1 else (-1, *[1] * (input.ndim - 2)))
    return hl.where(input > 0, input, slopes * input)


@translates("hardshrink")
def _hardshrink(input: hl.Tensor, lambd: float = 0.5) -> hl.Tensor:
    floats(input)
    return hl.where(abs(input) <= lambd, 0, input)


@translates("F.softshrink")
def _softshrink(input: hl.Tensor, lambd: float = 0.5) -> hl.Tensor:
    if not 0 <= lambd <= hl.finfo(input.dtype).max:
        raise Untranslated
    return rounded_once(lambda x: hl.where(abs(x) <= lambd, 0, hl.where(x > 0, x - lambd, x + lambd)), *floats(input))


@translates("native.glu")
def _glu(input: hl.Tensor, dim: int = -1) -> hl.Tensor:
    return rounded_once(lambda x, gate: x * hl.special.expit(gate), *floats(*hl.split(input, 2, axis=dim)))


def _along_axis(function: Callable[[hl.Tensor, int], hl.Tensor]) -> None:
    name = function.__name__

    @translates(name, f"special.{name}")
    def translation(input: hl.Tensor, dim: int, dtype: Any = None) -> hl.Tensor:
        return function(input if dtype is None else input.astype(HOTLOOP_DTYPES[dtype], copy=False), dim)

    translates(f"F.{name}")(lambda input, dim, dtype=None, **_: translation(input, dim, dtype))


_along_axis(F.softmax)
_along_axis(F.log_softmax)

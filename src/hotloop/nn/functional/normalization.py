"""Normalisation over trailing axes."""

from __future__ import annotations

import numpy as np

from hotloop.arrays.conversion import ShapeLike, as_ints, value_of
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.ir.composites import mean, widened
from hotloop.ir.elementwise import astype, sqrt
from hotloop.ir.graph import Var, composite
from hotloop.ir.sizes import hints
from hotloop.ir.types import Type, same_shape
from hotloop.nn.functional.weights import check_one_float_type
from hotloop.runtime.recorder import record


def _standardize_type(x: Type, eps: Type, *, rank: int, centres: bool) -> Type:
    return x


def _scale(x: Var, eps: Var, rank: int, centres: bool) -> tuple[Var, Var]:
    """The standardised elements, and each row's factor."""
    axes = tuple(range(-rank, 0))
    centred = x - mean(x, axis=axes, keepdims=True) if centres else x
    factor = 1 / sqrt(mean(centred * centred, axis=axes, keepdims=True) + eps)
    return centred * factor, factor


@composite(_standardize_type)
def _standardize(x: Var, eps: Var, *, rank: int, centres: bool) -> Var:
    return _scale(x, eps, rank, centres)[0]


@_standardize.differentiate
def _(g: Var, y: Var, x: Var, eps: Var, *, rank: int, centres: bool) -> tuple[Var]:
    axes = tuple(range(-rank, 0))
    centred = g - mean(g, axis=axes, keepdims=True) if centres else g
    return ((centred - y * mean(g * y, axis=axes, keepdims=True)) * _scale(x, eps, rank, centres)[1],)


def _norm_type(x: Type, eps: Type, *affine: Type, rank: int, centres: bool, scales: bool) -> Type:
    check_one_float_type(x, *affine)
    for parameter in affine:
        if not same_shape(parameter.shape, x.shape[len(x.shape) - rank :]):
            raise ValueError(
                f"a weight or bias of shape {hints(parameter.shape)} for an input of shape {hints(x.shape)}"
            )
    return x


@composite(_norm_type)
def _norm(x: Var, eps: Var, *affine: Var, rank: int, centres: bool, scales: bool) -> Var:
    result = _standardize(widened(x), eps, rank=rank, centres=centres)
    if scales:
        result = result * affine[0]
    return astype(result + affine[-1] if len(affine) > scales else result, dtype=x.dtype)


def _normalize(
    input: Tensor, shape: ShapeLike, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool
) -> Tensor:
    x, shape = value_of(input), as_ints(shape)
    if not shape or x.type.shape[-len(shape) :] != shape:
        raise ValueError(f"an input of shape {x.type.shape} does not end in the normalized shape {shape}")
    affine = [value_of(parameter) for parameter in (weight, bias) if parameter is not None]
    return wrap(record(_norm, (x, float(eps), *affine), (len(shape), centres, weight is not None)))


def layer_norm(
    input: Tensor,
    normalized_shape: ShapeLike,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _normalize(input, normalized_shape, weight, bias, eps, centres=True)


def rms_norm(
    input: Tensor, normalized_shape: ShapeLike, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if eps is None:
        eps = float(np.finfo(np.float64 if input.dtype.itemsize == 8 else np.float32).eps)
    return _normalize(input, normalized_shape, weight, None, eps, centres=False)

"""Normalization layers, and the norms of vectors that layers take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import hotloop as hl
from hotloop.nn import functional as F
from hotloop.torch import internals
from hotloop.torch.dispatch import ENTRIES, Untranslated, translates
from hotloop.torch.fallback import fall_back
from hotloop.torch.promotion import rounded_once
from hotloop.torch.tensor import Tensor
from hotloop.torch.translations.activations import floats


def _mixing(norm: Callable[..., hl.Tensor], parameter: hl.Tensor | None, x: hl.Tensor, *rest: Any) -> hl.Tensor:
    """An input of 16 bits may meet parameters of 32, as it does under autocast, and the result is like the input."""
    if x.dtype.is_half and parameter is not None and parameter.dtype is hl.float32:
        return norm(x.astype(hl.float32), *rest).astype(x.dtype)
    return norm(x, *rest)


@translates("F.layer_norm", "torch.layer_norm")
def _layer_norm(
    input: hl.Tensor,
    normalized_shape: Any,
    weight: hl.Tensor | None = None,
    bias: hl.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> hl.Tensor:
    return _mixing(F.layer_norm, weight, input, tuple(normalized_shape), weight, bias, eps)


@translates("F.rms_norm", "torch.rms_norm")
def _rms_norm(
    input: hl.Tensor, normalized_shape: Any, weight: hl.Tensor | None = None, eps: float | None = None
) -> hl.Tensor:
    return _mixing(F.rms_norm, weight, input, tuple(normalized_shape), weight, eps)


@translates("torch.group_norm")
def _group_norm(
    input: hl.Tensor,
    num_groups: int,
    weight: hl.Tensor | None = None,
    bias: hl.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> hl.Tensor:
    return _mixing(F.group_norm, weight, input, num_groups, weight, bias, eps)


def _with_statistics(name: str, norm: Callable[..., hl.Tensor]) -> None:
    """These write their running statistics, and a translation would be given copies of plain ones."""

    @translates(f"torch.{name}")
    def translation(x: hl.Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> hl.Tensor:
        updates, momentum, eps, _ = rest
        if not x.size or any(y is not None and y.requires_grad for y in (mean, variance)):
            raise Untranslated
        return _mixing(
            norm, mean if weight is None else weight, x, mean, variance, weight, bias, updates, momentum, eps
        )

    function = getattr(torch, name)
    translated = ENTRIES[function]

    def entry(*arguments: Any, **keywords: Any) -> Any:
        if keywords or (arguments[5] and not all(x is None or isinstance(x, Tensor) for x in arguments[3:5])):
            return fall_back(function, arguments, keywords)
        return translated(*arguments)

    ENTRIES[function] = entry


_with_statistics("batch_norm", F.batch_norm)
_with_statistics("instance_norm", F.instance_norm)


@translates("F.normalize")
def _normalize(input: hl.Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> hl.Tensor:
    # In float16 PyTorch's `eps` rounds to zero.
    if input.dtype is hl.float16 or dim in ((), []):
        raise Untranslated
    return F.normalize(input, p, dim, eps)


@translates("F.cosine_similarity")
def _cosine_similarity(x1: hl.Tensor, x2: hl.Tensor, dim: int = 1, eps: float = 1e-8) -> hl.Tensor:
    floats(x1, x2)
    if eps < 0:
        raise Untranslated
    return F.cosine_similarity(x1, x2, dim, eps)


def _norms_of_slices(v: hl.Tensor, dim: int) -> hl.Tensor:
    """To PyTorch's weight normalization, an axis of -1 means one norm of everything."""
    if dim == -1:
        return hl.linalg.vector_norm(v)
    kept = range(v.ndim)[dim]
    others = tuple([axis for axis in range(v.ndim) if axis != kept])
    return hl.linalg.vector_norm(v, axis=others, keepdims=True) if others else abs(v)


@translates("torch.norm_except_dim")
def _norm_except_dim(v: hl.Tensor, pow: int = 2, dim: int = 0) -> hl.Tensor:
    if pow != 2:
        raise Untranslated
    return rounded_once(lambda x: _norms_of_slices(x, dim), *floats(v))


@translates(internals.WEIGHT_NORM)
def _weight_norm(v: hl.Tensor, g: hl.Tensor, dim: int = 0) -> hl.Tensor:
    def scaled(direction: hl.Tensor, length: hl.Tensor) -> hl.Tensor:
        norms = _norms_of_slices(direction, dim)
        if norms.shape != length.shape:
            raise Untranslated
        return direction * (length / norms)

    return rounded_once(scaled, *floats(v, g))

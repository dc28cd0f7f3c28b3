"""Losses. Most are reached through PyTorch's own Python, which checks the arguments and numbers the reduction."""

from __future__ import annotations

from typing import Any

import hotloop as hl
from hotloop.arrays.requirements import required
from hotloop.nn import functional as F
from hotloop.torch import corners
from hotloop.torch.dispatch import Untranslated, translates
from hotloop.torch.promotion import promoted, rounded_once
from hotloop.torch.translations.activations import floats

_REDUCTIONS = ("none", "mean", "sum")
_MEAN = _REDUCTIONS.index("mean")


def _reduced(losses: hl.Tensor, reduction: int) -> hl.Tensor:
    name = _REDUCTIONS[reduction]
    return losses if name == "none" else losses.mean() if name == "mean" else losses.sum()


def _alike(input: hl.Tensor, target: hl.Tensor) -> list[hl.Tensor]:
    floats(input)
    floats(target)
    return [input, target] if input.dtype is target.dtype else promoted(input, target)


def _without_gradients(*weights: hl.Tensor | None) -> None:
    """PyTorch has no derivative by the weights of most losses."""
    if any(x is not None and x.requires_grad for x in weights):
        raise Untranslated


def _labels(target: hl.Tensor) -> hl.Tensor:
    if target.dtype is not hl.int64:
        raise Untranslated
    return target


@translates("F.cross_entropy")
def _cross_entropy(
    input: hl.Tensor,
    target: hl.Tensor,
    weight: hl.Tensor | None = None,
    size_average: None = None,
    reduce: None = None,
    **options: Any,
) -> hl.Tensor:
    if size_average is not None or reduce is not None or not input.size:
        raise Untranslated
    if weight is not None:
        _without_gradients(weight)
    if target.dtype.is_float:
        if options.get("ignore_index", -1) >= 0:
            raise Untranslated
        floats(input, target)
        return F.cross_entropy(input, target, weight, **options)
    return F.cross_entropy(input, _labels(target), weight, **options)


@translates("native.nll_loss_nd")
def _nll_loss(input: hl.Tensor, target: hl.Tensor, weight: hl.Tensor | None, reduction: int, ignored: int) -> hl.Tensor:
    _without_gradients(weight)
    return F.nll_loss(input, _labels(target), weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction])


@translates("native.mse_loss")
def _mse_loss(input: hl.Tensor, target: hl.Tensor, reduction: int = _MEAN) -> hl.Tensor:
    return F.mse_loss(*_alike(input, target), reduction=_REDUCTIONS[reduction])


@translates("F.mse_loss")
def _plain_mse_loss(input: hl.Tensor, target: hl.Tensor, reduction: str = "mean", **unusual: Any) -> hl.Tensor:
    if any(x is not None for x in unusual.values()):
        raise Untranslated
    return F.mse_loss(*_alike(input, target), reduction=reduction)


@translates("native.l1_loss")
def _l1_loss(input: hl.Tensor, target: hl.Tensor, reduction: int = _MEAN) -> hl.Tensor:
    return F.l1_loss(*_alike(input, target), reduction=_REDUCTIONS[reduction])


@translates("native.smooth_l1_loss")
def _smooth_l1_loss(input: hl.Tensor, target: hl.Tensor, reduction: int, beta: float) -> hl.Tensor:
    return F.smooth_l1_loss(*_alike(input, target), reduction=_REDUCTIONS[reduction], beta=beta)


@translates("native.huber_loss")
def _huber_loss(input: hl.Tensor, target: hl.Tensor, reduction: int, delta: float) -> hl.Tensor:
    first, second = _alike(input, target)
    return F.huber_loss(first, second, _REDUCTIONS[reduction], delta)


@translates("native.binary_cross_entropy")
def _binary_cross_entropy(input: hl.Tensor, target: hl.Tensor, weight: hl.Tensor | None, reduction: int) -> hl.Tensor:
    floats(input, target)
    # At a probability of 0 or 1, the target's gradient is infinite in PyTorch, and bounded in Hotloop.
    _without_gradients(weight, target)
    input, target = (
        required(x, (x >= 0) & (x <= 1), f"all elements of {name} should be between 0 and 1")
        for name, x in (("input", input), ("target", target))
    )
    return F.binary_cross_entropy(input, target, weight, reduction=_REDUCTIONS[reduction])


@translates("torch.binary_cross_entropy_with_logits")
def _binary_cross_entropy_with_logits(
    input: hl.Tensor, target: hl.Tensor, weight: hl.Tensor | None, pos_weight: hl.Tensor | None, reduction: int
) -> hl.Tensor:
    floats(input, target)
    _without_gradients(weight, pos_weight)
    how = _REDUCTIONS[reduction]
    return F.binary_cross_entropy_with_logits(input, target, weight, reduction=how, pos_weight=pos_weight)


@translates("torch.kl_div")
def _kl_div(input: hl.Tensor, target: hl.Tensor, reduction: int = _MEAN, *, log_target: bool = False) -> hl.Tensor:
    # Hotloop's own lets a masked class count for nothing, where PyTorch gives NaN.
    floats(input, target)
    losses = hl.exp(target) * (target - input) if log_target else corners.xlogy(target, target) - target * input
    return _reduced(losses, reduction)


def _hinge(x: hl.Tensor) -> hl.Tensor:
    return hl.clip(x, 0, None)


@translates("torch.margin_ranking_loss")
def _margin_ranking_loss(a: hl.Tensor, b: hl.Tensor, target: hl.Tensor, margin: float, reduction: int) -> hl.Tensor:
    floats(a, b, target)
    return _reduced(_hinge(margin - target * (a - b)), reduction)


@translates("torch.hinge_embedding_loss")
def _hinge_embedding_loss(input: hl.Tensor, target: hl.Tensor, margin: float, reduction: int) -> hl.Tensor:
    floats(input)
    return _reduced(hl.where(target != 1, _hinge(margin - input), 0) + hl.where(target != -1, input, 0), reduction)


@translates("native.soft_margin_loss")
def _soft_margin_loss(input: hl.Tensor, target: hl.Tensor, reduction: int) -> hl.Tensor:
    _without_gradients(target)
    if input.shape != target.shape:
        raise Untranslated
    return rounded_once(lambda x, y: _reduced(hl.log1p(hl.exp(-x * y)), reduction), *floats(input, target))


@translates("torch.cosine_embedding_loss")
def _cosine_embedding_loss(a: hl.Tensor, b: hl.Tensor, target: hl.Tensor, margin: float, reduction: int) -> hl.Tensor:
    floats(a, b)
    if a.shape != b.shape or a.ndim != target.ndim + 1 or a.ndim > 2:
        raise Untranslated
    cosine = (a * b).sum(-1) / hl.sqrt(((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12))
    losses = hl.where(target == 1, 1 - cosine, 0) + hl.where(target == -1, _hinge(cosine - margin), 0)
    return _reduced(losses, reduction)


@translates("F.pairwise_distance")
def _pairwise_distance(
    x1: hl.Tensor, x2: hl.Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> hl.Tensor:
    floats(x1, x2)
    if p not in (1, 2):
        raise Untranslated
    return hl.linalg.vector_norm(x1 - x2 + eps, axis=-1, keepdims=keepdim, ord=p)


@translates("torch.triplet_margin_loss")
def _triplet_margin_loss(
    anchor: hl.Tensor,
    positive: hl.Tensor,
    negative: hl.Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: int,
) -> hl.Tensor:
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise Untranslated
    near, far = (_pairwise_distance(anchor, x, p, eps) for x in (positive, negative))
    far = hl.minimum(far, _pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduced(_hinge(margin + near - far), reduction)

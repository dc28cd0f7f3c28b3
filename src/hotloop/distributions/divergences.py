"""Kullback-Leibler divergences that have a closed form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from hotloop import linalg
from hotloop.arrays.elementwise import log, where
from hotloop.arrays.tensor import Tensor
from hotloop.distributions.continuous import Beta, Gamma, LogNormal, Normal, Uniform
from hotloop.distributions.discrete import Bernoulli, Categorical, Poisson, weighted
from hotloop.distributions.distribution import Distribution
from hotloop.distributions.multivariate import (
    Dirichlet,
    Independent,
    MultivariateNormal,
    log_determinant,
    log_multivariate_beta,
    summed_over_last,
    whitened,
)
from hotloop.special import betaln, digamma, gammaln, xlogy

Formula: TypeAlias = Callable[[Any, Any], Tensor]
_FORMULAS: dict[tuple[type, type], Formula] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Formula], Formula]:
    """A decorator that makes a function of `p` and `q` the `kl_divergence` of these classes and their subclasses."""

    def register(formula: Formula) -> Formula:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob - q.log_prob` under `p`, for two of the same class other than `StudentT`."""
    for kinds in itertools.product(type(p).__mro__, type(q).__mro__):
        if (formula := _FORMULAS.get((kinds[0], kinds[1]))) is not None:
            if p.event_shape != q.event_shape:
                raise ValueError(f"kl_divergence: the event shapes {p.event_shape} and {q.event_shape} differ")
            return formula(p._on(q._device), q._on(p._device))
    raise NotImplementedError(f"no divergence of {type(p).__name__} from {type(q).__name__}; see register_kl")


@register_kl(Normal, Normal)
@register_kl(LogNormal, LogNormal)
def _normal(p: Normal, q: Normal) -> Tensor:
    scale = q.scale
    ratio = p.scale / scale
    return (ratio**2 + ((p.loc - q.loc) / scale) ** 2 - 1) / 2 - log(ratio)


@register_kl(Uniform, Uniform)
def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return where((q.low > p.low) | (q.high < p.high), math.inf, q.entropy() - p.entropy())


@register_kl(Gamma, Gamma)
def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * digamma(a) + gammaln(b) - gammaln(a) - b * log(ratio) + a * (ratio - 1)


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    a, b, c, d = p.concentration1, p.concentration0, q.concentration1, q.concentration0
    whole = digamma(a + b)
    return betaln(c, d) - betaln(a, b) + (a - c) * (digamma(a) - whole) + (b - d) * (digamma(b) - whole)


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return log_multivariate_beta(b) - log_multivariate_beta(a) + ((a - b) * p._mean_logarithms()).sum(-1)


def _term(share: Tensor, own_log: Tensor, other_log: Tensor, is_impossible: Tensor) -> Tensor:
    """One outcome's part. `is_impossible` is asked apart, since logits made from probabilities are finite."""
    return where(is_impossible & (share > 0), math.inf, weighted(share, own_log) - weighted(share, other_log))


def _never(q: Distribution, probs: Tensor) -> Tensor:
    """Given logits are exact, even where their probability rounds to zero."""
    return (probs == 0) & ("probs" in q._given)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    own, other, ones, theirs = p._log_probs(), q._log_probs(), p.probs, q.probs
    return _term(ones, own[0], other[0], _never(q, theirs)) + _term(1 - ones, own[1], other[1], _never(q, 1 - theirs))


@register_kl(Categorical, Categorical)
def _categorical(p: Categorical, q: Categorical) -> Tensor:
    return _term(p.probs, p.logits, q.logits, _never(q, q.probs)).sum(-1)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    own, other = p.rate, q.rate
    return xlogy(own, own) - xlogy(own, other) + other - own


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    own, other = p._factor(), q._factor()
    spread = (linalg.solve_triangular(other, own, lower=True) ** 2).sum((-2, -1))
    squares = spread + (whitened(other, p.loc - q.loc) ** 2).sum(-1)
    return (squares - p.event_shape[0]) / 2 + log_determinant(other) - log_determinant(own)


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    return summed_over_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)

"""Distributions whose draws have axes."""

from __future__ import annotations

import math
from typing import ClassVar

from hotloop import linalg, random
from hotloop.arrays.conversion import ShapeLike
from hotloop.arrays.elementwise import log
from hotloop.arrays.tensor import Tensor, TensorLike
from hotloop.distributions.constraints import (
    CHOLESKY_FACTOR,
    POSITIVE_VECTOR,
    REAL_VECTOR,
    SIMPLEX,
    SYMMETRIC,
    Constraint,
)
from hotloop.distributions.continuous import LOG_ROOT_TWO_PI
from hotloop.distributions.distribution import Distribution, follows_value, parameter, the_one_given
from hotloop.special import digamma, gammaln, xlogy


def applied(matrix: Tensor, vectors: Tensor) -> Tensor:
    return vectors @ matrix.mT if matrix.ndim == 2 else (matrix @ vectors[..., None])[..., 0]


def whitened(factor: Tensor, vectors: Tensor) -> Tensor:
    """Undoes `applied` by a lower triangle. Vectors that share one are solved for together."""
    if factor.ndim > 2:
        return linalg.solve_triangular(factor, vectors[..., None], lower=True)[..., 0]
    sides = vectors.reshape(math.prod(vectors.shape[:-1]), vectors.shape[-1]).mT
    return linalg.solve_triangular(factor, sides, lower=True).mT.reshape(vectors.shape)


def log_determinant(triangle: Tensor) -> Tensor:
    return log(linalg.diagonal(triangle)).sum(-1)


def log_multivariate_beta(alpha: Tensor) -> Tensor:
    return gammaln(alpha).sum(-1) - gammaln(alpha.sum(-1))


def summed_over_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0)))


class MultivariateNormal(Distribution):
    """With the mean `loc`. Give one of the covariance, its inverse, or its lower Cholesky factor."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {
        "loc": REAL_VECTOR,
        "covariance_matrix": SYMMETRIC,
        "precision_matrix": SYMMETRIC,
        "scale_tril": CHOLESKY_FACTOR,
    }
    loc: Tensor = parameter("loc")

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        spread = the_one_given(
            covariance_matrix=covariance_matrix, precision_matrix=precision_matrix, scale_tril=scale_tril
        )
        self._define(validate_args, loc=loc, **spread)
        vector, matrix = (x.shape for x in self._given.values() if isinstance(x, Tensor))
        self.event_shape = vector[-1:]
        if matrix[-2:] != self.event_shape * 2:
            raise ValueError(f"MultivariateNormal: a matrix of shape {matrix} does not suit loc of shape {vector}")

    def _factor(self) -> Tensor:
        """`scale_tril`, not broadcast, so that a matrix that the batch shares is decomposed once."""
        if "scale_tril" in self._given:
            return self._compact("scale_tril")
        if "precision_matrix" in self._given:
            return linalg.cholesky(linalg.inv(self._compact("precision_matrix")))
        return linalg.cholesky(self._compact("covariance_matrix"))

    @property
    def scale_tril(self) -> Tensor:
        return self._batched(self._factor(), 2)

    @property
    def covariance_matrix(self) -> Tensor:
        factor = self._factor()
        return self._batched(factor @ factor.mT, 2)

    @property
    def precision_matrix(self) -> Tensor:
        inverse = linalg.inv(self._factor())
        return self._batched(inverse.mT @ inverse, 2)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        noise = random.normal(self._extended_shape(sample_shape), dtype=self._dtype, device=self._device)
        return self.loc + applied(self._factor(), noise)

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        factor = self._factor()
        distances = whitened(factor, self._observed(value) - self.loc)
        return -0.5 * (distances**2).sum(-1) - (log_determinant(factor) + self.event_shape[0] * LOG_ROOT_TWO_PI)

    def entropy(self) -> Tensor:
        return self._batched(log_determinant(self._factor()) + self.event_shape[0] * (0.5 + LOG_ROOT_TWO_PI))

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._batched((self._factor() ** 2).sum(-1), 1)


class Dirichlet(Distribution):
    """Of shares that add up to 1 along the last axis, and are on average in proportion to `concentration`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"concentration": POSITIVE_VECTOR}
    _support = SIMPLEX
    concentration: Tensor = parameter("concentration")

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        self._define(validate_args, concentration=concentration)
        self.event_shape = next(x.shape[-1:] for x in self._given.values() if isinstance(x, Tensor))

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.dirichlet(self.concentration, self._extended_shape(sample_shape)[:-1])

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        alpha = self.concentration
        return xlogy(alpha - 1, self._observed(value)).sum(-1) - log_multivariate_beta(alpha)

    def _mean_logarithms(self) -> Tensor:
        alpha = self.concentration
        return digamma(alpha) - digamma(alpha.sum(-1, keepdims=True))

    def entropy(self) -> Tensor:
        alpha = self.concentration
        return log_multivariate_beta(alpha) - ((alpha - 1) * self._mean_logarithms()).sum(-1)

    @property
    def mean(self) -> Tensor:
        alpha = self.concentration
        return alpha / alpha.sum(-1, keepdims=True)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return mean * (1 - mean) / (self.concentration.sum(-1, keepdims=True) + 1)


class Independent(Distribution):
    """Counts the last axes of a distribution's batch as part of one draw, so that `log_prob` sums over them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch = base_distribution.batch_shape
        if not 0 <= reinterpreted_batch_ndims <= len(batch):
            raise ValueError(f"Independent: cannot take {reinterpreted_batch_ndims} axes of a batch of shape {batch}")
        cut = len(batch) - reinterpreted_batch_ndims
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: TensorLike) -> Tensor:
        return summed_over_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return summed_over_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

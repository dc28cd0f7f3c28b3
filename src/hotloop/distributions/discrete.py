"""Distributions of whole numbers."""

from __future__ import annotations

import math
from typing import ClassVar

from hotloop import random
from hotloop.arrays.conversion import ShapeLike, beside
from hotloop.arrays.creation import full
from hotloop.arrays.data_types import finfo
from hotloop.arrays.elementwise import exp, log, logaddexp, sigmoid, where
from hotloop.arrays.indexing import take_along_axis
from hotloop.arrays.manipulation import broadcast_shapes, broadcast_to
from hotloop.arrays.requirements import required
from hotloop.arrays.statistics import logsumexp
from hotloop.arrays.tensor import Tensor, TensorLike
from hotloop.distributions.constraints import (
    BINARY,
    COUNT,
    LOGITS,
    NOT_NEGATIVE,
    REAL,
    UNIT_INTERVAL,
    WEIGHTS,
    Constraint,
)
from hotloop.distributions.distribution import Distribution, follows_value, parameter, the_one_given
from hotloop.ir.dtypes import int64
from hotloop.special import gammaln, logit, xlogy


def _off_the_ends(probs: Tensor) -> Tensor:
    """As in PyTorch, logits that are made from probabilities are finite."""
    return probs.clip(finfo(probs).eps, 1 - finfo(probs).eps)


def weighted(share: Tensor, logarithm: Tensor) -> Tensor:
    """Their product, in which no share of an infinity is zero."""
    return share * where((share == 0) & (abs(logarithm) == math.inf), 0, logarithm)


class Bernoulli(Distribution):
    """Of the floats 1 and 0. Give either the probability of 1 or its log-odds."""

    _constraints: ClassVar[dict[str, Constraint]] = {"probs": UNIT_INTERVAL, "logits": REAL}
    _support = BINARY

    def __init__(
        self, probs: TensorLike | None = None, logits: TensorLike | None = None, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, **the_one_given(probs=probs, logits=logits))

    @property
    def probs(self) -> Tensor:
        return self._parameter("probs") if "probs" in self._given else sigmoid(self.logits)

    @property
    def logits(self) -> Tensor:
        return self._parameter("logits") if "logits" in self._given else logit(_off_the_ends(self.probs))

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.bernoulli(self.probs, self._extended_shape(sample_shape)).astype(self._dtype)

    def _log_probs(self) -> tuple[Tensor, Tensor]:
        """Of 1, and of 0."""
        logits = self.logits
        return -logaddexp(-logits, 0), -logaddexp(logits, 0)

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        x, (of_one, of_zero) = self._observed(value), self._log_probs()
        return weighted(x, of_one) + weighted(1 - x, of_zero)

    def entropy(self) -> Tensor:
        probs, (of_one, of_zero) = self.probs, self._log_probs()
        return -(weighted(probs, of_one) + weighted(1 - probs, of_zero))

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        probs = self.probs
        return probs * (1 - probs)


class Categorical(Distribution):
    """Of an index along the last axis. Give either weights or their logarithms; neither need be normalised."""

    _constraints: ClassVar[dict[str, Constraint]] = {"probs": WEIGHTS, "logits": LOGITS}

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, **the_one_given(probs=probs, logits=logits))

    @property
    def probs(self) -> Tensor:
        if "probs" not in self._given:
            return exp(self.logits)
        weights = self._parameter("probs")
        return weights / weights.sum(-1, keepdims=True)

    @property
    def logits(self) -> Tensor:
        if "logits" not in self._given:
            return log(_off_the_ends(self.probs))
        logits = self._parameter("logits")
        return logits - logsumexp(logits, -1, keepdims=True)

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        # A class without weight must never be drawn, and its entry in `logits` is finite.
        logits = log(self.probs) if "probs" in self._given else self.logits
        return random.categorical(broadcast_to(logits, self._extended_shape(sample_shape) + logits.shape[-1:]))

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        x, logits = beside(value, self._device), self.logits
        index, count = x.astype(int64), logits.shape[-1]
        if self._validates:
            holds = (index == x) & (index >= 0) & (index < count)
            index = required(index, holds, "Categorical: a value must be the index of a class")
        shape = broadcast_shapes(x.shape, self.batch_shape)
        rows = logits.reshape((1,) * (len(shape) + 1 - logits.ndim) + logits.shape)
        return take_along_axis(rows, broadcast_to(index, shape)[..., None])[..., 0]

    def entropy(self) -> Tensor:
        return -weighted(self.probs, self.logits).sum(-1)

    @property
    def mean(self) -> Tensor:
        return full(self.batch_shape, math.nan, dtype=self._dtype, device=self._device)

    @property
    def variance(self) -> Tensor:
        return self.mean


class Poisson(Distribution):
    """Of counts, as floats, with the mean `rate`."""

    _constraints: ClassVar[dict[str, Constraint]] = {"rate": NOT_NEGATIVE}
    _support = COUNT
    rate: Tensor = parameter("rate")

    def __init__(self, rate: TensorLike, validate_args: bool | None = None) -> None:
        self._define(validate_args, rate=rate)

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.poisson(self.rate, self._extended_shape(sample_shape), dtype=self._dtype)

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        x, rate = self._observed(value), self.rate
        return xlogy(x, rate) - rate - gammaln(x + 1)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def variance(self) -> Tensor:
        return self.rate

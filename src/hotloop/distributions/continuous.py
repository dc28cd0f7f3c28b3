"""Distributions of one real number."""

from __future__ import annotations

import math
from typing import ClassVar

from hotloop import random
from hotloop.arrays.conversion import ShapeLike
from hotloop.arrays.elementwise import exp, expm1, log, log1p, sqrt, where
from hotloop.arrays.requirements import required
from hotloop.arrays.tensor import Tensor, TensorLike
from hotloop.distributions.constraints import NOT_NEGATIVE, POSITIVE, REAL, UNIT_INTERVAL, Constraint
from hotloop.distributions.distribution import Distribution, follows_value, parameter
from hotloop.special import betaln, digamma, gammaln, ndtr, ndtri, xlog1py, xlogy

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Normal(Distribution):
    """With the mean `loc` and the standard deviation `scale`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"loc": REAL, "scale": POSITIVE}
    loc: Tensor = parameter("loc")
    scale: Tensor = parameter("scale")

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, scale=scale)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        noise = random.normal(self._extended_shape(sample_shape), dtype=self._dtype, device=self._device)
        return self.loc + self.scale * noise

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        scale = self.scale
        return -0.5 * ((self._observed(value) - self.loc) / scale) ** 2 - (log(scale) + LOG_ROOT_TWO_PI)

    @follows_value
    def cdf(self, value: TensorLike) -> Tensor:
        return ndtr((self._observed(value) - self.loc) / self.scale)

    @follows_value
    def icdf(self, value: TensorLike) -> Tensor:
        return self.loc + self.scale * ndtri(self._floats(value))

    def entropy(self) -> Tensor:
        return log(self.scale) + (0.5 + LOG_ROOT_TWO_PI)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale**2


class LogNormal(Distribution):
    """Of `exp(x)`, where `x` is `Normal(loc, scale)`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"loc": REAL, "scale": POSITIVE}
    _support = POSITIVE
    loc: Tensor = parameter("loc")
    scale: Tensor = parameter("scale")

    def __init__(self, loc: TensorLike, scale: TensorLike, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, scale=scale)

    @property
    def base_dist(self) -> Normal:
        """The distribution of the logarithm."""
        return Normal(self.loc, self.scale, validate_args=False)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return exp(self.base_dist.rsample(sample_shape))

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        logarithm = log(self._observed(value))
        return self.base_dist.log_prob(logarithm) - logarithm

    @follows_value
    def cdf(self, value: TensorLike) -> Tensor:
        return self.base_dist.cdf(log(self._observed(value)))

    @follows_value
    def icdf(self, value: TensorLike) -> Tensor:
        return exp(self.base_dist.icdf(value))

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc

    @property
    def mean(self) -> Tensor:
        return exp(self.loc + self.scale**2 / 2)

    @property
    def variance(self) -> Tensor:
        return expm1(self.scale**2) * self.mean**2


class Uniform(Distribution):
    """From `low` up to, and not including, `high`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"low": REAL, "high": REAL}
    low: Tensor = parameter("low")

    def __init__(self, low: TensorLike, high: TensorLike, validate_args: bool | None = None) -> None:
        self._define(validate_args, low=low, high=high)
        least, bound = self._given.values()
        if isinstance(least, float) and isinstance(bound, float):
            self._checked(bound - least, POSITIVE, "high - low")

    @property
    def high(self) -> Tensor:
        high = self._parameter("high")
        return required(high, self.low < high, "Uniform: high - low must be positive") if self._validates else high

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.uniform(self._extended_shape(sample_shape), self.low, self.high)

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        x, low, high = self._floats(value), self.low, self.high
        if self._validates:
            x = required(x, (low <= x) & (x <= high), "Uniform: a value must be between low and high")
        return where((low <= x) & (x < high), -log(high - low), -math.inf)

    @follows_value
    def cdf(self, value: TensorLike) -> Tensor:
        return ((self._observed(value) - self.low) / (self.high - self.low)).clip(0, 1)

    @follows_value
    def icdf(self, value: TensorLike) -> Tensor:
        return self.low + self._floats(value) * (self.high - self.low)

    def entropy(self) -> Tensor:
        return log(self.high - self.low)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low) ** 2 / 12


class Gamma(Distribution):
    """With the mean `concentration / rate`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"concentration": POSITIVE, "rate": POSITIVE}
    _support = NOT_NEGATIVE
    concentration: Tensor = parameter("concentration")
    rate: Tensor = parameter("rate")

    def __init__(self, concentration: TensorLike, rate: TensorLike, validate_args: bool | None = None) -> None:
        self._define(validate_args, concentration=concentration, rate=rate)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.gamma(self.concentration, self._extended_shape(sample_shape), 1 / self.rate)

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        x, a, rate = self._observed(value), self.concentration, self.rate
        return a * log(rate) + xlogy(a - 1, x) - rate * x - gammaln(a)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - log(self.rate) + gammaln(a) + (1 - a) * digamma(a)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate**2


class Beta(Distribution):
    """With the mean `concentration1 / (concentration1 + concentration0)`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"concentration1": POSITIVE, "concentration0": POSITIVE}
    _support = UNIT_INTERVAL
    concentration1: Tensor = parameter("concentration1")
    concentration0: Tensor = parameter("concentration0")

    def __init__(
        self, concentration1: TensorLike, concentration0: TensorLike, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, concentration1=concentration1, concentration0=concentration0)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return random.beta(self.concentration1, self.concentration0, self._extended_shape(sample_shape))

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        x, a, b = self._observed(value), self.concentration1, self.concentration0
        return xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return betaln(a, b) - (a - 1) * digamma(a) - (b - 1) * digamma(b) + (a + b - 2) * digamma(a + b)

    @property
    def mean(self) -> Tensor:
        a = self.concentration1
        return a / (a + self.concentration0)

    @property
    def variance(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return a * b / ((a + b) ** 2 * (a + b + 1))


class StudentT(Distribution):
    """With `df` degrees of freedom, stretched by `scale` and moved to `loc`."""

    has_rsample = True
    _constraints: ClassVar[dict[str, Constraint]] = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}
    df: Tensor = parameter("df")
    loc: Tensor = parameter("loc")
    scale: Tensor = parameter("scale")

    def __init__(
        self, df: TensorLike, loc: TensorLike = 0.0, scale: TensorLike = 1.0, validate_args: bool | None = None
    ) -> None:
        self._define(validate_args, df=df, loc=loc, scale=scale)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape, half = self._extended_shape(sample_shape), self.df / 2
        noise = random.normal(shape, dtype=self._dtype, device=self._device)
        return self.loc + self.scale * noise * sqrt(half) / sqrt(random.gamma(half, shape))

    @follows_value
    def log_prob(self, value: TensorLike) -> Tensor:
        df, scale = self.df, self.scale
        square = ((self._observed(value) - self.loc) / scale) ** 2
        return -(df + 1) / 2 * log1p(square / df) - (log(scale) + log(df) / 2 + betaln(df / 2, 0.5))

    def entropy(self) -> Tensor:
        df = self.df
        spread = (df + 1) / 2 * (digamma((df + 1) / 2) - digamma(df / 2))
        return spread + log(self.scale) + log(df) / 2 + betaln(df / 2, 0.5)

    @property
    def mean(self) -> Tensor:
        return where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        df = self.df
        finite = self.scale**2 * df / where(df > 2, df - 2, 1)
        return where(df > 1, where(df > 2, finite, math.inf), math.nan)

"""Activations and dropout as modules."""

from __future__ import annotations

from hotloop.arrays.tensor import Tensor
from hotloop.nn import functional
from hotloop.nn.functional.activations import check_probability
from hotloop.nn.module import Module


class ReLU(Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input)


class Sigmoid(Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.sigmoid(input)


class Tanh(Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.tanh(input)


class SiLU(Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.silu(input)


class LogSigmoid(Module):
    def forward(self, input: Tensor) -> Tensor:
        return functional.logsigmoid(input)


class LeakyReLU(Module):
    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return functional.leaky_relu(input, self.negative_slope)


class ELU(Module):
    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return functional.elu(input, self.alpha)


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, self.approximate)


class Softplus(Module):
    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return functional.softplus(input, self.beta, self.threshold)


class Softmax(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return functional.softmax(input, self.dim)


class LogSoftmax(Module):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return functional.log_softmax(input, self.dim)


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        check_probability(p, "Dropout")
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training)

"""The functions behind the layers, with PyTorch's names, arguments and results."""

from hotloop.arrays.elementwise import sigmoid, tanh
from hotloop.nn.functional.activations import (
    dropout,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    logsigmoid,
    relu,
    silu,
    softmax,
    softplus,
)
from hotloop.nn.functional.attention import scaled_dot_product_attention
from hotloop.nn.functional.losses import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss, nll_loss
from hotloop.nn.functional.normalization import layer_norm, rms_norm
from hotloop.nn.functional.weights import embedding, linear

__all__ = [
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "mse_loss",
    "nll_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]

"""Gradients as results, custom derivatives and gradient checks, with PyTorch's names."""

from hotloop.autograd.checks import gradcheck
from hotloop.autograd.function import Function
from hotloop.autograd.gradient import backward, grad

__all__ = ["Function", "backward", "grad", "gradcheck"]

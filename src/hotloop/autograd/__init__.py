"""Gradients as results, with PyTorch's names."""

from hotloop.autograd.gradient import backward, grad

__all__ = ["backward", "grad"]

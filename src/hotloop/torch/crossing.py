"""Copies elements between plain tensors and handles, and leaves links by which gradients cross back.

Memory is never borrowed: a plan may overwrite a buffer that it believes only Hotloop holds.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import Any

import numpy as np
import torch

import hotloop as hl
from hotloop.arrays.conversion import adopt, value_of
from hotloop.arrays.tensor import wrap
from hotloop.arrays.writing import with_origin
from hotloop.runtime.failures import report_unread_failure
from hotloop.runtime.state import is_busy
from hotloop.runtime.values import HOST, Leaf
from hotloop.torch.internals import is_transforming, overrides_functions
from hotloop.torch.tensor import HOTLOOP_DTYPES, Tensor

_USUAL = (torch.Tensor, torch.nn.Parameter)
KNOWN_CLASSES: set[type] = {*_USUAL, Tensor}
"""PyTorch's classes of tensors, and this package's."""
_MEMORY: Any = ctypes.c_char * (sys.maxsize >> 1)
"""All the bytes from an address on."""


class Link(Leaf):
    """Where Hotloop's history of a value ends, and that of the plain tensor which it was copied from goes on."""

    __slots__ = ("__weakref__", "is_coordinate", "plain")

    def __init__(self, plain: Any) -> None:
        super().__init__()
        # A later write would change the history of a tensor that has one, and does not change its clone's.
        self.plain = plain if plain.is_leaf else plain.clone()
        self.is_coordinate = False
        """Whether the program has taken a derivative by it in order to differentiate that again."""
        LINKS.add(self)


LINKS: weakref.WeakSet[Link] = weakref.WeakSet()
STAND_INS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The links in the other direction: plain leaves whose gradients belong to the handle in their `source`."""


def is_supported(plain: Any) -> bool:
    """Whether Hotloop can hold its elements."""
    is_dense = plain.layout is torch.strided and not plain.is_nested
    return is_dense and plain.dtype in HOTLOOP_DTYPES and (plain.is_cpu or plain.is_cuda)


def copied_in(plain: Any) -> hl.Tensor:
    """A plain tensor's elements, with no history."""
    if plain.is_cuda:
        return hl.from_dlpack(plain.detach().resolve_conj().resolve_neg())
    if plain.__class__ not in _USUAL or plain.is_conj() or plain.is_neg() or not (address := plain.data_ptr()):
        copy = plain.detach().resolve_conj().resolve_neg().clone()
        bits = copy.view(torch.int16) if copy.dtype is torch.bfloat16 else copy
        return adopt(bits.numpy().view(HOTLOOP_DTYPES[copy.dtype].numpy).copy())
    # After `numpy()`, PyTorch would refuse ever to resize the tensor.
    dtype = HOTLOOP_DTYPES[plain.dtype].numpy
    strides = None if plain.is_contiguous() else [step * dtype.itemsize for step in plain.stride()]
    return adopt(np.ndarray(plain.shape, dtype, _MEMORY.from_address(address), 0, strides).copy())


def computed(handle: hl.Tensor) -> Any:
    """Its elements, not to be written. Any error that PyTorch would have raised by now is raised first."""
    elements = handle._elements()
    if not is_busy():
        report_unread_failure()
    return elements


def copied_out(handle: hl.Tensor) -> Any:
    """A handle's elements as a contiguous plain tensor, with no history."""
    if handle.device is not HOST:
        return torch.from_dlpack(handle.detach().copy())
    plain = torch.empty(handle.shape, dtype=getattr(torch, handle.dtype.name), device="cpu")
    elements = np.ascontiguousarray(computed(handle))
    ctypes.memmove(plain.data_ptr(), elements.ctypes.data, elements.nbytes)
    return plain


def handle_of(tensor: Any) -> hl.Tensor:
    """An accelerated tensor's own handle, or a copy of a plain one through which gradients flow back to it."""
    if isinstance(tensor, Tensor):
        return tensor._hl
    if is_transforming():
        raise NotImplementedError(
            "hotloop.torch: this cannot run under torch.func, torch.jit.trace or forward-mode differentiation; "
            "restore() the model first"
        )
    handle = copied_in(tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        return wrap(with_origin(value_of(handle), Link(tensor)))
    return handle


def has_own_rules(tensor: Any) -> bool:
    """Whether it is of a user's subclass, whose `__torch_function__` has a say in each result and in its class."""
    return tensor.__class__ not in KNOWN_CLASSES and overrides_functions(tensor.__class__)


def linked_out(handle: hl.Tensor) -> Any:
    """A plain copy through which gradients flow back to the handle."""
    plain = copied_out(handle)
    if not (handle.requires_grad and torch.is_grad_enabled()):
        return plain
    with hl.enable_grad():
        plain.source = handle.copy()
    STAND_INS[id(plain)] = plain.requires_grad_()
    return plain.clone()

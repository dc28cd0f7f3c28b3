"""A tensor's side of autograd: `requires_grad`, `grad`, `data` and `detach`."""

from __future__ import annotations

import warnings
import weakref
from typing import Any

import torch

import hotloop as hl
from hotloop.arrays.conversion import value_of
from hotloop.arrays.writing import origin_of, with_origin
from hotloop.runtime.ownership import held_by_exactly
from hotloop.torch import internals
from hotloop.torch.acceleration import can_change, give_back, take_over_if_unshared
from hotloop.torch.crossing import copied_in, copied_out, handle_of
from hotloop.torch.dispatch import ENTRIES, overrides
from hotloop.torch.exporting import plain_alias
from hotloop.torch.fallback import fall_back
from hotloop.torch.hooks import register_hook
from hotloop.torch.tensor import Tensor, rebind, wrapped
from hotloop.torch.unseen_writes import expose


class HotloopBackward:
    """The `grad_fn` of every accelerated tensor that has a history. The history itself cannot be walked."""

    def name(self) -> str:
        return type(self).__name__

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"hotloop.torch: the grad_fn of an accelerated tensor has no {name}")


_NODE = HotloopBackward()


def _grad_fn(tensor: Tensor) -> Any:
    return None if tensor._hl.is_leaf else vars(tensor).get("_node", _NODE)


@overrides("Tensor.requires_grad_")
def _set_requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    if requires_grad and not tensor._hl.dtype.is_inexact:
        raise RuntimeError("only Tensors of floating point and complex dtype can require gradients")
    tensor._hl.requires_grad_(requires_grad)
    return tensor


def _get_grad(tensor: Tensor) -> Any:
    handle = tensor._hl.grad
    if handle is None:
        return vars(tensor).get("_retained")
    # While the program holds the gradient, it gets that very object again.
    reference = vars(tensor).get("_shown_grad")
    gradient = reference and reference()
    if gradient is None or vars(gradient).get("_hl") is not handle:
        gradient = wrapped(handle)
        tensor._shown_grad = weakref.ref(gradient)
    gradient._gradient_of = tensor._hl
    return gradient


def _goes_plain_for(leaf: Tensor, given: Any) -> bool:
    """A leaf is to share memory with a tensor. That one becomes accelerated if it can, and else the leaf plain."""
    if isinstance(given, Tensor) or take_over_if_unshared(given):
        return False
    warnings.warn(
        "hotloop.torch: this tensor has been restored, so that it can share memory with plain ones; "
        "assign a clone() to keep it accelerated",
        stacklevel=3,
    )
    give_back(leaf)
    return True


def _set_grad(tensor: Tensor, gradient: Any) -> None:
    handle = tensor._hl
    if gradient is not None and (gradient.shape != handle.shape or gradient.dtype is not tensor.dtype):
        raise RuntimeError(
            f"attempting to assign a gradient of {gradient.dtype} and size {list(gradient.shape)} "
            f"to a tensor of {tensor.dtype} and size {list(handle.shape)}"
        )
    if not handle.is_leaf:
        tensor._retained = gradient
        return
    if gradient is not None and can_change(gradient) and _goes_plain_for(tensor, gradient):
        tensor.grad = gradient
        return
    if gradient is not None and not handle.requires_grad:
        # This gives it a place for a gradient.
        handle.requires_grad_().requires_grad_(False)
    handle.grad = (
        None if gradient is None else handle_of(gradient if isinstance(gradient, Tensor) else gradient.to_dense())
    )
    if isinstance(gradient, Tensor):
        tensor._shown_grad = weakref.ref(gradient)


@overrides("detach")
def _detach(input: Tensor) -> Tensor:
    return wrapped(input._hl.detach())


@overrides("detach_")
def _detach_in_place(input: Tensor) -> Tensor:
    input._hl = input._hl.requires_grad_(False) if input._hl.is_leaf else input._hl.detach()
    return input


def _get_data(tensor: Tensor) -> Tensor:
    expose(tensor._hl)
    return _detach(tensor)


def _set_data(tensor: Tensor, source: Any) -> None:
    """The tensor keeps its history, gradient and hooks, and from now on shares the source's elements."""
    old = tensor._hl
    if not isinstance(source, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(source).__name__}")
    if source is tensor:
        return
    if old.requires_grad and not (source.is_floating_point() or source.is_complex()):
        raise RuntimeError("data set to a tensor that requires gradients must be floating point or complex dtype")
    if tensor.is_leaf and "_gradient_of" not in vars(tensor) and _goes_plain_for(tensor, source):
        tensor.data = source
        return
    if not isinstance(source, Tensor):
        new = copied_in(source)
    elif source._hl._value is not None and not source._hl.requires_grad and held_by_exactly((source._hl,), 0):
        # A weight is fastest as a tensor that is no view, so it is the source that becomes the view.
        new = source._hl
        source._hl = new.detach()
    else:
        new = source._hl.detach()
    if (leaf := old._leaf() or getattr(old, "_own_leaf", None)) is not None:
        new._own_leaf = leaf
        expose(new.requires_grad_(old.requires_grad))
    elif old.requires_grad:
        with hl.enable_grad():
            origin = origin_of(value_of(old))
        if new._value is None:
            new._gate = origin
        else:
            new._value = with_origin(new._value, origin)
    if (owner := vars(tensor).get("_gradient_of")) is not None and owner.grad is old:
        (owner._leaf() or owner._own_leaf).grad = new
    rebind(tensor, new)


def _set_data_of_plain(plain: Any, source: Any) -> None:
    """PyTorch asks no subclass here, and would take an accelerated tensor's lack of memory for the elements."""
    if not isinstance(source, Tensor):
        _PLAIN_DATA.__set__(plain, source)
    elif take_over_if_unshared(plain):
        _set_data(plain, source)
    else:
        alias = plain_alias(source._hl)
        _PLAIN_DATA.__set__(plain, copied_out(source._hl) if alias is None else alias)


_PLAIN_DATA = torch.Tensor.data
torch.Tensor.data = property(_PLAIN_DATA.__get__, _set_data_of_plain)
ENTRIES[internals.has_compatible_memory] = lambda tensor, other: not (tensor.is_meta or other.is_meta)


@overrides("Tensor.retain_grad")
def _retain_grad(tensor: Tensor) -> None:
    if not tensor.requires_grad:
        raise RuntimeError("can't retain_grad on Tensor that has requires_grad=False")
    if tensor.is_leaf or "_retained" in vars(tensor):
        return
    tensor._retained, reference = None, weakref.ref(tensor)

    def retain(gradient: Tensor) -> None:
        if (kept := reference()) is not None:
            kept._retained = wrapped(gradient._hl.copy()) if kept._retained is None else kept._retained + gradient

    register_hook(tensor, retain)


def _version(tensor: Tensor) -> int:
    """It rises between two looks if the tensor has been written. Caches of what is computed from weights go by it."""
    seen, count = vars(tensor).get("_counted", (tensor._hl._root(), 0))
    tensor._counted = tensor._hl._root(), count + (seen is not tensor._hl._root())
    return tensor._counted[1]  # type: ignore[no-any-return]


setattr(Tensor, internals.VERSION, property(_version))
Tensor.requires_grad = property(lambda tensor: tensor._hl.requires_grad, _set_requires_grad)  # type: ignore[arg-type]
Tensor.is_leaf = property(lambda tensor: tensor._hl.is_leaf)
Tensor.retains_grad = property(lambda tensor: "_retained" in vars(tensor))
Tensor.grad_fn = property(_grad_fn)
Tensor.grad = Tensor._grad = property(_get_grad, _set_grad, lambda tensor: _set_grad(tensor, None))
Tensor.data = property(_get_data, _set_data)


@overrides("Tensor.set_")
def _set(tensor: Any, *rest: Any, **named: Any) -> Any:
    """Given just an accelerated tensor, as in `register_parametrization`, it is an assignment to `data`."""
    source: Any = rest[0] if len(rest) == 1 and not named else None
    is_alike = isinstance(tensor, Tensor) and isinstance(source, Tensor) and source.dtype is tensor.dtype
    if (
        not is_alike
        or source.device != tensor.device
        or (torch.is_grad_enabled() and (tensor.requires_grad or source.requires_grad))
    ):
        return fall_back(torch.Tensor.set_, (tensor, *rest), named)
    _set_data(tensor, source)
    return tensor

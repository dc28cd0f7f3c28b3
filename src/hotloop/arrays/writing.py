"""A write points a handle at a new value. Through a view, it gives the base a new value too."""

from __future__ import annotations

import weakref
from typing import Any

from hotloop.arrays.tensor import Tensor
from hotloop.ir import movement
from hotloop.ir.differentiation import alias, detach
from hotloop.ir.einsum import diagonal, with_diagonal
from hotloop.ir.elementwise import astype
from hotloop.runtime.flush import compute, let_run_ahead
from hotloop.runtime.grad_mode import no_grad
from hotloop.runtime.recorder import note_overwrite, record, record_unary
from hotloop.runtime.reentry import STEPS_UNDER_WAY, settle
from hotloop.runtime.state import forget_view_reads, is_grad_enabled, is_replayed
from hotloop.runtime.values import Leaf, MixedDevices, Origin, Value, new_value


class Snapshot(Tensor):
    """A tensor that refuses writes, where a write would otherwise be lost without a word."""

    __slots__ = ()

    # A deep copy belongs to no module, so a write to it loses nothing.
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.copy().__reduce__()


class Twin(Tensor):
    __slots__ = ()


class Deferred(Tensor):
    """A tensor that is no view, and yet has no value until something is to write it."""

    __slots__ = ()

    def _settle(self) -> Value:
        """Give it a value, unless it has one."""
        raise NotImplementedError

    def _passes_on(self, new: Value) -> bool:
        """Write to whatever it is computed from, if it can, and say whether it has."""
        return False


def with_origin(value: Value, origin: Any) -> Value:
    """The same elements with another history, or with None, none."""
    if STEPS_UNDER_WAY:
        settle(value)
    is_recorded = value.data is None or is_replayed()
    fresh = record_unary(detach, value) if is_recorded else new_value(value.type, value.data)
    fresh.type, fresh.origin = value.type.with_tracking(origin is not None), origin
    return fresh


def _in_base(view: Tensor, new: Value) -> Value:
    """The base's value, with the view's elements replaced."""
    base, step = view._base, view._step
    if step.op is movement.slice_ and step.sizes is not None:
        return record(movement.update_slice, (base._value or base._read(), new, step.sizes), step.attributes)
    if step.op is movement.reshape:
        return record(movement.reshape, (new, base.shape))
    if step.op is movement.permute_dims:
        return record_unary(movement.permute_dims, new, (movement.inverse_permutation(step.attributes[0]),))
    if step.op is diagonal:
        return record(with_diagonal, (base._value or base._read(), new))
    if step.op is detach:
        return record_unary(alias, new)
    raise ValueError("a broadcast view is read-only; write to a copy of it")


def origin_of(value: Value) -> Origin:
    """A history that lies in the pending trace can be pointed to only once that has ended."""
    if value.origin is None:
        let_run_ahead()
        compute(value)
    assert value.origin is not None
    return value.origin


def twin_of(tensor: Tensor) -> Tensor | None:
    reference = getattr(tensor, "_twin", None)
    return None if reference is None else reference()


def without_history(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's elements and writes, but does not keep its history alive.

    A view holds its base. So a base with a history gets a twin without one, and each passes writes on to the other for
    as long as that one lives.
    """
    value = tensor._value
    if value is None and isinstance(tensor, Deferred):
        return tensor
    if value is None:
        base = without_history(tensor._base)
        if base is tensor._base and not isinstance(tensor._gate, tuple):
            return tensor
        view = base._view(tensor._step)
        view._gate = False
        return view
    if not value.type.tracked or isinstance(value.origin, Leaf):
        return tensor
    twin = twin_of(tensor)
    return new_twin(tensor, with_origin(value, None)) if twin is None else twin


def new_twin(tensor: Tensor, value: Value) -> Tensor:
    twin = object.__new__(Twin)
    twin._value = value
    twin._twin, tensor._twin = weakref.ref(tensor), weakref.ref(twin)
    return twin


def write(tensor: Tensor, new: Value) -> None:
    """`new` was just recorded, has the tensor's dtype and shape, and is no other tensor's value."""
    old = tensor._value
    # The commonest case: a plain tensor that is no view, and has no history to keep.
    if (
        old is not None
        and tensor.__class__ is Tensor
        and new.type.device is old.type.device
        and (not old.type.tracked or (old.origin is None and is_grad_enabled()))
    ):
        move_handle(tensor, new)
        return
    if isinstance(tensor, Snapshot):
        raise ValueError("a state_dict is a read-only snapshot; change a copy, and pass that to load_state_dict")
    if new.type.device is not tensor.device:
        raise MixedDevices(f"cannot write a tensor on {new.type.device} to one on {tensor.device}; use to_device")
    leaf = tensor._leaf()
    if leaf is not None and is_grad_enabled():
        raise RuntimeError("a leaf that requires a gradient can be written only under hl.no_grad()")
    if isinstance(tensor, Deferred):
        if tensor._passes_on(new):
            return
        old = tensor._settle()
    if old is None:
        if tensor._gate is True:
            write(tensor._base, _in_base(tensor, new))
            return
        with no_grad():
            write(tensor._base, _in_base(tensor, new))
        if leaf is None and is_grad_enabled():
            # The view takes on the history of what was written, which its base must not share.
            tensor._gate = origin_of(new) if new.type.tracked else False
            forget_view_reads()
        return
    if isinstance(tensor, Twin) and (original := twin_of(tensor)) is not None:
        write(original, new)
        return
    if old.type.tracked and not is_grad_enabled():
        origin = origin_of(old)
        new.type, new.origin = old.type, origin
    move_handle(tensor, new)


def move_handle(tensor: Tensor, new: Value) -> None:
    """Point a tensor that is no view at a new value, and its twin at the same elements."""
    assert tensor._value is not None
    note_overwrite(new, tensor._value)
    tensor._value = new
    if hasattr(tensor, "_twin") and not isinstance(tensor, Twin) and (twin := twin_of(tensor)) is not None:
        move_handle(twin, with_origin(new, None))


def update(tensor: Tensor, result: Tensor) -> None:
    """Finish an in-place operator."""
    new, dtype = result._value or result._read(), tensor.dtype
    if new.type.shape != tensor.shape:
        raise ValueError(f"a result of shape {new.type.shape} cannot be written to a tensor of shape {tensor.shape}")
    if new.type.dtype is not dtype:
        if new.type.dtype.kind != dtype.kind:
            raise TypeError(f"a {new.type.dtype} result cannot be written to a tensor of {dtype}; convert with astype")
        new = record_unary(astype, new, (dtype,))
    write(tensor, new)

"""The steps of PyTorch's usual optimizers as Hotloop's fused updates, on state that stays where PyTorch keeps it."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

import hotloop as hl
from hotloop.optim.fused import FusedOptimizer
from hotloop.runtime.failures import report_unread_failure
from hotloop.runtime.flush import finish_step, flush_if_cold
from hotloop.runtime.recorder import drop_updates
from hotloop.runtime.values import Leaf
from hotloop.torch.acceleration import take_over_if_unshared
from hotloop.torch.dispatch import Untranslated
from hotloop.torch.sharing import root_of
from hotloop.torch.tensor import Tensor, wrapped

COUNTERPARTS: dict[Any, type[FusedOptimizer]] = {
    torch.optim.Adam: hl.optim.Adam,
    torch.optim.SGD: hl.optim.SGD,
    torch.optim.RMSprop: hl.optim.RMSprop,
    torch.optim.Adagrad: hl.optim.Adagrad,
    torch.optim.SparseAdam: hl.optim.SparseAdam,
}
"""PyTorch's AdamW is an Adam with one setting changed."""

_DTYPES = frozenset((hl.float32, hl.float64, hl.bfloat16))
"""For a float16 parameter, Hotloop would keep wider state than PyTorch's."""


class _State(MutableMapping[str, Any]):
    """One parameter's state as Hotloop's optimizers know it, with handles for buffers and a number for `step`."""

    __slots__ = ("_is_step_a_number", "_theirs")

    def __init__(self, theirs: dict[str, Any], is_step_a_number: bool) -> None:
        self._theirs, self._is_step_a_number = theirs, is_step_a_number

    def __getitem__(self, name: str) -> Any:
        entry = self._theirs[name]
        if name == "step":
            return entry if self._is_step_a_number else entry.item()
        if entry.__class__ is Tensor or (entry is not None and take_over_if_unshared(entry)):
            return entry._hl
        if entry is not None:
            raise Untranslated
        return None

    def __setitem__(self, name: str, entry: Any) -> None:
        if name != "step":
            self._theirs[name] = wrapped(entry)
        elif self._is_step_a_number:
            self._theirs[name] = entry
        elif name in self._theirs:
            self._theirs[name].fill_(entry)
        else:
            dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
            self._theirs[name] = torch.tensor(entry, dtype=dtype, device="cpu")

    def __delitem__(self, name: str) -> None:
        del self._theirs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._theirs)

    def __len__(self) -> int:
        return len(self._theirs)


class _States:
    """Gives the state of a parameter by its handle."""

    __slots__ = ("_is_step_a_number", "_theirs", "parameters")

    def __init__(self, theirs: dict[Any, Any], is_step_a_number: bool) -> None:
        self._theirs, self._is_step_a_number = theirs, is_step_a_number
        self.parameters: dict[hl.Tensor, Tensor] = {}
        """By their handles."""

    def __getitem__(self, handle: hl.Tensor) -> _State:
        return _State(self._theirs[self.parameters[handle]], self._is_step_a_number)


def _group_of_handles(group: dict[str, Any], states: _States, roots: set[hl.Tensor]) -> dict[str, Any]:
    """`roots` gathers the tensors that are written. An update reads all before it writes any, so none may repeat."""
    handles = []
    for parameter in group["params"]:
        if parameter.__class__ is not Tensor:
            if parameter.grad is not None:
                raise Untranslated
            continue
        root = handle = parameter._hl
        value = handle._value
        if value is None or value.origin.__class__ is not Leaf or value.type.dtype not in _DTYPES:
            if parameter.grad is None:
                continue
            if not handle.is_leaf or handle.dtype not in _DTYPES:
                raise Untranslated
            root = root_of(handle)
        if root in roots:
            raise Untranslated
        roots.add(root)
        handles.append(handle)
        states.parameters[handle] = parameter
    # With no `eps`, Hotloop's Adagrad avoids a NaN that PyTorch's gives.
    if group.get("differentiable") or group.get("capturable") or group.get("eps") == 0:
        raise Untranslated
    return {**group, "params": handles}


def step_fused(optimizer: Any, counterpart: type[FusedOptimizer]) -> bool:
    """Make the whole step, or none of it, and say which."""
    # A `GradScaler` leaves these for a fused step to apply.
    is_scaled = getattr(optimizer, "grad_scale", None) is not None or getattr(optimizer, "found_inf", None)
    if optimizer.defaults.get("differentiable") or is_scaled:
        return False
    ours: Any = object.__new__(counterpart)
    ours.state = states = _States(optimizer.state, counterpart is hl.optim.SparseAdam)
    roots: set[hl.Tensor] = set()
    try:
        ours.param_groups = [_group_of_handles(group, states, roots) for group in optimizer.param_groups]
    except Untranslated:
        return False
    for group in ours.param_groups if counterpart is hl.optim.Adagrad else ():
        # PyTorch ignores a group's own.
        group["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    flush_if_cold()
    # Raised in the middle of recording, this would pass for a sign that the step cannot be fused.
    report_unread_failure()
    is_recorded = False
    try:
        ours._record_groups()
        is_recorded = True
        finish_step()
    except BaseException as error:
        drop_updates()
        if is_recorded or not isinstance(error, Exception):
            raise
    return is_recorded

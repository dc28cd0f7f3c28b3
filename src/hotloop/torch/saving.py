"""Copies and pickles. A pickle holds plain tensors, so it opens where Hotloop is not installed."""

from __future__ import annotations

import copy
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

import hotloop as hl
from hotloop.arrays.conversion import value_of
from hotloop.arrays.tensor import wrap
from hotloop.arrays.writing import Deferred, with_origin
from hotloop.torch import internals
from hotloop.torch.crossing import copied_out
from hotloop.torch.dispatch import overrides
from hotloop.torch.exporting import plain_alias
from hotloop.torch.sharing import can_lend, root_of
from hotloop.torch.tensor import OWN_ATTRIBUTES, Tensor, wrapped


def _users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: x for name, x in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def _like(tensor: Tensor, handle: hl.Tensor) -> Tensor:
    result = wrapped(handle.requires_grad_(tensor.requires_grad))
    if isinstance(tensor, torch.nn.Parameter):
        setattr(result, internals.PARAMETER_MARK, True)
    return result


def _separate(handle: hl.Tensor) -> hl.Tensor:
    with hl.no_grad():
        return wrap(with_origin(value_of(handle), None))


def _with_its_base(handle: hl.Tensor, memo: dict[Any, Any]) -> hl.Tensor:
    """Views of one tensor become views of one copy."""
    if isinstance(root := root_of(handle), Deferred):
        return _separate(handle)
    if handle is root:
        if id(root) not in memo:
            memo[id(root)] = _separate(root)
            # As `deepcopy` does, keep alive whatever has its `id` in the memo.
            memo.setdefault(id(memo), []).append(root)
        return memo[id(root)]  # type: ignore[no-any-return]
    with hl.no_grad():
        return _with_its_base(handle._base, memo)._view(handle._step)


@overrides("Tensor.__deepcopy__")
def _deep_copy(tensor: Tensor, memo: dict[Any, Any]) -> Any:
    if id(tensor) in memo:
        return memo[id(tensor)]
    if not tensor.is_leaf:
        raise RuntimeError("Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol")
    # PyTorch copies a parameter's elements alone.
    if isinstance(tensor, torch.nn.Parameter):
        return memo.setdefault(id(tensor), _like(tensor, _separate(tensor._hl)))
    result = memo[id(tensor)] = _like(tensor, _with_its_base(tensor._hl, memo))
    if (gradient := tensor.grad) is not None:
        result.grad = copy.deepcopy(gradient, memo)
    result.__dict__.update(copy.deepcopy(_users_attributes(tensor), memo))
    return result


def _shallow_copy(tensor: Tensor) -> Tensor:
    result = _like(tensor, tensor._hl.detach())
    result.__dict__.update(_users_attributes(tensor))
    return result


@overrides("Tensor.__reduce_ex__")
def _reduce(tensor: Tensor, protocol: int) -> Any:
    requires_grad, alias = tensor.requires_grad, plain_alias(tensor._hl)
    plain = copied_out(tensor._hl) if alias is None else alias
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    plain = torch.nn.Parameter(plain, requires_grad) if is_parameter else plain.requires_grad_(requires_grad)
    vars(plain).update(_users_attributes(tensor))
    return plain.__reduce_ex__(protocol)


def _reduce_for_process(tensor: Tensor) -> Any:
    """As in PyTorch, a tensor that is sent to another process moves to memory which both see."""
    if can_lend(tensor._hl):
        tensor.share_memory_()
    return _reduce(tensor, pickle.DEFAULT_PROTOCOL)


ForkingPickler.register(Tensor, _reduce_for_process)
Tensor.__copy__ = _shallow_copy

"""Products of a constant sparse matrix, such as a graph's adjacency, with an accelerated one."""

from __future__ import annotations

from typing import Any

import torch

from hotloop.torch import internals
from hotloop.torch.dispatch import ENTRIES, overrides
from hotloop.torch.fallback import fall_back
from hotloop.torch.tensor import Tensor
from hotloop.torch.translations import products  # noqa: F401  # One of its entries is wrapped below.

_MOST_TERMS = 1 << 24
"""All the terms may be in memory at once, which PyTorch avoids."""


def _product(sparse: Any, dense: Any) -> Any:
    """None if it is to be left to PyTorch."""
    if not (isinstance(dense, Tensor) and getattr(sparse, "is_sparse", False)) or sparse.requires_grad:
        return None
    is_usual = sparse.sparse_dim() == sparse.ndim == dense.ndim == 2 and sparse.shape[1] == len(dense)
    is_alike = sparse.device == dense.device and sparse.dtype is dense.dtype in (torch.float32, torch.float64)
    if not (is_usual and is_alike) or internals.is_autocasting():
        return None
    (rows, columns), values = internals.entries_of(sparse)
    if len(values) * dense.shape[1] > _MOST_TERMS:
        return None
    return dense.new_zeros(len(sparse), dense.shape[1]).index_add(0, rows, dense[columns] * values[:, None])


def _multiplies(function: Any) -> None:
    def entry(*arguments: Any, **keywords: Any) -> Any:
        result = _product(*arguments) if len(arguments) == 2 and not keywords else None
        return fall_back(function, arguments, keywords) if result is None else result

    ENTRIES[function] = entry


_multiplies(torch.spmm)
_multiplies(torch.sparse.mm)
_dense_product = ENTRIES[torch.Tensor.__rmatmul__]


@overrides("Tensor.__rmatmul__")
def _reflected(tensor: Any, other: Any) -> Any:
    return _dense_product(tensor, other) if (result := _product(other, tensor)) is None else result

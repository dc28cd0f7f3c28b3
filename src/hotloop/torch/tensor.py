"""The accelerated tensor: a real `torch.Tensor` with no memory of its own, which holds a Hotloop tensor.

In this package, a Hotloop tensor is called a *handle*, and any other tensor of PyTorch's is *plain*. The class gets its
methods from `dispatch.py`, as translations are registered.
"""

from __future__ import annotations

from typing import Any

import torch

import hotloop as hl
from hotloop.ir.dtypes import ALL, DType
from hotloop.runtime.values import HOST
from hotloop.torch.internals import PARAMETER_MARK, make_wrapper, swap_contents

TORCH_DTYPES: dict[DType, Any] = {dtype: getattr(torch, dtype.name) for dtype in ALL}
HOTLOOP_DTYPES: dict[Any, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}

OWN_ATTRIBUTES = frozenset(
    ("_hl", "_node", "_retained", "_gradient_of", "_shown_grad", "_exported", "_counted", "_leaf_hooks", PARAMETER_MARK)
)
"""What this package keeps in a tensor's `__dict__`. No copy, pickle or restored tensor may carry these."""

_CPU = torch.device("cpu")


def torch_device(device: str) -> Any:
    return _CPU if device is HOST else torch.device("cuda", int(device.partition(":")[2] or 0))


class Tensor(torch.Tensor):  # type: ignore[misc]
    """PyTorch's C++ sees its shape, dtype and device, and never that it requires a gradient."""

    _hl: hl.Tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """Reached only by C++ that calls an op directly, such as TorchScript or `torch.as_tensor`."""
        return dispatch.call_op(function, arguments, keywords or {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        entry = dispatch.ENTRIES.get(function)
        if entry is None:
            return dispatch.call_untranslated(function, arguments, keywords or {})
        return entry(*arguments, **keywords) if keywords else entry(*arguments)

    @property
    def shape(self) -> Any:
        return torch.Size(self._hl.shape)

    @property
    def ndim(self) -> int:
        return len(self._hl.shape)

    @property
    def dtype(self) -> Any:
        return TORCH_DTYPES[self._hl._root().type.dtype]

    @property
    def device(self) -> Any:
        return torch_device(self._hl.device)

    def __hash__(self) -> int:
        return id(self)


def wrapped(handle: hl.Tensor) -> Tensor:
    value = handle._value
    type = handle._root().type if value is None else value.type
    shape = handle._step.shape if value is None else type.shape
    # Parsing keywords and a device would take as long again as making the tensor.
    if type.device is HOST:
        tensor = make_wrapper(Tensor, shape, None, None, None, TORCH_DTYPES[type.dtype])
    else:
        tensor = make_wrapper(Tensor, shape, dtype=TORCH_DTYPES[type.dtype], device=torch_device(type.device))
    tensor._hl = handle
    return tensor  # type: ignore[no-any-return]


def rebind(tensor: Any, handle: hl.Tensor) -> None:
    """Make a tensor hold another handle, of any shape and dtype. A plain one becomes accelerated."""
    swap_contents(tensor, wrapped(handle))
    if not isinstance(tensor, Tensor):
        tensor.__class__ = Tensor
    tensor._hl = handle


from hotloop.torch import dispatch  # noqa: E402

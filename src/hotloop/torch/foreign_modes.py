"""A `TorchDispatchMode` would see none of Hotloop's ops, and a `TorchFunctionMode` none of its tensors' methods.

Under a program's own, each module is restored as it is called, and a use that the mode would miss raises. The
check exists only while such a mode is active, so it costs other programs nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hotloop.torch import internals
from hotloop.torch.acceleration import restore
from hotloop.torch.handing_over import restore_modules
from hotloop.torch.nesting import mapped
from hotloop.torch.tensor import Tensor


def _guarded_handle(tensor: Tensor) -> Any:
    if internals.has_dispatch_mode() or internals.has_function_mode():
        raise NotImplementedError(
            "hotloop.torch: a TorchDispatchMode or TorchFunctionMode cannot see the ops of an accelerated tensor; "
            "restore() it first"
        )
    return vars(tensor)["_hl"]


_GUARD = property(_guarded_handle, lambda x, handle: vars(x).update(_hl=handle), lambda x: vars(x).pop("_hl"))


def _restore_for_call(module: Any, inputs: Any) -> Any:
    with internals.outside_modes():
        restore_modules("a mode that sees every op", module)
        return mapped(restore, inputs)


@contextlib.contextmanager
def _around(mode: Any) -> Iterator[None]:
    home = type(mode).__module__
    is_foreign = not home.startswith("torch.")
    with contextlib.ExitStack() as stack:
        # PyTorch's others change no result, or work on tensors of their own.
        if is_foreign or home == "torch.utils.flop_counter":
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(_restore_for_call))
        if is_foreign and "_hl" not in vars(Tensor):
            Tensor._hl = _GUARD  # type: ignore[assignment]
            stack.callback(delattr, Tensor, "_hl")
        yield


for _kind in internals.MODE_CLASSES:
    internals.surround_modes(_kind, _around)

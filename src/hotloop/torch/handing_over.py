"""The parts of PyTorch that take over a whole model or function: its compilers, `torch.func` and DDP.

None of them can see inside an accelerated tensor. TorchScript and DDP get the model restored, `torch.func` gets plain
copies, and `torch.compile` leaves to Hotloop what Hotloop already compiles.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from hotloop.torch import automatic, internals
from hotloop.torch.acceleration import keep_plain, restore
from hotloop.torch.fallback import plain_operand
from hotloop.torch.nesting import mapped
from hotloop.torch.tensor import Tensor


def _accelerated_module(x: Any) -> Any:
    """The module that it is, or is a method of, if that has an accelerated tensor."""
    module = getattr(x, "__self__", x)
    tensors = (*module.parameters(), *module.buffers()) if isinstance(module, torch.nn.Module) else ()
    return module if any(isinstance(tensor, Tensor) for tensor in tensors) else None


def _on_plain_tensors(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def restoring(*arguments: Any, **keywords: Any) -> Any:
        restore_modules(name, *arguments, *keywords.values())
        arguments, keywords = mapped(restore, (arguments, keywords))
        return function(*arguments, **keywords)

    return restoring


def restore_modules(name: str, *given: Any) -> None:
    for module in map(_accelerated_module, given):
        if module is not None:
            warnings.warn(f"hotloop.torch: {name} needs plain tensors, so the model has been restored", stacklevel=3)
            restore(module)
            automatic.try_again()


def _restoring_replicas(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def restoring(self: Any, module: Any, *arguments: Any, **keywords: Any) -> None:
        restore_modules("DistributedDataParallel", module)
        keep_plain(module)
        initialize(self, module, *arguments, **keywords)

    return restoring


def _is_needed_by_pytorch(caller: str) -> bool:
    """Ops such as `torch.cond` work only through the compiler."""
    return caller.startswith("torch.") and caller != torch.nn.Module.__module__


_pytorchs_compile = torch.compile


@functools.wraps(_pytorchs_compile)
def _compile(model: Any = None, **options: Any) -> Any:
    if options.get("disable") or _is_needed_by_pytorch(sys._getframe(1).f_globals.get("__name__", "")):
        return _pytorchs_compile(model, **options)
    if model is None:
        return functools.partial(_compile, **options)
    if automatic.is_on() or _accelerated_module(model) is not None:
        # This wraps a module as the compiler does, so the names in its `state_dict` are the same.
        return torch.compiler.disable(model)
    return _pytorchs_compile(model, **options)


torch.compile = _compile
torch.jit.trace = _on_plain_tensors("torch.jit.trace", torch.jit.trace)
torch.jit.trace_module = _on_plain_tensors("torch.jit.trace_module", torch.jit.trace_module)
internals.before_scripting(functools.partial(restore_modules, "TorchScript"))
internals.before_tracking(functools.partial(restore_modules, "counting flops or tracking modules"))
_DDP = torch.nn.parallel.DistributedDataParallel
_DDP.__init__ = _restoring_replicas(_DDP.__init__)
internals.convert_inputs_of_transforms(plain_operand)

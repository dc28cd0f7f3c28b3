"""`accelerate` and `restore`. A module's tensors change in place, so whatever refers to them goes on working."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from typing import Any, TypeVar

import torch

from hotloop.torch import internals
from hotloop.torch.crossing import copied_in, copied_out, handle_of, is_supported, linked_out
from hotloop.torch.hooks import give_back_hooks, take_over_hooks
from hotloop.torch.mapped_files import release_pages
from hotloop.torch.tensor import OWN_ATTRIBUTES, Tensor, rebind, wrapped
from hotloop.torch.threads import stop_openmp_spinning

T = TypeVar("T")

_KEPT_PLAIN: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The tensors that `DistributedDataParallel` reads and writes from C++, by their `id`."""


def _tensors_of(module: Any) -> dict[str, Any]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _refuse_others(x: Any, name: str) -> None:
    if not isinstance(x, torch.Tensor | torch.nn.Module):
        raise TypeError(f"{name} takes a torch.nn.Module or a torch.Tensor, not {type(x).__name__}")


def keep_plain(module: Any) -> None:
    _KEPT_PLAIN.update({id(x): x for x in _tensors_of(module).values()})


def can_change(tensor: Any) -> bool:
    """Tensors of other classes, such as a lazy layer's, and those that have a history stay plain, and are mixed in.

    So do those that other processes may write.
    """
    is_usual = tensor.__class__ in (torch.Tensor, torch.nn.Parameter) and tensor.is_leaf and is_supported(tensor)
    return is_usual and id(tensor) not in _KEPT_PLAIN and not (tensor.is_cpu and tensor.is_shared())


def _recomputed_weights(model: Any) -> list[Any]:
    """`spectral_norm` leaves an alias of `weight_orig` in `weight`, and replaces it before each call."""
    names = [(x, name) for x in model.modules() for name, _ in x.named_parameters(recurse=False)]
    found = [vars(x).get(name.removesuffix("_orig")) for x, name in names]
    return [x for x in found if can_change(x)]


def _sharing_memory(tensors: list[Any], ignored: list[Any]) -> set[int]:
    """The `id` of each that may share elements with another of them, with any other tensor, or with an array."""
    shared: set[int] = set()
    groups = defaultdict(list)
    for x in (*tensors, *ignored):
        groups[internals.storage_of(x)].append(x)
    for group in groups.values():
        if internals.others_on_storage(group) or internals.is_memory_of_held_array(group[0]):
            shared.update(map(id, group))
    spans = sorted(
        (
            x.data_ptr(),
            x.data_ptr() + x.element_size() * (1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride()))),
            id(x),
        )
        for x in tensors
        if x.numel()
    )
    reach, reaching = 0, 0
    for start, end, key in spans:
        if start < reach:
            shared |= {key, reaching}
        if end > reach:
            reach, reaching = end, key
    return shared


def take_over(plain: Any) -> None:
    """Make a plain leaf accelerated, with its gradient and its hooks."""
    stop_openmp_spinning()
    gradient, hooks = plain.grad, internals.hooks_of(plain)
    is_parameter = isinstance(plain, torch.nn.Parameter)
    handle = copied_in(plain).requires_grad_(plain.requires_grad)
    release_pages(plain)
    rebind(plain, handle)
    if is_parameter:
        setattr(plain, internals.PARAMETER_MARK, True)
    is_shared = gradient is not None and can_change(gradient) and not take_over_if_unshared(gradient)
    plain.grad = gradient.clone() if is_shared else gradient
    take_over_hooks(plain, *hooks)


def take_over_if_unshared(tensor: Any) -> bool:
    """Say whether it is accelerated now. A view of it, its array or a graph that leads to it would be left behind."""
    if can_change(tensor) and internals.is_only_tensor_on_its_memory(tensor):
        take_over(tensor)
    return isinstance(tensor, Tensor)


def give_back(tensor: Any) -> None:
    plain, gradient = restore(tensor), tensor.grad
    kind = torch.nn.Parameter if vars(tensor).get(internals.PARAMETER_MARK) else torch.Tensor
    internals.swap_contents(tensor, plain)
    tensor.__class__ = kind
    give_back_hooks(tensor)
    for name in OWN_ATTRIBUTES:
        vars(tensor).pop(name, None)
    tensor.grad = None if gradient is None else restore(gradient)


def accelerate(x: T) -> T:
    """Run a module on Hotloop from now on, and return it; or give an accelerated copy of a tensor.

    Whatever is computed from an accelerated tensor is accelerated too. The copy of a leaf is a leaf of its own.
    """
    _refuse_others(x, "accelerate")
    given: Any = x
    if isinstance(given, torch.nn.Module):
        tensors = _tensors_of(given).values()
        if any(id(x) in _KEPT_PLAIN for x in tensors):
            raise NotImplementedError("accelerate: a model cannot be both accelerated and in DistributedDataParallel")
        scripted = [x for x in given.modules() if isinstance(x, torch.jit.ScriptModule)]
        held_by_cpp = {id(x): x for module in scripted for x in _tensors_of(module).values()}
        plain = [x for x in tensors if can_change(x) and id(x) not in held_by_cpp]
        # Copies would no longer see each other's writes.
        shared = _sharing_memory(plain, _recomputed_weights(given))
        if names := [name for name, tensor in _tensors_of(given).items() if id(tensor) in shared]:
            warnings.warn(
                f"accelerate: {len(names)} of the model's tensors, such as {names[0]}, stay plain, since they share "
                "memory with others, as those of a state_dict() or from_numpy() do; delete those first",
                stacklevel=2,
            )
        for tensor in plain:
            if id(tensor) not in shared and can_change(tensor):
                take_over(tensor)
        return x
    if isinstance(given, Tensor):
        return x
    if not is_supported(given):
        raise TypeError(f"accelerate: Hotloop has no {given.layout} tensors of {given.dtype} on {given.device}")
    stop_openmp_spinning()
    if given.is_leaf:
        return wrapped(copied_in(given).requires_grad_(given.requires_grad))
    with torch.enable_grad():
        return wrapped(handle_of(given)).clone()  # type: ignore[no-any-return]


def restore(x: T) -> T:
    """The reverse of `accelerate`. Gradients flow back through the copy of a tensor that has a history."""
    _refuse_others(x, "restore")
    given: Any = x
    if isinstance(given, torch.nn.Module):
        for tensor in _tensors_of(given).values():
            if isinstance(tensor, Tensor):
                give_back(tensor)
        return x
    if not isinstance(given, Tensor):
        return x
    if given.is_leaf:
        return copied_out(given._hl).requires_grad_(given.requires_grad)  # type: ignore[no-any-return]
    return linked_out(given._hl)  # type: ignore[no-any-return]

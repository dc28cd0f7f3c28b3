"""The tensor's side of differentiation: leaves, `.grad` and hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from hotloop.arrays.conversion import astype, beside, value_of
from hotloop.arrays.creation import zeros_like
from hotloop.arrays.sparse import Arrivals, Lookup, SparseGradient, WithLookups, as_sparse, dense_sum, pop_arrivals
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.writing import Snapshot, origin_of, update, with_origin, write
from hotloop.ir.elementwise import add
from hotloop.runtime.backward import Target, backward
from hotloop.runtime.flush import flush_ahead
from hotloop.runtime.grad_mode import enable_grad, no_grad
from hotloop.runtime.recorder import record_binary
from hotloop.runtime.reentry import settle_own_step
from hotloop.runtime.state import forbid_replay, forget_view_reads, hooks_of, is_replayed, note_gradients
from hotloop.runtime.values import Hook, Leaf, Value
from hotloop.runtime.view_reads import VIEW_HOOKS, ViewHooks, name_of

AFTER_BACKWARD: list[Callable[[set[Leaf]], None]] = []
"""Each is called at the end of `backward()`, with the leaves that it reached."""

IN_JVP = ContextVar("in_jvp", default=False)
"""Whether the backward pass under way is only a means to a forward derivative, and gives no gradients."""


def snapshot(tensor: Tensor) -> Snapshot:
    """The tensor's present elements, without a copy."""
    settle_own_step()
    frozen = object.__new__(Snapshot)
    frozen._value = with_origin(value_of(tensor), None)
    return frozen


def replace(tensor: Tensor, source: Tensor) -> None:
    """Give a tensor the elements of another of its shape, unseen by gradients, and without a copy where it can be."""
    with no_grad():
        write(tensor, with_origin(value_of(astype(source, tensor.dtype, copy=False, device=tensor.device)), None))


def check_same_device(gradient: str, tensor: str) -> None:
    if gradient is not tensor:
        raise ValueError(f"a gradient on {gradient} for a tensor on {tensor}; move it with to_device")


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for tensor in tensors:
        leaf = tensor._gate if tensor._value is None else tensor._value.origin
        if not isinstance(leaf, Leaf):
            leaf = getattr(tensor, "_own_leaf", None)
        if leaf is not None and leaf.grad is not None:
            if set_to_none:
                leaf.grad = None
            elif (sparse := as_sparse(leaf.grad)) is not None:
                leaf.grad = sparse._emptied()
            elif leaf.grad._value is None:
                replace(leaf.grad, zeros_like(leaf.grad))
            else:
                # In place, as in PyTorch, and without the history that `create_graph` may have left.
                leaf.grad._value = value_of(zeros_like(leaf.grad))


def set_requires_grad(tensor: Tensor, wanted: bool) -> None:
    if bool(wanted) == tensor.requires_grad:
        return
    if wanted and not tensor.dtype.is_inexact:
        raise TypeError(f"only a float or complex tensor can require a gradient, not one of {tensor.dtype}")
    if not tensor.is_leaf:
        raise RuntimeError("only a leaf can stop requiring a gradient; use detach()")
    leaf = tensor._own_leaf = tensor._leaf() or getattr(tensor, "_own_leaf", None) or Leaf()
    leaf.is_frozen = not wanted
    if tensor._value is None:
        tensor._gate = leaf if wanted else False
        forget_view_reads()
    else:
        tensor._value = with_origin(tensor._value, leaf if wanted else None)


def set_grad(tensor: Tensor, gradient: Tensor | None) -> None:
    leaf = tensor._leaf() or getattr(tensor, "_own_leaf", None)
    if gradient is not None:
        if leaf is None:
            raise RuntimeError("only a leaf that requires a gradient has a grad to assign")
        if not isinstance(gradient, Tensor):
            raise TypeError(f"grad must be a tensor or None, not {type(gradient).__name__}")
        check_same_device(gradient.device, tensor.device)
        if gradient.shape != tensor.shape or gradient.dtype is not tensor.dtype:
            raise ValueError(
                f"grad must be {tensor.dtype} of shape {tensor.shape}, not {gradient.dtype} of {gradient.shape}"
            )
    if leaf is not None:
        leaf.grad = gradient


def target_of(tensor: Tensor) -> Target:
    if tensor._value is None and tensor._gate is True:
        return tensor._number
    return tensor._leaf() or tensor._value or _tracked_read(tensor)


def differentiate(
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor | None],
    targets: set[Target] | None,
    retain_graph: bool | None,
    create_graph: bool,
    captures_early: bool = False,
) -> dict[Any, Value]:
    roots, seeds = [], []
    for output, cotangent in zip(outputs, cotangents):
        roots.append(output._value or _tracked_read(output))
        seeds.append(_seed(roots[-1], cotangent))
    tracks, retains = bool(create_graph), bool(create_graph if retain_graph is None else retain_graph)
    if targets is None or not Lookup.any_made:
        return backward(roots, seeds, targets, tracks, retains, captures_early)
    gradients = backward(roots, seeds, WithLookups(targets), tracks, retains, captures_early)
    for table, arrivals in pop_arrivals(gradients).items():
        _make_dense(gradients, table, arrivals, tracks)
    return gradients


def _make_dense(gradients: dict[Any, Value], table: Leaf, arrivals: Arrivals, tracks: bool) -> None:
    with enable_grad() if tracks else no_grad():
        gradients[table] = dense_sum(arrivals, gradients.get(table))


def _add_sparse_gradients(gradients: dict[Any, Value], create_graph: bool) -> bool:
    """Those that cannot stay sparse go among the other gradients. Says whether any was added to earlier rows."""
    adds = False
    for table, arrivals in pop_arrivals(gradients).items():
        sparse = as_sparse(table.grad)
        if create_graph or table in gradients or table.is_frozen or table.grad is not sparse:
            _make_dense(gradients, table, arrivals, create_graph)
            continue
        if sparse is None:
            sparse = table.grad = SparseGradient(arrivals[0][0].table_type)
        adds |= sparse._base.size > 0
        sparse._add(arrivals)
    return adds


@enable_grad()
def _tracked_read(view: Tensor) -> Value:
    return view._read()


def _seed(root: Value, cotangent: Tensor | None) -> Value | None:
    if not root.type.tracked:
        raise RuntimeError("backward: this tensor does not depend on any that requires a gradient")
    if cotangent is None:
        if root.type.dtype.is_complex:
            raise RuntimeError("backward: a complex tensor needs its gradient passed in; a loss is real")
        if root.type.size != 1:
            raise RuntimeError(f"backward: a tensor of shape {root.type.shape} needs its gradient passed in")
        return None
    seed = value_of(astype(beside(cotangent, root.type.device), root.type.dtype, copy=False))
    check_same_device(seed.type.device, root.type.device)
    if seed.type.shape != root.type.shape:
        raise ValueError(f"backward: a gradient of shape {seed.type.shape} for a tensor of shape {root.type.shape}")
    return seed


def accumulate(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], retain_graph: bool | None, create_graph: bool
) -> list[Leaf]:
    """Gives the leaves that were reached."""
    if is_replayed():
        raise RuntimeError(
            "backward() under hl.jit or hl.scan would set .grad only once; use hl.grad or hl.autograd.grad"
        )
    gradients = differentiate(outputs, cotangents, None, retain_graph, create_graph)
    reached = [getattr(leaf, "table", leaf) for leaf in gradients] if Lookup.any_made else list(gradients)
    adds = Lookup.any_made and _add_sparse_gradients(gradients, create_graph)
    note_gradients(gradients)
    while gradients:
        leaf, value = gradients.popitem()
        if leaf.is_frozen:
            continue
        if leaf.grad is None and (create_graph or not value.type.tracked):
            leaf.grad = wrap(value)
        else:
            adds |= leaf.grad is not None
            _add_gradient(leaf, value, create_graph)
        # A flush would store a value that is still held here.
        del value
    if adds:
        flush_ahead()
    for listener in AFTER_BACKWARD:
        listener(set(reached))
    return reached


def _add_gradient(leaf: Leaf, value: Value, create_graph: bool) -> None:
    with enable_grad() if create_graph else no_grad():
        total = wrap(with_origin(value, None) if leaf.grad is None else record_binary(add, value_of(leaf.grad), value))
        if create_graph or leaf.grad is None or leaf.grad.requires_grad:
            leaf.grad = total
        else:
            update(leaf.grad, total)


class HookHandle:
    """What registering a hook gives. `remove()`, or the end of a `with` block, takes the hook away."""

    def __init__(self, hooks: list[Any], hook: Any) -> None:
        self._hooks, self._hook = hooks, hook
        hooks.append(hook)

    def remove(self) -> None:
        if self._hook in self._hooks:
            self._hooks.remove(self._hook)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _hooks_of(tensor: Tensor) -> list[Hook]:
    leaf = tensor._leaf()
    if leaf is not None:
        return leaf.hooks
    if tensor._value is None and tensor._gate is True:
        # The hooks live as long as the history of the tensor that the view shows, as they would on that tensor.
        number = tensor._number
        while tensor._value is None and tensor._gate is True:
            tensor = tensor._base
        origin = origin_of(tensor._value or _tracked_read(tensor))
        hooks = VIEW_HOOKS.setdefault((number, name_of(origin)), ViewHooks())
        (origin.view_hooks if isinstance(origin, Leaf) else origin[0].view_hooks).append(hooks)
        return hooks
    return hooks_of(tensor._value or _tracked_read(tensor))


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
    if is_replayed():
        raise RuntimeError("register_hook: a hook is Python, which a function under hl.jit or hl.scan runs only once")
    if not tensor.requires_grad:
        raise RuntimeError("register_hook: this tensor does not require a gradient")

    def on_value(gradient: Value) -> Value:
        if IN_JVP.get():
            return gradient
        forbid_replay()
        replaced = hook(argument := wrap(gradient))
        value = value_of(argument if replaced is None else replaced)
        check_same_device(value.type.device, gradient.type.device)
        if value.type.plain != gradient.type.plain:
            raise ValueError(f"a hook turned a gradient of type {gradient.type} into one of {value.type}")
        return value

    return HookHandle(_hooks_of(tensor), on_value)

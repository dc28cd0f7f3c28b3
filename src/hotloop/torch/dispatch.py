"""Finds the translation of a PyTorch function, and calls it with handles for tensors.

A translation takes PyTorch's arguments. Whenever it raises, be that `Untranslated` or the error of an argument that it
does not know, the call runs on PyTorch, which gives its own result or its own error. So a translation must write
nothing until nothing else can fail.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeVar

import torch

import hotloop as hl
from hotloop.arrays.conversion import value_of
from hotloop.arrays.writing import write
from hotloop.runtime.state import is_grad_enabled, set_grad_enabled
from hotloop.torch import autocast, internals
from hotloop.torch.crossing import copied_in, copied_out, handle_of, has_own_rules, is_supported
from hotloop.torch.fallback import fall_back, name_of, writes_first_argument
from hotloop.torch.internals import is_autocasting
from hotloop.torch.nesting import mapped, tensors_in
from hotloop.torch.tensor import TORCH_DTYPES, Tensor, rebind, wrapped

F = TypeVar("F", bound=Callable[..., Any])

ENTRIES: dict[Any, Callable[..., Any]] = {}
"""For each function of PyTorch's, what is called in its place, with the same arguments."""

WRITTEN_STORAGES: set[int] = set()
"""Those of the plain tensors that have been written from accelerated ones, and could not become accelerated."""

_SMALL_STORE = 1 << 16
_NAMESPACES = {"torch": torch, "Tensor": torch.Tensor, "F": torch.nn.functional, "native": internals.native_functions}
_MADE_OF_OTHERS = ("torch.nn.functional", "torch.functional")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_SPECIAL_KEYWORDS = frozenset((*_NUMPY_KEYWORDS, "out"))
_NEVER_TENSORS = frozenset((int, float, bool, str, type(None), torch.dtype, torch.Size))
_torch_tracks, _Handle, _Plain = torch.is_grad_enabled, hl.Tensor, torch.Tensor


class Untranslated(Exception):
    """Raised by a translation to leave this call to PyTorch."""


def _named(names: Sequence[str]) -> Iterator[tuple[Any, str | None]]:
    """Each function, and its name if it is a method. A bare name means whichever of function and method exist."""
    for name in names:
        paths = [name] if "." in name else [f"{x}.{name}" for x in ("torch", "Tensor") if hasattr(_NAMESPACES[x], name)]
        if not paths:
            raise AttributeError(f"PyTorch has no function or method {name}")
        for head, *rest in (path.split(".") for path in paths):
            function = functools.reduce(getattr, rest, _NAMESPACES.get(head) or getattr(torch, head))
            yield function, rest[0] if head == "Tensor" else None


def _install(function: Any, method: str | None, entry: Callable[..., Any]) -> None:
    ENTRIES[function] = entry
    # A method in Python costs half of one that PyTorch sends to `__torch_function__`.
    if method is not None:
        setattr(Tensor, method, entry)


def overrides(*names: str) -> Callable[[F], F]:
    """Decorates what is called in the place of the named functions, with their arguments as they are."""

    def register(entry: F) -> F:
        for function, method in _named(names):
            _install(function, method, entry)
        return entry

    return register


def assign(target: hl.Tensor, result: hl.Tensor) -> hl.Tensor:
    """Finish an op that writes its result to `target`, by PyTorch's rules. Gives `target`."""
    if result.shape != target.shape:
        raise Untranslated
    if result.dtype is not target.dtype and not torch.can_cast(TORCH_DTYPES[result.dtype], TORCH_DTYPES[target.dtype]):
        raise Untranslated
    if result is not target:
        write(target, value_of(hl.astype(result, target.dtype)))
    return target


def _handle_unless_subclassed(tensor: Any) -> hl.Tensor:
    if has_own_rules(tensor):
        raise Untranslated
    return handle_of(tensor)


def _handles_in(x: Any) -> Any:
    """An argument with handles for its tensors. This is quick for the lists and tuples that most calls have."""
    kind = x.__class__
    if kind is not tuple and kind is not list:
        return x._hl if kind is Tensor else handle_of(x) if kind is _Plain else mapped(_handle_unless_subclassed, x)
    items = [y._hl if y.__class__ is Tensor else y if y.__class__ in _NEVER_TENSORS else _handles_in(y) for y in x]
    return items if kind is list else tuple(items)


def _with_keywords(translation: Callable[..., Any], handles: list[Any], keywords: dict[str, Any]) -> Any:
    named = keywords
    for name, x in keywords.items():
        if x.__class__ not in _NEVER_TENSORS or name in _SPECIAL_KEYWORDS:
            named = {
                _NUMPY_KEYWORDS.get(name, name): x if x.__class__ in _NEVER_TENSORS else _handles_in(x)
                for name, x in keywords.items()
                if name != "out"
            }
            break
    out = keywords.get("out")
    if out is None:
        return translation(*handles, **named)
    if not isinstance(out, Tensor):
        raise Untranslated
    result = translation(*handles, **named)
    # PyTorch refuses gradients here, and has a rule for each function on whether it converts the result.
    if result.requires_grad or result.dtype is not out._hl.dtype:
        raise Untranslated
    return assign(out._hl, result)


def _wrapped_results(result: Any, arguments: Sequence[Any], handles: list[Any], keywords: dict[str, Any]) -> Any:
    """A handle that is an argument's own gives that very tensor."""
    known = {id(handle): x for x, handle in zip(arguments, handles) if isinstance(handle, _Handle)}
    for x in keywords.values():
        if isinstance(x, Tensor):
            known[id(x._hl)] = x
    if result.__class__ is tuple and all([y.__class__ is _Handle and id(y) not in known for y in result]):  # noqa: C419
        return tuple(map(wrapped, result))
    return mapped(lambda y: known[id(y)] if id(y) in known else wrapped(y), result, _Handle)


def _takes_over(target: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    """Make a plain tensor that is about to be written accelerated, if nothing shares its memory.

    A large store that is filled a little at a time, such as a replay buffer, is cheaper to write where it is.
    """
    if not isinstance(target, _Plain) or not is_supported(target) or internals.is_tracing():
        return False
    sources = [x for x in tensors_in((arguments, keywords)) if isinstance(x, Tensor)]
    is_worthwhile = target.numel() <= max([_SMALL_STORE, *[x.numel() for x in sources]]) or (
        _torch_tracks() and any(x.requires_grad for x in sources)
    )
    is_free = target.__class__ is _Plain and not target.requires_grad and target.grad is None
    if is_worthwhile and is_free and internals.is_sole_owner(target):
        rebind(target, copied_in(target))
    elif is_worthwhile and len(WRITTEN_STORAGES) < _SMALL_STORE:
        WRITTEN_STORAGES.add(internals.storage_of(target))
    return isinstance(target, Tensor)


def _leave_to_pytorch(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A function that is written in Python runs on the tensors as they are, so that what it calls is translated."""
    if function.__class__ is FunctionType and function.__module__ in _MADE_OF_OTHERS:
        return torch.overrides.redispatch_function(function, (Tensor,), tuple(arguments), keywords)
    return fall_back(function, arguments, keywords)


def _entry(function: Any, translation: Callable[..., Any]) -> Callable[..., Any]:
    writes, policies = writes_first_argument(function.__name__), autocast.policies_of(function.__name__)

    def entry(*arguments: Any, **keywords: Any) -> Any:
        if policies and is_autocasting():
            if (cast := autocast.cast(policies, arguments, keywords)) is autocast.UNKNOWN:
                return _leave_to_pytorch(function, arguments, keywords)
            arguments, keywords = cast
        if writes and not (
            arguments and (isinstance(arguments[0], Tensor) or _takes_over(arguments[0], arguments, keywords))
        ):
            return fall_back(function, arguments, keywords)
        # This is `in_pytorchs_mode`, written out, since all of inference comes this way.
        tracks = _torch_tracks()
        is_switched = is_grad_enabled() is not tracks
        try:
            if is_switched:
                set_grad_enabled(tracks)
            # A comprehension is a call of its own before Python 3.12.
            handles = []
            for x in arguments:
                kind = x.__class__
                handles.append(x._hl if kind is Tensor else x if kind in _NEVER_TENSORS else _handles_in(x))
            result = _with_keywords(translation, handles, keywords) if keywords else translation(*handles)
        except Exception:
            pass
        else:
            if result.__class__ is _Handle and handles and "out" not in keywords:
                return arguments[0] if result is handles[0] else wrapped(result)
            return _wrapped_results(result, arguments, handles, keywords)
        finally:
            if is_switched:
                set_grad_enabled(not tracks)
        return _leave_to_pytorch(function, arguments, keywords)

    entry.__name__ = entry.__qualname__ = function.__name__
    return entry


def translates(*names: str, in_place: bool = False) -> Callable[[F], F]:
    """Decorates the translation of the named functions, such as "tanh", "Tensor.view", "F.relu" or "linalg.solve".

    With `in_place`, it also serves each one's namesake with an underscore, where there is one.
    """

    def register(translation: F) -> F:
        for function, method in _named(names):
            _install(function, method, _entry(function, translation))
        if in_place:
            writing = [f"{name}_" for name in names if _exists(f"{name}_")]
            translates(*writing)(lambda x, *rest, **named: assign(x, translation(x, *rest, **named)))
        return translation

    return register


def _only_if_accelerated(function: Any, entry: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(arguments[0] if arguments else keywords.get("input"), Tensor):
            return entry(*arguments, **keywords)
        return fall_back(function, arguments, keywords)

    return guarded


def translates_view(*names: str) -> Callable[[F], F]:
    """As `translates`, where the result may view the first argument. A plain one would be copied, so it falls back."""

    def register(translation: F) -> F:
        translates(*names)(translation)
        for function, _ in _named(names):
            ENTRIES[function] = _only_if_accelerated(function, ENTRIES[function])
        return translation

    return register


def _exists(name: str) -> bool:
    try:
        return bool(list(_named([name])))
    except AttributeError:
        return False


def on_metadata(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Let PyTorch answer from what its C++ knows of a tensor."""
    with internals.without_overrides():
        return function(*arguments, **keywords)


def call_untranslated(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    accessor = getattr(function, "__name__", None)
    if accessor == "__get__":
        return on_metadata(function, *arguments)
    if accessor in ("__set__", "__delete__"):
        raise NotImplementedError(f"hotloop.torch: {name_of(function)} is not supported; restore() the tensor first")
    return _leave_to_pytorch(function, arguments, keywords)


def call_op(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Serves one of ATen's ops that C++ has called."""
    if op is torch.ops.aten.detach.default:
        return wrapped(arguments[0]._hl.detach())
    # `torch.tensor(x, requires_grad=True)` goes on to tell only C++ about the copy, which therefore has to be plain.
    if op is torch.ops.aten._to_copy.default and not (arguments[0].requires_grad and _torch_tracks()):
        return op(copied_out(arguments[0]._hl), **keywords)
    # Autograd has been switched off on the way here.
    with torch.overrides.enable_reentrant_dispatch():
        # With at most two positional arguments, an elementwise op means the same as the function of its name.
        if torch.Tag.pointwise in op.tags and len(arguments) <= 2 and op.namespace == "aten":
            entry = ENTRIES.get(getattr(torch, op.overloadpacket.__name__, None))
            if entry is not None and isinstance(arguments[0], Tensor):
                return entry(*arguments, **keywords)
        return fall_back(op, arguments, keywords)

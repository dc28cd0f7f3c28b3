"""Runs an untranslated function on PyTorch, on copies, and brings back its results, writes and gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

import hotloop as hl
from hotloop.arrays.conversion import value_of
from hotloop.arrays.writing import write
from hotloop.explaining.report import note_torch_fallback
from hotloop.torch import internals
from hotloop.torch.crossing import copied_in, copied_out, handle_of, has_own_rules, is_supported, linked_out
from hotloop.torch.following import following
from hotloop.torch.modes import in_hotloops_mode, in_pytorchs_mode
from hotloop.torch.nesting import mapped, tensors_in
from hotloop.torch.tensor import Tensor, rebind, wrapped

_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)
_REPOINTING = ("set_", "as_strided_")
"""These make a tensor show other memory, which a copy cannot do."""


def name_of(function: Any) -> str:
    name = torch.overrides.resolve_name(function) or getattr(function, "__qualname__", None)
    return str(name or getattr(function, "name", function))


def writes_first_argument(name: str) -> bool:
    return name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _announced_targets(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    """The tensors that a call says it writes. Others are found by comparing their elements."""
    targets = internals.written_arguments(function, arguments, keywords)
    if targets is None:
        is_in_place = writes_first_argument(getattr(function, "__name__", "")) or keywords.get("inplace")
        first = arguments[:1] or [*keywords.values()][:1]
        targets = [keywords.get("out"), first if is_in_place else None]
    return tensors_in(targets)


class _PlainHistory(hl.autograd.Function):
    """Gives handles the history that PyTorch has recorded from `leaves`, which stand for `inputs`, to `outputs`."""

    @staticmethod
    def forward(context: Any, leaves: Any, outputs: Any, *inputs: hl.Tensor) -> Any:
        context.leaves, context.outputs = leaves(), outputs()
        context.set_materialize_grads(False)
        context.save_for_backward(*inputs)
        return tuple(map(copied_in, context.outputs))

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        tracks, inputs, leaves = hl.is_grad_enabled(), [*context.saved_tensors], [*context.leaves]
        outputs, seeds = [], []
        for output, cotangent in zip(context.outputs, cotangents, strict=True):
            if cotangent is not None:
                outputs.append(output)
                seeds.append(copied_out(cotangent))
                if tracks and cotangent.requires_grad:
                    inputs.append(cotangent)
                    leaves.append(seeds[-1].requires_grad_())
        found = in_hotloops_mode(internals.run_engine, outputs, seeds, context.leaves, True, tracks)
        dense = [x if x is None or x.layout is torch.strided else x.to_dense() for x in found]
        handles = _with_history(inputs, leaves, tensors_in(dense))
        return None, None, *[x if x is None else handles[id(x)].copy() for x in dense]


def _with_history(inputs: list[hl.Tensor], leaves: list[Any], outputs: list[Any]) -> dict[int, hl.Tensor]:
    """A handle for each output, by its `id`."""
    tracked = [x for x in outputs if x.requires_grad and inputs]
    handles = _PlainHistory.apply(lambda: leaves, lambda: tracked, *inputs) if tracked else ()
    found = dict(zip(map(id, tracked), handles, strict=True))
    return found | {id(x): copied_in(x) for x in outputs if id(x) not in found}


def _memory(plain: Any) -> int:
    return int(plain.untyped_storage().data_ptr()) if is_supported(plain) else 0


def _is_changed(copy: Any, handle: hl.Tensor) -> bool:
    """Some functions, such as `batch_norm` and the fused optimizers, write without saying so anywhere."""
    if copy.shape != handle.shape:
        return True
    before = copied_out(handle).reshape(-1).view(torch.uint8)
    return not torch.equal(copy.detach().contiguous().reshape(-1).view(torch.uint8), before)


class _Call:
    def __init__(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self._function, self._given = function, (tuple(arguments), keywords)
        self._tensors = tensors_in(self._given)
        self._targets = set(map(id, _announced_targets(function, arguments, keywords)))
        tracks = torch.is_grad_enabled()
        self._stays_plain = isinstance(function, torch.ScriptMethod | torch.ScriptFunction) or any(
            not isinstance(x, Tensor)
            and (id(x) in self._targets or has_own_rules(x) or (tracks and x.requires_grad and not is_supported(x)))
            for x in self._tensors
        )
        """Its history has to be PyTorch's, since it goes into a plain tensor or comes from one that we cannot hold or
        see, such as a scripted module's weight. The same goes for a result whose class a user's subclass decides."""
        self._inputs: list[hl.Tensor] = []
        self._leaves: list[Any] = []
        self._copies = {
            id(x): self._copy(x)
            for x in self._tensors
            if isinstance(x, Tensor) or (tracks and x.requires_grad and not self._stays_plain)
        }

    def _copy(self, tensor: Any) -> Any:
        handle = handle_of(tensor)
        if self._stays_plain:
            return linked_out(handle)
        copy = copied_out(handle)
        if not (handle.requires_grad and torch.is_grad_enabled()):
            return copy
        self._inputs.append(handle)
        self._leaves.append(copy.requires_grad_())
        return copy.clone() if id(tensor) in self._targets and not tensor.is_leaf else copy

    def _passed(self, tensor: Any) -> Any:
        return self._copies.get(id(tensor), tensor)

    def run(self, follows: bool = True) -> Any:
        arguments, keywords = mapped(self._passed, self._given)
        versions = {key: internals.version_of(copy) for key, copy in self._copies.items()}
        # The hooks of a checkpoint around this call would run the program's Python again to get what is saved.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            output = self._function(*arguments, **keywords)
        internals.wait_for_collectives(output)
        written = [
            (x, copy)
            for x, copy in zip(self._tensors, map(self._passed, self._tensors))
            if isinstance(x, Tensor)
            if id(x) in self._targets or internals.version_of(copy) != versions[id(x)] or _is_changed(copy, x._hl)
        ]
        converted = {id(self._passed(x)): x for x in self._tensors}
        results = [y for y in tensors_in(output) if id(y) not in converted]
        if self._stays_plain:
            handles = {id(copy): handle_of(copy).copy() for _, copy in written}
        elif any(y.requires_grad and not is_supported(y) for y in results):
            self._stays_plain = True
            self._copies = {id(x): self._copy(x) for x in self._tensors if isinstance(x, Tensor)}
            return self.run()
        else:
            results = [y for y in results if is_supported(y) and not self._views_plain(y)]
            handles = _with_history(self._inputs, self._leaves, [*results, *[copy for _, copy in written]])
            places = {id(y): position for position, y in enumerate(tensors_in(output))}
            for y in results:
                handle = handles[id(y)]
                converted[id(y)] = wrapped(self._as_view(y, handle, places[id(y)]) if follows else handle)
        for tensor, copy in written:
            _write_back(tensor, handles[id(copy)])
        return mapped(lambda y: converted.get(id(y), y), output)

    def _viewed(self, result: Any) -> Any:
        """The argument whose memory a result shares, if any."""
        memory = _memory(result)
        return next((x for x in self._tensors if memory and _memory(self._passed(x)) == memory), None)

    def _views_plain(self, result: Any) -> bool:
        return (viewed := self._viewed(result)) is not None and id(viewed) not in self._copies

    def _as_view(self, result: Any, handle: hl.Tensor, position: int) -> hl.Tensor:
        if not isinstance(viewed := self._viewed(result), Tensor):
            return handle
        again = functools.partial(_result_now, self._function, *self._given, position)
        return following(name_of(self._function), viewed._hl, again, handle, result.stride())


def _result_now(function: Any, arguments: Sequence[Any], keywords: dict[str, Any], position: int) -> hl.Tensor:
    output = in_hotloops_mode(lambda: _Call(function, arguments, keywords).run(follows=False))
    return handle_of(tensors_in(output)[position])


def _write_back(tensor: Tensor, new: hl.Tensor) -> None:
    if new.shape == tensor._hl.shape:
        write(tensor._hl, value_of(new))
    else:
        rebind(tensor, new)


def plain_operand(tensor: Any) -> Any:
    """What one of PyTorch's transforms is given for a tensor. Gradients flow back through it."""
    if not isinstance(tensor, Tensor):
        return tensor
    with internals.outside_transforms():
        return in_pytorchs_mode(linked_out, tensor._hl)


def _run_in_transform(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """The results stay plain, since only PyTorch can carry a batch, a tangent or a trace."""
    given = tuple(arguments), keywords
    ours = {id(x): x for x in tensors_in(given) if isinstance(x, Tensor)}
    copies = {key: plain_operand(x) for key, x in ours.items()}
    is_writing = any(id(x) in ours for x in _announced_targets(function, arguments, keywords))
    if not is_writing:
        arguments, keywords = mapped(lambda x: copies.get(id(x), x), given)
        output = function(*arguments, **keywords)
        with internals.outside_transforms():
            is_writing = any(_is_changed(copies[key], x._hl) for key, x in ours.items())
    if is_writing:
        raise NotImplementedError(
            f"hotloop.torch: {name_of(function)} cannot write to an accelerated tensor under torch.func, "
            "torch.jit.trace or forward-mode differentiation; restore() the model first"
        )
    return output


def fall_back(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name = name_of(function)
    if any(part in _REPOINTING for part in name.split(".")):
        raise NotImplementedError(f"hotloop.torch: {name} is not supported; assign to the tensor's data instead")
    note_torch_fallback(name)
    if internals.is_transforming():
        return _run_in_transform(function, arguments, keywords)
    return in_pytorchs_mode(lambda: _Call(function, arguments, keywords).run())

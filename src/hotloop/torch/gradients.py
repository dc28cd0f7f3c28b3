"""`backward` and `autograd.grad`, through histories that are partly Hotloop's and partly PyTorch's.

Each library differentiates its own part, as far as the links of `crossing.py`, and they take turns until no gradient is
left at a link. Gradients add up, so the order does not matter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from hotloop.arrays import gradients as engine
from hotloop.arrays.tensor import wrap
from hotloop.torch import internals
from hotloop.torch.acceleration import take_over_if_unshared
from hotloop.torch.checks import after_checks
from hotloop.torch.crossing import LINKS, STAND_INS, Link, handle_of, linked_out
from hotloop.torch.dispatch import overrides
from hotloop.torch.hooks import run_after_accumulating, withholding_hooks
from hotloop.torch.tensor import Tensor, wrapped
from hotloop.torch.unseen_writes import refuse_if_overwritten
from hotloop.torch.watching import start_watching

Seeds: TypeAlias = list[tuple[Any, Any]]
"""Tensors from which a backward pass starts, each with its cotangent."""


def _as_plain(tensor: Any) -> Any:
    return linked_out(tensor._hl) if isinstance(tensor, Tensor) else tensor


def _add_without_crossing(link: Link, gradient: Tensor) -> bool:
    """Few programs read the `grad` of a coordinate, and to copy it out would end the trace. So it stays accelerated."""
    plain = link.plain
    if not (link.is_coordinate and plain.requires_grad) or torch.is_grad_enabled() or any(internals.hooks_of(plain)):
        return False
    if plain.grad is None:
        plain.grad = gradient
    elif isinstance(plain.grad, Tensor) or take_over_if_unshared(plain.grad):
        plain.grad.add_(gradient)
    else:
        return False
    return True


class _Passes:
    def __init__(self, inputs: Sequence[Any] | None, retains: bool, tracks: bool, accumulates: bool) -> None:
        self._inputs, self._tracks, self._accumulates = inputs, tracks, accumulates
        # A gradient that comes back from PyTorch may have to go through the same history again.
        self._retains = retains or bool(STAND_INS)
        self.found: dict[int, Any] = {}
        """The gradient of each input, by its `id`."""
        self.reached: list[Any] = []
        """Hotloop's leaves that have been given a gradient."""

    def _add(self, tensor: Any, gradient: Any) -> None:
        key = id(tensor)
        self.found[key] = self.found[key] + gradient if key in self.found else gradient

    def through_hotloop(self, seeds: Seeds) -> Seeds:
        """Takes handles. Gives the plain tensors that were reached."""
        outputs, cotangents = zip(*seeds)
        refuse_if_overwritten(outputs)
        if self._inputs is None:
            reached = engine.accumulate(outputs, cotangents, self._retains, self._tracks)
            self.reached += reached
            crossing = []
            for link in reached if LINKS else ():
                if isinstance(link, Link) and link.grad is not None:
                    if not _add_without_crossing(link, wrapped(link.grad)):
                        crossing.append((link.plain, linked_out(link.grad)))
                    link.grad = None
            return crossing
        wanted = {id(x): x for x in self._inputs}
        targets = [(x, engine.target_of(x._hl)) for x in wanted.values() if isinstance(x, Tensor)]
        may_cross = len(targets) < len(wanted) or STAND_INS
        links = [x for x in LINKS if id(x.plain) in wanted or not x.plain.is_leaf] if may_cross else []
        every_target = {*[target for _, target in targets], *links}
        values = engine.differentiate(
            outputs, cotangents, every_target, self._retains, self._tracks, not self._accumulates
        )
        crossing = []
        for tensor, target in targets:
            if target in values:
                self._add(tensor, wrapped(wrap(values[target])))
        for link in sorted(filter(values.__contains__, links), key=lambda link: link.age):
            if link.plain.is_leaf and not any(internals.hooks_of(link.plain)):
                self._add(link.plain, wrapped(wrap(values[link])))
                link.is_coordinate |= self._tracks and link.plain.__class__ is not torch.nn.Parameter
            else:
                crossing.append((link.plain, linked_out(wrap(values[link]))))
        if crossing and self._tracks:
            start_watching()
        return crossing

    def through_pytorch(self, seeds: Seeds) -> Seeds:
        """Takes plain tensors. Gives the handles that were reached."""
        outputs, cotangents = zip(*seeds)
        stand_ins = list(STAND_INS.values())
        if self._inputs is None:
            internals.run_engine(outputs, cotangents, None, self._retains, self._tracks)
            arrived = [x.grad for x in stand_ins]
            for x in stand_ins:
                x.grad = None
        else:
            plain = list({id(x): x for x in self._inputs if not isinstance(x, Tensor)}.values())
            if not plain and not stand_ins:
                return []
            found = internals.run_engine(outputs, cotangents, [*stand_ins, *plain], self._retains, self._tracks)
            arrived = found[: len(stand_ins)]
            for tensor, gradient in zip(plain, found[len(stand_ins) :], strict=True):
                if gradient is not None:
                    self._add(tensor, gradient)
        return [
            (x.source, handle_of(gradient.to_dense()))
            for x, gradient in zip(stand_ins, arrived)
            if gradient is not None
        ]

    def run(self, outputs: Sequence[Any], cotangents: Sequence[Any]) -> None:
        ours, theirs = [], []
        for y, cotangent in zip(outputs, cotangents, strict=True):
            if isinstance(y, Tensor):
                ours.append((y._hl, after_checks(y._hl, None if cotangent is None else handle_of(cotangent))))
            else:
                theirs.append((y, _plain_seed(y) if cotangent is None else _as_plain(cotangent)))
        while ours or theirs:
            theirs += self.through_hotloop(ours) if ours else []
            ours, theirs = self.through_pytorch(theirs) if theirs else [], []


def _plain_seed(output: Any) -> Any:
    if output.numel() != 1:
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    return torch.ones_like(output)


def _add_to_grad(tensor: Any, gradient: Any) -> None:
    gradient = gradient if isinstance(tensor, Tensor) else _as_plain(gradient)
    if isinstance(tensor, Tensor) and not tensor.is_leaf:
        tensor.retain_grad()
    if tensor.grad is None or torch.is_grad_enabled():
        tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad + gradient
    else:
        tensor.grad.add_(gradient)


def differentiate(
    outputs: Sequence[Any],
    cotangents: Sequence[Any],
    inputs: Sequence[Any] | None,
    retains: bool,
    tracks: bool,
    accumulates: bool,
    allows_unused: bool,
) -> tuple[Any, ...]:
    """Adds to the `grad` of the inputs or of every leaf, or else gives the inputs' gradients."""
    if not all(x.requires_grad for x in inputs or ()):
        raise RuntimeError("One of the differentiated Tensors does not require grad")
    passes, previous = _Passes(inputs, retains, tracks, accumulates), torch.is_grad_enabled()
    try:
        internals.set_grad_enabled(tracks)
        if STAND_INS and inputs is None:
            with withholding_hooks():
                passes.run(outputs, cotangents)
        else:
            passes.run(outputs, cotangents)
        for x in {id(x): x for x in inputs or ()}.values() if accumulates else ():
            if id(x) in passes.found:
                _add_to_grad(x, passes.found[id(x)])
                passes.reached += [x._hl._leaf()] if isinstance(x, Tensor) else []
        run_after_accumulating(passes.reached)
    finally:
        internals.set_grad_enabled(previous)
    for position, x in enumerate(inputs or ()):
        if id(x) not in passes.found and not allows_unused:
            raise RuntimeError(
                f"The differentiated Tensor at index {position} appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
    return tuple([passes.found.get(id(x)) for x in inputs or ()])


internals.divert_engine(STAND_INS, differentiate)
internals.guard_autograd_in_cpp(Tensor, _as_plain)


def _listed(tensors: Any) -> list[Any]:
    listed = (
        [tensors]
        if isinstance(tensors, torch.Tensor)
        else [*(tensors.values() if isinstance(tensors, dict) else tensors)]
    )
    if any(isinstance(x, torch.autograd.graph.GradientEdge) for x in listed):
        raise NotImplementedError("hotloop.torch: a GradientEdge is not supported; pass the tensor itself")
    return listed


def _one_each(cotangents: Any, outputs: list[Any]) -> list[Any]:
    listed = [None] * len(outputs) if cotangents is None else _listed(cotangents)
    if len(listed) != len(outputs):
        raise RuntimeError(f"got {len(outputs)} tensors and {len(listed)} gradients")
    return listed


@overrides("autograd.backward", "Tensor.backward")
def _backward(
    tensors: Any,
    gradient: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
    grad_tensors: Any = None,
) -> None:
    outputs = _listed(tensors)
    cotangents = _one_each(grad_tensors if gradient is None else gradient, outputs)
    retains = create_graph if retain_graph is None else retain_graph
    differentiate(
        outputs, cotangents, (inputs is not None and _listed(inputs)) or None, retains, create_graph, True, True
    )


@overrides("autograd.grad")
def _grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    outputs, wanted = _listed(outputs), _listed(inputs)
    cotangents = _one_each(grad_outputs, outputs)
    retains = create_graph if retain_graph is None else retain_graph
    if is_grads_batched:
        rows = [
            differentiate(outputs, row, wanted, True, create_graph, False, bool(allow_unused))
            for row in zip(*cotangents, strict=True)
        ]
        found = tuple([None if column[0] is None else torch.stack(column) for column in zip(*rows)])
    else:
        found = differentiate(outputs, cotangents, wanted, retains, create_graph, False, bool(allow_unused))
    if materialize_grads:
        found = tuple(
            [torch.zeros_like(x, requires_grad=create_graph) if y is None else y for x, y in zip(wanted, found)]
        )
    return dict(zip(inputs, found)) if isinstance(inputs, dict) else found

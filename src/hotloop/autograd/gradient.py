"""Gradients of some tensors with respect to others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from hotloop.arrays.gradients import accumulate, differentiate, target_of
from hotloop.arrays.tensor import Tensor, wrap

Tensors: TypeAlias = Tensor | Iterable[Tensor]
Cotangents: TypeAlias = Tensor | Sequence[Tensor | None] | None


def _listed(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _one_each(cotangents: Cotangents, outputs: list[Tensor]) -> Sequence[Tensor | None]:
    listed = (
        [None] * len(outputs) if cotangents is None else [cotangents] if isinstance(cotangents, Tensor) else cotangents
    )
    if len(listed) != len(outputs):
        raise ValueError(f"got {len(listed)} gradients for {len(outputs)} outputs")
    return listed


def backward(
    tensors: Tensors, grad_tensors: Cotangents = None, retain_graph: bool | None = None, create_graph: bool = False
) -> None:
    """`Tensor.backward` for several tensors at once."""
    outputs = _listed(tensors)
    accumulate(outputs, _one_each(grad_tensors, outputs), retain_graph, create_graph)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Cotangents = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Any, ...]:
    """The gradient of the outputs with respect to each input. No `.grad` changes."""
    outputs, inputs = _listed(outputs), _listed(inputs)
    for position, x in enumerate(inputs):
        if not x.requires_grad:
            raise RuntimeError(f"grad: input {position} does not require a gradient")
    targets = [target_of(x) for x in inputs]
    found = differentiate(outputs, _one_each(grad_outputs, outputs), set(targets), retain_graph, create_graph)
    for position, target in enumerate(targets):
        if target not in found and not allow_unused:
            raise RuntimeError(
                f"grad: the outputs do not depend on input {position}; allow_unused=True gives None for it"
            )
    return tuple([wrap(found[target]) if target in found else None for target in targets])

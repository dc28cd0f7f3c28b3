"""The functions on lists of tensors, as loops over the ordinary ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hotloop.torch import internals
from hotloop.torch.dispatch import ENTRIES
from hotloop.torch.fallback import fall_back


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *rest, **named: getattr(x, name)(*rest, **named)


def _scaled(name: str) -> Callable[..., Any]:
    return lambda x, first, second, value=1: getattr(x, name)(first, second, value=value)


_UNLIKE_THEIR_METHODS: dict[str, Callable[..., Any]] = {
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": torch.pow,
    "maximum": _method("clamp_min"),
    "maximum_": _method("clamp_min_"),
    "minimum": _method("clamp_max"),
    "minimum_": _method("clamp_max_"),
    **{name: _scaled(name) for name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_")},
}


def _looping(name: str, function: Any) -> Callable[..., Any]:
    on_one = _UNLIKE_THEIR_METHODS.get(name) or _method(name)

    def entry(*arguments: Any, **keywords: Any) -> Any:
        lengths = {len(x) for x in arguments if isinstance(x, list | tuple)}
        # A tensor with axes holds a number for each item.
        is_packed = any(isinstance(x, torch.Tensor) and x.ndim for x in arguments)
        if len(lengths) != 1 or is_packed or keywords.keys() - {"alpha", "value", "ord", "dtype", "non_blocking"}:
            return fall_back(function, arguments, keywords)
        (length,) = lengths
        columns = [x if isinstance(x, list | tuple) else [x] * length for x in arguments]
        results = tuple([on_one(*row, **keywords) for row in zip(*columns)])
        return arguments[0] if name.endswith("_") else results

    return entry


for _name, _function in internals.FOREACH_FUNCTIONS.items():
    if _name in _UNLIKE_THEIR_METHODS or hasattr(torch.Tensor, _name):
        ENTRIES[_function] = _looping(_name, _function)


def _unscale(gradients: list[Any], found_infinity: Any, inverse_scale: Any) -> None:
    """What a `GradScaler` does before each step."""
    finite = torch.stack([x.isfinite().all() for x in gradients]).all()
    for x in gradients:
        x.mul_(inverse_scale.reshape(()))
    if not finite:
        found_infinity.fill_(1)


ENTRIES[internals.check_and_unscale] = _unscale

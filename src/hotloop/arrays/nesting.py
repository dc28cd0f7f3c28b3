"""Takes nested lists, tuples and dicts apart, and puts them together again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Nesting(NamedTuple):
    """A container's type, its keys if it has any, and its items' nestings, with None for a leaf."""

    kind: type
    keys: tuple[Any, ...]
    items: tuple[Nesting | None, ...]


def flatten(nested: Any) -> tuple[list[Any], Nesting | None]:
    leaves: list[Any] = []
    return leaves, _take_apart(nested, leaves)


def _take_apart(nested: Any, leaves: list[Any]) -> Nesting | None:
    if isinstance(nested, dict):
        return Nesting(type(nested), tuple(nested), tuple([_take_apart(item, leaves) for item in nested.values()]))
    if isinstance(nested, list | tuple) or nested is None:
        return Nesting(type(nested), (), tuple([_take_apart(item, leaves) for item in nested or ()]))
    leaves.append(nested)
    return None


def unflatten(leaves: Iterable[Any], nesting: Nesting | None) -> Any:
    return _build(iter(leaves), nesting)


def _build(leaves: Iterator[Any], nesting: Nesting | None) -> Any:
    if nesting is None:
        return next(leaves)
    kind: Any = nesting.kind
    items = [_build(leaves, item) for item in nesting.items]
    if issubclass(kind, dict):
        built = kind()
        built.update(zip(nesting.keys, items, strict=True))
        return built
    return None if isinstance(None, kind) else kind(*items) if hasattr(kind, "_fields") else kind(items)


def flatten_like(nested: Any, nesting: Nesting | None, name: str) -> list[Any]:
    """The leaves in the order of another nesting, whose dicts may list their keys in another order."""
    if nesting is None:
        return [nested]
    if issubclass(nesting.kind, dict) and isinstance(nested, dict) and set(nested) == set(nesting.keys):
        items = [nested[key] for key in nesting.keys]
    elif not nesting.keys and isinstance(nested, list | tuple | None) and len(nested or ()) == len(nesting.items):
        items = list(nested or ())
    else:
        raise ValueError(f"{name} are not nested as the values that they belong to")
    return [leaf for item, inner in zip(items, nesting.items, strict=True) for leaf in flatten_like(item, inner, name)]

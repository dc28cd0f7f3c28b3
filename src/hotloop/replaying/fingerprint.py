"""Everything that a call can reach, as one hashable value, and the tensors found on the way.

Python gets at an object only through its arguments, its closure, a name in its code, or another object. So if all that
it can reach in these ways is either plain state or pure code, calls with equal fingerprints do the same. Anything else
raises `Unwatchable`: the walk knows what is safe, and needs no list of what is not.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from itertools import compress
from operator import not_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from hotloop.arrays.tensor import Tensor
from hotloop.arrays.views import ViewStep
from hotloop.arrays.writing import Deferred, twin_of
from hotloop.ir.dtypes import DType
from hotloop.ir.graph import Op
from hotloop.replaying.contents import Unwatchable, contents, is_native
from hotloop.replaying.names import names_in
from hotloop.replaying.purity import is_pure, is_reflective, is_trusted

MOST_OBJECTS, MOST_ARRAY_BYTES = 100_000, 1 << 20
"""Past these, looking for changes would cost more than the Python that it saves."""

_PLAIN = frozenset((int, bool, str, bytes, type(None), range, type(...), type(NotImplemented)))
_ABSENT = object()
_CONSTRUCTORS = ("__init__", "__new__")
_ANNOTATORS = ("__annotate__", "__annotate_func__")
_NOT_OPERATORS = frozenset(
    (*_CONSTRUCTORS, *_ANNOTATORS, "__getstate__", "__setstate__", "__reduce__", "__replace__", "__hash__", "__repr__")
)
"""Special methods that are looked into only if they are named, or a class is called."""
_REFLECTIVE_NAMES = frozenset(("__dict__", "__getattribute__"))
_ESCAPING_NAMES = frozenset(("__builtins__", "__globals__", "__subclasses__", "f_back", "f_globals", "f_locals"))
"""These lead to objects that nothing in the walk refers to."""


class Wrapper:
    """A callable that does what the one it wraps does, and whose own bookkeeping has no bearing on that."""

    __wrapped__: Any

    def watched(self) -> list[Any]:
        """The rest of its state."""
        raise NotImplementedError


class _Namespace(NamedTuple):
    """A module or a class. Only those of its variables count that some code names."""

    variables: Mapping[str, Any]
    is_trusted: bool
    implicit: list[str]
    """The names that Python looks up by itself."""
    taken: set[str]


class Fingerprint:
    """A tensor counts by its type alone, since its elements are read on each call."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        """Those that have a value of their own."""
        self.views: list[Tensor] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._names: set[str] = set()
        self._is_reflective = False
        self._array_bytes = 0
        self._marks: list[Any] = []
        pending = [root]
        while pending:
            pending = self._walk(pending) or self._newly_named()
        self.key: Hashable = tuple(self._marks)

    def __contains__(self, item: object) -> bool:
        return id(item) in self._seen

    def has_objects_of(self, other: Fingerprint) -> bool:
        """Whether both met the very same objects in the same places, and not just equal ones."""
        return list(self._seen) == list(other._seen)

    def _walk(self, items: list[Any]) -> list[Any]:
        """Mark the items, and give their parts. Most are plain values, which take no turn of a Python loop."""
        marks, seen = self._marks, self._seen
        if len(marks) + len(items) > 2 * MOST_OBJECTS:
            raise Unwatchable
        kinds = tuple(map(type, items))
        are_plain = list(map(_PLAIN.__contains__, kinds))
        marks += len(kinds), *kinds, *compress(items, are_plain)
        parts: list[Any] = []
        for item in compress(items, map(not_, are_plain)):
            kind = type(item)
            if kind is float:
                marks.append(item.hex())
            elif kind is tuple:
                marks.append(len(item))
                parts += item
            elif id(item) in seen:
                marks += "again", seen[id(item)][0]
            else:
                seen[id(item)] = len(seen), item
                marks += self._visit(item, kind, parts), len(parts)
        return parts

    def _newly_named(self) -> list[Any]:
        """Any code may be handed any module or class, so a name counts for all of them."""
        found: list[Any] = []
        for position, (variables, trusted, implicit, taken) in enumerate(self._namespaces.values()):
            wanted = (variables.keys() & self._names).union(implicit)
            if self._is_reflective and not trusted:
                wanted.update(name for name in variables if not name.startswith(("__", "_abc_")))
                # `copy.replace` asks for it by a string.
                wanted.update(variables.keys() & {"__replace__"})
            if fresh := sorted(wanted - taken):
                found += position, *fresh, *map(variables.get, fresh)
                taken.update(fresh)
        return found

    def _visit(self, item: Any, kind: type, parts: list[Any]) -> Hashable:
        """Add the item's parts to the list, and give whatever else identifies it."""
        if kind is list:
            parts += item
        elif kind is dict:
            parts += (*item, *item.values())
        elif issubclass(kind, Tensor):
            return self._visit_tensor(item, parts)
        elif is_pure(item) or issubclass(kind, (DType, Op, np.dtype)):
            self._is_reflective |= is_reflective(item)
            if item is type:
                self._names.update(_CONSTRUCTORS)
            return item  # type: ignore[no-any-return]
        elif kind is FunctionType:
            parts += self._captured(item)
            return item.__code__, item.__name__
        elif kind is ModuleType:
            return self._visit_module(item)
        elif issubclass(kind, type):
            return self._visit_class(item)
        elif kind is np.ndarray or issubclass(kind, np.generic):
            self._array_bytes += item.nbytes
            if self._array_bytes > MOST_ARRAY_BYTES or item.dtype.hasobject:
                raise Unwatchable
            return item.dtype, item.shape, item.tobytes()
        elif issubclass(kind, Wrapper):
            parts += item.watched()
        else:
            parts += contents(item)
            self._add_methods(kind)
        return None

    def _visit_tensor(self, tensor: Tensor, parts: list[Any]) -> Hashable:
        if isinstance(tensor, Deferred):
            raise Unwatchable
        self._add_methods(type(tensor))
        parts += tensor.grad, twin_of(tensor), getattr(tensor, "__dict__", None) or None
        leaf = tensor._leaf()
        has_hooks = leaf and bool(leaf.hooks)
        if tensor._value is None:
            self.views.append(tensor)
            parts.append(tensor._base)
            return index_map(tensor._step), tensor._gate, has_hooks
        self.tensors.append(tensor)
        found = tensor._value.type
        return found.plain, found.device, found.tracked, has_hooks

    def _visit_module(self, module: ModuleType) -> Hashable:
        trusted = is_trusted(module.__name__)
        # NumPy's `__getattr__` only imports submodules, which are among its variables from then on.
        implicit = [] if trusted or module is np else ["__getattr__"]
        self._namespaces[id(module)] = _Namespace(vars(module), trusted, implicit, set())
        return module

    def _visit_class(self, kind: type) -> Hashable:
        """A class that code holds may be called."""
        if not all(is_pure(base) for base in kind.__mro__ if is_native(base)):
            raise Unwatchable
        if not is_trusted(kind.__module__):
            self._names.update(_CONSTRUCTORS)
        self._add_methods(kind)
        self._add_methods(type(kind))
        return kind

    def _add_methods(self, kind: type) -> None:
        if id(kind) in self._namespaces:
            return
        for base in kind.__mro__:
            if id(base) not in self._namespaces and not is_native(base):
                variables, trusted = vars(base), is_trusted(base.__module__)
                implicit = ["__call__"] if trusted else _operators(variables)
                self._namespaces[id(base)] = _Namespace(variables, trusted, implicit, set())

    def _captured(self, function: FunctionType) -> Iterator[Any]:
        """Its defaults, attributes and closure, and the globals that it names."""
        yield from (function.__defaults__, function.__kwdefaults__, vars(function) or None)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable has not been assigned yet.
                yield _ABSENT
        names, variables = names_in(function.__code__), function.__globals__
        if is_trusted(variables.get("__name__"), function.__code__.co_name):
            self._names |= names.attributes - _NOT_OPERATORS
            return
        self._names |= names.attributes
        if names.imports or not _ESCAPING_NAMES.isdisjoint(names.attributes):
            raise Unwatchable
        self._is_reflective |= not _REFLECTIVE_NAMES.isdisjoint(names.attributes)
        if "__class__" in names.attributes:
            self._names.update(_CONSTRUCTORS)
        for name in names.globals:
            # mypy knows this attribute only on a run without its cache.
            scope = variables if name in variables else function.__builtins__  # type: ignore[attr-defined, unused-ignore]
            yield scope.get(name, _ABSENT)


def index_map(step: ViewStep) -> tuple[Any, ...]:
    return step.op, step.attributes, step.sizes, step.strides


def _operators(variables: Mapping[str, Any]) -> list[str]:
    """The special methods that a class defines, which code calls without naming them."""
    return [
        name for name, x in variables.items() if name.startswith("__") and name not in _NOT_OPERATORS and callable(x)
    ]

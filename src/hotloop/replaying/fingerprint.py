"""Everything that a function's recording may depend on, as one hashable value, and the tensors found on the way."""

from __future__ import annotations

import enum
import functools
import hashlib
import struct
import sys
import sysconfig
from collections import deque
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from hotloop.arrays.tensor import Tensor

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = frozenset((int, bool, str, bytes, type(None), range, type(...)))


class _Identity:
    """Stands for an object that is compared by identity, and keeps it alive so that its address is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


@functools.lru_cache(4096)
def _is_library(module_name: str | None, own_package: str) -> bool:
    """The globals of Hotloop and of installed packages are taken not to change. The function's own package's may."""
    package = (module_name or "").partition(".")[0]
    if package in (own_package, "hotloop"):
        return package == "hotloop"
    path = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names or (path is not None and path.startswith(_INSTALLED))


class Fingerprint:
    """A tensor counts by its type alone, since its elements are read on each call."""

    def __init__(self, own_module: str | None) -> None:
        self.tensors: list[Tensor] = []
        self._package = (own_module or "").partition(".")[0]
        self._seen: dict[int, tuple[int, object]] = {}

    def of(self, root: Any) -> tuple[Hashable, ...]:
        """Objects met in an earlier call count by position."""
        marks: list[Any] = []
        pending = [root]
        while pending:
            item = pending.pop()
            kind = type(item)
            if kind in _PLAIN:
                marks += kind, item
            elif kind is float:
                marks += kind, struct.pack("d", item)
            elif id(item) in self._seen and kind is not tuple:
                marks += "again", self._seen[id(item)][0]
            else:
                if kind is not tuple:
                    self._seen[id(item)] = len(self._seen), item
                count = len(pending)
                marks += kind, self._visit(item, pending), len(pending) - count
        return tuple(marks)

    def _visit(self, item: Any, parts: list[Any]) -> Hashable:
        """Add the item's parts to the list, and give whatever else identifies it."""
        if isinstance(item, Tensor):
            if item._value is None:
                parts.append(item._base)
                return item._step.op, item._step.attributes, item._step.sizes, item._gate
            self.tensors.append(item)
            return item._value.type.plain, item._value.type.tracked, item._leaf() is not None
        if isinstance(item, np.ndarray | np.generic) and item.dtype != object:
            return item.dtype, item.shape, hashlib.blake2b(item.tobytes()).digest()
        if isinstance(item, list | tuple | set | frozenset | deque):
            parts += item
        elif isinstance(item, dict):
            parts += (*item, *item.values())
        elif isinstance(item, slice):
            parts += item.start, item.stop, item.step
        elif isinstance(item, MethodType):
            parts += item.__func__, item.__self__
        elif not isinstance(item, FunctionType) and "__wrapped__" in getattr(item, "__dict__", ()):
            parts.append(item.__wrapped__)
        elif isinstance(item, functools.partial):
            parts += item.func, item.args, item.keywords
        elif isinstance(item, staticmethod | classmethod | property):
            parts.append(item.fget if isinstance(item, property) else item.__func__)
        elif isinstance(item, FunctionType):
            parts += self._captured(item)
            return item.__code__
        elif isinstance(item, type):
            parts += self._class_attributes(item)
            return _Identity(item)
        elif isinstance(item, ModuleType | enum.Enum) or self._is_opaque(item):
            return _Identity(item)
        else:
            slots = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
            parts += type(item), getattr(item, "__dict__", None), *(getattr(item, name, None) for name in slots)
        return None

    def _is_opaque(self, item: Any) -> bool:
        module = type(item).__module__
        is_settings = module in ("types", "argparse") or module.startswith("hotloop.nn")
        has_state = hasattr(item, "__dict__") or hasattr(item, "__slots__")
        return not has_state or (_is_library(module, self._package) and not is_settings)

    def _class_attributes(self, kind: type) -> Iterator[Any]:
        for base in kind.__mro__:
            if not _is_library(base.__module__, self._package):
                yield from (
                    x for name, x in vars(base).items() if not name.startswith("__") or isinstance(x, FunctionType)
                )

    def _captured(self, function: FunctionType) -> Iterator[Any]:
        """Its closure and defaults, the globals that it names, and the attributes of modules that it names."""
        names = _names(function.__code__)
        found = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # The variable has not been assigned yet.
                found.append(None)
        if not _is_library(function.__globals__.get("__name__"), self._package):
            found += [function.__globals__[name] for name in names if name in function.__globals__]
        modules: set[ModuleType] = set()
        for item in found:
            yield item
            if isinstance(item, ModuleType) and item not in modules and not _is_library(item.__name__, self._package):
                modules.add(item)
                found += [vars(item)[name] for name in names if name in vars(item)]

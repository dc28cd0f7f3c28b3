"""Keeps a driver to one thread at a time, and out of a forked process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from hotloop.locks import Lock

T = TypeVar("T")


class Exclusion:
    def __init__(self) -> None:
        self.lock, self.is_forked = Lock(), False
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.lock, self.is_forked = Lock(), True

    def exclusively(self, work: Callable[..., T], *arguments: Any) -> T:
        """This is no context manager, since Ctrl-C can stop a Python `__exit__` before its first line."""
        if self.is_forked:
            raise RuntimeError("a forked process cannot use a GPU that its parent opened; start it with 'spawn'")
        with self.lock:
            return self._in_context(work, arguments)

    def _in_context(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        return work(*arguments)

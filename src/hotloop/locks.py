"""The one kind of lock: a signal handler may take it again, and Ctrl-C never leaves it held."""

from __future__ import annotations

from _thread import RLock


class Lock(RLock):  # type: ignore[misc]
    """CPython 3.14 looks for signals when a built-in `__enter__` returns, before the `with` block is protected.

    It does not look after reading an attribute, or after a Python function returns. `__exit__` must stay the built-in,
    since it does look as a Python function starts.
    """

    __slots__ = ()
    _acquired = property(RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired  # type: ignore[no-any-return]

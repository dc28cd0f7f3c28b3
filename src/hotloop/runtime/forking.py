"""Locks that a fork waits for. The child has no other thread, so what one had begun would never be finished there."""

from __future__ import annotations

import os
import threading
import weakref

# A fork runs the handlers last registered first, and a flush takes the flight's lock after its own.
import hotloop.backends.flight  # noqa: F401
from hotloop.locks import Lock

_LOCKS: weakref.WeakSet[Lock] = weakref.WeakSet()
_REGISTRY_LOCK = Lock()


class _Held(threading.local):
    def __init__(self) -> None:
        self.locks: list[Lock] = []


_HELD = _Held()


def lock_that_forks_wait_for() -> Lock:
    lock = Lock()
    with _REGISTRY_LOCK:
        _LOCKS.add(lock)
    return lock


def _hold(lock: Lock) -> None:
    lock.acquire()
    _HELD.locks.append(lock)


def _hold_all() -> None:
    _hold(_REGISTRY_LOCK)
    for lock in list(_LOCKS):
        _hold(lock)


def _release_all() -> None:
    while _HELD.locks:
        _HELD.locks.pop().release()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)

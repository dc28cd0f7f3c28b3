"""The one thread pool. Its workers are Python threads that stay inside native code, without the GIL."""

from __future__ import annotations

import atexit
import ctypes
import functools
import operator
import os
import sys
import threading
from typing import Any

import numpy as np

from hotloop.backends.cpu import cores, kernels, llvm
from hotloop.backends.cpu import runner_kernel as layout
from hotloop.backends.flight import wait_for_tail
from hotloop.locks import Lock

MOST_THREADS = 1024

_WORD = ctypes.c_int64
_allocate_lock = ctypes.PYFUNCTYPE(_WORD)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _library() -> llvm.Library:
    return kernels.load([layout.Runner()], llvm.host_target())[0]


def _checked(count: int, name: str) -> int:
    if not 1 <= count <= MOST_THREADS:
        raise ValueError(f"{name}: the number of threads must be from 1 to {MOST_THREADS}, not {count}")
    return count


def _default_size() -> int:
    setting = os.environ.get("HOTLOOP_NUM_THREADS")
    if setting:
        if not setting.isdecimal():
            raise ValueError(f"HOTLOOP_NUM_THREADS must be a whole number, not {setting!r}")
        return _checked(int(setting), "HOTLOOP_NUM_THREADS")
    return min(cores.fair_share(cores.allowance(), _neighbours), MOST_THREADS)


class Pool:
    def __init__(self, size: int) -> None:
        library = _library()
        self.size = size
        self.run = ctypes.PYFUNCTYPE(_WORD, _WORD, ctypes.py_object, _WORD, _WORD, _WORD)(library["run"])
        self._stop = ctypes.CFUNCTYPE(_WORD, _WORD)(library["stop"])
        work = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(library["work"])
        self._state = state = np.zeros(layout.LANES + size * layout.LANE_WORDS, np.int64)
        self.address: int = state.ctypes.data
        self.finish = functools.partial(ctypes.CFUNCTYPE(_WORD, _WORD)(library["finish"]), self.address)
        state[layout.THREADS] = size
        state[layout.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        state[layout.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)
        state[layout.YIELD] = _address((system := ctypes.CDLL(None)).sched_yield)
        if sys.platform == "linux":
            state[layout.CURRENT_CORE] = _address(system.sched_getcpu)
            state[layout.GET_CORES] = _address(system.sched_getaffinity)
            state[layout.SET_CORES] = _address(system.sched_setaffinity)

        def serve(thread: int) -> None:
            """It holds the state, since a worker may outlive a pool whose making was interrupted."""
            work(state.ctypes.data, thread)

        self._workers: list[threading.Thread] = []
        try:
            for thread in range(1, size):
                lock = state[layout.LANES + thread * layout.LANE_WORDS + layout.LOCK] = _allocate_lock()
                _acquire_lock(lock, 1)
                self._workers.append(threading.Thread(None, serve, f"hotloop-{thread}", (thread,), daemon=True))
                self._workers[-1].start()
        except BaseException:
            self._stop(self.address)
            raise

    def close(self) -> None:
        """A call that is still using the pool finishes on its own thread."""
        wait_for_tail()
        self._stop(self.address)
        for worker in self._workers:
            worker.join()


_pool: Pool | None = None
_size: int | None = None
_neighbours: list[cores.Allowance] = []
_lock = Lock()


def current_pool() -> Pool:
    """Another thread may close it at any moment, so the global is read only once."""
    return _pool or _open()


def _open() -> Pool:
    global _pool
    with _lock:
        _pool = opened = _pool or Pool(size())
    return opened


def size() -> int:
    return _size or _default_size()


def resize(count: int) -> None:
    global _size
    _size = _checked(operator.index(count), "set_num_threads")
    _close()


def share_cores(neighbours: list[cores.Allowance]) -> None:
    """Leave other processes their part of the cores that each may use, unless the user has chosen a size."""
    _neighbours[:] = neighbours
    _close()


@atexit.register
def _close() -> None:
    global _pool
    with _lock:
        closing, _pool = _pool, None
    if closing is not None:
        closing.close()


def _forget_the_parents_threads() -> None:
    global _pool, _lock
    _pool, _lock = None, Lock()


os.register_at_fork(after_in_child=_forget_the_parents_threads)

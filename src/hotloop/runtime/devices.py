"""The back ends, each made on first use, so that importing Hotloop does not load LLVM."""

from __future__ import annotations

import functools

from hotloop.backends.interface import Backend


@functools.cache
def cpu() -> Backend:
    from hotloop.backends.cpu.backend import CpuBackend
    from hotloop.backends.cpu.llvm import host_target

    return CpuBackend(host_target())


def set_num_threads(count: int) -> None:
    """Set how many threads run compiled kernels, the caller's included. Results don't depend on it."""
    from hotloop.backends.cpu import pool

    pool.resize(count)


def get_num_threads() -> int:
    """How many threads run compiled kernels, the caller's included."""
    from hotloop.backends.cpu import pool

    return pool.size()

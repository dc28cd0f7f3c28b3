"""Ends a job whose ranks wait to be joined by one that has left, which launchers overlook.

A rank that waits counts the ranks on its host, so it misses one however that left. Of other hosts it learns from the
launcher's connections, or by a notice that a rank publishes as it exits. A job in which no rank ever joins is unharmed.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from hotloop.distributed.failure import end_job
from hotloop.distributed.launcher import Launcher, find_launcher, process_file
from hotloop.distributed.notices import Pmi, Pmix

_LEFT, _JOINING = "hotloop-left", "hotloop-joining"
_PATIENCE_SECONDS = 1.0


def _end_job(launcher: Launcher) -> None:
    def abort() -> None:
        if not launcher.is_open_mpi:
            with contextlib.suppress(OSError):
                Pmi(launcher).abort()
        os._exit(1)

    end_job("a rank left before its first call of hl.distributed while others wait for it", abort)


def _trade_notices(launcher: Launcher, ours: str, theirs: str) -> None:
    """Under MPICH no one can look while MPI starts. But each side publishes before it looks, so the later one sees."""
    notices = Pmi(launcher)
    notices.publish(ours)
    if notices.has(theirs):
        _end_job(launcher)


def _is_told_by_open_mpi(launcher: Launcher) -> bool:
    """It asks through the connection that MPI opens as it starts, and finds nothing before that."""
    try:
        return launcher.is_open_mpi and Pmix(launcher).has(_LEFT)
    except OSError:
        return False


def _watch(launcher: Launcher, host_count: int, has_joined: threading.Event) -> None:
    before = launcher.living_ranks()
    while not has_joined.wait(_PATIENCE_SECONDS):
        ranks = launcher.living_ranks()
        # While the ranks change, the launcher may still be starting them.
        is_short = ranks is not None and ranks == before and len(ranks) < launcher.local_size
        has_lost_a_host = (launcher.living_hosts() or host_count) < host_count
        if (is_short or has_lost_a_host or _is_told_by_open_mpi(launcher)) and not has_joined.is_set():
            _end_job(launcher)
        before = ranks


@contextlib.contextmanager
def watching_for_absence() -> Iterator[None]:
    """For the time in which a rank waits for the others to join."""
    has_joined, host_count = threading.Event(), 0
    if launcher := find_launcher():
        if not launcher.is_open_mpi:
            with contextlib.suppress(OSError):
                Pmi(launcher).open()
                _trade_notices(launcher, _JOINING, _LEFT)
                host_count = Pmi(launcher).host_count()
        threading.Thread(None, _watch, "hotloop-joining", (launcher, host_count, has_joined), daemon=True).start()
    try:
        yield
    finally:
        has_joined.set()


def _is_the_last_here(launcher: Launcher) -> bool:
    """Of ranks that leave together, the first that was started waits a moment for the rest."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (ranks := launcher.living_ranks()) and min(ranks) == os.getpid() and time.monotonic() < deadline:
        if len(ranks) == 1:
            return True
        time.sleep(0.02)
    return False


def announce_absence() -> None:
    """For the exit of a process that has not joined. Only the launcher's own child takes a rank with it."""
    launcher = find_launcher()
    if launcher is None or len(launcher.lineage) > 1:
        return
    # The program may use MPI by itself, and then the connection to the launcher is not ours to open or close.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi.Is_finalized() if mpi else "/libmpi" in process_file(os.getpid(), "maps"):
        return
    is_open = bool(mpi and mpi.Is_initialized())
    if launcher.is_open_mpi and not is_open:
        # Once a rank has connected, Open MPI takes it for a failure if another on that host exits without doing so.
        is_one_host = os.environ.get("OMPI_COMM_WORLD_SIZE") == str(launcher.local_size)
        if is_one_host or not _is_the_last_here(launcher):
            return
    with contextlib.suppress(OSError):
        notices = Pmix(launcher) if launcher.is_open_mpi else Pmi(launcher)
        if not is_open:
            notices.open()
        if launcher.is_open_mpi:
            notices.publish(_LEFT)
        else:
            _trade_notices(launcher, _LEFT, _JOINING)
        if not is_open:
            notices.close()

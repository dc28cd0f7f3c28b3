"""The end of a plan that is still running, while Python goes on to record the next step, or the next layers.

There is at most one. Whoever is about to run anything, or to read a buffer that it writes, waits for it first.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection

from hotloop.locks import Lock


class _Flight:
    def __init__(self) -> None:
        self.lock = Lock()
        self.finish: Callable[[], object] | None = None
        """Returns once the work is done. It may be called again."""
        self.written: Collection[int] = ()
        """The `id` of each buffer that is not final yet."""
        self.keeps: object = None
        """The memory and the code that it uses."""


FLIGHT = _Flight()


def wait_for_tail() -> None:
    with FLIGHT.lock:
        while (finish := FLIGHT.finish) is not None:
            keeps = FLIGHT.keeps
            finish()
            # A signal handler runs as that call returns, and may leave a tail of its own.
            if FLIGHT.keeps is keeps:
                FLIGHT.finish, FLIGHT.written, FLIGHT.keeps = None, (), None


def _before_fork() -> None:
    FLIGHT.lock.acquire()
    wait_for_tail()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: FLIGHT.lock.release(), after_in_child=FLIGHT.__init__)  # type: ignore[misc]

"""Makes one rank's uncaught exception the end of the whole job, whose other ranks would wait for it."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from types import TracebackType

_OUTPUT_SECONDS = 0.2
"""The end of the job may overtake output that the launcher has not passed on yet."""


def end_job(reason: str, abort: Callable[[], object]) -> None:
    try:
        print(f"hotloop: {reason}, which ends the job", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(_OUTPUT_SECONDS)
    finally:
        abort()


def end_job_on_error(who: str, abort: Callable[[], object]) -> None:
    """The exception is shown as it would have been."""
    process = os.getpid()
    show = sys.excepthook

    def fail(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            show(kind, error, traceback)
        finally:
            if os.getpid() == process:
                end_job(f"{who} failed with {kind.__name__}", abort)

    sys.excepthook = fail

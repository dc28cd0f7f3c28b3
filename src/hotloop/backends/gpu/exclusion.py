"""Keeps a driver to one thread at a time, and out of a forked process."""

from __future__ import annotations

import os

from hotloop.locks import Lock


class Exclusion:
    """Used as `with driver.lock, driver:`. Taken by a Python method, the lock would stay held after a Ctrl-C there."""

    def __init__(self) -> None:
        self.lock, self.is_forked = Lock(), False
        os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.lock, self.is_forked = Lock(), True

    def __enter__(self) -> None:
        if self.is_forked:
            raise RuntimeError("a forked process cannot use a GPU that its parent opened; start it with 'spawn'")

    def __exit__(self, *exception: object) -> None:
        pass

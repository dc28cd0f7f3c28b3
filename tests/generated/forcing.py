"""Runs a program of any kind with the engine held to one way of computing it, which small programs seldom earn."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ForcedProgram(NamedTuple):
    way: Callable
    """A context manager from `tiers`."""
    program: Any

    def check(self):
        with self.way():
            self.program.check()

    def shrunk(self):
        with self.way():
            return ForcedProgram(self.way, self.program.shrunk())

    def __str__(self):
        return f"from tiers import {self.way.__name__}\n\n(way := {self.way.__name__}()).__enter__()\n{self.program}"


def forced_program(way, make, seed):
    return ForcedProgram(way, make(seed))

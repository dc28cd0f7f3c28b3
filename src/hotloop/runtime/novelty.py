"""Notices a program whose traces never repeat, so that little is spent on each in the hope that it will."""

from __future__ import annotations

from collections import deque

from hotloop.runtime.tree import TREE, Recorded

_FREE_MISSES, _MOST_DOUBLINGS = 8, 6
_MOST_UNUSED_PLANS = 8
_FULL_PURSE, _REFILL_PER_FLUSH = 3_000_000, 100
"""In microseconds of planning."""


class Novelty:
    """`misses` counts the new traces that have been searched for loops in vain since anything was compiled."""

    def __init__(self) -> None:
        self.misses = self._skipped = 0
        self.planned: deque[Recorded] = deque(maxlen=_MOST_UNUSED_PLANS)
        """The latest traces that plans were made for."""
        self._left, self._spent_at = float(_FULL_PURSE), 0

    def purse(self) -> float:
        """How much planning all traces together may do before they have earned it."""
        return min(_FULL_PURSE, self._left + _REFILL_PER_FLUSH * (TREE.clock - self._spent_at))

    def spend(self, cost: float) -> None:
        self._left, self._spent_at = max(0, self.purse() - cost), TREE.clock

    @property
    def wastes_plans(self) -> bool:
        return [recorded.visits for recorded in tuple(self.planned)].count(1) == _MOST_UNUSED_PLANS

    @property
    def is_usual(self) -> bool:
        return self.misses > _FREE_MISSES

    def is_search_due(self) -> bool:
        """Asked once for each new trace. The wait between searches doubles with each that misses."""
        self._skipped += 1
        if self._skipped < 1 << max(0, min(self.misses - _FREE_MISSES, _MOST_DOUBLINGS)):
            return False
        self.misses, self._skipped = self.misses + 1, 0
        return True


NOVELTY = Novelty()

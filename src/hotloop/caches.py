"""The one policy of the engine's caches, and their bounds.

A cache is a plain dict, because the recorder's look-ups must stay the interpreter's fastest kind. Forgetting an entry
is always safe: whatever is in use is also held by its user.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Cache: TypeAlias = dict[Any, Any]

MOST_TYPES = 1 << 15
"""For each cache of what follows from operand types: result types, forms, views' steps, reference functions."""
MOST_FRAGMENTS = 512
MOST_KERNELS = 4096
MOST_BINDINGS = 1024
"""For each trace, and for each plan of a fragment. Binding again is only arithmetic."""
MOST_DERIVATIONS = 64
"""For each trace."""
PASSES_WITH_PAUSES = 4
"""A pass has one more derivation for each register at which it pauses. There is room for those of this many."""


def remember(cache: Cache, key: object, entry: T, most: int = MOST_TYPES) -> T:
    """Enter it as the newest. A full cache first forgets its older half, so each entry has a constant cost."""
    cache.pop(key, None)
    if len(cache) >= most:
        # Another thread, or a signal handler, may be doing the same.
        with contextlib.suppress(RuntimeError):
            for old in list(itertools.islice(cache, len(cache) // 2 + 1)):
                cache.pop(old, None)
    cache[key] = entry
    return entry

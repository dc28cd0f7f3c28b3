"""What the layers above may ask of this thread's recorder, or tell it. They never touch the trace themselves."""

from __future__ import annotations

from collections.abc import Iterable

from hotloop.runtime.events import Observer
from hotloop.runtime.flush import compute
from hotloop.runtime.history import is_inside, places_of
from hotloop.runtime.trace import THREAD
from hotloop.runtime.trace import is_grad_enabled as is_grad_enabled
from hotloop.runtime.trace import set_grad_enabled as set_grad_enabled
from hotloop.runtime.trace import set_recomputing as set_recomputing
from hotloop.runtime.values import Hook, Leaf, Value


def is_busy() -> bool:
    """Whether the caller has interrupted the recorder, as a signal handler can."""
    return THREAD.recorder.is_busy


def is_replayed() -> bool:
    """Whether ops are being recorded once to stand for many calls, as under `jit` and `scan`."""
    return THREAD.recorder.trace.is_replayed


def is_readable() -> bool:
    return THREAD.recorder.trace.is_readable


def observer() -> Observer | None:
    return THREAD.recorder.observer


def forbid_replay() -> None:
    """Python is running whose effect a replay of this trace would skip."""
    THREAD.trace.is_repeatable = False


def forget_view_reads() -> None:
    """A view's gradient now goes elsewhere, so its earlier reads must not be shared with later ones."""
    THREAD.trace.view_cache.clear()


def note_gradients(leaves: Iterable[Leaf]) -> None:
    """If the pending gradients of these leaves are lost, the leaves go back to having none."""
    THREAD.recorder.trace.graded_leaves += leaves


def hooks_of(value: Value) -> list[Hook]:
    """Of a tracked result. Its places share the list."""
    trace = THREAD.trace
    if value.origin is None and not is_inside(value, trace):
        compute(value)
    places = places_of(value, trace)
    hooks = next((node.hooks[register] for node, register in places if register in node.hooks), [])
    for node, register in places:
        node.hooks[register] = hooks
    return hooks


def draw_in_turn(count: int) -> int | None:
    """In the body of a loop: take `count` random numbers, and give how many the turn had taken before."""
    trace = THREAD.trace
    if (drawn := trace.drawn) is not None:
        trace.drawn = drawn + count
    return drawn


def is_pending(value: Value) -> bool:
    """Whether it waits in this thread's trace. One that was lost does not."""
    return value.data is None and value.trace is THREAD.trace

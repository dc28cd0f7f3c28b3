"""Cuts a trace that nothing reads, at the same point of the user's loop each time."""

from __future__ import annotations

import sys
from types import FrameType

from hotloop.runtime.flush import flush
from hotloop.runtime.ownership import holders
from hotloop.runtime.trace import PINNED_BYTES_BUDGET, REGISTER_BUDGET, THREAD, Trace

_OUR_LAYERS = ("hotloop.runtime", "hotloop.arrays", "hotloop.nn", "hotloop.autograd", "hotloop.random")


def _call_site() -> object:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OUR_LAYERS):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lasti)


def note_input_bytes(trace: Trace) -> None:
    """Called each time a budget's worth of inputs has been added. Those that the user holds anyway don't count."""
    trace.input_bytes = 0
    inputs = tuple(trace.inputs)
    # The one holder is the dictionary of inputs.
    pinned = sum(value.type.nbytes for count, value in zip(holders(inputs), inputs, strict=True) if count <= 1)
    if pinned > 2 * PINNED_BYTES_BUDGET:
        trace.loop_site = None
    if pinned > PINNED_BYTES_BUDGET // 2:
        trace.limit = 0


def check_budget(trace: Trace) -> None:
    """The first cut falls anywhere. Later ones wait for the same call site, up to twice the budget."""
    if trace.settings.mode == "eager":
        flush()
        return
    site = _call_site()
    if trace.loop_site in (None, site) or len(trace.entries) >= 2 * REGISTER_BUDGET:
        flush()
        THREAD.trace.loop_site = site

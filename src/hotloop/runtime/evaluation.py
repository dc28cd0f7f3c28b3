"""Computes a whole trace: finds what is still wanted, chooses the tier, and hands out the results."""

from __future__ import annotations

import time
from collections.abc import Collection
from itertools import compress
from typing import Any

from hotloop.backends.counters import COUNTERS
from hotloop.backends.flight import FLIGHT, wait_for_tail
from hotloop.backends.interface import Buffer, InputsLost, getter
from hotloop.runtime import devices
from hotloop.runtime.events import Run
from hotloop.runtime.failures import Failure, file_failures, undo_if_reported
from hotloop.runtime.interpreter import Losses, interpret
from hotloop.runtime.ownership import held_by_exactly, holders
from hotloop.runtime.reentry import STEPS_UNDER_WAY
from hotloop.runtime.tape import SavedValues, Segment
from hotloop.runtime.tiering import Tiers
from hotloop.runtime.trace import Trace
from hotloop.runtime.tree import TREE, Recorded
from hotloop.runtime.values import Value, new_value


class _Ending:
    """How to end a trace at one node of the tree. `live` only grows, so one plan serves every run."""

    def __init__(self, recorded: Recorded, live: Collection[int], earlier: _Ending | None) -> None:
        self.live = sorted(live)
        self.unwanted = [register for register in recorded.held if register not in live]
        self.get_unwanted = getter(self.unwanted)
        self.tracked = [register for register in self.live if recorded.is_tracked(register)]
        self.saved_values = saved_values = SavedValues(recorded, self.tracked)
        saved = [register for register in saved_values.saved if register in recorded.producers]
        outputs = list(dict.fromkeys([*recorded.updated, *self.live, *saved]))
        self.tiers: Tiers = Tiers(recorded, outputs, earlier.tiers if earlier else None)
        self.outputs = self.tiers.outputs
        positions = {register: position for position, register in enumerate(self.outputs)}
        self.published = [(register, positions[register]) for register in self.live]
        self.saved = [(register, positions[register]) for register in saved]
        self.updates = bool(recorded.updated)
        self.get_updated = getter(list(recorded.updated.values()))
        self.get_update_results = getter([positions[register] for register in recorded.updated])
        self.has_work = bool(outputs) or any(x.form.op.has_effect for x in recorded.instructions)


def _ending(recorded: Recorded, entries: list[Any]) -> _Ending:
    ending: _Ending | None = recorded.ending
    if ending is None or not held_by_exactly(ending.get_unwanted(entries), 0):
        unwanted = recorded.held if ending is None else ending.unwanted
        live = {*compress(unwanted, holders(getter(unwanted)(entries))), *(() if ending is None else ending.live)}
        ending = recorded.ending = _Ending(recorded, live, ending)
    return ending


class Flush:
    """The computing of one trace. `results` is filled in one indivisible step, after which the inputs may be gone."""

    __slots__ = (
        *("_ending", "_entries", "_is_shielded", "_kept", "_recorded", "_results", "_segment", "_trace", "_updated"),
        *("_mode", "is_published", "lock", "lost_update"),
    )

    def __init__(self, trace: Trace) -> None:
        self._trace, self._entries, self.lock = trace, trace.entries, trace.recorder.lock
        self._results: list[Buffer] = []
        self._kept: Collection[Value] = ()
        """The updated values that must keep their elements, because more than their own handle may refer to them."""
        self._updated: set[int] | None = None
        self._is_shielded = self.is_published = False
        self.lost_update: Failure | None = None

    @property
    def has_results(self) -> bool:
        return bool(self._results) and len(self._results) == len(self._ending.outputs)

    def updates(self, value: Value) -> bool:
        if self._updated is None:
            self._updated = set(map(id, self._ending.get_updated(self._entries)))
        return id(value) in self._updated

    def settle(self) -> bool:
        """For code that has interrupted this flush: hand out the results if they are there, and say whether they were.

        Otherwise the values to be updated move to copies of their buffers, which the plan will not overwrite.
        """
        if self.has_results:
            self._publish()
        elif self in STEPS_UNDER_WAY and not self._is_shielded:
            olds = self._ending.get_updated(self._entries)
            self._kept = set(olds)
            for old in [old for old in olds if old.data is not None]:
                old.data = devices.copied(old.data, old.type.device)
            self._is_shielded = True
        return self.is_published

    def run(self, mode: str) -> None:
        trace, entries, self._mode = self._trace, self._entries, mode
        if FLIGHT.finish is not None:
            wait_for_tail()
        COUNTERS.flushes += 1
        self._recorded = recorded = TREE.visit(trace.node, trace.is_in_tree)
        trace.inputs.clear()
        earlier = recorded.ending
        self._ending = ending = _ending(recorded, entries)
        observer, run = trace.recorder.observer, None
        if observer is not None:
            added = [] if earlier is None else sorted(set(ending.live).difference(earlier.live))
            now = time.perf_counter()
            run = Run(trace.node, entries, trace.sites or {}, mode, now, ending.outputs, added)
        self._segment = Segment(ending.saved_values, trace) if ending.tracked else None
        try:
            if ending.updates:
                STEPS_UNDER_WAY.add(self)
                if not held_by_exactly(ending.get_updated(entries), 1):
                    self._keep_shared_values()
            if ending.has_work:
                self._compute(run)
            self._publish()
        except BaseException as error:
            # An interruption before the run leaves the trace pending; one after it must not lose the results.
            if self.has_results:
                self._publish()
                raise
            if self.is_published or not isinstance(error, Exception) or not self._salvage(error):
                raise
        else:
            if observer is not None and run is not None:
                observer(run)
        finally:
            STEPS_UNDER_WAY.discard(self)
            if not trace.is_in_tree:
                recorded.ending = None
                TREE.forget(trace.node)

    def _keep_shared_values(self) -> None:
        olds = self._ending.get_updated(self._entries)
        shared = {old for count, old in zip(holders(olds), olds) if count != 1}
        self._kept = self._kept if self._is_shielded else shared

    def _compute(self, run: Run | None) -> None:
        recorded, ending, entries = self._recorded, self._ending, self._entries
        if self._mode != "eager" and ending.tiers.run(self._trace, self._mode, self._results, run):
            return
        seconds = None if run is None else run.op_seconds
        self._results += interpret(recorded, entries, ending.outputs, None, seconds, self._mode != "eager")
        if run is not None:
            for form, *_ in recorded.instructions:
                run.fallbacks.update(
                    form.alone.planner.plan.fallbacks if form.alone and form.alone.planner.plan else {}
                )

    def _publish(self) -> None:
        """Code that interrupts this runs it too, and so does Ctrl-C, so doing any part twice must change nothing."""
        if self.is_published:
            return
        trace, ending, entries, results = self._trace, self._ending, self._entries, self._results
        if (segment := self._segment) is not None:
            for register, position in ending.saved:
                segment.entries[register] = new_value(segment.entries[register].type, results[position])
            for register in ending.tracked:
                entries[register].origin = (segment, register)
        for register, position in ending.published:
            value = entries[register]
            value.data = results[position]
            value.trace = None
        if trace.recorder.trace is trace:
            trace.recorder.trace = Trace(trace.recorder)
        if ending.updates:
            self._commit_updates()
        trace.entries, self.is_published = [], True

    def _commit_updates(self) -> None:
        """A value that only its handle holds changes unseen, which saves making one for every weight and moment."""
        trace, kept = self._trace, self._kept
        for state, name, value in trace.state_changes:
            state[name] = value
        olds, news = self._ending.get_updated(self._entries), self._ending.get_update_results(self._results)
        views = []
        # Unless something is kept, each old value is held by its handle, which is then no view.
        for old, data in () if kept else zip(olds, news):
            old.data = data
            old.prepared = None
        for handle, old, data in zip(trace.updates, olds, news) if kept else ():
            if handle._value is None:
                views.append((handle, data))
            elif old in kept:
                handle._take(data)
            else:
                old.data = data
                old.prepared = None
        # A write through a view records ops, and those must not come back here to settle the step.
        STEPS_UNDER_WAY.discard(self)
        for handle, data in views:
            handle._take(data)

    def _salvage(self, error: Exception) -> bool:
        """Go op by op, and hand out all that depends on no failed op. Says whether that accounts for the error."""
        trace, recorded, entries = self._trace, self._recorded, self._entries
        replaced = [old for _, old in trace.writes if old in recorded.producers]
        ending, losses = _Ending(recorded, {*self._ending.live, *replaced}, None), Losses()
        if isinstance(error, InputsLost):
            results: list[Buffer] = [None] * len(ending.outputs)
            losses.errors[0], losses.causes = error, dict.fromkeys(recorded.producers, 0)
        else:
            results = interpret(recorded, entries, ending.outputs, losses)
        trace.failures = lost = file_failures(trace, losses.errors, losses.causes)
        ending.published = [(register, position) for register, position in ending.published if register not in lost]
        ending.tracked = [register for register in ending.tracked if register not in lost]
        self.lost_update = next((lost[register] for register in recorded.updated if register in lost), None)
        if self.lost_update is not None:
            ending.updates = False
            STEPS_UNDER_WAY.discard(self)
        self._segment = Segment(ending.saved_values, trace) if ending.tracked else None
        self._results = []
        self._ending = ending
        self._results = results
        self._publish()
        undo_if_reported(lost, trace.computed_early & losses.errors.keys())
        # A plan takes all its memory at once, so it may run out where no single op does.
        return isinstance(error, MemoryError) or any(type(x) is type(error) for x in losses.errors.values())

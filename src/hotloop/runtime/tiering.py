"""Chooses how each run of a trace is made: op by op, as calls of fragments, or as one plan.

Planning is repaid by the runs that follow, and the only guide to those is the runs so far. So code gets a plan once the
reference tier has cost it as much as planning would. A short wait is not worth avoiding, hence each trace's
allowance. Many short waits are, so the allowances come out of one purse.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property
from typing import Any

from hotloop.backends.interface import Buffer, Linker
from hotloop.runtime import devices
from hotloop.runtime.compiled import Binding, Compilation, planning
from hotloop.runtime.costs import COMPILING, PLANNING_PER_OP, elements_of, planning_cost, reference_cost
from hotloop.runtime.events import Run
from hotloop.runtime.linking import Rolled, Sizing
from hotloop.runtime.novelty import NOVELTY
from hotloop.runtime.periods import LEAST_SAVING
from hotloop.runtime.rolling import Fragment
from hotloop.runtime.stages import StagedCompilation
from hotloop.runtime.trace import Trace
from hotloop.runtime.tree import Recorded
from hotloop.runtime.widening import History, SizeKey

SIGHTINGS_TO_COMPILE = 3
MOST_KINDS_OF_STEP = 3
"""After one trace. Where it trains other parameters each time, as a choice among equal layers does, there is no end."""
LARGE_TRACE_ELEMENTS = 1 << 22
"""A trace with this many results is compiled at once, unless the last few plans have each run only once."""
_LONG_TRACE, _ELEMENTS_PER_PLANNED_OP = 1024, 1 << 18
"""In a long trace it is planning that has to be repaid."""
_MOST_FREE_PLANS = 4
"""Of one fragment, within the allowance."""
_RUNS_TO_UNROLL = 30

# In microseconds, as `costs.py` has them.
_ALLOWANCE, _LONGEST_WAIT = 600_000, 1_500_000
_LINKING_PER_CALL, _RUNNING_PER_CALL = 20, 0.2

IS_LARGE = "the trace is large enough to repay compiling at once"
IS_SLOW = "one run op by op would take longer than planning"
HAS_REPEATED = "the trace has repeated"
PARTS_HAVE_REPEATED = "the parts of the trace have repeated"
KEEPS_ITS_LENGTH = "its loops have kept their lengths, so their turns are now fused with each other"
IS_COMPILE_MODE = 'the mode is "compile"'


def _reason_to_plan_at_once(recorded: Recorded, entries: list[Any], cost: float) -> tuple[str | None, float]:
    """Also gives what the run would cost on the reference tier."""
    elements = elements_of(recorded, entries)
    reference = reference_cost(recorded, entries, elements)
    large = max(LARGE_TRACE_ELEMENTS, _ELEMENTS_PER_PLANNED_OP * (cost / PLANNING_PER_OP - _LONG_TRACE))
    if elements >= large and not NOVELTY.wastes_plans:
        return IS_LARGE, reference
    return IS_SLOW if reference >= cost else None, reference


class Account:
    """What one trace has cost on the reference tier, and in planning."""

    __slots__ = ("allowance", "cost", "credit", "is_linked", "plans", "step_reasons")

    def __init__(self, recorded: Recorded) -> None:
        self.cost, self.plans = planning_cost(recorded.instructions), 0
        self.credit, self.allowance = 0.0, float(_ALLOWANCE)
        self.is_linked = False
        """It has run as calls of fragments, which have plans already."""
        self.step_reasons: list[str] = []
        """One for each longer trace that has been planned, in which an optimizer's step follows this one."""

    def can_pay(self) -> bool:
        return self.credit + min(self.allowance, NOVELTY.purse()) >= self.cost

    def reason_to_plan(
        self, recorded: Recorded, entries: list[Any], has_repeated: bool, charges: bool = True
    ) -> str | None:
        """If there is none, `charges` counts this run as one on the reference tier."""
        if has_repeated and self.can_pay():
            return HAS_REPEATED
        reason, reference = _reason_to_plan_at_once(recorded, entries, self.cost)
        if reason is None and charges:
            self.credit += reference
        return reason

    def charge_plan(self, reason: str) -> None:
        earned = min(self.cost, self.credit)
        allowed = min(self.cost - earned, self.allowance)
        self.credit, self.allowance, self.plans = self.credit - earned, self.allowance - allowed, self.plans + 1
        if reason == HAS_REPEATED:
            NOVELTY.spend(allowed)


def account_of(recorded: Recorded) -> Account:
    if recorded.account is None:
        recorded.account = Account(recorded)
    return recorded.account  # type: ignore[no-any-return]


def _may_have_loops(recorded: Recorded) -> bool:
    is_long = len(recorded.instructions) >= LEAST_SAVING
    return is_long or account_of(recorded).cost >= COMPILING + PLANNING_PER_OP * LEAST_SAVING


class Tiers:
    """The ways to compute some outputs of one trace."""

    def __init__(self, recorded: Recorded, outputs: list[int], earlier: Tiers | None) -> None:
        self._recorded, self.outputs = recorded, outputs
        self._history: History = History() if earlier is None else earlier._history
        self._staged = StagedCompilation(recorded, outputs) if len(recorded.devices) > 1 else None
        if self._staged is not None:
            self.outputs = self._staged.outputs
        self._rolled: Rolled | None = None
        self._rolled_runs, self._rolling_cost = 0, 0.0

    @cached_property
    def _whole(self) -> Compilation:
        return Compilation(self._recorded, self.outputs, self._history)

    def run(self, trace: Trace, mode: str, results: list[Buffer], run: Run | None) -> bool:
        """Says whether it ran. It does not if that takes a new plan, and there is no reason to make one."""
        entries = trace.entries
        if self._staged is not None:
            return self._staged.run(entries, results, run, lambda: self._reason_to_plan(trace, mode))
        if self._recorded.visits == 1 and not self._looks_at_new_trace(trace, mode):
            return False
        key = self._whole.key(entries)
        binding = self._whole.bindings.get(key) or self._choose(key, trace, mode, run)
        if binding is not None:
            binding.run(entries, True, results, run)
        return binding is not None

    def _looks_at_new_trace(self, trace: Trace, mode: str) -> bool:
        recorded = self._recorded
        if mode == "compile" or trace.reason_to_plan_step or not _may_have_loops(recorded) or NOVELTY.is_search_due():
            return True
        # Where the trace has been cut for an optimizer's step, this has been asked already.
        return (
            not trace.is_cold
            and _reason_to_plan_at_once(recorded, trace.entries, account_of(recorded).cost)[0] is not None
        )

    def _choose(self, key: SizeKey, trace: Trace, mode: str, run: Run | None) -> Binding | None:
        whole, entries = self._whole, trace.entries
        if (binding := whole.bind(key, entries)) is not None:
            return binding
        rolled = self._rolled or self._roll(entries)
        if rolled is None or not self._prefers(rolled):
            reason = self._reason_to_plan(trace, mode)
        elif self._should_unroll(rolled, trace):
            reason, self._rolled_runs, self._rolling_cost = KEEPS_ITS_LENGTH, 0, 0.0
        else:
            return rolled.bindings.get(key) or self._link(rolled, key, trace, mode, run)
        if reason is None:
            whole.observe(key, entries)
            return None
        if rolled is not None:
            NOVELTY.misses = 0
        NOVELTY.planned.append(self._recorded)
        return whole.plan(key, entries, run, reason)

    def _reason_to_plan(self, trace: Trace, mode: str) -> str | None:
        recorded, inherited = self._recorded, trace.reason_to_plan_step
        account = account_of(recorded)
        if mode == "compile":
            reason: str | None = IS_COMPILE_MODE
        elif inherited and not account.plans:
            reason = inherited
        else:
            has_repeated = bool(inherited) or recorded.visits >= SIGHTINGS_TO_COMPILE
            reason = account.reason_to_plan(recorded, trace.entries, has_repeated)
        if reason is not None:
            if trace.account_before_step is not None and not account.plans:
                trace.account_before_step.step_reasons.append(reason)
            account.charge_plan(reason)
        return reason

    def _linker(self) -> Linker | None:
        return devices.backend(self._recorded.instructions[0].form.device).linker

    def _roll(self, entries: list[Any]) -> Rolled | None:
        if _may_have_loops(self._recorded) and self._linker() is not None:
            self._rolled = Rolled(self._recorded, self.outputs, entries)
        return self._rolled

    def _prefers(self, rolled: Rolled) -> bool:
        """One plan for the whole trace is faster, so fragments are for when that would be made often, or cost much."""
        counts = rolled.cut.counts
        for fragment, count in counts.items():
            fragment.note_run(count)
        # Both ways compile much the same kernels.
        whole, parts = account_of(self._recorded).cost - COMPILING, sum(x.cost - COMPILING for x in counts)
        return bool(counts) and (parts * (2 if whole > _ALLOWANCE else 4) <= whole or any(x.varies for x in counts))

    def _should_unroll(self, rolled: Rolled, trace: Trace) -> bool:
        self._rolled_runs += 1
        self._rolling_cost += _RUNNING_PER_CALL * len(rolled.cut.calls)
        cost = account_of(self._recorded).cost
        if cost > _LONGEST_WAIT or self._rolling_cost >= cost:
            return cost <= _LONGEST_WAIT
        # The pieces of one long loop repeat too, but that says nothing of how much longer it will go on.
        is_patient = self._rolled_runs >= _RUNS_TO_UNROLL * max(1, cost / _ALLOWANCE) and not trace.is_piece
        return is_patient and not any(fragment.varies for fragment in rolled.cut.counts)

    def _reason_to_plan_parts(self, missing: Collection[Fragment], trace: Trace, mode: str) -> str | None:
        cost, credit = sum(x.cost for x in missing), sum(x.credit for x in missing)
        reason, reference = _reason_to_plan_at_once(self._recorded, trace.entries, cost)
        if all(x.sightings >= SIGHTINGS_TO_COMPILE for x in missing):
            allowance = _ALLOWANCE * all(x.plans < _MOST_FREE_PLANS for x in missing)
            reason = PARTS_HAVE_REPEATED if allowance + credit + reference >= cost else reason
        if mode == "compile":
            reason = IS_COMPILE_MODE
        elif trace.reason_to_plan_step and not self._rolled_runs > 1:
            reason = reason or trace.reason_to_plan_step
        for fragment in missing:
            fragment.credit = 0 if reason else fragment.credit + reference * fragment.cost / cost
        return reason

    def _link(self, rolled: Rolled, key: SizeKey, trace: Trace, mode: str, run: Run | None) -> Binding | None:
        entries, linker = trace.entries, self._linker()
        assert linker is not None
        self._whole.observe(key, entries)
        sizing: Sizing = rolled.sized(entries)
        if all(fragment.sightings > 1 for fragment in sizing.missing):
            NOVELTY.misses = 0
        if sizing.missing:
            if (reason := self._reason_to_plan_parts(sizing.missing, trace, mode)) is None:
                sizing.observe()
                return None
            NOVELTY.planned.append(self._recorded)
            with planning(run, reason):
                sizing.plan()
        self._rolling_cost += _LINKING_PER_CALL * len(rolled.cut.calls)
        account_of(self._recorded).is_linked = True
        return rolled.bind(key, entries, sizing, linker)

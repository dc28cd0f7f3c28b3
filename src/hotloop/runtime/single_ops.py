"""Plans of one op each, for a trace that has none of its own.

Off the host, that is the only way to run an op. On the host it serves traces that never repeat, whose ops still do: a
convolution or a recurrent cell is many passes of NumPy's, and one native call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop.backends.interface import Buffer
from hotloop.caches import MOST_FRAGMENTS, Cache, remember
from hotloop.runtime.compiled import Compilation
from hotloop.runtime.costs import COMPILING
from hotloop.runtime.forms import SIZES, TENSOR, Form
from hotloop.runtime.trace import THREAD
from hotloop.runtime.tree import Instruction, Recorded
from hotloop.runtime.values import HOST, new_value
from hotloop.runtime.widening import History, SizeKey

_TRACES_TO_PLAN = 6
"""A program that does repeat has fewer new traces than this at its start, and its ops need no plans of their own."""

ACCOUNTS: Cache = {}


def _compilation(form: Form) -> Compilation:
    count = len(form.operands)
    results = tuple(range(count, count + len(form.results)))
    recorded = Recorded.of([Instruction(form, tuple(range(count)), count, results)])
    recorded.updated, recorded.prepares_inputs = {}, False
    return Compilation(recorded, list(results), History())


def _entries(instruction: Instruction, entries: Sequence[Any], types: list[Any], data: list[Any]) -> list[Any]:
    """Those of the op's own trace. Of an operand that it does not read, the tape may have kept only the type."""
    form, operands, first, _ = instruction
    own = []
    for register, role, is_read in zip(operands, form.roles, form.reads):
        if role is not TENSOR:
            own.append(entries[register])
        elif not is_read:
            own.append(types[register])
        else:
            type, buffer = types[register], data[register]
            # NumPy's own results may be views or scalars.
            own.append(new_value(type, np.asarray(buffer, type.dtype.numpy, "C") if type.device is HOST else buffer))
    return own + types[first : first + len(form.results)]


def run_on_device(instruction: Instruction, entries: Sequence[Any], types: list[Any], data: list[Any]) -> list[Buffer]:
    form = instruction.form
    # Code that interrupts a plan must not share its table of addresses, which is on the device.
    if THREAD.recorder.is_interrupting:
        alone = _compilation(form)
    else:
        alone = form.alone = form.alone or _compilation(form)
    own, buffers = _entries(instruction, entries, types, data), list[Buffer]()
    alone.binding(own, None, "it runs on a device").run(own, False, buffers, None)
    return buffers


class Account:
    """One form on the host: its plan, and what it has lost on NumPy in new traces since that was made."""

    __slots__ = ("_credit", "_latest_trace", "_sizes", "_traces", "compilation")

    def __init__(self) -> None:
        self.compilation: Compilation | None = None
        self._credit, self._traces, self._latest_trace = 0.0, 0, 0
        self._sizes: dict[SizeKey, None] = {}

    def run(
        self, instruction: Instruction, entries: Sequence[Any], types: list[Any], data: list[Any]
    ) -> list[Buffer] | None:
        """None if no plan suits these sizes, and a new one would not be repaid."""
        is_due = self._traces >= _TRACES_TO_PLAN and self._credit >= COMPILING
        if self.compilation is None and not is_due:
            return None
        alone = self.compilation = self.compilation or _compilation(instruction.form)
        own, buffers = _entries(instruction, entries, types, data), list[Buffer]()
        key = alone.key(own)
        if (binding := alone.bindings.get(key) or alone.bind(key, own)) is None:
            if not is_due:
                return None
            seen, self._sizes, self._credit = self._sizes, {}, 0
            for earlier in list(seen):
                alone.planner.history.add(earlier, None, alone.recorded)
            binding = alone.plan(key, own, None, "its traces never repeat")
        binding.run(own, False, buffers, None)
        return buffers

    def charge(self, recorded: Recorded, instruction: Instruction, types: list[Any], saving: float) -> None:
        """It is about to run on NumPy. Its sizes are noted, so that one plan can serve all those that it has had."""
        if recorded.visits == 1:
            self._traces += recorded.last_visit != self._latest_trace
            self._credit, self._latest_trace = self._credit + saving, recorded.last_visit
            roles = list(zip(instruction.operands, instruction.form.roles))
            self._sizes[tuple([types[r] for wanted in (TENSOR, SIZES) for r, role in roles if role is wanted])] = None


def account_of(form: Form) -> Account:
    return ACCOUNTS.get(form) or remember(ACCOUNTS, form, Account(), MOST_FRAGMENTS)

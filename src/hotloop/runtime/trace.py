"""The ops that a thread has recorded and not yet computed, and the thread's modes."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, Protocol

from hotloop.backends.interface import Buffer
from hotloop.locks import Lock
from hotloop.runtime.events import Observer, Site
from hotloop.runtime.forking import lock_that_forks_wait_for
from hotloop.runtime.forms import MEMOS
from hotloop.runtime.tree import TREE
from hotloop.runtime.values import Hook, Leaf, Value

if TYPE_CHECKING:
    from hotloop.runtime.evaluation import Flush
    from hotloop.runtime.failures import Failure
    from hotloop.runtime.tiering import Account

MODES = ("auto", "eager", "compile")

AHEAD_BUDGET = 1 << 9
"""For the layers of a model that decodes. Each piece runs on the other cores while Python records the next."""
REGISTER_BUDGET = 1 << 14
SCALAR_LOOP_BUDGET = 1 << 12
"""For a loop on a few numbers. A longer trace would fuse no better, and would keep Python's collector busy."""
LOOP_BUDGET = 1 << 10
"""For the traces after a cut. They are turns of one loop, and planning more of them at once gains nothing."""
PINNED_BYTES_BUDGET = 1 << 28
"""Of inputs that only the trace still refers to."""
_NO_REGISTERS: frozenset[int] = frozenset()


def checked_mode(name: str, source: str) -> str:
    if name not in MODES:
        raise ValueError(f"{source}: the mode must be one of {', '.join(map(repr, MODES))}, not {name!r}")
    return name


class Handle(Protocol):
    """What the runtime knows of a tensor."""

    _value: Value | None

    def _read(self) -> Value:
        """The value of a view."""

    def _take(self, data: Buffer) -> None:
        """Move to a new value with these elements."""


class Recorder:
    """A thread's pending trace and its modes.

    A signal handler, a finalizer or a debugger can call Hotloop while the thread is already inside it. `is_busy` and
    `is_pinned` tell such code what it must leave alone; `reentry.py` has the rules.
    """

    __slots__ = (
        *("grad_enabled", "memo", "mode", "observer", "recomputes", "trace"),
        *("flush", "is_busy", "is_interrupting", "is_pinned", "lock"),
    )

    def __init__(self, interrupted: Recorder | None = None) -> None:
        self.is_interrupting = interrupted is not None
        self.grad_enabled: bool = interrupted is None or interrupted.grad_enabled
        self.recomputes = False
        self.memo = MEMOS[False][self.grad_enabled]
        self.mode = "eager" if interrupted else checked_mode(os.environ.get("HOTLOOP_MODE") or "auto", "HOTLOOP_MODE")
        self.lock: Lock = interrupted.lock if interrupted else lock_that_forks_wait_for()
        """Held while any part of its trace is computed, and so while any plan is built or run."""
        self.observer: Observer | None = None
        self.is_busy = False
        """The trace is being written to or computed, so nothing else may add to it or end it."""
        self.is_pinned = False
        """Registers of the trace are in use, so it may grow but must not end."""
        self.flush: Flush | None = None
        """The computing of its trace, while that is under way."""
        self.trace = Trace(self)


class Trace:
    """`entries` holds what each register stands for in this run. Register 0 is unused, so a register is never false."""

    __slots__ = (
        *("entries", "failures", "hooks", "inputs", "node", "recorder", "sites", "view_cache", "view_reads"),
        *("backward_passes", "budget", "input_bytes", "is_overfull", "limit", "loop_site", "most_input_bytes"),
        *("is_repeatable", "is_replayed", "reason_to_plan_step", "state_changes", "updates", "writes"),
        *("account_before_step", "computed_early", "graded_leaves", "is_mostly_computed", "tasks"),
        *("drawn", "is_cold", "is_familiar", "is_in_tree", "is_piece", "is_readable", "runs_ahead"),
    )

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.node = TREE.root
        self.entries: list[Any] = [None]
        self.inputs: dict[Value, int] = {}
        self.input_bytes, self.most_input_bytes = 0, PINNED_BYTES_BUDGET
        self.limit = 0 if recorder.mode == "eager" or recorder.observer else AHEAD_BUDGET
        """From this register on, the recorder calls `after_op`."""
        self.sites: dict[int, Site] | None = None if recorder.observer is None else {}
        """The user's line behind each op, by its result, while something observes."""
        self.loop_site: object = None
        self.reason_to_plan_step: str | None = None
        """Why the part before an optimizer's step deserves a plan, if it does."""
        self.account_before_step: Account | None = None
        self.is_overfull = self.is_replayed = False
        """A replayed trace is the body of a function under `jit` or `scan`, and is never ended."""
        self.is_familiar = False
        """Its backward passes are worth keeping: the first of them has been met before, or may well be again."""
        self.is_in_tree = True
        """False if no other trace can come the same way, so that nothing is to be kept for one."""
        self.is_cold = False
        """It has been found not to deserve a plan yet."""
        self.is_piece = False
        """It is part of a loop, or of a backward pass, that was cut for its length."""
        self.runs_ahead = False
        """It ends at its budget, and nothing waits for its results."""
        self.is_readable = True
        """False under `jit`, where what the function learnt from a tensor's elements would go stale."""
        self.drawn: int | None = None
        """For the body of a loop: how many random numbers a turn has drawn so far."""
        self.is_repeatable = True
        """False once Python has run that a replay would have to run too."""
        self.backward_passes = 0
        self.budget = AHEAD_BUDGET
        """Each budget gives way to the next larger one, unless the trace is of its kind."""
        self.writes: list[tuple[int, int]] = []
        """The register of a result, and of the value that it replaced in its handle."""
        self.graded_leaves: list[Leaf] = []
        """The leaves that a backward pass in this trace has reached."""
        self.updates: list[Handle] = []
        """The handle that each result of an update goes to."""
        self.state_changes: list[tuple[dict[str, Any], str, Any]] = []
        """Entries to set when the updates take effect, such as an optimizer's count of steps."""
        self.view_cache: dict[tuple[Any, ...], int] = {}
        self.view_reads: dict[int, object] = {}
        """Which view each register is a read of, for gradients with respect to a view."""
        self.hooks: dict[int, list[Hook]] = {}
        self.tasks: dict[int, object] = {}
        """For the ops that can fail, by register: the asyncio task or the thread that recorded each."""
        self.failures: dict[int, Failure] | None = None
        """Once the trace has ended, why each register that was lost has no value."""
        self.computed_early: frozenset[int] = _NO_REGISTERS
        """The instructions, by first register, that were run for a reader who could not end the trace."""
        self.is_mostly_computed = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recorder = Recorder()

    @property
    def trace(self) -> Trace:
        return self.recorder.trace


THREAD = _Thread()


def is_grad_enabled() -> bool:
    """Whether this thread's ops are being differentiated. `no_grad` and `enable_grad` change it."""
    return THREAD.recorder.grad_enabled


def set_grad_enabled(enabled: bool) -> bool:
    """Gives the setting that it replaced."""
    recorder = THREAD.recorder
    previous, recorder.grad_enabled, recorder.memo = recorder.grad_enabled, enabled, MEMOS[recorder.recomputes][enabled]
    return previous


def set_recomputing(recomputes: bool) -> bool:
    """Whether this thread's ops belong to a checkpointed function. Gives the setting that it replaced."""
    recorder = THREAD.recorder
    memo = MEMOS[recomputes][recorder.grad_enabled]
    previous, recorder.recomputes, recorder.memo = recorder.recomputes, recomputes, memo
    return previous

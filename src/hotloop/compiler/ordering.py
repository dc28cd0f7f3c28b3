"""Puts tasks in the order that lets the most of them fuse."""

from __future__ import annotations

from collections.abc import Sequence

from hotloop.compiler.memory import Block
from hotloop.compiler.tasks import Kind, Statement, Step, Task
from hotloop.ir.sizes import hint


def _extent(task: Task) -> int:
    return hint(task.size) if isinstance(task, Statement) else max(hint(use.block.size) for use in task.uses)


def _crosses_rows(task: Task, partials: set[Block]) -> bool:
    """Whether the task reads across the rows of whatever loop produced its operand, and so would end that loop."""
    return (
        isinstance(task, Statement)
        and task.kind is Kind.ROWS
        and (task.columns == task.size or task.reads[0] in partials)
    )


def order(tasks: Sequence[Task]) -> list[Task]:
    """Program order, with two changes.

    A reduction whose result only small things need, such as a loss or a bias's gradient, waits until the end. The loop
    that produces its operand then stays open for the backward pass. A piece of a concatenation is written as soon as it
    is computed.
    """
    partials = {block for task in tasks if task.chunks for block in task.writes}
    largest_reader: dict[Block, float] = {}
    late: set[Task] = set()
    for task in reversed(tasks):
        downstream = max([largest_reader.get(block, 0) for block in task.writes], default=0)
        if _crosses_rows(task, partials) and downstream <= hint(task.writes[0].size):
            late.add(task)
        reach = float("inf") if isinstance(task, Step) and task.is_barrier else max(downstream, _extent(task))
        for block in task.reads:
            largest_reader[block] = max(largest_reader.get(block, 0), reach)

    ready: dict[Block, tuple[bool, int]] = {}
    updated: set[Block] = set()
    keys: dict[Task, tuple[bool, int, int]] = {}
    for position, task in enumerate(tasks):
        is_piece = isinstance(task, Statement) and task.kind is Kind.PLACE and task.writes[0] not in updated
        before = [ready[block] for block in task.reads + ([] if is_piece else task.writes) if block in ready]
        is_late = task in late or any(was_late for was_late, _ in before)
        when = max(before) if is_piece and before else (is_late, position)
        keys[task] = (*when, position)
        for block in task.writes:
            ready[block] = max(ready.get(block, when), when)
            if not is_piece:
                updated.add(block)
    return sorted(tasks, key=keys.__getitem__)

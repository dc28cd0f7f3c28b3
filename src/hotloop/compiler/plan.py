"""The compiler's passes in order, and the plan that they end in."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

from hotloop.compiler.fusion import Loop, fuse
from hotloop.compiler.loops import describe
from hotloop.compiler.lowering import Lowering
from hotloop.compiler.memory import Block, Role
from hotloop.compiler.ordering import order
from hotloop.compiler.placement import ALIGNMENT, Layout, Place, Region, overwrite_dead_blocks, place
from hotloop.compiler.registry import Registry
from hotloop.compiler.scheduling import Launch
from hotloop.compiler.tasks import WORK_PER_MICROSECOND, Step, Task
from hotloop.ir.graph import Node
from hotloop.ir.sizes import ceil_div, hint

T = TypeVar("T", bound=Task)

NUMBER_BYTES = 8
_LEAST_TAIL_WORK, _MOST_SPLIT_WORK = 20 * WORK_PER_MICROSECOND, 6000 * WORK_PER_MICROSECOND


@dataclass(frozen=True)
class Plan:
    head: list[Launch]
    tail: list[Launch]
    """These give no urgent output and cannot fail, so they may run while the caller goes on."""
    inputs: list[Block]
    overwritten: set[Block]
    numbers: list[Block]
    """They lie at the start of the arena, in this order."""
    outputs: list[Block]
    layout: Layout
    preparations: dict[Block, tuple[Hashable, Plan]]
    """Inputs that are another layout of a parameter, each with a name for that layout and the plan that makes it."""

    @property
    def launches(self) -> list[Launch]:
        return self.head + self.tail

    @property
    def steps(self) -> list[Step]:
        """With those of the bodies of its loops."""
        own = [step for launch in self.launches for step in launch.steps]
        return [x for step in own for x in (step, *(step.kernel.body.steps if hasattr(step.kernel, "body") else ()))]

    @property
    def can_fail(self) -> bool:
        return any(launch.chains[0].steps[0].can_fail for launch in self.head)

    @property
    def number_format(self) -> str:
        """How `struct` packs the numbers, a word each."""
        return "".join("d" if block.dtype.is_float else "q" for block in self.numbers)

    def buffer_positions(self) -> tuple[dict[Block, int], list[int]]:
        """Where each block stands among a run's buffers, inputs first, and which of the buffers each output lies in."""
        homes = [block.home for block in self.outputs]
        positions = {block: position for position, block in enumerate(dict.fromkeys([*self.inputs, *homes]))}
        return positions, [positions[home] for home in homes]

    def __str__(self) -> str:
        lines = []
        for number, launch in enumerate(self.launches):
            for chain in launch.chains:
                lines.append(f"launch {number}: {chain.units} units in {hint(chain.chunk_count)} chunks")
                lines += [f"    {step.kernel} on {step.rows} rows" for step in chain.steps]
        return "\n".join(lines)


def _needed_for(steps: Sequence[T], blocks: Iterable[Block]) -> list[T]:
    """The steps that the blocks depend on, and those that can fail."""
    needed = set(blocks)
    live = []
    for step in reversed(steps):
        if step.can_fail or not needed.isdisjoint(step.writes):
            needed.update(step.reads, step.writes)
            live.append(step)
    return live[::-1]


def urgent_steps(steps: Sequence[Step], urgent: Sequence[Block]) -> list[Step]:
    """Leaving a tail cuts the chains that cross into it, which pays only while recording is a large part of a step."""
    head = _needed_for(steps, urgent)
    total, head_work = (sum(hint(step.work) for step in listed) for listed in (steps, head))
    is_cheap_to_cut = not urgent or total <= _MOST_SPLIT_WORK
    return head if total - head_work >= _LEAST_TAIL_WORK and is_cheap_to_cut else list(steps)


def build_plan(
    outputs: Sequence[Node],
    effects: Sequence[Node],
    disposable: Collection[int],
    urgent: Sequence[bool],
    registry: Registry,
    steady: Collection[int] = (),
) -> Plan:
    """`disposable` names the parameters whose memory the plan may overwrite, and `steady` those that seldom change.

    `urgent` says for each output whether the caller is likely to read it at once.
    """
    lowering = Lowering(registry, steady)
    return plan_tasks(lowering, lowering.graph(outputs, effects, {}), disposable, urgent)


def plan_tasks(
    lowering: Lowering, output_blocks: list[Block], disposable: Collection[int], urgent: Sequence[bool]
) -> Plan:
    registry = lowering.registry
    fused, stored = fuse(order(_needed_for(lowering.tasks, output_blocks)))
    described = [describe(x, stored, registry.lanes) if isinstance(x, Loop) else [x] for x in fused]
    steps = _needed_for([step for listed in described for step in listed], output_blocks)
    fit, choose_head, arrange = registry.scheduler
    fit(steps)
    first = dict.fromkeys(choose_head(steps, list(compress(output_blocks, urgent))))
    steps = overwrite_dead_blocks([*first, *(step for step in steps if step not in first)], disposable)
    head, tail = arrange([x for x in steps if x in first]), arrange([x for x in steps if x not in first])
    homes = dict.fromkeys([*(use.block.home for step in steps for use in step.uses), *(x.home for x in output_blocks)])
    numbers = [block for block in homes if block.role is Role.NUMBER]
    start = ceil_div(NUMBER_BYTES * len(numbers), ALIGNMENT) * ALIGNMENT
    layout = place(head + tail, {block.home for block in output_blocks}, start)
    layout.places.update({block: Place(Region.ARENA, NUMBER_BYTES * n) for n, block in enumerate(numbers)})
    inputs = [block for block in homes if block.role is Role.INPUT]
    overwritten = {block.home for step in steps for block in step.writes} | {block.home for block in output_blocks}
    preparations = {
        block: (key, plan_tasks(aside, [result], (), [True]))
        for block, (key, aside, result) in lowering.preparations.items()
    }
    return Plan(head, tail, inputs, overwritten.intersection(inputs), numbers, output_blocks, layout, preparations)

"""The compiler's passes in order, and the plan that they end in."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hotloop.compiler.fusion import Loop, fuse
from hotloop.compiler.loops import describe
from hotloop.compiler.lowering import lower
from hotloop.compiler.memory import Block, Role
from hotloop.compiler.ordering import order
from hotloop.compiler.placement import ALIGNMENT, Layout, Place, Region, overwrite_dead_blocks, place
from hotloop.compiler.registry import Registry
from hotloop.compiler.scheduling import Launch, schedule
from hotloop.compiler.tasks import Step
from hotloop.ir.graph import Node
from hotloop.ir.sizes import ceil_div, hint

NUMBER_BYTES = 8


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    inputs: list[Block]
    overwritten: set[Block]
    numbers: list[Block]
    """They lie at the start of the arena, in this order."""
    outputs: list[Block]
    layout: Layout
    guard_messages: list[str]

    def __str__(self) -> str:
        lines = []
        for number, launch in enumerate(self.launches):
            for chain in launch.chains:
                lines.append(f"launch {number}: {chain.units} units in {hint(chain.chunk_count)} chunks")
                lines += [f"    {step.kernel} on {step.rows} rows" for step in chain.steps]
        return "\n".join(lines)


def _without_dead_steps(steps: Sequence[Step]) -> list[Step]:
    needed: set[Block] = set()
    live = []
    for step in reversed(steps):
        if not step.writes or any(block.is_output or block in needed for block in step.writes):
            needed.update(step.reads)
            live.append(step)
    return live[::-1]


def build_plan(
    outputs: Sequence[Node], effects: Sequence[Node], disposable: Collection[int], registry: Registry
) -> Plan:
    """`disposable` names the parameters whose memory the plan may overwrite."""
    lowering, output_blocks = lower(outputs, effects, registry)
    fused, stored = fuse(order(lowering.tasks))
    described = [describe(x, stored, registry.lanes) if isinstance(x, Loop) else x for x in fused]
    steps = overwrite_dead_blocks(_without_dead_steps([step for step in described if step is not None]), disposable)
    launches = schedule(steps)
    homes = dict.fromkeys([*(use.block.home for step in steps for use in step.uses), *(x.home for x in output_blocks)])
    numbers = [block for block in homes if block.role is Role.NUMBER]
    start = ceil_div(NUMBER_BYTES * len(numbers), ALIGNMENT) * ALIGNMENT
    layout = place(launches, {block.home for block in output_blocks}, start)
    layout.places.update({block: Place(Region.ARENA, NUMBER_BYTES * n) for n, block in enumerate(numbers)})
    inputs = [block for block in homes if block.role is Role.INPUT]
    overwritten = {block.home for step in steps for block in step.writes} | {block.home for block in output_blocks}
    return Plan(
        launches, inputs, overwritten.intersection(inputs), numbers, output_blocks, layout, lowering.guard_messages
    )

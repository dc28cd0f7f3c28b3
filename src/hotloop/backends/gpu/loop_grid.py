"""Spreads a fused loop over groups of threads.

A group takes a chunk of the rows and a tile of the columns. Its threads are so many rows by so many lanes, and in one
sweep each lane takes a few columns, whose loads are all issued before the first store.
"""

from __future__ import annotations

from typing import NamedTuple, cast

from hotloop.backends.gpu.prelude import GROUP_SIZE
from hotloop.compiler.loops import COLUMN, ROW, LoopKernel, Stream
from hotloop.compiler.memory import Block
from hotloop.compiler.tasks import Kind, Step
from hotloop.ir.reductions import Reduction
from hotloop.ir.sizes import Size, ceil_div, derived, hint

_WARP, _USUAL_SLOTS, _MOST_SLOTS = 32, 4, 8
_ENOUGH_GROUPS, _ENOUGH_PARTIALS = 8192, 512
_MOST_TURNS = 256
_MOST_TERMS_IN_MEMORY = 16
"""Column sums that don't fit in registers are not compensated, so their error is bounded by their length."""


class GridLoop(NamedTuple):
    """Its sizes are those of `GridSizes`, and then the loop's."""

    loop: LoopKernel
    lanes: int
    slots: int
    """Columns per lane in one sweep."""
    is_one_sweep: bool
    """Whether one sweep covers the tile, so that a thread can keep values of its columns in registers."""
    rows_are_neighbours: bool
    """Whether neighbouring threads take neighbouring rows, and not neighbouring columns."""
    has_float64: bool = True

    def __str__(self) -> str:
        return f"{self.loop}; {self.lanes} threads to a row"


class GridSizes(NamedTuple):
    rows: Size
    chunk_rows: Size
    tiles: Size
    tile_columns: Size


def power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _as_one_row(step: Step) -> None:
    """A loop without columns has a row for each element. Here it is columns that neighbouring threads take."""
    loop = cast(LoopKernel, step.kernel)

    def turned(stream: Stream) -> Stream:
        return stream._replace(row_stride=0, column_stride=stream.row_stride)

    values = [x._replace(varies=COLUMN if x.varies & ROW else 0) for x in loop.values]
    values = [x._replace(source=turned(x.source)) if isinstance(x.source, Stream) else x for x in values]
    sinks = [sink._replace(stream=turned(sink.stream), per_column=True) for sink in loop.sinks]
    step.kernel = loop._replace(values=tuple(values), sinks=tuple(sinks), columns=None, across_rows=False)
    streams = zip(step.sizes[3::3], step.sizes[4::3], strict=True)
    step.sizes = [step.rows, 1, 1, *(size for offset, stride in streams for size in (offset, 0, stride))]
    step.rows = 1


def _shape(loop: LoopKernel, rows: int, columns: int, reduces_rows: bool, reduces_columns: bool) -> GridLoop:
    walked = [x.source for x in loop.values if isinstance(x.source, Stream) and x.source.pointer is not None]
    walked = [x for x in walked + [sink.stream for sink in loop.sinks if sink.per_column] if x.column_stride != 0]
    turns = not reduces_columns and 2 * sum(x.row_stride == 1 and x.column_stride != 1 for x in walked) > len(walked)
    lanes = power_of_two(ceil_div(columns, _USUAL_SLOTS))
    if turns:
        lanes = min(lanes, max(_WARP if rows < _ENOUGH_GROUPS else 8, GROUP_SIZE // power_of_two(rows)))
    else:
        # A length that varies may grow far beyond the present one.
        fewest = _WARP if loop.columns is None else min(_WARP, power_of_two(columns))
        lanes = min(max(lanes, fewest), 2 * _WARP if reduces_columns and not reduces_rows else GROUP_SIZE)
        lanes = GROUP_SIZE if rows == 1 and loop.columns is None else lanes
    slots = ceil_div(columns, lanes)
    is_one_sweep = loop.columns is not None and slots <= _MOST_SLOTS
    if not is_one_sweep:
        slots = _USUAL_SLOTS if loop.columns is None and rows == 1 else max(1, min(slots, _USUAL_SLOTS))
        is_one_sweep = reduces_columns and not reduces_rows
    if reduces_columns and not is_one_sweep:
        # The partial results are then added up in memory, which only one row of threads may do.
        lanes = GROUP_SIZE
    return GridLoop(loop, lanes, slots, is_one_sweep, turns)


def _turns(count: int, width: int, others: int, enough: int, most: int) -> int:
    """How many times a group takes `width` of `count`, so that with `others` across there are about enough groups."""
    return max(1, min(most, ceil_div(ceil_div(count, width) * others, enough)))


def _read_by_many(step: Step) -> set[Block]:
    """The operands of which a row's element is read by every lane, so that no one lane may overwrite it."""
    loop = cast(LoopKernel, step.kernel)
    needed = {number for reductions, sinks in loop.passes() for number in (*reductions, *(x.value for x in sinks))}
    for number in reversed(range(len(loop.values))):
        needed.update(loop.values[number].operands if number in needed else ())
    streams = [x for number in needed if isinstance(x := loop.values[number].source, Stream)]
    return {step.uses[x.pointer].block for x in streams if x.pointer is not None and x.column_stride == 0}


def spread(step: Step, has_float64: bool) -> None:
    """Turn the step of a loop into one whose rows are groups."""
    loop = cast(LoopKernel, step.kernel)
    shared = _read_by_many(step) if loop.columns != 1 else set()
    step.may_overwrite = [pair for pair in step.may_overwrite if pair[1] not in shared]
    step.uses = [use._replace(units=None, per_chunk=0) for use in step.uses[:-1]]
    if loop.columns == 1 and not loop.outer_axes:
        _as_one_row(step)
    loop, rows, columns = cast(LoopKernel, step.kernel), step.rows, step.sizes[0]
    partial = [sink.kind for sink in loop.sinks if sink.reduction is not None]
    reduces_rows = any(isinstance(value.source, Reduction) for value in loop.values)
    kernel = _shape(loop, hint(rows), hint(columns), reduces_rows, Kind.COLUMNS in partial)
    step.kernel = kernel._replace(has_float64=has_float64)

    enough, height = _ENOUGH_PARTIALS if partial else _ENOUGH_GROUPS, GROUP_SIZE // kernel.lanes
    sweep = kernel.lanes * kernel.slots
    tile_columns: Size = sweep
    tiles: Size = 1
    if reduces_rows:
        tile_columns = columns
    else:
        tile_columns *= 1 if kernel.is_one_sweep else derived(_turns, columns, sweep, 1, enough, _MOST_TURNS)
        tiles = derived(ceil_div, columns, tile_columns)
    most_turns = _MOST_TERMS_IN_MEMORY if loop.column_sums() and not kernel.is_one_sweep else _MOST_TURNS
    chunk_rows = height * derived(_turns, rows, height, tiles, enough, most_turns)
    chunks = derived(ceil_div, rows, chunk_rows)
    step.rows = chunks * tiles
    for symbol, kind in zip(step.chunks, partial, strict=True):
        symbol.solution = chunks if kind is Kind.COLUMNS else step.rows
    step.sizes = [*GridSizes(rows, chunk_rows, tiles, tile_columns), columns, 0, *step.sizes[2:]]

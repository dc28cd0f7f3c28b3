"""Chooses how a matrix product runs on a GPU: in which tiles and parts, or through the vendor's library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hotloop.backends.gpu.loop_grid import power_of_two
from hotloop.backends.gpu.matmul_kernel import SIDE, Operand, ProductSizes, TiledProduct
from hotloop.compiler.lowering import Lowering
from hotloop.compiler.memory import Block, Dims, View, collapse
from hotloop.compiler.products import lower_as_reduction, with_addend
from hotloop.compiler.tasks import Step, Use
from hotloop.ir.dtypes import DType
from hotloop.ir.graph import Node
from hotloop.ir.reductions import sum_
from hotloop.ir.sizes import Size, ceil_div, derived, hint, product

_LARGEST_TILE = 64
ENOUGH_GROUPS = 128
_LEAST_PART = 128
_LEAST_LIBRARY_WORK = 1 << 28
"""A library's call takes longer to make than a smaller product takes to run, and cannot join a graph for all sizes."""


class LibraryProduct(NamedTuple):
    """Pointers: A, B and the result. Sizes: rows, columns, depth, batches, and A's and B's line and batch strides."""

    dtype: DType
    transposes_a: bool
    transposes_b: bool

    def __str__(self) -> str:
        return "matrix product in cuBLAS"


def _for_library(lowering: Lowering, x: View) -> tuple[View, bool, list[Size]]:
    """The operand as a library takes it, whether it is transposed there, and its two strides."""
    is_transposed = x.strides[-1] != 1
    (_, line), (length, step) = x.dims[:-3:-1] if is_transposed else x.dims[-2:]
    batch = collapse(x.dims[:-2]) or ((1, 0),)
    # Lines must not overlap on any run, as those of windows that grow would.
    may_overlap = hint(line) < hint(length) or (isinstance(line, int) and not isinstance(length, int))
    if step != 1 or may_overlap or len(batch) > 1 or hint(batch[0][1]) < 0:
        return _for_library(lowering, lowering.copy(x))
    return x, is_transposed, [line, batch[0][1]]


def _lower_to_library(lowering: Lowering, a: View, b: View, result: View) -> None:
    (a, transposes_a, a_strides), (b, transposes_b, b_strides) = _for_library(lowering, a), _for_library(lowering, b)
    uses = [Use(a.block, a.offset), Use(b.block, b.offset), Use(result.block, writes=True)]
    sizes = [*result.shape[-2:], a.shape[-1], product(result.shape[:-2]), *a_strides, *b_strides]
    lowering.tasks.append(Step(LibraryProduct(a.dtype, transposes_a, transposes_b), uses, sizes, 1, 0))


def _tile(rows: int, columns: int, copies: int) -> tuple[int, int]:
    """The largest tile that still leaves work for the whole device."""
    height, width = (min(_LARGEST_TILE, max(SIDE, power_of_two(length))) for length in (rows, columns))
    while ceil_div(rows, height) * ceil_div(columns, width) * copies < ENOUGH_GROUPS and max(height, width) > SIDE:
        height, width = (height // 2, width) if height >= width else (height, width // 2)
    return height, width


def part_length(depth: int, tiles: int, granule: int) -> int:
    """How much of a long sum a group takes, so that few tiles still make work for the whole device."""
    wanted = max(_LEAST_PART, ceil_div(depth, ceil_div(2 * ENOUGH_GROUPS, tiles)))
    return ceil_div(wanted, granule) * granule


def _runs_along_depth(outer: Dims, depth: Dims) -> int:
    return int(abs(hint(depth[-1][1])) < abs(hint(outer[-1][1])))


def lower_product(has_library: bool, lowering: Lowering, node: Node, operands: Sequence[View]) -> View:
    a, b, *addend = operands
    (rows, depth), columns, batches = a.shape[-2:], b.shape[-1], product(node.shape[:-2])
    if 1 in (rows, depth, columns):
        return lower_as_reduction(lowering, node, operands)
    a, b = lowering.in_memory(a), lowering.in_memory(b)
    result = View.of(Block(node.dtype, product(node.shape)), node.shape)
    (a_use, (*a_batch, a_rows, a_depth)), (b_use, (*b_batch, b_depth, b_columns)) = map(lowering.unfolded, (a, b))
    is_plain = a_use.block is a.block or hint(a_use.block.size) >= hint(a.size)
    if has_library and is_plain and hint(result.size * depth) >= _LEAST_LIBRARY_WORK:
        _lower_to_library(lowering, a, b, result)
        return with_addend(lowering, result, addend)

    is_deep = hint(depth) >= 4 * _LEAST_PART and hint(result.size) < ENOUGH_GROUPS * 2 * SIDE * SIDE * 2
    height, width = _tile(hint(rows), hint(columns), hint(batches) * (hint(depth) // _LEAST_PART if is_deep else 1))
    axes = [
        [collapse(dim for dims in batch for dim in dims) or ((1, 0),), outer, inner]
        for batch, outer, inner in ((a_batch, a_rows, a_depth), (b_batch, b_columns, b_depth))
    ]
    kernel = TiledProduct(node.dtype, height, width, *(Operand(*map(len, operand)) for operand in axes))
    tiles = batches * derived(ceil_div, rows, height) * derived(ceil_div, columns, width)
    part_depth = derived(part_length, depth, tiles, kernel.depth)
    is_deep = is_deep and hint(part_depth) < hint(depth)
    part_depth, parts = (part_depth, derived(ceil_div, depth, part_depth)) if is_deep else (depth, 1)

    flat = (
        addend[0].reshaped((batches * rows, columns)) if addend and addend[0].block.in_memory and not is_deep else None
    )
    sizes = ProductSizes(
        *(rows, columns, depth, batches, part_depth),
        *(_runs_along_depth(a_rows, a_depth), _runs_along_depth(b_columns, b_depth)),
        *((1, *flat.strides) if flat else (0, 0, 0)),
    )
    strides = [size for operand in axes for dims in operand for dim in reversed(dims) for size in dim]
    target = Block(node.dtype, parts * result.size) if is_deep else result.block
    uses = [a_use, b_use, Use(target, writes=True), Use(flat.block, flat.offset) if flat else a_use]
    step = Step(kernel, uses, [*sizes, *strides], tiles * parts, 0)
    lowering.tasks.append(step)
    if is_deep:
        result = lowering.finish(sum_, target, parts, result.size, node.shape)
    if flat is None:
        return with_addend(lowering, result, addend)
    if flat.is_whole and flat.block not in (a_use.block, b_use.block):
        step.may_overwrite = [(target, flat.block)]
    return result

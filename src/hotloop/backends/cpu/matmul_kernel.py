"""Generates the register-tiled matrix product, and the kernels that pack its second operand. All sizes are run-time."""

from __future__ import annotations

import enum
from typing import Generic, NamedTuple, TypeVar

from hotloop.backends.cpu.builder import Function, Module, Pointer, Reg, Variable
from hotloop.backends.cpu.target import Target
from hotloop.backends.cpu.vectors import Entry, Lanes, each_vector, transpose
from hotloop.ir.dtypes import DType

T = TypeVar("T")

DEPTH_BLOCK = 256
"""A panel of B this deep stays in the first-level cache while the rows of A pass by."""
ROW_BLOCK = 64
A_BLOCK_STRIDE = ROW_BLOCK + 16
"""Not a power of two, so that a packed block of A spreads over all cache sets."""


class Tile(NamedTuple):
    """The accumulators of the innermost loop: `rows` by `vectors` registers of `lanes` elements."""

    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def of(target: Target, dtype: DType) -> Tile:
        lanes = target.vector_bits // dtype.bits
        if target.vector_registers == 16:
            return Tile(6, 2, lanes)
        return Tile(8, 2, lanes) if target.is_x86 else Tile(6, 4, lanes)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class Split(enum.IntEnum):
    """What a matrix product's range of rows stands for."""

    ROWS = 0
    DEPTH = 1
    PANELS = 2


class ProductSizes(NamedTuple, Generic[T]):
    """The sizes of `C = addend + A @ B`. C is contiguous, and B's and the addend's rows are. Batches have two axes."""

    split: T
    rows: T
    columns: T
    depth: T
    batches: T
    inner_batches: T
    a_row: T
    a_depth: T
    a_outer_batch: T
    a_inner_batch: T
    b_depth: T
    b_panel: T
    b_outer_batch: T
    b_inner_batch: T
    has_addend: T
    addend_row: T
    packs_a: T


class Product(NamedTuple):
    """Its pointers are A, B, C, the addend and room for a block of A."""

    dtype: DType

    def __str__(self) -> str:
        return "matmul"


class _Block(NamedTuple):
    """Some rows of A and one stretch of their depth, with where the results go."""

    a: Pointer
    a_row: Reg
    a_depth: Reg
    rows: Reg
    depth: Reg
    b_depth: Reg
    c_row: Reg
    has_addend: Reg
    addend_row: Reg


def _tile(
    function: Function, block: _Block, first: Reg, shape: Tile, lanes: Lanes, b: Pointer, c: Pointer, addend: Pointer
) -> None:
    # Rows past the block's end repeat its last row, so they compute and store the same values again.
    rows = [first, *((first + row).minimum(block.rows - 1) for row in range(1, shape.rows))]
    columns = [vector * shape.lanes for vector in range(shape.vectors)]
    zero = function.constant(0, c.dtype, shape.lanes)
    sums = [[Variable(zero) for _ in columns] for _ in rows]
    a_rows = [block.a + row * block.a_row for row in rows]
    a_offset, b_offset = function.variable(0), function.variable(0)
    b_end = block.depth * block.b_depth
    with function.repeat() as leave:
        a_at, b_at = a_offset.get(), b_offset.get()
        b_row = [lanes.load(b + b_at + column) for column in columns]
        for a_row, row_sums in zip(a_rows, sums, strict=True):
            element = a_row[a_at].splat(shape.lanes)
            for vector, total in zip(b_row, row_sums, strict=True):
                total.set(element.fma(vector, total.get()))
        a_offset.set(a_at + block.a_depth)
        b_offset.set(b_next := b_at + block.b_depth)
        leave.when(b_next.eq(b_end))
    with function.when(block.has_addend):
        for row, row_sums in zip(rows, sums, strict=True):
            for column, total in zip(columns, row_sums, strict=True):
                total.set(total.get() + lanes.load(addend + row * block.addend_row + column))
    for row, row_sums in zip(rows, sums, strict=True):
        for column, total in zip(columns, row_sums, strict=True):
            lanes.store(c + row * block.c_row + column, total.get())


def _panel(function: Function, block: _Block, tile: Tile, width: Reg, b: Pointer, c: Pointer, addend: Pointer) -> None:
    whole = Lanes(tile.lanes, tile.lanes)
    short = Tile(4, tile.vectors, tile.lanes)
    with function.when(width >= tile.columns):
        # Tall tiles, leaving a remainder that short ones cover with the least waste.
        tall = block.rows // tile.rows
        left = block.rows - tall * tile.rows
        borrows = (tall > 0) & (left > 0) & (left + tile.rows <= 2 * short.rows)
        tall_end = (tall - borrows.to(tall.dtype) + (left > short.rows).to(tall.dtype)) * tile.rows
        with function.loop(0, tall_end, tile.rows) as row:
            _tile(function, block, row, tile, whole, b, c, addend)
        with function.loop(tall_end, block.rows, short.rows) as row:
            _tile(function, block, row, short, whole, b, c, addend)
    with function.when(width < tile.columns), function.loop(0, width, tile.lanes) as column:
        lanes = Lanes.first(function, tile.lanes, (width - column).minimum(tile.lanes))
        with function.loop(0, block.rows, 8) as row:
            _tile(function, block, row, Tile(8, 1, tile.lanes), lanes, b + column, c + column, addend + column)


def _pick(condition: Reg, if_true: Pointer, if_false: Pointer) -> Pointer:
    return condition.select(if_true.address(), if_false.address()).as_pointer(if_true.dtype)


def generate_product(kernel: Product, module: Module) -> None:
    entry, tile = Entry(module), Tile.of(module.target, kernel.dtype)
    function = entry.function
    a, b, c, addend, room = (entry.pointer(position, kernel.dtype) for position in range(5))
    sizes = ProductSizes(*(entry.sizes[position] for position in range(len(ProductSizes._fields))))

    def extent(split: Split, whole: Reg, scale: int = 1) -> tuple[Reg, Reg]:
        is_split = sizes.split.eq(split)
        return is_split.select(entry.begin * scale, 0), is_split.select((entry.end * scale).minimum(whole), whole)

    first_row, end_row = extent(Split.ROWS, sizes.batches * sizes.rows)
    first_depth, end_depth = extent(Split.DEPTH, sizes.depth)
    first_column, end_column = extent(Split.PANELS, sizes.columns, tile.columns)
    following, packs_a = function.variable(first_row), sizes.packs_a.ne(0)
    with function.repeat() as leave:
        start = following.get()
        batch, row = start // sizes.rows, start % sizes.rows
        outer, inner = batch // sizes.inner_batches, batch % sizes.inner_batches
        rows = (end_row - start).minimum(sizes.rows - row).minimum(ROW_BLOCK)
        a_rows = a + (outer * sizes.a_outer_batch + inner * sizes.a_inner_batch + row * sizes.a_row)
        b_matrix, c_rows = b + (outer * sizes.b_outer_batch + inner * sizes.b_inner_batch), c + start * sizes.columns
        with function.loop(first_depth, end_depth, DEPTH_BLOCK) as level:
            depth, a_block = (end_depth - level).minimum(DEPTH_BLOCK), a_rows + level * sizes.a_depth
            with function.when(packs_a), function.loop(0, depth) as step:
                source, target = a_block + step * sizes.a_depth, room + step * A_BLOCK_STRIDE
                each_vector(
                    function, 0, rows, tile.lanes, lambda at, lanes: (target + at).store(lanes.load(source + at))
                )
            is_first = level.eq(first_depth)
            block = _Block(
                _pick(packs_a, room, a_block),
                sizes.a_row,
                packs_a.select(A_BLOCK_STRIDE, sizes.a_depth),
                rows,
                depth,
                sizes.b_depth,
                sizes.columns,
                ~is_first | sizes.has_addend.ne(0),
                is_first.select(sizes.addend_row, sizes.columns),
            )
            so_far = _pick(is_first, addend + start * sizes.addend_row, c_rows)
            with function.loop(first_column, end_column, tile.columns) as column:
                panel = b_matrix + (column // tile.columns * sizes.b_panel + level * sizes.b_depth)
                _panel(function, block, tile, end_column - column, panel, c_rows + column, so_far + column)
        following.set(start + rows)
        leave.when(start + rows >= end_row)


class PackSizes(NamedTuple, Generic[T]):
    columns: T
    depth: T
    stride: T
    """Of the source, along its axis that isn't contiguous."""
    panel: T
    panels: T
    inner_batches: T
    outer_batch: T
    inner_batch: T


class Pack(NamedTuple):
    """Copies B into panels one tile wide. Its rows are B's rows, or if it transposes, the panels of all batches."""

    dtype: DType
    transposes: bool

    def __str__(self) -> str:
        return "pack transposed" if self.transposes else "pack"


def generate_pack(kernel: Pack, module: Module) -> None:
    entry, tile = Entry(module), Tile.of(module.target, kernel.dtype)
    function, width = entry.function, tile.lanes
    source, packed = entry.pointer(0, kernel.dtype), entry.pointer(1, kernel.dtype)
    sizes = PackSizes(*(entry.sizes[position] for position in range(len(PackSizes._fields))))
    with function.loop(entry.begin, entry.end) as row:
        if not kernel.transposes:

            def copy(column: Reg, lanes: Lanes) -> None:
                target = packed + (
                    column // tile.columns * sizes.panel + row * tile.columns + (column & (tile.columns - 1))
                )
                target.store(lanes.load(source + row * sizes.stride + column))

            each_vector(function, 0, sizes.columns, width, copy)
            return
        batch, first = row // sizes.panels, row % sizes.panels * tile.columns
        matrix = source + (
            batch // sizes.inner_batches * sizes.outer_batch + batch % sizes.inner_batches * sizes.inner_batch
        )
        with function.loop(0, (sizes.columns - first).minimum(tile.columns), width) as column:
            lines = [
                matrix + (first + column + lane).minimum(sizes.columns - 1) * sizes.stride for lane in range(width)
            ]

            def copy_square(level: Reg, lanes: Lanes) -> None:
                target = packed + (row * sizes.panel + level * tile.columns + column)
                for step, vector in enumerate(transpose([lanes.load(line + level) for line in lines])):
                    (target + step * tile.columns).store(vector)

            each_vector(function, 0, sizes.depth, width, copy_square)

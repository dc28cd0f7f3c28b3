"""Generates the register-tiled matrix product, and the kernels that pack its second operand. All sizes are run-time."""

from __future__ import annotations

import enum
from typing import Generic, NamedTuple, TypeVar

from hotloop.backends.cpu.builder import Function, Module, Operand, Pointer, Reg, Variable
from hotloop.backends.cpu.target import Target
from hotloop.backends.cpu.vectors import Entry, Lanes, each_vector, transpose
from hotloop.ir.dtypes import DType

T = TypeVar("T")

DEPTH_BLOCK = 256
"""A panel of B this deep stays in the first-level cache while the rows of A pass by."""
ROW_BLOCK = 128
A_BLOCK_STRIDE = ROW_BLOCK + 16
"""Not a power of two, so that a packed block of A spreads over all cache sets."""
_ROWS_AHEAD = 8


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
    packs_b: T
    """Each panel is then copied just before its use, from a B whose columns are `b_column` apart."""
    b_column: T


class Product(NamedTuple):
    """Its pointers are A, B, C, the addend and room for a panel of B followed by a block of A."""

    dtype: DType

    def __str__(self) -> str:
        return "matmul"


class _Strip(NamedTuple, Generic[T]):
    """Some rows of A against one panel of B. The pointers are at the first row, and a null addend is none."""

    a: T
    b: T
    c: T
    addend: T
    rows: T
    depth: T
    width: T
    a_row: T
    a_depth: T
    b_depth: T
    c_row: T
    addend_row: T


def _strip_function(module: Module, dtype: DType, tile: Tile, is_exact: bool) -> Function:
    """Covers a strip with tiles. A tile one vector wide is masked to the strip's width.

    Unless the tiles fit exactly, rows past the strip's end repeat its last row, and store the same values again.
    """
    function = module.function(f"tiles_{tile.rows}x{tile.vectors}", len(_Strip._fields), exported=False)
    strip = _Strip(*function.parameters)
    lanes = Lanes.first(function, tile.lanes, strip.width) if tile.vectors == 1 else Lanes(tile.lanes, tile.lanes)
    columns = [vector * tile.lanes for vector in range(tile.vectors)]
    a_step, b_step = strip.a_depth * dtype.itemsize, strip.b_depth * dtype.itemsize
    b_end = strip.b + strip.depth * b_step
    with function.loop(0, strip.rows, tile.rows) as first:
        rows = [row if is_exact or not row else (strip.rows - 1 - first).minimum(row) for row in range(tile.rows)]
        a, c, addend = (
            start + first * stride * dtype.itemsize
            for start, stride in ((strip.a, strip.a_row), (strip.c, strip.c_row), (strip.addend, strip.addend_row))
        )
        a_offsets = [(strip.a_row * row).opaque() if position else 0 for position, row in enumerate(rows)]
        sums = [[Variable(function.constant(0, dtype, tile.lanes)) for _ in columns] for _ in rows]
        a_address, b_address = function.variable(a), function.variable(strip.b)
        with function.repeat() as leave:
            a_at, b_at = a_address.get(), b_address.get()
            b_row = [lanes.load(b_at.as_pointer(dtype) + column) for column in columns]
            for offset, row_sums in zip(a_offsets, sums, strict=True):
                element = a_at.as_pointer(dtype)[offset].splat(tile.lanes)
                for vector, total in zip(b_row, row_sums, strict=True):
                    total.set(element.fma(vector, total.get()))
            a_address.set((a_at + a_step).opaque())
            b_address.set(b_next := (b_at + b_step).opaque())
            leave.when(b_next.eq(b_end))
        with function.when(strip.addend.ne(0)):
            for row, row_sums in zip(rows, sums, strict=True):
                for column, total in zip(columns, row_sums, strict=True):
                    total.set(total.get() + lanes.load(addend.as_pointer(dtype) + strip.addend_row * row + column))
        targets = [c.as_pointer(dtype) + strip.c_row * row + column for row in rows for column in columns]
        lanes.store_each(list(zip(targets, [total.get() for row_sums in sums for total in row_sums], strict=True)))
    return function


def _panel_function(module: Module, dtype: DType, tile: Tile) -> Function:
    short_rows = 4
    tall = _strip_function(module, dtype, tile, is_exact=True)
    short = _strip_function(module, dtype, tile._replace(rows=short_rows), is_exact=False)
    narrow = _strip_function(module, dtype, Tile(8, 1, tile.lanes), is_exact=False)
    function = module.function("panel", len(_Strip._fields), exported=False)
    strip = _Strip(*function.parameters)

    def moved(rows: Operand, columns: Operand) -> _Strip[Reg]:
        addend = strip.addend + (strip.addend_row * rows + columns) * dtype.itemsize
        return strip._replace(
            a=strip.a + strip.a_row * rows * dtype.itemsize,
            b=strip.b + columns * dtype.itemsize,
            c=strip.c + (strip.c_row * rows + columns) * dtype.itemsize,
            addend=strip.addend.eq(0).select(0, addend),
        )

    with function.when(strip.width >= tile.columns):
        # Tall tiles, leaving a remainder that short ones cover with the least waste.
        count, left = strip.rows // tile.rows, strip.rows % tile.rows
        borrows = (count > 0) & (left > 0) & (left + tile.rows <= 2 * short_rows)
        tall_rows = (count - borrows.to(count.dtype)) * tile.rows
        function.invoke(tall, *strip._replace(rows=tall_rows))
        function.invoke(short, *moved(tall_rows, 0)._replace(rows=strip.rows - tall_rows))
        function.give()
    with function.loop(0, strip.width, tile.lanes) as column:
        function.invoke(narrow, *moved(0, column)._replace(width=(strip.width - column).minimum(tile.lanes)))
    return function


def _copy_row(source: Pointer, target: Pointer, length: Reg, width: int, ahead: Reg) -> None:
    """The target has room for whole vectors. The hardware can't foresee distant rows, so a later one is prefetched."""

    def copy(column: Reg, lanes: Lanes) -> None:
        (source + column + ahead).prefetch()
        (target + column).store(lanes.load(source + column))

    each_vector(source.function, 0, length, width, copy)


def _pack_function(module: Module, dtype: DType, tile: Tile) -> Function:
    """Copies a panel, one of whose strides is 1, to rows one tile wide, padding its depth to whole vectors."""
    function = module.function("pack_panel", 6, exported=False)
    _, depth_stride, column_stride, depth, width, _ = function.parameters
    source, target = function.parameters[0].as_pointer(dtype), function.parameters[5].as_pointer(dtype)
    with function.when(column_stride.eq(1)), function.loop(0, depth) as level:
        _copy_row(
            source + level * depth_stride, target + level * tile.columns, width, tile.lanes, depth_stride * _ROWS_AHEAD
        )
    with function.when(column_stride.ne(1)), function.loop(0, width, tile.lanes) as column:
        lines = [source + (column + lane).minimum(width - 1) * column_stride for lane in range(tile.lanes)]

        def copy_square(level: Reg, lanes: Lanes) -> None:
            for step, vector in enumerate(transpose([lanes.load(line + level) for line in lines])):
                (target + (level * tile.columns + column) + step * tile.columns).store(vector)

        each_vector(function, 0, depth, tile.lanes, copy_square)
    return function


def generate_product(kernel: Product, module: Module) -> None:
    entry, tile = Entry(module), Tile.of(module.target, kernel.dtype)
    function = entry.function
    multiply_panel, pack_panel = _panel_function(module, kernel.dtype, tile), _pack_function(module, kernel.dtype, tile)
    a, b, c, addend, room = (entry.pointer(position, kernel.dtype) for position in range(5))
    b_room, room = room, room + DEPTH_BLOCK * tile.columns
    sizes = ProductSizes(*(entry.sizes[position] for position in range(len(ProductSizes._fields))))

    def extent(split: Split, whole: Reg, scale: int = 1) -> tuple[Reg, Reg]:
        is_split = sizes.split.eq(split)
        return is_split.select(entry.begin * scale, 0), is_split.select((entry.end * scale).minimum(whole), whole)

    first_row, end_row = extent(Split.ROWS, sizes.batches * sizes.rows)
    first_depth, end_depth = extent(Split.DEPTH, sizes.depth)
    first_column, end_column = extent(Split.PANELS, sizes.columns, tile.columns)
    following, packs_a, packs_b = function.variable(first_row), sizes.packs_a.ne(0), sizes.packs_b.ne(0)
    # A transposed A takes a cache line per level, as B does, and the two have to fit together.
    depth_block = sizes.a_depth.eq(1).select(DEPTH_BLOCK, DEPTH_BLOCK // 2)
    with function.repeat() as leave:
        start = following.get()
        batch, row = start // sizes.rows, start % sizes.rows
        outer, inner = batch // sizes.inner_batches, batch % sizes.inner_batches
        rows = (end_row - start).minimum(sizes.rows - row).minimum(ROW_BLOCK)
        a_rows = a + (outer * sizes.a_outer_batch + inner * sizes.a_inner_batch + row * sizes.a_row)
        b_matrix, c_rows = b + (outer * sizes.b_outer_batch + inner * sizes.b_inner_batch), c + start * sizes.columns
        with function.loop(first_depth, end_depth, depth_block) as level:
            depth, a_block = (end_depth - level).minimum(depth_block), a_rows + level * sizes.a_depth
            with function.when(packs_a), function.loop(0, depth) as step:
                source, target = a_block + step * sizes.a_depth, room + step * A_BLOCK_STRIDE
                _copy_row(source, target, rows, tile.lanes, sizes.a_depth * _ROWS_AHEAD)
            is_first = level.eq(first_depth)
            given = sizes.has_addend.ne(0).select((addend + start * sizes.addend_row).address(), 0)
            so_far = is_first.select(given, c_rows.address())
            with function.loop(first_column, end_column, tile.columns) as column:
                panel = b_matrix + (column // tile.columns * sizes.b_panel + level * sizes.b_depth)
                width = (end_column - column).minimum(tile.columns)
                with function.when(packs_b):
                    function.invoke(pack_panel, panel, sizes.b_depth, sizes.b_column, depth, width, b_room)
                strip = _Strip[Operand](
                    a=packs_a.select(room.address(), a_block.address()),
                    b=packs_b.select(b_room.address(), panel.address()),
                    c=(c_rows + column).address(),
                    addend=so_far.eq(0).select(0, so_far + column * kernel.dtype.itemsize),
                    rows=rows,
                    depth=depth,
                    width=width,
                    a_row=sizes.a_row,
                    a_depth=packs_a.select(A_BLOCK_STRIDE, sizes.a_depth),
                    b_depth=packs_b.select(tile.columns, sizes.b_depth),
                    c_row=sizes.columns,
                    addend_row=is_first.select(sizes.addend_row, sizes.columns),
                )
                function.invoke(multiply_panel, *strip)
        following.set(start + rows)
        leave.when(start + rows >= end_row)


class PackSizes(NamedTuple, Generic[T]):
    columns: T
    depth: T
    depth_stride: T
    column_stride: T
    panel: T


class Pack(NamedTuple):
    """Copies all of a matrix B into panels. Its range is B's rows if those are contiguous, and otherwise the panels."""

    dtype: DType

    def __str__(self) -> str:
        return "pack"


def generate_pack(kernel: Pack, module: Module) -> None:
    entry, tile = Entry(module), Tile.of(module.target, kernel.dtype)
    source, packed = entry.pointer(0, kernel.dtype), entry.pointer(1, kernel.dtype)
    sizes = PackSizes(*(entry.sizes[position] for position in range(len(PackSizes._fields))))
    pack_panel = _pack_function(module, kernel.dtype, tile)
    by_rows = sizes.column_stride.eq(1)
    top, bottom = by_rows.select(entry.begin, 0), by_rows.select(entry.end, sizes.depth)
    left, right = by_rows.select(0, entry.begin * tile.columns), by_rows.select(sizes.columns, entry.end * tile.columns)
    with entry.function.loop(left, right, tile.columns) as column:
        corner = source + (top * sizes.depth_stride + column * sizes.column_stride)
        target = packed + (column // tile.columns * sizes.panel + top * tile.columns)
        width = (sizes.columns - column).minimum(tile.columns)
        entry.function.invoke(pack_panel, corner, sizes.depth_stride, sizes.column_stride, bottom - top, width, target)

"""Attention and its gradients, a tile of scores at a time. The scores are never stored.

Forward, a group takes some queries through the keys, and rescales its sums whenever a query meets a larger score. It
leaves each query a shift and a factor, with which `exp(score - shift) * factor` is a weight. Backward, one kernel takes
queries through the keys and another takes keys through the queries, so each gradient has one writer.
"""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from hotloop.backends.gpu.attention_tiles import Tiles
from hotloop.backends.gpu.elementwise import cast, literal
from hotloop.backends.gpu.matmul_kernel import SIDE
from hotloop.backends.gpu.prelude import GROUP_SIZE
from hotloop.backends.gpu.source import Source, type_name
from hotloop.ir.dtypes import DType, bool_, float32, float64, uint64
from hotloop.ir.random import GAMMA, MIXING_ROUNDS
from hotloop.ir.sizes import Size

_GIVEN = ("query", "key", "value", "mask")


class Pass(enum.Enum):
    """The matrices that a kernel reads, and those that it writes. A shift, a factor and a mean have one column."""

    FORWARD = _GIVEN, ("result", "shift", "factor")
    BY_QUERIES = (*_GIVEN, "gradient", "result", "shift", "factor"), ("by_query", "mean")
    BY_KEYS = (*_GIVEN, "gradient", "shift", "factor", "mean"), ("by_key", "by_value")

    def __init__(self, reads: tuple[str, ...], writes: tuple[str, ...]) -> None:
        self.reads, self.writes = reads, writes


class TiledAttention(NamedTuple):
    """Pointers: the matrices, the scale, and dropout's start, its probability and one less that.

    Sizes: `AttentionSizes`, the lengths of the batch axes, and each matrix's strides for parts, those axes and rows.
    """

    role: Pass
    dtype: DType
    stored: tuple[DType, ...]
    """Of the matrices that it reads. 16-bit floats are widened as they are read."""
    batch_axes: int
    drops: bool
    own: int
    other: int
    """The rows that a group keeps, and those that it meets at a time: queries and keys, or the reverse."""
    key_width: int
    value_width: int
    """The columns of a result that a group sums. A wider result has a group for each slab of so many."""

    def __str__(self) -> str:
        what = {Pass.FORWARD: "", Pass.BY_QUERIES: ", backward to queries", Pass.BY_KEYS: ", backward to keys"}
        return f"attention{what[self.role]} in tiles of {self.own} x {self.other}"


class AttentionSizes(NamedTuple):
    queries: Size
    keys: Size
    depth: Size
    value_depth: Size
    causal: Size
    masked: Size
    mask_step: Size
    """From one key to the next."""
    slabs: Size
    batches: Size
    is_part: Size
    """Whether the rows that a group would meet are cut into parts, each with a group and results of its own."""
    part_length: Size


class JoinParts(NamedTuple):
    """Finishes a forward pass in parts, which leaves sums of values, the largest score, and the sum of exponentials.

    Pointers: those three, then the result, the shift and the factor. Sizes: parts, rows, columns, and whether masked.
    """

    dtype: DType

    def __str__(self) -> str:
        return "attention, joining its parts"


def _shift_for(source: Source, largest: str, dtype: DType) -> str:
    """A query that has seen nothing yet has no score to subtract."""
    return f"({largest} == {literal(source, -math.inf, dtype)} ? 0 : {largest})"


def _factor_for(total: str) -> str:
    return f"(masked && {total} == 0 ? 0 : 1 / {total})"


class _Generator:
    def __init__(self, kernel: TiledAttention) -> None:
        self.kernel, self.matrices = kernel, kernel.role.reads + kernel.role.writes
        self.source = Source(len(self.matrices) + 1 + 3 * kernel.drops)
        self.stored = dict(zip(kernel.role.reads, kernel.stored, strict=True))
        widest = max(kernel.key_width, kernel.value_width)
        self.tiles = Tiles(self.source, kernel.dtype, self.stored, kernel.own, kernel.other, widest)
        self.type, self.lowest = self.tiles.type, literal(self.source, -math.inf, kernel.dtype)
        self.owns_keys = kernel.role is Pass.BY_KEYS
        self.query, self.key = ("other", "own") if self.owns_keys else ("own", "other")
        """The names of a query's and a key's positions in the tile."""

    def _locate(self) -> None:
        """Groups that are neighbours read the same rows, and under a causal mask the longest go first."""
        source, kernel, axes = self.source, self.kernel, self.kernel.batch_axes
        owned, met = ("keys", "queries") if self.owns_keys else ("queries", "keys")
        source.sizes(AttentionSizes._fields)
        source.line(
            f"const uint32 tiles = ({owned} + {kernel.own - 1}) / {kernel.own}, band = (uint32)GROUP / (uint32)slabs;",
            "const int slab = (uint32)GROUP % (uint32)slabs;",
            "const uint32 matrix = band / tiles, batch = matrix % (uint32)batches, part = matrix / (uint32)batches;",
            f"const int64 own_first = (int64)({'' if self.owns_keys else 'tiles - 1 - '}band % tiles) * {kernel.own};",
            f"const int own_count = LEAST({owned} - own_first, {kernel.own});",
            f"int64 begin = part * part_length, end = LEAST({met}, begin + part_length);",
            "if (causal) begin = MOST(begin, own_first);"
            if self.owns_keys
            else "if (causal) end = LEAST(end, own_first + own_count);",
            "uint32 rest = batch;",
        )
        first = len(AttentionSizes._fields)
        for axis in reversed(range(axes)):
            length = f"(uint32){source.size(first + axis)}"
            source.line(f"const uint32 index{axis} = rest % {length};", f"rest /= {length};")
        indices = ["part", *(f"index{axis}" for axis in range(axes))]
        for position, name in enumerate(self.matrices):
            strides = first + axes + position * (axes + 2)
            source.pointer(name, position, self.stored.get(name, kernel.dtype))
            source.sizes([f"{name}_stride"], strides + axes + 1)
            source.line(f"{name} += {' + '.join(f'{x} * {source.size(n)}' for n, x in enumerate(indices, strides))};")

    def _number(self, name: str, position: int, stored: DType, dtype: DType) -> None:
        self.source.pointer(f"given_{name}", len(self.matrices) + position, stored)
        self.source.line(f"const {type_name(dtype)} {name} = {cast(self.source, f'given_{name}[0]', stored, dtype)};")

    def _read_numbers(self) -> None:
        self._number("scale", 0, float64, self.kernel.dtype)
        if self.kernel.drops:
            self._number("draw", 1, uint64, uint64)
            self._number("probability", 2, float64, float32)
            self._number("kept", 3, float64, self.kernel.dtype)
            self.source.line(f"const {self.type} boost = 1 / kept;")

    def _dropout(self) -> str:
        """What a weight is multiplied by, from the draw of `ir.random` at its position among all of them."""
        if not self.kernel.drops:
            return "1"
        mixing = "".join(f"a = (a ^ a >> {shift}) * {factor:#x}UL; " for shift, factor in MIXING_ROUNDS)
        body = f"{mixing}return (float)(int)(a >> 40) * {2.0**-24}f < b;"
        is_dropped = self.source.function("is_dropped", bool_, [uint64, float32], body)
        position = f"(batch * queries + {self.query}_first + {self.query}) * keys + {self.key}_first + {self.key}"
        return f"({is_dropped}((uint64)({position} + 1) * {GAMMA:#x}UL + draw, probability) ? 0 : boost)"

    @property
    def _is_seen(self) -> str:
        return f"own < own_count && other < other_count && {self.key} - {self.query} <= reach"

    def _add_mask(self) -> None:
        source, tiles = self.source, self.tiles
        down, across = ("mask_step", "mask_stride") if self.owns_keys else ("mask_stride", "mask_step")
        corner = f"(own_first + y * {tiles.height}) * {down} + (other_first + x) * {across}"
        source.line(f"GLOBAL const {type_name(self.stored['mask'])}* corner = mask + {corner};")
        with tiles.each_own(), tiles.each_other():
            element = tiles.widened("mask", f"corner[i * {down} + j * {SIDE} * {across}]")
            source.line(f"if ({self._is_seen}) scores[i][j] += {element};")

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[None]:
        """Gives the tile's `scores`. A key may be at most `reach` further into the tile than a query that sees it."""
        source, tiles, query, key = self.source, self.tiles, self.query, self.key
        size, beyond = self.kernel.other, self.kernel.own + self.kernel.other
        with source.block(f"for (int64 other_first = begin; other_first < end; other_first += {size})"):
            source.line(
                f"const int other_count = LEAST(end - other_first, {size});",
                f"const int reach = causal ? LEAST({query}_first - {key}_first, {beyond}) : {beyond};",
            )
            tiles.multiply("scores", *(("key", "query") if self.owns_keys else ("query", "key")), "depth")
            with tiles.each_own(), tiles.each_other():
                source.line(f"scores[i][j] = {self._is_seen} ? scores[i][j] * scale : {self.lowest};")
            with source.block("if (masked)"):
                self._add_mask()
            yield

    def _store_for_queries(self, **values: str) -> None:
        with self.tiles.each_own(), self.source.block("if (own < own_count && x == 0 && slab == 0)"):
            self.source.line(*(f"{name}[(own_first + own) * {name}_stride] = {x};" for name, x in values.items()))

    def _forward(self) -> None:
        source, tiles, width = self.source, self.tiles, self.kernel.value_width
        tiles.declare_sums("result", width)
        # Each thread totals its own keys, so only the largest score is exchanged in every tile.
        source.line(f"{self.type} largest[{tiles.height}], peak[{tiles.height}], total[{tiles.height}] = {{0}};")
        with tiles.each_own():
            source.line(f"largest[i] = peak[i] = {self.lowest};")
        with self._each_tile():
            with tiles.each_own(), tiles.each_other():
                source.line("peak[i] = MOST(scores[i][j], peak[i]);")
            tiles.combine("peak", "MOST(a, b)")
            with tiles.each_own():
                source.line(
                    f"const {self.type} less = {_shift_for(source, 'peak[i]', self.kernel.dtype)};",
                    f"const {self.type} decay = exp(largest[i] - less);",
                    "largest[i] = peak[i];",
                    "total[i] *= decay;",
                )
                with tiles.each_column(width):
                    source.line("result_sums[i][c] *= decay;")
                with tiles.each_other():
                    source.line(
                        f"const {self.type} term = exp(scores[i][j] - less);",
                        "total[i] += term;",
                        f"scores[i][j] = term * {self._dropout()};",
                    )
            tiles.accumulate("result", "scores", "value", "value_depth", width)
        tiles.combine("total", "a + b")
        with source.block("if (!is_part)"), tiles.each_own():
            source.line(
                f"largest[i] = {_shift_for(source, 'largest[i]', self.kernel.dtype)};",
                f"total[i] = {_factor_for('total[i]')};",
            )
        tiles.store_sums("result", "(is_part ? 1 : total[i])", "value_depth", width)
        self._store_for_queries(shift="largest[i]", factor="total[i]")

    def _read_for_queries(self, *names: str) -> None:
        """Declares `shifts`, `factors` or `means`, for the thread's queries."""
        tiles, query = self.tiles, self.query
        count, index = (tiles.breadth, "j") if self.owns_keys else (tiles.height, "i")
        self.source.line(*(f"{self.type} {name}s[{count}];" for name in names))
        with tiles.each_other() if self.owns_keys else tiles.each_own():
            row = f"({query}_first + LEAST({query}, {query}_count - 1))"
            self.source.line(*(f"{name}s[{index}] = {name}[{row} * {name}_stride];" for name in names))

    def _differentiate_tile(self) -> None:
        """Turns `scores` into the weights that were kept, and gives the scores' gradients as `slopes`."""
        tiles, n = self.tiles, "j" if self.owns_keys else "i"
        tiles.multiply("slopes", *(("value", "gradient") if self.owns_keys else ("gradient", "value")), "value_depth")
        if self.owns_keys:
            self._read_for_queries("shift", "factor", "mean")
        with tiles.each_own(), tiles.each_other():
            self.source.line(
                f"const bool is_seen = {self._is_seen};",
                f"const {self.type} weight = exp(scores[i][j] - shifts[{n}]) * factors[{n}], keep = {self._dropout()};",
                f"slopes[i][j] = is_seen ? weight * (slopes[i][j] * keep - means[{n}]) : 0;",
                "scores[i][j] = is_seen ? weight * keep : 0;",
            )

    def _by_queries(self) -> None:
        tiles, width = self.tiles, self.kernel.key_width
        # This is the weighted mean of a query's slopes. Where one key has all the weight, the two cancel exactly.
        tiles.multiply_own("means", "gradient", "result", "value_depth")
        with self.source.block("if (part == 0)"):
            self._store_for_queries(mean="means[i]")
        self._read_for_queries("shift", "factor")
        tiles.declare_sums("by_query", width)
        with self._each_tile():
            self._differentiate_tile()
            tiles.accumulate("by_query", "slopes", "key", "depth", width)
        tiles.store_sums("by_query", "scale", "depth", width)

    def _by_keys(self) -> None:
        tiles, key_width, value_width = self.tiles, self.kernel.key_width, self.kernel.value_width
        tiles.declare_sums("by_key", key_width)
        tiles.declare_sums("by_value", value_width)
        with self._each_tile():
            self._differentiate_tile()
            tiles.accumulate("by_value", "scores", "gradient", "value_depth", value_width)
            tiles.accumulate("by_key", "slopes", "query", "depth", key_width)
        tiles.store_sums("by_key", "scale", "depth", key_width)
        tiles.store_sums("by_value", "1", "value_depth", value_width)

    def generate(self) -> Source:
        self._locate()
        self._read_numbers()
        {Pass.FORWARD: self._forward, Pass.BY_QUERIES: self._by_queries, Pass.BY_KEYS: self._by_keys}[
            self.kernel.role
        ]()
        return self.source


def generate_attention(kernel: TiledAttention) -> Source:
    return _Generator(kernel).generate()


def generate_join(kernel: JoinParts) -> Source:
    source, type = Source(6), type_name(kernel.dtype)
    source.sizes(["parts", "rows", "columns", "masked"])
    for position, name in enumerate(("sums", "peaks", "totals", "result", "shift", "factor")):
        source.pointer(name, position, kernel.dtype)
    each_part = "for (int64 part = 0; part < parts; ++part)"
    source.line(
        f"const int64 element = GROUP * {GROUP_SIZE} + THREAD, row = element / columns;",
        "if (row >= rows) return;",
        f"{type} largest = peaks[row], total = 0, sum = 0;",
        f"{each_part} largest = MOST(peaks[part * rows + row], largest);",
        f"const {type} less = {_shift_for(source, 'largest', kernel.dtype)};",
    )
    with source.block(each_part):
        source.line(
            f"const {type} decay = exp(peaks[part * rows + row] - less);",
            "total = fma(totals[part * rows + row], decay, total);",
            "sum = fma(sums[part * rows * columns + element], decay, sum);",
        )
    source.line(
        f"const {type} reciprocal = {_factor_for('total')};",
        "result[element] = sum * reciprocal;",
        "if (element == row * columns) { shift[row] = less; factor[row] = reciprocal; }",
    )
    return source

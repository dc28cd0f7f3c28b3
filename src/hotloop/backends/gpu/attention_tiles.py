"""The products that attention's kernels are made of, through shared memory.

A group owns the rows from `own_first` on, and meets the others a tile at a time, from `other_first` on; `own_count` and
`other_count` of them exist. Its threads are a square. Thread (y, x) has neighbouring rows of its own, and every
sixteenth of the others, so the threads that share a row are neighbours. All the arrays fit in the 32 KiB that OpenCL
promises.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hotloop.backends.gpu.elementwise import cast
from hotloop.backends.gpu.matmul_kernel import SIDE
from hotloop.backends.gpu.prelude import GROUP_SIZE
from hotloop.backends.gpu.source import Source, type_name
from hotloop.ir.dtypes import DType

_STEP = 16
"""How much of a product's depth is in shared memory at a time."""
_VECTOR = 4
"""Rows are padded by this much, so that neighbours read vectors from different banks."""
_PITCH = _STEP + _VECTOR


class _Piece(NamedTuple):
    """A rectangle of a matrix, and where it goes in the array `stage`. What lies beyond the matrix is zero."""

    matrix: str
    height: int
    width: int
    place: int
    pitch: int
    corner: str
    rows_left: str
    columns_left: str
    """These three are expressions in `step`, the position along the product's depth."""

    @property
    def loads(self) -> int:
        return self.height * self.width // GROUP_SIZE


class Tiles:
    def __init__(
        self, source: Source, dtype: DType, stored: Mapping[str, DType], own: int, other: int, widest: int
    ) -> None:
        self._source, self._dtype, self._stored, self._own, self._other = source, dtype, stored, own, other
        self.type, self.height, self.breadth = type_name(dtype), own // SIDE, other // SIDE
        source.shared("stage", dtype, max((own + max(own, other)) * _PITCH, _STEP * (widest | SIDE)))
        source.shared("weights", dtype, own * (other + _VECTOR))
        source.line(f"const int y = THREAD / {SIDE}, x = THREAD % {SIDE};")

    @contextlib.contextmanager
    def each_own(self) -> Iterator[None]:
        with self._source.unrolled("i", self.height):
            self._source.line(f"const int own = y * {self.height} + i;")
            yield

    @contextlib.contextmanager
    def each_other(self) -> Iterator[None]:
        with self._source.unrolled("j", self.breadth):
            self._source.line(f"const int other = x + j * {SIDE};")
            yield

    @contextlib.contextmanager
    def each_column(self, width: int) -> Iterator[None]:
        """A thread's columns of a result come in runs that it can read as vectors."""
        run = math.gcd(width // SIDE, _VECTOR)
        with self._source.unrolled("c", width // SIDE):
            self._source.line(f"const int column = (c / {run} * {SIDE} + x) * {run} + c % {run};")
            yield

    def widened(self, matrix: str, element: str) -> str:
        return cast(self._source, element, self._stored[matrix], self._dtype)

    @contextlib.contextmanager
    def _each_load(self, piece: _Piece) -> Iterator[None]:
        with self._source.unrolled("n", piece.loads):
            across = piece.width // SIDE
            self._source.line(f"const int down = n / {across} * {SIDE}, across = n % {across} * {SIDE};")
            yield

    def _fetch(self, pieces: Sequence[_Piece], step: str) -> None:
        """A thread's elements lie at the same distances from its first as any other's, which spares registers."""
        source = self._source
        with source.block():
            source.line(f"const int step = {step};")
            for piece in pieces:
                name, type = piece.matrix, type_name(self._stored[piece.matrix])
                source.line(f"GLOBAL const {type}* {name}_at = {name} + {piece.corner} + y * {name}_stride + x;")
                with self._each_load(piece):
                    exists = f"down < {piece.rows_left} - y && across < {piece.columns_left} - x"
                    element = self.widened(name, f"{name}_at[down * {name}_stride + across]")
                    source.line(f"{name}_next[n] = {exists} ? {element} : 0;")

    @contextlib.contextmanager
    def _each_level(self, pieces: Sequence[_Piece], depth: str) -> Iterator[None]:
        source = self._source
        with source.block():
            source.line(*(f"{self.type} {piece.matrix}_next[{piece.loads}];" for piece in pieces))
            self._fetch(pieces, "0")
            # No depth is zero. Barriers in a loop that might be skipped take PoCL five times as long to compile.
            source.line("int at = 0;")
            with source.block("do"):
                source.line("BARRIER;")
                for piece in pieces:
                    with self._each_load(piece):
                        place = f"{piece.place} + (y + down) * {piece.pitch} + x + across"
                        source.line(f"stage[{place}] = {piece.matrix}_next[n];")
                source.line("BARRIER;")
                # The next step's loads are under way while this one multiplies.
                self._fetch(pieces, f"at + {_STEP}")
                # Unrolled further, the reads of shared memory would crowd the sums out of the registers.
                source.line("#pragma unroll 1")
                with (
                    source.block(f"for (int vector = 0; vector < {_STEP // _VECTOR}; ++vector)"),
                    source.unrolled("lane", _VECTOR),
                ):
                    source.line(f"const int level = vector * {_VECTOR} + lane;")
                    yield
            source.line(f"while ((at += {_STEP}) < {depth});")

    def _along_rows(self, matrix: str, side: str, depth: str, place: int) -> _Piece:
        height, corner = self._own if side == "own" else self._other, f"{side}_first * {matrix}_stride + step"
        return _Piece(matrix, height, _STEP, place * _PITCH, _PITCH, corner, f"{side}_count", f"{depth} - step")

    def _add_product(self, total: str, second_row: str) -> None:
        first, second = (f"stage[({row}) * {_PITCH} + level]" for row in ("own", f"{self._own} + {second_row}"))
        self._source.line(f"{total} = fma({first}, {second}, {total});")

    def multiply(self, name: str, own: str, other: str, depth: str) -> None:
        """Declare the products of the group's rows of one matrix with the tile's rows of another.

        The order of the terms never changes, so every kernel finds the same bits.
        """
        self._source.line(f"{self.type} {name}[{self.height}][{self.breadth}] = {{{{0}}}};")
        pieces = self._along_rows(own, "own", depth, 0), self._along_rows(other, "other", depth, self._own)
        with self._each_level(pieces, depth), self.each_own(), self.each_other():
            self._add_product(f"{name}[i][j]", "other")

    def multiply_own(self, name: str, first: str, second: str, depth: str) -> None:
        """Declare the product of each of the group's rows with the same row of another matrix, in the same order."""
        self._source.line(f"{self.type} {name}[{self.height}] = {{0}};")
        pieces = self._along_rows(first, "own", depth, 0), self._along_rows(second, "own", depth, self._own)
        with self._each_level(pieces, depth), self.each_own():
            self._add_product(f"{name}[i]", "own")

    def declare_sums(self, name: str, width: int) -> None:
        self._source.line(f"{self.type} {name}_sums[{self.height}][{width // SIDE}] = {{{{0}}}};")

    def accumulate(self, name: str, weights: str, matrix: str, depth: str, width: int) -> None:
        """Add the tile's rows of a matrix, times their weights, to the sums for the group's slab of columns."""
        source, pitch = self._source, self._other + _VECTOR
        source.line("BARRIER;")
        with self.each_own(), self.each_other():
            source.line(f"weights[own * {pitch} + other] = {weights}[i][j];")
        corner = f"(other_first + step) * {matrix}_stride + slab * {width}"
        # The two rows that a warp writes start in different halves of the banks.
        line = width | SIDE
        piece = _Piece(matrix, _STEP, width, 0, line, corner, "other_count - step", f"{depth} - slab * {width}")
        with self._each_level([piece], "other_count"), self.each_own(), self.each_column(width):
            total = f"{name}_sums[i][c]"
            source.line(f"{total} = fma(weights[own * {pitch} + at + level], stage[level * {line} + column], {total});")

    def store_sums(self, name: str, factor: str, depth: str, width: int) -> None:
        with self.each_own(), self.each_column(width):
            target = f"{name}[(own_first + own) * {name}_stride + slab * {width} + column]"
            with self._source.block(f"if (own < own_count && slab * {width} + column < {depth})"):
                self._source.line(f"{target} = {name}_sums[i][c] * {factor};")

    def combine(self, name: str, expression: str) -> None:
        """Fold a value for each own row, by an expression in `a` and `b`, over the threads that share the row."""
        source = self._source
        source.shared("exchange", self._dtype, self.height * GROUP_SIZE)
        source.line("BARRIER;")
        with self.each_own():
            source.line(f"exchange[i * {GROUP_SIZE} + THREAD] = {name}[i];")
        source.line("BARRIER;")
        with self.each_own(), source.unrolled("n", SIDE):
            source.line(
                f"const {self.type} a = {name}[i], b = exchange[i * {GROUP_SIZE} + y * {SIDE} + n];",
                f"{name}[i] = n ? {expression} : b;",
            )

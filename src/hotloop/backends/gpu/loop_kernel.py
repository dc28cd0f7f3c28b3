"""Generates the code of a fused loop. `loop_grid` says how it is spread over threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hotloop.backends.gpu.elementwise import apply, literal, parsed_literal
from hotloop.backends.gpu.loop_grid import GridLoop, GridSizes
from hotloop.backends.gpu.prelude import GROUP_SIZE
from hotloop.backends.gpu.source import Source, type_name
from hotloop.compiler.loops import COLUMN, Sink, Stream
from hotloop.compiler.tasks import Kind
from hotloop.ir.dtypes import DType, float64
from hotloop.ir.reductions import Reduction, sum_

_MOST_EXCHANGED = 8
"""Values that go through shared memory between the same two barriers."""


class _Accumulator(NamedTuple):
    name: str
    reduction: Reduction
    dtype: DType
    is_compensated: bool = False
    """Whether `lost_<name>` carries what one addition rounds off into the next, as in Kahan's summation."""


class _Generator:
    def __init__(self, kernel: GridLoop) -> None:
        self.kernel, self.loop, self.values = kernel, kernel.loop, kernel.loop.values
        self.source = Source(self.loop.pointer_count - 1)
        self.height = GROUP_SIZE // kernel.lanes
        self.streams = {x.source: x.dtype for x in self.values if isinstance(x.source, Stream)}
        self.streams |= {sink.stream: self.values[sink.value].dtype for sink in self.loop.sinks}
        self.known: dict[int, str] = {}
        """The values that are in scope, with their names."""
        self.partials: dict[Sink, _Accumulator] = {}

    def _size(self, position: int) -> str:
        return self.source.size(len(GridSizes._fields) + position)

    def _stream_size(self, stream: Stream, position: int) -> str:
        return self._size((stream.number + 1) * (3 + self.loop.outer_axes) + position)

    def _accumulator(
        self, name: str, reduction: Reduction, dtype: DType, is_long: bool, slots: int = 0
    ) -> _Accumulator:
        """A long sum is taken in float64, so that its error doesn't grow.

        It is compensated instead if its terms are float64 too, if the device has no float64, or if it has slots, for
        which wide arithmetic would be slow.
        """
        is_long = is_long and reduction is sum_ and dtype.is_float
        is_compensated = is_long and (dtype is float64 or slots > 0 or not self.kernel.has_float64)
        dtype = float64 if is_long and not is_compensated else dtype
        identity = literal(self.source, reduction.identity(dtype), dtype)
        start = f"[{slots}] = {{{', '.join([identity] * slots)}}}" if slots else f" = {identity}"
        self.source.line(*(f"{type_name(dtype)} {x}{start};" for x in [name] + [f"lost_{name}"] * is_compensated))
        return _Accumulator(name + "[slot]" * bool(slots), reduction, dtype, is_compensated)

    def _add(self, total: _Accumulator, term: str) -> None:
        if total.is_compensated:
            name = total.name
            return self.source.line(
                f"{{ const {type_name(total.dtype)} term = {term} + lost_{name}, rounded = {name} + term;",
                f"  lost_{name} = isinf(rounded) ? 0 : ({name} - rounded) + term; {name} = rounded; }}",
            )
        combined = apply(self.source, total.reduction.combine, total.dtype, [total.name, term], [total.dtype] * 2)
        self.source.line(f"{total.name} = {combined};")

    def _combine(self, totals: Sequence[_Accumulator], nearest: int, farthest: int) -> None:
        """Give every thread the total over those whose numbers differ from its own in the bits of the given range."""
        source = self.source
        for first in range(0, len(totals) if nearest < farthest else 0, _MOST_EXCHANGED):
            batch = [x._replace(is_compensated=False) for x in totals[first : first + _MOST_EXCHANGED]]
            source.line("#pragma unroll")
            with source.block(f"for (int far = {nearest}; far < LEAST({farthest}, WARP); far *= 2)"):
                for total in batch:
                    self._add(total, f"SHUFFLE({total.name}, far)")
            with source.block(f"for (int far = {nearest} < WARP ? WARP : {nearest}; far < {farthest}; far *= 2)"):
                rooms = [source.shared(f"room{n}_{x.dtype}", x.dtype, GROUP_SIZE) for n, x in enumerate(batch)]
                source.line("BARRIER;", *(f"{room}[THREAD] = {x.name};" for room, x in zip(rooms, batch)), "BARRIER;")
                for room, total in zip(rooms, batch):
                    self._add(total, f"{room}[THREAD ^ far]")

    def _element(self, stream: Stream, per_column: bool) -> str:
        offset = f"at{stream.number}" + (f" + column * across{stream.number}" if per_column else "")
        if stream.pointer is not None:
            return f"p{stream.number}[{offset}]"
        dtype = self.streams[stream]
        return f"COUNT_TO_DOUBLE({offset})" if dtype is float64 else f"({type_name(dtype)})({offset})"

    def _needs(self, roots: Sequence[int]) -> list[int]:
        """The values that are still to be computed for the roots, in order."""
        needed, frontier = set(), list(roots)
        while frontier:
            number = frontier.pop()
            if number not in needed and number not in self.known:
                needed.add(number)
                frontier += self.values[number].operands
        return sorted(needed)

    def _expression(self, number: int) -> str:
        source, dtype, operands, varies, _ = self.values[number]
        if isinstance(source, Stream):
            return self._element(source, bool(varies & COLUMN))
        if isinstance(source, str):
            return parsed_literal(self.source, source, dtype)
        dtypes = [self.values[operand].dtype for operand in operands]
        return apply(self.source, source, dtype, [self.known[operand] for operand in operands], dtypes)

    def _compute(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number not in self.known:
                self.source.line(
                    f"const {type_name(self.values[number].dtype)} v{number} = {self._expression(number)};"
                )
                self.known[number] = f"v{number}"

    def _start(self) -> None:
        source, kernel = self.source, self.kernel
        source.sizes(GridSizes._fields)
        source.line(f"const int64 columns = {self.loop.columns or self._size(0)};")
        if kernel.rows_are_neighbours:
            source.line(f"const int lane = THREAD / {self.height}, level = THREAD % {self.height};")
        else:
            source.line(f"const int lane = THREAD % {kernel.lanes}, level = THREAD / {kernel.lanes};")
        source.line(
            "const int64 chunk = tiles == 1 ? GROUP : GROUP / tiles, tile = GROUP - chunk * tiles;",
            "const int64 top = chunk * chunk_rows, bottom = LEAST(rows, top + chunk_rows);",
            "const int64 left = tile * tile_columns, right = LEAST(columns, left + tile_columns);",
        )
        for stream, dtype in self.streams.items():
            n = stream.number
            if stream.pointer is not None:
                source.pointer(f"p{n}", stream.pointer, dtype)
            down = self._stream_size(stream, 1) if stream.row_stride is None else stream.row_stride
            across = self._stream_size(stream, 2) if stream.column_stride is None else stream.column_stride
            origin = self._stream_size(stream, 0) if stream.pointer is None else 0
            source.line(f"const int64 down{n} = {down}, across{n} = {across}, origin{n} = {origin};")
            source.line(f"int64 at{n} = origin{n};")
        self._compute([number for number, value in enumerate(self.values) if not value.varies])
        for sink in self.loop.sinks:
            name, dtype = f"partial{sink.stream.number}", self.streams[sink.stream]
            if sink.reduction is not None and sink.kind is Kind.TOTAL:
                self.partials[sink] = self._accumulator(name, sink.reduction, dtype, True)
            elif sink.reduction is not None and kernel.is_one_sweep:
                self.partials[sink] = self._accumulator(name, sink.reduction, dtype, True, kernel.slots)

    def _locate_row(self) -> None:
        source, axes = self.source, self.loop.outer_axes
        source.line(
            "const bool is_live = first + level < bottom;", "const int64 row = LEAST(first + level, bottom - 1);"
        )
        if axes:
            source.line(f"int64 rest = row / {self._size(2)};", f"const int64 inner = row - rest * {self._size(2)};")
        for axis in range(axes - 1):
            length = self._size(3 + axis)
            source.line(f"const int64 outer{axis} = rest % {length};", f"rest /= {length};")
        for stream in self.streams:
            terms = [
                f"origin{stream.number}",
                f"{'inner' if stream.has_outer_strides else 'row'} * down{stream.number}",
            ]
            for axis in range(axes if stream.has_outer_strides else 0):
                terms.append(
                    f"{'rest' if axis == axes - 1 else f'outer{axis}'} * {self._stream_size(stream, 3 + axis)}"
                )
            source.line(f"at{stream.number} = {' + '.join(terms)};")

    def _sink(self, sink: Sink) -> None:
        value = self.known[sink.value]
        if sink in self.partials:
            self._add(self.partials[sink], value)
        elif sink.reduction is not None:
            partial, dtype = f"p{sink.stream.number}[chunk * columns + column]", self.streams[sink.stream]
            combined = apply(self.source, sink.reduction.combine, dtype, [partial, value], [dtype] * 2)
            self.source.line(f"{partial} = first == top ? {value} : {combined};")
        else:
            self.source.line(f"{self._element(sink.stream, sink.per_column)} = {value};")

    def _pass(self, stage: int, reductions: Sequence[int], sinks: Sequence[Sink]) -> None:
        source, kernel, values = self.source, self.kernel, self.values
        needs = self._needs([values[n].operands[0] for n in reductions] + [sink.value for sink in sinks])
        self._compute([n for n in needs if not values[n].varies & COLUMN])
        loads = [n for n in needs if values[n].varies & COLUMN and isinstance(values[n].source, Stream)]
        stashes = [n for n in needs if n in self.loop.stashes and kernel.is_one_sweep]
        arrays = {n: f"v{n}_{stage}[slot]" for n in loads + stashes}
        source.line(*(f"{type_name(values[n].dtype)} v{n}_{stage}[{kernel.slots}];" for n in arrays))
        totals = [
            self._accumulator(f"r{n}", values[n].source, values[n].dtype, not kernel.is_one_sweep) for n in reductions
        ]
        outside = dict(self.known)
        sweeps = f"for (int64 sweep = left + lane; is_live && sweep < right; sweep += {kernel.lanes * kernel.slots})"
        column = f"const int64 column = sweep + slot * {kernel.lanes};"
        with source.block("if (is_live)" if kernel.is_one_sweep else sweeps):
            source.line(*["const int64 sweep = left + lane;"] * kernel.is_one_sweep)
            with source.unrolled("slot", kernel.slots):
                source.line(column, *(f"if (column < right) {arrays[n]} = {self._expression(n)};" for n in loads))
            self.known.update({n: arrays[n] for n in loads})
            with source.unrolled("slot", kernel.slots):
                source.line(column)
                with source.block("if (column < right)"):
                    self._compute(needs)
                    source.line(*(f"{arrays[n]} = v{n};" for n in stashes))
                    for number, total in zip(reductions, totals):
                        self._add(total, self.known[values[number].operands[0]])
                    for sink in sinks:
                        self._sink(sink)
        self.known = outside | (arrays if kernel.is_one_sweep else {})
        self._combine(totals, *((self.height, GROUP_SIZE) if kernel.rows_are_neighbours else (1, kernel.lanes)))
        for number, total in zip(reductions, totals):
            source.line(f"const {type_name(values[number].dtype)} v{number} = {total.name};")
            self.known[number] = f"v{number}"

    def _store_partials(self) -> None:
        source, kernel = self.source, self.kernel
        totals = {sink: total for sink, total in self.partials.items() if sink.kind is Kind.TOTAL}
        self._combine(list(totals.values()), 1, GROUP_SIZE)
        source.line(*(f"if (THREAD == 0) p{sink.stream.number}[GROUP] = {x.name};" for sink, x in totals.items()))
        columns = {sink: total for sink, total in self.partials.items() if sink not in totals}
        slots = [x._replace(name=x.name.replace("slot", str(n))) for x in columns.values() for n in range(kernel.slots)]
        self._combine(slots, kernel.lanes, GROUP_SIZE)
        for sink, total in columns.items():
            with source.unrolled("slot", kernel.slots):
                source.line(
                    f"const int64 column = left + lane + slot * {kernel.lanes};",
                    f"if (!level && column < right) p{sink.stream.number}[chunk * columns + column] = {total.name};",
                )

    def generate(self) -> Source:
        source = self.source
        self._start()
        # Threads past the last row go on with a copy of it, because all of a group must reach each barrier.
        with source.block(f"for (int64 first = top; first < bottom; first += {self.height})"):
            self._locate_row()
            for stage, (reductions, sinks) in enumerate(self.loop.passes()):
                self._pass(stage, reductions, sinks)
            per_row = [sink for sink in self.loop.sinks if not sink.per_column]
            with source.block("if (is_live && lane == 0 && tile == 0)"):
                self._compute(self._needs([sink.value for sink in per_row]))
                for sink in per_row:
                    self._sink(sink)
        self._store_partials()
        return source


def generate_loop(kernel: GridLoop) -> Source:
    return _Generator(kernel).generate()

"""Turns each node of a graph into tasks on blocks of memory, through the kernel that the registry selects."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import cast

from hotloop.compiler.memory import Access, Block, Dims, Role, View, collapse, part_of
from hotloop.compiler.registry import Registry
from hotloop.compiler.sums import find_sums
from hotloop.compiler.tasks import Apply, Guard, HostCall, Kind, Statement, Step, Task, Term, Use
from hotloop.ir import movement
from hotloop.ir.contraction import matrix_product
from hotloop.ir.dtypes import DType, float32
from hotloop.ir.elementwise import add, astype
from hotloop.ir.graph import CONSTANT, IOTA, PARAMETER, RESULT, SIZE, Node, Op, live_nodes, reachable
from hotloop.ir.indexing import checked, fail_if
from hotloop.ir.reductions import Reduction
from hotloop.ir.sizes import Shape, Size, Symbol, hint, product, round_up, running_totals
from hotloop.ir.types import Type, normalize_axes
from hotloop.ir.updates import slices_to_copy
from hotloop.ir.windows import windows

_LARGEST_SINGLE_ROW = 1 << 14
"""A longer reduction to one value is cut into chunks, so that threads can share it."""
_FEWEST_ROWS_FOR_PARTIALS, _THIN = 32, 8
_MOST_SEPARATE_MATRICES = 8
"""So few tall matrices have their columns reduced one matrix at a time, so that threads can share the rows."""
_MOST_NESTED_JOINS = 2
"""With no limit, a tensor that grows by one piece after another would take quadratic time to lower."""
MOST_PREPARED_BYTES = 128 << 20
"""Prepared weights are a second copy. A model far beyond this is bound by reading them, and gains little."""


def _runs_through(source: View, x: View) -> list[Dims] | None:
    """For a view of all of a row-major copy of `source`: the axes of `source` that each of its own goes through."""
    by_stride = sorted([dim for dim in x.dims if dim[1] != 0], key=lambda dim: -hint(dim[1]))
    if collapse(by_stride) != ((source.size, 1),):
        return None
    runs = [part_of(collapse(source.dims), *dim) for dim in x.dims]
    return None if None in runs else cast("list[Dims]", runs)


class Lowering:
    """The tasks emitted so far, and the means to emit more."""

    def __init__(self, registry: Registry, steady: Collection[int] = ()) -> None:
        self.registry, self._steady = registry, steady
        self.preparations: dict[Block, tuple[Hashable, Lowering, Block]] = {}
        self._prepared_bytes = 0
        self.right_operands = Counter[Node]()
        """How many matrix products each node is the second operand of."""
        self.tasks: list[Task] = []
        self.shared: dict[object, View] = {}
        """For rules to remember work that several nodes can share, such as a packed operand."""
        self._folded: dict[Block, View] = {}
        self._pieces: dict[View, tuple[Sequence[View], int]] = {}
        """For a concatenation that only one node reads. If that is one too, it takes the pieces in its place."""
        self.narrow_sources: dict[Block, Sequence[View]] = {}
        """For a float32 block: the 16-bit floats, or the codes and scales, that hold its elements in row-major order.

        If kernels read those in its place, the block is never computed.
        """
        self.results: dict[Node, Sequence[View] | Mapping[int, View]] = {}
        """The rule of a node with several results enters them here, and gives any one of them."""

    def _statement(self, term: Term, dtype: DType, shape: Shape) -> View:
        result = View.of(Block(dtype, product(shape)), shape)
        self.tasks.append(Statement(Kind.MAP, result.size, term, result.access))
        return result

    def map(self, op: Op, dtype: DType, shape: Shape, operands: Sequence[View]) -> View:
        """The result lies in memory as its operands do, so channels stay last from one convolution to the next."""
        views = [x.broadcast(shape) for x in operands]
        orders = {x.memory_order for x in operands if x.shape == shape} if len(shape) > 2 else ()
        if len(orders) != 1 or None in orders:
            return self._statement(Apply(op, dtype, tuple([x.access for x in views])), dtype, shape)
        (order,) = cast("set[tuple[int, ...]]", orders)
        views = [x.permuted(order) for x in views]
        result = self._statement(Apply(op, dtype, tuple([x.access for x in views])), dtype, views[0].shape)
        return result.permuted(movement.inverse_permutation(order))

    def cast(self, x: View, dtype: DType) -> View:
        return x if x.dtype is dtype else self.map(astype, dtype, x.shape, [x])

    def before_widening(self, x: View) -> View | None:
        """The same view of the 16-bit floats that `x` was cast from."""
        if len(sources := self.narrow_sources.get(x.block, ())) != 1:
            return None
        (source,) = sources
        if collapse(source.dims) == ((source.size, 1),):
            return x._replace(block=source.block, offset=source.offset + x.offset)
        runs = _runs_through(source, x)
        if runs is None or any(len(run) != 1 for run in runs):
            return None
        return View(source.block, x.shape, tuple(run[0][1] for run in runs), source.offset)

    def copy(self, x: View) -> View:
        return self._statement(x.access, x.dtype, x.shape)

    def whole(self, x: View) -> View:
        """The elements in a block of their own, in row-major order."""
        return x if x.is_whole else self.copy(x)

    def in_memory(self, x: View) -> View:
        return x if x.block.in_memory else self.copy(x)

    def reshape(self, x: View, shape: Shape) -> View:
        reshaped = x.reshaped(shape)
        if reshaped is None:
            reshaped = View.of(self.copy(x).block, shape)
            self._folded[reshaped.block] = x
        return reshaped

    def unfolded(self, x: View) -> tuple[Use, list[Dims]]:
        """For a kernel that can walk several strided axes as one: where `x` starts, and those axes for each of its own.

        That spares the copy which a reshape made, as of a convolution's windows.
        """
        source = self._folded.get(x.block)
        if source is not None and source.block.in_memory and (runs := _runs_through(source, x)) is not None:
            return Use(source.block, source.offset), runs
        return Use(x.block, x.offset), [(dim,) for dim in x.dims]

    def prepared(self, x: View, name: Hashable, lay_out: Callable[[Lowering, View], View]) -> View | None:
        """If `x` shows a steady parameter: what `lay_out` makes of it, which is then made once, outside the plan."""
        if (x, name) in self.shared:
            return self.shared[x, name]
        source = self._folded.get(x.block, x)
        key = (name, source.block.size, source.offset, source.dims, x.offset, x.dims, source is x)
        is_constant = all(
            isinstance(size, int) for size in (*key[1:3], *itertools.chain(*source.dims, *x.dims), x.offset)
        )
        size = hint(x.size) * x.dtype.itemsize
        if source.block.role is not Role.INPUT or source.block.detail not in self._steady or not is_constant:
            return None
        if self._prepared_bytes + size > MOST_PREPARED_BYTES:
            return None
        self._prepared_bytes += size
        aside, own = Lowering(self.registry), source._replace(block=Block(x.dtype, source.block.size, Role.INPUT))
        result = lay_out(aside, own if source is x else x._replace(block=aside.copy(own).block))
        result.block.is_output = True
        block = Block(x.dtype, result.block.size, Role.INPUT, source.block.detail)
        self.preparations[block] = key, aside, result.block
        return self.shared.setdefault((x, name), result._replace(block=block))

    def writable(self, x: View) -> View:
        """A copy to update. It costs nothing if this turns out to be the last use of a whole block."""
        result = self.copy(x)
        statement = self.tasks[-1]
        assert isinstance(statement, Statement)
        statement.ends_loop, statement.in_place = True, x.is_whole
        return result

    def place(self, values: View, target: View) -> None:
        self.tasks.append(Statement(Kind.PLACE, target.size, values.broadcast(target.shape).access, target.access))

    def concat(self, pieces: Sequence[View], axis: int) -> View:
        key = (axis, *pieces)
        if key not in self.shared:
            length = running_totals(piece.shape[axis] for piece in pieces)[-1]
            shape = (*pieces[0].shape[:axis], length, *pieces[0].shape[axis + 1 :])
            self.shared[key] = View.of(Block(pieces[0].dtype, product(shape), is_assembled=True), shape)
            self._assemble(self.shared[key], pieces, axis)
        return self.shared[key]

    def _assemble(self, result: View, pieces: Sequence[View], axis: int, levels: int = _MOST_NESTED_JOINS) -> None:
        starts = running_totals(piece.shape[axis] for piece in pieces)
        # Thin pieces go last, when the others have streamed the lines that they share into the cache.
        for piece, start in sorted(zip(pieces, starts), key=lambda x: hint(product(x[0].shape[axis:])) <= _THIN):
            target = result.sliced((movement.WHOLE,) * axis + (1,), (start, piece.shape[axis]))
            if levels and piece in self._pieces:
                self._assemble(target, *self._pieces[piece], levels - 1)
            else:
                self.place(piece, target)

    def stacked_sum(self, example: Node, terms: Sequence[Sequence[View]]) -> View:
        """The sum of products or of column sums, given each one's operands. Its kernels don't depend on how many."""
        rows = self.concat([operands[-1] for operands in terms], 0)
        if isinstance(example.op, Reduction):
            if self.registry.select(example.op, {rows.dtype}) is None:
                return self.host_call(example, [rows])
            return self._reduce_partials(example.op, rows, rows.shape[1:])
        left = self.concat([operands[0].permuted((1, 0)) for operands in terms], 0).permuted((1, 0))
        return self.node(Node(matrix_product, (), example.type, (), ()), [left, rows])

    def reduce(self, reduction: Reduction, x: View, axes: Sequence[int], shape: Shape) -> View:
        """Runs of neighbouring axes are reduced one at a time, innermost first: in memory, if the view is large."""
        if (order := x.permutation if hint(x.size) > _LARGEST_SINGLE_ROW else x.memory_order) is not None:
            kept = tuple(1 if axis in axes else x.shape[axis] for axis in order)
            result = self.reduce(reduction, x.permuted(order), [order.index(axis) for axis in axes], kept)
            return self.reshape(result.permuted(movement.inverse_permutation(order)), shape)
        dims = [(size, stride, axis in axes) for axis, (size, stride) in enumerate(x.dims) if size != 1]
        while any(reduced for _, _, reduced in dims):
            stop = max(axis for axis, dim in enumerate(dims) if dim[2]) + 1
            start = stop - 1
            while start and dims[start - 1][2]:
                start -= 1
            x = View(x.block, tuple(dim[0] for dim in dims), tuple(dim[1] for dim in dims), x.offset)
            x, start = self._reduce_run(reduction, x, start, stop)
            dims = [(*dim, old[2]) for dim, old in zip(x.dims, dims[:start] + dims[stop:], strict=True)]
        return self.reshape(x, shape)

    def _reduce_run(self, reduction: Reduction, x: View, start: int, stop: int) -> tuple[View, int]:
        """Reduce the axes from `start`, or from a later one, to `stop`. Gives the first axis that it reduced."""
        outer, length, inner = x.shape[:start], product(x.shape[start:stop]), x.shape[stop:]
        if not outer and not inner and (hint(length) > _LARGEST_SINGLE_ROW or len(collapse(x.dims)) > 1):
            return self._reduce_partials(reduction, x, ()), start
        if not outer and inner and hint(length) >= _FEWEST_ROWS_FOR_PARTIALS and len(collapse(x.dims[stop:])) == 1:
            return self._reduce_partials(reduction, x, inner), start
        is_long = inner and hint(length) > _LARGEST_SINGLE_ROW and len(collapse(x.dims[stop:])) == 1
        if is_long and start == 1 and isinstance(count := outer[0], int) and count <= _MOST_SEPARATE_MATRICES:
            matrices = [View(x.block, x.shape[1:], x.strides[1:], x.offset + n * x.strides[0]) for n in range(count)]
            return self.concat([self._reduce_partials(reduction, y, (1, *inner)) for y in matrices], 0), start
        while len(collapse(x.dims[start:stop])) > 1:
            start += 1
        rows_first = x.permuted((*range(start), *range(stop, len(x.shape)), *range(start, stop)))
        result = View.of(Block(x.dtype, product(x.shape[:start] + inner)), x.shape[:start] + inner)
        columns = product(x.shape[start:stop])
        self.tasks.append(Statement(Kind.ROWS, x.size, rows_first.access, result.access, columns, reduction))
        return result, start

    def _reduce_partials(self, reduction: Reduction, x: View, shape: Shape) -> View:
        """Reduce the leading axes, leaving `shape`."""
        kind, columns = (Kind.TOTAL, None) if product(shape) == 1 else (Kind.COLUMNS, product(shape))
        chunks = Symbol(16)
        # Padding lets a kernel update its partial results with whole vectors.
        width = 1 if columns is None else round_up(columns, self.registry.lanes)
        partials = Block(x.dtype, chunks.size * width)
        target = Access(partials, 0, ((width, 1),))
        self.tasks.append(Statement(kind, x.size, x.access, target, columns, reduction, chunks))
        return self.finish(reduction, partials, chunks.size, width, shape)

    def finish(self, reduction: Reduction, partials: Block, chunks: Size, width: Size, shape: Shape) -> View:
        """Combine the partial results, `width` apart, that the chunks of an earlier task left."""
        result = View.of(Block(partials.dtype, product(shape)), shape)
        across = View(partials, (result.size, chunks), (1, width))
        self.tasks.append(Statement(Kind.ROWS, across.size, across.access, result.access, chunks, reduction))
        return result

    def node(self, node: Node, operands: Sequence[View]) -> View:
        """Lower a node that computes. A matrix product may be given a third operand, to add to it."""
        choice = self.registry.select(node.op, {x.dtype for x in (*(node.results or [node.type]), *operands)})
        # A cast that is reached by way of other casts would round twice.
        if choice is None or (choice.casts and (node.op is astype or node.results)):
            return self.host_call(node, operands)
        if not choice.casts:
            return choice.kernel(self, node, operands)
        wide_type = Type(choice.casts.get(node.dtype, node.dtype), node.shape)
        wide = Node(node.op, node.operands, wide_type, node.attributes, node.sizes)
        widened = [self.cast(x, choice.casts.get(x.dtype, x.dtype)) for x in operands]
        return self.cast(choice.kernel(self, wide, widened), node.dtype)

    def host_call(self, node: Node, operands: Sequence[View]) -> View:
        if node.op is matrix_product and len(operands) == 3:
            return self.node(Node(add, (), node.type, (), ()), [self.host_call(node, operands[:2]), operands[2]])
        results = [View.of(Block(type.dtype, type.size), type.shape) for type in node.results or [node.type]]
        views = [*map(self.whole, operands), *results]
        kernel = HostCall(node.op, node.attributes, tuple(Type(x.dtype, x.shape) for x in views), len(results))
        uses = [Use(x.block, writes=position >= len(operands)) for position, x in enumerate(views)]
        sizes = [size for x in views for size in x.shape]
        self.tasks.append(Step(kernel, uses, sizes, 1, 0, is_barrier=True, can_fail=True))
        self.results[node] = results
        return results[0]

    def structural(self, node: Node, operands: Sequence[View]) -> View | None:
        """Lower a node that every device treats alike."""
        op = node.op
        if op is PARAMETER:
            role = Role.NUMBER if node.type.weak else Role.INPUT
            return View.of(Block(node.dtype, node.type.size, role, node.attributes[0]), node.shape)
        if op is CONSTANT:
            return View.of(Block(node.dtype, 1, Role.CONSTANT, node.attributes[0]), ())
        if op is SIZE:
            return View.of(Block(node.dtype, 1, Role.SIZE, node.sizes[0]), ())
        if op is IOTA:
            return View.of(Block(node.dtype, node.type.size, Role.IOTA), node.shape)
        if op is RESULT:
            return self.results[node.operands[0]][node.attributes[0]]
        x = operands[0]
        if op is movement.reshape:
            return self.reshape(x, node.shape)
        if op is movement.permute_dims:
            return x.permuted(node.attributes[0])
        if op is movement.broadcast_to:
            return x.broadcast(node.shape)
        if op is movement.slice_:
            return x.sliced(node.attributes[0], node.sizes)
        if op is windows:
            return x.windows(node.sizes, *node.attributes)
        if op is movement.update_slice:
            result = self.writable(x)
            self.place(operands[1], result.sliced(node.attributes[0], node.sizes))
            return result
        if op is movement.concat:
            return self.concat(operands, node.attributes[0] % len(node.shape))
        if op is fail_if or op is checked:
            uses = [Use(self.whole(operands[-1]).block)]
            self.tasks.append(
                Step(cast(Hashable, Guard(*node.attributes)), uses, [], 1, 0, is_barrier=True, can_fail=True)
            )
            return x
        return None

    def _output(self, node: Node, view: View) -> Block:
        if 0 in node.shape:
            view = View.of(Block(node.dtype, 0), node.shape)
        elif not view.is_whole or view.block.role is not Role.COMPUTED or view.block.is_output:
            view = self.copy(view)
            self.tasks[-1].nodes = [node]
        view.block.is_output = True
        return view.block

    def graph(self, outputs: Sequence[Node], effects: Sequence[Node], given: Mapping[Node, View]) -> list[Block]:
        """Lower what the outputs and effects need, back to the given nodes. Gives each output a block of its own."""
        live = live_nodes([*effects, *outputs], given)
        # Checks come first, so that the rest may overwrite its inputs.
        nodes = [node for node in dict.fromkeys(reachable(effects, given) + live) if node not in given]
        uses = Counter(itertools.chain(outputs, given, *[node.operands for node in nodes]))
        sums, copied = find_sums(nodes, uses), slices_to_copy(nodes, outputs)
        self.right_operands.update(node.operands[1] for node in nodes if node.op is matrix_product)
        views = dict(given)
        for node in nodes:
            start = len(self.tasks)
            if node in sums.skipped:
                continue
            if node in sums.stacked:
                cores = sums.stacked[node]
                stacked = self.stacked_sum(cores[0], [[views[x] for x in core.operands] for core in cores])
                views[node] = self.reshape(stacked, node.shape)
            elif node in sums.absorbed:
                matrices = sums.absorbed[node]
                (addend,) = (views[x].broadcast(node.shape) for x in node.operands if x is not matrices)
                views[node] = self.node(matrices, [*(views[x] for x in matrices.operands), addend])
            else:
                operands = [views[x] for x in node.operands]
                views[node] = self.structural(node, operands) or self.node(node, operands)
                if node in copied:
                    views[node] = self.copy(views[node])
                elif node.op is movement.concat and uses[node] == 1:
                    self._pieces[views[node]] = operands, node.attributes[0] % len(node.shape)
                elif node in sums.running and isinstance(self.tasks[-1], Statement):
                    self.tasks[-1].ends_loop = True
            for task in self.tasks[start:]:
                task.nodes = [sums.absorbed.get(node, node)]
        return [self._output(node, views[node]) for node in outputs]


def lower_elementwise(lowering: Lowering, node: Node, operands: Sequence[View]) -> View:
    result, x = lowering.map(node.op, node.dtype, node.shape, operands), operands[0]
    if node.op is astype and x.dtype.is_half and node.dtype is float32 and x.block.in_memory:
        lowering.narrow_sources[result.block] = [x.permuted(result.memory_order or range(len(x.shape)))]
    return result


def lower_reduction(lowering: Lowering, node: Node, operands: Sequence[View]) -> View:
    assert isinstance(node.op, Reduction)
    (x,) = operands
    return lowering.reduce(node.op, x, normalize_axes(node.attributes[0], len(x.shape)), node.shape)

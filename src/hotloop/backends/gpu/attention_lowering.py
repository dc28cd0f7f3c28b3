"""Chooses the tiles and the parts in which attention runs on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from hotloop.backends.gpu.attention_kernel import AttentionSizes, JoinParts, Pass, TiledAttention
from hotloop.backends.gpu.loop_grid import power_of_two
from hotloop.backends.gpu.matmul_kernel import SIDE
from hotloop.backends.gpu.matmul_lowering import ENOUGH_GROUPS, part_length
from hotloop.backends.gpu.prelude import GROUP_SIZE
from hotloop.compiler.attention import result_like
from hotloop.compiler.lowering import Lowering
from hotloop.compiler.memory import Block, Role, View
from hotloop.compiler.tasks import Step, Use
from hotloop.ir.attention import attention_gradients
from hotloop.ir.dtypes import float64
from hotloop.ir.elementwise import subtract
from hotloop.ir.graph import Node
from hotloop.ir.reductions import sum_
from hotloop.ir.sizes import Shape, Size, ceil_div, derived, hint, product
from hotloop.ir.types import Type

_TILE_BYTES = 256
"""Of one row of a tile of scores."""
_WIDEST = 128
"""A thread has registers for its share of so many columns of sums, in a tile of full height."""
_USUAL_BATCH_AXES = 3
"""Fewer are padded to this, so that they share kernels."""


def _tile(length: Size, most: int) -> int:
    """A length that varies may be short only on the run that is being planned."""
    return min(most, max(SIDE, power_of_two(length))) if isinstance(length, int) else most


def _width(depth: Size) -> int:
    """Slabs are as few and as even as they can be."""
    return ceil_div(hint(depth), ceil_div(hint(depth), _WIDEST) * SIDE) * SIDE


def _readable(lowering: Lowering, x: View, by_rows: bool = True) -> View:
    """Neighbouring threads read along a row, so a matrix that lies the other way is copied."""
    x = lowering.before_widening(x) or x
    return lowering.copy(x) if by_rows and x.strides[-1] != 1 and x.shape[-1] != 1 else lowering.in_memory(x)


class _Attention:
    """The steps for one node. `matrices` gains what each step writes."""

    def __init__(self, lowering: Lowering, node: Node, operands: Sequence[View]) -> None:
        self._lowering, (self._causal, self._masked), self._dtype = lowering, node.attributes, operands[0].dtype
        query, key, value, scale, *optional = operands
        self._batch, (self._queries, self._depth) = query.shape[:-2], query.shape[-2:]
        self._keys, self._value_depth = value.shape[-2:]
        given = {"query": query, "key": key, "value": value}
        self.matrices = {name: _readable(lowering, x) for name, x in given.items()}
        self._numbers = [lowering.whole(x) for x in (scale, *optional[self._masked :])]
        if len(self._numbers) > 1:
            one = View.of(Block(float64, 1, Role.CONSTANT, 1.0), ())
            self._numbers.append(lowering.node(Node(subtract, (), Type(float64, ()), (), ()), [one, optional[-1]]))
        # With no mask, the kernel is given a pointer that it never reads.
        mask = _readable(lowering, optional[0], False) if self._masked else View.of(self.matrices["query"].block, ())
        self.matrices["mask"] = mask.broadcast((*self._batch, self._queries, self._keys))

    def _new(self, shape: Shape) -> View:
        return View.of(Block(self._dtype, product(shape)), shape)

    def _result(self, name: str, parts: Size | None) -> View:
        """With `parts`, it has one more axis, for those."""
        rows = self._keys if name in Pass.BY_KEYS.writes else self._queries
        depths = dict.fromkeys(("result", "by_value"), self._value_depth)
        depths |= dict.fromkeys(("by_query", "by_key"), self._depth)
        shape = (*self._batch, rows, depths.get(name, 1))
        if parts is not None and name != "mean":
            return self._new((parts, *shape))
        if name not in depths:
            return self._new(shape)
        return result_like(self.matrices["query"].dims[:-1], Type(self._dtype, shape))[0]

    def _kernel(self, role: Pass, owned: Size, met: Size) -> TiledAttention:
        key_width = 0 if role is Pass.FORWARD else _width(self._depth)
        value_width = 0 if role is Pass.BY_QUERIES else _width(self._value_depth)
        side = _TILE_BYTES // self._dtype.itemsize
        tile = _tile(owned, side if key_width + value_width <= _WIDEST else side // 2), _tile(met, side)
        stored = tuple(self.matrices[name].dtype for name in role.reads)
        axes, drops = max(_USUAL_BATCH_AXES, len(self._batch)), len(self._numbers) > 1
        return TiledAttention(role, self._dtype, stored, axes, drops, *tile, key_width, value_width)

    def _step(self, role: Pass) -> Size | None:
        """Gives the number of parts, if there were too few tiles to keep the device busy without them."""
        owned, met = (self._keys, self._queries) if role is Pass.BY_KEYS else (self._queries, self._keys)
        kernel, batches = self._kernel(role, owned, met), product(self._batch)
        widths = (self._depth, kernel.key_width), (self._value_depth, kernel.value_width)
        slabs = derived(max, 1, *(derived(ceil_div, depth, width) for depth, width in widths if width))
        groups = batches * derived(ceil_div, owned, kernel.own) * slabs
        length = derived(part_length, met, groups, kernel.other)
        is_part = hint(groups) < ENOUGH_GROUPS and 2 * hint(length) < hint(met)
        length, parts = (length, derived(ceil_div, met, length)) if is_part else (met, None)

        self.matrices |= {name: self._result(name, parts) for name in role.writes}
        sizes = [
            *AttentionSizes(
                *(self._queries, self._keys, self._depth, self._value_depth, int(self._causal), int(self._masked)),
                *(self.matrices["mask"].strides[-1], slabs, batches, int(is_part), length),
            )
        ]
        padding, uses = kernel.batch_axes - len(self._batch), []
        sizes += [*self._batch, *[1] * padding]
        for name in role.reads + role.writes:
            x = self.matrices[name]
            uses.append(Use(x.block, x.offset, writes=name in role.writes))
            sizes += [*(0, *x.strides[:-2])[-len(self._batch) - 1 :], *[0] * padding, x.strides[-2]]
        uses += [Use(x.block) for x in self._numbers]
        self._lowering.tasks.append(Step(kernel, uses, sizes, groups if parts is None else groups * parts, 0))
        return parts

    def forward(self) -> None:
        if (parts := self._step(Pass.FORWARD)) is None:
            return
        partial = [self.matrices[name] for name in Pass.FORWARD.writes]
        joined = [self._new(x.shape[1:]) for x in partial]
        uses = [*(Use(x.block) for x in partial), *(Use(x.block, writes=True) for x in joined)]
        sizes = [parts, joined[1].size, self._value_depth, int(self._masked)]
        groups = derived(ceil_div, joined[0].size, GROUP_SIZE)
        self._lowering.tasks.append(Step(JoinParts(self._dtype), uses, sizes, groups, 0))
        self.matrices.update(zip(Pass.FORWARD.writes, joined))

    def backward(self, gradient: View) -> list[View]:
        self.matrices["gradient"], results = _readable(self._lowering, gradient), []
        for role, names in ((Pass.BY_QUERIES, ["by_query"]), (Pass.BY_KEYS, ["by_key", "by_value"])):
            parts = self._step(role)
            for x in map(self.matrices.__getitem__, names):
                shape = x.shape[1:]
                results.append(
                    x if parts is None else self._lowering.finish(sum_, x.block, parts, product(shape), shape)
                )
        return results


def lower_attention(lowering: Lowering, node: Node, operands: Sequence[View]) -> View:
    """A backward pass needs what the forward one found, and runs that again unless it is in the same plan."""
    is_backward = node.op is attention_gradients
    given = operands[is_backward:]
    steps = _Attention(lowering, node, given)
    keys = {name: (Pass.FORWARD, name, node.attributes, *given) for name in Pass.FORWARD.writes}
    if is_backward and keys["result"] in lowering.shared:
        steps.matrices |= {name: lowering.shared[key] for name, key in keys.items()}
    else:
        steps.forward()
        lowering.shared |= {key: steps.matrices[name] for name, key in keys.items()}
    if not is_backward:
        return steps.matrices["result"]
    results = lowering.results[node] = steps.backward(operands[0])
    return results[0]

"""How attention's operands and results are laid out for its kernel."""

from __future__ import annotations

from collections.abc import Sequence

from hotloop.backends.cpu.attention_kernel import BATCH_AXES, Attention, room_size
from hotloop.backends.cpu.target import Target
from hotloop.backends.cpu.tiles import Tile
from hotloop.compiler.attention import result_like
from hotloop.compiler.lowering import Lowering
from hotloop.compiler.memory import Block, Role, View, batch_axes
from hotloop.compiler.tasks import Step, Use
from hotloop.ir.attention import attention_gradients
from hotloop.ir.graph import Node
from hotloop.ir.sizes import ceil_div, derived, product

_SOFTMAX_WORK = 24


def _with_dense_rows(lowering: Lowering, x: View) -> View:
    return x if x.block.in_memory and x.strides[-1] == 1 else lowering.copy(x)


def _as_factor(lowering: Lowering, x: View) -> View:
    """A product's inner loop ends when it has gone through the rows, so they must lie apart."""
    return lowering.copy(x) if x.strides[-2] == 0 and x.shape[-2] != 1 else _with_dense_rows(lowering, x)


def lower_attention(target: Target, lowering: Lowering, node: Node, operands: Sequence[View]) -> View:
    is_backward, (causal, masked) = node.op is attention_gradients, node.attributes
    *gradient, query, key, value = (_as_factor(lowering, x) for x in operands[: 3 + is_backward])
    scale, *optional = operands[3 + is_backward :]
    (*batch, queries, depth), (keys, value_depth) = query.shape, value.shape[-2:]
    given = [query, key, value, *gradient]
    if masked:
        # Only the last axis is spread out, so a mask of padding stays as small as it was.
        given.append(_with_dense_rows(lowering, optional[0].broadcast((*optional[0].shape[:-1], keys))))
    count = len(given) - masked
    given[count:] = [mask.broadcast((*batch, queries, keys)) for mask in given[count:]]
    if not batch_axes(*given, count=BATCH_AXES):
        given = [lowering.whole(x) for x in given]
    axes = batch_axes(*given, count=BATCH_AXES)
    rows_of_query = (*axes[0], given[0].dims[-2])
    results, result_strides = zip(*(result_like(rows_of_query, type) for type in node.results or [node.type]))
    strides = [[*(stride for _, stride in found), x.strides[-2]] for found, x in zip(axes, given)]
    strides[count:count] = result_strides
    kernel, tile = (
        Attention(query.dtype, is_backward, causal, masked, len(optional) > masked),
        Tile.of(target, query.dtype),
    )
    uses = [Use(x.block, x.offset) for x in (*given, *map(lowering.whole, (scale, *optional[masked:])))]
    uses[count:count] = [Use(x.block, writes=True) for x in results]
    room = Use(Block(query.dtype, room_size(kernel, tile, keys, depth + value_depth), Role.SCRATCH))
    sizes = [queries, keys, depth, value_depth, *(length for length, _ in axes[0][1:])]
    sizes += [stride for listed in strides for stride in listed]
    rows = product(batch) * (1 if is_backward else derived(ceil_div, queries, tile.columns))
    work = product(batch) * queries * keys * (depth + value_depth + _SOFTMAX_WORK) * (1 + is_backward)
    lowering.tasks.append(Step(kernel, [room, *uses], sizes, rows, work))
    lowering.results[node] = results
    return results[0]  # type: ignore[no-any-return]

"""One op at fixed types, as a generated function that makes its NumPy calls."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hotloop.backends.reference.blockwise import BLOCK_ELEMENTS, BLOCKWISE_KERNELS, goes_by_blocks, product_by_narrow
from hotloop.backends.reference.kernels import KERNELS, Array, numpy_index
from hotloop.ir import elementwise, movement
from hotloop.ir.contraction import matrix_product
from hotloop.ir.dtypes import bfloat16, float16, float32, float64
from hotloop.ir.graph import CONSTANT, IOTA, PARAMETER, RESULT, SIZE, Attributes, Graph, Node, Op, live_nodes
from hotloop.ir.sizes import Shape, hint, hints
from hotloop.ir.sorting import argsort
from hotloop.ir.turns import Turn, repeat
from hotloop.ir.types import Type
from hotloop.ir.updates import slices_to_copy
from hotloop.ir.windows import windows

_SMALL_PRODUCT = 1 << 14
_FREE_OPS = (RESULT, movement.slice_, movement.reshape, movement.permute_dims)


def _windows(x: Any, shape: tuple[int, ...], axis: int, stride: int, dilation: int) -> Any:
    step = x.strides[axis]
    strides = (*x.strides[:axis], step * stride, step * dilation, *x.strides[axis + 1 :])
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=False)


def _kernel(node: Node, in_place: bool) -> Callable[..., Any]:
    """A function of the node's tensor operands alone."""
    if node.op is RESULT:
        return operator.itemgetter(*node.attributes)
    if node.op is repeat:
        return _loop(node)
    if node.op is IOTA:
        return functools.partial(_iota, node.type)
    sizes, keywords = hints(node.sizes), node.op.keywords(node.attributes)
    if in_place:
        return functools.partial(_update_in_place, numpy_index(sizes, **keywords))
    if node.op is movement.slice_:
        return operator.itemgetter(numpy_index(sizes, **keywords))
    if node.op is movement.reshape:
        return operator.methodcaller("reshape", sizes)
    if node.op is movement.permute_dims:
        return operator.methodcaller("transpose", *node.attributes)
    if node.op is windows:
        return lambda x: _windows(x, hints(node.shape), **keywords)
    if node.op in (movement.broadcast_to, movement.update_slice, argsort):
        return lambda *arrays: KERNELS[node.op](*arrays, sizes, **keywords)
    if node.op is elementwise.tanh and node.dtype.is_float:
        return np.tanh
    # `dot` has half the overhead of `matmul`. It takes an operand of one element for a scalar, and 0 times NaN for 0.
    if node.op is matrix_product and node.dtype in (float32, float64) and len(node.shape) == 2:
        is_small = all(1 < hint(x.type.size) <= _SMALL_PRODUCT for x in (node, *node.operands))
        return np.ndarray.dot if is_small else KERNELS[node.op]
    kernel = node.op.host_kernel or BLOCKWISE_KERNELS.get(node.op) or KERNELS[node.op]
    return functools.partial(kernel, **keywords) if keywords else kernel


def _update_in_place(index: tuple[Any, ...], x: Array, values: Array) -> Array:
    x[index] = values
    return x


def _updates_in_place(nodes: Sequence[Node], results: Sequence[Node], copied: Collection[Node]) -> set[Node]:
    """The updates of a parameter, or of an earlier update, that nothing shows afterwards."""
    shown_until: dict[Node, float] = dict.fromkeys(results, math.inf)
    for node in reversed(nodes):
        # Any other op is taken to give a view of its operands.
        is_new = node.op in (movement.update_slice, elementwise.add) or node in copied
        until = node.number if is_new else shown_until.get(node, node.number)
        for operand in node.operands:
            shown_until[operand] = max(until, shown_until.get(operand, until))
    updates = {node for node in nodes if node.op is movement.update_slice}
    parameters = {node for node in nodes if node.op is PARAMETER}
    last_uses = [node for node in updates if shown_until[node.operands[0]] == node.number]
    return {node for node in last_uses if node.operands[0] in updates or node.operands[0] in parameters}


def _products_that_widen(nodes: Sequence[Node], results: Sequence[Node]) -> dict[Node, Callable[..., Any]]:
    """Kernels by which a product widens its large 16-bit second operand itself, where nothing else reads it wide."""
    readers = Counter([*results, *(operand for node in nodes for operand in node.operands)])
    kernels: dict[Node, Callable[..., Any]] = {}
    for node in nodes:
        if node.op is matrix_product and node.dtype is float32:
            x = node.operands[1]
            while x.op in (movement.permute_dims, movement.reshape) and readers[x] == 1:
                x = x.operands[0]
            is_widened = x.op is elementwise.astype and x.operands[0].dtype in (float16, bfloat16)
            if is_widened and readers[x] == 1 and hint(x.type.size) > BLOCK_ELEMENTS:
                kernels |= {x: np.asarray, node: product_by_narrow}
    return kernels


def _iota(type: Type) -> Any:
    return np.arange(hint(type.size), dtype=type.dtype.numpy).reshape(hints(type.shape))


def _overhead(nodes: Sequence[Node], results: Sequence[Node]) -> tuple[int, int]:
    """How many calls compute something, and the elements of the arrays that only pass between or within them."""
    calls = elements = 0
    for node in nodes:
        if node.op is repeat:
            turn: Turn = node.attributes[0]
            each = _overhead([x for x in live_nodes(turn.results, turn.arguments) if x not in turn.arguments], ())
            calls, elements = (total + hint(node.sizes[0]) * x for total, x in zip((calls, elements), each))
        elif node.operands and node.op not in _FREE_OPS:
            calls += 1
            elements += hint(node.type.size) * (node not in results)
            # A product packs its operands, and a blockwise kernel copies them.
            if node.op is matrix_product or node.op in BLOCKWISE_KERNELS:
                elements += sum(hint(x.type.size) for x in (node, *node.operands))
    return calls, elements


@functools.lru_cache(4096)
def _compiled(source: str) -> Any:
    return compile(source, "<reference op>", "exec")


def _function(parameters: str, first_lines: list[str], given: Sequence[Node], roots: Sequence[Node], count: int) -> Any:
    """A function that computes the roots, and gives the first `count`. `first_lines` set `v0`, `v1`... to the given."""
    results, names = roots[:count], {node: f"v{number}" for number, node in enumerate(given)}
    nodes = [node for node in live_nodes(roots, names) if node not in names]
    names.update({node: f"v{number}" for number, node in enumerate(nodes, len(given))})
    last_reader = {operand: node for node in nodes for operand in node.operands}
    for node in results:
        last_reader.pop(node, None)
    namespace: dict[str, Any] = {"np": np}
    copied = slices_to_copy(nodes, results)
    lines, in_place = first_lines, _updates_in_place(nodes, results, copied)
    widening = _products_that_widen(nodes, results)
    for node in nodes:
        name = names[node]
        if node.op is PARAMETER:
            namespace[f"k{name}"], read = node.dtype.numpy.type, f"registers[operands[{node.attributes[0]}]]"
            lines.append(f"{name} = k{name}({read})" if node.type.weak else f"{name} = {read}")
        elif node.op in (CONSTANT, SIZE):
            namespace[f"k{name}"] = node.dtype.numpy.type((node.attributes or node.sizes)[0])
            lines.append(f"{name} = k{name}")
        else:
            namespace[f"k{name}"] = widening.get(node) or _kernel(node, node in in_place)
            lines.append(f"{name} = k{name}({', '.join(names[x] for x in node.operands)})")
        lines += [f"{name} = np.array({name})"] * (node in copied)
        # A long op, such as an optimizer's update, would otherwise keep all its intermediates to its end.
        lines += [f"del {names[x]}" for x in dict.fromkeys(node.operands) if last_reader.get(x) is node and x.operands]
    lines.append(f"return [{', '.join(names[node] for node in results)}]")
    exec(_compiled(f"def run({parameters}):\n    " + "\n    ".join(lines)), namespace)
    run = namespace.pop("run")
    run.calls, run.temporary_elements = _overhead(nodes, results)
    run.overwrites = [x.operands[0].attributes[0] for x in in_place if x.operands[0].op is PARAMETER]
    return run


def _loop(node: Node) -> Callable[..., dict[int, Any]]:
    turn: Turn = node.attributes[0]
    arguments, results = turn.arguments, turn.results
    unpacking = [f"[{', '.join(f'v{number}' for number in range(len(arguments)))}] = arguments"]
    run_turn = _function("*arguments", unpacking, arguments, [*results, *turn.effects], len(results))
    carried, varying = len(turn.carried), len(turn.carried) + len(turn.stacks)
    positions, turns = [*turn.carried, *turn.rows], range(hint(node.sizes[0]))[:: -1 if turn.reverse else 1]
    types = [node.results[position] for position in turn.rows]

    def run(*operands: Any) -> dict[int, Any]:
        state, stacks, invariants = operands[:carried], operands[carried:varying], operands[varying:]
        filled = [np.empty(hints(type.shape), type.dtype.numpy) for type in types]
        for number in turns:
            computed = run_turn(*state, *[stack[number] for stack in stacks], *invariants)
            state = computed[:carried]
            for stack, row in zip(filled, computed[carried:]):
                stack[number] = row
        return dict(zip(positions, (*state, *filled)))

    return run


def reference_function(op: Op, attributes: Attributes, types: Sequence[Type | Shape]) -> Any:
    """Takes a list of registers and the positions of the op's operands in it. Only those it needs are read.

    Its attribute `overwrites` lists the operands that it updates in place, and `calls` and `temporary_elements` measure
    the work that a fused kernel would not do.
    """
    graph = Graph(keeps=goes_by_blocks)
    operands = [graph.parameter(position, x) if isinstance(x, Type) else x for position, x in enumerate(types)]
    results = [result.node for result in op.apply(graph, operands, attributes)]
    return _function("registers, operands", [], [], [*results, *graph.effects], len(results))

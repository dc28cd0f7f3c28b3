"""One op at fixed types, as a list of NumPy calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop.backends.reference.kernels import KERNELS, TAKES_SIZES
from hotloop.ir.graph import CONSTANT, IOTA, PARAMETER, SIZE, Attributes, Graph, Node, Op, reachable
from hotloop.ir.sizes import Shape, hint, hints
from hotloop.ir.types import Type


def _kernel(node: Node) -> Callable[..., Any]:
    dtype = node.dtype.numpy
    if node.op is IOTA:
        return lambda: np.arange(hint(node.type.size), dtype=dtype).reshape(hints(node.shape))
    if node.op is PARAMETER:
        return dtype.type
    keywords = node.op.keywords(node.attributes)
    return functools.partial(KERNELS[node.op], **keywords) if keywords else KERNELS[node.op]


class Program:
    """Call it with the op's operands. Those that it doesn't read may be anything."""

    def __init__(self, op: Op, attributes: Attributes, types: Sequence[Type | Shape]) -> None:
        graph = Graph()
        operands = [graph.parameter(position, x) if isinstance(x, Type) else x for position, x in enumerate(types)]
        results = [result.node for result in op.apply(graph, operands, attributes)]
        nodes = reachable(results)
        self._constants: list[Any] = []
        slots: dict[Node | tuple[Node], int] = {}
        for node in nodes:
            if node.op is PARAMETER:
                slots[node] = node.attributes[0]
            elif node.op in (CONSTANT, SIZE):
                slots[node] = len(types) + len(self._constants)
                self._constants.append(node.dtype.numpy.type((node.attributes or node.sizes)[0]))
            elif node.op in TAKES_SIZES:
                slots[node,] = len(types) + len(self._constants)
                self._constants.append(node.sizes)

        last_reader = {operand: node for node in nodes for operand in node.operands if operand not in results}
        self._steps: list[tuple[Callable[..., Any], list[int], list[int]]] = []
        for node in nodes:
            if node in slots and not (node.op is PARAMETER and node.type.weak):
                continue
            sources = [slots[x] for x in (*node.operands, node, (node,)) if x in slots]
            dead = [slots[x] for x in node.operands if last_reader.get(x) is node]
            slots[node] = len(types) + len(self._constants) + len(self._steps)
            self._steps.append((_kernel(node), sources, dead))
        self._results = [slots[node] for node in results]

    def __call__(self, operands: list[Any]) -> list[Any]:
        """Consumes `operands`."""
        slots = operands
        slots += self._constants
        for kernel, sources, dead in self._steps:
            slots.append(kernel(*[slots[source] for source in sources]))
            for slot in dead:
                slots[slot] = None
        return [slots[slot] for slot in self._results]

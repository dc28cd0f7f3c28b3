"""Finds the sums that are better not computed one addition at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hotloop.ir.contraction import matrix_product
from hotloop.ir.elementwise import add
from hotloop.ir.graph import Node
from hotloop.ir.movement import reshape
from hotloop.ir.reductions import sum_
from hotloop.ir.sizes import hint

_FEWEST_TERMS = 5
_TURN_NODES = 12
"""Terms this far apart in the graph are taken to come from different turns of a loop."""
_SHALLOW = 64
"""A product or a column sum over fewer rows than this spends more on its result than on its operands."""


class Sums(NamedTuple):
    absorbed: dict[Node, Node]
    """An addition, and the matrix product that can do it as it stores its result."""
    stacked: dict[Node, list[Node]]
    """A sum of shallow products or column sums, such as a recurrent weight's gradient: one deep one computes it."""
    running: set[Node]
    """Links of other long sums. Fusing them would keep every term alive, in a kernel that depends on their number."""
    skipped: set[Node]
    """The nodes that the first two make needless."""


def _chains(nodes: Sequence[Node], uses: Counter[Node]) -> list[tuple[list[Node], list[Node]]]:
    """Each run of additions into one total: the additions, and the terms."""
    chains: dict[Node, tuple[list[Node], list[Node]]] = {}
    for node in nodes:
        if node.op is add:
            total, term = node.operands[::-1] if node.operands[1] in chains else node.operands
            links, terms = chains.pop(total) if total in chains and uses[total] == 1 else ([], [total])
            links.append(node)
            terms.append(term)
            chains[node] = links, terms
    return list(chains.values())


def _shallow_core(term: Node, uses: Counter[Node]) -> Node | None:
    core = term.operands[0] if term.op is reshape else term
    if uses[term] != 1 or uses[core] != 1 or not core.operands or len(core.operands[-1].shape) != 2:
        return None
    is_column_sum = core.op is sum_ and core.attributes[0] in (0, (0,))
    is_shallow = hint(core.operands[-1].shape[0]) < _SHALLOW
    return core if is_shallow and (is_column_sum or core.op is matrix_product) else None


def find_sums(nodes: Sequence[Node], uses: Counter[Node]) -> Sums:
    sums = Sums({}, {}, set(), set())
    for links, terms in _chains(nodes, uses):
        if len(terms) < _FEWEST_TERMS or links[-1].dtype.itemsize < 4:
            continue
        cores = [core for term in terms if (core := _shallow_core(term, uses)) is not None]
        alike = len({(core.op, core.shape) for core in cores}) == len({x.shape for x in terms + links}) == 1
        if len(cores) == len(terms) and alike:
            sums.stacked[links[-1]] = cores
            sums.skipped.update(links[:-1], terms, cores)
        elif sum(abs(a.number - b.number) > _TURN_NODES for a, b in itertools.pairwise(terms)) >= _FEWEST_TERMS - 1:
            sums.running.update(links[:-1])
    for node in nodes:
        if node.op is add and node.dtype.itemsize >= 4 and node not in sums.skipped and node not in sums.stacked:
            products = [x for x in node.operands if x.op is matrix_product and uses[x] == 1 and x.shape == node.shape]
            if products:
                sums.absorbed[node] = max(products, key=lambda x: x.number)
    sums.skipped.update(sums.absorbed.values())
    return sums

"""Finds the names that code only counts with, such as `calls += 1`. Their values cannot affect a recording."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Iterable
from types import CodeType

_LOADS = ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_METHOD")
_CONSTANT = r"LOAD_(CONST|SMALL_INT) \S*;"
_AFTER_LOAD = re.compile(
    rf"LOAD_(METHOD|ATTR) append;"
    rf"|{_CONSTANT}BINARY_OP \+=;(SWAP ;)?STORE_(DEREF|GLOBAL|ATTR) "
    rf"|{_CONSTANT}COPY ;COPY ;BINARY_(SUBSCR |OP \[\]);{_CONSTANT}BINARY_OP \+=;SWAP ;SWAP ;STORE_SUBSCR "
)
"""`name.append(...)`, `name += 1` and `name[0] += 1`. Bytecode that doesn't match counts as a read, which is safe."""


@functools.lru_cache(4096)
def names_used(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The variables and attributes that the code counts with, and those that it reads."""
    instructions = list(dis.get_instructions(code))
    spelled = [f"{x.opname} {x.argval if x.opname in _LOADS else x.argrepr};" for x in instructions]
    counted: set[str] = set()
    read: set[str] = set()
    for position, instruction in enumerate(instructions):
        if instruction.opname in _LOADS:
            is_tally = _AFTER_LOAD.match("".join(spelled[position + 1 : position + 10]))
            (counted if is_tally else read).add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            counted |= names_used(constant)[0]
            read |= names_used(constant)[1]
        elif isinstance(constant, str):
            read.add(constant)
    return frozenset(counted), frozenset(read)


def tallies(codes: Iterable[CodeType]) -> frozenset[str]:
    uses = list(map(names_used, codes))
    return frozenset().union(*(counted for counted, _ in uses)).difference(*(read for _, read in uses))

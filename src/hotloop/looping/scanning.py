"""`scan`: a loop whose body is recorded once, however many turns it takes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from hotloop.arrays.conversion import asarray, beside, value_of
from hotloop.arrays.nesting import Nesting, flatten, flatten_like, unflatten
from hotloop.arrays.tensor import Tensor
from hotloop.looping.body import Body, row_type
from hotloop.looping.placing import on_its_device
from hotloop.runtime.reentry import interrupting
from hotloop.runtime.state import is_busy
from hotloop.runtime.values import Value

_NUMBERS = (bool, int, float, complex)


def _length_of(stacks: Sequence[Value], length: int | None) -> int:
    if not all(x.type.shape for x in stacks):
        raise ValueError("scan: a tensor in xs has no axis to go along")
    lengths = {x.type.shape[0] for x in stacks}.union(() if length is None else [operator.index(length)])
    if not lengths:
        raise ValueError("scan: without xs, it needs a length")
    if len(lengths) > 1:
        raise ValueError(f"scan: the first axes of xs, and length if it is given, must agree; got {sorted(lengths)}")
    if min(lengths) < 0:
        raise ValueError(f"scan: length must not be negative, and is {length}")
    return lengths.pop()


class _Turn:
    """The user's function, on flat lists."""

    def __init__(
        self, f: Callable[[Any, Any], Any], of_carry: Nesting | None, of_rows: Nesting | None, count: int, device: str
    ):
        self._f, self._of_carry, self._of_rows, self._count = f, of_carry, of_rows, count
        self._device = device
        self.of_outputs: Nesting | None = None

    def __call__(self, tensors: list[Tensor]) -> list[Value]:
        carried, device = tensors[: self._count], self._device
        returned = self._f(unflatten(carried, self._of_carry), unflatten(tensors[self._count :], self._of_rows))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("scan: the function must return a pair: what is carried on, and this turn's output or None")
        values = []
        for x, old in zip(flatten_like(returned[0], self._of_carry, "scan: the carried values"), carried):
            if isinstance(x, list | tuple | dict | None):
                raise ValueError("scan: the carried values are not nested as init is")
            values.append(value_of(beside(x, device, old.dtype if isinstance(x, _NUMBERS) else None)))
        outputs, self.of_outputs = flatten(returned[1])
        return values + [value_of(beside(y, device)) for y in outputs]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each row `x` of `xs`, from `init`. Gives the last carry and the stacked `y`.

    Each may be tensors nested in tuples, lists and dicts, or None. `f` is recorded once, and the whole loop runs in
    native code. It may use tensors from outside, and draws fresh random numbers in each turn.
    """
    if is_busy():
        return interrupting(scan, f, init, xs, length, reverse)
    return on_its_device(flatten((init, xs))[0], lambda device: _scan_on(device, f, init, xs, length, reverse))


def _scan_on(
    device: str, f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, length: int | None, reverse: bool
) -> tuple[Any, Any]:
    (firsts, of_carry), (rows, of_rows) = flatten(init), flatten(xs)
    carried, stacks = ([value_of(beside(x, device)) for x in leaves] for leaves in (firsts, rows))
    length = _length_of(stacks, length)
    # A Python number in `init` takes the dtype that the function gives it, which may in turn change another's.
    turn = _Turn(f, of_carry, of_rows, len(carried), device)
    for _ in range(len(carried) + 1):
        body = Body("scan", turn, [x.type for x in carried], [row_type(x.type) for x in stacks])
        pairs = enumerate(zip(firsts, carried, body.types))
        promoted = {
            n: new.dtype for n, (x, old, new) in pairs if type(x) in _NUMBERS and new.dtype is not old.type.dtype
        }
        if not promoted:
            break
        for position, dtype in promoted.items():
            carried[position] = value_of(asarray(firsts[position], dtype=dtype, device=device))
    for position, (old, new) in enumerate(zip(carried, body.types)):
        if new.plain != old.type.plain:
            raise TypeError(f"scan: carried value {position} starts as {old.type}, and the function makes it {new}")
    results = body.repeated(length, carried, stacks, bool(reverse))
    return unflatten(results[: len(carried)], of_carry), unflatten(results[len(carried) :], turn.of_outputs)

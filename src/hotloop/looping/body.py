"""Records a function as the body of a loop, and then the loop itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hotloop.arrays.conversion import as_word, value_of
from hotloop.arrays.creation import zeros
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.arrays.writing import with_origin
from hotloop.ir.differentiation import alias
from hotloop.ir.loops import Loop, checked_loop, loop
from hotloop.ir.random import GAMMA, stream_positions
from hotloop.random import reserve
from hotloop.runtime.recorder import record, record_fallible, record_many, record_unary
from hotloop.runtime.regions import Region
from hotloop.runtime.state import is_grad_enabled
from hotloop.runtime.values import HOST, MixedDevices, Value, ValueType, value_type


def row_type(stack: ValueType) -> ValueType:
    return value_type(stack.dtype, stack.shape[1:], stack.device).with_tracking(stack.tracked)


class Body:
    """One call of a function, on tensors that stand for those of any turn: the carried ones, and then the rows.

    The function gives the next carried values, and then the turn's outputs. `name` is for errors.
    """

    def __init__(
        self,
        name: str,
        f: Callable[[list[Tensor]], list[Value]],
        carried: Sequence[ValueType],
        rows: Sequence[ValueType],
    ) -> None:
        self._name, self._region = name, Region(carried, rows)
        try:
            with self._region as arguments:
                # Each is a result within the region, so that gradients can be taken with respect to it there.
                values = f([wrap(record_unary(alias, x)) for x in arguments])
                self._registers, self.types = self._region.registers_of(values), [x.type for x in values]
                del values
        finally:
            has_written = self._region.undo_writes()
        if has_written:
            raise RuntimeError(
                f"{name}: the function wrote to a tensor from outside, which it would do only once; "
                "pass that tensor in, and return its new value"
            )

    def differs(self, position: int) -> bool:
        """Whether that result depends on the turn."""
        return self._region.depends_on_turn(self._registers[position])

    def repeated(
        self,
        length: int,
        carried: Sequence[Value],
        stacks: Sequence[Value],
        reverse: bool = False,
        is_batch: bool = False,
        shares_draws: bool = False,
    ) -> list[Tensor]:
        """Record the loop. Gives the last carried values, and each output of all the turns."""
        body = self._region.close(self._registers)
        device, *others = body.devices.union([x.type.device for x in (*carried, *stacks)]) or [HOST]
        if others:
            used = " and ".join(sorted([device, *others]))
            raise MixedDevices(f"{self._name}: the function must stay on one device, and this one uses {used}")
        if body.counts:
            # A turn draws the numbers that it would if the turns were run one after another.
            drawn, step = self._region.drawn, 0 if shares_draws else self._region.drawn * GAMMA
            start = reserve(drawn * (1 if shares_draws else length))
            stacks = [record(stream_positions.on(device), (start, as_word(step), (length,)), (reverse,)), *stacks]
        # Only the histories of these are used, never their elements.
        blanks = [value_of(zeros(x.type.shape, dtype=x.type.dtype, device=device)) for x in body.adopted]
        histories = [with_origin(blank, x.origin) for blank, x in zip(blanks, body.adopted)]
        operands = [(length,), *carried, *stacks, *body.invariants, *histories]
        keeps = is_grad_enabled() and any(x.type.tracked for x in operands if isinstance(x, Value))
        spec = Loop(
            body.program,
            len(carried),
            len(stacks),
            reverse=reverse,
            keeps=keeps,
            is_empty=not length,
            is_batch=is_batch,
        )
        results = (
            record_fallible(checked_loop, operands, (spec,))
            if body.program.has_effect
            else record_many(loop, operands, (spec,))
        )
        return list(map(wrap, results[: len(self.types)]))

"""Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

from hotloop.ir.elementwise import sqrt
from hotloop.ir.graph import Var, composite
from hotloop.ir.types import Type
from hotloop.optim.optimizer import FusedOptimizer, Parameters, check_not_negative, update, with_gradients, zeros_for


def _update_type(*operands: Type, count: int, decay: str | None) -> list[Type]:
    return list(operands[: 3 * count])


@composite(_update_type)
def _adam_update(*operands: Var, count: int, decay: str | None) -> list[Var]:
    """Takes the parameters, their first moments, their second moments, their gradients, and the numbers."""
    gradients = operands[3 * count : 4 * count]
    lr, beta1, beta2, eps, weight_decay, step_size, second_correction = operands[4 * count :]
    results = []
    for position, gradient in enumerate(gradients):
        parameter, first, second = operands[position : 3 * count : count]
        if decay == "decoupled":
            parameter = parameter * (1 - lr * weight_decay)
        elif decay == "coupled":
            gradient = gradient + parameter * weight_decay
        first = first + (gradient - first) * (1 - beta1)
        second = second * beta2 + gradient * gradient * (1 - beta2)
        results += [parameter - first / (sqrt(second) * second_correction + eps) * step_size, first, second]
    return results[0::3] + results[1::3] + results[2::3]


_adam_update.updates_operands = True
_step_of, _first_of, _second_of = itemgetter("step"), itemgetter("exp_avg"), itemgetter("exp_avg_sq")


class Adam(FusedOptimizer):
    _decay = "coupled"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _record_group(self, group: dict[str, Any]) -> Iterator[tuple[list[dict[str, Any]], str, Iterable[Any]]]:
        lr, eps, weight_decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        parameters, gradients = with_gradients(group["params"])
        states = list(map(self.state.__getitem__, parameters))
        for parameter, state in () if all(states) else zip(parameters, states, strict=True):
            state.update(state or {"step": 0, "exp_avg": zeros_for(parameter), "exp_avg_sq": zeros_for(parameter)})
        # Scaling by one is exact, so AdamW needs no second trace for a decay of zero.
        decay = self._decay if weight_decay or self._decay == "decoupled" else None
        steps_taken = list(map(int, map(_step_of, states)))
        for taken in dict.fromkeys(steps_taken):
            step, is_member = taken + 1, list(map(taken.__eq__, steps_taken))
            members = list(compress(states, is_member))
            written = [*compress(parameters, is_member), *map(_first_of, members), *map(_second_of, members)]
            numbers = (lr, beta1, beta2, eps, weight_decay, lr / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step))
            update(_adam_update, written, list(compress(gradients, is_member)), numbers, (len(members), decay))
            yield members, "step", repeat(step)


class AdamW(Adam):
    _decay = "decoupled"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

"""The kinds of generated program, and the check of one program."""

import functools
import itertools
import random

from generated.failures import failing_program
from generated.forcing import forced_program
from generated.generator import mixed_program
from generated.halves import half_program
from generated.large import large_program
from generated.loops import loop_program
from generated.oracle import Unsuitable
from tiers import op_by_op_natively, rolled

KINDS = {
    "mixed": (mixed_program, 190),
    "resized": (functools.partial(mixed_program, one_size_at_a_time=True), 60),
    "threads": (functools.partial(mixed_program, uses_second_thread=True), 60),
    "halves": (half_program, 227),
    "failure": (functools.partial(failing_program, threads=1), 225),
    "failure on threads": (functools.partial(failing_program, threads=2), 225),
    "long": (functools.partial(large_program, "long"), 5),
    "wide": (functools.partial(large_program, "wide"), 3),
    "rows": (functools.partial(large_program, "rows"), 5),
    "loops": (functools.partial(loop_program, ways=("auto", "auto", "compile", "eager")), 80),
    "rolled loops": (functools.partial(loop_program, ways=("rolled", "rolled", "rolled once warm")), 80),
    "unrolled loops": (functools.partial(loop_program, ways=("unrolled",)), 40),
}
"""What makes each from a seed, and its share of the programs. The costly kinds get few."""
KINDS |= {
    f"rolled {kind}": (functools.partial(forced_program, rolled, make), max(1, share // 10))
    for kind, (make, share) in KINDS.items()
    if "loops" not in kind
}
KINDS |= {
    f"{kind}, op by op": (functools.partial(forced_program, op_by_op_natively, KINDS[kind][0]), KINDS[kind][1] // 10)
    for kind in ("mixed", "resized", "threads", "halves", "failure")
}


def kind_of(seed):
    return random.Random(seed).choices(list(KINDS), [share for _, share in KINDS.values()])[0]


def check_seed(kind, seed, device="cpu"):
    """Making or running a program may show that it is unsuitable, and then the seed's next one is tried."""
    for attempt in itertools.count():
        try:
            program = KINDS[kind][0](f"{seed}/{attempt}")
        except Unsuitable:
            continue
        program = program if device == "cpu" else program._replace(device=device)
        try:
            return program.check()
        except Unsuitable:
            continue
        except Exception as error:
            error.add_note(f"To reproduce, run this with tests/ on the path:\n\n{program.shrunk()}")
            raise
